"""Faults, gates and limits do what other tests count on them to do."""

import http.client
import select
import socket
import time

import aiohttp
import pytest

from cacheproxy._demo.bucket import SimulatedBucket, Synthetic
from cacheproxy._demo.plain_http import from_bucket
from cacheproxy._protocol.errors import OriginUnavailableError

BODY = bytes(range(100))


@pytest.fixture(autouse=True)
def _object(bucket):
    bucket.put("k", BODY)


def is_silent(connection):
    return not select.select([connection.sock], [], [], 0)[0]


def test_a_scripted_fault_picks_by_operation_key_and_turn(bucket, ask):
    bucket.put("other", BODY)
    fault = bucket.inject(503, op="get", key="k", nth=2, times=2)
    assert ask("/data/other").status == ask("/data/k", method="HEAD").status == 200
    assert [ask("/data/k").status for _ in range(4)] == [200, 503, 503, 200]
    assert [call.status for call in bucket.log[2:]] == [200, 503, 503, 200]
    assert (fault.fired, bucket.count("get", "k"), bucket.sent_bytes("k")) == (2, 4, 200)


def test_random_faults_follow_their_seed():
    def failures(seed):
        with SimulatedBucket(seed=seed) as bucket:
            bucket.put("k", BODY)
            bucket.inject("corrupt", rate=0.25)
            reads = from_bucket(bucket.endpoint, [bucket.url("k")] * 200)
            return [turn for turn, (_, body) in enumerate(reads) if body != BODY]

    assert failures(1) == failures(1) != failures(2)
    assert 30 < len(failures(1)) < 70


def test_a_misspelt_fault_is_refused(bucket):
    with pytest.raises(ValueError, match="'hung' is not a fault"):
        bucket.inject("hung")


def test_a_cut_body_ends_early(bucket, ask):
    bucket.inject("cut")
    with pytest.raises(http.client.IncompleteRead) as raised:
        ask("/data/k")
    assert (raised.value.partial, bucket.sent_bytes()) == (BODY[:50], 50)


def test_a_reset_drops_the_connection_before_the_headers(bucket, ask):
    bucket.inject("reset")
    with pytest.raises(ConnectionError):
        ask("/data/k")


def test_hung_and_stalled_requests_stay_open_and_silent(bucket, send, ask):
    bucket.inject("stall", key="k", times=1, after_bytes=10)
    bucket.inject("hang", key="hung")
    hung, stalled = send("/data/hung"), send("/data/k")
    assert stalled.getresponse().read(10) == BODY[:10]
    assert ask("/data/k").body == BODY
    assert is_silent(hung)
    assert is_silent(stalled)
    assert bucket.in_flight == 2


def test_corruption_changes_exactly_one_byte(bucket, ask):
    bucket.inject("corrupt", after_bytes=7)
    body = ask("/data/k").body
    assert [at for at in range(100) if body[at] != BODY[at]] == [7]


def test_range_and_conditions_can_be_ignored_together(bucket, ask):
    bucket.inject("ignore_range")
    bucket.inject("ignore_conditions")
    headers = {"Range": "bytes=0-0", "If-Match": '"other"'}
    assert ask("/data/k", headers).body == BODY
    bucket.clear_faults()
    assert ask("/data/k", headers).status == 412


def test_requests_beyond_the_limit_are_throttled(bucket, send, ask):
    bucket.behaviour.throttle_above = 1
    with bucket.hold(times=1) as gate:
        held = send("/data/k")
        gate.wait()
        assert ask("/data/k").status == 503
        assert ask("/storage/v1/b/data/o/k").status == 429
    assert held.getresponse().read() == BODY


