"""Block files as the event loop sees them: nothing here waits for the disk on the loop.

One thread does all writes and deletions, in batches, deletions first. So the room of a deleted
file can be promised to a new one at once, and ``du`` still never passes the cap.
"""

import asyncio
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from cacheproxy._daemon.blocks import StoredFile
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._daemon.store.space import Space
from cacheproxy._daemon.tasks import ends_within

log = logging.getLogger(__name__)

T = TypeVar("T")

# Larger reads go to a thread even from the page cache, since copying them takes a while.
_LARGEST_READ_ON_LOOP_BYTES = 2**20
_READER_THREADS = 16
_HINT_THREADS = 4
# Past this, a hint goes on behind the reads.
_HINT_PATIENCE_S = 0.1
# A hop to the thread costs as much as a small write, so a steady flow goes in batches.
_GATHER_S = 0.005
# Writes are reported in turns, or a long batch would hold all the memory for fills to its end.
_TURN_BYTES = 8 * 2**20
_STALLED_AFTER_S = 2.0
_REST_AFTER_ERROR_S = 1.0
_READ_PATIENCE_S = 5.0
_RETRIES_A_TURN = 256

# Called once: with the file, which is then the callee's, or with None if the disk failed.
OnWritten = Callable[[StoredFile | None], None]
_Write = tuple[int, str, bytes | bytearray, OnWritten]
_IfUnwanted = Callable[[Future[T]], None] | None


