"""The budget for request bodies charges each for what has arrived."""

import asyncio
import random

import pytest

from cacheproxy._daemon.server import bodies
from cacheproxy._daemon.server.bodies import HELD_BYTES, BodyBudget
from cacheproxy._protocol.errors import DaemonUnavailableError
from cacheproxy._protocol.limits import MAX_MANIFEST_REQUEST_BYTES
from tests.support.daemons import eventually

MIB = 2**20
START = b'{"urls": [' + b" " * MIB
HEAD = b"POST /v1/manifests HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize(
    "framing",
    [
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % len(START),
        b"Content-Length: %d\r\n\r\n" % MAX_MANIFEST_REQUEST_BYTES,
    ],
    ids=["chunked", "announced"],
)
def test_a_slow_body_keeps_no_other_waiting(daemon, monkeypatch, framing):
    monkeypatch.setattr(bodies, "_ROOM_WAIT_S", 0.01)
    budget = daemon.context.bodies
    with daemon.socket() as slow:
        slow.sendall(HEAD + framing + START)
        eventually(lambda: budget.free_bytes < HELD_BYTES)
        assert daemon.request("POST", "/v1/manifests", iter([START, b"]}"])).status == 201
        eventually(lambda: budget.free_bytes == HELD_BYTES - len(START))
    eventually(lambda: budget.free_bytes == HELD_BYTES)


def test_large_bodies_wait_for_room_and_small_ones_do_not(daemon):
    budget, body = daemon.context.bodies, START + b"]}"
    request = HEAD + b"Content-Length: %d\r\n\r\n" % len(body) + body
    budget.free_bytes = len(body)
    with daemon.socket() as second, daemon.socket() as first:
        first.sendall(request[:-1])
        eventually(lambda: budget.free_bytes == 1)
        second.sendall(request[: 300 * 2**10])
        eventually(lambda: daemon.context.connections.busy == 2)
        assert daemon.request("POST", "/v1/manifests", {"urls": []}).status == 201
        assert budget.free_bytes == 1
        first.close()
        second.sendall(request[300 * 2**10 :])
        assert second.recv(4096).startswith(b"HTTP/1.1 201")


@pytest.mark.parametrize("seed", range(20))
async def test_bodies_that_outgrow_the_budget_together_all_get_through(seed):
    budget, chance = BodyBudget(100), random.Random(seed)

    async def arrive(size, most):
        with budget.claim(most) as claim:
            for arrived in range(size + 1):
                await budget.grow(claim, arrived)
                assert budget.free_bytes >= 0
                await asyncio.sleep(0)

    sizes = [chance.randint(1, 80) for _ in range(8)]
    await asyncio.gather(*(arrive(size, chance.choice([size, 80])) for size in sizes))
    assert budget.free_bytes == 100


async def test_a_body_that_finds_no_room_in_time_may_be_sent_again(monkeypatch):
    monkeypatch.setattr(bodies, "_ROOM_WAIT_S", 0.01)
    budget = BodyBudget(100)
    with budget.claim(80) as first, budget.claim(80) as second:
        await budget.grow(first, 80)
        with pytest.raises(DaemonUnavailableError, match="try again"):
            await budget.grow(second, 30)
    assert budget.free_bytes == 100
