"""The defaults that follow the machine, and the width that they give."""

import asyncio
import resource
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cacheproxy import Client
from cacheproxy._daemon.config import machine
from cacheproxy._daemon.fill.memory import MemoryBudget
from cacheproxy._daemon.origin.s3.origin import S3Origin
from cacheproxy._daemon.policy.ramp import FIRST_WIDTH, Ramp
from cacheproxy._daemon.policy.timing import Hedging
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.urls import parse_url
from tests.faults.readers import put_many
from tests.support.daemons import eventually, settings_from

MIB, GIB = 2**20, 2**30


@pytest.mark.parametrize(
    ("cores", "memory_bytes", "workers", "fill_mib", "requests"),
    [
        (2, GIB // 4, 0, (96, 96), 384),
        (2, 8 * GIB, 0, (96, 1024), 6144),
        (8, 32 * GIB, 2, (192, 4096), 6144),
        (96, 1024 * GIB, 8, (1024, 4096), 6144),
        (96, GIB, 8, (128, 128), 1024),
    ],
)
def test_the_defaults_suit_the_cores_and_the_memory(
    monkeypatch, cores, memory_bytes, workers, fill_mib, requests
):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    monkeypatch.setattr(machine, "memory_bytes", lambda: memory_bytes)
    service = settings_from("--cache-dir=/unused").service
    assert (service.fill_workers, service.prefetch_requests) == (workers, requests)
    assert (service.fill_memory_bytes // MIB, service.most_fill_memory_bytes // MIB) == fill_mib


@pytest.mark.parametrize(("flags", "limit_mib"), [([], 1024), (["--fill-memory=100MiB"], 100)])
def test_the_memory_grows_to_the_machines_means_but_not_past_a_flag(
    roomy, start_daemon, flags, limit_mib
):
    daemon = start_daemon(*flags)
    daemon.call(daemon.service.memory.widen_to, 100 * GIB)
    assert daemon.service.memory.limit_bytes == limit_mib * MIB


def test_the_memory_follows_what_readers_keep_in_flight_and_shrinks_after_them(monkeypatch):
    now = 0.0
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("cacheproxy._daemon.fill.memory.time", clock)
    monkeypatch.setattr("cacheproxy._daemon.fill.memory.busy_s", lambda: 0.0)
    memory = MemoryBudget(96 * MIB, GIB)
    for _ in range(6):
        while memory.try_take(BLOCK_BYTES, background=True):
            pass
        now, held_bytes = now + 0.1, memory.used_bytes
        memory.give_back(held_bytes)
    assert held_bytes == 192 * BLOCK_BYTES
    now += 60
    assert memory.try_take(1)
    assert memory.limit_bytes == 96 * MIB


def test_the_lowest_limit_of_the_cgroups_above_counts(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/system.slice/cacheproxy.service\n")
    (unit := tmp_path / "system.slice/cacheproxy.service").mkdir(parents=True)
    (unit / "memory.max").write_text("max\n")
    (unit.parent / "memory.max").write_text(f"{200 * MIB}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUP", tmp_path / "own")
    assert machine.memory_bytes() == 200 * MIB


@pytest.fixture
def roomy(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(machine, "memory_bytes", lambda: 8 * GIB)


@pytest.fixture
def wide_daemon(start_daemon, bucket):
    bucket.put("k", Synthetic(1000 * BLOCK_BYTES, 1))
    return start_daemon("--fill-memory=1GiB", "--cache-size=8GB", "--fill-workers=0")


@pytest.mark.parametrize(
    ("size", "objects", "ramped", "in_flight"),
    [
        (1000 * BLOCK_BYTES, 1, 0, 15),
        (1000 * BLOCK_BYTES, 1, 150, 140),
        (110_000, 4100, 4050, 4000),
    ],
    ids=["blocks at first", "blocks", "small objects"],
)
def test_with_no_flag_as_much_is_in_flight_as_the_ramp_finds_of_use(
    roomy, start_daemon, bucket, monkeypatch, size, objects, ramped, in_flight
):
    async def hang(*arguments):
        await asyncio.Event().wait()

    # The requests get no further than the origin's door, so that they take no descriptors.
    monkeypatch.setattr(resource, "getrlimit", lambda _: (20_000, 20_000))
    daemon = start_daemon("--cache-size=8GB", "--first-byte-timeout=1h", "--read-deadline=1h")
    bucket.put("0", Synthetic(size, 1))
    first, *rest = [bucket.url(str(number)) for number in range(objects)]
    origin = daemon.service.origins.client(parse_url(first))
    with Client(daemon.url) as client:
        job = client.prefetch([first if rest else (first, 0, BLOCK_BYTES)])
        job.wait(60)
        monkeypatch.setattr(S3Origin, "get", hang)
        monkeypatch.setattr(Hedging, "take", lambda *_: False)
        monkeypatch.setattr(origin, "ramp", SimpleNamespace(width=ramped, note=lambda _: None))
        job.extend(rest or [first])
        eventually(lambda: origin.counters.in_flight >= in_flight)
        daemon.keep_house()
        assert origin.counters.in_flight <= (ramped or 18)
        daemon.stop()


def test_a_job_widens_while_the_origin_keeps_up(roomy, start_daemon, bucket):
    # Every round is as quick as the last, and takes no CPU.
    daemon = start_daemon()
    urls = list(put_many(bucket, 1000, 10))
    origin = daemon.service.origins.client(parse_url(urls[0]))
    origin.ramp = Ramp(8, lambda: 0.0, lambda: 0.0)
    bucket.behaviour.latency_s = 0.05
    with Client(daemon.url) as client:
        assert client.prefetch(urls).wait(60).complete
    assert origin.prefetch_width() > 1.5 * FIRST_WIDTH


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
