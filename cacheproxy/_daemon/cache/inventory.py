"""What is cached, object by object and by folder. Memory does not grow with the cache."""

import asyncio
from collections.abc import AsyncIterator
from typing import Self

from msgspec import Struct

from cacheproxy._daemon.cache.index import CacheIndex

MOST_FOLDERS = 10_000

_OBJECTS_A_TURN = 512


class Stored(Struct, gc=False):
    """This goes out as JSON."""

    url: str
    size: int
    # Less than the size for a large object that is here in part.
    cached_bytes: int
    pinned: bool


class Tally(Struct, gc=False):
    """This too."""

    prefix: str
    objects: int = 0
    bytes: int = 0
    pinned_objects: int = 0
    pinned_bytes: int = 0

    def add(self, stored: Stored) -> Self:
        self.objects += 1
        self.bytes += stored.cached_bytes
        if stored.pinned:
            self.pinned_objects += 1
            self.pinned_bytes += stored.cached_bytes
        return self


def stored_of(cache: CacheIndex, url: str) -> Stored | None:
    if (block := cache.small_block(url)) is not None:
        size = cached_bytes = block.length
    elif (cached := cache.get(url)) is not None and cached.has_blocks:
        size, cached_bytes = cached.size, sum(block.length for block in cached.blocks())
        # Extents may overlap.
        cached_bytes = size if cached.is_whole else min(cached_bytes, size - 1)
    else:
        return None
    return Stored(url, size, cached_bytes, cache.keeping.is_pinned(url))


async def in_turns(runs: AsyncIterator[list[str]]) -> AsyncIterator[list[str]]:
    """Short enough for some work on each URL."""
    async for urls in runs:
        for start in range(0, len(urls), _OBJECTS_A_TURN):
            yield urls[start : start + _OBJECTS_A_TURN]
            await asyncio.sleep(0)


async def by_folder(found: AsyncIterator[list[Stored]], prefix: str) -> tuple[Tally, list[Tally]]:
    """The total, and that of the first folders met one level down. At the top they are buckets."""
    total, folders = Tally(prefix), dict[str, Tally]()
    start = max(len(prefix), len("s3://"))
    async for some in found:
        for stored in some:
            total.add(stored)
            if not (folder := stored.url[: stored.url.find("/", start) + 1]):
                continue
            if folder not in folders and len(folders) < MOST_FOLDERS:
                folders[folder] = Tally(folder)
            if folder in folders:
                folders[folder].add(stored)
    return total, [folders[name] for name in sorted(folders)]
