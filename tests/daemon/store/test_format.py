"""Format 1 of the cache folder, spelled out here so that it cannot change unnoticed."""

import hashlib
import struct
import zlib

import diskcache
import pytest
from google_crc32c import value as crc32c
from msgspec import msgpack

from cacheproxy._protocol.errors import StartupError

URL, BODY, FILE_ID = "s3://data/k", b"stored by format 1", 0x1234_5678_9A00
INFO = [len(BODY), '"v"', '"v"', 1e9, [], [["content-type", "text/plain"]], True]


def key_of(bucket):
    return (hashlib.sha256(bucket.endpoint.encode()).hexdigest()[:16] + URL).encode()


def block_of(file_id):
    fields = (b"cpxblk\x00\x01", file_id, zlib.crc32(URL.encode()), len(BODY), crc32c(BODY))
    return struct.pack("<8sQIIQ", *fields) + BODY


def test_a_folder_of_format_1_opens_whole(bucket, start_daemon, tmp_path):
    (tmp_path / "blocks-v1/00").mkdir(parents=True)
    (tmp_path / f"blocks-v1/00/{FILE_ID:016x}.blk").write_bytes(block_of(FILE_ID))
    row = msgpack.encode([msgpack.encode(INFO), 1.5e9, [[0, FILE_ID]]])
    with diskcache.Cache(tmp_path / "catalogue-v1") as catalogue:
        catalogue[key_of(bucket)] = struct.pack("<I", zlib.crc32(key_of(bucket) + row)) + row

    answer = start_daemon("--immutable=s3://data/", cache_dir=tmp_path).get("/s3/data/k")
    assert (answer.body, answer.headers["Content-Type"]) == (BODY, "text/plain")
    assert bucket.count() == 0


def test_what_is_written_is_format_1(bucket, daemon):
    headers = {"content-type": "text/plain"}
    bucket.put("k", BODY, etag='"v"', modified_at=1e9, checksum=None, headers=headers)
    daemon.get("/s3/data/k")
    daemon.settle()
    daemon.stop()
    with diskcache.Cache(daemon.cache_dir / "catalogue-v1") as catalogue:
        # A reader passes over the fields that were added after its time.
        info, _, [(index, file_id)], *_ = msgpack.decode(catalogue[key_of(bucket)][4:])
    assert (msgpack.decode(info), index) == (INFO, 0)
    path = daemon.cache_dir / f"blocks-v1/{file_id & 0xFF:02x}/{file_id:016x}.blk"
    assert path.read_bytes() == block_of(file_id)


def test_a_later_format_is_refused_and_left_alone(start_daemon, tmp_path):
    (tmp_path / "blocks-v2").mkdir()
    with pytest.raises(StartupError, match=r"format 2.*Upgrade"):
        start_daemon(cache_dir=tmp_path)
    assert (tmp_path / "blocks-v2").is_dir()


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_pickle_in_the_catalogue_is_never_loaded(bucket, start_daemon, tmp_path):
    bucket.put("k", BODY)
    with diskcache.Cache(tmp_path / "catalogue-v1") as catalogue:
        catalogue[key_of(bucket)] = Trap(tmp_path / "sprung")
        catalogue[Trap(tmp_path / "sprung")] = b""
    daemon = start_daemon(cache_dir=tmp_path)
    assert daemon.get("/s3/data/k").body == BODY
    daemon.call(daemon.service.recovery.loaded.wait)
    assert not (tmp_path / "sprung").exists()
