"""One contract for every way to an origin, and then what only the lean transport does."""

import asyncio
import random
import socket
import ssl

import pytest

from cacheproxy._daemon.origin import transport
from cacheproxy._daemon.origin.answer import FULL_BYTES, MAX_HEAD_BYTES
from cacheproxy._daemon.origin.endpoints import Endpoint
from cacheproxy._daemon.origin.pool import Pool
from cacheproxy._daemon.origin.sweep import Sweep, Timeout
from cacheproxy._protocol.errors import (
    OriginRefusedError,
    OriginTimeoutError,
    OriginUnavailableError,
)
from tests.daemon.origin.scripted import ThenClose, answer, body_of

CHUNKED = {"Content-Length": None, "Transfer-Encoding": "chunked"}
lean = pytest.mark.parametrize("way", ["plain", "tls"])


@pytest.fixture(params=["plain", "tls", "proxy"])
def way(request):
    return request.param


@pytest.fixture
async def reach(way, serve, certified, monkeypatch):
    """``await reach(script)`` gives a server, whose ``send`` asks it through a pool."""
    pools = []

    async def start(script, host="127.0.0.1", timeout_s=60):
        server = await serve(script, certified[0] if way == "tls" else None)
        if way == "proxy":
            monkeypatch.setenv("HTTP_PROXY", server.url)
        pools.append(pool := Pool(timeout_s, ssl.create_default_context(cafile=certified[1])))
        endpoint = Endpoint("https" if way == "tls" else "http", f"{host}:{server.port}")
        server.send = lambda method="GET": pool.send(method, endpoint, "/k", "", {})
        return server

    yield start
    for pool in pools:
        await pool.close()


@pytest.mark.parametrize("size", [0, 1, 16_384, 110_000, 3_000_000])
@pytest.mark.parametrize("is_chunked", [False, True])
async def test_bodies_arrive_whole_on_one_connection(reach, size, is_chunked):
    body = random.Random(size).randbytes(size)
    pieces = [body[at : at + 50_000] for at in range(0, size, 50_000)]
    chunks = b"".join(b"%x;a=b\r\n%s\r\n" % (len(piece), piece) for piece in pieces)
    reply = answer(200, chunks + b"0\r\nT: t\r\n\r\n", CHUNKED) if is_chunked else answer(200, body)
    server = await reach(reply)
    for _ in range(3):
        response = await server.send()
        assert await body_of(response) == body
        assert response.content_length == (None if is_chunked else size)
        assert "T" not in response.headers
    assert server.connections == 1


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 304), ("HEAD", 404)])
async def test_some_answers_have_a_length_and_no_body(reach, method, status):
    server = await reach(answer(status, b"", {"Content-Length": 7}))
    response = await server.send(method)
    assert (response.status, response.content_length, await body_of(response)) == (status, 7, b"")
    server.script = answer(200, b"next")
    assert (await body_of(await server.send()), server.connections) == (b"next", 1)


@pytest.mark.parametrize(
    "reply",
    [
        ThenClose(answer(200, b"body", {"Content-Length": None})),
        b"HTTP/1.0 200 OK\r\nContent-Length: 4\r\n\r\nbody",
        answer(200, b"body", {"Connection": "close"}),
    ],
    ids=["no length", "old", "announced"],
)
async def test_a_connection_that_is_not_kept_is_not_used_again(reach, reply):
    server = await reach(reply)
    assert [await body_of(await server.send()) for _ in range(2)] == [b"body"] * 2
    assert server.connections == 2


async def test_headers_keep_their_repeats_and_their_bytes_in_a_sloppy_answer(reach):
    head = b"HTTP/1.1 200\nX-a: 1 \nx-A:\t2\nB:\nC: caf\xe9\nContent-Length: 0\n\n"
    headers = (await (await reach(head)).send()).headers
    assert (headers.getall("x-a"), headers["b"], headers["c"]) == (["1", "2"], "", "caf\udce9")


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 2000 OK\r\n\r\n",
        answer(200, b"a", {"Content-Length": -1}),
        answer(200, b"a", {"content-length": 2}),
        answer(200, b"0\r\n\r\n", {"Transfer-Encoding": "chunked"}),
        answer(200, b"", {"A": "\0"}),
        b"HTTP/1.1 200 OK\r\nA: " + b"a" * 2 * MAX_HEAD_BYTES,
    ],
    ids=["status", "negative", "two lengths", "length and chunks", "null", "endless"],
)
async def test_a_malformed_head_is_refused(reach, reply):
    with pytest.raises(OriginUnavailableError, match="not HTTP"):
        await (await reach(reply)).send()


@pytest.mark.parametrize(
    "reply",
    [
        answer(200, b"half", {"Content-Length": 8}),
        answer(200, b"4\r\nhalf\r\n", CHUNKED),
        answer(200, b"4\r\nhalf\r\nnonsense\r\n0\r\n\r\n", CHUNKED),
        b"HTTP/1.1 200 OK\r\nContent-Le",
    ],
    ids=["length", "chunks", "bad chunk", "head"],
)
async def test_an_answer_that_is_cut_never_ends_well(reach, reply):
    with pytest.raises((OSError, OriginUnavailableError)):
        await body_of(await (await reach(ThenClose(reply))).send())


