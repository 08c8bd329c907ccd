"""Tells a client on this host which files it may read itself, and counts those that it did.

A grant pins nothing. A file that is evicted or invalidated is unlinked, and the client then asks
over HTTP. Nothing counts as a read until the client reports it, which it can do once: a block
that counted any sooner could be evicted before the client got to it.
"""

import asyncio
import secrets
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, cast

from cachetools import FIFOCache
from msgspec import Struct

from cacheproxy._daemon.access import Access, AllowedUrl
from cacheproxy._daemon.blocks import Block, CachedObject, block_span, blocks_between, part_in
from cacheproxy._daemon.cache.blockstore import Ticket
from cacheproxy._daemon.counters import ReadResult
from cacheproxy._daemon.model import Entry, url_of
from cacheproxy._daemon.policy.freshness import LEASE_S
from cacheproxy._daemon.read.progress import Progress
from cacheproxy._daemon.read.reader import Reader
from cacheproxy._daemon.read.sources import Sources
from cacheproxy._daemon.store.files import SMALL_BYTES
from cacheproxy._protocol.blockfile import BLOCK_BYTES, LEASE_BYTES
from cacheproxy._protocol.urls import parse_url

# The scheduler learns of a run's reads only at its end, so a run is a small part of any lead.
_RUNS_IN_THE_CACHE = 64
_MOST_FILES = 4096
_BLOCKS_TO_LOAD = 8
_MOST_UNREPORTED_GRANTS = 2048
# For each byte that is wanted. Over HTTP a range costs only the chunks that it touches.
_MOST_BYTES_TO_CHECK = 8
# Fewer objects than this are not worth a round trip of their own.
_SHORTEST_RUN_BY_HTTP = 8
# A reader that has caught up with the scheduler is woken for many objects, not for each.
_GATHER_S = 0.01
_MOST_GATHERS = 50


class Stretch(Struct, gc=False):
    """The files for an entry that is not all of a small object."""

    entry: Entry
    cached: CachedObject
    span: range
    blocks: list[Block]


# None stands for "use HTTP".
Located = Block | Stretch | None


class Asker(NamedTuple):
    job: str | None
    # It has met files that are not in memory, and wants leave to read the disk.
    to_load: bool = False
    # It cannot see the page cache.
    is_blind: bool = False


class Grant(NamedTuple):
    # For the first of the entries, maybe not all.
    located: list[Located]
    # All of their blocks, in order, and what the client is told of each.
    blocks: list[Block]
    states: list[int]
    ticket: Ticket
    job: str | None
    # The objects are fresh until then.
    until: float
    # The reader had to wait for the first object.
    waited: bool = False

    def named(self, files: Collection[tuple[int, int]]) -> list[Block]:
        """A report names a block by its file's id and its start in the object."""
        return [it for it in self.blocks if (it.file_id, it.start) in files] if files else []


