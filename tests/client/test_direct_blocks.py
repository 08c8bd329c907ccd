"""Direct reads through an open file. The relay sees the requests, and none of those bytes."""

import io
import os
import random
import tarfile
import time
from types import SimpleNamespace

import pytest

from benchmarks.harness.damage import block_files
from cacheproxy import Client, ObjectChangedError
from cacheproxy._client import direct, direct_blocks
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.limits import MAX_REPORTED_STRETCHES
from tests.client.harms import HARMS, do_harm
from tests.faults.disks import drop_all_pages
from tests.support.daemons import eventually

MIB = 2**20
SIZE = 3 * BLOCK_BYTES + 1000
GET, LOCATE = "GET /s3/", "POST /v1/locate"


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--immutable=s3://data/", "--allow-write=s3://data/")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """No answer expires, until the test moves ``now``."""
    clock = SimpleNamespace(now=1.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(direct_blocks, "time", clock)
    monkeypatch.setattr(direct, "time", clock)
    return clock


@pytest.fixture
def shard(client, put):
    url, body = put("shard", SIZE)
    with client.prefetch([url]) as job:
        assert job.wait().complete
    return url, body


def read_through(client, url, piece_bytes=MIB, **options):
    with client.open(url, **options) as file:
        return b"".join(iter(lambda: file.read(piece_bytes), b""))


def read_bytes(daemon):
    return daemon.metrics().total("cacheproxy_read_bytes_total")


@pytest.mark.parametrize("piece_bytes", [5000, MIB, BLOCK_BYTES + 1, 2 * SIZE, -1])
def test_a_cached_shard_is_read_in_place_and_each_byte_counts_once(
    relayed, relay, daemon, shard, piece_bytes
):
    url, body = shard
    for epoch in (1, 2):
        assert read_through(relayed, url, piece_bytes) == body
        relayed.status()  # The relay may still hold the report.
        assert (relay.count(GET), read_bytes(daemon)) == (1, epoch * SIZE)


def test_random_reads_need_few_requests_however_many_they_are(relayed, relay, daemon, shard):
    url, body = shard
    places = random.Random(0).choices(range(0, SIZE - 100, 50_001), k=3 * MAX_REPORTED_STRETCHES)
    with relayed.open(url) as file:
        for place in places:
            file.seek(place)
            assert file.read(100) == body[place : place + 100]
    assert relay.count(GET) == 1
    assert relay.count(LOCATE) <= 8
    assert 0.9 * len(places) < sum(daemon.metrics().reads().values()) < 1.1 * len(places)


def test_a_partly_cached_file_acts_as_a_local_one(client, daemon, put, clock):
    url, body = put("shard", 6 * BLOCK_BYTES + 5)
    with client.prefetch([(url, n * BLOCK_BYTES, n * BLOCK_BYTES + 1) for n in (1, 2, 6)]) as job:
        job.wait()
    rng, local = random.Random(0), io.BytesIO(body)
    with client.open(url) as remote:
        for _ in range(300):
            if rng.random() < 0.5:
                place = rng.randrange(1, 7) * BLOCK_BYTES + rng.choice([-40_000, -1, 0, 1])
                assert remote.seek(place) == local.seek(place)
            length = rng.choice([1, 40_000, MIB])
            assert remote.read(length) == local.read(length)
            clock.now += rng.random() / 10


@pytest.mark.parametrize(("cached", "read_mib"), [(1, 3), (4, 9)])
def test_read_ahead_starts_before_the_first_missing_block(client, bucket, put, cached, read_mib):
    url, _ = put("shard", 12 * BLOCK_BYTES)
    with client.prefetch([(url, 0, cached * BLOCK_BYTES)]) as job:
        job.wait()
    with client.open(url) as file:
        for _ in range(read_mib * 4):
            file.read(MIB // 4)
        eventually(lambda: bucket.sent_bytes() > cached * BLOCK_BYTES)


def test_closing_a_file_counts_what_is_gone_since_and_fetches_nothing(
    client, daemon, bucket, shard
):
    url, _ = shard
    read_through(client, url)
    with client.open(url) as file:
        file.read(2 * BLOCK_BYTES + MIB)
        client.evict(url)
        client.read(url, 0, 10)
        daemon.settle()
        bucket.reset_counts()
    daemon.settle()
    assert (read_bytes(daemon), bucket.count()) == (SIZE + 2 * BLOCK_BYTES + MIB + 10, 0)


def test_a_report_that_is_sent_again_counts_once(relayed, relay, daemon, shard):
    with relayed.open(shard[0]) as file:
        file.read(MIB)
        relay.cut("/v1/locate", after_bytes=20)
    assert read_bytes(daemon) == MIB


def test_only_the_first_close_waits_for_a_silent_daemon(relayed, relay, shard):
    files = [relayed.open(shard[0]) for _ in range(3)]
    for file in files:
        file.read(MIB)
    relayed._transport.timeout_s = 0.1
    relay.cut("/v1/locate", after_bytes=0, silently=True, times=3)
    before = relay.count(LOCATE)
    for file in files:
        file.close()
    assert eventually(lambda: relay.count(LOCATE) - before) == 1


def test_tar_files_finish_their_entries_although_their_padding_is_never_read(client, bucket):
    urls = []
    for seed in range(12):
        rng, archive = random.Random(seed), io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for number in range(250):
                member = tarfile.TarInfo(f"{number}.jpg")
                member.size = rng.randrange(10_000, 30_000)
                tar.addfile(member, io.BytesIO(bytes(member.size)))
        urls.append(bucket.url(bucket.put(f"{seed}.tar", archive.getvalue()).key))
    with client.prefetch(urls, paced=True) as job:
        job.wait()
        for url in urls:
            with client.open(url, job=job) as file, tarfile.open(fileobj=file, mode="r:") as tar:
                assert sum(len(tar.extractfile(member).read()) for member in tar) > BLOCK_BYTES
        assert job.status().read == len(urls)


def test_they_move_a_jobs_position_only_once_they_are_made(relayed, relay, shard):
    url, body = shard
    with relayed.prefetch([url, url], paced=True) as job:
        with relayed.open(url, job=job) as file:
            file.read(SIZE - MIB)
            assert job.status().read == 0
            file.read(MIB)
            assert job.status().read == 1
        assert read_through(relayed, url, job=job) == body
        assert (job.status().read, relay.count(GET)) == (2, 1)


@pytest.mark.parametrize("located", [False, True])
@pytest.mark.parametrize("harm", HARMS)
def test_harmed_files_give_no_wrong_byte(client, daemon, shard, harm, located):
    url, body = shard
    if located:
        read_through(client, url)
    with client.open(url) as file:
        first = file.read(MIB if located else 0)
        paths = block_files(daemon.cache_dir)
        contents = [(path.read_bytes(), path.stat()) for path in paths]
        for path, neighbour in zip(paths, [*contents[1:], contents[0]], strict=True):
            do_harm(path, harm, neighbour)
        assert first + b"".join(iter(lambda: file.read(MIB), b"")) == body


@pytest.mark.parametrize("located", [False, True])
def test_a_file_never_reads_in_place_from_a_later_version(client, shard, located):
    url, body = shard
    with client.open(url) as file:
        file.read(MIB if located else 0)
        client.write(url, body[::-1])
        assert read_through(client, url) == body[::-1]
        with pytest.raises(ObjectChangedError):
            file.read(MIB)


def test_a_file_that_is_opened_in_place_has_the_same_info(client, shard):
    client.open(shard[0]).close()
    with client.open(shard[0]) as file:
        assert file.info == client.stat(shard[0])


def test_a_version_that_is_due_for_a_recheck_gets_one(start_daemon, put, clock):
    time_of_day = SimpleNamespace(now=time.time() + 10**6)
    daemon = start_daemon("--ttl=60s", clock=lambda: time_of_day.now)
    url, _ = put("shard", SIZE)
    with Client(daemon.url) as client:
        with client.prefetch([url]) as job:
            job.wait()
        with client.open(url) as file:
            file.read(MIB)
            put("shard", SIZE)
            time_of_day.now += 61
            clock.now += 61
            with pytest.raises(ObjectChangedError):
                file.read(MIB)


def test_an_open_file_rides_out_a_restart(client, daemon, shard, clock):
    url, body = shard
    with client.open(url) as file:
        first = file.read(MIB)
        daemon.restart()
        clock.now += 1
        assert first + file.read(SIZE) == body
        daemon.stop()
    assert file.closed


def test_a_shard_that_has_left_memory_is_read_from_the_disk_in_place(relayed, relay, daemon, shard):
    url, body = shard
    read_through(relayed, url)
    drop_all_pages(daemon)
    assert read_through(relayed, url) == body
    relayed.status()
    assert (relay.count(GET), read_bytes(daemon)) == (1, 2 * SIZE)


def test_a_small_range_that_has_left_memory_is_left_to_the_daemon(relayed, relay, daemon, shard):
    url, body = shard
    with relayed.open(url) as file:
        drop_all_pages(daemon)
        file.seek(MIB)
        assert file.read(10) == body[MIB : MIB + 10]
    assert relay.count(GET) == 2


@pytest.mark.parametrize(("folder", "locates"), [("absent", 1), ("another cache", 3)])
def test_a_client_that_cannot_see_the_files_soon_stops_asking(
    relayed, relay, daemon, shard, tmp_path, folder, locates
):
    url, body = shard
    (tmp_path / "another cache").mkdir()
    daemon.service.blocks_folders = [tmp_path / folder]
    for _ in range(3):
        assert read_through(relayed, url) == body
    asked = relay.count(LOCATE)
    assert read_through(relayed, url) == body
    # An attempt is a request for files, another for leave to read the disk, and a report.
    assert relay.count(LOCATE) == asked <= 3 * locates


def test_the_switch_turns_them_off(relay, shard):
    url, body = shard
    with Client(relay.url, direct=False) as client:
        assert read_through(client, url) == body
    assert not relay.count(LOCATE)


def test_a_forked_child_reports_its_own_reads_alone(client, daemon, shard):
    url, _ = shard
    with client.open(url) as file:
        file.read(MIB)
        if not (pid := os.fork()):
            try:
                file.read(2 * MIB)
                file.close()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
    assert read_bytes(daemon) == 3 * MIB
