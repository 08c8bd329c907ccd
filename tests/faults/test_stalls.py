"""No read waits without bound. Each test shortens one deadline and puts the others out of reach."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from cacheproxy import Client, OriginUnavailableError
from cacheproxy._daemon.policy.timing import backoff_s
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.faults.readers import (
    Reader,
    attempt,
    body_of,
    cache,
    is_retryable,
    metric,
    noise,
    outcome,
    post,
    put_many,
    read,
    wrong_among,
)
from tests.support.daemons import eventually

NO_DEADLINES = [
    f"--{name}=1h"
    for name in ("connect-timeout", "first-byte-timeout", "progress-timeout", "read-deadline")
]
BODY = noise(200_000)


def test_a_connection_that_never_opens_is_tried_again(start_daemon, monkeypatch):
    monkeypatch.setattr("cacheproxy._daemon.origin.client.backoff_s", lambda *_: 0.001)
    with socket.create_server(("127.0.0.1", 0), backlog=0) as deaf:
        host, port = deaf.getsockname()
        # With its one place taken, the listener ignores whoever comes next.
        with socket.create_connection((host, port)):
            daemon = start_daemon(
                *NO_DEADLINES, "--connect-timeout=50ms", f"--s3-endpoint=http://{host}:{port}"
            )
            assert is_retryable(attempt(daemon, "s3://data/k"))
    assert metric(daemon, "origin_retries_total") >= 1


@pytest.mark.parametrize("op", ["get", "stat", "list"])
def test_an_answer_that_never_begins_is_asked_for_again(bucket, start_daemon, store, op):
    bucket.put("k", BODY)
    daemon = start_daemon(*NO_DEADLINES, "--first-byte-timeout=150ms")
    hang = bucket.inject("hang", op=op, times=1)
    if op == "get":
        assert read(daemon, bucket.url("k", store)) == BODY
    elif op == "stat":
        assert daemon.request("HEAD", f"/{store}/data/k").headers["Content-Length"] == "200000"
    else:
        assert b'/k"' in daemon.get(f"/v1/list?url={store}://data/").body
    assert hang.fired == 1


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_half_a_body_is_resumed_where_it_stopped_on_the_same_version(
    bucket, start_daemon, store, fault
):
    stored = bucket.put("k", BODY)
    daemon = start_daemon(*NO_DEADLINES, "--progress-timeout=300ms")
    bucket.inject(fault, op="get", times=1)
    with bucket.hold(op="get", times=1, after_bytes=len(BODY) // 2):
        reader = Reader(daemon, bucket.url("k", store))
        # A close may overtake bytes that the daemon has not taken from its socket yet.
        eventually(
            lambda: bucket.count() and metric(daemon, "origin_fetched_bytes_total") >= 100_000
        )
    assert body_of(reader.finish()) == BODY

    resumed = [call for call in bucket.log if call.op == "get"][-1]
    assert resumed.headers["Range"].startswith("bytes=100000-")
    if store == "s3":
        assert resumed.headers["If-Match"] == stored.etag
    else:
        assert str(stored.generation) in resumed.query.values()
    assert bucket.sent_bytes() == len(BODY)
    assert metric(daemon, "origin_hedges_total") == 0, "it needs no hedge to spare"


def test_a_slow_steady_body_outlasts_every_deadline(bucket, start_daemon):
    bucket.put("k", BODY)
    daemon = start_daemon(*(flag.replace("1h", "2s") for flag in NO_DEADLINES))
    bucket.behaviour.connection_bytes_per_s = len(BODY) / 3
    assert read(daemon, bucket.url("k")) == BODY
    assert bucket.count("get") == 1


def test_a_body_that_is_cut_again_and_again_arrives_while_it_makes_progress(bucket, daemon):
    bucket.put("k", BODY)
    bucket.behaviour.connection_bytes_per_s = 2e6
    bucket.inject("cut", op="get", times=12, after_bytes=10_000)
    assert read(daemon, bucket.url("k")) == BODY


def test_a_request_that_is_slow_against_recent_ones_is_hedged(bucket, start_daemon):
    daemon = start_daemon(*NO_DEADLINES)
    cache(daemon, put_many(bucket, 40))
    bucket.put("k", BODY)
    bucket.inject("hang", key="k", times=1)
    assert read(daemon, bucket.url("k")) == BODY
    assert metric(daemon, "origin_hedges_total") >= 1
    eventually(lambda: not bucket.in_flight)


def test_hedges_stay_within_their_budget_when_everything_is_slow(bucket, start_daemon):
    daemon = start_daemon(*NO_DEADLINES)
    cache(daemon, put_many(bucket, 100))
    bucket.inject("slow", delay_s=1.2)
    assert not wrong_among(daemon, put_many(bucket, 50, prefix="slow/"), readers=50)
    assert 150 < bucket.count("get") <= 150 * 1.04 + 2


def test_throttling_lowers_the_concurrency_and_loses_nothing(bucket, daemon):
    cache(daemon, put_many(bucket, 1, prefix="first/"))
    before = metric(daemon, "origin_concurrency_limit", store="s3")
    bodies = put_many(bucket, 600)
    bucket.behaviour.latency_s, bucket.behaviour.throttle_above = 0.02, 12
    status = outcome(daemon, post(daemon, bodies, warm=True))
    assert (status["ready"], status["failed"]) == (600, 0)
    assert metric(daemon, "origin_concurrency_limit", store="s3") < before / 2


def test_a_steady_two_percent_of_503s_leaves_the_concurrency_alone(bucket, daemon):
    cache(daemon, put_many(bucket, 1, prefix="first/"))
    before = metric(daemon, "origin_concurrency_limit", store="s3")
    refusals = bucket.inject(503, rate=0.02)
    status = outcome(daemon, post(daemon, put_many(bucket, 1200, 10), warm=True))
    assert (status["ready"], status["failed"]) == (1200, 0)
    assert refusals.fired >= 10
    assert metric(daemon, "origin_concurrency_limit", store="s3") >= before


@pytest.mark.parametrize("fault", [503, 500, 429, "hang", "reset", "cut", "stall", "down"])
def test_past_the_deadline_every_kind_of_read_gets_a_retryable_error(bucket, start_daemon, fault):
    bucket.put("k", BODY)
    daemon = start_daemon(*NO_DEADLINES, "--read-deadline=300ms")
    if fault == "down":
        bucket.down()
    else:
        bucket.inject(fault, after_bytes=0)
    with Client(daemon.url) as client, ThreadPoolExecutor(8) as pool:
        gets = [pool.submit(attempt, daemon, bucket.url("k", store)) for store in ("s3", "gs")]
        calls = [
            pool.submit(client.exists, "gs://data/other"),
            pool.submit(client.list, "s3://data/"),
            pool.submit(client.read_many, ["s3://data/k", "gs://data/k"]),
        ]
        assert all(is_retryable(get.result()) for get in gets)
        assert all(isinstance(call.exception(), OriginUnavailableError) for call in calls)
    assert bucket.count() < 60, "retries must back off"

    bucket.clear_faults()
    if fault == "down":
        bucket.up()
    daemon.restart("--read-deadline=1h")
    assert read(daemon, bucket.url("k")) == BODY


def test_a_known_origin_is_tried_for_the_whole_deadline(bucket, daemon, monkeypatch):
    monkeypatch.setattr("cacheproxy._daemon.origin.client.backoff_s", lambda *_: 0.001)
    cache(daemon, put_many(bucket, 1))
    bucket.put("k", BODY)
    bucket.inject(500, times=30)
    assert read(daemon, bucket.url("k")) == BODY


def test_readers_that_fail_together_do_not_come_back_together(bucket, daemon, monkeypatch):
    pauses_s = []

    def recorded(*arguments):
        pauses_s.append(backoff_s(*arguments))
        return pauses_s[-1]

    monkeypatch.setattr("cacheproxy._daemon.origin.client.backoff_s", recorded)
    bodies = put_many(bucket, 10)
    for url in bodies:
        bucket.inject(503, key=url.removeprefix("s3://data/"), times=1)
    assert not wrong_among(daemon, bodies, readers=10)
    assert len(set(pauses_s)) == 10


def test_past_the_deadline_in_mid_body_the_connection_breaks(bucket, start_daemon):
    body = noise(BLOCK_BYTES + 1000)
    bucket.put("k", body)
    daemon = start_daemon(*NO_DEADLINES, "--read-deadline=500ms")
    with bucket.hold(op="get", after_bytes=100_000), bucket.hold(op="get", nth=2):
        reader = Reader(daemon, bucket.url("k"))
        answer = reader.finish()
    assert answer is None or is_retryable(answer)
    assert answer is not None or body.startswith(reader.received)


def test_a_reader_does_not_queue_behind_prefetches_that_hang(bucket, start_daemon):
    bodies = put_many(bucket, 20, 10)
    bucket.put("urgent", BODY)
    daemon = start_daemon(*NO_DEADLINES, "--prefetch-requests=8")
    with bucket.hold(times=8) as gate:
        post(daemon, bodies, warm=True)
        gate.wait(8)
        assert read(daemon, bucket.url("urgent")) == BODY
        # By now the first may have a hedge.
        assert len({call.key for call in bucket.log}) == 9


@pytest.mark.parametrize("status", [400, 401, 403, 404, 409])
def test_no_refusal_is_cached_and_only_a_404_means_absent(bucket, daemon, store, status):
    bucket.put("k", BODY)
    bucket.inject(status)
    refused = attempt(daemon, bucket.url("k", store))
    assert refused.status >= 400
    assert (refused.status == 404) == (status == 404)
    bucket.clear_faults()
    assert read(daemon, bucket.url("k", store)) == BODY


ISSUER = """
import json, pathlib, sys
issued = pathlib.Path(sys.argv[1])
issued.write_text(issued.read_text() + "x")
key = f"KEY{len(issued.read_text())}"
print(json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "SessionToken": key}))
"""


def test_fifty_readers_share_one_refresh_of_an_expired_token(
    bucket, start_daemon, tmp_path, monkeypatch
):
    issued, script, config = (tmp_path / name for name in ("issued", "issuer.py", "config"))
    issued.touch()
    script.write_text(ISSUER)
    config.write_text(f"[default]\ncredential_process = {sys.executable} {script} {issued}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    daemon = start_daemon(*NO_DEADLINES, signed=True)
    cache(daemon, put_many(bucket, 1, prefix="first/"))

    bodies = put_many(bucket, 50)
    bucket.inject(400, code="ExpiredToken", times=50)
    with ExitStack() as stack:
        with bucket.hold(times=50) as gate:
            readers = [stack.enter_context(Reader(daemon, url)) for url in bodies]
            gate.wait(50)
        assert [body_of(reader.finish()) for reader in readers] == list(bodies.values())
    assert issued.read_text() == "xx"
    assert "KEY2" in bucket.log[-1].headers["Authorization"]
