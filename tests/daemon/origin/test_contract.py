"""What every origin does, on every server that we can run."""

import base64
import gzip
import hashlib
import random
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anycrc
import google_crc32c
import pytest

from cacheproxy._daemon.origin.walk import walk
from cacheproxy._protocol.errors import (
    BucketNotFoundError,
    CredentialsError,
    NotFoundError,
    ObjectChangedError,
    OriginUnavailableError,
    RangeNotSatisfiableError,
)
from cacheproxy._protocol.globs import Glob
from cacheproxy._protocol.urls import ObjectUrl
from tests.daemon.origin.scripted import body_of, fetch

BODY = random.Random(1).randbytes(700_000)
DIGESTS = {
    "crc32": lambda data: zlib.crc32(data).to_bytes(4),
    "crc32c": lambda data: google_crc32c.value(data).to_bytes(4),
    "crc64nvme": lambda data: anycrc.Model("CRC64-NVME").calc(data).to_bytes(8),
    "md5": lambda data: hashlib.md5(data).digest(),
}


class Simulated:
    """The simulated bucket, with the methods of the real servers."""

    def __init__(self, bucket, store):
        self.bucket, self.store, self.endpoint = bucket, store, bucket.endpoint

    def new_bucket(self):
        return self.bucket.name

    def put(self, bucket, key, body, *, content_type=None, content_encoding=None, metadata=None):
        given = {"content-type": content_type, "content-encoding": content_encoding}
        given |= {meta(self.store, name): value for name, value in (metadata or {}).items()}
        headers = {name: value for name, value in given.items() if value}
        self.bucket.put(key, body, headers=headers, modified_at=time.time())

    def delete(self, bucket, key):
        self.bucket.delete(key)


@dataclass
class Site:
    kind: str
    server: Any
    bucket: str
    origin: Any

    def put(self, key, body=b"x", **settings):
        self.server.put(self.bucket, key, body, **settings)

    async def fetch(self, key, **arguments):
        try:
            return await fetch(self.origin, key, self.bucket, **arguments)
        except RangeNotSatisfiableError:
            await self._shed_connection()
            raise

    async def _shed_connection(self):
        """fake-gcs-server hangs up after a 416 without notice. The daemon would try again."""
        if self.kind == "fake_gcs":
            with suppress(OriginUnavailableError):
                await self.origin.list_page(self.bucket, "")

    async def listed(self, prefix="", **arguments):
        """All keys and all folders, over as many pages as it takes."""
        keys, folders, token = [], [], None
        while True:
            page = await self.origin.list_page(self.bucket, prefix, token=token, **arguments)
            keys += [listed.key for listed in page.objects]
            folders += page.prefixes
            if (token := page.next_token) is None:
                return keys, folders


def meta(store, name):
    return f"x-{'amz' if store == 's3' else 'goog'}-meta-{name}"


@pytest.fixture(params=["minio", "fake_gcs", "simulated-s3", "simulated-gs"])
def server(request):
    if request.param.startswith("simulated"):
        return request.param, Simulated(request.getfixturevalue("bucket"), request.param[-2:])
    return request.param, request.getfixturevalue(request.param)


@pytest.fixture
def site(server, connect):
    kind, server = server
    return Site(kind, server, server.new_bucket(), connect(server.store, server.endpoint))


async def test_a_read_a_stat_and_a_listing_agree(site):
    site.put("a/b", BODY)
    download = await site.origin.get(site.bucket, "a/b")
    assert await body_of(download) == BODY
    stat = await site.origin.stat(site.bucket, "a/b")
    (listed,) = (await site.origin.list_page(site.bucket, "")).objects

    assert stat.complete
    assert abs(stat.modified_at - time.time()) < 600
    assert stat.etag[0] == stat.etag[-1] == '"'
    for info in (download.info, listed.info, stat):
        assert (info.size, info.version, info.etag) == (len(BODY), stat.version, stat.etag)
        assert info.modified_at == stat.modified_at


