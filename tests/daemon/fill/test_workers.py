"""Fill workers, as real processes."""

import errno
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cacheproxy import Client
from cacheproxy._daemon.blocks import StoredFile
from cacheproxy._daemon.fill.workers import pool
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.support.daemons import eventually


@pytest.fixture
def daemon(start_daemon, bucket):
    """With two workers that are ready, and a job that knows the usual size."""
    daemon = start_daemon("--fill-workers=2")
    daemon.client = Client(daemon.url)
    daemon.job = daemon.client.prefetch(list(put(bucket, "first", [5000] * 64)))
    assert daemon.job.wait(60).complete
    eventually(lambda: len(daemon.service.workers.ready) == 2)
    yield daemon
    daemon.job.cancel()


def put(bucket, folder, sizes, store="s3"):
    contents = {f"{folder}/{n}": Synthetic(size, n) for n, size in enumerate(sizes)}
    for key, content in contents.items():
        bucket.put(key, content)
    return {bucket.url(key, store): content for key, content in contents.items()}


def assert_prefetched(daemon, contents):
    before = daemon.metrics().reads()["prefetched"]
    bodies = daemon.client.read_many(list(contents), job=daemon.job)
    for body, content in zip(bodies, contents.values(), strict=True):
        assert len(body) == content.size
        assert content.matches(body)
    assert daemon.metrics().reads()["prefetched"] == before + len(contents)


def agents_for(bucket, prefix):
    """Each process has its own."""
    return [call.headers["User-Agent"] for call in bucket.log if call.key.startswith(prefix)]


def pids(daemon):
    return {worker.process.pid for worker in daemon.service.workers.ready}


def test_workers_do_the_fetching_and_it_is_counted(daemon, bucket, store):
    contents = put(bucket, "more", [5000] * 50, store)
    agent = bucket.log[0].headers["User-Agent"]
    daemon.job.extend(contents)
    assert daemon.job.wait(60).complete
    agents = set(agents_for(bucket, "more/"))
    assert len(agents - {agent}) == len(agents) == 2
    assert_prefetched(daemon, contents)
    assert daemon.metrics().total("cacheproxy_origin_fetched_bytes_total") == 114 * 5000


def test_workers_fetch_the_blocks_of_large_objects(daemon, bucket, store):
    contents = put(bucket, "shard", [6 * BLOCK_BYTES + 5], store)
    daemon.job.extend(contents)
    assert daemon.job.wait(60).complete
    agents = agents_for(bucket, "shard/")
    assert agents.count(bucket.log[0].headers["User-Agent"]) == 0 < len(agents) == 7
    assert_prefetched(daemon, contents)


def test_a_corrupt_block_from_a_worker_fails_the_whole_object(daemon, bucket):
    ((url, content),) = put(bucket, "shard", [6 * BLOCK_BYTES]).items()
    with bucket.hold(op="get", times=1, decided=True) as gate:
        daemon.job.extend([url])
        gate.wait()
        bucket.inject("corrupt", op="get", times=1)
    assert [failure.code for failure in daemon.job.wait(60).failures] == ["integrity"]
    assert content.matches(daemon.client.read(url))


def test_the_blocks_of_a_worker_that_dies_are_fetched_by_the_daemon(daemon, bucket):
    contents = put(bucket, "shard", [3 * BLOCK_BYTES])
    daemon.client.read(bucket.url("shard/0"), 1, 2)
    with bucket.hold(op="get") as gate:
        daemon.job.extend(contents)
        gate.wait(2)
        for pid in pids(daemon):
            os.kill(pid, signal.SIGKILL)
    assert daemon.job.wait(60).complete
    assert_prefetched(daemon, contents)


def test_orders_in_workers_count_in_the_one_budget_for_memory(daemon, bucket):
    memory, budget_bytes = daemon.service.memory, daemon.service.settings.fill_memory_bytes
    with bucket.hold(op="get") as gate:
        daemon.job.extend(put(bucket, "more", [5000] * 20))
        gate.wait(20)
        assert memory.used_bytes >= 20 * 5000
    assert memory.limit_bytes == budget_bytes - budget_bytes // 8


def test_what_is_unusual_comes_out_the_same(daemon, bucket):
    contents = put(bucket, "odd", [0, 4000, 4000, 300_000, 2 * BLOCK_BYTES])
    bucket.inject("corrupt", key="odd/1", times=1)
    bucket.inject("cut", key="odd/2", times=1)
    daemon.job.extend([*contents, bucket.url("absent")])
    assert [failure.code for failure in daemon.job.wait(60).failures] == ["not_found"]
    assert_prefetched(daemon, contents)
    assert bucket.count("get", "odd/3") == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_that_dies_or_hangs_is_replaced_and_fails_no_read(
    daemon, bucket, monkeypatch, number
):
    contents, victims = put(bucket, "more", [5000] * 20), pids(daemon)
    with bucket.hold(op="get") as gate:
        daemon.job.extend(contents)
        gate.wait(20)
        for pid in victims:
            os.kill(pid, number)
    monkeypatch.setattr(pool, "_HUNG_AFTER_S", 1.0)
    bodies = daemon.client.read_many(list(contents), job=daemon.job)
    assert all(map(Synthetic.matches, contents.values(), bodies))
    assert daemon.job.wait(60).complete
    eventually(lambda: len(pids(daemon) - victims) == 2)
    assert not any(map(psutil.pid_exists, victims))


