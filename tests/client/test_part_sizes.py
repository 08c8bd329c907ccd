"""Parts stay equal, as Cloudflare R2 demands, and the largest object still fits."""

import random

import fsspec
import pytest

from cacheproxy import CacheProxyError
from cacheproxy._client import uploads
from cacheproxy._demo.bucket import s3_writes
from cacheproxy._protocol.writes import MAX_PARTS

PART = 1024
BODY = random.Random(0).randbytes(13 * PART + 1)


@pytest.fixture
def r2(monkeypatch, bucket):
    """A URL in a bucket that refuses unequal parts, of which four are the most that stay equal."""
    listed_parts = s3_writes._listed_parts

    def equal_parts(*arguments):
        joined = listed_parts(*arguments)
        *sizes, last = (part.size for part in joined.parts)
        if len(set(sizes)) > 1 or last > sizes[0]:
            raise s3_writes.RefusalError(400, "InvalidPart", "The parts differ in length.")
        return joined

    monkeypatch.setattr(s3_writes, "_listed_parts", equal_parts)
    monkeypatch.setattr(s3_writes, "_MIN_PART_BYTES", PART)
    monkeypatch.setattr(uploads, "PART_BYTES", PART)
    monkeypatch.setattr(uploads, "_EQUAL_PARTS", 4)
    # So that no single write tells the size.
    for module in ("_client.transfer", "fsspec._writes"):
        monkeypatch.setattr(f"cacheproxy.{module}.COPY_BYTES", PART)
    return bucket.url("w/a", "s3")


def stream(client, url, body, *, is_announced=False):
    with client.open(url, "wb") as file:
        if is_announced:
            file.expect_size(len(body))
        for start in range(0, len(body), 1000):
            file.write(body[start : start + 1000])


@pytest.mark.parametrize("way", ["write", "upload", "copy", "put_file", "append", "expect_size"])
def test_an_object_of_known_size_has_equal_parts(bucket, writer, writable, r2, tmp_path, way):
    (tmp_path / "file").write_bytes(BODY)
    bucket.put("source", BODY)
    bucket.put("w/a", BODY[:-1])
    files = fsspec.filesystem("cacheproxy", proxy=writable.url, skip_instance_cache=True)
    match way:
        case "write":
            writer.write(r2, BODY)
        case "upload":
            writer.upload_file(tmp_path / "file", r2)
        case "copy":
            writer.copy(bucket.url("source", "s3"), r2)
        case "put_file":
            files.put_file(str(tmp_path / "file"), r2)
        case "append":
            with files.open(r2, "ab") as file:
                file.write(BODY[-1:])
        case "expect_size":
            stream(writer, r2, BODY, is_announced=True)
    assert bucket.get("w/a").content.read() == BODY


def test_a_stream_of_unknown_size_is_warned_when_its_parts_must_grow(bucket, writer, r2, caplog):
    stream(writer, r2, BODY[: 4 * PART])
    assert not caplog.text
    with pytest.raises(CacheProxyError, match="InvalidPart"):
        stream(writer, r2, BODY)
    assert "expect_size()" in caplog.text
    assert bucket.get("w/a").content.read() == BODY[: 4 * PART]


def test_a_stream_has_equal_parts_for_134_gb_and_room_for_5_tib():
    upload, sizes = uploads.Upload(None, "s3://bucket/key", {}), []
    for _ in range(MAX_PARTS):
        sizes.append(upload.next_part_bytes)
        upload._parts.append(None)
    assert sizes.count(sizes[0]) * sizes[0] > 134e9
    assert sum(sizes) > 5 * 2**40
