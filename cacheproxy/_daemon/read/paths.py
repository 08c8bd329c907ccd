"""Gives a client on this host the path of an object's cached file: whole, verified and held.

With a small object come the next ones that the client is likely to ask for, so that a dataset
pays no round trip for each sample. Those count as reads once the client reports them.
"""

import asyncio
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.blocks import Block, CachedObject, block_count, block_span
from cacheproxy._daemon.cache.index import Reservation
from cacheproxy._daemon.cache.joining import join
from cacheproxy._daemon.fill.verification import refuse_if_failed
from cacheproxy._daemon.policy.eviction import Priority
from cacheproxy._daemon.policy.freshness import LEASE_S
from cacheproxy._daemon.policy.plan import Expected
from cacheproxy._daemon.prefetch.manifest import manifest_of
from cacheproxy._daemon.read.loans import Holder, Loan, Loans, by_volume
from cacheproxy._daemon.read.reader import Reader
from cacheproxy._daemon.read.sources import Sources
from cacheproxy._daemon.store.files import BlockFiles, DamagedBlockError
from cacheproxy._daemon.store.links import make_link, remove_link
from cacheproxy._daemon.store.volume import Volume
from cacheproxy._daemon.tasks import Tasks, shareable
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import ObjectChangedError
from cacheproxy._protocol.limits import PATH_AHEAD_S
from cacheproxy._protocol.page_cache import is_resident
from cacheproxy._protocol.sizes import show_size

_TRIES = 3
_BLOCKS_AHEAD = 32
_BLOCKS_TO_VERIFY_AT_ONCE = 8
_MOST_BYTES_AHEAD = 32 * 2**20
# Bare paths of small objects come by the thousand, and must leave the rest to prefetches.
_BARE_SHARE = 1 / 2
_AHEAD_SHARE = 1 / 4


class NotSharedError(Exception):
    """The client must make a copy, for this reason."""


class Asked(NamedTuple):
    url: AllowedUrl
    holder: str
    # With a token the path is held until that is released. Without, it is a bare path.
    token: str | None
    job: str | None
    fresh: bool
    # How many more to give, of the manifest that expects this read, or else of ``coming``.
    ahead: int
    coming: list[str]


class Lent(NamedTuple):
    asked: Loan
    # For how long the client may take it for the current version.
    valid_s: float
    ahead: list[Loan]


