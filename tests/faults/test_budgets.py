"""Disk, memory and descriptors stay within their limits, and nobody starves."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from benchmarks.harness.damage import block_files
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.faults.disks import du_bytes
from tests.faults.readers import (
    Reader,
    body_of,
    cache,
    loaded,
    metric,
    outcome,
    post,
    put_many,
    read,
    wrong_among,
)
from tests.support.daemons import eventually


@contextmanager
def sampling(measure):
    """Measure again and again on a thread, and once more at the end."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.01):
            samples.append(measure())

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampler.result()
    samples.append(measure())


def test_thirty_two_readers_over_ten_times_the_cache_stay_within_the_cap(bucket, start_daemon):
    cap_bytes = 4 * 10**6
    daemon, bodies = start_daemon(f"--cache-size={cap_bytes}"), put_many(bucket, 400, 100_000)
    with sampling(lambda: du_bytes(daemon.cache_dir)) as used:
        post(daemon, random.Random(0).sample(list(bodies), len(bodies)), warm=True)
        assert not wrong_among(daemon, bodies, readers=32)
    assert cap_bytes / 2 < max(used) <= cap_bytes


@pytest.mark.parametrize(("flag", "most"), [("--cache-size=1MB", 244), ("--max-blocks=50", 50)])
def test_one_byte_objects_run_out_neither_the_cap_nor_the_inodes(bucket, start_daemon, flag, most):
    daemon = start_daemon(flag)
    cache(daemon, put_many(bucket, 400, 1, prefix="k" * 900))
    daemon.stop()
    assert 10 < len(block_files(daemon.cache_dir)) <= most
    assert flag.startswith("--max") or du_bytes(daemon.cache_dir) <= 10**6


def test_a_smaller_cap_at_the_next_start_shrinks_the_cache(bucket, daemon):
    bodies = put_many(bucket, 50, 100_000)
    cache(daemon, bodies)
    daemon.restart("--cache-size=2MB")
    eventually(lambda: du_bytes(daemon.cache_dir) <= 2 * 10**6)
    assert not wrong_among(daemon, bodies)


@pytest.mark.parametrize("cap_bytes", [10**6, 10**7])
def test_an_object_larger_than_the_cache_streams_through(bucket, start_daemon, cap_bytes):
    daemon = start_daemon(f"--cache-size={cap_bytes}", "--fill-memory=16MiB")
    huge = Synthetic(8 * BLOCK_BYTES + 1)
    bucket.put("huge", huge)
    with sampling(lambda: du_bytes(daemon.cache_dir)) as used:
        assert huge.read() == read(daemon, "s3://data/huge")
    assert max(used) <= cap_bytes
    assert bucket.count("get") <= 9, "no block is fetched twice"
    (failure,) = outcome(daemon, post(daemon, ["s3://data/huge"], warm=True))["failures"]
    assert failure["code"] == "does_not_fit"


def test_eviction_under_a_paused_reader_spoils_nothing(bucket, start_daemon):
    daemon = start_daemon("--cache-size=30MB")
    first, second = (put_many(bucket, 1, 24 * 10**6, prefix=p, seed=ord(p)) for p in "ab")
    cache(daemon, first)
    with Reader(daemon, *first) as paused:
        paused.take(1000)
        assert not wrong_among(daemon, second)
        assert body_of(paused.finish()) in first.values()


def test_fills_wait_for_memory_rather_than_take_more(bucket, start_daemon):
    daemon, bodies = start_daemon("--fill-memory=16MiB"), put_many(bucket, 24, 3 * 2**20)
    bucket.behaviour.connection_bytes_per_s = 50e6
    with sampling(lambda: daemon.call(daemon.service.usage).fill_memory_bytes) as held:
        assert not wrong_among(daemon, bodies, readers=24)
    assert 0 < max(held) <= 16 * 2**20


@pytest.mark.parametrize("cache_size", ["1GB", "1MB"])
def test_two_hundred_paused_readers_take_bounded_memory_and_starve_nobody(
    bucket, spawn_daemon, cache_size
):
    daemon = spawn_daemon(f"--cache-size={cache_size}", "--fill-memory=64MiB")
    small, large = put_many(bucket, 1), put_many(bucket, 1, 2 * BLOCK_BYTES, prefix="large/")
    assert not wrong_among(daemon, small)
    loaded(daemon)
    process = psutil.Process(daemon.pid)
    rss_bytes, descriptors = daemon.rss_bytes(), process.num_fds()
    # One block each, or the test would move gigabytes. The socket takes only a part of it.
    contents = {bucket.url(f"p/{n}"): Synthetic(BLOCK_BYTES, n) for n in range(200)}
    for url, content in contents.items():
        bucket.put(url.removeprefix("s3://data/"), content)

    with ExitStack() as stack:
        paused = [stack.enter_context(Reader(daemon, url, slow=True)) for url in contents]
        for reader in paused:
            reader.take(1024)
        assert not wrong_among(daemon, large)
        assert body_of(paused[0].finish()) == Synthetic(BLOCK_BYTES, 0).read()
        # The fills, and the buffers of each connection. Their blocks would be 800 MiB.
        assert daemon.peak_rss_bytes() - rss_bytes < (64 + 200 * 1.5) * 2**20
    eventually(lambda: not metric(daemon, "fill_memory_bytes"))
    eventually(lambda: _files_and_clients(process, bucket) <= descriptors)


def test_five_thousand_aborted_reads_leave_nothing_open(bucket, spawn_daemon):
    daemon, chance = spawn_daemon("--cache-size=20MB"), random.Random(0)
    urls = [*put_many(bucket, 30, 2000), *put_many(bucket, 3, 2**20 + 1, prefix="large/")]
    cold = put_many(bucket, 50, prefix="stuck/")
    read(daemon, urls[0])
    loaded(daemon)
    process = psutil.Process(daemon.pid)
    descriptors = process.num_fds()
    with ExitStack() as gates:
        for url in cold:
            gates.enter_context(bucket.hold(key=url.removeprefix("s3://data/")))
        for _ in range(5000):
            with Reader(daemon, url := chance.choice([*urls * 9, *cold])) as reader:
                if url not in cold and chance.random() < 0.5:
                    reader.take(1)
    eventually(lambda: not metric(daemon, "fills"))
    eventually(lambda: _files_and_clients(process, bucket) <= descriptors)
    assert not wrong_among(daemon, cold)
    assert "Traceback" not in daemon.output()


def _files_and_clients(process: psutil.Process, bucket) -> int:
    """Descriptors, but for the pooled connections to the origin."""
    port = int(bucket.endpoint.rpartition(":")[2])
    pooled = sum(c.raddr[1:] == (port,) for c in process.net_connections("tcp"))
    return process.num_fds() - pooled
