"""Tells a client on this host which files it may read itself, and counts those that it did.

A grant pins nothing. A file that is evicted or invalidated is unlinked, and the client then asks
over HTTP. Nothing counts as a read until the client reports it, which it can do once: a block
that counted any sooner could be evicted before the client got to it.
"""

import asyncio
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from cachetools import FIFOCache

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import Block, CachedObject, block_span
from cacheproxy._daemon.policy.freshness import LEASE_S
from cacheproxy._daemon.read.progress import Progress
from cacheproxy._daemon.read.reader import Reader
from cacheproxy._daemon.read.sources import Sources
from cacheproxy._protocol.blockfile import BLOCK_BYTES

# The scheduler learns of a run's reads only at its end, so a run is a small part of any lead.
_RUNS_IN_THE_CACHE = 64
_LONGEST_RUN_OF_BLOCKS = 64
_MOST_UNREPORTED_GRANTS = 2048
_MOST_BYTES_TO_VERIFY = 32 * 2**20
# Fewer objects than this are not worth a round trip of their own.
_SHORTEST_RUN_BY_HTTP = 8
# A reader that has caught up with the scheduler is woken for many objects, not for each.
_GATHER_S = 0.01
_MOST_GATHERS = 50


class Grant(NamedTuple):
    # For the first of the URLs, maybe not all: a verified block, or None for "use HTTP".
    blocks: list[Block | None]
    job: str | None
    # The objects are fresh until then.
    until: float
    # The reader had to wait for the first object.
    waited: bool = False


class Report(NamedTuple):
    id: str
    # Starts and ends, each pair within one block.
    read: list[tuple[int, int]]


