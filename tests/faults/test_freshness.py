"""The four rules of freshness, jobs as leases, and what holds while the origin is down."""

import pytest

from cacheproxy import Client
from tests.faults.readers import (
    NO_CACHE,
    Reader,
    attempt,
    body_of,
    cache,
    is_retryable,
    loaded,
    metric,
    outcome,
    post,
    put_many,
    read,
    span,
)
from tests.support.daemons import eventually

TTL_S = 100
PAST_TTL_S = TTL_S + 1
URL = "s3://data/d/k"


@pytest.fixture
def start(start_daemon, bucket, clock):
    """A daemon that has ``d/k`` of both stores in its cache."""

    def start(*flags, **options):
        bucket.put("d/k", b"old", **options)
        daemon = start_daemon(f"--ttl={TTL_S}", *flags, clock=clock)
        cache(daemon, {URL: b"old", "gs://data/d/k": b"old"})
        bucket.reset_counts()
        return daemon

    return start


# Rule 1: what the daemon learns wins at once.

WAYS_TO_LEARN = {
    "no-cache": lambda client, url: client.read(url, fresh=True),
    "stat": lambda client, url: client.stat(url, fresh=True),
    "listing": lambda client, url: client.list(url[:-1]),
    "evict": lambda client, url: client.evict(url[:-1]),
}


@pytest.mark.parametrize("way", WAYS_TO_LEARN)
def test_what_the_daemon_learns_wins_at_once_and_outlasts_a_restart(bucket, start, store, way):
    daemon, url = start(), bucket.url("d/k", store)
    bucket.put("d/k", b"new")
    assert read(daemon, url) == b"old"
    with Client(daemon.url) as client:
        WAYS_TO_LEARN[way](client, url)
    assert read(daemon, url) == b"new"
    daemon.restart()
    assert read(daemon, url) == b"new"


@pytest.mark.parametrize("way", ["no-cache", "evict"])
def test_a_request_to_recheck_wins_over_immutable_and_over_a_job(bucket, start, way):
    daemon = start("--immutable=s3://data/d/")
    outcome(daemon, post(daemon, [URL] * 3))
    bucket.put("d/k", b"new")
    with Client(daemon.url) as client:
        WAYS_TO_LEARN[way](client, URL)
    assert read(daemon, URL) == b"new"


def test_evict_reaches_what_has_not_loaded_yet(bucket, start):
    daemon = start()
    cache(daemon, put_many(bucket, 200, 1, prefix="a/"))
    bucket.put("d/k", b"new")
    daemon.restart()
    with Client(daemon.url) as client:
        assert client.evict("s3://data/")[0] == 201
    assert read(daemon, URL) == b"new"


def test_a_deletion_once_seen_stays_seen(bucket, start, store):
    daemon, url = start(), bucket.url("d/k", store)
    bucket.delete("d/k")
    assert attempt(daemon, url, NO_CACHE).status == 404
    assert attempt(daemon, url).status == 404


@pytest.mark.parametrize("flags", [(), ("--immutable=s3://data/",)])
def test_a_404_is_never_remembered(bucket, start_daemon, flags):
    daemon = start_daemon(*flags)
    assert outcome(daemon, post(daemon, [URL, URL]))["failed"]
    assert attempt(daemon, URL).status == 404
    bucket.put("d/k", b"here")
    assert read(daemon, URL) == b"here"


# Rule 2: immutable objects.


def test_only_immutable_objects_are_never_rechecked(bucket, start, clock):
    daemon = start("--immutable=s3://data/d/")
    bucket.put("d/k", b"new")
    clock.advance(10**7)
    daemon.restart()
    outcome(daemon, post(daemon, [URL]))
    assert [read(daemon, URL), read(daemon, URL), bucket.count()] == [b"old", b"old", 0]
    assert read(daemon, "gs://data/d/k") == b"new"


def test_only_immutable_listings_are_cached(bucket, start):
    daemon = start("--immutable=s3://data/d/")
    with Client(daemon.url) as client:
        for prefix in ("s3://data/d/", "s3://data/", "gs://data/d/"):
            client.list(prefix)
        bucket.put("d/later", b"")
        assert len(client.list("s3://data/d/")) == 1
        assert len(client.list("s3://data/")) == len(client.list("gs://data/d/")) == 2
        client.evict("s3://data/d/")
        assert len(client.list("s3://data/d/")) == 2


