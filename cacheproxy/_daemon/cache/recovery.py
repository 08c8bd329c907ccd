"""Brings the index back after a start, in the background, and saves it at a stop.

Meanwhile a read looks up its own row. After a clean stop the folder's usage is known, and new
blocks are admitted at once. Otherwise they wait until every row is in and every orphan is gone.
"""

import asyncio
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from typing import TypeVar

from msgspec import DecodeError

from cacheproxy._daemon.blocks import Block, CachedObject, Evidence, block_count, block_length
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.cache.persistence import FOREIGN
from cacheproxy._daemon.policy.freshness import Freshness
from cacheproxy._daemon.store.catalogue import Row, Summary, unpack_info
from cacheproxy._daemon.store.files import SHARDS, StoredFile

T = TypeVar("T")

_LOOK_UP_PATIENCE_S = 5.0
_ROWS_A_TURN = 128
_FILES_A_TURN = 256
_RECENCY_CHUNK_BLOCKS = 512


async def drop_vanished(cache: CacheIndex, urls: Iterable[str]) -> None:
    """Take out of the index those blocks of these objects whose files someone has deleted."""
    # A disk that fails tells nothing of its files, and their readers will cope.
    with suppress(OSError):
        for some in _blocks_in_turns(cache, urls):
            look = partial(cache.volume.files.missing, [block.file_id for block in some])
            _drop_missing(cache, some, await cache.volume.on_a_thread(look))


