"""Prefetch works from what is missing now, and one bucket's trouble is no other's."""

from contextlib import ExitStack

import pytest

from cacheproxy import Client
from cacheproxy._daemon.policy.cursor import MOST_SETBACKS
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.daemon.prefetch.test_planning import post, put, settled
from tests.support.daemons import eventually


def evict(daemon):
    assert daemon.request("POST", "/v1/evict", {"prefix": "s3://data/"}).status == 200


def results(daemon, urls):
    return {daemon.get("/s3/" + url.removeprefix("s3://")).headers["X-Cache"] for url in urls}


@pytest.mark.parametrize("refusal", [400, 403, 503])
def test_what_failed_is_fetched_when_the_bucket_answers_again(bucket, daemon, no_retries, refusal):
    first, *rest = put(bucket, 50)
    bucket.inject(refusal)
    manifest = post(daemon, [first, *rest])
    assert settled(daemon, manifest)["failed"] == 50
    bucket.clear_faults()
    assert results(daemon, [first]) == {"miss"}
    eventually(lambda: settled(daemon, manifest)["ready"] == 49)
    assert [failure["url"] for failure in settled(daemon, manifest)["failures"]] == [first]
    assert results(daemon, rest) == {"prefetched"}


def test_a_key_that_stays_refused_is_given_up(bucket, daemon):
    refused, *others = put(bucket, 10)
    bucket.inject(403, key="train/00000")
    manifest = post(daemon, [refused, bucket.url("absent")])
    for url in others:
        settled(daemon, manifest)
        Client(daemon.url).read(url)
        daemon.keep_house()
    assert settled(daemon, manifest)["failed"] == 2
    assert bucket.count("get", "train/00000") == 1 + MOST_SETBACKS
    assert bucket.count("get", "absent") == 1


@pytest.mark.parametrize("warm", [False, True])
def test_what_is_evicted_before_its_read_is_fetched_again(bucket, daemon, warm):
    urls = put(bucket, 50)
    manifest = post(daemon, urls, warm=warm)
    settled(daemon, manifest)
    assert results(daemon, urls[:10]) == {"prefetched"}
    evict(daemon)
    assert settled(daemon, manifest)["ready"] == 50
    assert results(daemon, urls[10:]) == {"prefetched"}
    assert bucket.count("get") == 50 + 40


def test_a_loss_is_made_good_for_a_job_that_did_not_hold_the_block(bucket, daemon):
    urls = put(bucket, 20)
    holder, other = post(daemon, urls, warm=True), post(daemon, [*put(bucket, 30, 9, "b/"), *urls])
    assert [settled(daemon, each)["state"] for each in (holder, other)] == ["done", "done"]
    evict(daemon)
    settled(daemon, other)
    assert results(daemon, urls) == {"prefetched"}


def test_a_finished_warm_up_undoes_an_evict_only_for_a_reader(bucket, daemon):
    first, *rest = put(bucket, 20)
    manifest = post(daemon, [first, *rest], warm=True)
    settled(daemon, manifest)
    evict(daemon)
    status = settled(daemon, manifest)
    assert (status["state"], status["ready"], bucket.count("get")) == ("done", 0, 20)
    assert results(daemon, [first]) == {"miss"}
    daemon.settle()
    settled(daemon, manifest)
    assert results(daemon, rest) == {"prefetched"}


def test_an_entry_that_is_dropped_again_and_again_is_given_up(bucket, daemon):
    manifest = post(daemon, put(bucket, 1))
    for _ in range(MOST_SETBACKS + 3):
        settled(daemon, manifest)
        evict(daemon)
    assert settled(daemon, manifest)["ready"] == 0
    assert bucket.count("get") == 1 + MOST_SETBACKS