def test_no_listing_is_cached_while_a_write_may_still_land(bucket, start):
    daemon = start("--immutable=s3://data/d/", "--allow-write=s3://data/")
    bucket.inject("reset", key="d/late")
    assert daemon.request("PUT", "/s3/data/d/late", b"late").error["retryable"]
    with Client(daemon.url) as client:
        assert len(client.list("s3://data/d/")) == 1
        bucket.put("d/late", b"late")
        assert len(client.list("s3://data/d/")) == 2


@pytest.mark.parametrize("before", ["--immutable=s3://data/", "--ttl=1d"])
def test_the_settings_of_this_start_decide(bucket, start_daemon, clock, before):
    bucket.put("d/k", b"old")
    lax = start_daemon(before, clock=clock)
    cache(lax, {URL: b"old"})
    lax.stop()
    bucket.put("d/k", b"new")
    clock.advance(61)
    assert read(start_daemon(clock=clock, cache_dir=lax.cache_dir), URL) == b"new"


# Rule 3: jobs.


def test_a_job_checks_once_and_a_new_job_sees_every_change(bucket, start, clock, store):
    daemon, url = start(), bucket.url("d/k", store)
    outcome(daemon, post(daemon, [url], job="first"))
    assert read(daemon, url) == b"old"
    checks = bucket.count()
    assert checks == 1

    bucket.put("d/k", b"new")
    clock.advance(PAST_TTL_S)
    outcome(daemon, post(daemon, [url], job="first"))
    assert (read(daemon, url), bucket.count()) == (b"old", checks)

    daemon.request("DELETE", "/v1/jobs/first")
    assert read(daemon, url) == b"new"
    bucket.put("d/k", b"newer")
    post(daemon, [url], job="second")
    assert read(daemon, url) == b"newer"


def test_a_job_makes_no_read_fresh_that_it_is_not_expecting(bucket, start, clock):
    daemon = start()
    outcome(daemon, post(daemon, [URL], job="once"))
    assert read(daemon, URL) == b"old"
    bucket.put("d/k", b"new")
    clock.advance(PAST_TTL_S)
    assert read(daemon, URL, {"X-Cacheproxy-Job": "once"}) == b"new"


def test_a_new_job_is_not_served_on_an_older_jobs_check(bucket, start):
    daemon = start()
    outcome(daemon, post(daemon, [URL], job="older"))
    bucket.put("d/k", b"new")
    with bucket.hold():
        post(daemon, [URL], job="newer")
        reader = Reader(daemon, URL)
        eventually(lambda: daemon.context.connections.busy or metric(daemon, "reads_total") > 2)
    assert body_of(reader.finish()) == b"new"


def test_a_change_during_a_job_is_served_and_reported(bucket, start, caplog):
    daemon = start()
    manifest = post(daemon, [URL] * 3)
    outcome(daemon, manifest)
    assert read(daemon, URL) == b"old"
    bucket.put("d/k", b"new")
    with Client(daemon.url) as client:
        client.list("s3://data/d/")
    assert read(daemon, URL) == b"new"
    status = outcome(daemon, manifest)
    assert (status["changed"], status["changed_urls"]) == (1, [URL])
    assert URL in caplog.text


def test_an_idle_job_expires_and_then_keeps_nothing_fresh(bucket, start, clock):
    daemon = start("--job-idle=500s")
    manifest = post(daemon, [URL] * 9)
    outcome(daemon, manifest)
    bucket.put("d/k", b"new")
    for _ in range(2):
        clock.advance(400)
        daemon.keep_house()
        assert read(daemon, URL) == b"old"
    clock.advance(501)
    daemon.keep_house()
    assert daemon.get(f"/v1/manifests/{manifest}").error["code"] == "manifest_not_found"
    assert read(daemon, URL) == b"new"


def test_one_listing_checks_a_folder_and_finds_what_changed(bucket, start, store):
    daemon, bodies = start(), put_many(bucket, 600, 10, store=store)
    outcome(daemon, post(daemon, bodies, warm=True, job="first"))
    daemon.request("DELETE", "/v1/jobs/first")
    changed, deleted = (bucket.url(key, store) for key in ("d/00400", "d/00500"))
    bucket.put("d/00400", b"changed")
    bucket.delete("d/00500")
    bucket.behaviour.latency_s = 0.02
    bucket.reset_counts()
    outcome(daemon, post(daemon, bodies, warm=True, job="second"))
    assert (read(daemon, changed), attempt(daemon, deleted).status) == (b"changed", 404)
    assert bucket.count() < 60