def test_going_down_drops_connections_and_keeps_the_port(bucket, send, ask):
    gate = bucket.hold(times=1)
    held = send("/data/k")
    gate.wait()
    bucket.down()
    with pytest.raises(ConnectionError):
        held.getresponse()
    with pytest.raises(OriginUnavailableError, match="Refused"):
        list(from_bucket(bucket.endpoint, [bucket.url("k")]))
    bucket.up()
    assert (bucket.in_flight, ask("/data/k").body) == (0, BODY)


@pytest.mark.parametrize(("decided", "expected"), [(False, b"new"), (True, BODY)])
def test_a_held_request_sees_an_overwrite_unless_it_was_decided(bucket, send, decided, expected):
    with bucket.hold(decided=decided) as gate:
        held = send("/data/k")
        gate.wait()
        bucket.put("k", b"new")
        assert is_silent(held)
    assert held.getresponse().read() == expected


def test_a_client_that_leaves_a_gate_frees_no_other(bucket, send, ask):
    with bucket.hold(key="k") as gate:
        leaver, stayer = send("/data/k"), send("/data/k")
        gate.wait(2)
        leaver.close()
        assert ask("/data/absent").status == 404
        assert is_silent(stayer)
    assert stayer.getresponse().read() == BODY


async def test_a_gate_holds_a_body_in_the_middle(bucket):
    gate = bucket.hold(after_bytes=30)
    async with aiohttp.ClientSession() as session, session.get(f"{bucket.endpoint}/data/k") as got:
        await gate.arrived()
        assert (await got.content.readexactly(30), bucket.sent_bytes()) == (BODY[:30], 30)
        gate.release()
        assert await got.content.read() == BODY[30:]


def test_a_gate_that_nothing_reaches_says_so(bucket):
    with pytest.raises(TimeoutError, match="0 of 1 requests"):
        bucket.hold().wait(timeout_s=0)


@pytest.mark.parametrize(
    ("setting", "value"),
    [("latency_s", 0.1), ("connection_bytes_per_s", 10e6), ("total_bytes_per_s", 20e6)],
)
def test_latency_and_bandwidth_set_a_least_time(bucket, send, setting, value):
    content = Synthetic(1_000_000)
    bucket.put("large", content)
    setattr(bucket.behaviour, setting, value)
    started = time.monotonic()
    for connection in [send("/data/large"), send("/data/large")]:
        assert connection.getresponse().read() == content.read()
    assert time.monotonic() - started > 0.08


def test_synthetic_bytes_match_only_at_their_own_place():
    content = Synthetic(4 * 2**20, seed=1)
    piece = content.read(2**20 - 9, 3 * 2**20)
    assert content.matches(piece, 2**20 - 9)
    assert not content.matches(piece, 2 * 2**20 - 9)
    assert not content.matches(piece[:-1] + bytes([piece[-1] ^ 1]), 2**20 - 9)
    assert not Synthetic(content.size, seed=2).matches(piece, 2**20 - 9)
    assert not Synthetic(10, seed=1).matches(content.read(0, 11))


@pytest.mark.parametrize("size", [100, 2**20])
def test_a_connection_is_closed_after_its_last_request(bucket, send, size):
    bucket.put("k", Synthetic(size))
    bucket.behaviour.requests_per_connection = 3
    connection, closes = send("/data/k"), []
    with connection.sock.dup() as first:
        for _ in range(5):
            response = connection.getresponse()
            assert len(response.read()) == size
            closes.append(response.will_close)
            connection.request("GET", "/data/k")
        assert first.recv(1) == b""
    assert closes == [False, False, True, False, False]
    assert bucket.counts().connections == 2


def test_an_idle_connection_is_closed_and_a_waiting_one_is_not(bucket, send):
    with bucket.hold() as gate:
        waiting = send("/data/k")
        gate.wait()
        bucket.behaviour.idle_timeout_s = 0.01
        with socket.create_connection((waiting.host, waiting.port), timeout=10) as unused:
            assert unused.recv(1) == b""
    assert waiting.getresponse().read() == BODY
    assert waiting.sock.recv(1) == b""