def test_an_answer_that_a_write_overtook_is_not_kept(daemon, bucket):
    bucket.put("k", b"old")
    with bucket.hold(op="get", times=1, decided=True) as gate:
        daemon.job.extend([bucket.url("k")])
        gate.wait()
        bucket.put("k", b"new")
        daemon.client.evict(bucket.url("k"))
    daemon.job.wait(60)
    assert daemon.client.read(bucket.url("k"), job=daemon.job) == b"new"


def test_repeats_ranges_and_other_stores_among_a_run_are_each_fetched_once(daemon, bucket):
    contents = put(bucket, "more", [5000] * 6) | put(bucket, "google", [5000] * 3, "gs")
    urls = list(contents)
    daemon.job.extend([urls[0], urls[1], urls[0], (urls[2], 0, 10), *urls[3:]])
    status = daemon.job.wait(60)
    assert (status.ready, status.failed) == (64 + 10, 0)
    assert len(agents_for(bucket, "more/")) + len(agents_for(bucket, "google/")) == 9


def test_a_reader_that_waits_for_a_worker_shares_its_fetch(daemon, bucket):
    ((url, content),) = put(bucket, "more", [5000]).items()
    with bucket.hold(op="get") as gate, ThreadPoolExecutor() as threads:
        daemon.job.extend([url])
        gate.wait()
        read = threads.submit(daemon.client.read, url, job=daemon.job)
        eventually(lambda: daemon.service.counters.blocked.waiting)
        gate.release()
        assert content.matches(read.result())
    assert (bucket.count("get", "more/0"), daemon.metrics().reads()["waited"]) == (1, 1)


@pytest.mark.parametrize("cap", ["--cache-size=20MB", "--max-blocks=600"])
def test_workers_do_the_fetching_for_a_full_cache_too(start_daemon, bucket, cap):
    daemon = start_daemon("--fill-workers=1", cap)
    contents = put(bucket, "set", [20_000 + 100 * (n % 200) for n in range(1500)])
    with Client(daemon.url) as client:
        client.prefetch(list(contents)[:64]).wait(60)
        eventually(lambda: daemon.service.workers.ready)
        for url, body in client.stream(list(contents) * 2):
            assert contents[url].matches(body)
            assert daemon.service.cache.space.used_bytes <= daemon.service.cache.space.cap_bytes
    agents = agents_for(bucket, "set/")
    assert agents[-1000:].count(agents[0]) < 500


def test_what_a_worker_hands_back_is_served_from_memory_while_the_disk_hangs(
    daemon, bucket, monkeypatch
):
    ((url, content),), is_well = put(bucket, "more", [300_000]).items(), threading.Event()
    files = daemon.service.cache.volume[0].files
    write = files.write
    monkeypatch.setattr(files, "write", lambda *it: is_well.wait() and write(*it))
    try:
        daemon.job.extend([url])
        eventually(lambda: daemon.service.memory.used_bytes == content.size)
        assert content.matches(daemon.client.read(url, job=daemon.job))
    finally:
        is_well.set()
    status = daemon.job.wait(60)
    assert (status.fetched_objects, status.fetched_bytes) == (65, 64 * 5000 + content.size)
    assert bucket.count("get", "more/0") == 1


def test_what_cannot_be_stored_is_fetched_once_and_reported(daemon, bucket, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "the disk failed")

    monkeypatch.setattr(daemon.service.cache.volume[0].files, "write", fail)
    daemon.job.extend(put(bucket, "more", [300_000]))
    assert [failure.code for failure in daemon.job.wait(60).failures] == ["disk_failed"]
    assert bucket.count("get", "more/0") == 1


def test_workers_end_with_a_daemon_that_is_killed(bucket, spawn_daemon):
    daemon = spawn_daemon("--fill-workers=1")
    with Client(daemon.url) as client, client.prefetch(list(put(bucket, "k", [9] * 64))) as job:
        job.wait(60)
    (worker,) = eventually(psutil.Process(daemon.pid).children)
    daemon.kill()

    def has_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)


def test_a_hung_disk_hands_an_order_back_to_the_daemon(daemon, bucket, monkeypatch):
    contents, is_well = put(bucket, "more", [5000] * 5), threading.Event()
    disk = daemon.service.cache.volume[0]
    monkeypatch.setattr(disk.files, "delete", lambda file_id: is_well.wait())

    def hang():
        disk.space.take("gone", 0)
        disk.delete(StoredFile(disk.new_id(), "gone", 0))

    daemon.call(hang)
    monkeypatch.setattr("cacheproxy._daemon.store.volume._STALLED_AFTER_S", 60)
    try:
        daemon.job.extend(contents)
        eventually(lambda: len(agents_for(bucket, "more/")) == 5)
        assert set(agents_for(bucket, "more/")) == set(agents_for(bucket, "first/0"))
    finally:
        is_well.set()
    assert daemon.job.wait(60).complete


