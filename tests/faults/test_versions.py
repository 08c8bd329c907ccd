"""A successful read is exactly one version's bytes, whenever the object changes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from cacheproxy import Client
from cacheproxy._demo.bucket import SimulatedBucket
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.faults.readers import (
    NO_CACHE,
    Reader,
    attempt,
    body_of,
    cache,
    is_retryable,
    noise,
    read,
    span,
    wrong_among,
)
from tests.support.daemons import eventually

SIZE = BLOCK_BYTES + 50_000
OLD, NEW = noise(SIZE, 1), noise(SIZE, 2)


def is_one_version(answer, *versions) -> bool:
    """All of one version, or else a failure that no client can take for a body."""
    return answer is None or is_retryable(answer) or body_of(answer) in versions


@pytest.fixture(params=["honours conditions", "ignores conditions"])
def any_origin(request, bucket):
    if request.param == "ignores conditions":
        bucket.inject("ignore_conditions")


@pytest.mark.usefixtures("any_origin")
@pytest.mark.parametrize("cached", [0, BLOCK_BYTES])
def test_an_overwrite_between_two_blocks_never_mixes(bucket, daemon, store, cached):
    url = bucket.url("k", store)
    # With a block that stays unread, or the check of the whole would catch what the version should.
    unread = bytes(BLOCK_BYTES)
    bucket.put("k", OLD + unread, checksum=None)
    assert read(daemon, url, span(cached, cached + 10)) == OLD[cached : cached + 10]
    daemon.settle()
    bucket.put("k", NEW + unread, checksum=None)
    assert is_one_version(attempt(daemon, url, span(1, SIZE)), OLD[1:], NEW[1:])
    assert not wrong_among(daemon, {url: NEW + unread})


@pytest.mark.usefixtures("any_origin")
@pytest.mark.parametrize("new_size", [10, 100_000, 200_000])
def test_an_overwrite_before_a_resume_never_mixes(bucket, daemon, store, new_size):
    url, old, new = bucket.url("k", store), OLD[:100_000], NEW[:new_size]
    bucket.put("k", old, checksum=None)
    bucket.inject("cut", op="get", times=1)
    with bucket.hold(op="get", times=1, after_bytes=50_000) as gate:
        reader = Reader(daemon, url)
        gate.wait()
        eventually(lambda: daemon.service.counters.origins[store].fetched_bytes)
        bucket.put("k", new, checksum=None)
    assert is_one_version(reader.finish(), old, new)
    assert not wrong_among(daemon, {url: new})


def test_a_deletion_between_two_blocks_is_never_a_short_body(bucket, daemon, store):
    url = bucket.url("k", store)
    bucket.put("k", OLD)
    read(daemon, url, span(0, 10))
    daemon.settle()
    bucket.delete("k")
    answer = attempt(daemon, url)
    assert answer is None or answer.status == 404 or is_retryable(answer)
    assert attempt(daemon, url, span(0, 10)).status == 404


def test_a_paused_reader_never_goes_on_with_the_next_version(bucket, daemon):
    old, new = OLD * 5, NEW * 5
    bucket.put("k", old, checksum=None)
    cache(daemon, {"s3://data/k": old})
    with Reader(daemon, "s3://data/k") as paused:
        paused.take(1000)
        bucket.put("k", new, checksum=None)
        assert is_one_version(attempt(daemon, "s3://data/k", NO_CACHE), new)
        assert is_one_version(paused.finish(), old)


LESSONS = {
    "no-cache": lambda client, url: client.read(url, fresh=True),
    "stat": lambda client, url: client.stat(url, fresh=True),
    "listing": lambda client, url: client.list(url),
    "evict": lambda client, url: client.evict(url),
}


@pytest.mark.parametrize("lesson", LESSONS)
@pytest.mark.parametrize("place", [{"decided": True}, {"after_bytes": 500}], ids=["head", "body"])
def test_an_older_fill_never_undoes_what_was_learned_since(bucket, daemon, lesson, place):
    url, old, new = bucket.url("k"), OLD[:1000], NEW[:1000]
    bucket.put("k", old)
    with Client(daemon.url) as client, bucket.hold(op="get", times=1, **place) as gate:
        early = Reader(daemon, url)
        gate.wait()
        bucket.put("k", new)
        LESSONS[lesson](client, url)
    assert is_one_version(early.finish(), old, new)
    daemon.settle()
    assert read(daemon, url) == new


@pytest.mark.parametrize("op", ["stat", "list"])
def test_a_late_answer_never_brings_an_older_version_back(bucket, daemon, store, op):
    url = bucket.url("k", store)
    bucket.put("k", b"old")
    cache(daemon, {url: b"old"})
    with Client(daemon.url) as client, ThreadPoolExecutor() as pool:
        with bucket.hold(op=op, times=1, decided=True) as gate:
            late = pool.submit(LESSONS["stat" if op == "stat" else "listing"], client, url)
            gate.wait()
            bucket.put("k", b"newer")
            assert read(daemon, url, NO_CACHE) == b"newer"
        late.result()
        assert client.stat(url).size == len(b"newer")
    assert read(daemon, url) == b"newer"


def test_one_name_in_two_folders_or_at_two_endpoints_is_two_objects(bucket, start_daemon, store):
    url = bucket.url("a/0.tar", store)
    bucket.put("a/0.tar", b"first", etag='"same"')
    bucket.put("b/0.tar", b"other", etag='"same"')
    daemon = start_daemon()
    cache(daemon, {url: b"first", bucket.url("b/0.tar", store): b"other"})
    with SimulatedBucket() as elsewhere:
        elsewhere.put("a/0.tar", b"there", etag='"same"')
        daemon.restart(*(f"--{name}-endpoint={elsewhere.endpoint}" for name in ("s3", "gcs")))
        assert read(daemon, url) == b"there"
        daemon.stop()
