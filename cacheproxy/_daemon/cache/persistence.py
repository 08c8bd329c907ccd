"""Keeps one disk's catalogue in step with the index, in batches and on a thread of its own."""

import asyncio
import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.cache.table import Table
from cacheproxy._daemon.store.catalogue import Catalogue, Change, Standing
from cacheproxy._daemon.store.database import FAILURES
from cacheproxy._daemon.store.rows import SHARDS, Page, Row
from cacheproxy._daemon.tasks import ends_within

log = logging.getLogger(__name__)

T = TypeVar("T")

_GATHER_S = 0.2
# A page costs far more than a row, so a flow that touches every shard is gathered for longer.
_GATHER_A_SHARD_S = 0.012
_REST_AFTER_ERROR_S = 2.0
_CLOSE_PATIENCE_S = 5.0
_STALLED_AFTER_S = 3.0
_LOOK_AGAIN_S = 0.25
_ROWS_A_TURN = 1024


@dataclass(slots=True)
class _Unsaved:
    slots: set[int] = field(default_factory=set)
    removed: list[int] = field(default_factory=list)
    is_rewritten: bool = False


class Persistence:
    catalogue: Catalogue

    def __init__(
        self,
        table: Table,
        row_at: Callable[[int], Row | None],
        disk: int,
        note_error: Callable[[BaseException], None],
    ) -> None:
        # Its folder is not open, or has vanished.
        self.is_away = True
        # See ``Catalogues`` and ``Standing``.
        self.stamps: list[int] = []
        self.is_distrusted = False
        self.mounts: dict[bytes, bytes] = {}
        self._saved_standing: Standing | None = None
        self._disk = disk
        self._has_catalogue = False
        self._busy_since: float | None = None
        # The shards whose rows have yet to come into the index.
        self.unloaded: set[int] = set()
        # While the index loads: has the rows removed that are out of date. False if that fails.
        self.catch_up: Callable[[], Awaitable[bool]] | None = None
        self._table = table
        self._row_at = row_at
        self._note_error = note_error
        self._thread = ThreadPoolExecutor(1, "cacheproxy-catalogue")
        self._unsaved: defaultdict[int, _Unsaved] = defaultdict(_Unsaved)
        self._has_changes = asyncio.Event()
        self._flushing = asyncio.Lock()
        self._is_broken = False

    @property
    def is_stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > _STALLED_AFTER_S

    def attach(self, catalogue: Catalogue) -> None:
        self.catalogue, self._has_catalogue, self.is_away = catalogue, True, False

    async def unless_stalled(self, work: "asyncio.Future[Any]") -> bool:
        """Wait for work that needs the catalogue's thread. After False, it goes on."""
        while not (work.done() or self.is_stalled):
            await asyncio.wait([work], timeout=_LOOK_AGAIN_S)
        return work.done()

    def note_change(self, slot: int) -> None:
        self._unsaved[self._table.shards[slot]].slots.add(slot)
        self._has_changes.set()

    def note_removal(self, block: Block) -> None:
        """Before its slot is another's."""
        shard = self._table.shards[block.slot]
        self._unsaved[shard].slots.discard(block.slot)
        self.note_dropped_row(shard, block.file_id)

    def note_dropped_row(self, shard: int, file_id: int) -> None:
        self._unsaved[shard].removed.append(file_id)
        self._has_changes.set()

    def rebuild_shard(self, shard: int) -> None:
        self._unsaved[shard].is_rewritten = True
        self._has_changes.set()

    async def call(self, work: Callable[..., T], *arguments: Any) -> T | None:
        """Run a call of the catalogue's. None if it fails."""
        try:
            return await self.on_its_thread(work, *arguments)
        except FAILURES as error:
            if is_passing(error):
                self._note_error(error)
            elif not self._is_broken:
                log.warning("the catalogue is damaged, and will be rebuilt: %s", error)
                self.rebuild()
            return None

    def on_its_thread(self, work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
        def timed() -> T:
            self._busy_since = time.monotonic()
            try:
                return work(*arguments)
            finally:
                self._busy_since = None

        return asyncio.get_running_loop().run_in_executor(self._thread, timed)

    def rebuild(self) -> None:
        """Have the next flush write a new catalogue from the index."""
        self._is_broken = True
        self._has_changes.set()

    async def run(self) -> None:
        while True:
            await self._has_changes.wait()
            gathered_s = 0.0
            while self._has_changes.is_set() and gathered_s <= _GATHER_A_SHARD_S * len(
                self._unsaved
            ):
                self._has_changes.clear()
                await asyncio.sleep(_GATHER_S)
                gathered_s += _GATHER_S
            self._has_changes.clear()
            if not await self.save():
                self._has_changes.set()
                await asyncio.sleep(_REST_AFTER_ERROR_S)

    async def flush(self, stamps: list[int] | None = None) -> bool:
        """Make all that is known so far outlast a crash, and then take these stamps for it."""
        has_caught_up = self.catch_up is None or await self.catch_up()
        if not (await self.save() and has_caught_up):
            return False
        # A later flush may have overtaken this one.
        if stamps and stamps[-1] not in self.stamps:
            self.stamps = stamps
        return await self.save()

    async def save(self) -> bool:
        """Write what has changed in the index. False if the catalogue fails."""
        async with self._flushing:
            if self.is_away:
                return False
            if self._is_broken or not self.catalogue.database.is_open:
                if not await self.call(self.catalogue.start_afresh):
                    return False
                self._start_afresh()
            shards = iter(list(self._unsaved))
            while taken := self._take_turn(shards):
                is_written = False
                try:
                    is_written = bool(await self.call(self.catalogue.write, taken))
                finally:
                    if not is_written:
                        self._put_back(taken)
                if not is_written:
                    return False
            standing = Standing(self.stamps, self.is_distrusted, self.mounts)
            if standing != self._saved_standing:
                if not await self.call(self.catalogue.put_standing, standing):
                    return False
                self._saved_standing = standing
            return True

    async def close(self) -> None:
        if self._has_catalogue:
            closed = asyncio.wrap_future(self._thread.submit(self.catalogue.database.close))
            await ends_within(_CLOSE_PATIENCE_S, self.unless_stalled(closed))
        self._thread.shutdown(wait=False)

    def _start_afresh(self) -> None:
        self._is_broken, self._saved_standing = False, None
        self._unsaved.clear()
        for shard in range(SHARDS):
            if self._table.block_counts[self._disk][shard]:
                self.rebuild_shard(shard)

    def _take_turn(self, shards: Iterator[int]) -> list[Change]:
        changes, count, table = [], 0, self._table
        for shard in shards:
            unsaved = self._unsaved.pop(shard)
            slots = table.slots(shard, self._disk) if unsaved.is_rewritten else unsaved.slots
            page = Page(list(filter(None, map(self._row_at, slots))), unsaved.removed)
            rows = None if shard in self.unloaded else table.block_counts[self._disk][shard]
            changes.append(Change(shard, page, rows, unsaved.is_rewritten))
            if (count := count + len(page)) >= _ROWS_A_TURN:
                break
        return changes

    def _put_back(self, changes: list[Change]) -> None:
        for shard, page, _, was_rewritten in changes:
            unsaved, file_ids = self._unsaved[shard], {row.file_id for row in page.rows}
            unsaved.removed += page.removed
            unsaved.is_rewritten |= was_rewritten
            slots = self._table.slots(shard, self._disk)
            unsaved.slots.update(it for it in slots if self._table.file_ids[it] in file_ids)
        self._has_changes.set()


def is_passing(error: BaseException) -> bool:
    """A full or busy disk passes. Anything else is damage."""
    return isinstance(error, OSError) or (
        isinstance(error, sqlite3.OperationalError)
        and getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) != sqlite3.SQLITE_ERROR
    )
