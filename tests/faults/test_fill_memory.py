"""Lack of memory slows a read down, and costs neither a failure nor a second fetch."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from cacheproxy import Client
from cacheproxy._daemon.fill import fetcher, pipeline
from cacheproxy._daemon.fill.finder import Finder
from cacheproxy._daemon.origin.answer import Answer
from cacheproxy._daemon.origin.transfer import Transfer
from tests.faults.readers import attempt, is_retryable, outcome, post, put_many, read, wrong_among
from tests.support.daemons import eventually

MIB = 2**20


@pytest.fixture(autouse=True)
def no_hedges(monkeypatch):
    monkeypatch.setattr("cacheproxy._daemon.policy.timing.Hedging.take", lambda *_: False)


def test_a_batch_larger_than_the_memory_fetches_each_object_once(bucket, start_daemon, monkeypatch):
    # The last of them wait longer than a reader would for memory that stands still.
    monkeypatch.setattr(fetcher, "_MEMORY_PATIENCE_S", 0.5)
    daemon, bodies = start_daemon("--fill-memory=2MiB"), put_many(bucket, 40, 500_000)
    bucket.behaviour.total_bytes_per_s = 12e6
    with Client(daemon.url) as client:
        assert client.read_many(list(bodies)) == list(bodies.values())
    assert bucket.count("get") == len(bodies)


def test_a_blocked_reader_gets_memory_before_what_a_batch_has_opened_ahead(bucket, start_daemon):
    daemon, batch = start_daemon("--fill-memory=1MiB"), put_many(bucket, 6, 600_000)
    single, memory = put_many(bucket, 1, MIB, prefix="single/"), daemon.service.memory
    assert daemon.call(memory.try_take, MIB)
    with ThreadPoolExecutor() as threads, Client(daemon.url) as client, ExitStack() as gates:
        for url in list(batch)[1:]:
            gates.enter_context(bucket.hold(key=url.removeprefix("s3://data/"), after_bytes=1000))
        many = threads.submit(client.read_many, list(batch))
        eventually(lambda: len(memory.waiting) == 6)
        one = threads.submit(wrong_among, daemon, single)
        blocked = daemon.service.counters.blocked
        eventually(lambda: len(memory.waiting) == 7 and blocked.waiting == 2)
        daemon.call(memory.give_back, MIB)
        assert not one.result()
        gates.close()
        assert many.result() == list(batch.values())
    assert bucket.count("get", "single/00000") == 1


def test_a_reader_goes_around_memory_that_stands_still(bucket, start_daemon, monkeypatch):
    monkeypatch.setattr(fetcher, "_MEMORY_PATIENCE_S", 0.01)
    daemon = start_daemon("--fill-memory=1MiB")
    assert daemon.call(daemon.service.memory.try_take, MIB)
    assert not wrong_among(daemon, put_many(bucket, 1))
    daemon.call(daemon.service.memory.give_back, MIB)


def test_a_block_larger_than_the_memory_is_streamed_at_once(bucket, start_daemon, monkeypatch):
    monkeypatch.setattr(fetcher, "_MEMORY_PATIENCE_S", 3600)
    daemon = start_daemon("--fill-memory=2MB", "--read-deadline=1h")
    bodies = put_many(bucket, 1, 3 * 10**6)
    assert not wrong_among(daemon, bodies)
    (failure,) = outcome(daemon, post(daemon, bodies, warm=True))["failures"]
    assert failure["code"] == "does_not_fit"
    assert "--fill-memory" in failure["message"]
    assert "--cache-size" not in failure["message"]


def test_a_block_larger_than_the_share_of_prefetch_is_prefetched(bucket, start_daemon):
    daemon, bodies = start_daemon("--fill-memory=2MB"), put_many(bucket, 2, 1_900_000)
    assert outcome(daemon, post(daemon, bodies, warm=True))["ready"] == 2


def test_a_fill_that_the_system_refuses_memory_becomes_a_plain_stream(bucket, daemon, monkeypatch):
    def refuse(size):
        raise MemoryError

    monkeypatch.setattr(pipeline, "bytearray", refuse, raising=False)
    assert not wrong_among(daemon, put_many(bucket, 2, 5 * MIB))


@pytest.mark.parametrize("shortage", [MemoryError(), RuntimeError("can't start new thread")])
@pytest.mark.parametrize("step", [(Finder, "find"), (Transfer, "begin"), (Transfer, "read")])
def test_any_other_lack_of_memory_is_a_retryable_503(bucket, daemon, monkeypatch, step, shortage):
    async def refuse(*arguments, **options):
        raise shortage

    ((url, body),) = put_many(bucket, 1).items()
    with monkeypatch.context() as patch:
        patch.setattr(*step, refuse)
        answer = attempt(daemon, url)
    assert (answer.status, is_retryable(answer)) == (503, True)
    assert "memory" in answer.error["message"]
    assert read(daemon, url) == body


@pytest.mark.parametrize(
    "step", [(Answer, "read"), (Answer, "feed"), (Answer, "on_body")], ids=lambda step: step[1]
)
def test_a_body_that_lack_of_memory_breaks_off_is_resumed(bucket, daemon, monkeypatch, step):
    calls, usual = itertools.count(), getattr(*step)

    def fail_each_third(*arguments):
        if next(calls) % 3 == 2:
            raise MemoryError
        return usual(*arguments)

    bodies = put_many(bucket, 1, 3 * MIB)
    monkeypatch.setattr(*step, fail_each_third)
    assert not wrong_among(daemon, bodies)
    assert bucket.count("get") > 1


def test_fewer_fills_run_at_once_after_the_system_refuses_memory(bucket, daemon, monkeypatch):
    memory, bodies = daemon.service.memory, put_many(bucket, 8, 3 * MIB)

    def allocate(size):
        if memory.used_bytes > 7 * MIB:
            raise MemoryError
        return bytearray(size)

    monkeypatch.setattr(pipeline, "bytearray", allocate, raising=False)
    with ThreadPoolExecutor(1) as thread, bucket.hold(op="get", after_bytes=1000) as gate:
        wrong = thread.submit(wrong_among, daemon, bodies, readers=8)
        eventually(lambda: memory.waiting)
        gate.release()
        assert not wrong.result()
    daemon.settle()
    assert daemon.service.usage().objects == len(bodies)
