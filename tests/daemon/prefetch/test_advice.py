import pytest

from cacheproxy import Client
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.prefetch.advice import warn_of_bucket
from cacheproxy._protocol.urls import parse_url
from tests.support.daemons import eventually


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name.endswith(".advice")]


def test_a_job_on_a_far_and_cold_bucket_is_warned_once_of_each(bucket, daemon, store, caplog):
    headers = {"x-amz-storage-class": "GLACIER_IR", "x-goog-storage-class": "COLDLINE"}
    urls = [bucket.url(bucket.put(str(n), b"x", headers=headers).key, store) for n in range(80)]
    bucket.behaviour.latency_s = 0.2
    with Client(daemon.url) as client:
        client.prefetch(urls).wait()
    far, cold = eventually(lambda: warnings(caplog)[1:] and warnings(caplog))
    assert "seems far away" in far
    assert f"cacheproxy doctor {store}://data/" in far
    assert {"s3": "GLACIER_IR", "gs": "COLDLINE"}[store] in cold


@pytest.mark.parametrize("storage_class", ["STANDARD", "INTELLIGENT_TIERING"])
def test_the_usual_latency_and_classes_bring_no_warning(caplog, storage_class):
    info = ObjectInfo(1, "v", "v", 0, headers=(("x-amz-storage-class", storage_class),))
    warn_of_bucket("job", parse_url("s3://data/a"), info, 0.1)
    assert not warnings(caplog)