async def test_checksums_are_those_of_the_whole_object(site):
    site.put("key", BODY)
    whole = await site.origin.get(site.bucket, "key")
    part = await site.origin.get(site.bucket, "key", start=5, end=10)
    whole.close()
    part.close()
    stat = await site.origin.stat(site.bucket, "key")

    assert whole.info.checksums == stat.checksums != ()
    for algorithm, value in stat.checksums + part.info.checksums:
        assert base64.b64decode(value) == DIGESTS[algorithm](BODY)


async def test_a_range_gives_exactly_its_bytes_and_the_whole_size(site):
    site.put("key", BODY)
    size = len(BODY)
    for start, end in [(0, 1), (1, None), (7, 300_001), (size - 1, size), (5, 10**12), (0, size)]:
        download = await site.origin.get(site.bucket, "key", start=start, end=end)
        assert download.info.size == size
        assert await body_of(download) == BODY[start:end]


async def test_a_range_past_the_end_is_refused_until_the_object_grows(site):
    site.put("key", BODY[:100])
    for start, end in [(100, None), (100, 200), (5000, 6000)]:
        with pytest.raises(RangeNotSatisfiableError) as caught:
            await site.fetch("key", start=start, end=end)
        assert caught.value.size in (100, None)
    site.put("key", BODY[:150])
    assert await site.fetch("key", start=100) == BODY[100:150]


async def test_an_empty_object_has_no_range(site):
    site.put("empty", b"")
    assert await site.fetch("empty") == b""
    assert (await site.origin.stat(site.bucket, "empty")).size == 0
    with pytest.raises(RangeNotSatisfiableError) as caught:
        await site.fetch("empty", end=100)
    assert caught.value.size == 0


async def test_a_pinned_read_never_gets_another_version(site):
    site.put("key", b"old bytes")
    old = (await site.origin.stat(site.bucket, "key")).version
    assert await site.fetch("key", start=4, version=old) == b"bytes"
    for replacement in (b"new bytes", b"sh"):
        site.put("key", replacement)
        for start in (0, 4):
            with pytest.raises(ObjectChangedError):
                await site.fetch("key", start=start, version=old)


async def test_awkward_keys_reach_the_origin_unchanged(site):
    keys = [
        "a b",
        "a+b",
        "a%2Bb",
        "d/#x",
        "q?x=1&y",
        "t%20f",
        "t f",
        "~!*'();:@=$,[]",
        '<&>"',
        "A B",
    ]
    keys += ["é", "e\u0301", "😀", "back\\slash", " edge ", "/".join(["漢" * 50] * 2)]
    if site.kind != "minio":  # It keeps objects as files, and refuses these.
        keys += ["a/b", "a//b", "/a/b", "a/./b", "a/../b", "p", "p/", "p/f", "漢" * 100, "k" * 1024]
    if site.kind == "simulated-s3":
        keys += ["line\nbreak", "bell\x07", ".", ".."]
    for key in keys:
        site.put(key, key.encode())

    for key in keys:
        assert await site.fetch(key) == key.encode()
        assert (await site.origin.stat(site.bucket, key)).size == len(key.encode())
        assert key in (await site.listed(key))[0]
    assert (await site.listed(limit=3))[0] == sorted(keys, key=str.encode)


async def test_a_zipped_object_comes_as_it_is_stored(site):
    stored = gzip.compress(b"text " * 10_000)
    site.put("key", stored, content_encoding="gzip", content_type="text/plain")
    download = await site.origin.get(site.bucket, "key")

    assert await body_of(download) == stored
    assert download.info.size == len(stored)
    assert ("content-encoding", "gzip") in download.info.headers
    assert await site.fetch("key", start=10, end=40) == stored[10:40]


async def test_equal_headers_are_one_tuple(site):
    for key in "ab":
        site.put(key, key.encode(), content_type="image/jpeg", metadata={"label": "cat"})
    first, second = [await site.origin.stat(site.bucket, key) for key in "ab"]

    expected = {("content-type", "image/jpeg"), (meta(site.server.store, "label"), "cat")}
    assert expected <= set(first.headers)
    assert first.headers is second.headers


async def test_absence_is_not_remembered(site):
    for call in (site.origin.get, site.origin.stat):
        with pytest.raises(NotFoundError, match=f"{site.bucket}/key"):
            await call(site.bucket, "key")
    site.put("key")
    assert await site.fetch("key") == b"x"
    site.server.delete(site.bucket, "key")
    with pytest.raises(NotFoundError):
        await site.fetch("key")


