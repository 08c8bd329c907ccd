"""One block on its way from the origin, as those who share it see it."""

import asyncio
import time
from dataclasses import dataclass, field
from math import inf

from cacheproxy._daemon.blocks import CachedObject, StoredFile, block_span
from cacheproxy._daemon.cache.index import Reservation
from cacheproxy._daemon.policy.plan import Expected
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import shown


class _NoMemoryError(CacheProxyError):
    code = "does_not_fit"


@dataclass(slots=True, eq=False)
class Fill:
    cached: CachedObject
    span: range
    reservation: Reservation
    prefetched: bool
    # None until it has its memory, and again once it has given that back.
    body: bytes | bytearray | None = None
    # How much of the body may be served.
    available: int = 0
    # What a worker has written, until it is committed.
    file: StoredFile | None = None
    # All of it is in ``body`` or ``file``, though it may yet fail its object's checksum.
    has_arrived: bool = False
    is_whole: bool = False
    is_stored: bool = False
    has_ended: bool = False
    # It ended unfilled, and its readers stream the block themselves.
    lacked_memory: bool = False
    error: CacheProxyError | None = None
    holders: int = 0
    # The entry of a manifest that it has served already.
    read: Expected | None = None
    # Since when a reader waits for it, on the monotonic clock.
    blocked_at: float = inf
    _blocked_readers: int = 0
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def index(self) -> int:
        return self.span.start // BLOCK_BYTES

    @property
    def length(self) -> int:
        return len(self.span)

    @property
    def is_extent(self) -> bool:
        return self.span != block_span(self.cached.size, self.index)

    def announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def changed(self) -> None:
        """For a reader, which is blocked meanwhile."""
        self.blocked_at = min(self.blocked_at, time.monotonic())
        self._blocked_readers += 1
        try:
            await self._changed.wait()
        finally:
            self._blocked_readers -= 1
            if not self._blocked_readers:
                self.blocked_at = inf

    async def ended(self) -> None:
        """For a prefetch, which fails if there was no memory for it."""
        while not self.has_ended:
            await self._changed.wait()
        if self.lacked_memory:
            raise _NoMemoryError(
                f"there is no memory for {self.length:,} bytes of {shown(self.cached.url)}, which "
                "will be streamed when it is read: raise --fill-memory, or the daemon's own limit"
            )
