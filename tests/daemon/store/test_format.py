"""Format 2 of the cache folder, spelled out here so that it cannot change unnoticed."""

import hashlib
import struct
import zlib

import diskcache
import pytest
from msgspec import msgpack

from cacheproxy import Client
from cacheproxy._daemon.cache.joining import join
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import StartupError
from tests.faults.readers import loaded, outcome, post

URL, BODY, FILE_ID = "s3://data/a/k.txt", b"stored by format 2", 0x1234_5678_9A00
DIGEST = zlib.crc32(URL.encode())
PAGE_KEY = b"page %d 0 1" % (DIGEST >> 24)


def row_of(bucket, file_id, checked_at, body=BODY, part=None):
    tag = hashlib.sha256(bucket.endpoint.encode()).hexdigest()[:16]
    common = msgpack.encode(
        [tag, "s3://data/a/", ".txt", True, [], [["content-type", "text/plain"]]]
    )
    file = [file_id, len(body), zlib.crc32(body), DIGEST, len(URL)]
    return [*file, checked_at, 10**9, common, b"k\xff" + msgpack.encode(['"v"']), part]


def path_of(folder, file_id):
    return folder / f"blocks-v2/{file_id & 0xFF:02x}/{file_id:016x}.blk"


def stored_row(bucket, daemon, content, entry):
    headers = {"content-type": "text/plain"}
    bucket.put("a/k.txt", content, etag='"v"', modified_at=1e9, checksum=None, headers=headers)
    outcome(daemon, post(daemon, [entry]))
    daemon.stop()
    with diskcache.Cache(daemon.cache_dir / "catalogue-v2") as catalogue:
        (row,), removed = msgpack.decode(catalogue[PAGE_KEY][4:])
    assert not removed
    return row


def test_a_folder_of_format_2_opens_whole(bucket, start_daemon, tmp_path):
    path_of(tmp_path, FILE_ID).parent.mkdir(parents=True)
    path_of(tmp_path, FILE_ID).write_bytes(BODY)
    page = msgpack.encode([[row_of(bucket, FILE_ID, 1.5e9)], []])
    with diskcache.Cache(tmp_path / "catalogue-v2") as catalogue:
        catalogue[PAGE_KEY] = struct.pack("<I", zlib.crc32(PAGE_KEY + page)) + page

    answer = start_daemon("--immutable=s3://data/", cache_dir=tmp_path).get("/s3/data/a/k.txt")
    assert (answer.body, answer.headers["Content-Type"]) == (BODY, "text/plain")
    assert bucket.count() == 0


def test_a_small_object_is_written_in_format_2(bucket, daemon):
    row = stored_row(bucket, daemon, BODY, URL)
    # A reader passes over the fields that were added after its time.
    assert row[:10] == row_of(bucket, row[0], row[5])
    assert path_of(daemon.cache_dir, row[0]).read_bytes() == BODY


def test_an_extent_is_written_in_format_2(bucket, daemon):
    content, start = Synthetic(3 * BLOCK_BYTES, 1), BLOCK_BYTES + 7
    row = stored_row(bucket, daemon, content, {"url": URL, "start": start, "end": start + 9})
    body = path_of(daemon.cache_dir, row[0]).read_bytes()
    assert body == content.read()[start : start + 9]
    assert (row[:5], row[9][:3]) == (row_of(bucket, row[0], 0, body)[:5], [content.size, start, {}])


def test_a_joined_object_is_one_file_and_one_row_in_format_2(bucket, daemon):
    async def no_fetch(index):
        pass

    body, cache = Synthetic(BLOCK_BYTES + 9, 1).read(), daemon.service.cache
    bucket.put("a/k.txt", body, checksum=None)
    outcome(daemon, post(daemon, [URL]))
    assert daemon.call(lambda: join(cache, cache.get(URL), no_fetch))
    daemon.stop()
    with diskcache.Cache(daemon.cache_dir / "catalogue-v2") as catalogue:
        pages = [msgpack.decode(catalogue[key][4:]) for key in catalogue if key.startswith(b"page")]
    removed = {file_id for page in pages for file_id in page[1]}
    (row,) = [row for page in pages for row in page[0] if row[0] not in removed]
    assert path_of(daemon.cache_dir, row[0]).read_bytes() == body
    assert (row[1:3], row[9][:3]) == ([len(body), 0], [len(body), 0, {}])
    # For each block, its CRC-32 and the origin's CRCs.
    crcs = [zlib.crc32(body[:BLOCK_BYTES]), zlib.crc32(body[BLOCK_BYTES:])]
    assert [crc for crc, _ in row[9][3]] == crcs


def test_pins_are_written_in_format_2(bucket, daemon):
    bucket.put("a/k.txt", BODY)
    pin = Client(daemon.url).pin([URL], "train")
    content = (daemon.cache_dir / "pins-v2").read_bytes()
    assert content[:4] == struct.pack(">I", zlib.crc32(content[4:]))
    changed_ns, [(*fields, fingerprints, charges)] = msgpack.decode(content[4:])
    assert (changed_ns > 10**18, fields) == (True, ["train", pin.pinned_at, len(BODY)])
    assert fingerprints == hashlib.blake2b(URL.encode(), digest_size=8).digest()[::-1]
    assert struct.unpack("<Q", charges) == (daemon.status()["cache"]["used_bytes"],)


def test_a_later_format_is_refused_and_left_alone(start_daemon, tmp_path):
    (tmp_path / "blocks-v3").mkdir()
    with pytest.raises(StartupError, match=r"format 3.*Upgrade"):
        start_daemon(cache_dir=tmp_path)
    assert (tmp_path / "blocks-v3").is_dir()


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("folder", ["catalogue-v1", "catalogue-v2"])
def test_a_pickle_in_the_catalogue_is_never_loaded(bucket, start_daemon, tmp_path, folder):
    bucket.put("a/k.txt", BODY)
    with diskcache.Cache(tmp_path / folder) as catalogue:
        catalogue[PAGE_KEY] = Trap(tmp_path / "sprung")
        catalogue[Trap(tmp_path / "sprung")] = b""
    daemon = start_daemon(cache_dir=tmp_path)
    assert daemon.get("/s3/data/a/k.txt").body == BODY
    loaded(daemon)
    assert not (tmp_path / "sprung").exists()
