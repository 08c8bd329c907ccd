"""Reads for other nodes. They move the rounds on, and count as no client's reads.

They go to the origin for what is missing and never to a further peer, so no two nodes wait for
each other.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from cacheproxy._daemon.access import Access
from cacheproxy._daemon.blocks import CachedObject, block_span, overlap, part_in
from cacheproxy._daemon.cache.index import Reservation
from cacheproxy._daemon.fill.finder import Finder, Need
from cacheproxy._daemon.model import Entry, ObjectInfo
from cacheproxy._daemon.peers.messages import Ask
from cacheproxy._daemon.policy.freshness import LONG_AGO
from cacheproxy._daemon.policy.plan import Expected
from cacheproxy._daemon.read.accounting import Purpose
from cacheproxy._daemon.read.sources import Sources
from cacheproxy._daemon.read.stream import PIECE_BYTES, Read
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError, ObjectChangedError
from cacheproxy._protocol.urls import parse_url

Expect = Callable[[Entry, int], Expected | None]
# With the time of its check.
Hit = tuple[ObjectInfo, float, memoryview]


class _Read(Read):
    def read_ahead(self, position: int) -> None:
        """The node that asks does that, and the next blocks may have other owners."""

    def _span(self, index: int) -> range:
        """That node has chosen between a block and an extent."""
        return self._wanted(index) if self._cached.size > BLOCK_BYTES else range(self._cached.size)

    def _expect_again(self, index: int) -> None:
        """Its entry is in a round, where no look-up for a client finds it."""


@dataclass(eq=False)
class PeerReader(Sources):
    _finder: Finder
    _access: Access

    def now(self, ask: Ask, since: float, expect: Expect) -> Hit | None:
        """A whole small object, if it can be served without waiting for anything."""
        block, table = self.cache.small_block(ask.url), self.cache.table
        if block is None or block.length > PIECE_BYTES or not self._access.may_read(ask.url):
            return None
        if ask.start or (ask.end is not None and ask.end < block.length):
            return None
        info, checked_at = table.info(block.slot), table.checked_at[block.slot]
        if ask.url in self.revalidator.in_doubt or not _suits(info, checked_at, ask, since):
            return None
        if (body := self.store.read_now(block)) is None:
            return None
        self.accounting.record_hits([block], expect(ask.url, 0))
        return info, checked_at, body

    async def open(
        self, ask: Ask, since: float, expect: Expect
    ) -> tuple[CachedObject, Read | None]:
        """The caller closes the read. There is none if no bytes are wanted, or there."""
        url, index = self._access.allow(parse_url(ask.url)), ask.start // BLOCK_BYTES
        is_whole = (ask.start, ask.end) == (0, None)
        entry = ask.url if is_whole else (ask.url, ask.start, ask.end)
        purpose = Purpose(entry, None, expect(entry, index))
        span = range(0) if ask.end == 0 else part_in(entry, block_span(None, index))
        need = Need(span, is_whole, Reservation(purpose.priority)) if span else None
        began_at = LONG_AGO if ask.known else max(since, LONG_AGO)
        for recheck in (False, True):
            cached, _ = await self._finder.find(
                url, ask.url, need, began_at, recheck=recheck, is_for_peer=True
            )
            if _suits(cached.info, cached.checked_at, ask, since):
                break
        else:
            raise ObjectChangedError("the version that was asked for is not the current one")
        if not (span := overlap(span, range(cached.size))):
            return cached, None
        return cached, _Read(self, url, cached, span.start, span.stop, purpose, None)

    def forget(self, url: str) -> None:
        with suppress(CacheProxyError):
            self.revalidator.forget(str(self._access.allow(parse_url(url))))


def _suits(info: ObjectInfo, checked_at: float, ask: Ask, since: float) -> bool:
    """Only the asking node's bounds count: it may have another --ttl, or other --immutable."""
    if ask.known is None:
        return checked_at >= max(since, LONG_AGO)
    return checked_at >= LONG_AGO and ask.known == (info.version, info.size)
