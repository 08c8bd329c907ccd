"""A cold range of a small S3 object is one request, and its checksum is never lost."""

import pytest

from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.daemon.origin.scripted import body_of, fetch

BODY = bytes(range(256)) * 40


@pytest.mark.parametrize(("checksum", "stats"), [(None, 1), ("crc64nvme", 0)])
def test_only_a_folders_first_range_may_cost_a_head(bucket, daemon, checksum, stats):
    for key in "abcde":
        bucket.put(key, BODY, checksum=checksum)
        assert daemon.get(f"/s3/data/{key}", headers={"Range": "bytes=5-9"}).body == BODY[5:10]
        daemon.settle()
    assert (bucket.count("get"), bucket.count()) == (5, 5 + stats)


async def test_an_answer_has_the_checksum_or_says_that_it_may_lack_it(connect, minio):
    origin, name = connect("s3", minio.endpoint), minio.new_bucket()
    minio.client.put_object(Bucket=name, Key="k", Body=BODY, ChecksumAlgorithm="CRC32")
    checksums = (await origin.stat(name, "k")).checksums
    assert checksums
    for expected in [((), False), (checksums, True)]:
        download = await origin.get(name, "k", end=BLOCK_BYTES)
        assert await body_of(download) == BODY
        assert (download.info.checksums, download.info.complete) == expected


async def test_a_large_object_brings_the_ranges_back_for_good(bucket, connect):
    bodies = {"small": BODY, "large": BODY * 500}
    for key, body in bodies.items():
        bucket.put(key, body, checksum=None)
    origin = connect("s3", bucket.endpoint)
    for key in ("small", "large", "small", "large"):
        assert await fetch(origin, key, end=BLOCK_BYTES) == bodies[key][:BLOCK_BYTES]
    assert ["Range" in call.headers for call in bucket.log] == [True, False, True, True]
