"""The daemon as a process, killed at the worst moments."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks import crashes
from benchmarks.harness.damage import block_files
from cacheproxy import Client
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.faults.readers import (
    NO_CACHE,
    Reader,
    attempt,
    loaded,
    metric,
    noise,
    put_many,
    read,
    wrong_among,
)
from tests.support.daemons import eventually


def test_kills_under_load_with_damaged_files_give_no_wrong_byte():
    counts = crashes.run(rounds=3, longest_round_s=0.4)
    assert (counts.wrong, counts.failed) == (0, 0)
    assert counts.reads > 0
    assert counts.damaged_blocks > 0


def test_a_kill_during_fills_leaves_no_half_object_and_no_orphan(bucket, spawn_daemon, tmp_path):
    whole, large = put_many(bucket, 20), put_many(bucket, 1, 2 * BLOCK_BYTES, prefix="large/")
    first = spawn_daemon()
    assert not wrong_among(first, whole)
    with bucket.hold(after_bytes=BLOCK_BYTES + 100_000) as gate, Reader(first, *large) as reader:
        reader.take(BLOCK_BYTES // 2)
        gate.wait()
        eventually(lambda: len(block_files(tmp_path / "cache")) > len(whole))
        first.kill()
        assert reader.finish() is None

    second = spawn_daemon()
    loaded(second)
    assert not wrong_among(second, whole | large)
    eventually(lambda: not metric(second, "fills"))
    assert metric(second, "cache_blocks") == len(whole) + 2
    eventually(lambda: len(block_files(tmp_path / "cache")) == len(whole) + 2)


def test_a_kill_brings_back_no_version_that_was_replaced_or_evicted(bucket, spawn_daemon):
    flag = "--immutable=s3://data/"
    old = put_many(bucket, 2)
    first = spawn_daemon(flag)
    assert not wrong_among(first, old)
    first.stop()

    new = put_many(bucket, 2, seed=9)
    rechecked, evicted = new
    second = spawn_daemon(flag)
    assert read(second, rechecked, NO_CACHE) == new[rechecked]
    with Client(second.url) as client:
        client.evict(evicted)
    second.kill()
    assert not wrong_among(spawn_daemon(flag), new)


def test_the_client_rides_out_a_kill_in_mid_body_and_its_job_goes_on(bucket, spawn_daemon):
    bodies = put_many(bucket, 300)
    bodies["s3://data/d/00100"] = noise(2**20)
    bucket.put("d/00100", bodies["s3://data/d/00100"])
    first = spawn_daemon()
    with Client(first.url) as client, ThreadPoolExecutor() as pool:
        with bucket.hold(key="d/00100", after_bytes=500_000) as gate:
            streamed = pool.submit(lambda: dict(client.stream(list(bodies))))
            gate.wait()
            eventually(lambda: sum(first.metrics().reads().values()) >= 100)
            first.kill()
        second = spawn_daemon(f"--listen={first.url.removeprefix('http://')}")
        assert streamed.result() == bodies
    assert attempt(second, "s3://data/d/00299").headers["X-Cache"] == "hit"