class Recovery:
    def __init__(self, cache: CacheIndex, freshness: Freshness, clock: Callable[[], float]) -> None:
        self.loaded = asyncio.Event()
        self.is_loading = True
        self._cache = cache
        self._persistence = cache.persistence
        self._catalogue = cache.persistence.catalogue
        self._freshness = freshness
        self._clock = clock
        self._summary: Summary | None = None
        self._unloaded_bytes = 0
        self._file_ids: defaultdict[int, array[int]] = defaultdict(lambda: array("Q"))

    async def open(self) -> None:
        await self._persistence.call(self._catalogue.open)
        await self._persistence.flush()  # Replaces a catalogue that would not open.
        self._summary = await self._persistence.call(self._catalogue.take_summary)
        if self._summary is None and not await asyncio.to_thread(self._cache.volume.files.shards):
            self._summary = Summary(0, 0)
        if self._summary is not None:
            self._unloaded_bytes = self._summary.used_bytes
            self._cache.space.count(self._unloaded_bytes)

    @property
    def knows_usage(self) -> bool:
        return self._summary is not None or not self.is_loading

    async def look_up(self, urls: Iterable[str]) -> None:
        """Bring these objects into the index ahead of their turn."""
        persistence, overtaken = self._persistence, self._persistence.overtaken
        if overtaken is None:
            return
        if wanted := [url for url in urls if url not in self._cache and url not in overtaken]:
            rows = map(self._catalogue.get, [persistence.key_of(url) for url in wanted])
            # On a disk that hangs, they pass for absent.
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_UP_PATIENCE_S):
                    found = await persistence.call(_take, rows, len(wanted))
                if found is not None and persistence.overtaken is not None:
                    for url, row in zip(wanted, found, strict=True):
                        self._restore(url, row)
                        overtaken.add(url)

    async def load_under(self, prefix: str) -> None:
        """Bring every object whose URL starts like this into the index ahead of its turn."""
        if self._persistence.overtaken is not None:
            rows = self._catalogue.rows(self._persistence.key_of(prefix))
            if not await self._restore_all(rows):
                await self.loaded.wait()

    async def load(self) -> None:
        await self._restore_all(self._catalogue.rows())
        self._persistence.overtaken = None
        if self._summary is not None:
            await self._restore_recency(self._summary.recency_chunks)
        await self._reconcile()
        self._cache.space.count(-self._unloaded_bytes)
        self._unloaded_bytes = 0
        self.is_loading = False
        self.loaded.set()

    async def reconcile_again(self) -> None:
        """For a folder that others have changed under the daemon."""
        if self.is_loading:
            return
        for some in _blocks_in_turns(self._cache, self._cache.urls()):
            for block in some:
                self._file_ids[block.file_id % SHARDS].append(block.file_id)
            await asyncio.sleep(0)
        await self._reconcile()

    async def save(self) -> None:
        """For a stop, once nothing changes any more."""
        is_settled = await self._cache.settle() and await self._persistence.flush()
        space = self._cache.space
        if not is_settled or self.is_loading or space.files != self._cache.blocks:
            return
        blocks = ((block.owner.url, block.index) for block in self._cache.eviction.by_recency())
        chunks = 0
        while chunk := _take(blocks, _RECENCY_CHUNK_BLOCKS):
            await self._persistence.call(self._catalogue.put_recency, chunks, chunk)
            chunks += 1
        await self._persistence.call(self._catalogue.put_summary, Summary(space.used_bytes, chunks))

    async def _restore_all(self, rows: Iterator[tuple[bytes, Row | None]]) -> bool:
        """False if the catalogue failed."""
        while batch := await self._persistence.call(_take, rows, _ROWS_A_TURN):
            if self._persistence.overtaken is None:
                return True  # Every row is in, and these may have gone out of date since.
            for key, row in batch:
                name = self._persistence.name_of(key)
                if row is None and name not in self._cache:
                    self._persistence.note_change(name)
                self._restore(name, row)
        return batch is not None

    async def _reconcile(self) -> None:
        """Delete the files that have no block, and drop the blocks that have no file."""
        cache = self._cache
        missing: set[int] = set()
        for shard in await asyncio.to_thread(cache.volume.files.shards):
            file_ids = self._file_ids.pop(shard, ())
            try:
                missing |= await asyncio.to_thread(self._delete_orphans, shard, file_ids)
            except OSError as error:
                cache.volume.note_error(error)
        while self._file_ids:
            # Their subfolder is gone.
            missing.update(self._file_ids.popitem()[1])
            await asyncio.sleep(0)
        for some in _blocks_in_turns(cache, cache.urls() if missing else ()):
            _drop_missing(cache, some, missing)
            await asyncio.sleep(0)

    def _restore(self, name: str, row: Row | None) -> None:
        cache, space = self._cache, self._cache.space
        if row is None or name in cache or name in (self._persistence.overtaken or ()):
            return
        try:
            info = unpack_info(row.packed_info)
        except DecodeError:
            self._persistence.note_change(name)
            return
        # A check in the future means that the wall clock was set back.
        is_trusted = name[0] != FOREIGN and row.checked_at > 0
        is_past = is_trusted and row.checked_at <= self._clock()
        checked_at = _whole_seconds(int(row.checked_at)) if is_past else 0.0
        trust_s = self._freshness.trust_s(name, info.modified_at, checked_at) if is_trusted else 0.0
        cached = CachedObject.of(name, info, checked_at, trust_s)
        cache.insert(cached)
        for index, file_id in row.files:
            if index >= block_count(info.size):
                continue
            file = StoredFile(file_id, name, block_length(info.size, index))
            counted_bytes = min(self._unloaded_bytes, space.charge(name, file.length))
            self._unloaded_bytes -= counted_bytes
            space.count(-counted_bytes)
            space.take(name, file.length)
            self._file_ids[file_id % SHARDS].append(file_id)
            cache.commit(cached, index, file, restored=True)
        if row.crcs:
            cached.evidence = Evidence({block.index: {} for block in cached.blocks()})
            for index, algorithm, crc in row.crcs:
                cached.evidence.crcs.get(index, {})[algorithm] = crc

    async def _restore_recency(self, chunks: int) -> None:
        for chunk in reversed(range(chunks)):
            saved = await self._persistence.call(self._catalogue.take_recency, chunk)
            for url, index in reversed(saved or ()):
                cached = self._cache.get(url)
                if cached is not None and (block := cached.block(index)) is not None:
                    self._cache.eviction.make_oldest(block)

    def _delete_orphans(self, shard: int, file_ids: Iterable[int]) -> set[int]:
        """Gives those of ``file_ids`` that are not there."""
        volume, unseen = self._cache.volume, set(file_ids)
        for file_id in volume.files.ids_in(shard):
            if file_id in unseen:
                unseen.remove(file_id)
            elif not volume.is_from_this_start(file_id):
                volume.files.delete(file_id)
        return unseen


def _blocks_in_turns(cache: CacheIndex, urls: Iterable[str]) -> Iterator[list[Block]]:
    known = filter(None, map(cache.get, urls))
    blocks = (block for cached in known for block in cached.blocks())
    while some := _take(blocks, _FILES_A_TURN):
        yield some


def _drop_missing(cache: CacheIndex, blocks: list[Block], missing: set[int]) -> None:
    for block in blocks:
        if block.file_id in missing:
            cache.note_unreadable(block, FileNotFoundError())


@lru_cache(maxsize=256)
def _whole_seconds(seconds: int) -> float:
    """One float for all the objects of a second. To round a check down is safe."""
    return float(seconds)


def _take(items: Iterable[T], count: int) -> list[T]:
    return list(islice(items, count))