@pytest.mark.parametrize("size", [1000, 2 * BLOCK_BYTES])
def test_an_entry_that_its_own_check_finds_changed_counts_once(bucket, daemon, size):
    urls = put(bucket, 3, size)
    daemon.request("DELETE", f"/v1/manifests/{settled(daemon, post(daemon, urls))['id']}")
    bucket.put("train/00000", Synthetic(size, 7))
    bucket.delete("train/00001")
    status = settled(daemon, post(daemon, urls))
    assert (status["ready"], status["failed"]) == (2, 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_large_objects_after_many_small_ones_are_fetched_once(bucket, start_daemon, workers):
    daemon = start_daemon("--cache-size=40MB", f"--fill-workers={workers}")
    if workers:
        eventually(lambda: daemon.call(daemon.service.workers.can_take_orders))
    urls = [*put(bucket, 600, 10_000, "small/"), *put(bucket, 150, 600_000, "large/")]
    job = post(daemon, urls, job="run")
    with Client(daemon.url) as client:
        for start in range(0, len(urls), 10):
            settled(daemon, job)
            client.read_many(urls[start : start + 10], job="run")
    assert bucket.sent_bytes() <= 1.02 * (600 * 10_000 + 150 * 600_000)


def test_ranks_in_step_fetch_each_shard_once(bucket, start_daemon):
    daemon, size = start_daemon("--cache-size=160MB"), 9_000_000
    urls, client = put(bucket, 32, size), Client(daemon.url)
    with ExitStack() as stack:
        jobs = []
        for rank in range(8):
            # Each takes all that it may before the next has begun.
            jobs.append(stack.enter_context(client.prefetch(urls[rank::8], paced=True)))
            jobs[-1].wait()
        for first in range(0, 32, 8):
            for start in range(0, size, BLOCK_BYTES):
                for url, job in zip(urls[first:], jobs, strict=False):
                    client.read(url, start, start + BLOCK_BYTES, job=job)
                daemon.settle()
    assert bucket.sent_bytes() <= 1.02 * 32 * size


def test_what_a_warm_up_left_does_not_stop_a_later_jobs_prefetch(bucket, start_daemon):
    daemon, urls = start_daemon("--cache-size=10MB"), put(bucket, 70, 100_000)
    with Client(daemon.url).prefetch(urls[10:]) as warm_up:
        warm_up.wait()
    settled(daemon, post(daemon, urls))
    assert results(daemon, urls[:10]) == {"prefetched"}


def put_elsewhere(bucket, count, size=1000):
    for number in range(count):
        bucket.put(str(number), Synthetic(size, number), bucket="other")
    return [f"s3://other/{number}" for number in range(count)]


@pytest.mark.parametrize("size", [400_000, 3_000_000])
@pytest.mark.parametrize(
    "flag", ["--prefetch-requests=8", "--fill-memory=8MiB", "--cache-size=12MB"]
)
def test_a_silent_bucket_takes_no_prefetch_from_another(bucket, start_daemon, flag, size):
    daemon = start_daemon(flag, "--first-byte-timeout=100s", "--read-deadline=100s")
    urls = put(bucket, 101, size)
    silent = post(daemon, urls[:1], warm=True)
    settled(daemon, silent)
    gates = [bucket.hold(key=f"train/{number:05}") for number in range(101)]
    daemon.request("POST", f"/v1/manifests/{silent}/urls", {"urls": urls[1:]})
    gates[1].wait()
    status = settled(daemon, post(daemon, put_elsewhere(bucket, 40), warm=True))
    for gate in gates:
        gate.release()
    assert (status["state"], status["ready"]) == ("done", 40)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_throttled_bucket_leaves_another_its_limit(bucket, start_daemon, workers):
    daemon = start_daemon("--prefetch-requests=64", f"--fill-workers={workers}")
    if workers:
        eventually(lambda: daemon.call(daemon.service.workers.can_take_orders))
    bucket.inject(503, rate=0.3)
    settled(daemon, post(daemon, put(bucket, 300, 10), warm=True))
    bucket.clear_faults()
    first, *rest = put_elsewhere(bucket, 100)
    healthy = post(daemon, [first], warm=True)
    settled(daemon, healthy)
    assert daemon.status()["origins"]["s3"]["concurrency_limit"] < 48
    with bucket.hold(op="get") as gate:
        daemon.request("POST", f"/v1/manifests/{healthy}/urls", {"urls": rest})
        eventually(lambda: len({call.key for call in gate.calls}) >= 64)
    assert settled(daemon, healthy)["ready"] == 100
