"""The defaults that follow the machine, and the width that they give."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cacheproxy import Client
from cacheproxy._daemon.config import machine
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES

MIB, GIB = 2**20, 2**30


@pytest.mark.parametrize(
    ("cores", "memory_bytes", "workers", "fill_mib"),
    [(2, 8 * GIB, 0, 96), (8, 32 * GIB, 2, 192), (96, 1024 * GIB, 8, 1024), (96, GIB, 8, 128)],
)
def test_the_defaults_suit_the_cores_and_the_memory(cores, memory_bytes, workers, fill_mib):
    assert machine.default_fill_workers(cores) == workers
    assert machine.default_fill_memory_bytes(cores, workers, memory_bytes) == fill_mib * MIB


def test_the_lowest_limit_of_the_cgroups_above_counts(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/system.slice/cacheproxy.service\n")
    (unit := tmp_path / "system.slice/cacheproxy.service").mkdir(parents=True)
    (unit / "memory.max").write_text("max\n")
    (unit.parent / "memory.max").write_text(f"{200 * MIB}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUP", tmp_path / "own")
    assert machine.memory_bytes() == 200 * MIB


@pytest.fixture
def wide_daemon(start_daemon, bucket):
    bucket.put("k", Synthetic(1000 * BLOCK_BYTES, 1))
    return start_daemon("--fill-memory=1GiB", "--cache-size=8GB", "--fill-workers=0")


def test_a_gibibyte_keeps_140_blocks_of_a_manifest_in_flight(wide_daemon, bucket):
    with Client(wide_daemon.url) as client:
        client.read(bucket.url("k"), 1, 2)
        with bucket.hold(op="get") as gate, client.prefetch([bucket.url("k")]) as job:
            gate.wait(140)
            assert job.status().ready == 0
            wide_daemon.stop()


def test_one_stream_reads_as_far_ahead_as_the_memory_allows(wide_daemon, bucket):
    with Client(wide_daemon.url) as client:
        assert client.prefetch([(bucket.url("k"), 0, 16 * BLOCK_BYTES)]).wait(60).complete
    with bucket.hold(op="get") as gate, ThreadPoolExecutor() as threads:
        read = threads.submit(wide_daemon.get, "/s3/data/k")
        gate.wait(50)
        assert not read.done()
        wide_daemon.stop()


def test_the_default_admits_fifty_million_objects_where_memory_allows():
    assert machine.default_max_blocks(64 * 2**30) >= 50_000_000
    assert machine.default_max_blocks(2**30) == 4_000_000