@dataclass(eq=False)
class Direct(Sources):
    _reader: Reader
    _access: Access

    def __post_init__(self) -> None:
        self._unreported: FIFOCache[str, Grant] = FIFOCache(_MOST_UNREPORTED_GRANTS)
        # The ids of the latest reports of ranges.
        self._reported: FIFOCache[str, None] = FIFOCache(_MOST_UNREPORTED_GRANTS)

    def locate(self, entries: list[Entry], asker: Asker) -> Grant:
        """For a batch, whose entries may be read in any order."""
        until = self.accounting.clock() + LEASE_S
        return self._grant(list(self._find(entries, asker, until)), asker, until)

    def locate_run(self, entries: list[Entry], asker: Asker, *, waited: bool) -> Grant:
        """For a stream: the next entries that are all in files, or else all for HTTP."""
        until = self.accounting.clock() + LEASE_S
        found = self._find(entries, asker, until)
        run: list[Located] = []
        room_bytes = self.cache.space.limit_bytes // _RUNS_IN_THE_CACHE
        for located in found:
            if room_bytes < 0 or located is None:
                break
            run.append(located)
            room_bytes -= located.length if isinstance(located, Block) else len(located.span)
        if not run:
            return self._grant([None] * (1 + _count_for_http(found)), asker, until)
        return self._grant(run, asker, until)._replace(waited=waited)

    def lease(self, entry: Entry, asker: Asker, etag: str | None) -> Grant:
        """The files around a range, for other ranges too. With ``etag``, for an open file.

        One that is being opened takes any version, by ``*``.
        """
        until = self.accounting.clock() + LEASE_S
        index = 0 if isinstance(entry, str) else entry[1] // BLOCK_BYTES
        cached, is_expected = self._version(entry, index, asker.job, until)
        if cached is None or etag not in (None, "*", cached.info.etag) or not cached.info.etag:
            return self._grant([None], asker, until)
        # The scheduler learns of a file's reads only when it asks again.
        share = LEASE_BYTES if etag is None else self.cache.space.limit_bytes // _RUNS_IN_THE_CACHE
        most = max(1, min(share, LEASE_BYTES) // BLOCK_BYTES)
        indexes = range(index - index % most, index - index % most + most)
        if asker.to_load:
            indexes = range(index, index + min(most, _BLOCKS_TO_LOAD))
        wholes = [block for block in map(cached.block, indexes) if block is not None]
        if not (cached.is_whole or is_expected):
            # Reads over HTTP tell read-ahead at once, and it may have yet to get going.
            following = block_span(cached.size, index + 1)
            is_ahead = etag and not (following and self.fetcher.is_missing(cached, following))
            wholes = [block for block in wholes if is_ahead and block.index == index]
        blocks = [*wholes, *(extent for at in indexes for extent in cached.extents(at))]
        if etag is None:
            blocks = [
                it for it in blocks if it.length <= SMALL_BYTES or self.store.was_verified(it)
            ]
        blocks.sort(key=attrgetter("start"))
        return self._grant([Stretch(entry, cached, range(0), blocks[:_MOST_FILES])], asker, until)

    def is_arriving(self, entry: Entry) -> bool:
        """Whether a fetch is under way that may soon leave a file to read."""
        cached, fill = self.cache.get(url := url_of(entry)), None
        if cached is not None:
            wanted = range(cached.size)
            # A long stretch of a large object is better followed over HTTP as it arrives.
            if cached.size > BLOCK_BYTES and len(wanted := part_in(entry, wanted)) > SMALL_BYTES:
                return False
            fill = None if cached.covering(wanted) else self.fetcher.get(cached, wanted)
        return (fill is not None and not fill.has_ended) or url in self.revalidator.pending

    async def await_arrival(self, entry: Entry, job: str | None) -> bool:
        """Wait briefly, and say whether that was for bytes and not only for a recheck.

        A fetch that takes longer is joined by a read over HTTP.
        """
        cached, was_missing = self.cache.get(url_of(entry)), not self.cache.blocks_of(entry)
        index = 0 if isinstance(entry, str) else entry[1] // BLOCK_BYTES
        purpose = self.accounting.purpose(entry, index, job)
        with self.accounting.waiting(purpose):
            for _ in range(_MOST_GATHERS):
                await asyncio.sleep(_GATHER_S)
                if not self.is_arriving(entry):
                    break
        self.accounting.record_wait(purpose)
        return was_missing or not (cached and self.cache.is_current(cached))

    def remember(self, grant: Grant) -> str | None:
        """The id under which the client reports. None if there is nothing to report on."""
        if not grant.blocks:
            return None
        grant_id = secrets.token_hex(8)
        self._unreported[grant_id] = grant
        return grant_id

    def take_back(self, grant_id: str) -> Grant | None:
        """For its report. One that comes again finds nothing."""
        return self._unreported.pop(grant_id, None)

    async def note_checks(
        self, grant: Grant, checked: Iterable[tuple[int, int]], unsound: Iterable[tuple[int, int]]
    ) -> None:
        """Of files that the client has checksummed, and that it found changed or damaged."""
        self.store.mark_checked(grant.named(set(checked)), grant.ticket)
        suspects = list(dict.fromkeys(grant.named(set(unsound))))
        for block in suspects:
            self.store.mark_unverified(block)
        await self.store.verify_all(suspects)

    def count(self, grant: Grant, tried: int, failed: Iterable[int]) -> None:
        """The client has read the first ``tried`` entries, but for those at ``failed``."""
        accounting, read = self.accounting, grant.located[:tried]
        for place in failed:
            if place < len(read):
                read[place] = None
        if grant.waited and read and isinstance(first := read[0], Block):
            expected, read[0] = accounting.expect(first.url, 0, grant.job), None
            accounting.record_hits([first], expected, waited=True)
        blocks: list[Block] = []
        for place, located in enumerate(read):
            if isinstance(located, Block):
                blocks.append(located)
            elif located is not None and located.span:
                accounting.record_batch(blocks, grant.job)
                blocks = []
                self._count(
                    located.cached,
                    located.entry,
                    located.span,
                    grant.job,
                    waited=grant.waited and not place,
                )
        accounting.record_batch(blocks, grant.job)

    def count_ranges(
        self,
        report_id: str,
        objects: list[tuple[str, str, str | None]],
        ranges: list[tuple[int, int, int]],
        *,
        reads_on: bool,
    ) -> None:
        """Reads under leases: each has its object's place, a start and an end."""
        if report_id in self._reported:
            return
        self._reported[report_id] = None
        versions = [(self._pinned(url, etag), job) for url, etag, job in objects]
        for count, (place, start, end) in enumerate(ranges, 1):
            cached, job = versions[place]
            if cached is None or end > cached.size:
                self.accounting.record_reads("hit", end - start)
                continue
            progress = self._count(cached, (cached.url, start, end), range(start, end), job)
            if reads_on and count == len(ranges):
                progress.read_ahead(start)

    def _count(
        self,
        cached: CachedObject,
        entry: Entry,
        span: range,
        job: str | None,
        *,
        waited: bool = False,
    ) -> Progress:
        accounting, indexes = self.accounting, blocks_between(span.start, span.stop)
        first = cached.covering(range(span.start, span.start + 1))
        was_prefetched = first is not None and accounting.is_prefetched(first)
        result: ReadResult = "waited" if waited else "prefetched" if was_prefetched else "hit"
        accounting.record_reads(result, len(span))
        purpose = accounting.purpose(entry, indexes[0], job)
        url = AllowedUrl(parse_url(cached.url))
        progress = Progress(self, url, cached, span.start, span.stop, purpose)
        for index in indexes:
            progress.note_block(index, is_last=index == indexes[-1])
        return progress

    def _pinned(self, url: str, etag: str) -> CachedObject | None:
        cached = self.cache.get(url) if self._access.may_read(url) else None
        return cached if cached is not None and cached.info.etag == etag else None

    def _version(
        self, entry: Entry, index: int, job: str | None, until: float
    ) -> tuple[CachedObject | None, bool]:
        """The one that may be read until then, and whether a job expects the read."""
        if (url := url_of(entry)) not in self.cache or not self._access.may_read(url):
            return None, False
        expected = self.accounting.expect(entry, index, job)
        cached = self.revalidator.lookup(url, until, expected and expected.since)
        has_failed = cached is not None and cached.evidence is not None and cached.evidence.failed
        return None if has_failed else cached, expected is not None

    def _find(self, entries: list[Entry], asker: Asker, until: float) -> Iterator[Located]:
        """For the first of them: at least one, and all unless they have very many files."""
        room = _MOST_FILES
        for kind, group in groupby(entries, type):
            alike = list(group)
            smalls: Iterable[Block | None] = [None] * len(alike)
            if kind is str:
                smalls = self._reader.blocks_of(cast("list[str]", alike), asker.job, until)
            for entry, small in zip(alike, smalls, strict=True):
                if small is not None:
                    yield small
                    continue
                yield (stretch := self._stretch(entry, asker, until))
                if stretch is not None and (room := room - len(stretch.blocks)) <= 0:
                    return

    def _stretch(self, entry: Entry, asker: Asker, until: float) -> Stretch | None:
        start, end = (0, None) if isinstance(entry, str) else entry[1:]
        cached, _ = self._version(entry, start // BLOCK_BYTES, asker.job, until)
        span = range(start, min(end or cached.size, cached.size)) if cached else None
        if not (cached and span) or len(span) > _MOST_FILES * BLOCK_BYTES:
            return None
        blocks = cached.blocks_for(entry)
        if len(blocks) < len(blocks_between(span.start, span.stop)):
            return None
        to_check = (it.length for it in blocks if asker.to_load or not self.store.was_verified(it))
        if sum(to_check) > SMALL_BYTES + _MOST_BYTES_TO_CHECK * len(span):
            return None
        return Stretch(entry, cached, span, blocks)

    def _grant(self, located: list[Located], asker: Asker, until: float) -> Grant:
        if not (volume := self.cache.volume).is_healthy:
            located = [
                it if all(volume[block.disk].is_healthy for block in _blocks_of([it])) else None
                for it in located
            ]
        blocks = _blocks_of(located)
        states, ticket = self.store.grant(blocks, to_load=asker.to_load, is_blind=asker.is_blind)
        return Grant(located, blocks, states, ticket, asker.job, until)


def _blocks_of(located: list[Located]) -> list[Block]:
    blocks: list[Block] = []
    for it in located:
        if isinstance(it, Block):
            blocks.append(it)
        elif it is not None:
            blocks += it.blocks
    return blocks


def _count_for_http(found: Iterable[Located]) -> int:
    """Of the objects after one that is no file."""
    count = 0
    for located in found:
        if located is not None and count + 1 >= _SHORTEST_RUN_BY_HTTP:
            break
        count += 1
    return count
