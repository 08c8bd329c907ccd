"""Direct reads. The relay shows them: it sees the requests, and none of the bodies."""

import errno
import itertools
import os
import pickle
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from benchmarks.harness.damage import block_files, damage
from cacheproxy import AccessDeniedError, Client, InvalidRequestError, NotFoundError
from cacheproxy._client import blocks
from cacheproxy._client import stream as stream_module
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.limits import MAX_LOCATE_URLS
from tests.client.harms import HARMS, do_harm
from tests.faults.disks import drop_all_pages
from tests.support.daemons import eventually

HTTP_BATCH = "POST /v1/read"


def read_many(client, urls):
    return client.read_many(urls)


def stream(client, urls):
    return [body for _, body in client.stream(list(urls))]


each_way = pytest.mark.parametrize("way", [read_many, stream])


@pytest.fixture
def daemon(start_daemon):
    """No recheck comes between a test's reads."""
    return start_daemon("--immutable=s3://data/", "--allow-write=s3://data/")


@pytest.fixture
def cached(client, dataset):
    def cached(count=20, size=1000):
        bodies = dataset(count, size)
        with client.prefetch(bodies) as job:
            assert job.wait().complete
        return bodies

    return cached


def reads(daemon):
    return sum(daemon.metrics().reads().values())


