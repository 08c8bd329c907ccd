"""Tells a client on this host which files it may read itself, and counts those that it did.

A grant pins nothing. A file that is evicted or invalidated is unlinked, and the client then asks
over HTTP. Nothing counts as a read until the client reports it, which it can do once.
"""

import asyncio
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.cache.blockstore import mark_unverified
from cacheproxy._daemon.fill.versions import Versions
from cacheproxy._daemon.read.accounting import Waiting
from cacheproxy._daemon.read.reader import Reader
from cacheproxy._daemon.read.sources import Sources
from cacheproxy._protocol.blockfile import BLOCK_BYTES

LEASE_S = 0.5
# The prefetcher learns of a run's reads only at its end, so a run is a small part of any lead.
RUNS_IN_THE_CACHE = 64

_MOST_UNREPORTED_GRANTS = 2048
_MOST_BYTES_TO_VERIFY = 32 * 2**20
# Fewer objects than this are not worth a round trip of their own.
_SHORTEST_RUN_BY_HTTP = 8
# A reader that has caught up with the prefetcher is woken for many objects, not for each.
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


class Direct:
    def __init__(self, sources: Sources, reads: Reader, versions: Versions) -> None:
        self._cache = sources.cache
        self._fills = sources.fills
        self._accounting = sources.accounting
        self._verifier = sources.verifier
        self._reader = reads
        self._versions = versions
        self._unreported: dict[str, Grant] = {}

    async def locate(self, urls: list[str], job: str | None) -> Grant:
        """For a batch, whose objects may be read in any order."""
        until = self._accounting.clock() + LEASE_S
        blocks = list(self._reader.blocks_of(urls, job, until))
        return Grant(await self._verified(blocks), job, until)

    async def locate_run(self, urls: list[str], job: str | None, *, waited: bool) -> Grant:
        """For a stream: the next objects that are all files, or else all for HTTP."""
        until = self._accounting.clock() + LEASE_S
        blocks = self._reader.blocks_of(urls, job, until)
        run: list[Block | None] = []
        room_bytes = self._cache.space.limit_bytes // RUNS_IN_THE_CACHE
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

    def is_arriving(self, url: str) -> bool:
        """Whether a fetch is under way that may soon leave a file to read."""
        cached = self._cache.objects.get(url)
        if cached is not None and cached.size > BLOCK_BYTES:
            return False
        if cached is not None and cached.block(0) is None:
            fill = self._fills.get(cached, 0)
            if fill is not None and not fill.has_ended:
                return True
        return url in self._versions.pending

    async def await_arrival(self, url: str, job: str | None) -> bool:
        """Wait briefly, and say whether that was for bytes and not only for a recheck.

        A fetch that takes longer is joined by a read over HTTP.
        """
        cached = self._cache.objects.get(url)
        was_missing = cached is None or not cached.has_blocks
        expected = self._accounting.expect(url, 0, job)
        waiting = Waiting(
            self._accounting.counters, None if expected is None else expected.plan.job
        )
        with waiting:
            for _ in range(_MOST_GATHERS):
                await asyncio.sleep(_GATHER_S)
                if not self.is_arriving(url):
                    break
        waiting.report()
        return was_missing or not (cached and self._cache.is_current(cached))

    def remember(self, grant: Grant) -> str | None:
        """The id under which the client reports. None if there is nothing to report on."""
        if not any(grant.blocks):
            return None
        if len(self._unreported) >= _MOST_UNREPORTED_GRANTS:
            del self._unreported[next(iter(self._unreported))]
        grant_id = secrets.token_hex(8)
        self._unreported[grant_id] = grant
        return grant_id

    def report(self, grant_id: str, tried: int, failed: Iterable[int]) -> None:
        """The client has read the first ``tried`` entries, but for those at ``failed``."""
        grant = self._unreported.pop(grant_id, None)
        if grant is None:
            return
        accounting, blocks = self._accounting, grant.blocks[:tried]
        for index in failed:
            if index < len(blocks) and (block := blocks[index]) is not None:
                mark_unverified(block)
                blocks[index] = None
        if grant.waited and blocks and (first := blocks.pop(0)) is not None:
            expected = accounting.expect(first.owner.url, 0, grant.job)
            accounting.note_hit(first, expected, accounting.clock(), waited=True)
        accounting.note_hits([block for block in blocks if block is not None], grant.job)

    async def _verified(self, blocks: list[Block | None]) -> list[Block | None]:
        """The same with None for each that is unsound, cut short if there is much to verify."""
        unverified: dict[Block, None] = {}
        room_bytes, verifier = _MOST_BYTES_TO_VERIFY, self._verifier
        for count, block in enumerate(blocks):
            if block and not verifier.is_verified(block):
                if room_bytes < 0:
                    blocks = blocks[:count]
                    break
                unverified[block] = None
                room_bytes -= block.length
        if unverified:
            await verifier.verify_all(list(unverified))
            blocks = [block if verifier.was_verified(block) else None for block in blocks]
        # A client's own read of a hung disk would have no deadline.
        if not self._cache.volume.is_healthy:
            return [None] * len(blocks)
        for block in filter(None, blocks):
            block.was_granted = True
        return blocks


def _count_for_http(blocks: Iterable[Block | None]) -> int:
    """Of the objects after one that is no file."""
    count = 0
    for block in blocks:
        if block is not None and count + 1 >= _SHORTEST_RUN_BY_HTTP:
            break
        count += 1
    return count