class Volume:
    def __init__(self, files: BlockFiles, space: Space, counters: Counters) -> None:
        self.files = files
        self.space = space
        self._counters = counters
        self._writer = ThreadPoolExecutor(1, "cacheproxy-write")
        self._readers = ThreadPoolExecutor(_READER_THREADS, "cacheproxy-read")
        # Apart from the readers, so that hints which hang cost no read its thread.
        self._hinters = ThreadPoolExecutor(_HINT_THREADS, "cacheproxy-hint")
        self._hints: set[asyncio.Future[None]] = set()
        self._writes: deque[_Write] = deque()
        self._deletions: list[StoredFile] = []
        # Their deletion failed. They count as used space until a retry succeeds.
        self.undeleted: list[StoredFile] = []
        # Reads that were given up, and still hold a thread each.
        self._hung: set[Future[Any]] = set()
        self._has_work = asyncio.Event()
        # For those who wait for the next batch to end.
        self._settled: asyncio.Event | None = None
        self._busy_since: float | None = None
        self._resting_until = 0.0
        self._is_failing = False
        self.open_counts: Counter[int] = Counter()
        self._deleted_while_open: dict[int, list[StoredFile]] = {}
        # Microseconds, so that no start repeats the ids of an earlier one.
        self._sequence = self._first_sequence = time.time_ns() // 1000

    @property
    def is_stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > _STALLED_AFTER_S

    @property
    def is_healthy(self) -> bool:
        return not (self._is_failing or self.is_stalled or self._hung)

    @property
    def takes_writes(self) -> bool:
        """After an error it rests, and then the next write finds out whether it is well again."""
        return not self.is_stalled and time.monotonic() >= self._resting_until

    @property
    def has_deletions_pending(self) -> bool:
        return bool(self._deletions) or self._busy_since is not None

    def new_id(self) -> int:
        self._sequence += 1
        return self._sequence << 8 | self._sequence % self.space.subfolders

    def is_from_this_start(self, file_id: int) -> bool:
        return self._first_sequence < file_id >> 8 <= self._sequence

    def start_write(self, url: str, body: bytes | bytearray, on_end: OnWritten) -> None:
        """Of a block that fits."""
        self.space.take(url, len(body))
        self._writes.append((self.new_id(), url, body, on_end))
        self._has_work.set()

    async def write(self, url: str, body: bytes | bytearray) -> StoredFile | None:
        written: asyncio.Future[StoredFile | None] = asyncio.get_running_loop().create_future()

        def on_end(file: StoredFile | None) -> None:
            if not written.cancelled():
                written.set_result(file)
            elif file is not None:
                self.delete(file)

        self.start_write(url, body, on_end)
        try:
            return await written
        except asyncio.CancelledError:
            if not written.cancelled() and (file := written.result()) is not None:
                self.delete(file)
            raise

    def delete(self, file: StoredFile) -> None:
        if file.file_id in self.open_counts:
            self._deleted_while_open.setdefault(file.file_id, []).append(file)
        else:
            self.space.give_back(file.url, file.length)
        self._deletions.append(file)
        self._has_work.set()

    def discard(self, file_id: int) -> None:
        """Delete a file that took no room, if it is there."""
        self.space.take("", 0)
        self.delete(StoredFile(file_id, "", 0))

    async def retry_deletions(self) -> None:
        """A failure here is no news, or one stuck file would keep the disk resting for ever."""
        files = self.undeleted[:_RETRIES_A_TURN]
        del self.undeleted[:_RETRIES_A_TURN]
        for file in files:
            try:
                await asyncio.wrap_future(self._writer.submit(self.files.delete, file.file_id))
            except OSError:
                self.undeleted.append(file)
            else:
                self.space.give_back(file.url, file.length)

    async def settle(self) -> None:
        """Wait until every write and deletion so far has reached the file system."""
        self._settled = self._settled or asyncio.Event()
        self._has_work.set()
        await self._settled.wait()

    async def settles(self) -> bool:
        """The same, or False if the disk hangs."""
        return await ends_within(_READ_PATIENCE_S, self.settle())

    async def read(self, file: StoredFile) -> bytearray:
        """The whole block, verified."""
        return await self.read_by(partial(self.files.read_whole, file), file.length)

    async def read_by(
        self, read: Callable[..., T], length: int, if_unwanted: _IfUnwanted[T] = None
    ) -> T:
        """Make a call of ``BlockFiles``: on the loop if it is short and need not wait."""
        if length <= _LARGEST_READ_ON_LOOP_BYTES:
            try:
                return read(wait=False)
            except (BlockingIOError, PermissionError):
                pass
        return await self.on_a_thread(partial(read, wait=True), if_unwanted)

    async def bring_in(self, file_ids: list[int]) -> None:
        """For files that are about to be read one by one, and may not be in memory."""
        if len(file_ids) < 2 or not self.is_healthy or len(self._hints) > _HINT_THREADS:
            return
        loop = asyncio.get_running_loop()
        hints = [
            loop.run_in_executor(self._hinters, self.files.bring_in, file_ids[n::_HINT_THREADS])
            for n in range(_HINT_THREADS)
        ]
        self._hints.update(hints)
        for hint in hints:
            hint.add_done_callback(self._hints.discard)
        await asyncio.wait(hints, timeout=_HINT_PATIENCE_S)

    async def on_a_thread(self, work: Callable[[], T], if_unwanted: _IfUnwanted[T] = None) -> T:
        """Raises ``TimeoutError`` if the disk hangs, at once if many reads hang already."""
        if len(self._hung) >= _READER_THREADS // 2:
            raise TimeoutError
        running = self._readers.submit(work)
        try:
            async with asyncio.timeout(_READ_PATIENCE_S):
                return await asyncio.wrap_future(running)
        except (asyncio.CancelledError, TimeoutError) as error:
            if if_unwanted is not None:
                running.add_done_callback(if_unwanted)
            if isinstance(error, TimeoutError):
                self._hung.add(running)
                running.add_done_callback(self._hung.discard)
            raise

    async def open(self, file: StoredFile) -> int:
        """A descriptor for ``close``. Until then the file counts, even if it is deleted."""
        fd = await self.read_by(partial(self.files.open, file.file_id), 0, _close_unwanted)
        self.open_counts[file.file_id] += 1
        return fd

    def close(self, file_id: int, fd: int) -> None:
        if self.let_go(file_id):
            # The last close of a deleted file frees its extents, which can wait for the disk.
            self._readers.submit(os.close, fd)
        else:
            os.close(fd)

    def let_go(self, file_id: int) -> bool:
        """Of one of ``open_counts``. True if that was the last use of a deleted file."""
        self.open_counts[file_id] -= 1
        if self.open_counts[file_id]:
            return False
        del self.open_counts[file_id]
        for file in (deleted := self._deleted_while_open.pop(file_id, [])):
            self.space.give_back(file.url, file.length)
        return bool(deleted)

    def note_error(self, error: BaseException) -> None:
        self._counters.disk_errors += 1
        self._resting_until = time.monotonic() + _REST_AFTER_ERROR_S
        if not self._is_failing:
            self._is_failing = True
            log.warning("the cache's disk is failing, so reads go to the origin: %s", error)

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            deletions, self._deletions = self._deletions, []
            writes, self._writes = self._writes, deque()
            settled, self._settled = self._settled, None
            await self._take_turn(deletions, writes)
            while writes:
                await self._take_turn([], writes)
            if settled is None:
                await asyncio.sleep(_GATHER_S)
            else:
                settled.set()

    def shut_down(self) -> None:
        self._writer.shutdown(wait=False)
        self._readers.shutdown(wait=False)
        self._hinters.shutdown(wait=False, cancel_futures=True)

    def _work(
        self, deletions: list[StoredFile], writes: deque[_Write]
    ) -> tuple[list[tuple[_Write, StoredFile | None]], dict[int, Exception]]:
        """Do the deletions, and take a turn's worth from ``writes``."""
        errors: dict[int, Exception] = {}
        for file in deletions:
            try:
                self.files.delete(file.file_id)
            except OSError as error:
                errors[file.file_id] = error.with_traceback(None)
            self._busy_since = time.monotonic()
        # These writes were promised the room of those files.
        blocker = next(iter(errors.values()), None)
        tried, written_bytes = [], 0
        while writes and written_bytes < _TURN_BYTES:
            write, stored = writes.popleft(), None
            try:
                if blocker is not None:
                    raise blocker
                stored = self.files.write(*write[:3])
                written_bytes += stored.length
            except (OSError, MemoryError) as error:
                errors[write[0]] = error.with_traceback(None)
            tried.append((write, stored))
            self._busy_since = time.monotonic()
        return tried, errors

    async def _take_turn(self, deletions: list[StoredFile], writes: deque[_Write]) -> None:
        loop = asyncio.get_running_loop()
        self._busy_since = time.monotonic()
        tried, errors = await loop.run_in_executor(self._writer, self._work, deletions, writes)
        self._busy_since = None
        for error in errors.values():
            self.note_error(error)
        if tried and not errors and self._is_failing:
            self._is_failing = False
            log.warning("the cache's disk takes writes again")
        for file in deletions if errors else ():
            if file.file_id in errors:
                self.space.take(file.url, file.length)
                self.undeleted.append(file)
        for (_, url, body, on_end), stored in tried:
            if stored is None:
                self.space.give_back(url, len(body))
            on_end(stored)


def _close_unwanted(opening: Future[int]) -> None:
    if not opening.cancelled() and opening.exception() is None:
        os.close(opening.result())
