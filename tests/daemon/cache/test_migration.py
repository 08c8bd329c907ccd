"""A folder of format 1, spelled out here, becomes one of format 2 with no byte fetched."""

import errno
import hashlib
import itertools
import os
import shutil
import struct
import threading
import zlib

import diskcache
import pytest
from google_crc32c import value as crc32c
from msgspec import msgpack

from benchmarks.harness.damage import damage
from cacheproxy._daemon.cache import migration
from cacheproxy._daemon.store.catalogue import Catalogue
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._daemon.store.format1 import OldFolder
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.urls import parse_url
from tests.faults.disks import du_bytes
from tests.faults.readers import loaded, noise, read, wrong_among

FLAGS = "--immutable=s3://data/", "--allow-write=s3://data/"


def write_format_1(bucket, folder, sizes, recency=()):
    bodies, file_ids = {}, itertools.count(0x1234_5678_9A00, 256)
    (folder / "blocks-v1/00").mkdir(parents=True)
    tag = hashlib.sha256(bucket.endpoint.encode()).hexdigest()[:16]
    with diskcache.Cache(folder / "catalogue-v1") as catalogue:

        def put(key, value):
            packed = msgpack.encode(value)
            catalogue[key] = struct.pack("<I", zlib.crc32(key + packed)) + packed

        for seed, (key, size) in enumerate(sizes.items()):
            body = bodies[url := bucket.url(key)] = noise(size, seed)
            etag, files = bucket.put(key, body).etag, []
            for index, file_id in zip(
                range(max(1, -(-size // BLOCK_BYTES))), file_ids, strict=False
            ):
                block = body[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES]
                fields = b"cpxblk\x00\x01", file_id, zlib.crc32(url.encode()), len(block)
                header = struct.pack("<8sQIIQ", *fields, crc32c(block))
                (folder / f"blocks-v1/00/{file_id:016x}.blk").write_bytes(header + block)
                files.append([index, file_id])
            info = [size, etag, etag, 1e9, [], [["content-type", "text/plain"]], True]
            put((tag + url).encode(), [msgpack.encode(info), 1.5e9, files])
        put(b"!recency 0", [[bucket.url(key), 0] for key in recency])
    return bodies


@pytest.fixture
def bodies(bucket, tmp_path):
    sizes = {"empty": 0, "é %": 10, "medium": 300_000, "large": 2 * BLOCK_BYTES + 5}
    return write_format_1(bucket, tmp_path / "old", sizes)


@pytest.fixture
def paused(monkeypatch):
    """The background's part waits for this event."""
    may_go_on, keys = threading.Event(), OldFolder.recent_urls

    def filler(old):
        while not may_go_on.wait(0.001):
            yield from ["s3://data/filler"] * migration._ROWS_A_TURN
        yield from keys(old)

    monkeypatch.setattr(OldFolder, "recent_urls", filler)
    return may_go_on


def test_it_opens_whole_and_leaves_only_a_strangers_files(bucket, bodies, start_daemon, tmp_path):
    (stranger := tmp_path / "old/blocks-v1/00/notes.txt").write_text("mine")
    (tmp_path / "old/blocks-v1/00/00000000000a0000.blk").write_text("an orphan")
    daemon = start_daemon(*FLAGS, cache_dir=tmp_path / "old")
    for _ in range(2):
        loaded(daemon)
        assert [it for it in daemon.cache_dir.glob("*-v1/**/*") if it.is_file()] == [stranger]
        assert not wrong_among(daemon, bodies)
        assert daemon.get("/s3/data/medium").headers["Content-Type"] == "text/plain"
        daemon.restart()
    assert bucket.count() == 0


def test_a_read_has_its_own_object_moved_first(bucket, bodies, start_daemon, tmp_path, paused):
    daemon = start_daemon(*FLAGS, cache_dir=tmp_path / "old")
    assert not wrong_among(daemon, bodies, readers=4)
    assert (daemon.status()["cache"]["loading"], bucket.count()) == (True, 0)


def test_a_kill_between_any_two_steps_loses_nothing(
    bucket, bodies, start_daemon, tmp_path, monkeypatch
):
    folder, copies, lock = tmp_path / "old", [], threading.RLock()

    def copying_after(method):
        def call(*arguments):
            with lock:
                result = method(*arguments)
                copies.append(shutil.copytree(folder, tmp_path / f"killed-{len(copies)}"))
            return result

        return call

    with monkeypatch.context() as patch:
        for owner, name in (BlockFiles, "write"), (Catalogue, "write"), (OldFolder, "delete"):
            patch.setattr(owner, name, copying_after(getattr(owner, name)))
        loaded(start_daemon(*FLAGS, "--cache-size=100MB", cache_dir=folder))
    assert len(copies) > 10
    for copy in copies:
        daemon = start_daemon(*FLAGS, cache_dir=copy)
        assert not wrong_among(daemon, bodies)
        loaded(daemon)
        daemon.stop()
        assert (bucket.count(), len(list(copy.glob("blocks-*/*/*")))) == (0, 6)
        shutil.rmtree(copy)


@pytest.mark.parametrize("way", ["write", "evict"])
def test_what_changes_meanwhile_stays_changed_after_a_kill(
    bucket, bodies, start_daemon, tmp_path, paused, way
):
    daemon = start_daemon(*FLAGS, cache_dir=tmp_path / "old")
    if way == "write":
        assert daemon.request("PUT", "/s3/data/medium", b"new").status == 200
    else:
        bucket.put("medium", b"new")
        evicted = daemon.call(daemon.service.contents.evict, parse_url("s3://data/med"))
        assert (evicted.objects, evicted.bytes) == (1, 300_000)
    killed = shutil.copytree(daemon.cache_dir, tmp_path / "killed")
    paused.set()
    for each in daemon, start_daemon(*FLAGS, cache_dir=killed):
        loaded(each)
        assert read(each, "s3://data/medium") == b"new"


def test_a_damaged_block_alone_is_fetched_again(bucket, bodies, start_daemon, tmp_path):
    damage(max((tmp_path / "old/blocks-v1/00").iterdir()), "the last bit")
    assert not wrong_among(start_daemon(*FLAGS, cache_dir=tmp_path / "old"), bodies)
    assert bucket.sent_bytes() == 5


def test_a_full_disk_only_delays_it(bucket, bodies, start_daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(migration, "_REST_AFTER_ERROR_S", 0)
    calls, write = itertools.count(), BlockFiles.write

    def full_at_first(*arguments):
        if next(calls) < 8:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    monkeypatch.setattr(BlockFiles, "write", full_at_first)
    loaded(daemon := start_daemon(*FLAGS, cache_dir=tmp_path / "old"))
    assert (wrong_among(daemon, bodies), bucket.count()) == ([], 0)


def test_the_order_of_eviction_is_kept(bucket, start_daemon, tmp_path):
    write_format_1(bucket, tmp_path, dict.fromkeys("abcd", 100), recency="cadb")
    loaded(daemon := start_daemon(*FLAGS, "--max-blocks=2", cache_dir=tmp_path))
    daemon.keep_house()
    assert [daemon.get(f"/s3/data/{key}").headers["X-Cache"] for key in "bd"] == ["hit"] * 2


def test_the_old_files_count_toward_the_cap(bucket, start_daemon, tmp_path, paused):
    write_format_1(bucket, tmp_path, {f"old/{n}": 200_000 for n in range(20)})
    daemon = start_daemon(*FLAGS, "--cache-size=6MB", cache_dir=tmp_path)
    daemon.call(daemon.service.cache.admitting.wait)
    new = {bucket.url(f"new/{n}"): noise(200_000, n) for n in range(20)}
    for url, body in new.items():
        bucket.put(parse_url(url).key, body)
    assert not wrong_among(daemon, new)
    daemon.settle()
    assert 5 * 10**6 < du_bytes(tmp_path) <= 6 * 10**6
