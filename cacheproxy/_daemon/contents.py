"""What people ask of the cache's contents: what is there, and to keep it or drop it."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, closing
from dataclasses import dataclass
from itertools import takewhile

from cacheproxy._daemon.access import Access
from cacheproxy._daemon.cache.inventory import Stored, stored_of
from cacheproxy._daemon.cache.names import url_in
from cacheproxy._daemon.cache.recovery import drop_vanished
from cacheproxy._daemon.cache.storage import Storage
from cacheproxy._daemon.fill.listings import Listings
from cacheproxy._daemon.fill.revalidator import Revalidator
from cacheproxy._daemon.model import Entry, ListPage, ListQuery, url_of
from cacheproxy._daemon.origin.patterns import Cached, Listed, Pattern, read_pattern
from cacheproxy._daemon.policy.keeping import Draft
from cacheproxy._daemon.prefetch.jobs import Jobs
from cacheproxy._daemon.read.reader import Reader
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.status import Evicted, ManifestStatus, PinStatus
from cacheproxy._daemon.store.pages import Pages
from cacheproxy._protocol.errors import CacheProxyError, NotFoundError
from cacheproxy._protocol.globs import is_glob, no_match
from cacheproxy._protocol.urls import ObjectUrl, parse_url

_STATS_AT_ONCE = 256

_Sized = list[tuple[str, int]]


@dataclass(eq=False)
class Contents:
    _settings: ServiceSettings
    _storage: Storage
    _access: Access
    _revalidator: Revalidator
    _listings: Listings
    _reader: Reader
    _jobs: Jobs
    _list_page: Callable[[ListQuery], Awaitable[ListPage]]

    def __post_init__(self) -> None:
        self._cache, self._pins = self._storage.cache, self._storage.pins

    async def stored(self, url: ObjectUrl | None, *, may_glob: bool) -> AsyncIterator[list[Stored]]:
        """In no order. With no URL, all that may be read. The origin is not asked."""
        await self._load(url, may_glob)
        async for urls in self._matches(url, await self._pattern(url, may_glob)):
            readable = (it for it in urls if it == url_in(it) and self._access.may_read(it))
            yield [stored for it in readable if (stored := stored_of(self._cache, it))]

    async def missing(self, urls: list[str]) -> tuple[list[str], int]:
        """Those that are not wholly cached, and the bytes of the others."""
        for url in urls:
            self._access.allow(parse_url(url))
        if self._storage.recovery.is_loading:
            await self._storage.recovery.look_up(urls)
        await self._cache.volume.settle()
        await drop_vanished(self._cache, urls)
        found = [stored_of(self._cache, url) for url in urls]
        sizes = {it.url: it.size for it in found if it and it.cached_bytes == it.size}
        return [url for url in urls if url not in sizes], sum(sizes.get(url, 0) for url in urls)

    async def evict(self, url: ObjectUrl | None, *, may_glob: bool = True) -> Evicted:
        """Drop a prefix, a glob, or everything. What is pinned and was named is rechecked."""
        await self._load(url, may_glob)
        pattern, evicted = await self._pattern(url, may_glob), Evicted(0, 0)
        self._listings.forget(str(pattern.prefix) if pattern else "")
        self._revalidator.on_news(None)
        # A check of one that is cached is met with it.
        pending = [text for text in self._revalidator.pending if text not in self._cache]
        async for urls in self._matches(url, pattern, pending):
            for text in urls:
                if (stored := stored_of(self._cache, text)) and stored.pinned:
                    evicted.pinned += 1
                    if url is not None:
                        self._revalidator.doubt(text)
                    continue
                if stored:
                    evicted.objects += 1
                    evicted.bytes += stored.cached_bytes
                self._revalidator.forget(text)
            # Or the deletions of millions would queue in memory.
            await self._cache.volume.settle()
        await self._cache.settle()
        return evicted

    async def pin(
        self, name: str, patterns: list[ObjectUrl], urls: AsyncIterable[list[Entry]], may_glob: bool
    ) -> ManifestStatus:
        """Learn all the sizes, make the pin, and only then start its warm-up."""
        await self._storage.recovery.loaded.wait()
        draft, count = Draft(), 0
        # Nothing is evicted for a pin that may yet be refused.
        volume = self._cache.volume.choose(0) or self._cache.volume[0]
        folder = self._storage.disks[volume.number].folder.path
        with closing(Pages(folder, volume, self._cache.space.fits)) as pages:
            async for some in self._sized(patterns, urls, may_glob):
                for url, size in some:
                    self._pins.add_to(draft, url, size)
                await pages.append([url for url, _ in some])
                count += len(some)
            await self._pins.add(name, draft, self._settings.max_cached_blocks)
            return await self._jobs.post(_entries_in(pages, count), job=None, warm=True)

    async def unpin(self, name: str) -> PinStatus:
        await self._storage.recovery.load_under("")
        return await self._pins.remove(name)

    async def pins(self) -> list[PinStatus]:
        await self._storage.recovery.load_under("")
        return await self._pins.statuses()

    async def _sized(
        self, patterns: list[ObjectUrl], urls: AsyncIterable[list[Entry]], may_glob: bool
    ) -> AsyncIterator[_Sized]:
        for pattern in patterns:
            listed, has_any = Listed(self._list_page, pattern), False
            root = str(pattern._replace(key=""))
            async with aclosing(listed.batches(may_glob=may_glob)) as batches:
                async for batch in batches:
                    # Not the empty objects that consoles make to stand for folders.
                    objects = [it for it in batch if it.info.size or not it.key.endswith("/")]
                    if objects:
                        has_any = True
                        yield [(root + it.key, it.info.size) for it in objects]
            if listed.shortfall or not has_any:
                as_glob = listed.pattern.glob is not None
                raise NotFoundError(listed.shortfall or no_match(str(pattern), as_glob=as_glob))
        async for entries in urls:
            for start in range(0, len(entries), _STATS_AT_ONCE):
                yield await self._stat_all(entries[start : start + _STATS_AT_ONCE])

    async def _stat_all(self, entries: list[Entry]) -> _Sized:
        try:
            async with asyncio.TaskGroup() as group:
                stats = {
                    url: group.create_task(self._reader.stat(parse_url(url)))
                    for url in dict.fromkeys(map(url_of, entries))
                }
        except* CacheProxyError as errors:
            raise errors.exceptions[0] from None
        return [(url, stat.result().size) for url, stat in stats.items()]

    async def _load(self, url: ObjectUrl | None, may_glob: bool) -> None:
        await self._storage.recovery.load_under(_literal_start(url, may_glob))
        # What has just been read may still be on its way to the disk, and counts too.
        await self._cache.settle()

    async def _pattern(self, url: ObjectUrl | None, may_glob: bool) -> Pattern | None:
        if url is None:
            return None
        known = Cached(self._cache.urls_under, url, list(self._revalidator.pending))
        return await read_pattern(url, known) if may_glob else Pattern(url)

    def _matches(
        self, url: ObjectUrl | None, pattern: Pattern | None, pending: list[str] | None = None
    ) -> AsyncIterator[list[str]]:
        known = Cached(self._cache.urls_under, url, pending or [])
        return known.matches(pattern)


def _literal_start(url: ObjectUrl | None, may_glob: bool) -> str:
    if url is None:
        return ""
    literal = "/".join(takewhile(lambda name: not is_glob(name), url.key.split("/")))
    return str(url._replace(key=literal) if may_glob else url)


async def _entries_in(pages: Pages, count: int) -> AsyncIterator[list[Entry]]:
    position = 0
    while position < count:
        if not (entries := pages.get(position, count)):
            await pages.load(position)
            continue
        position += len(entries)
        yield entries
