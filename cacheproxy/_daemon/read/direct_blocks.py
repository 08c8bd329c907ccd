"""Direct reads of a large object, for a client that holds one version of it open as a file.

As for small objects nothing is pinned, and nothing counts until the client reports it. A block
that counted as read any sooner could be evicted before the client got to it.
"""

from typing import NamedTuple

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import Block, CachedObject, block_count
from cacheproxy._daemon.fill.revalidator import Revalidator
from cacheproxy._daemon.read.direct import LEASE_S, RUNS_IN_THE_CACHE, Grant
from cacheproxy._daemon.read.readahead import Trail
from cacheproxy._daemon.read.sources import Sources
from cacheproxy._protocol.blockfile import BLOCK_BYTES

_LONGEST_RUN = 64
_MOST_REPORT_IDS = 2048


class Report(NamedTuple):
    id: str
    # Starts and ends, each pair within one block.
    read: list[tuple[int, int]]


class DirectBlocks:
    def __init__(self, sources: Sources, revalidator: Revalidator) -> None:
        self._sources = sources
        self._cache = sources.cache
        self._accounting = sources.accounting
        self._verifier = sources.verifier
        self._revalidator = revalidator
        self._reported: dict[str, None] = {}

    async def locate(self, url: AllowedUrl, etag: str, index: int, job: str | None) -> Grant:
        """Verified blocks in a row, from ``index`` on. With none, that one must come over HTTP."""
        until = self._accounting.clock() + LEASE_S
        cached = self._version(url, etag)
        if cached is None or (first := cached.block(index)) is None:
            return Grant([], job, until)
        # Reads over HTTP tell read-ahead at once, and it has yet to get going.
        if index + 1 < block_count(cached.size) and self._sources.fills.is_missing(
            cached, index + 1
        ):
            return Grant([], job, until)
        # Over HTTP a small range costs the disk a chunk, and here it would cost the whole block.
        if not self._verifier.is_resident(first):
            return Grant([], job, until)
        if not self._verifier.was_verified(first):
            await self._verifier.verify_all([first])
        expected = self._accounting.expect(cached.url, index, job)
        began_at = None if expected is None else expected.since
        is_fresh = self._revalidator.fresh(cached.url, until, began_at) is cached
        # A client's own read of a hung disk would have no deadline.
        if not is_fresh or not self._cache.volume.is_healthy:
            return Grant([], job, until)
        run: list[Block | None] = []
        for block in map(cached.block, range(index, index + self._longest_run(cached))):
            if block is None or not self._verifier.is_verified(block):
                break
            block.was_granted = True
            run.append(block)
        return Grant(run, job, until)

    def report(
        self, url: AllowedUrl, etag: str, report: Report, job: str | None, *, reads_on: bool
    ) -> None:
        """Count what the client has read. A report that comes again changes nothing."""
        cached = self._version(url, etag)
        if report.id in self._reported:
            return
        self._reported[report.id] = None
        if len(self._reported) > _MOST_REPORT_IDS:
            del self._reported[next(iter(self._reported))]
        for count, (start, end) in enumerate(report.read, 1):
            block = cached and cached.block(start // BLOCK_BYTES)
            self._accounting.count(
                "prefetched" if block and block.prefetched else "hit", end - start
            )
            if cached is not None and end <= cached.size:
                expected = self._accounting.expect(cached.url, start // BLOCK_BYTES, job)
                trail = Trail(self._sources, url, cached, start, end)
                trail.note_block(start // BLOCK_BYTES, expected, is_last=True)
                if reads_on and count == len(report.read):
                    trail.read_ahead(start, expected)

    def _version(self, url: AllowedUrl, etag: str) -> CachedObject | None:
        cached = self._cache.objects.get(str(url))
        is_large = cached is not None and cached.size > BLOCK_BYTES
        return cached if cached and is_large and etag and cached.info.etag == etag else None

    def _longest_run(self, cached: CachedObject) -> int:
        """Read-ahead and the prefetcher learn of a run's reads only at its end."""
        if not cached.is_whole:
            return 1
        share = self._cache.space.limit_bytes // (RUNS_IN_THE_CACHE * BLOCK_BYTES)
        return max(1, min(share, _LONGEST_RUN))
