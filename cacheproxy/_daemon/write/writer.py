"""The one path of every write, whatever the front.

A front sends its own protocol's request, inside ``changing`` if that can alter an object::

    async with writes.changing(url) as change:
        written = await writes.send_body(url, put, change.tee(chunks), size)
        change.keep(written.version)

Before the request the cached version is marked for revalidation, so that a crash cannot leave it
trusted. After it, that version is forgotten unless the origin refused. Only then may the front
answer.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass

from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.fill.listings import Listings
from cacheproxy._daemon.fill.memory import MemoryBudget
from cacheproxy._daemon.fill.revalidator import Revalidator
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.policy.freshness import LEASE_S
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._daemon.write.sending import Sender
from cacheproxy._daemon.write.spool import Spool, SpoolRoom
from cacheproxy._daemon.write.uploads import Uploads
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError, OriginThrottledError
from cacheproxy._protocol.urls import ObjectUrl

# The answer waits this long for the bytes to be cached. The rest goes on behind it.
_CACHING_WAIT_S = 10.0
_CATALOGUE_PATIENCE_S = 1.0


class Change(Spool):
    """The first bytes of what a write leaves at the origin. Without ``keep`` they are discarded."""

    version: str | None = None
    info: ObjectInfo | None = None

    def keep(self, version: str, info: ObjectInfo | None = None) -> None:
        """The object is now ``version``. Without ``info`` the origin is asked for it."""
        self.pause()
        self.version, self.info = version, info


@dataclass(eq=False)
class Writer(Sender):
    _cache: CacheIndex
    _memory: MemoryBudget
    _revalidator: Revalidator
    _listings: Listings
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self.tasks = Tasks()
        self._room = SpoolRoom(self._cache, self._memory)
        self.uploads = Uploads(self._room, self.clock)
        self._cutting = asyncio.Semaphore(2)
        self._displaced_bytes = 0

    @asynccontextmanager
    async def changing(self, *urls: ObjectUrl) -> AsyncIterator[Change]:
        """Surround a request that may create, replace or delete these objects."""
        for url in urls:
            self.check(url)
        self._doubt(urls)
        if not await self._flush_catalogue():
            # A row without its files is harmless too.
            await self.note_change(*urls)
        change, caching = Change(self._room, str(urls[0]) if urls else ""), None
        try:
            with self.uploads.finishing(urls):
                yield change
            known = map(self._cache.get, map(str, urls))
            had_files = any(cached is not None and cached.has_blocks for cached in known)
            if change.version is None:
                change.close()
            else:
                # It takes its first step after the forgetting below.
                caching = self.tasks.spawn(self._keep(urls[0], change))
        except BaseException as error:
            change.close()
            if _is_refusal(error):
                # The bytes stay. A failed condition hints that they may be out of date.
                self._doubt(urls)
                urls = ()
            else:
                for url in urls:
                    self._revalidator.note_unanswered_write(str(url), self.clock())
            raise
        finally:
            self._forget(urls)
        if had_files or not await self._flush_catalogue():
            await self._cache.settle()
        else:
            await self._outlast_grants()
        if caching is not None:
            await asyncio.wait([caching], timeout=_CACHING_WAIT_S)

    def keep_house(self) -> None:
        self.uploads.expire()
        displaced_bytes = self._counters.evicted_bytes + self._counters.uncached_bytes
        if displaced_bytes > self._displaced_bytes:
            self.uploads.evict_idle()
        self._displaced_bytes = displaced_bytes

    async def close(self) -> None:
        await self.tasks.close()
        self.uploads.expire(0)

    async def note_change(self, *urls: ObjectUrl) -> None:
        """Forget these objects, and wait until the disk shows that."""
        self._forget(urls)
        await self._cache.settle()

    def _forget(self, urls: tuple[ObjectUrl, ...]) -> None:
        """The objects may have changed: nothing known of them, or under way for them, holds."""
        for url in urls:
            self._listings.forget(str(url))
            self._revalidator.forget(str(url))

    async def _keep(self, url: ObjectUrl, change: Change) -> None:
        asked_at = self.clock()
        # The writer may have no right to read. Its write has succeeded all the same.
        with closing(change), suppress(CacheProxyError):
            allowed = self._access.allow(url)
            info = change.info or await self.origins.client(url).stat(allowed)
            if info.version != change.version or info.size < change.size:
                return
            async with self._cutting:
                await change.cut_into_blocks(info.size)
            known = self._cache.get(str(url))
            cached = self._revalidator.observe(str(url), info, asked_at)
            if cached is not known:
                # Another write may have overtaken this one, so the next reader asks first.
                self._revalidator.distrust(cached)
            for index, file in change.hand_over().items():
                self._cache.commit(cached, index * BLOCK_BYTES, file)

    async def _flush_catalogue(self) -> bool:
        """Unlike ``settle``, this waits for no block file. False if the catalogue fails."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATALOGUE_PATIENCE_S):
                return await self._cache.persistence.flush()
        return False

    async def _outlast_grants(self) -> None:
        """A file that left the index a moment ago is read in place until it or its grant goes."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._cache.volume.settle(), LEASE_S)

    def _doubt(self, urls: tuple[ObjectUrl, ...]) -> None:
        for url in urls:
            self._listings.forget(str(url))
            self._revalidator.doubt(str(url))


def _is_refusal(error: BaseException) -> bool:
    """Whether the write has certainly not happened."""
    if isinstance(error, OriginThrottledError):
        return True
    return isinstance(error, CacheProxyError) and not error.retryable
