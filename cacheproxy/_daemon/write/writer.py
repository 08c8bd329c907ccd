"""The one path of every write, whatever the front.

A front sends its own protocol's request, inside ``changing`` if that can alter an object::

    with writes.spool(url) as spool:
        async with writes.changing(url) as change:
            written = await writes.send_body(url, put, spool.tee(chunks), size)
            change.keep(spool, written.version)

Before the request the cached version is marked for revalidation, so that a crash cannot leave it
trusted. After it, that version is forgotten unless the origin refused. Only then may the front
answer.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING, TypeVar

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.streams import RequestBody
from cacheproxy._daemon.read.direct import LEASE_S
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._daemon.write.objects import ObjectWriter
from cacheproxy._daemon.write.sending import Sending
from cacheproxy._daemon.write.spool import Spool, SpoolRoom
from cacheproxy._daemon.write.uploads import Uploads
from cacheproxy._protocol.errors import CacheProxyError, OriginThrottledError
from cacheproxy._protocol.urls import ObjectUrl

if TYPE_CHECKING:
    from cacheproxy._daemon.service import CacheService

T = TypeVar("T")

# A write that got no answer may still land. Until this has passed, each read asks the origin.
DOUBT_S = 15 * 60.0
# An origin takes minutes to copy or join a large object: this many times a read's deadline.
_SLOW_FACTOR = 20
# The answer waits this long for the bytes to be cached. The rest goes on behind it.
_CACHING_WAIT_S = 10.0
_CATALOGUE_PATIENCE_S = 1.0


class Change:
    """What a write has left at the origin, if its bytes are to be cached."""

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.version: str | None = None
        self.info: ObjectInfo | None = None

    def keep(self, spool: Spool, version: str, info: ObjectInfo | None = None) -> None:
        """The object is now ``version``, and starts with the spool's bytes, which this takes.

        Without ``info`` the origin is asked for it.
        """
        self.spool.take_from(spool)
        self.version, self.info = version, info


class Writer:
    def __init__(self, service: "CacheService") -> None:
        self._service = service
        self._room = SpoolRoom(service)
        self.uploads = Uploads(self._room, service.clock)
        self._tasks = Tasks()
        self.objects = ObjectWriter(service, self, self._tasks)
        # By URL, until when a write with no known outcome may still land.
        self.in_doubt: dict[str, float] = {}
        self._cutting = asyncio.Semaphore(2)
        self._displaced_bytes = 0

    def check(self, url: ObjectUrl) -> None:
        """Refuse a write before its body is invited. Each method below checks again."""
        self._service.allow(url, "write")

    def spool(self, url: ObjectUrl) -> Spool:
        return Spool(self._room, str(url))

    async def send(
        self, url: ObjectUrl, call: Callable[[], Awaitable[T]], *, slow: bool = False
    ) -> T:
        """Make one request with no body to stream. ``slow`` is for a copy or a join."""
        return await self._sending(url, _SLOW_FACTOR if slow else 1).run(call)

    async def send_body(
        self,
        url: ObjectUrl,
        call: Callable[[RequestBody], Awaitable[T]],
        chunks: AsyncIterable[bytes],
        size: int | None,
    ) -> T:
        """Make one request with ``chunks`` as its body. If they raise, the origin keeps nothing."""
        sending = self._sending(url, 1)
        return await sending.run(partial(call, await sending.body(chunks, size)))

    @asynccontextmanager
    async def changing(self, *urls: ObjectUrl) -> AsyncIterator[Change]:
        """Surround a request that may create, replace or delete these objects."""
        for url in urls:
            self.check(url)
        self._doubt(urls)
        if not await self._flush_catalogue():
            # A row without its files is harmless too.
            self._forget(urls)
            await self._service.cache.settle()
        change, caching = Change(Spool(self._room, str(urls[0]) if urls else "")), None
        had_files = False
        try:
            with self.uploads.finishing(urls):
                yield change
            had_files = self._have_files(urls)
            if change.version is not None:
                # It takes its first step after the forgetting below.
                caching = self._tasks.spawn(self._cache(urls[0], change))
        except BaseException as error:
            change.spool.discard()
            if _is_refusal(error):
                # The bytes stay. A failed condition hints that they may be out of date.
                self._doubt(urls)
                urls = ()
            else:
                until = self._service.clock() + DOUBT_S
                self.in_doubt.update(dict.fromkeys(map(str, urls), until))
            raise
        finally:
            self._forget(urls)
        if had_files or not await self._flush_catalogue():
            await self._service.cache.settle()
        else:
            await self._outlast_grants()
        if caching is not None:
            await asyncio.wait([caching], timeout=_CACHING_WAIT_S)

    def keep_house(self) -> None:
        self.uploads.expire()
        counters = self._service.counters
        displaced_bytes = counters.evicted_bytes + counters.uncached_bytes
        if displaced_bytes > self._displaced_bytes:
            self.uploads.evict_idle()
        self._displaced_bytes = displaced_bytes
        self.objects.expire()
        self._end_doubts(self._service.clock())

    async def close(self) -> None:
        await self._tasks.close()
        self.uploads.expire(0)
        self._end_doubts(inf)

    def _end_doubts(self, now: float) -> None:
        for url in [url for url, until in self.in_doubt.items() if until <= now]:
            del self.in_doubt[url]
            self._service.doubt(url)

    def _sending(self, url: ObjectUrl, factor: int) -> Sending:
        self.check(url)
        service = self._service
        patience_s = service.settings.read_deadline_s * factor
        return Sending(url, service.counters.origins[url.store], patience_s)

    async def _cache(self, url: ObjectUrl, change: Change) -> None:
        """Another write may overtake this one, so the service checks before it serves the bytes."""
        service, asked_at = self._service, self._service.clock()
        # The writer may have no right to read. Its write has succeeded all the same.
        with change.spool as spool, suppress(CacheProxyError):
            info = change.info or await service.forward(
                url, "read", lambda origin: origin.stat(url.bucket, url.key)
            )
            if info.version == change.version and info.size >= spool.size:
                async with self._cutting:
                    await spool.cut_into_blocks(info.size)
                service.adopt(str(url), info, spool.hand_over(), asked_at)

    async def _flush_catalogue(self) -> bool:
        """Unlike ``settle``, this waits for no block file. False if the catalogue fails."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATALOGUE_PATIENCE_S):
                return await self._service.cache.persistence.flush()
        return False

    def _have_files(self, urls: tuple[ObjectUrl, ...]) -> bool:
        known = map(self._service.cache.objects.get, map(str, urls))
        return any(cached is not None and cached.has_blocks for cached in known)

    async def _outlast_grants(self) -> None:
        """A file that left the index a moment ago is read in place until it or its grant goes."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._service.cache.volume.settle(), LEASE_S)

    def _doubt(self, urls: tuple[ObjectUrl, ...]) -> None:
        for url in urls:
            self._service.doubt(str(url))

    def _forget(self, urls: tuple[ObjectUrl, ...]) -> None:
        for url in urls:
            self._service.forget(str(url))


def _is_refusal(error: BaseException) -> bool:
    """Whether the write has certainly not happened."""
    if isinstance(error, OriginThrottledError):
        return True
    return isinstance(error, CacheProxyError) and not error.retryable
