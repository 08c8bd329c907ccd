"""Writes to S3, against MinIO and against servers that answer oddly."""

import base64
import hashlib

import pytest

from cacheproxy._daemon.origin.base import ABSENT, Part, WriteOptions
from cacheproxy._daemon.origin.streams import BodyStream
from cacheproxy._protocol.errors import (
    BucketNotFoundError,
    InvalidRequestError,
    OriginRefusedError,
    OriginUnavailableError,
    PreconditionFailedError,
    UploadNotFoundError,
)
from cacheproxy._protocol.urls import ObjectUrl
from tests.daemon.origin.scripted import answer, fetch, s3_error
from tests.daemon.origin.test_aws_access import MOVED, signed_for

KEY = "a b+c/é"
URL = ObjectUrl("s3", "data", "key")
PLAIN = WriteOptions()
DESCRIBED = WriteOptions(headers=(("content-type", "text/csv"),), metadata=(("Step", "7"),))


def streamed(body: bytes) -> BodyStream:
    async def pieces():
        yield body

    return BodyStream(pieces(), len(body))


@pytest.fixture
def origin(connect, minio):
    return connect("s3", minio.endpoint)


@pytest.fixture
def url(minio):
    return ObjectUrl("s3", minio.new_bucket(), KEY)


async def in_parts(origin, url, options, *bodies):
    upload, parts = await origin.writer.start_upload(url, options), []
    for number, body in enumerate(bodies, 1):
        part = Part(number, sum(earlier.size for earlier in parts), len(body))
        tag = await origin.writer.put_part(url, upload.id, part, streamed(body), None)
        parts.append(part._replace(tag=tag))
    return await origin.writer.finish_upload(url, upload.id, parts, options)


async def whole(origin, url, options, *bodies):
    return await origin.writer.put(url, streamed(b"".join(bodies)), options, None)


@pytest.mark.parametrize("write", [whole, in_parts])
async def test_a_write_gives_the_version_that_a_stat_shows(origin, url, write):
    bodies = bytes(5 * 2**20), b"end"
    written = await write(origin, url, DESCRIBED, *bodies)
    info = await origin.stat(url.bucket, KEY)
    assert written.version == info.version
    assert {("content-type", "text/csv"), ("x-amz-meta-step", "7")} <= set(info.headers)
    assert await fetch(origin, KEY, url.bucket) == b"".join(bodies)


@pytest.mark.parametrize("write", [whole, in_parts])
async def test_a_condition_that_does_not_hold_writes_nothing(origin, url, write):
    first = await write(origin, url, WriteOptions(if_version=ABSENT), b"first")
    for version in (ABSENT, '"other"'):
        with pytest.raises(PreconditionFailedError):
            await write(origin, url, WriteOptions(if_version=version), b"x")
    assert await fetch(origin, KEY, url.bucket) == b"first"
    await write(origin, url, WriteOptions(if_version=first.version), b"second")


@pytest.mark.parametrize("write", [whole, in_parts])
async def test_an_absent_object_matches_no_version(connect, bucket, write):
    # MinIO ignores the condition here. The simulated bucket answers as S3 does.
    with pytest.raises(PreconditionFailedError):
        await write(connect("s3", bucket.endpoint), URL, WriteOptions(if_version='"v1"'), b"x")


async def test_a_wrong_md5_is_refused(origin, url):
    with pytest.raises(InvalidRequestError, match="BadDigest"):
        await origin.writer.put(url, b"x", PLAIN, base64.b64encode(hashlib.md5().digest()).decode())


async def test_what_is_gone_can_be_deleted_but_not_continued(origin, url):
    await origin.writer.delete(url)
    upload = await origin.writer.start_upload(url, PLAIN)
    for _ in range(2):
        await origin.writer.abort_upload(url, upload.id)
    for upload_id in (upload.id, ""):
        with pytest.raises(UploadNotFoundError):
            await origin.writer.put_part(url, upload_id, Part(1, 0, 1), b"x", None)
    with pytest.raises(BucketNotFoundError):
        await origin.writer.delete(url._replace(bucket="absent"))


async def test_a_stream_is_sent_only_once_the_region_is_known(serve, connect):
    stored = answer(200, "", {"ETag": '"v1"'})
    server = await serve(lambda request: stored if signed_for(request)[1] == "eu-west-1" else MOVED)
    await connect("s3", server.url, requester_pays=True).writer.put(
        URL, streamed(b"x"), PLAIN, None
    )
    assert [request.method for request in server.requests] == ["HEAD", "HEAD", "PUT"]
    assert all(request.headers["x-amz-request-payer"] for request in server.requests)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('<?xml version="1.0"?>\n  \n', OriginUnavailableError),
        ('  <?xml version="1.0"?> <Error><Code>New</Code></Error>', OriginUnavailableError),
        ("<Error><Code>NoSuchUpload</Code></Error>", UploadNotFoundError),
        ("Please log in", OriginRefusedError),
        ("<html>Please log in</html>", OriginRefusedError),
        ("<CompleteMultipartUploadResult/>", OriginRefusedError),
    ],
)
async def test_a_200_without_a_result_is_no_success(serve, connect, body, expected):
    writer = connect("s3", (await serve(answer(200, body))).url).writer
    with pytest.raises(expected):
        await writer.finish_upload(URL, "id", [Part(1, 0, 1, "tag")], PLAIN)


async def test_a_finish_is_one_request_however_it_fails(serve, connect):
    server = await serve(answer(500))
    writer = connect("s3", server.url).writer
    for server.script in (s3_error(500, "InternalError"), s3_error(200, "InternalError")):
        with pytest.raises(OriginUnavailableError, match="InternalError"):
            await writer.finish_upload(URL, "id", [Part(1, 0, 1, "tag")], PLAIN)
    assert len(server.requests) == 2


async def test_aiobotocores_requests_follow_the_region_and_keep_their_key(serve, connect):
    server = await serve(lambda r: answer(204) if signed_for(r)[1] == "eu-west-1" else MOVED)
    await connect("s3", server.url).writer.abort_upload(URL._replace(key="/a/../b c"), "i+d/=")
    assert [r.target for r in server.requests] == ["/data//a/../b%20c?uploadId=i%2Bd%2F%3D"] * 2


async def test_a_missing_profile_does_not_stop_an_anonymous_probe(serve, connect, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    server = await serve(answer(200, "", {"x-amz-bucket-region": "eu-west-1"}))
    origin = connect("s3", server.url, anonymous=True)
    assert await origin.head_bucket(URL._replace(key=""), {}) == "eu-west-1"
