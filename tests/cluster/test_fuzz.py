"""Whatever a peer sends, a daemon goes on serving the right bytes, and logs no fault."""

import asyncio
import random
from contextlib import suppress

import aiohttp
import google_crc32c
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.peers import messages
from cacheproxy._daemon.peers.messages import Ask, Hello, Piece
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.cluster.nodes import cluster_of, flags_of, free_urls, put_owned
from tests.faults.readers import put_many, wrong_among
from tests.fuzz.targets import TARGETS

NUMBERS = [0, 0, 0, 1, 2, 5, BLOCK_BYTES, 2**62]
check, SAMPLES = TARGETS["peer_messages"]


def sealed(*batch) -> bytes:
    packed = msgpack.encode(batch)
    return packed + google_crc32c.value(packed).to_bytes(4)


@given(st.sampled_from(SAMPLES), st.integers(0))
def test_a_batch_with_changed_bytes_is_refused_or_sound(sample, seed):
    chance = random.Random(seed)
    for _ in range(200):
        data = bytearray(sample)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.randint(0, 1)] = chance.randbytes(chance.randint(0, 2))
        check(bytes(data))


async def test_an_owner_outlasts_any_requests(bucket, start_daemon):
    [own] = free_urls(1)
    owner = start_daemon(*flags_of(own, [own]))
    bodies = put_many(bucket, 2, 600_000) | put_many(bucket, 2, 10, prefix="small/")
    urls = [*bodies, *bodies, "s3://data/absent", "s3://data/", "", "s3://a b/c", "x" * 2000]
    pick = random.Random(0).choice

    def message():
        number, url, start, end = pick(range(40)), pick(urls), pick(NUMBERS), pick([None, *NUMBERS])
        uses = [(pick(NUMBERS), pick([url, (url, start, end)]))]
        ask = Ask(number, url, start, end, pick([None, None, ("v", 10)]), pick([0.0, 60.0, 1e11]))
        share = messages.Share(number % 4, pick([0.0, 1e11]), uses, pick([False, True]))
        simple = pick([messages.More, messages.Cancel, messages.Withdraw])(number)
        return pick([ask, ask, ask, share, simple, simple, messages.Spoiled(url)])

    owner.service.rounds.quiet_s, answered = 0, 0
    link = {"url": own + messages.ROUTE, "protocols": [messages.PROTOCOL]}
    async with aiohttp.ClientSession() as session, session.ws_connect(**link) as socket:
        greeting = messages.FROM_OWNER.parse(await socket.receive_bytes())[0]
        await socket.send_bytes(sealed(Hello("fuzz", None, greeting.stores)))
        for _ in range(200):
            await socket.send_bytes(sealed(*(message() for _ in range(8)), messages.Ping()))
            batch = []
            while messages.Beat([]) not in batch:
                batch = messages.FROM_OWNER.parse(await socket.receive_bytes())
                answered += sum(isinstance(it, Piece) for it in batch)
        await socket.send_bytes(b"no batch")
        async for _ in socket:
            pass
    assert answered > 50
    assert not await asyncio.to_thread(wrong_among, owner, bodies)


@pytest.mark.parametrize(
    "answer",
    [
        lambda ask, info: b"no batch",
        lambda ask, info: sealed([99, ask.id]),
        lambda ask, info: sealed(Piece(ask.id, b"body", True)),
        lambda ask, info: sealed(Piece(ask.id, b"", False, info)),
        lambda ask, info: sealed(Piece(ask.id, bytes(1001), True, info)),
        lambda ask, info: sealed(Piece(ask.id, bytes(10), True, info)),
        lambda ask, info: sealed(Piece(ask.id, bytes(1000), True, info)),
        lambda ask, info: sealed(Piece(ask.id, b"x", True, ObjectInfo(1, "v", "v", 0.0), 1e9)),
        lambda ask, info: sealed(Piece(ask.id, b"", True, ObjectInfo(-1, "v", "v", 0.0))),
        lambda ask, info: sealed(Piece(ask.id, b"", True, ObjectInfo(0, "v", "v", float("nan")))),
    ],
)
async def test_no_answer_of_an_owner_gives_a_wrong_or_failed_read(bucket, start_daemon, answer):
    own, fake = members = free_urls(2)
    [(url, body)] = put_owned(bucket, fake, members).items()
    alone = start_daemon()
    await asyncio.to_thread(wrong_among, alone, {url: body})
    info = alone.call(lambda: alone.service.cache.get(url).info)

    async def converse(request):
        socket = web.WebSocketResponse(protocols=[messages.PROTOCOL])
        await socket.prepare(request)
        with suppress(ConnectionError):
            async for received in socket:
                for message in messages.TO_OWNER.parse(received.data):
                    if isinstance(message, Hello):
                        await socket.send_bytes(sealed(Hello("fake", fake, message.stores)))
                    elif isinstance(message, Ask):
                        await socket.send_bytes(answer(message, info))
        return socket

    await (runner := web.ServerRunner(web.Server(converse), shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", int(fake.rpartition(":")[2])).start()
    try:
        node = await asyncio.to_thread(start_daemon, *flags_of(own, members))
        assert not await asyncio.to_thread(wrong_among, node, {url: body})
        assert sum(cluster_of(node)["requests"].values()) >= 1
        await asyncio.to_thread(node.stop)
    finally:
        await runner.cleanup()