def test_the_time_that_a_reader_waits_for_a_worker_counts_toward_its_deadline(daemon, bucket):
    ((url, content),) = put(bucket, "more", [5000]).items()
    with bucket.hold(op="get") as gate, ThreadPoolExecutor() as threads:
        daemon.job.extend([url])
        gate.wait()
        with daemon.impatient(seconds=0.2):
            answer = threads.submit(daemon.get, "/s3/data/more/0")
            eventually(lambda: daemon.service.counters.blocked.waiting)
        for pid in pids(daemon):
            os.kill(pid, signal.SIGKILL)
        assert answer.result().error["code"] == "origin_timeout"
        assert daemon.service.usage().fills, "the daemon's own request has 30 s, and goes on"
    assert content.matches(daemon.client.read(url, job=daemon.job))


def test_objects_that_outgrow_their_reservations_stay_within_the_workers_share_of_memory(
    start_daemon, bucket, monkeypatch
):
    daemon, size = start_daemon("--fill-workers=1", "--fill-memory=8MiB"), 900_000
    passed, take = [], pool.Workers._take

    def measure(workers, worker, report):
        passed.append(sum(len(outcome.body or b"") for outcome in report.outcomes))
        take(workers, worker, report)

    monkeypatch.setattr(pool.Workers, "_take", measure)
    contents = put(bucket, "large", [size] * 24)
    with Client(daemon.url) as client, client.prefetch(list(put(bucket, "k", [9] * 64))) as job:
        job.wait(60)
        eventually(lambda: daemon.service.workers.ready)
        (pid,) = pids(daemon)
        with bucket.hold(op="get") as gate:
            job.extend(contents)
            gate.wait(len(contents))
            # It then finds all the answers at once.
            os.kill(pid, signal.SIGSTOP)
            gate.release()
            eventually(lambda: all(bucket.sent_bytes(f"large/{n}") for n in range(24)))
            os.kill(pid, signal.SIGCONT)
        assert job.wait(60).complete
    assert size <= max(passed) <= 2**20


def with_a_worker(start_daemon, bucket, *flags, size=5000):
    daemon = start_daemon("--fill-workers=1", *flags)
    daemon.client = Client(daemon.url)
    daemon.job = daemon.client.prefetch(list(put(bucket, "first", [size] * 64)))
    assert daemon.job.wait(60).complete
    eventually(lambda: daemon.service.workers.ready)
    return daemon


def test_workers_leave_the_smallest_budget_room_for_a_block(start_daemon, bucket):
    daemon = with_a_worker(start_daemon, bucket, "--fill-memory=4MiB")
    with daemon.job:
        daemon.client.read(*put(bucket, "large", [2 * BLOCK_BYTES]))
        daemon.settle()
        assert daemon.service.usage().blocks == 64 + 2


def test_unanswered_orders_leave_memory_to_other_prefetches(start_daemon, bucket):
    daemon = with_a_worker(start_daemon, bucket, "--fill-memory=32MiB", size=300_000)
    memory = daemon.service.memory
    with daemon.job, bucket.hold(op="get") as gate:
        daemon.job.extend(put(bucket, "silent", [300_000] * 100))
        gate.wait(54)
        assert 0 < memory.used_bytes <= memory.background_bytes * 2 // 3
        assert memory.limit_bytes - memory.background_bytes == 8 * 2**20


def test_a_block_that_a_reader_waits_for_is_taken_back_from_a_slow_worker(daemon, bucket):
    ((url, content),) = put(bucket, "shard", [2 * BLOCK_BYTES]).items()
    daemon.client.read(url, 1, 2)
    with daemon.impatient(seconds=4), bucket.hold(op="get", times=1, after_bytes=1000) as gate:
        daemon.job.extend([url])
        gate.wait()
        assert (
            daemon.client.read(url, BLOCK_BYTES, BLOCK_BYTES + 9)
            == content.read()[BLOCK_BYTES:][:9]
        )
    assert daemon.job.wait(60).complete
    gets = [it.headers["User-Agent"] for it in bucket.log if (it.op, it.key) == ("get", "shard/0")]
    assert gets.count(agents_for(bucket, "first/0")[0]) == 2


def test_what_workers_fetch_for_a_pin_counts_as_pinned(daemon, bucket):
    put(bucket, "pinned", [5000] * 300)
    assert daemon.client.pin("s3://data/pinned/").complete
    assert len(set(agents_for(bucket, "pinned/"))) > 1
    assert daemon.status()["cache"]["pinned_bytes"] == 300 * 5000


def test_a_disk_that_failed_once_is_well_again_when_a_worker_has_written(daemon, bucket):
    daemon.call(daemon.service.cache.volume[0].note_error, OSError(errno.ENOSPC, "No space"))
    assert not daemon.status()["cache"]["disk_healthy"]
    daemon.job.extend(put(bucket, "more", [5000] * 20))
    assert daemon.job.wait(60).complete
    assert daemon.status()["cache"]["disk_healthy"]
