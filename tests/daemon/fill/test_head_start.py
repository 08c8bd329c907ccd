"""A long job's small objects are fetched with no task each, and the rest as ever."""

import pytest

from cacheproxy import Client
from cacheproxy._daemon.origin.head_start import HeadStart
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.faults.readers import metric, outcome, post, put_many, wrong_among


@pytest.fixture
def begun(monkeypatch):
    keys, begin = [], HeadStart.__init__
    monkeypatch.setattr(HeadStart, "__init__", lambda *it: keys.append(it[2].key) or begin(*it))
    return keys


@pytest.fixture
def fetch(bucket, start_daemon, store, begun, monkeypatch):
    """``fetch(key)`` prefetches it in a job that is under way, and gives the job's status."""
    monkeypatch.setattr("cacheproxy._daemon.prefetch.runner._FETCHES_BEFORE_OWN_ORDERS", 1)
    monkeypatch.setattr("cacheproxy._daemon.policy.timing._UNINFORMED_HEDGE_DELAY_S", 3.0)
    daemon = start_daemon(signed=store == "s3")
    with Client(daemon.url) as client, client.prefetch(put_many(bucket, 40, store=store)) as job:
        assert job.wait(60).complete

        def run(key="k"):
            bucket.reset_counts()
            job.extend([bucket.url(key, store)])
            status = job.wait(60)
            assert key in begun
            return status

        run.daemon, run.read = daemon, lambda: client.read(bucket.url("k", store), job=job)
        yield run


@pytest.mark.parametrize("size", [0, 1000, 200_000, 300_000, BLOCK_BYTES])
@pytest.mark.parametrize("checksum", ["crc32c", None])
def test_an_object_of_any_size_takes_one_get_and_is_counted(bucket, fetch, size, checksum):
    bucket.put("k", content := Synthetic(size, 1), checksum=checksum)
    assert fetch().fetched_objects == 41
    assert (content.matches(body := fetch.read()), len(body), bucket.count("get")) == (
        True,
        size,
        1,
    )
    assert metric(fetch.daemon, "origin_requests_total", operation="get") == 41


@pytest.mark.parametrize("fault", ["corrupt", "cut", 503, "hang"])
def test_a_fault_costs_one_more_request(bucket, fetch, fault):
    bucket.put("k", content := Synthetic(1000, 1))
    bucket.inject(fault, times=1)
    assert fetch().complete
    assert (fetch.read(), bucket.count("get")) == (content.read(), 2)


def test_a_missing_object_is_reported(fetch):
    assert [failure.code for failure in fetch().failures] == ["not_found"]


def test_a_stop_in_mid_flight_leaves_nothing_behind(bucket, start_daemon, begun):
    daemon, bodies = start_daemon(), put_many(bucket, 400)
    urls = list(bodies)
    outcome(daemon, post(daemon, urls[:300], job="long"))
    with bucket.hold(op="get") as gate:
        post(daemon, urls[300:], job="long")
        gate.wait(20)
        assert set(begun) & {url.removeprefix("s3://data/") for url in urls[300:]}
        daemon.stop()
    daemon.start()
    assert not wrong_among(daemon, bodies)
