"""One block on its way from the origin, as those who share it see it."""

import asyncio
import time
from dataclasses import dataclass, field
from math import inf

from cacheproxy._daemon.blocks import CachedObject
from cacheproxy._daemon.cache.index import Reservation
from cacheproxy._daemon.policy.plan import Expected
from cacheproxy._daemon.store.files import StoredFile
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import shown


class _NoMemoryError(CacheProxyError):
    code = "does_not_fit"


class _Changes:
    """Wakes those who wait for a fill, and knows since when a reader is among them."""

    __slots__ = ("_readers", "blocked_at", "event")

    def __init__(self) -> None:
        self.event = asyncio.Event()
        self.blocked_at = inf
        self._readers = 0

    async def wait(self) -> None:
        if not self._readers:
            self.blocked_at = time.monotonic()
        self._readers += 1
        try:
            await self.event.wait()
        finally:
            self._readers -= 1
            if not self._readers:
                self.blocked_at = inf


@dataclass(slots=True, eq=False)
class Fill:
    cached: CachedObject
    index: int
    length: int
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
    changed: _Changes = field(default_factory=_Changes)
    holders: int = 0
    # The entry of a manifest that it has served already.
    read: Expected | None = None

    def announce(self) -> None:
        self.changed.event.set()
        self.changed.event.clear()

    async def ended(self) -> None:
        """For a prefetch, which fails if there was no memory for it."""
        while not self.has_ended:
            await self.changed.event.wait()
        if self.lacked_memory:
            raise _NoMemoryError(
                f"there is no memory for {self.length:,} bytes of {shown(self.cached.url)}, which "
                "will be streamed when it is read: raise --fill-memory, or the daemon's own limit"
            )