async def test_the_start_of_a_body_is_given_without_the_rest_and_a_close_ends_the_wait(reach):
    server = await reach(answer(200, b"half", {"Content-Length": 8}))
    response = await server.send()
    assert await response.read() == b"half"
    asyncio.get_running_loop().call_soon(response.close)
    with pytest.raises(ConnectionError):
        await response.read()
    server.script = answer(200, b"next")
    assert (await body_of(await server.send()), server.connections) == (b"next", 2)


async def test_closing_an_answer_that_has_ended_leaves_the_next_one_alone(reach):
    server = await reach(answer(200, bytes(4 * FULL_BYTES)))
    first = await server.send()
    await body_of(first)
    second = await server.send()
    first.close()
    assert (len(await body_of(second)), server.connections) == (4 * FULL_BYTES, 1)


async def test_a_slow_reader_holds_little(reach):
    body = random.Random(0).randbytes(8_000_000)
    server = await reach(answer(200, body))
    unread = await server.send()
    # In this time it could all have arrived.
    assert await body_of(await server.send()) == body
    first = await unread.read()
    assert len(first) <= 3 * FULL_BYTES
    assert first + await body_of(unread) == body


@lean
@pytest.mark.parametrize("surplus", [answer(200, b"wrong"), b"HTTP/1.1 2", b"junk"])
async def test_bytes_after_an_answer_are_never_the_next_one(reach, surplus):
    server = await reach(answer(200, b"right") + surplus)
    assert [await body_of(await server.send()) for _ in range(2)] == [b"right"] * 2
    assert server.connections == 2


@lean
async def test_an_idle_connection_closes_by_itself(reach, monkeypatch):
    monkeypatch.setattr(transport, "KEEP_ALIVE_S", 0.0)
    server = await reach(answer())
    await server.send()
    await server.all_closed()


@pytest.mark.parametrize("way", ["tls"])
async def test_new_connections_resume_the_session(reach, certified):
    server = await reach(ThenClose(answer(200, b"body", {"Connection": "close"})))
    for _ in range(4):
        assert await body_of(await server.send()) == b"body"
    assert (server.connections, certified[0].session_stats()["hits"]) == (4, 3)


def resolving(monkeypatch, addresses):
    """Make a name stand for loopback addresses. Gives the list of look-ups."""
    asked = []

    def look_up(host, port, **_):
        asked.append(host)
        if not addresses:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (at, port)) for at in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return asked


@pytest.mark.parametrize("way", ["plain"])
async def test_a_name_is_looked_up_once_and_a_dead_address_is_passed_over(reach, monkeypatch):
    server = await reach(answer(), "store.test")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.2", server.port))
        asked = resolving(monkeypatch, ["127.0.0.2", "127.0.0.1"])
        responses = await asyncio.gather(*(server.send() for _ in range(8)))
    assert ({response.status for response in responses}, asked) == ({200}, ["store.test"])


@pytest.mark.parametrize("way", ["tls"])
@pytest.mark.parametrize(
    ("addresses", "kind", "cause"),
    [
        ([], OriginUnavailableError, "does not resolve"),
        (["127.0.0.1"], OriginRefusedError, "Hostname mismatch"),
    ],
)
async def test_a_wrong_name_is_told(reach, monkeypatch, addresses, kind, cause):
    server = await reach(answer(), "store.test")
    resolving(monkeypatch, addresses)
    with pytest.raises(kind, match=cause):
        await server.send()
    assert not server.requests


@pytest.mark.parametrize(
    ("greeting", "kind", "cause"),
    [(b"", OriginTimeoutError, "no connection"), (answer(400), OriginUnavailableError, "plain")],
)
async def test_a_handshake_that_fails_is_told_and_leaves_no_connection(greeting, kind, cause):
    closed = asyncio.Event()

    async def greet(reader, writer):
        writer.write(greeting)
        await reader.read()
        writer.close()
        closed.set()

    pool = Pool(60 if greeting else 0.5, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        endpoint = Endpoint("https", f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        with pytest.raises(kind, match=cause):
            await pool.send("GET", endpoint, "/", "", {})
        await closed.wait()
    await pool.close()


@lean
async def test_a_request_can_be_cancelled_at_every_step(reach):
    server = await reach(answer(200, b"body", {"Connection": "close"}))
    await server.send()
    for steps in range(30):
        sending = asyncio.create_task(server.send())
        for _ in range(steps):
            await asyncio.sleep(0)
        sending.cancel()
        await asyncio.wait([sending])
        assert await body_of(await server.send()) == b"body"
    await server.all_closed()


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_timeout_does_not_swallow_a_cancellation(is_cancelled):
    timeout = Timeout(Sweep(), 0.0)

    async def wait():
        with timeout:
            await asyncio.Event().wait()

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    if is_cancelled:
        timeout.expire()
        task.cancel()
    with pytest.raises(asyncio.CancelledError if is_cancelled else TimeoutError):
        await task
