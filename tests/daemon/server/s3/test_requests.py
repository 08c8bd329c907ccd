import random
from xml.etree import ElementTree

from tests.daemon.server.s3.wire import aws_chunked
from tests.support.daemons import exchange

PARAMETERS = [
    *("uploadId", "uploads", "partNumber", "versionId", "delete", "location", "prefix", "marker"),
    *("max-keys", "response-content-type", "x-amz-meta-a", "x-amz-meta-%0A", "x-amz-copy-source"),
    *("versions", "tagging", "attributes", "key-marker", "fetch-owner"),
]
HEADERS = [
    *("Range", "If-Match", "Content-Type", "Content-Encoding", "Content-MD5", "x-amz-meta-a"),
    *("x-amz-copy-source", "x-amz-trailer", "x-amz-decoded-content-length", "x-amz-acl"),
    *("x-amz-content-sha256", "x-amz-checksum-crc32", "x-amz-expected-bucket-owner"),
]
VALUES = [
    *("", "1", "-1", "9" * 30, "%FF", "%00", "%0D%0Ax:1", "<&>", "data/a", "data/", "/", "?"),
    *("data/a?versionId=%FF", "aws-chunked", "STREAMING-", "x-amz-checksum-crc32", "bytes=0-"),
]
BODIES = [None, b"", b"x", b"<Delete><Object><Key>a</Key></Object></Delete>", aws_chunked(b"x")[0]]


def test_no_odd_request_meets_a_fault_of_the_daemons(open_port, bucket):
    s3, chance = open_port("--allow-write=s3://data/", signed=True), random.Random(0)
    for _ in range(600):
        bucket.put("a", b"x")
        method = chance.choice(["GET", "HEAD", "PUT", "POST", "DELETE"])
        names = chance.sample(PARAMETERS, chance.randrange(3))
        query = "&".join(f"{name}={chance.choice(VALUES)}" for name in names)
        path = chance.choice(["/data/a"] * 6 + ["/data", "/data/", "/", "//a", "/data/%FF"])
        headers = {
            # The last is not UTF-8 on the wire.
            name: chance.choice([*VALUES, "é"])
            for name in chance.sample(HEADERS, chance.randrange(4))
        }
        with s3.connect() as connection:
            answer = exchange(connection, method, f"{path}?{query}", chance.choice(BODIES), headers)
        assert answer.status < 500 or answer.status == 501, (method, path, query, headers, answer)
        if answer.status >= 400 and method != "HEAD":
            assert ElementTree.fromstring(answer.body).findtext("Code")
