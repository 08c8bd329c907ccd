"""The simulated bucket as an S3, judged by botocore, which also verifies its checksums."""

import contextlib
import hashlib

import botocore.session
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError, FlexibleChecksumError

from cacheproxy._demo.bucket import Synthetic

KEYS = ["/a/b", "a b", "a+b", "a/./b", "a//b", "d/#x", "p", "p/", "p/f", "q?x", "t%20f", "日<&"]


@pytest.fixture(scope="module")
def session():
    return botocore.session.get_session()


@pytest.fixture
def s3(bucket, session):
    config = Config(retries={"total_max_attempts": 1})
    client = session.create_client("s3", endpoint_url=bucket.endpoint, config=config)
    yield client
    client.close()


def error_of(call, **arguments):
    with pytest.raises(ClientError) as raised:
        call(**{"Bucket": "data", **arguments})
    response = raised.value.response
    return response["ResponseMetadata"]["HTTPStatusCode"], response["Error"]["Code"]


def pages_of(s3, **arguments):
    return list(s3.get_paginator("list_objects_v2").paginate(Bucket="data", **arguments))


def test_awkward_keys_stay_distinct(bucket, s3):
    for key in KEYS:
        bucket.put(key, key.encode())
    assert [s3.get_object(Bucket="data", Key=key)["Body"].read().decode() for key in KEYS] == KEYS


def test_head_describes_the_object_and_sends_no_body(bucket, s3):
    headers = {"Content-Type": "image/jpeg", "x-goog-meta-label": "cat"}
    bucket.put("k", b"hello", headers=headers, modified_at=1e9)
    head = s3.head_object(Bucket="data", Key="k")
    assert head["ETag"] == f'"{hashlib.md5(b"hello").hexdigest()}"'
    assert (head["ContentLength"], head["ContentType"]) == (5, "image/jpeg")
    assert (head["Metadata"], head["LastModified"].timestamp()) == ({"label": "cat"}, 1e9)
    assert (bucket.count("stat"), bucket.count("get"), bucket.sent_bytes()) == (1, 0, 0)


@pytest.mark.parametrize("algorithm", ["crc32", "crc32c", "crc64nvme", "sha1", "sha256"])
def test_the_checksum_is_right_and_reveals_corruption(bucket, s3, algorithm):
    content = Synthetic(5_500_000, seed=3)
    bucket.put("k", content, checksum=algorithm)
    answer = s3.get_object(Bucket="data", Key="k")
    assert f"Checksum{algorithm.upper()}" in answer
    assert answer["Body"].read() == content.read()
    bucket.inject("corrupt")
    with pytest.raises(FlexibleChecksumError):
        s3.get_object(Bucket="data", Key="k")["Body"].read()


def test_a_checksum_comes_only_on_request_and_with_the_whole_object(bucket, ask):
    bucket.put("k", b"hello")
    mode = {"x-amz-checksum-mode": "ENABLED"}
    name = "x-amz-checksum-crc64nvme"
    assert name in ask("/data/k", mode).headers
    assert name in ask("/data/k", {**mode, "Range": "bytes=0-99"}).headers
    assert name not in ask("/data/k", {**mode, "Range": "bytes=0-3"}).headers
    assert name not in ask("/data/k").headers


def test_the_end_of_a_huge_object_is_there_at_once(bucket, s3):
    content = Synthetic(10**13)
    bucket.put("k", content)
    assert s3.head_object(Bucket="data", Key="k", ChecksumMode="ENABLED")["ChecksumCRC64NVME"]
    answer = s3.get_object(Bucket="data", Key="k", Range="bytes=-100")
    assert answer["ContentRange"] == f"bytes {10**13 - 100}-{10**13 - 1}/{10**13}"
    assert content.matches(answer["Body"].read(), 10**13 - 100)
    assert bucket.sent_bytes("k") == 100


def test_refusals_have_the_codes_of_s3(bucket, s3):
    etag = bucket.put("empty", b"", etag="opaque").etag
    get = s3.get_object
    assert error_of(get, Key="absent") == (404, "NoSuchKey")
    assert error_of(get, Bucket="absent", Key="k") == (404, "NoSuchBucket")
    assert error_of(get, Key="empty", Range="bytes=0-") == (416, "InvalidRange")
    assert error_of(get, Key="empty", IfMatch='"other"') == (412, "PreconditionFailed")
    assert error_of(get, Key="empty", IfNoneMatch=etag)[0] == 304
    assert error_of(s3.list_objects_v2, ContinuationToken="x") == (400, "InvalidArgument")
    assert get(Bucket="data", Key="empty", IfMatch=etag)["ETag"] == '"opaque"'


def test_without_the_right_to_list_a_missing_key_is_forbidden(bucket, s3):
    bucket.put("k", b"hello")
    bucket.behaviour.deny_listing = True
    assert error_of(s3.list_objects_v2) == (403, "AccessDenied")
    assert error_of(s3.get_object, Key="absent") == (403, "AccessDenied")
    assert s3.get_object(Bucket="data", Key="k")["Body"].read() == b"hello"


@pytest.mark.parametrize("empty_pages", [False, True])
def test_pages_hold_every_key_and_folder_once(bucket, s3, empty_pages):
    for key in KEYS:
        bucket.put(key, b"")
    bucket.behaviour.page_size = 2
    bucket.behaviour.empty_pages = empty_pages
    pages = pages_of(s3)
    assert [entry["Key"] for page in pages for entry in page.get("Contents", [])] == KEYS
    assert len(pages) == (12 if empty_pages else 6)
    assert set("+/=") <= set(pages[0]["NextContinuationToken"])

    pages = pages_of(s3, Delimiter="/")
    folders = [entry["Prefix"] for page in pages for entry in page.get("CommonPrefixes", [])]
    assert folders == ["/", "a/", "d/", "p/"]
    pages = pages_of(s3, Prefix="p", StartAfter="p")
    assert [entry["Key"] for page in pages for entry in page.get("Contents", [])] == ["p/", "p/f"]


def test_signatures_are_checked_once_the_bucket_has_a_key(bucket, session, ask):
    def client(secret_key):
        keys = {"aws_access_key_id": "id", "aws_secret_access_key": secret_key}
        return contextlib.closing(session.create_client("s3", endpoint_url=bucket.endpoint, **keys))

    bucket.behaviour.secret_key = "right"
    with client("right") as s3, client("wrong") as stranger:
        for key in KEYS:
            s3.put_object(Bucket="data", Key=key, Body=b"body", Metadata={"note": "a  b"})
            assert s3.get_object(Bucket="data", Key=key, Range="bytes=1-")["Body"].read() == b"ody"
        assert len(pages_of(s3, Prefix="a", StartAfter="a a+/=")[0]["Contents"]) == 4
        assert error_of(stranger.get_object, Key="p") == (403, "SignatureDoesNotMatch")
    assert bucket.counts().signed == 2 * len(KEYS) + 1

    signed = dict(next(call for call in bucket.log if (call.op, call.key) == ("get", "p")).headers)
    assert ask("/data/p", signed).body == b"ody"
    assert ask("/data/p/f", signed).status == 403
    assert ask("/data/p", {**signed, "Range": "bytes=2-"}).status == 403
    assert ask("/data/p", {**signed, "Authorization": "AWS id:old"}).status == 400
    assert ask("/data/p").body == b"body"