@dataclass(eq=False)
class Paths(Sources):
    _reader: Reader
    loans: Loans
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._gathering: dict[CachedObject, asyncio.Task[bool]] = {}

    async def lend(self, asked: Asked) -> Lent:
        """Raises ``NotSharedError``."""
        text, loans = str(asked.url), self.loans
        expected = self.accounting.expect(text, 0, asked.job)
        coming = _coming(expected, asked)
        for attempt in range(_TRIES):
            self.cache.hold(text)
            try:
                found = await self._whole(text, asked, is_first=not attempt)
                lent = found and await self._link(*found, self._blocks_ahead(coming, asked.job))
            except ObjectChangedError:
                continue
            finally:
                self.cache.let_go(text)
            if lent:
                try:
                    return self._hand_over(asked, expected, lent[0], lent[1:])
                finally:
                    loans.give_back(lent)
            # The room of a file that failed may be needed for the next try.
            await loans.settle()
        raise NotSharedError("the cache has no room for it, or its disk is failing")

    def report(self, holder: Holder, urls: list[str], job: str | None) -> None:
        """The client has used these of the paths that came ahead."""
        blocks = list(filter(None, map(self.cache.small_block, urls)))
        for expected, run in self.accounting.runs([block.url for block in blocks], job):
            # The last reads of an epoch are told only in the next, which they must not move on.
            is_in_time = expected is not None and expected.plan is holder.plan
            self.accounting.record_hits(blocks[run], expected if is_in_time else None)

    def _hand_over(
        self, asked: Asked, expected: Expected | None, loan: Loan, ahead: list[Loan]
    ) -> Lent:
        holder = self.loans.holder(asked.holder)
        if asked.token is not None:
            self.loans.keep(holder, asked.token, loan)
            return Lent(loan, 0.0, [])
        self.loans.keep_a_while(holder, loan, ahead)
        if ahead:
            holder.plan = expected and expected.plan
        until, since = self.accounting.clock() + LEASE_S, expected and expected.since
        is_fresh = self.revalidator.lookup(loan.block.url, until, since) is not None
        return Lent(loan, LEASE_S if is_fresh else 0.0, ahead)

    def _blocks_ahead(self, urls: list[str], job: str | None) -> list[Block]:
        blocks = []
        room_bytes = min(_MOST_BYTES_AHEAD, self._room_bytes(_AHEAD_SHARE))
        until = self.accounting.clock() + PATH_AHEAD_S
        for block in filter(None, self._reader.blocks_of(urls, job, until)):
            if not self.cache.volume[block.disk].is_healthy:
                continue
            if block.file_id not in self.loans.by_file:
                room_bytes -= self.cache.space.charge(block.url, block.length)
                if room_bytes < 0:
                    break
            blocks.append(block)
        return blocks

    def _room_bytes(self, share: float) -> float:
        unpinned_bytes = self.cache.space.limit_bytes - self.cache.eviction.pinned_bytes
        return share * unpinned_bytes - self.loans.weight_bytes

    def _check_room(self, url: str, size: int, first: Block | None, asked: Asked) -> None:
        if first and not self.cache.volume[first.disk].is_healthy:
            raise NotSharedError("its disk is failing")
        if first and first.file_id in self.loans.by_file:
            return
        is_pinned = first is not None and self.cache.keeping.is_pinned(url)
        if size > BLOCK_BYTES:
            if not (first and first.is_joined):
                self._check_room_to_join(size, is_pinned)
        elif asked.token is None and not is_pinned and self._room_bytes(_BARE_SHARE) < 0:
            raise NotSharedError("half of the cache is held as paths")

    def _check_room_to_join(self, size: int, is_pinned: bool) -> None:
        """Beforehand, since a join that fails half way loses the blocks that it has moved."""
        volumes, share = self.cache.volume, 1.0
        if volumes.choose(size) is None:
            # What is kept lies on all the disks alike, and the file must lie on one.
            limits = [volume.space.limit_bytes for volume in volumes]
            share = max(limits) / (sum(limits) or 1)
        room_bytes = max(0, int(share * self._room_bytes(1)))
        # One block is there twice at a time. A pinned object's own room is counted already.
        needed_bytes = BLOCK_BYTES + size - int(share * size if is_pinned else 0)
        if needed_bytes > room_bytes:
            raise NotSharedError(
                f"it needs {show_size(needed_bytes)} on one disk, where pins and other paths "
                f"leave {show_size(room_bytes)}"
            )

    async def _whole(
        self, text: str, asked: Asked, *, is_first: bool
    ) -> tuple[list[Block], int] | None:
        """The blocks of the current version, in one file, and its size. It counts as a read."""
        accounting = self.accounting
        (block,) = self._reader.blocks_of([text], asked.job, accounting.clock())
        if block is not None and not asked.fresh:
            self._check_room(text, block.length, block, asked)
            accounting.record_batch([block] if is_first else [], asked.job)
            return [block], block.length
        with await self._reader.open(asked.url, fresh=asked.fresh, job=asked.job) as read:
            cached = self.cache.get(text)
            if cached is None or cached.info.version != read.info.version:
                return None
            self._check_room(text, cached.size, cached.block(0), asked)
            if not cached.is_whole:
                with accounting.waiting(purpose := accounting.purpose(text, 0, asked.job)):
                    await self._gathered(asked.url, cached)
                accounting.record_wait(purpose)
            elif cached.size > BLOCK_BYTES and not cached.is_joined:
                await self._gathered(asked.url, cached)
        if not (cached.is_whole if cached.size <= BLOCK_BYTES else cached.is_joined):
            return None
        blocks = sorted(cached.whole_blocks(), key=attrgetter("start"))
        accounting.record_reads(read.result, cached.size)
        accounting.advance(blocks, cached.size, accounting.expect(text, 0, asked.job))
        return blocks, cached.size

    async def _gathered(self, url: AllowedUrl, cached: CachedObject) -> None:
        if cached.size <= BLOCK_BYTES:
            await self._fetch(url, cached, 0)
            return
        # It is shared, and goes on whoever leaves: half a join would be thrown away.
        if (task := self._gathering.get(cached)) is None:
            self.cache.hold(cached.url)
            task = self._gathering[cached] = self._tasks.spawn(self._join(url, cached))
        await asyncio.wait([task])
        if error := asyncio.CancelledError() if task.cancelled() else task.exception():
            raise shareable(error)

    async def _join(self, url: AllowedUrl, cached: CachedObject) -> bool:
        try:
            is_joined = await join(self.cache, cached, partial(self._fetch, url, cached))
            refuse_if_failed(cached)
            return is_joined
        finally:
            del self._gathering[cached]
            self.cache.let_go(cached.url)

    async def _fetch(self, url: AllowedUrl, cached: CachedObject, index: int) -> None:
        fetcher, span = self.fetcher, block_span(cached.size, index)
        fill = None if cached.block(index) else fetcher.join(url, cached, span, Reservation())
        for later in range(index + 1, min(block_count(cached.size), index + _BLOCKS_AHEAD)):
            span = block_span(cached.size, later)
            if fetcher.is_missing(cached, span) and not fetcher.start_ahead(
                url, cached, span, Priority()
            ):
                break
        while fill is not None and not fill.has_ended:
            await fill.changed()
        if fill is not None and fill.error is not None:
            raise shareable(fill.error)

    async def _link(self, blocks: list[Block], size: int, ahead: list[Block]) -> list[Loan]:
        """The asked file's loan and then the others', all borrowed. None if that one fails."""
        cache, loans = self.cache, self.loans
        if not cache.holds(blocks[0]):
            return []
        borrowed = [loans.borrow(blocks[0], size), *(loans.borrow(it, it.length) for it in ahead)]
        try:
            # A file that is linked was verified then, and is like any local file from there on.
            async with (asked := borrowed[0]).linking:
                if size > BLOCK_BYTES and not asked.is_linked and not await self._verify(blocks):
                    return []
                wanted = [asked, *(loan for loan in borrowed[1:] if not loan.is_linked)]
                for volume, some in by_volume(cache, wanted):
                    await self._link_on(volume, some, asked)
            # One that was replaced meanwhile may be older than a write that is acknowledged.
            good = [it for it in borrowed if it.is_linked and cache.holds(it.block)]
            if not good or good[0] is not borrowed[0]:
                return []
            return [loans.borrow(it.block, it.size) for it in good]
        finally:
            loans.give_back(borrowed)

    async def _link_on(self, volume: Volume, loans: list[Loan], asked: Loan) -> None:
        try:
            errors = await volume.on_a_thread(partial(_link_all, volume.files, loans))
        except TimeoutError:
            if asked in loans:
                raise NotSharedError("its disk hangs") from None
            return
        for loan, error in zip(loans, errors, strict=True):
            loan.is_linked = error is None
            if isinstance(error, DamagedBlockError | FileNotFoundError):
                self.cache.note_unreadable(loan.block, error)
            elif error is not None and loan is asked:
                raise NotSharedError(f"its disk makes no hard link: {error}")

    async def _verify(self, stretches: list[Block]) -> bool:
        """By each check's own outcome, since any other reader may clear a block's mark."""
        store, volumes, first = self.store, self.cache.volume, stretches[0]
        try:
            fd = await volumes.open(first)
            try:
                for start in range(0, len(stretches), _BLOCKS_TO_VERIFY_AT_ONCE):
                    some = stretches[start : start + _BLOCKS_TO_VERIFY_AT_ONCE]
                    length = some[-1].span.stop - some[0].start
                    if all(map(store.was_verified, some)) and is_resident(
                        fd, some[0].start, length
                    ):
                        await asyncio.sleep(0)
                        continue
                    checks = [store.verify(block, fd) for block in some]
                    for outcome in await asyncio.gather(*checks, return_exceptions=True):
                        if isinstance(outcome, BaseException):
                            raise outcome
            finally:
                volumes.close(first, fd)
        except (OSError, DamagedBlockError) as error:
            self.cache.note_unreadable(first, error)
            return False
        return True


def _coming(expected: Expected | None, asked: Asked) -> list[str]:
    if expected is None:
        return asked.coming[: asked.ahead]
    manifest, first = manifest_of(expected), expected.position + 1
    entries = manifest.pages.get(first, asked.ahead) if first < manifest.indexed else []
    return [entry for entry in entries if isinstance(entry, str)]


def _link_all(files: BlockFiles, loans: list[Loan]) -> list[Exception | None]:
    """Small objects are verified here, so that many share one hop to a thread."""
    errors: list[Exception | None] = []
    for loan in loans:
        try:
            if not (loan.is_linked or loan.block.is_joined):
                files.verify(loan.block, for_parts=False)
            make_link(files, loan.block.file_id, loan.size, loan.path)
            if not loan.users:
                # Its asker has left, and its removal may have come before the link.
                remove_link(loan.block.file_id, loan.size, loan.path)
            errors.append(None)
        except (OSError, DamagedBlockError) as error:
            errors.append(error.with_traceback(None))
    return errors