def test_a_bucket_that_forbids_listing_is_checked_key_by_key(bucket, start):
    daemon, bodies = start(), put_many(bucket, 40, 10)
    cache(daemon, bodies)
    bucket.behaviour.deny_listing = True
    bucket.put("d/00030", b"changed")
    assert outcome(daemon, post(daemon, bodies, warm=True))["failed"] == 0
    assert read(daemon, "s3://data/d/00030") == b"changed"


# Rule 4: any other read.


@pytest.mark.parametrize("restart", [False, True])
def test_nothing_is_served_that_was_replaced_more_than_the_ttl_ago(
    bucket, start, clock, store, restart
):
    daemon, url = start(), bucket.url("d/k", store)
    bucket.put("d/k", b"new")
    clock.advance(TTL_S / 2)
    if restart:
        daemon.restart()
    assert (read(daemon, url), bucket.count()) == (b"old", 0)
    clock.advance(TTL_S / 2)
    assert read(daemon, url) == b"new"


def test_a_recheck_of_an_unchanged_object_moves_no_body(bucket, start, clock, store):
    daemon, url = start(), bucket.url("d/k", store)
    clock.advance(PAST_TTL_S)
    assert read(daemon, url) == read(daemon, url) == b"old"
    assert (bucket.count(), bucket.sent_bytes()) == (1, 0)


def test_the_ttl_counts_from_the_request_not_from_a_late_answer(bucket, start, clock):
    daemon = start()
    with bucket.hold(decided=True) as gate:
        early = Reader(daemon, URL, NO_CACHE)
        gate.wait()
        bucket.put("d/k", b"new")
        clock.advance(PAST_TTL_S)
    early.finish()
    assert read(daemon, URL) == b"new"


def test_a_young_object_is_trusted_for_a_tenth_of_its_age(bucket, start, clock, store):
    daemon, url = start(modified_at=clock() - 300), bucket.url("d/k", store)
    bucket.put("d/k", b"new")
    clock.advance(10)
    assert read(daemon, url) == b"old"
    clock.advance(25)
    assert read(daemon, url) == b"new"


def test_a_clock_that_is_set_back_does_not_prolong_trust(bucket, start, clock):
    daemon = start()
    daemon.stop()
    bucket.put("d/k", b"new")
    clock.advance(-86_400)
    daemon.start()
    assert read(daemon, URL) == b"new"


def test_a_range_from_the_known_end_rechecks(bucket, start, store):
    daemon, url = start(), bucket.url("d/k", store)
    assert attempt(daemon, url, span(3)).status == 416
    bucket.put("d/k", b"old and more")
    assert read(daemon, url, span(3)) == b" and more"
    assert read(daemon, url) == b"old and more"


# While the origin is down.


@pytest.mark.parametrize("fault", [503, "reset"])
def test_a_failed_recheck_is_an_error_and_keeps_the_bytes(bucket, start, clock, fault, no_retries):
    daemon = start()
    clock.advance(PAST_TTL_S)
    bucket.inject(fault)
    assert is_retryable(attempt(daemon, URL))
    bucket.clear_faults()
    assert (read(daemon, URL), bucket.sent_bytes()) == (b"old", 0)


def test_a_live_job_and_immutable_prefixes_read_on_while_the_origin_is_down(
    bucket, start, clock, no_retries
):
    daemon = start("--immutable=gs://data/")
    outcome(daemon, post(daemon, [URL], job="live"))
    assert read(daemon, URL) == b"old"
    bucket.down()
    clock.advance(PAST_TTL_S)
    post(daemon, [URL], job="live")
    assert read(daemon, URL) == read(daemon, "gs://data/d/k") == b"old"


def test_serve_stale_covers_an_outage_but_no_refusal_and_no_request_to_recheck(
    bucket, start, clock, no_retries
):
    daemon = start("--serve-stale")
    loaded(daemon)
    clock.advance(PAST_TTL_S)
    bucket.inject(503)
    assert read(daemon, URL) == b"old"
    assert metric(daemon, "stale_reads_total") == 1
    assert is_retryable(attempt(daemon, URL, NO_CACHE))
    bucket.clear_faults()
    bucket.inject(403)
    # Until a recheck behind the read has its answer, the origin still counts as down.
    eventually(lambda: attempt(daemon, URL).status == 403)
    bucket.clear_faults()
    bucket.inject(503)
    assert is_retryable(attempt(daemon, URL))
