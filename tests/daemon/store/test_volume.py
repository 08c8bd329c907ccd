"""The writer's batches, on real files."""

import asyncio
import errno
import threading

import pytest

from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._daemon.store.folder import DiskRoom
from cacheproxy._daemon.store.space import DiskSpace, Space
from cacheproxy._daemon.store.volume import FileIds, Volume
from cacheproxy._protocol.blockfile import BLOCK_BYTES

BODY = bytes(BLOCK_BYTES)
URLS = [f"s3://data/{number}" for number in range(6)]


@pytest.fixture
async def disk(tmp_path):
    room = DiskRoom(10**10, 10**10, 4096, None)
    space = DiskSpace(Space(ServiceSettings(cache_dirs=(tmp_path,))))
    space.open(room, disks=1)
    disk = Volume(BlockFiles(tmp_path, 0o700, 0o600), space, FileIds(), Counters())
    running = asyncio.create_task(disk.run())
    yield disk
    running.cancel()
    await asyncio.wait([running])
    disk.shut_down()


async def test_the_first_write_of_a_long_batch_does_not_wait_for_the_last(disk, monkeypatch):
    released, write = threading.Event(), disk.files.write

    def last_hangs(file_id, url, body):
        if url == URLS[-1]:
            released.wait()
        return write(file_id, url, body)

    monkeypatch.setattr(disk.files, "write", last_hangs)
    writes = [asyncio.create_task(disk.write(url, BODY)) for url in URLS]
    try:
        await asyncio.wait_for(asyncio.shield(writes[0]), 30)
    finally:
        released.set()
    assert [file.url for file in await asyncio.gather(*writes)] == URLS


async def test_a_failed_deletion_stops_every_write_that_was_promised_its_room(disk, monkeypatch):
    old = await disk.write("s3://data/old", BODY)
    used_bytes = disk.space.used_bytes

    def refuse(file_id):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(disk.files, "delete", refuse)
    writes = [asyncio.create_task(disk.write(url, BODY)) for url in URLS]
    disk.delete(old)
    assert await asyncio.gather(*writes) == [None] * len(URLS)
    assert disk.space.used_bytes == used_bytes


async def test_a_write_that_finds_no_memory_fails_alone(disk, monkeypatch):
    write = disk.files.write

    def first_fails(file_id, url, body):
        if url == URLS[0]:
            raise MemoryError
        return write(file_id, url, body)

    monkeypatch.setattr(disk.files, "write", first_fails)
    failed, written = await asyncio.gather(*(disk.write(url, b"x") for url in URLS[:2]))
    assert (failed, written.url, disk.space.files) == (None, URLS[1], 1)
