import gzip
import http.client
import random
from contextlib import suppress

import pytest

from tests.daemon.server.s3.wire import MIB, crc32, md5, outcome, texts
from tests.support.daemons import exchange

CHECKSUMS = {"x-amz-checksum-mode": "ENABLED"}
CUSTOMER_KEY = {
    "x-amz-server-side-encryption-customer-algorithm": "AES256",
    "x-amz-server-side-encryption-customer-key": "a2V5" * 10 + "a2U=",
    "x-amz-server-side-encryption-customer-key-md5": md5(b"key" * 10 + b"ke"),
}


def test_a_cached_object_keeps_its_headers_and_costs_no_request(s3, bucket):
    described = {"content-type": "image/png", "x-amz-meta-label": "cat", "cache-control": "private"}
    stored = bucket.put("a", b"pixels", headers=described)
    cold = s3.get("a")
    s3.daemon.settle()
    bucket.reset_counts()
    for answer in (cold, s3.get("a"), s3.send("HEAD", "a")):
        assert {name: answer.headers[name] for name in described} == described
        assert (answer.headers["ETag"], answer.headers["Content-Length"]) == (stored.etag, "6")
    assert bucket.count() == 0


def test_the_ports_share_one_cache(s3, bucket):
    bucket.put("a", b"one")
    s3.daemon.get("/s3/data/a")
    s3.daemon.settle()
    assert s3.get("a").headers["X-Cache"] == "hit"
    assert s3.daemon.metrics().reads() == {"hit": 1, "prefetched": 0, "waited": 0, "miss": 1}


def test_awkward_keys_stay_distinct(s3, bucket):
    keys = ["a b", "a+b", "d/#x", "q?x", "t%20f", "a//b", "/a/b", "a/./b", "p", "p/", "漢" * 100]
    for key in keys:
        bucket.put(key, key.encode())
    assert [s3.get(key).body.decode() for key in keys * 2] == keys * 2
    assert outcome(s3.get("k" * 1025)) == (400, "KeyTooLongError")


def test_only_a_whole_object_comes_with_its_checksum(s3, bucket):
    bucket.put("a", b"0123456789", checksum="crc32")
    assert s3.get("a", CHECKSUMS).headers["x-amz-checksum-crc32"] == crc32(b"0123456789")
    assert "x-amz-checksum-crc32" not in s3.get("a").headers
    part = s3.get("a", CHECKSUMS | {"Range": "bytes=2-4"})
    assert (part.status, part.body, part.headers["x-amz-checksum-crc32"]) == (206, b"234", None)


def test_a_range_past_the_end_gives_the_size_and_then_sees_growth(s3, bucket):
    bucket.put("log", b"x" * 100)
    s3.get("log")
    refused = s3.get("log", {"Range": "bytes=100-"})
    assert outcome(refused) == (416, "InvalidRange")
    assert texts(refused, "ActualObjectSize") == ["100"]
    bucket.put("log", b"x" * 100 + b"more")
    assert s3.get("log", {"Range": "bytes=100-"}).body == b"more"


def test_a_gzipped_object_is_served_as_it_is_stored(s3, bucket):
    zipped = gzip.compress(b"text " * 1000)
    bucket.put("a", zipped, headers={"content-encoding": "gzip"})
    answer = s3.get("a")
    assert (answer.body, answer.headers["Content-Encoding"]) == (zipped, "gzip")


def test_a_presigned_url_may_rename_headers_but_not_add_any(s3, bucket):
    bucket.put("a", b"<script>")
    signature = {"X_Amz_Signature": "0", "X_Amz_Expires": "60", "x_id": "GetObject"}
    answer = s3.get("a", response_content_type="text/html\r\nX-Evil: 1", **signature)
    assert answer.headers["Content-Type"].startswith("text/html")
    assert (answer.headers["X-Evil"], answer.headers["Content-Security-Policy"]) == (
        None,
        "sandbox",
    )


def test_the_bucket_may_be_in_the_host_name(s3, bucket):
    bucket.put("other/key", b"right")
    bucket.put("key", b"wrong", bucket="other")
    with s3.connect() as connection:
        answer = exchange(connection, "GET", "/other/key", None, {"Host": "data.localhost:8471"})
    assert answer.body == b"right"


def test_errors_have_the_codes_of_s3(open_port, bucket, no_retries):
    s3 = open_port()
    bucket.put("a", b"x")
    assert outcome(s3.get("missing")) == (404, "NoSuchKey")
    assert outcome(s3.get("a", {"If-Match": '"other"'})) == (412, "PreconditionFailed")
    bucket.inject(403, key="cold", code="InvalidObjectState")
    assert outcome(s3.get("cold")) == (403, "InvalidObjectState")
    bucket.inject(503, key="busy")
    assert outcome(s3.get("busy")) == (503, "SlowDown")
    s3.bucket = "absent"
    assert outcome(s3.get("a")) == outcome(s3.get()) == (404, "NoSuchBucket")
    assert s3.send("HEAD").status == 404


def test_the_bucket_is_described_if_any_of_it_is_allowed(open_port, bucket):
    bucket.behaviour.region = "eu-west-1"
    s3 = open_port("--allow=s3://data/train/")
    with s3.botocore() as client:
        assert client.head_bucket(Bucket="data")["BucketRegion"] == "eu-west-1"
        assert client.get_bucket_location(Bucket="data")["LocationConstraint"] == "eu-west-1"
    s3.bucket = "other"
    refused = s3.send("HEAD")
    assert refused.status == 403
    assert "--allow" in refused.headers["x-amz-error-message"]


