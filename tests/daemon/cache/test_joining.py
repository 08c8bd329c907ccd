"""A large object's blocks become one file, from which every way of reading still works."""

import os
import shutil

import pytest

from cacheproxy import Client
from cacheproxy._daemon.cache.joining import join
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.page_cache import is_resident
from tests.faults.disks import drop_all_pages
from tests.faults.readers import cache, loaded, noise, put_many, read, span

URL, BODY = "s3://data/big.npy", noise(3 * BLOCK_BYTES + 1000)


def files_in(folder):
    return sorted(folder.glob("blocks-v2/??/*.blk"))


def joined(daemon, fetch=None):
    async def no_fetch(index):
        pass

    index = daemon.service.cache
    is_joined = daemon.call(lambda: join(index, index.get(URL), fetch or no_fetch))
    daemon.call(index.settle)
    return is_joined


@pytest.fixture
def daemon(bucket, start_daemon):
    daemon = start_daemon("--immutable=s3://data/", "--cache-size=24MB")
    bucket.put("big.npy", BODY)
    cache(daemon, {URL: BODY})
    return daemon


def flip(path, offset):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def test_a_joined_object_is_one_file_that_serves_every_read_and_outlasts_a_restart(bucket, daemon):
    used_bytes, requests = daemon.status()["cache"]["used_bytes"], bucket.count()
    assert joined(daemon)
    for _ in range(2):
        (path,) = files_in(daemon.cache_dir)
        assert path.read_bytes() == BODY
        assert daemon.status()["cache"]["used_bytes"] == used_bytes
        assert read(daemon, URL) == BODY
        for start in (5, BLOCK_BYTES - 5, 2 * BLOCK_BYTES + 70_000, 3 * BLOCK_BYTES + 1):
            for end in (start + 10, start + 2**20):
                assert read(daemon, URL, span(start, end)) == BODY[start:end]
        with Client(daemon.url) as client, client.open(URL) as file:
            assert file.read() == BODY
        daemon.restart()
        loaded(daemon)
    assert bucket.count() == requests
    assert daemon.metrics().total("cacheproxy_damaged_blocks_total") == 0


def test_the_disk_never_has_more_than_one_block_twice(daemon, monkeypatch):
    sizes, append = [], BlockFiles.append

    def measured(*arguments):
        append(*arguments)
        sizes.append(sum(path.stat().st_size for path in files_in(daemon.cache_dir)))

    monkeypatch.setattr(BlockFiles, "append", measured)
    assert joined(daemon)
    assert max(sizes) == len(BODY) + BLOCK_BYTES


def test_it_is_evicted_only_whole(bucket, daemon):
    assert joined(daemon)
    cache(daemon, put_many(bucket, 11, 2**20))
    daemon.call(daemon.service.cache.settle)
    assert daemon.metrics().total("cacheproxy_evicted_bytes_total") == len(BODY)
    assert {path.stat().st_size for path in files_in(daemon.cache_dir)} == {2**20}


def test_a_damaged_block_is_not_copied(daemon):
    flip(files_in(daemon.cache_dir)[0], 7)
    assert not joined(daemon)
    assert read(daemon, URL) == BODY


def test_a_change_to_one_stretch_is_not_hidden_by_the_check_of_another(daemon):
    assert joined(daemon)
    assert read(daemon, URL) == BODY
    flip(*files_in(daemon.cache_dir), 2 * BLOCK_BYTES + 7)
    assert read(daemon, URL) == BODY


@pytest.mark.parametrize("copied", [1, 3, 4])
def test_a_crash_half_way_costs_no_more_than_the_blocks_that_were_moved(
    bucket, daemon, start_daemon, tmp_path, monkeypatch, copied
):
    append, image = BlockFiles.append, tmp_path / "as a kill leaves it"

    def interrupted(files, file_id, offset, body):
        append(files, file_id, offset, body)
        if offset == (copied - 1) * BLOCK_BYTES:
            shutil.copytree(daemon.cache_dir, image)

    daemon.call(daemon.service.cache.settle)
    with monkeypatch.context() as patch:
        patch.setattr(BlockFiles, "append", interrupted)
        assert joined(daemon)
    after = start_daemon("--immutable=s3://data/", cache_dir=image)
    loaded(after)
    kept_bytes = len(BODY) - (copied - 1) * BLOCK_BYTES
    assert sum(path.stat().st_size for path in files_in(image)) == kept_bytes
    assert read(after, URL) == BODY
    assert after.status()["origins"].get("s3", {}).get("fetched_bytes", 0) == len(BODY) - kept_bytes


def test_the_blocks_of_a_joined_file_are_read_in_place_and_from_the_disk(bucket, daemon):
    assert joined(daemon)
    entries = [(URL, start, start + 2 * BLOCK_BYTES) for start in range(0, 8 * 10**6, 10**6)]
    with Client(daemon.url) as client:
        for _ in range(2):
            is_right = client._direct.read(entries, None) == [BODY[a:b] for _, a, b in entries]
            assert is_right
            drop_all_pages(daemon)


def test_reading_one_block_of_a_joined_file_brings_in_nothing_of_the_next(daemon):
    """That may still count as verified, and its pages would be trusted unchecked."""
    assert joined(daemon)
    drop_all_pages(daemon)
    end = BLOCK_BYTES
    assert read(daemon, URL, span(end - 200_000, end)) == BODY[end - 200_000 : end]
    with files_in(daemon.cache_dir)[0].open("rb") as file:
        assert not is_resident(file.fileno(), end, 1)