@dataclass(eq=False)
class Direct(Sources):
    _reader: Reader

    def __post_init__(self) -> None:
        self._unreported: FIFOCache[str, Grant] = FIFOCache(_MOST_UNREPORTED_GRANTS)
        # The ids of the latest reports on large objects.
        self._reported: FIFOCache[str, None] = FIFOCache(_MOST_UNREPORTED_GRANTS)

    async def locate(self, urls: list[str], job: str | None) -> Grant:
        """For a batch, whose objects may be read in any order."""
        until = self.accounting.clock() + LEASE_S
        blocks = list(self._reader.blocks_of(urls, job, until))
        return Grant(await self._verified(blocks), job, until)

    async def locate_run(self, urls: list[str], job: str | None, *, waited: bool) -> Grant:
        """For a stream: the next objects that are all files, or else all for HTTP."""
        until = self.accounting.clock() + LEASE_S
        blocks = self._reader.blocks_of(urls, job, until)
        run: list[Block | None] = []
        room_bytes = self.cache.space.limit_bytes // _RUNS_IN_THE_CACHE
        for block in blocks:
            if room_bytes < 0 or block is None:
                break
            run.append(block)
            room_bytes -= block.length
        if not run:
            return Grant([None] * (1 + _count_for_http(blocks)), job, until)
        run = await self._verified(run)
        if None in run:
            run = run[: max(1, run.index(None))]
        return Grant(run, job, until, waited)

    async def locate_blocks(self, url: AllowedUrl, etag: str, index: int, job: str | None) -> Grant:
        """For an open large object: blocks in a row. With none, that one must come over HTTP."""
        until = self.accounting.clock() + LEASE_S
        cached = self._large_version(url, etag)
        if cached is None or not await self._may_start_run(cached, index):
            return Grant([], job, until)
        expected = self.accounting.expect(cached.url, index, job)
        if self.revalidator.lookup(cached.url, until, expected and expected.since) is not cached:
            return Grant([], job, until)
        # Read-ahead, too, learns of a run's reads only at its end.
        share = self.cache.space.limit_bytes // (_RUNS_IN_THE_CACHE * BLOCK_BYTES)
        most = max(1, min(share, _LONGEST_RUN_OF_BLOCKS)) if cached.is_whole else 1
        blocks = map(cached.block, range(index, index + most))
        run = list(
            takewhile(lambda it: it and not it.is_joined and self.store.is_verified(it), blocks)
        )
        return Grant(run if self._grant(run) else [], job, until)

    def is_arriving(self, url: str) -> bool:
        """Whether a fetch is under way that may soon leave a file to read."""
        cached = self.cache.get(url)
        if cached is not None and cached.size > BLOCK_BYTES:
            return False
        fill = (
            None
            if cached is None or cached.has_blocks
            else self.fetcher.get(cached, range(cached.size))
        )
        return (fill is not None and not fill.has_ended) or url in self.revalidator.pending

    async def await_arrival(self, url: str, job: str | None) -> bool:
        """Wait briefly, and say whether that was for bytes and not only for a recheck.

        A fetch that takes longer is joined by a read over HTTP.
        """
        cached = self.cache.get(url)
        was_missing = cached is None or not cached.has_blocks
        purpose = self.accounting.purpose(url, 0, job)
        with self.accounting.waiting(purpose):
            for _ in range(_MOST_GATHERS):
                await asyncio.sleep(_GATHER_S)
                if not self.is_arriving(url):
                    break
        self.accounting.record_wait(purpose)
        return was_missing or not (cached and self.cache.is_current(cached))

    def remember(self, grant: Grant) -> str | None:
        """The id under which the client reports. None if there is nothing to report on."""
        if not any(grant.blocks):
            return None
        grant_id = secrets.token_hex(8)
        self._unreported[grant_id] = grant
        return grant_id

    def report(self, grant_id: str, tried: int, failed: Iterable[int]) -> None:
        """The client has read the first ``tried`` entries, but for those at ``failed``."""
        grant = self._unreported.pop(grant_id, None)
        if grant is None:
            return
        accounting, blocks = self.accounting, grant.blocks[:tried]
        for index in failed:
            if index < len(blocks) and (block := blocks[index]) is not None:
                self.store.mark_unverified(block)
                blocks[index] = None
        if grant.waited and blocks and (first := blocks.pop(0)) is not None:
            expected = accounting.expect(first.url, 0, grant.job)
            accounting.record_hits([first], expected, waited=True)
        accounting.record_batch([block for block in blocks if block is not None], grant.job)

    def report_blocks(
        self, url: AllowedUrl, etag: str, report: Report, job: str | None, *, reads_on: bool
    ) -> None:
        """The same for a large object. A report that comes again changes nothing."""
        if report.id in self._reported:
            return
        self._reported[report.id] = None
        cached = self._large_version(url, etag)
        for count, (start, end) in enumerate(report.read, 1):
            block = cached and cached.block(start // BLOCK_BYTES)
            was_prefetched = block and self.accounting.is_prefetched(block)
            self.accounting.record_reads("prefetched" if was_prefetched else "hit", end - start)
            if cached is not None and end <= cached.size:
                purpose = self.accounting.purpose(cached.url, start // BLOCK_BYTES, job)
                progress = Progress(self, url, cached, start, end, purpose)
                progress.note_block(start // BLOCK_BYTES, is_last=True)
                if reads_on and count == len(report.read):
                    progress.read_ahead(start)

    def _large_version(self, url: AllowedUrl, etag: str) -> CachedObject | None:
        cached = self.cache.get(str(url))
        is_large = cached is not None and cached.size > BLOCK_BYTES
        return cached if cached and is_large and etag and cached.info.etag == etag else None

    async def _may_start_run(self, cached: CachedObject, index: int) -> bool:
        # Reads over HTTP tell read-ahead at once, and it has yet to get going.
        following = block_span(cached.size, index + 1)
        if following and self.fetcher.is_missing(cached, following):
            return False
        # Over HTTP a small range costs the disk a chunk, and here it would cost the whole block.
        if (first := cached.block(index)) is None or not self.store.is_resident(first):
            return False
        if not self.store.was_verified(first):
            await self.store.verify_all([first])
        return True

    def _grant(self, blocks: list[Block | None]) -> bool:
        # A client's own read of a hung disk would have no deadline.
        disks = {block.disk for block in blocks if block is not None}
        if not all(self.cache.volume[disk].is_healthy for disk in disks):
            return False
        for block in filter(None, blocks):
            self.store.mark_granted(block)
        return True

    async def _verified(self, blocks: list[Block | None]) -> list[Block | None]:
        """The same with None for each that is unsound, cut short if there is much to verify."""
        unverified: dict[Block, None] = {}
        room_bytes, store = _MOST_BYTES_TO_VERIFY, self.store
        for count, block in enumerate(blocks):
            if block and not store.is_verified(block):
                if room_bytes < 0:
                    blocks = blocks[:count]
                    break
                unverified[block] = None
                room_bytes -= block.length
        if unverified:
            await store.verify_all(list(unverified))
            blocks = [block if store.was_verified(block) else None for block in blocks]
        return blocks if self._grant(blocks) else [None] * len(blocks)


def _count_for_http(blocks: Iterable[Block | None]) -> int:
    """Of the objects after one that is no file."""
    count = 0
    for block in blocks:
        if block is not None and count + 1 >= _SHORTEST_RUN_BY_HTTP:
            break
        count += 1
    return count
