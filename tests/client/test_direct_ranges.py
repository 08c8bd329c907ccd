"""Direct reads by single calls: ranges under a lease, and large objects."""

import multiprocessing
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cacheproxy import Client
from cacheproxy._client import direct, direct_blocks
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.support.daemons import eventually

SIZE = 2 * BLOCK_BYTES + 1000
GET, LOCATE = "GET /s3/", "POST /v1/locate"


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--immutable=s3://data/", "--allow-write=s3://data/")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """No lease ends, until the test moves ``now``."""
    clock = SimpleNamespace(now=1.0)
    clock.monotonic = lambda: clock.now
    for module in (direct, direct_blocks):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def shard(daemon, put):
    """Cached, and read once, which has verified it."""
    url, body = put("shard", SIZE)
    with Client(daemon.url) as client, client.prefetch([url]) as job:
        assert job.wait().complete
        client.read(url)
    return url, body


def reads(daemon):
    return sum(daemon.metrics().reads().values()) - 1


def read_some(client, shard, count, seed=0, **options):
    url, body = shard
    for start in random.Random(seed).choices(range(SIZE), k=count):
        assert client.read(url, start, start + 4000, **options) == body[start : start + 4000]


def test_many_ranges_need_few_requests_and_count_once(relayed, relay, daemon, shard):
    read_some(relayed, shard, 1200)
    relayed.status()
    assert relay.count(GET) == 2
    assert relay.count(LOCATE) < 20
    assert eventually(lambda: reads(daemon) >= 1200)
    assert reads(daemon) == 1200


def test_every_slice_is_pythons(client, shard):
    url, body = shard
    read_some(client, shard, 5)
    bounds = [None, -5, 0, BLOCK_BYTES - 1, BLOCK_BYTES + 1, SIZE - 1, SIZE, 2**70]
    buffer = bytearray(SIZE)
    for start in bounds:
        for end in bounds:
            count = client.readinto(url, buffer, start, end)
            is_right = client.read(url, start, end) == buffer[:count] == body[start:end]
            assert is_right, (start, end)


def test_reads_that_are_far_apart_take_no_lease(relayed, relay, shard, clock):
    for seed in range(5):
        read_some(relayed, shard, 1, seed)
        clock.now += 1
    assert (relay.count(GET), relay.count(LOCATE)) == (5, 0)


def test_after_one_large_object_the_next_is_read_in_place(relayed, relay, daemon, shard):
    url, body = shard
    relayed.read(url)
    with relayed.prefetch([url, url], paced=True) as job:
        assert relayed.read(url, job=job) == body
        assert (job.status().read, reads(daemon), relay.count(GET)) == (1, 2, 1)


def test_small_objects_after_a_large_one_soon_cost_one_request(relayed, relay, dataset, shard):
    for url in (shard[0], *dataset(20)):
        relayed.read(url)
    assert relay.count(LOCATE) < 10


def test_the_ranges_of_an_idle_client_move_its_job(relayed, relay, shard):
    url, _ = shard
    entries = [(url, start, start + 100) for start in range(0, SIZE, 300_000)]
    with relayed.prefetch(entries, paced=True) as job:
        for entry in entries[:20]:
            relayed.read(*entry, job=job)
        eventually(lambda: job.status().read == 20)
    assert relay.count(GET) == 2


def test_a_write_through_the_daemon_shows_at_once(client, daemon, shard):
    url, body = shard
    read_some(client, shard, 10)
    with Client(daemon.url) as writer:
        writer.write(url, body[::-1])
    read_some(client, (url, body[::-1]), 10)


def test_a_lease_does_not_outlast_its_objects_freshness(start_daemon, put, clock):
    time_of_day = SimpleNamespace(now=time.time() + 10**6)
    daemon = start_daemon("--ttl=60s", clock=lambda: time_of_day.now)
    with Client(daemon.url) as client:
        url, body = put("small", 1000)
        for fresh, wait_s in ((True, 0), (False, 61)):
            assert client.read(url) == body
            daemon.settle()
            assert {client.read(url, 5, 50) for _ in range(5)} == {body[5:50]}
            _, body = put("small", 1000)
            time_of_day.now += wait_s
            clock.now += wait_s
            assert client.read(url, 5, 50, fresh=fresh) == client.read(url, 5, 50) == body[5:50]


def test_a_block_that_is_read_in_parts_is_verified_again_for_leases(start_daemon, put, clock):
    time_of_day = SimpleNamespace(now=time.time())
    daemon = start_daemon("--immutable=s3://data/", clock=lambda: time_of_day.now)
    url, _ = put("block", BLOCK_BYTES)
    cache, store = daemon.service.cache, daemon.service.direct.store
    with Client(daemon.url) as client:
        client.prefetch([url]).wait()
        client.read(url, 0, 10)
        time_of_day.now += 61
        for is_verified in (False, True):
            for _ in range(4):
                client.read(url, 0, 10)
            assert daemon.call(lambda: store.was_verified(cache.small_block(url))) == is_verified


def test_threads_share_a_lease_and_each_read_counts_once(client, daemon, shard):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: read_some(client, shard, 700, seed), range(4)))
    assert eventually(lambda: reads(daemon) >= 2800)
    assert reads(daemon) == 2800


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_worker_reports_its_own_reads_as_it_ends(client, daemon, shard, monkeypatch):
    read_some(client, shard, 10)
    monkeypatch.setattr(direct_blocks, "_REPORT_AFTER_S", 1000)
    worker = multiprocessing.get_context("fork").Process(target=read_some, args=(client, shard, 7))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert eventually(lambda: reads(daemon) >= 17)
    assert reads(daemon) == 17


def test_a_client_that_holds_a_lease_can_be_pickled(client, shard):
    read_some(client, shard, 10)
    with pickle.loads(pickle.dumps(client)) as copy:
        read_some(copy, shard, 10)


def test_a_client_that_cannot_see_the_files_stops_asking(
    relayed, relay, daemon, shard, tmp_path, clock
):
    daemon.service.blocks_folders = [tmp_path / "absent"]
    for _ in range(3):
        read_some(relayed, shard, 10)
        clock.now += 1
    assert relay.count(LOCATE) == 1
