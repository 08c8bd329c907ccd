"""Manifests, read-ahead and bulk rechecks, through the real daemon."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from cacheproxy import Client
from cacheproxy._daemon.policy.ramp import FIRST_WIDTH
from cacheproxy._daemon.store.pages import Pages
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.support.daemons import eventually


def put(bucket, count, size=1000, folder="train/"):
    contents = {f"{folder}{n:05}": Synthetic(size, n) for n in range(count)}
    for key, content in contents.items():
        bucket.put(key, content)
    return [bucket.url(key) for key in contents]


def post(daemon, urls, **fields):
    answer = daemon.request("POST", "/v1/manifests", {"urls": urls, **fields})
    assert answer.status == 201
    return answer.json()["id"]


def settled(daemon, manifest_id):
    return daemon.get(f"/v1/manifests/{manifest_id}?wait=30").json()


@pytest.mark.parametrize(("eviction", "least", "most"), [("planned", 0.5, 0.62), ("lru", 0.8, 1.1)])
def test_half_a_cache_is_reused_only_when_planned(bucket, start_daemon, eviction, least, most):
    urls = put(bucket, 400, 100_000)
    daemon = start_daemon("--cache-size=21MB", f"--eviction={eviction}")
    with Client(daemon.url) as client:
        for epoch in range(2):
            bucket.reset_counts()
            order = random.Random(epoch).sample(urls, len(urls))
            assert [url for url, _ in client.stream(order)] == order
    assert least <= bucket.count("get") / len(urls) <= most


def test_four_jobs_fetch_a_dataset_once(bucket, daemon):
    urls = put(bucket, 200)
    orders = [random.Random(job).sample(urls, len(urls)) for job in range(4)]
    with Client(daemon.url) as client, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda order: len(list(client.stream(order))), orders)) == [200] * 4
    hedges = daemon.status()["origins"]["s3"]["hedges"]
    assert 200 <= bucket.count("get") <= 200 + hedges


def test_a_second_job_gets_half_of_the_requests(bucket, start_daemon):
    daemon = start_daemon("--prefetch-requests=8")
    first, second = put(bucket, 100, folder="a/"), put(bucket, 100, folder="b/")
    with bucket.hold(op="get", times=8) as blocked:
        ids = [post(daemon, first)]
        blocked.wait(8)
        ids.append(post(daemon, second))
        with bucket.hold(op="get") as later:
            blocked.release()
            later.wait(8)
            assert 3 <= sum(call.key.startswith("b/") for call in later.calls[:8]) <= 5
    assert [settled(daemon, each)["ready"] for each in ids] == [100, 100]


def test_a_demand_read_passes_a_prefetcher_at_its_limit(bucket, start_daemon):
    daemon = start_daemon("--prefetch-requests=4")
    urls = put(bucket, 50)
    with bucket.hold(op="get", times=4) as gate:
        post(daemon, urls)
        gate.wait(4)
        assert daemon.get("/s3/data/train/00040").headers["X-Cache"] == "miss"


def test_a_limit_on_a_jobs_bytes_stops_its_prefetch_and_no_read(bucket, start_daemon):
    daemon = start_daemon("--prefetch-job-bytes=1MB")
    urls = put(bucket, 50, 100_000)
    status = settled(daemon, post(daemon, urls, warm=True))
    assert status["state"] == "full"
    assert 9 <= status["ready"] <= 12
    assert len(Client(daemon.url).read_many(urls)) == 50


def test_a_jobs_status_foretells_the_next_epoch(bucket, start_daemon):
    daemon = start_daemon("--cache-size=11MB")
    settled(daemon, post(daemon, put(bucket, 300, 100_000)))
    (job,) = daemon.status()["jobs"]
    assert job["fetched_bytes"] == bucket.sent_bytes()
    assert 19e6 < job["next_epoch_bytes"] < 21e6


def test_a_later_manifest_is_the_next_epoch_even_if_the_last_was_left_early(bucket, daemon):
    urls = put(bucket, 200)
    # All is cached first, so that a batch is read in its order.
    settled(daemon, post(daemon, urls, job="run"))
    client = Client(daemon.url)
    client.read_many(urls[:100], job="run")
    second = post(daemon, urls[::-1], job="run")
    client.read_many(urls[::-1], job="run")
    eventually(lambda: len(daemon.status()["jobs"][0]["manifests"]) == 1)
    assert settled(daemon, second)["read"] >= 150


def test_entries_that_failed_in_an_outage_are_fetched_after_it(bucket, daemon, no_retries):
    urls = put(bucket, 6)
    bucket.inject(503)
    manifest = post(daemon, urls[:5])
    assert settled(daemon, manifest)["failed"] == 5
    bucket.clear_faults()
    Client(daemon.url).read(urls[5])
    eventually(lambda: settled(daemon, manifest)["ready"] == 5)
    assert settled(daemon, manifest)["failures"] == []


def test_a_ranged_entry_fetches_only_its_bytes(bucket, daemon):
    bucket.put("shard", Synthetic(50 * BLOCK_BYTES, 1))
    start, end = 7 * BLOCK_BYTES - 5, 7 * BLOCK_BYTES + 5
    manifest = post(daemon, [{"url": bucket.url("shard"), "start": start, "end": end}])
    assert settled(daemon, manifest)["ready"] == 1
    answer = daemon.get("/s3/data/shard", {"Range": f"bytes={start}-{end - 1}"})
    assert answer.headers["X-Cache"] == "prefetched"
    assert Synthetic(50 * BLOCK_BYTES, 1).matches(answer.body, start)
    assert bucket.sent_bytes() == 10
    assert settled(daemon, manifest)["read"] == 1


@pytest.mark.parametrize("blocks", [6, 24], ids=["two fit", "none fits"])
def test_shards_pass_through_a_smaller_cache_about_once(bucket, start_daemon, blocks):
    daemon = start_daemon("--cache-size=70MB")
    urls = put(bucket, 48 // blocks, blocks * BLOCK_BYTES)
    post(daemon, urls)
    for number, url in enumerate(urls):
        assert Synthetic(blocks * BLOCK_BYTES, number).matches(Client(daemon.url).read(url))
    # Until sizes are known, the first blocks of several shards are fetched, and may have to go.
    assert bucket.count("get") <= 48 + 2 * len(urls) + daemon.status()["origins"]["s3"]["hedges"]


def test_a_job_does_not_open_all_its_connections_at_once(bucket, daemon):
    first, *rest = put(bucket, 300)
    with Client(daemon.url) as client:
        # Until a job knows a size, it fetches few objects at once anyway.
        job = client.prefetch([first])
        job.wait()
        with bucket.hold(op="get") as gate:
            job.extend(rest)
            gate.wait(FIRST_WIDTH, 60)
            origin = daemon.status()["origins"]["s3"]
            assert origin["in_flight"] <= FIRST_WIDTH + origin["hedges"]
        job.wait()
        assert len({call.key for call in bucket.log}) == 300


def test_read_ahead_follows_a_sequential_reader_and_not_a_random_one(bucket, daemon):
    bucket.put("events", Synthetic(10 * BLOCK_BYTES, 1))
    bucket.put("table", Synthetic(10 * BLOCK_BYTES, 2))
    client, step = Client(daemon.url), 2**17
    for start in range(0, 2**21, step):
        client.read(bucket.url("events"), start=start, end=start + step)
    for block in (8, 2, 5):
        client.read(bucket.url("table"), start=block * BLOCK_BYTES, end=block * BLOCK_BYTES + step)
    daemon.settle()
    assert (bucket.count("get", "events"), bucket.count("get", "table")) == (2, 3)


def test_the_blocks_of_a_whole_read_are_fetched_side_by_side(bucket, daemon):
    content = Synthetic(12 * BLOCK_BYTES, 1)
    bucket.put("big", content)
    with ThreadPoolExecutor(1) as pool:
        with bucket.hold(op="get", nth=2) as gate:
            answer = pool.submit(daemon.get, "/s3/data/big")
            gate.wait(6)
        assert content.matches(answer.result().body)


@pytest.mark.parametrize("others_fail", [False, True])
def test_read_ahead_that_found_no_memory_starts_once_while_its_reader_waits(
    bucket, daemon, monkeypatch, others_fail
):
    monkeypatch.setattr("cacheproxy._daemon.policy.timing.Hedging.take", lambda *_: False)
    content = Synthetic(12 * BLOCK_BYTES, 1)
    bucket.put("big", content)
    assert daemon.request("HEAD", "/s3/data/big").status == 200
    memory = daemon.service.memory
    assert daemon.call(memory.try_take, memory.background_bytes)
    with ThreadPoolExecutor(1) as pool:
        with bucket.hold(op="get", times=1) as gate:
            answer = pool.submit(daemon.get, "/s3/data/big")
            gate.wait()
            if others_fail:
                bucket.inject(400, op="get")
            daemon.call(memory.give_back, memory.background_bytes)
            eventually(lambda: bucket.count("get") > 1 and daemon.status()["cache"]["fills"] == 1)
            assert bucket.count("get") == 4
            bucket.clear_faults()
        assert content.matches(answer.result().body)


def test_a_new_version_costs_only_the_blocks_that_are_read(bucket, daemon):
    client = Client(daemon.url)
    bucket.put("big", Synthetic(6 * BLOCK_BYTES, 1))
    client.read(bucket.url("big"))
    bucket.put("big", Synthetic(6 * BLOCK_BYTES, 2))
    bucket.reset_counts()
    start = 3 * BLOCK_BYTES
    body = client.read(bucket.url("big"), start=start, end=start + 9, fresh=True)
    daemon.settle()
    assert Synthetic(6 * BLOCK_BYTES, 2).matches(body, start)
    assert bucket.sent_bytes() == BLOCK_BYTES


@pytest.mark.parametrize("may_list", [True, False])
def test_expired_objects_are_rechecked_by_listing_where_that_is_allowed(
    bucket, start_daemon, may_list
):
    now = [2e9]
    daemon = start_daemon(clock=lambda: now[0])
    urls, client = put(bucket, 200), Client(daemon.url)
    client.read_many(urls)
    daemon.settle()
    bucket.put("train/00150", b"new")
    bucket.behaviour.deny_listing = not may_list
    bucket.reset_counts()
    now[0] += 61
    bodies = [client.read(url) for url in urls]
    assert bodies[150] == b"new"
    assert bucket.count("get") == 1
    if may_list:
        assert bucket.count() <= 12
    else:
        assert (bucket.count("stat"), bucket.count("list")) == (200, 4)


def test_a_listing_that_does_not_pay_is_given_up(bucket, start_daemon):
    now = [2e9]
    daemon = start_daemon(clock=lambda: now[0])
    bucket.behaviour.page_size = 100
    urls, client = put(bucket, 3000)[::100], Client(daemon.url)
    client.read_many(urls)
    now[0] += 61
    for url in random.Random(0).sample(urls, len(urls)):
        client.read(url)
    assert 1 <= bucket.count("list") <= 6


def test_the_first_misses_warm_their_folder_and_no_other(bucket, start_daemon):
    daemon = start_daemon("--auto-warm=s3://data/train/")
    cats, _ = put(bucket, 40, folder="train/cats/"), put(bucket, 40, folder="train/dogs/")
    others = put(bucket, 40, folder="test/")
    Client(daemon.url).read_many([*others[:3], *cats[:3]])
    eventually(lambda: daemon.status()["cache"]["objects"] >= 43 and not daemon.status()["jobs"])
    assert daemon.status()["cache"]["objects"] == 43
    assert daemon.get("/s3/data/train/cats/00039").headers["X-Cache"] == "prefetched"


def test_auto_warm_evicts_nothing(bucket, start_daemon):
    daemon = start_daemon("--auto-warm=s3://data/", "--cache-size=5MB")
    Client(daemon.url).read_many(put(bucket, 100, 100_000)[:2])
    eventually(lambda: daemon.status()["cache"]["objects"] > 30 and not daemon.status()["jobs"])
    assert daemon.service.counters.evicted_blocks == 0
    assert bucket.count("get") < 50


def test_a_limit_on_bandwidth_holds_back_prefetch_and_no_read(bucket, start_daemon):
    daemon = start_daemon("--prefetch-bandwidth=1KB/s")
    manifest = post(daemon, put(bucket, 20, 100_000))
    eventually(lambda: daemon.get(f"/v1/manifests/{manifest}").json()["ready"])
    assert daemon.get("/s3/data/train/00019").headers["X-Cache"] == "miss"
    assert bucket.count("get") == 2


def test_a_manifest_whose_pages_are_lost_fails_no_stream(bucket, daemon, monkeypatch):
    async def lose(pages, position):
        raise OSError("the disk failed")

    monkeypatch.setattr(Pages, "get", lambda pages, position, most=1: [])
    monkeypatch.setattr(Pages, "load", lose)
    urls = put(bucket, 3)
    manifest = post(daemon, urls)
    assert settled(daemon, manifest)["state"] == "cancelled"
    for at in (3, 6):
        part = {"urls": urls, "at": at}
        assert daemon.request("POST", f"/v1/manifests/{manifest}/urls", part).status == 200
    assert len(Client(daemon.url).read_many(urls)) == 3
