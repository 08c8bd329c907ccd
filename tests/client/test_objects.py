import gzip
import itertools
import mmap
from pathlib import Path

import numpy as np
import pytest

from cacheproxy import (
    AccessDeniedError,
    BucketNotFoundError,
    InvalidRequestError,
    NotFoundError,
)

AWKWARD_KEYS = ["a b", "a+b", "d/#x", "q?x", "t%20f", "a//b", "/a/b", "a/./b", "p/", "猫" * 100]


@pytest.mark.parametrize("store", ["s3", "gs"])
def test_keys_are_literal(client, bucket, store):
    for key in AWKWARD_KEYS:
        bucket.put(key, key.encode())
    urls = [bucket.url(key, store) for key in AWKWARD_KEYS]
    bodies = [key.encode() for key in AWKWARD_KEYS]
    assert [client.read(url) for url in urls] == bodies
    assert client.read_many(urls) == bodies
    assert client.list(bucket.url("", store)) == sorted(urls)


@pytest.mark.parametrize("size", [0, 10])
def test_a_range_is_a_python_slice(client, put, size):
    url, body = put("a", size)
    bounds = [None, 0, 3, 9, 10, 11, -1, -4, -10, -11, 10**40, -(10**40)]
    for start, end in itertools.product(bounds, bounds):
        assert client.read(url, start, end) == body[start:end], (start, end)
        buffer = bytearray(10)
        assert buffer[: client.readinto(url, buffer, start, end)] == body[start:end]


@pytest.mark.parametrize("bounds", [(None, None), (0, 0), (5, 2), (-3, -1), (100, None)])
def test_a_missing_object_raises_whatever_the_range(client, bucket, bounds):
    with pytest.raises(FileNotFoundError, match="s3://data/absent"):
        client.read(bucket.url("absent"), *bounds)


def test_fresh_sees_a_replacement_at_once(client, put):
    url, old = put("a", 10)
    assert client.read(url) == old
    for read in (
        lambda: client.read(url, fresh=True),
        lambda: client.read_many([url], fresh=True)[0],
        lambda: client.open(url, fresh=True).read(),
    ):
        _, new = put("a", 10)
        assert client.read(url) == old
        assert read() == new
        old = new


def test_stored_gzip_stays_compressed(client, bucket):
    packed = gzip.compress(b"text" * 100)
    bucket.put("a", packed, headers={"Content-Encoding": "gzip"})
    assert client.read(bucket.url("a")) == packed
    assert client.read(bucket.url("a"), 2, 9) == packed[2:9]


def test_stat_agrees_with_the_listing_and_the_open_file(client, bucket):
    stored = bucket.put("a", b"12345", modified_at=1_700_000_000)
    info = client.stat(bucket.url("a"))
    assert (info.size, info.etag, info.modified_at) == (5, stored.etag, 1_700_000_000)
    assert list(client.scan(bucket.url("a"))) == [info]
    assert client.open(bucket.url("a")).info == info


def test_only_absence_makes_exists_false(client, bucket, put):
    url, _ = put("a", 1)
    assert client.exists(url)
    assert not client.exists(bucket.url("absent"))
    bucket.inject(403, key="secret")
    with pytest.raises(AccessDeniedError, match="secret"):
        client.exists(bucket.url("secret"))


def test_a_mistyped_bucket_is_an_error_that_costs_one_request_to_rule_out(client, bucket):
    for store in ("s3", "gs"):
        with pytest.raises(BucketNotFoundError):
            client.exists(f"{store}://elsewhere/a")
    bucket.reset_counts()
    assert not any(client.exists(bucket.url(key)) for key in "abc")
    assert (bucket.count("stat"), bucket.count()) == (3, 4)


def test_errors_keep_their_kind_and_name_what_failed(client, bucket):
    with pytest.raises(NotFoundError, match="s3://data/absent"):
        client.stat(bucket.url("absent"))
    with pytest.raises(BucketNotFoundError, match="elsewhere"):
        client.read("s3://elsewhere/a")


@pytest.mark.parametrize(
    "url",
    ["/local/a.jpg", "http://data/a", "s3://data", "s3://data/" + "k" * 1025, Path("a"), None],
)
def test_a_bad_url_is_refused_without_a_request(relayed, relay, url):
    with pytest.raises(InvalidRequestError):
        relayed.read(url)
    assert relay.requests == []


def test_a_bad_offset_or_job_is_refused(client, put):
    url, _ = put("a", 10)
    with pytest.raises(InvalidRequestError, match="integer"):
        client.read(url, 1.5)
    with pytest.raises(InvalidRequestError, match="cannot name a job"):
        client.read(url, job="a\r\nRange: bytes=0-0")


def test_readinto_fills_any_contiguous_buffer_in_memory_order(client, put):
    url, body = put("a", 96)
    for array in (np.zeros((4, 6), np.float32), np.zeros((3, 4), ">i8", order="F")):
        assert client.readinto(url, array) == 96
        assert array.tobytes("A") == body
    batch = np.zeros((3, 100), np.uint8)
    assert client.readinto(url, batch[1], np.int64(6)) == 90
    assert batch.tobytes() == bytes(100) + body[6:] + bytes(110)
    with mmap.mmap(-1, 96) as mapped:
        client.readinto(url, mapped)
        assert mapped[:] == body


def test_a_small_buffer_is_left_alone_and_can_be_grown(client, put):
    url, body = put("a", 10)
    buffer = bytearray(9)
    with pytest.raises(InvalidRequestError, match=r"has 9 bytes.*needs 10"):
        client.readinto(url, buffer)
    assert buffer == bytes(9)
    buffer.append(0)
    assert (client.readinto(url, buffer), buffer) == (10, body)


@pytest.mark.parametrize("buffer", [b"read-only", np.zeros(40, np.uint8)[::2], [0] * 10])
def test_an_unfit_buffer_is_refused(client, buffer):
    with pytest.raises(InvalidRequestError, match="writable, contiguous"):
        client.readinto("s3://data/a", buffer)


def test_evict_makes_the_next_read_a_fetch(client, bucket, dataset):
    urls = list(dataset(3))
    client.read_many(urls)
    assert client.evict(bucket.url("set/")).objects == 3
    client.read_many(urls)
    assert bucket.count("get") == 6