async def test_a_missing_bucket_is_not_an_empty_listing(site):
    with pytest.raises(BucketNotFoundError, match="absent"):
        await site.origin.list_page("absent", "")
    with pytest.raises(NotFoundError):
        await site.origin.get("absent", "key")
    assert await site.listed("nothing/") == ([], [])


async def test_short_pages_give_every_key_and_folder_once(site):
    for key in ["d/a", "d/b+c/1", "d/b+c/2", "d/c", "d/d e/1", "d/e", "d/f/1", "d/g=", "e"]:
        site.put(key)
    assert await site.listed("d/", delimiter="/", limit=2) == (
        ["d/a", "d/c", "d/e", "d/g="],
        ["d/b+c/", "d/d e/", "d/f/"],
    )


async def test_a_listing_starts_after_the_given_key(site):
    for key in ["a", "b/1", "b/2", "c", "d/1"]:
        site.put(key)
    assert await site.listed(start_after="b/1", limit=1) == (["b/2", "c", "d/1"], [])
    assert await site.listed(start_after="b/") == (["b/1", "b/2", "c", "d/1"], [])
    assert await site.listed(start_after="b/1", delimiter="/") == (["c"], ["d/"])


async def test_walks_find_everything_in_order(site):
    # With more objects in a-b/, a busy MinIO now and then ends any client's listing within a/.
    folders = [*"abcdefghijklmnopq", "a-b"]
    keys = sorted(f"set/{folder}/{n}.jpg" for folder in folders for n in range(3))
    for key in keys:
        site.put(key)

    def list_page(query):
        options = query._replace(limit=4)._asdict()
        return site.origin.list_page(*options.pop("prefix")[1:], **options)

    for pattern, expected in [("set/", keys), ("set/*/1.jpg", keys[1::3])]:
        url = ObjectUrl(site.server.store, site.bucket, "set/")
        batches = walk(list_page, url, glob=Glob(pattern) if "*" in pattern else None)
        assert [listed.key async for batch in batches for listed in batch] == expected


async def test_an_abandoned_body_does_not_leak_into_the_next(site):
    site.put("large", BODY * 8)
    site.put("small", b"small")
    download = await site.origin.get(site.bucket, "large")
    assert BODY.startswith((await download.read())[:100])
    download.close()
    download.close()
    assert await site.fetch("small") == b"small"


async def test_minio_refuses_a_wrong_secret(minio, connect, monkeypatch):
    bucket = minio.new_bucket()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    with pytest.raises(CredentialsError, match="SignatureDoesNotMatch"):
        await connect("s3", minio.endpoint).get(bucket, "key")


async def test_a_checksum_of_parts_is_not_taken_for_the_objects(minio, connect):
    target = {"Bucket": minio.new_bucket(), "Key": "key"}
    upload = minio.client.create_multipart_upload(**target, ChecksumAlgorithm="CRC32")
    target["UploadId"] = upload["UploadId"]
    sent = minio.client.upload_part(**target, PartNumber=1, Body=BODY, ChecksumAlgorithm="CRC32")
    part = {"PartNumber": 1, "ETag": sent["ETag"], "ChecksumCRC32": sent["ChecksumCRC32"]}
    minio.client.complete_multipart_upload(**target, MultipartUpload={"Parts": [part]})
    origin = connect("s3", minio.endpoint)

    info = await origin.stat(target["Bucket"], "key")
    assert info.checksums == ()
    assert await fetch(origin, "key", target["Bucket"], version=info.version) == BODY


async def test_the_signed_layer_carries_a_body_and_a_query(minio, connect):
    origin, url = connect("s3", minio.endpoint), ObjectUrl("s3", minio.new_bucket(), "a b")
    headers = {"x-amz-meta-note": "two  spaces"}
    (await origin.requests.send("PUT", url, headers, body=b"written")).close()
    query = {"response-content-type": "text/x; a=b+c", "partNumber": "1"}
    response = await origin.requests.send("GET", url, {}, query)

    assert await body_of(response) == b"written"
    assert response.headers["Content-Type"] == "text/x; a=b+c"