@pytest.mark.parametrize(
    ("headers", "query"), [(CUSTOMER_KEY, {}), ({}, {"versionId": "1"}), ({}, {"partNumber": 1})]
)
def test_a_read_past_the_cache_is_still_held_to_allow(open_port, bucket, headers, query):
    s3 = open_port("--allow=s3://data/train/")
    bucket.put("secret", b"x")
    assert outcome(s3.get("secret", headers, **query)) == (403, "AccessDenied")
    assert bucket.count() == 0


@pytest.mark.parametrize(
    ("method", "key", "headers", "query"),
    [
        ("GET", "a", {}, {"acl": ""}),
        ("PUT", "a", {}, {"tagging": ""}),
        ("PUT", "a", {}, {"partNumber": 1}),
        ("DELETE", "a", {}, {"tagging": ""}),
        ("POST", "a", {}, {"restore": ""}),
        ("PUT", "a", {"x-amz-write-offset-bytes": "1"}, {}),
        ("PUT", "a", {"x-amz-acl": "public-read"}, {}),
        ("PUT", "a", {"x-amz-grant-read": "id=1"}, {}),
        ("DELETE", "a", {"x-amz-bypass-governance-retention": "true"}, {}),
        ("GET", "", {}, {"versions": "", "policy": ""}),
        ("GET", "", {}, {"tagging": ""}),
        ("GET", "a", {}, {"tagging": "", "acl": ""}),
        ("GET", "", {}, {"policy": ""}),
        ("PUT", "", {}, {"versioning": ""}),
        ("DELETE", "", {}, {}),
        ("POST", "", {}, {}),
        ("PATCH", "a", {}, {}),
    ],
)
def test_what_is_not_implemented_never_reaches_the_origin(s3, bucket, method, key, headers, query):
    bucket.put("a", b"x")
    assert outcome(s3.send(method, key, None, headers, **query)) == (501, "NotImplemented")
    assert bucket.count() == 0


@pytest.mark.parametrize("in_parts", [False, True])
def test_an_object_under_a_customers_key_is_never_cached(s3, bucket, in_parts):
    secret = b"for the holder of the key alone"
    if in_parts:
        upload_id = s3.start_upload("a", CUSTOMER_KEY)
        part = s3.put("a", secret, CUSTOMER_KEY, uploadId=upload_id, partNumber=1)
        assert s3.complete("a", upload_id, [part.headers["ETag"]]).status == 200
    else:
        assert s3.put("a", secret, CUSTOMER_KEY).status == 200
    assert s3.get("a", CUSTOMER_KEY).body == secret
    assert s3.get("a", CUSTOMER_KEY | {"Range": "bytes=4-6"}).body == b"the"
    assert s3.get("a", CUSTOMER_KEY | {"If-None-Match": bucket.get("a").etag}).status == 304
    assert s3.send("HEAD", "a", None, CUSTOMER_KEY).headers["Content-Length"] == str(len(secret))
    assert outcome(s3.get("a")) == (400, "InvalidRequest")
    s3.daemon.stop()
    files = [path for path in s3.daemon.cache_dir.rglob("*") if path.is_file()]
    assert not any(secret in path.read_bytes() for path in files)


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_broken_body_that_is_not_cached_ends_and_never_looks_whole(open_port, bucket, fault):
    s3 = open_port("--allow-write=s3://data/", "--progress-timeout=200ms")
    s3.put("a", bytes(5 * MIB), CUSTOMER_KEY)
    bucket.inject(fault, op="get")
    # Before the first byte has gone out, it can still be a proper error.
    with suppress(http.client.IncompleteRead, ConnectionResetError):
        assert s3.get("a", CUSTOMER_KEY).status >= 500
    assert bucket.count("get") == 1


def test_each_version_gives_its_own_bytes(real, minio):
    s3 = real.proxied
    minio.client.put_bucket_versioning(
        Bucket=s3.bucket, VersioningConfiguration={"Status": "Enabled"}
    )
    old, new = (s3.put("a", body).headers["x-amz-version-id"] for body in (b"old", b"new"))
    assert s3.get("a", versionId=old).body == b"old"
    current = s3.get("a", versionId=new)
    assert (current.body, current.headers["X-Cache"]) == (b"new", "hit")
    assert s3.get("a").body == b"new"

    marker = s3.send("DELETE", "a").headers
    assert marker["x-amz-delete-marker"] == "true"
    assert (s3.get("a").status, s3.get("a", versionId=new).body) == (404, b"new")
    for version_id in (marker["x-amz-version-id"], new):
        assert s3.send("DELETE", "a", versionId=version_id).status == 204
    assert s3.get("a").body == b"old"
    assert outcome(s3.get("a", versionId=new)) == (404, "NoSuchVersion")


def test_a_part_is_read_from_the_cache(real):
    parts = [random.Random(0).randbytes(5 * MIB), b"the rest"]
    real.proxied.upload("a", *parts)
    for number, part in enumerate(parts, 1):
        ours, theirs = (port.get("a", partNumber=number) for port in (real.proxied, real.direct))
        assert (ours.status, ours.body, ours.headers["X-Cache"]) == (206, part, "hit")
        for name in ("Content-Range", "x-amz-mp-parts-count", "ETag"):
            assert ours.headers[name] == theirs.headers[name]
    assert outcome(real.proxied.get("a", partNumber=3)) == outcome(
        real.direct.get("a", partNumber=3)
    )
