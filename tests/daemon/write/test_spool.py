"""Spools against a plain model, with blocks of 8 bytes and a disk in memory."""

import asyncio
import itertools
import random
from contextlib import closing
from types import SimpleNamespace

import pytest

from cacheproxy._daemon import blocks
from cacheproxy._daemon.blocks import StoredFile
from cacheproxy._daemon.fill.memory import MemoryBudget
from cacheproxy._daemon.store.files import DamagedBlockError
from cacheproxy._daemon.write import spool as spool_module
from cacheproxy._daemon.write.spool import Spool, SpoolRoom
from cacheproxy._daemon.write.uploads import SPOOL_IDLE_S, Uploads
from cacheproxy._protocol.urls import ObjectUrl

BLOCK = 8
URL = ObjectUrl("s3", "data", "a")


class Rig:
    def __init__(self):
        self.files = {}
        self.written_bytes = 0
        self.fails = lambda: False
        self.now = 0.0
        self.space = SimpleNamespace(limit_bytes=10**6, free_bytes=10**6)
        self.memory = MemoryBudget(4 * BLOCK)
        self.volume = self
        self.room = SpoolRoom(self, self.memory)
        self.uploads = Uploads(self.room, lambda: self.now)
        self._ids = itertools.count()

    async def write_file(self, url, body):
        await asyncio.sleep(0)
        if self.fails():
            return None
        file = StoredFile(next(self._ids), url, len(body))
        self.files[file] = bytes(body)
        self.written_bytes += len(body)
        return file

    async def read(self, file):
        if self.fails():
            raise DamagedBlockError
        return bytearray(self.files[file])

    def delete(self, file):
        del self.files[file]

    async def send_part(self, number, body, tag, rng):
        with self.uploads.new_part(URL, "id", number, len(body)) as spool:
            await pour(spool, body, rng)
            self.uploads.keep_part(URL, "id", number, tag, spool)

    async def blocks_of(self, spool, size):
        await spool.cut_into_blocks(size)
        found = {index: self.files.pop(file) for index, file in spool.hand_over().items()}
        self.assert_empty()
        return found

    def assert_empty(self):
        assert (self.files, self.room.disk_bytes, self.memory.used_bytes) == ({}, 0, 0)


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(spool_module, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(spool_module, "_SMALL_PIECE_BYTES", 3)
    return Rig()


async def pour(spool, body, rng, offset=0):
    async def chunks():
        position = 0
        while position < len(body):
            chunk = body[position : position + rng.randint(0, 2 * BLOCK)]
            position += len(chunk)
            yield chunk

    assert await drain(spool.tee(chunks(), offset)) == body


async def drain(chunks):
    return b"".join([chunk async for chunk in chunks])


def in_blocks(body):
    return {start // BLOCK: body[start : start + BLOCK] for start in range(0, len(body), BLOCK)}


@pytest.mark.parametrize("failure_rate", [0, 0.1])
async def test_parts_of_any_size_and_order_become_the_objects_blocks(rig, failure_rate):
    for rng in map(random.Random, range(200)):
        rig.fails = lambda rng=rng: rng.random() < failure_rate
        parts = {n: rng.randbytes(rng.randint(0, 30)) for n in rng.sample(range(1, 12), 6)}
        await asyncio.gather(*(rig.send_part(n, b"an earlier try", "old", rng) for n in parts))
        await asyncio.gather(*(rig.send_part(n, it, f'"{n}"', rng) for n, it in parts.items()))
        chosen = sorted(rng.sample(list(parts), 5))
        body = b"".join(parts[n] for n in chosen)
        spool = rig.uploads.join(URL, "id", [(n, str(n)) for n in chosen])
        found = await rig.blocks_of(spool, len(body))
        if failure_rate:
            assert found.items() <= in_blocks(body).items()
        else:
            assert found == in_blocks(body)


async def test_equal_parts_are_copied_only_where_they_meet(rig):
    rng, size = random.Random(0), 10 * BLOCK + 3
    for number in (2, 1, 3):
        await rig.send_part(number, bytes(size), "tag", rng)
    await rig.blocks_of(rig.uploads.join(URL, "id", [(n, "tag") for n in (1, 2, 3)]), 3 * size)
    assert rig.written_bytes == 3 * size + 2 * BLOCK


async def test_a_part_that_the_origin_got_elsewhere_ends_what_is_kept(rig):
    rng = random.Random(0)
    for number in (1, 2, 3):
        await rig.send_part(number, bytes([number]) * 12, "ours", rng)
    spool = rig.uploads.join(URL, "id", [(1, "ours"), (2, "theirs"), (3, "ours")])
    assert await rig.blocks_of(spool, 36) == {0: b"\1" * BLOCK}


async def test_a_session_keeps_only_what_the_origin_took(rig):
    for rng in map(random.Random, range(200)):
        body, taken = rng.randbytes(60), 0
        while taken < len(body):
            with rig.uploads.session(URL, "id") as spool:
                accepted = body[taken : taken + rng.randint(0, 20)]
                await pour(spool, accepted + b"refused", rng, taken)
                taken += len(accepted)
                spool.truncate(taken)
        assert await rig.blocks_of(spool, len(body)) == in_blocks(body)


async def test_bytes_that_came_twice_or_never_are_not_trusted(rig):
    rng, spool = random.Random(0), Spool(rig.room, str(URL))
    await pour(spool, b"a" * 16, rng)
    await pour(spool, b"b" * 12, rng, offset=12)
    await pour(spool, b"c" * 8, rng, offset=32)
    assert await rig.blocks_of(spool, 40) == {0: b"a" * 8, 2: b"b" * 8, 4: b"c" * 8}


async def test_a_body_that_runs_on_after_its_spool_is_gone_leaves_nothing(rig):
    async def chunks():
        for _ in range(10):
            yield bytes(5)

    for turns in range(8):
        with closing(Spool(rig.room, str(URL))) as spool:
            pouring = asyncio.create_task(drain(spool.tee(chunks())))
            for _ in range(turns):
                await asyncio.sleep(0)
        await pouring
        rig.assert_empty()


async def test_spools_leave_a_share_of_the_cache_to_reads(rig):
    rig.space.limit_bytes, spool = 4 * BLOCK, Spool(rig.room, str(URL))
    await pour(spool, bytes(10 * BLOCK), random.Random(0))
    assert list(await rig.blocks_of(spool, 10 * BLOCK)) == [0, 1, 2]


async def test_an_idle_upload_gives_its_space_back(rig):
    await rig.send_part(1, bytes(20), "tag", random.Random(0))
    rig.now += SPOOL_IDLE_S - 1
    rig.uploads.expire()
    assert rig.room.disk_bytes == 20
    rig.now += 1
    rig.uploads.expire()
    rig.assert_empty()
