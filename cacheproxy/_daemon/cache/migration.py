"""Moves what format 1 stored into the index, in the background, with no byte fetched again.

A block is checked, written as a new file and saved in the catalogue, and only then is its old file
deleted. So a kill leaves it in one format or both, and the next start goes on from there. A read
has its own object moved first.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from cacheproxy._daemon.blocks import CachedObject, Evidence, block_count, block_length
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.cache.persistence import is_passing
from cacheproxy._daemon.policy.freshness import LONG_AGO
from cacheproxy._daemon.store.database import FAILURES
from cacheproxy._daemon.store.format1 import OldFolder, OldObject
from cacheproxy._daemon.tasks import Tasks, ends_within
from cacheproxy._protocol.blockfile import BLOCK_BYTES

log = logging.getLogger(__name__)

T = TypeVar("T")
_Key = tuple[str, str]

_ROWS_A_TURN = 128
# A very large object, or a disk that hangs, does not hold its reader for longer.
_LOOK_UP_PATIENCE_S = 20.0
_REST_AFTER_ERROR_S = 2.0


class _DiskFailedError(Exception):
    """What was not moved stays for another try."""


class Migration:
    def __init__(
        self, cache: CacheIndex, disk: int, old: OldFolder, clock: Callable[[], float]
    ) -> None:
        self._cache = cache
        self._volume = cache.volume[disk]
        self._persistence = cache.persistence[disk]
        self._old = old
        self._clock = clock
        self._is_needed = False
        self._tasks = Tasks()
        self._moving = asyncio.Lock()
        # The old files' part of the space account. None until they are counted.
        self._counted_bytes: int | None = None
        # URLs that may have changed since their rows were written, until those are deleted.
        self._forgotten: set[str] = set()

    async def open(self) -> bool:
        """Whether there is anything to move."""
        self._is_needed = await self._volume.in_the_background(self._old.exists)
        if self._is_needed:
            log.info("moving the cache folder to format 2, while it is served")
            await self._call(self._old.open)
        return self._is_needed

    def forget(self, url: str) -> None:
        if self._is_needed:
            self._forgotten.add(url)

    async def catch_up(self) -> bool:
        """Delete the rows of what is forgotten, which a crash would otherwise bring back."""
        urls = list(self._forgotten)
        if urls and not await asyncio.shield(self._tasks.spawn(self._try(self._keys(urls)))):
            return False
        self._forgotten.difference_update(urls)
        return True

    async def look_up(self, urls: list[str]) -> None:
        if self._is_needed:
            moving = self._tasks.spawn(self._try(self._keys(urls)))
            await ends_within(_LOOK_UP_PATIENCE_S, self._persistence.unless_stalled(moving))

    async def load_under(self, prefix: str) -> None:
        keys = self._old.keys()
        while self._is_needed and (some := await self._call(_take, keys)):
            await self._try([key for key in some if key[1].startswith(prefix)])

    async def count(self) -> None:
        """Put the old files on the space account."""
        keys, counted_bytes = self._old.keys(), 0
        while self._is_needed and (some := await self._call(_take, keys)):
            objects = await self._call(lambda: self._old.present(self._old.get(some))) or ()
            counted_bytes += sum(self._charge(it, index) for it in objects for index, _ in it.files)
        self._counted_bytes = counted_bytes
        self._volume.space.count(counted_bytes)

    async def run(self) -> None:
        if not self._is_needed:
            return
        # Each takes its place as the oldest, so the most recently used go first.
        names = self._cache.names
        recent = ((names.tag_of(url), url) for url in self._old.recent_urls())
        keys = chain(recent, self._old.keys())
        while some := await self._call(_take, keys):
            while not await self._try(some):
                await asyncio.sleep(_REST_AFTER_ERROR_S)
        async with self._moving:
            self._is_needed = False
            self._forgotten.clear()
            await self._call(self._old.remove)
        self._volume.space.count(-(self._counted_bytes or 0))
        log.info("the cache folder has format 2")

    async def close(self) -> None:
        await self._tasks.close()
        if self._is_needed and not self._persistence.is_stalled:
            await ends_within(_REST_AFTER_ERROR_S, self._call(self._old.database.close))

    def _keys(self, urls: Iterable[str]) -> list[_Key]:
        return [(self._cache.names.tag_of(url), url) for url in urls]

    async def _try(self, keys: list[_Key]) -> bool:
        """False if the disk fails."""
        try:
            # Without the lock, so that a URL which was never cached waits for no other.
            is_any = self._is_needed and bool(await self._call(self._old.get, keys, must=True))
            if is_any:
                async with self._moving:
                    if self._is_needed:
                        await self._move(await self._call(self._old.get, keys, must=True) or [])
        except _DiskFailedError:
            return False
        return True

    async def _move(self, objects: list[OldObject]) -> None:
        objects = list({(it.tag, it.url): it for it in objects}.values())
        blocks = [(each, *file) for each in objects for file in each.files]
        # What is on the disk twice is kept within the room for the catalogue's journal.
        most_bytes, batch, batch_bytes = self._volume.space.journal_bytes // 2, [], 0
        for at, block in enumerate(blocks, 1):
            batch.append(block)
            batch_bytes += self._charge(*block[:2])
            if batch_bytes >= most_bytes or at == len(blocks):
                await self._move_blocks(batch)
                batch, batch_bytes = [], 0
        await self._call(self._old.delete, [], objects, must=True)

    async def _move_blocks(self, blocks: list[tuple[OldObject, int, int]]) -> None:
        def read_all() -> list[bytes | None]:
            read = self._old.read
            return [read(file, it.url, block_length(it.info.size, at)) for it, at, file in blocks]

        bodies = await self._call(read_all, must=True) or [None] * len(blocks)
        found = [(it, at, body) for (it, at, _), body in zip(blocks, bodies, strict=True)]
        kept = await asyncio.gather(*(self._keep(*each) for each in found))
        if not all(kept) or not await self._persistence.save():
            raise _DiskFailedError
        await self._call(self._old.delete, [file for _, _, file in blocks], [], must=True)
        if self._counted_bytes is not None:
            freed_bytes = sum(self._charge(it, at) for it, at, body in found if body is not None)
            self._volume.space.count(-min(freed_bytes, self._counted_bytes))
            self._counted_bytes = max(0, self._counted_bytes - freed_bytes)

    async def _keep(self, old: OldObject, index: int, body: bytes | None) -> bool:
        """False if the disk fails. A block that is damaged or out of date is done with."""
        cache, name = self._cache, self._cache.names.name_of(old.tag, old.url)
        if body is None or index >= block_count(old.info.size) or not self._is_wanted(old, name):
            return True
        if not self._volume.is_present or (file := await self._volume.write(name, body)) is None:
            return False
        if not self._is_wanted(old, name):
            self._volume.delete(file)
            return True
        if (cached := cache.get(name)) is None:
            checked_at = old.checked_at if old.checked_at <= self._clock() else LONG_AGO
            checked_at = 0.0 if self._persistence.is_distrusted else checked_at
            cache.insert(cached := CachedObject(name, old.info, checked_at))
        if cached.size > BLOCK_BYTES:
            cached.evidence = cached.evidence or Evidence(
                {it.index: {} for it in cached.whole_blocks()}
            )
            cached.evidence.crcs.setdefault(
                index, {n: crc for at, n, crc in old.crcs if at == index}
            )
        block = cache.commit(cached, index * BLOCK_BYTES, file)
        if block is not None and block.file_id == file.file_id:
            cache.eviction.make_oldest(block)
        return True

    def _is_wanted(self, old: OldObject, name: str) -> bool:
        known = self._cache.get(name)
        is_same = known is None or (known.info.version, known.size) == (
            old.info.version,
            old.info.size,
        )
        return is_same and name not in self._forgotten

    def _charge(self, old: OldObject, index: int) -> int:
        return self._volume.space.charge(old.url, max(0, block_length(old.info.size, index)))

    async def _call(self, work: Callable[..., T], *arguments: Any, must: bool = False) -> T | None:
        """None if the old catalogue is damaged: what it named is lost, as it was in format 1."""
        try:
            return await self._persistence.on_its_thread(work, *arguments)
        except FAILURES as error:
            if is_passing(error):
                self._volume.note_error(error)
                if must:
                    raise _DiskFailedError from error
            return None


def _take(items: Iterator[T]) -> list[T]:
    return list(islice(items, _ROWS_A_TURN))