def stop_the_streams_clock(monkeypatch):
    """So that no grant expires, until the test moves ``now``."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(stream_module, "time", clock)
    return clock


@each_way
@pytest.mark.parametrize("size", [0, 5000, BLOCK_BYTES])
def test_cached_objects_are_read_in_place_and_counted_once(
    relayed, relay, daemon, cached, way, size
):
    bodies = cached(8, size)
    for result in ("prefetched", "hit"):
        assert way(relayed, bodies) == list(bodies.values())
        relayed.status()  # The relay may still hold the report.
        metrics = daemon.metrics()
        assert metrics.reads()[result] == 8
        assert metrics.total("cacheproxy_read_bytes_total", result=result) == 8 * size
    assert (reads(daemon), relay.count(HTTP_BATCH)) == (16, 0)


@each_way
def test_more_urls_than_one_request_locates(relayed, relay, daemon, cached, way):
    bodies = cached(7)
    urls = list(bodies) * (MAX_LOCATE_URLS // 3)
    assert way(relayed, urls) == [bodies[url] for url in urls]
    relayed.status()
    assert (reads(daemon), relay.count(HTTP_BATCH)) == (len(urls), 0)


@each_way
def test_cached_cold_and_large_objects_mix_in_order(client, daemon, cached, put, way):
    bodies = cached(30)
    others = dict([put("cold", 10), put("large", BLOCK_BYTES + 1), put("é \n", 10)])
    urls = [*list(bodies)[:3], *others, *bodies, *others]
    assert way(client, urls) == [(bodies | others)[url] for url in urls]
    assert reads(daemon) == len(urls)


def test_a_report_that_nobody_waits_for_counts_and_spoils_no_later_answer(
    relayed, relay, daemon, cached
):
    bodies = cached(10)
    url = next(iter(bodies))
    for _ in range(3):
        relayed.read_many(bodies)
        assert relayed.read(url) == bodies[url]
    assert (reads(daemon), relay.connections) == (33, 1)
    relayed.read_many(bodies)
    relayed.close()
    assert reads(daemon) == 43


def test_a_restart_may_swallow_the_answer_to_a_report(client, daemon, cached):
    bodies = cached(10)
    client.read_many(bodies)
    daemon.restart()
    assert client.read_many(bodies) == list(bodies.values())


def test_failures_keep_their_places_among_direct_reads(client, bucket, cached):
    bodies = cached(10)
    urls = [bucket.url("absent"), *bodies, "no url"]
    absent, *read, malformed = client.read_many(urls, return_exceptions=True)
    assert read == list(bodies.values())
    assert (type(absent), type(malformed)) == (NotFoundError, InvalidRequestError)


def test_a_cold_stream_reads_in_place_what_the_prefetcher_brings(relayed, relay, daemon, dataset):
    bodies = dataset(300, size=20_000)
    assert stream(relayed, bodies) == list(bodies.values())
    assert reads(daemon) == 300
    assert relay.answered_bytes < 300 * 20_000 / 2


def test_a_stream_that_waits_for_the_origin_is_counted_as_waiting(daemon, bucket, put):
    url, body = put("a", 10)
    with bucket.hold(op="get") as gate, Client(daemon.url) as client, ThreadPoolExecutor() as pool:
        read = pool.submit(stream, client, [url])
        eventually(lambda: daemon.service.counters.blocked.waiting)
        gate.release()
        assert read.result() == [body]
    counted = daemon.metrics().reads()
    assert counted["waited"] + counted["miss"] == reads(daemon) == 1


def test_only_what_a_stream_has_given_counts(client, daemon, cached):
    bodies = cached(50)
    with client.stream(list(bodies)) as objects:
        list(itertools.islice(objects, 7))
    assert reads(daemon) == 7
    objects = client.stream(list(bodies))
    next(objects)
    del objects
    assert reads(daemon) == 8


def test_direct_reads_move_a_jobs_position(relayed, relay, cached):
    urls = list(cached(30))
    with relayed.prefetch(urls, paced=True) as job:
        relayed.read_many(urls[:12], job=job)
        assert (job.status().read, relay.count(HTTP_BATCH)) == (12, 0)


@pytest.mark.parametrize("direct", [True, False])
def test_a_batch_that_strays_from_its_manifest_takes_each_entry_once(daemon, cached, direct):
    urls = list(cached(40))
    batch = [*urls[:10], urls[3], *urls[20:25], urls[39], *urls[10:15], *urls[20:22]]
    order = [*urls[:30], urls[3]]
    with Client(daemon.url, direct=direct) as client, client.prefetch(order, paced=True) as job:
        client.read_many(batch, job=job)
        assert (job.status().read, reads(daemon)) == (10 + 1 + 5 + 5, len(batch))


def test_a_run_of_expected_reads_makes_no_other_object_fresh(start_daemon, bucket, dataset, put):
    clock = SimpleNamespace(now=time.time() + 10**6)
    daemon = start_daemon("--ttl=60s", clock=lambda: clock.now)
    bodies = dataset(20)
    urls = list(bodies)
    with Client(daemon.url) as client, client.prefetch([], paced=True) as job:
        client.read_many(urls)
        job.extend(urls[:10] + urls[11:])
        job.wait()
        clock.now += 61
        _, new = put("set/00010", 100)
        put("set/00011", 100)
        assert client.read_many(urls, job=job) == list((bodies | {urls[10]: new}).values())


@pytest.mark.parametrize(("age_s", "checksums"), [(0, 0), (2, 20)])
def test_only_a_file_that_was_just_filled_is_located_without_a_second_checksum(
    start_daemon, dataset, monkeypatch, age_s, checksums
):
    clock = SimpleNamespace(now=time.time())
    daemon = start_daemon("--immutable=s3://data/", clock=lambda: clock.now)
    bodies, seen = dataset(20), []
    monkeypatch.setattr(blocks, "crc32", lambda body: seen.append(1) or zlib.crc32(body))
    with Client(daemon.url) as client:
        client.prefetch(bodies).wait()
        clock.now += age_s
        assert client.read_many(bodies) == list(bodies.values())
    assert len(seen) == checksums


@each_way
def test_decay_before_the_first_read_gives_no_wrong_byte(start_daemon, dataset, way):
    clock = SimpleNamespace(now=time.time())
    daemon = start_daemon("--immutable=s3://data/", clock=lambda: clock.now)
    bodies = dataset(10)
    with Client(daemon.url) as client:
        client.prefetch(bodies).wait()
        for path in block_files(daemon.cache_dir):
            times = path.stat()
            damage(path, "the last bit")
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        clock.now += 2
        assert way(client, bodies) == list(bodies.values())


def test_a_stream_reports_even_if_the_daemon_dropped_its_idle_connection(client, daemon, cached):
    with client.stream(list(cached(50))) as objects:
        list(itertools.islice(objects, 10))
        daemon.call(daemon.context.connections.abort_all)
    assert reads(daemon) == 10


def test_direct_reads_keep_an_object_from_eviction(client, daemon, cached):
    urls = list(cached(20))
    client.read_many(urls[10:])
    client.read_many(urls[:10])
    client.close()
    cache = daemon.service.cache
    places = daemon.call(lambda: cache.eviction.places(0))
    order = sorted(urls, key=lambda url: places[cache.small_block(url).slot])
    assert order == urls[10:] + urls[:10]


def test_a_slow_stream_reports_its_position_and_asks_again(client, daemon, cached, monkeypatch):
    clock = stop_the_streams_clock(monkeypatch)
    with client.stream(list(cached(50))) as objects:
        list(itertools.islice(objects, 5))
        assert reads(daemon) == 0
        clock.now = time.monotonic() + 1
        next(objects)
        assert [job["reads"] for job in client.status()["jobs"]] == [5]


def test_a_report_that_is_sent_again_counts_once(relayed, relay, daemon, cached):
    bodies = cached(300)
    with relayed.stream(list(bodies)) as objects:
        next(objects)
        relay.cut("/v1/locate", after_bytes=20, times=2)
        assert len(list(objects)) == 299
    assert reads(daemon) == 300


@each_way
@pytest.mark.parametrize("harm", HARMS)
def test_files_harmed_after_their_checksum_give_no_wrong_byte(client, daemon, cached, way, harm):
    bodies = cached(10)
    way(client, bodies)
    paths = block_files(daemon.cache_dir)
    first = paths[0].read_bytes(), paths[0].stat()
    for path in paths[3:]:
        do_harm(path, harm, first)
    assert way(client, bodies) == list(bodies.values())
    assert reads(daemon) == 20


@each_way
@pytest.mark.parametrize("restart", [False, True])
def test_files_harmed_before_their_first_read_give_no_wrong_byte(
    client, daemon, cached, way, restart
):
    bodies = cached(10)
    for path in block_files(daemon.cache_dir):
        damage(path, "the last bit")
    if restart:
        daemon.restart()
        daemon.call(daemon.service.recovery.loaded.wait)
    assert way(client, bodies) == list(bodies.values())
    assert daemon.metrics().total("cacheproxy_damaged_blocks_total") == 10


def test_a_file_that_was_only_touched_is_read_in_place_again(relayed, relay, daemon, cached):
    bodies = cached()
    relayed.read_many(bodies)
    os.utime(block_files(daemon.cache_dir)[0], (5.5, 5.5))
    for _ in range(3):
        assert relayed.read_many(bodies) == list(bodies.values())
    assert relay.count(HTTP_BATCH) == 1


@each_way
@pytest.mark.parametrize("code", [errno.EAGAIN, errno.EOPNOTSUPP])
def test_a_read_that_the_kernel_refuses_to_make_from_memory_is_made_another_way(
    relayed, relay, daemon, cached, monkeypatch, way, code
):
    def preadv(fd, buffers, offset, flags):
        if flags:
            raise OSError(code, os.strerror(code))
        return os.preadv(fd, buffers, offset)

    bodies = cached()
    monkeypatch.setattr(blocks, "os", SimpleNamespace(**{**vars(os), "preadv": preadv}))
    for _ in range(5):
        assert way(relayed, bodies) == list(bodies.values())
    relayed.status()
    assert (reads(daemon), relay.count(HTTP_BATCH)) == (100, 0)


@each_way
@pytest.mark.parametrize(("count", "size"), [(100, 5000), (8, 300_000), (8, BLOCK_BYTES + 5)])
def test_what_has_left_memory_is_read_by_the_client_and_then_counts_as_verified(
    relayed, relay, daemon, cached, monkeypatch, way, count, size
):
    bodies, checked = cached(count, size), []
    way(relayed, bodies)
    drop_all_pages(daemon)
    monkeypatch.setattr(
        blocks, "crc32", lambda data, *crc: checked.append(len(data)) or zlib.crc32(data, *crc)
    )
    sums = []
    for _ in range(3):
        checked.clear()
        assert way(relayed, bodies) == list(bodies.values())
        relayed.status()
        sums.append(sum(checked))
    # The batch after one from the disk is taken to come from there too.
    assert (sums[0], sums[2]) == (count * size, 0)
    assert (reads(daemon), relay.count(HTTP_BATCH)) == (4 * count, 0)


@each_way
def test_a_disk_that_hangs_for_the_client_is_left_to_the_daemon(
    client, daemon, cached, monkeypatch, caplog, way
):
    bodies, released, hung = cached(), threading.Event(), []
    drop_all_pages(daemon)
    monkeypatch.setattr(blocks, "_DISK_PATIENCE_S", 0.05)
    monkeypatch.setattr(blocks, "_hint", lambda *it: hung.append(it) or released.wait())
    try:
        for _ in range(2):
            assert way(client, bodies) == list(bodies.values())
        assert (len(hung), reads(daemon)) == (1, 40)
    finally:
        released.set()
    assert "the cache's disk hangs" in caplog.text


def test_a_write_reaches_a_stream_that_has_read_ahead_from_the_disk(
    client, daemon, cached, monkeypatch
):
    stop_the_streams_clock(monkeypatch)
    urls = list(cached())
    drop_all_pages(daemon)
    with client.stream(urls) as objects:
        next(objects)
        client.write(urls[5], b"new")
        assert dict(objects)[urls[5]] == b"new"


@each_way
def test_ranges_and_extents_are_read_in_place(relayed, relay, daemon, put, way):
    bodies = dict([put("small", 5000), put("sparse", 3 * BLOCK_BYTES)])
    small, sparse = bodies
    starts = [*range(1000, 3 * BLOCK_BYTES, 1_500_000), BLOCK_BYTES - 50]
    entries = [(small, 10, 20), *((sparse, at, at + 100) for at in starts), (small, 4000, None)]
    with relayed.prefetch(entries) as job:
        assert job.wait().complete
    assert any(it.is_extent for it in daemon.call(daemon.service.cache.blocks_of, sparse))
    assert way(relayed, entries) == [bodies[url][start:end] for url, start, end in entries]
    relayed.status()
    assert (reads(daemon), relay.count(HTTP_BATCH)) == (len(entries), 0)


def test_ranges_that_are_read_in_place_move_their_job(relayed, relay, put):
    url, _ = put("sparse", 2 * BLOCK_BYTES)
    entries = [(url, at, at + 100) for at in range(0, 2 * BLOCK_BYTES, 500_000)]
    with relayed.prefetch(entries, paced=True) as job:
        job.wait()
        relayed.read_many(entries[:10], job=job)
        assert (job.status().read, relay.count(HTTP_BATCH)) == (10, 0)


def test_a_write_or_an_eviction_reaches_a_stream_that_holds_a_grant(
    client, daemon, cached, monkeypatch
):
    stop_the_streams_clock(monkeypatch)
    bodies = cached()
    urls = list(bodies)
    with client.stream(urls) as objects:
        next(objects)
        client.evict(urls[0])
        client.write(urls[5], b"new")
        assert dict(objects) == {url: bodies[url] for url in urls[1:]} | {urls[5]: b"new"}
    assert reads(daemon) == len(urls)


def test_stale_and_forbidden_objects_are_not_located(start_daemon, bucket, dataset, put):
    clock = SimpleNamespace(now=time.time() + 10**6)
    daemon = start_daemon("--ttl=60s", clock=lambda: clock.now)
    urls = list(dataset(10))
    with Client(daemon.url) as client:
        client.read_many(urls)
        daemon.settle()
        located = lambda: any(  # noqa: E731
            daemon.request("POST", "/v1/locate", {"urls": urls, "format": 2}).json()["objects"]
        )
        assert located()
        clock.now += 59.9
        assert not located()
        clock.now += 1
        _, new = put("set/00000", 100)
        assert client.read_many(urls)[0] == new
        _, newer = put("set/00000", 100)
        assert client.read_many(urls, fresh=True)[0] == newer

        daemon.restart("--allow=s3://data/other/")
        daemon.call(daemon.service.recovery.loaded.wait)
        assert not located()
        with pytest.raises(AccessDeniedError):
            client.read_many(urls)


@each_way
@pytest.mark.parametrize(("folder", "most_locates"), [("absent", 3), ("another cache", 8)])
def test_a_client_that_cannot_see_the_files_soon_stops_asking(
    relayed, relay, daemon, cached, tmp_path, way, folder, most_locates
):
    bodies = cached()
    (tmp_path / "another cache").mkdir()
    daemon.service.blocks_folders = [tmp_path / folder]
    for _ in range(10):
        assert way(relayed, bodies) == list(bodies.values())
    relayed.status()
    assert reads(daemon) == 10 * len(bodies)
    assert relay.count("POST /v1/locate") <= most_locates

    daemon.restart()
    daemon.call(daemon.service.recovery.loaded.wait)
    relayed.status()
    relay.requests.clear()
    assert way(relayed, bodies) == list(bodies.values())
    assert not relay.count(HTTP_BATCH)


def test_a_cache_folder_may_have_any_name(start_daemon, dataset, relay, relayed, tmp_path):
    daemon = start_daemon("--immutable=s3://data/", cache_dir=tmp_path / "é 100%25 #?")
    relay.target_url = daemon.url
    bodies = dataset(10)
    relayed.prefetch(bodies).wait()
    assert relayed.read_many(bodies) == list(bodies.values())
    assert not relay.count(HTTP_BATCH)


@each_way
def test_the_switch_turns_direct_reads_off(relay, cached, monkeypatch, way):
    bodies = cached()
    by_argument = Client(relay.url, direct=False)
    monkeypatch.setenv("CACHEPROXY_DIRECT_READS", "0")
    by_variable = Client(relay.url)
    monkeypatch.setenv("CACHEPROXY_DIRECT_READS", "of")
    for client in (by_argument, pickle.loads(pickle.dumps(by_variable))):
        with client:
            assert way(client, bodies) == list(bodies.values())
    assert not relay.count("POST /v1/locate")
    with pytest.raises(InvalidRequestError, match="CACHEPROXY_DIRECT_READS is 'of'"):
        Client(relay.url)


@pytest.fixture
def quick(relayed, cached, monkeypatch):
    """A stream whose next run has been asked for ahead, and what it has yet to give."""
    clock = stop_the_streams_clock(monkeypatch)
    bodies = cached(51)
    rare, *common = bodies
    urls = common * 60
    urls[1000] = rare
    with relayed.stream(urls) as objects:
        given = 0
        while objects._feed._ahead is None:
            next(objects)
            given += 1
        rest = [(url, bodies[url]) for url in urls[given:]]
        yield SimpleNamespace(objects=objects, given=given, rest=rest, rare=rare, clock=clock)


def test_a_quick_stream_asks_ahead_and_for_no_run_twice(quick, relay, daemon):
    assert list(quick.objects) == quick.rest
    assert (reads(daemon), relay.count(HTTP_BATCH)) == (3000, 0)
    assert relay.count("POST /v1/locate") <= 3000 / MAX_LOCATE_URLS + 4


def test_what_was_asked_for_ahead_and_never_given_does_not_count(quick, daemon):
    quick.objects.close()
    assert reads(daemon) == quick.given


def test_an_answer_that_expired_while_it_waited_is_not_used(quick, relay):
    objects = quick.objects
    left_in_run = objects._feed._ahead.position - quick.given
    assert list(itertools.islice(objects, left_in_run)) == quick.rest[:left_in_run]
    eventually(lambda: relay.count("POST /v1/locate") == 3)
    quick.clock.now = time.monotonic() + 1
    assert next(objects) == quick.rest[left_in_run]
    assert relay.count("POST /v1/locate") == 4


def test_a_run_that_is_left_early_is_not_followed_by_the_one_asked_for_ahead(quick):
    quick.objects._feed._grant.expires_at = -1.0
    assert list(quick.objects) == quick.rest


def test_a_write_reaches_a_run_that_was_asked_for_ahead(quick, client):
    changed = quick.rare
    assert changed in quick.objects._feed._ahead.entries
    client.write(changed, b"new")
    assert list(quick.objects) == [(url, b"new" if url == changed else b) for url, b in quick.rest]


def test_a_lost_answer_ahead_loses_no_object_and_no_count(quick, relay, daemon):
    relay.cut("/v1/locate", after_bytes=20, times=2)
    assert list(quick.objects) == quick.rest
    assert reads(daemon) == 3000


def test_a_report_outlasts_a_request_ahead_that_never_arrives(quick, relayed, daemon, monkeypatch):
    monkeypatch.setattr(relayed._transport, "ask_ahead", lambda *_: lambda: None)
    assert list(quick.objects) == quick.rest
    assert reads(daemon) == 3000


def test_a_stream_that_has_asked_ahead_rides_out_a_restart(quick, daemon):
    daemon.restart()
    assert list(quick.objects) == quick.rest


def test_a_forked_child_leaves_the_answer_ahead_to_its_parent(quick, relay):
    if not (pid := os.fork()):
        is_right = False
        try:
            is_right = list(quick.objects) == quick.rest
        finally:
            os._exit(0 if is_right else 1)
    assert os.waitpid(pid, 0)[1] == 0
    assert quick.objects._feed._ahead.collect() is not None
    quick.objects._feed._ahead = None
    assert list(quick.objects) == quick.rest
