"""One disk's block files as the event loop sees them: nothing here waits on the loop.

One thread does all writes and deletions, in batches, deletions first. So the room of a deleted
file can be promised to a new one at once, and ``du`` still never passes the cap.
"""

import asyncio
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from cacheproxy._daemon.blocks import StoredFile
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.policy.freshness import LEASE_S
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._daemon.store.folder import DiskRoom
from cacheproxy._daemon.store.space import DiskSpace

log = logging.getLogger(__name__)

T = TypeVar("T")

# Larger reads go to a thread even from the page cache, since copying them takes a while.
_LARGEST_READ_ON_LOOP_BYTES = 2**20
_READER_THREADS = 16
_HINT_THREADS = 4
# A hop to the thread costs as much as a small write, so a steady flow goes in batches.
_GATHER_S = 0.005
# Writes are reported in turns, or a long batch would hold all the memory for fills to its end.
_TURN_BYTES = 8 * 2**20
_STALLED_AFTER_S = 2.0
# By then the last grant of one of its files has ended.
_HUNG_AFTER_STALL_S = 2 * LEASE_S
_REST_AFTER_ERROR_S = 1.0
_READ_PATIENCE_S = 5.0
_RETRIES_A_TURN = 256

# Called once: with the file, which is then the callee's, or with None if the disk failed.
OnWritten = Callable[[StoredFile | None], None]
_Write = tuple[int, str, bytes | bytearray, OnWritten]
_IfUnwanted = Callable[[Future[T]], None] | None


class FileIds:
    def __init__(self) -> None:
        # Microseconds, so that no start repeats the ids of an earlier one.
        self.sequence = time.time_ns() // 1000

    def new(self, subfolders: int) -> int:
        self.sequence += 1
        return self.sequence << 8 | self.sequence % subfolders


class Volume:
    def __init__(
        self, files: BlockFiles, space: DiskSpace, ids: FileIds, counters: Counters
    ) -> None:
        self.number = files.disk
        self.files = files
        self.space = space
        self.errors = 0
        # Its folder is open, and has not vanished since.
        self.is_present = False
        # It is present, and what it holds is known.
        self.is_admitting = False
        # Another disk is well, so this one gets less patience.
        self.has_stand_in = False
        self._ids = ids
        self._counters = counters
        self._writer = ThreadPoolExecutor(1, "cacheproxy-write")
        self._readers = ThreadPoolExecutor(_READER_THREADS, "cacheproxy-read")
        # Apart from the readers, so that hints which hang cost no read its thread.
        self._hinters = ThreadPoolExecutor(_HINT_THREADS, "cacheproxy-hint")
        self._hints: set[asyncio.Future[None]] = set()
        self._writes: deque[_Write] = deque()
        self._batch: deque[_Write] = deque()
        self._awaited: set[asyncio.Future[StoredFile | None]] = set()
        self._deletions: list[StoredFile] = []
        self._is_deleting = False
        # Since the start. Only the loop adds to the deleted, and only the thread to the unlinked.
        self._deleted_bytes = self._deleted_files = self._unlinked_bytes = self._unlinked_files = 0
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
        self._first_sequence = ids.sequence

    @property
    def is_stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > _STALLED_AFTER_S

    @property
    def has_hung(self) -> bool:
        """It has been stalled for so long that nobody need wait for it."""
        since = self._busy_since
        return (
            since is not None and time.monotonic() - since > _STALLED_AFTER_S + _HUNG_AFTER_STALL_S
        )

    @property
    def has_hung_reads(self) -> bool:
        return bool(self._hung)

    @property
    def cannot_write(self) -> bool:
        return self._is_failing or not self._answers

    @property
    def is_healthy(self) -> bool:
        return self.is_present and not (self._is_failing or self.is_stalled or self._hung)

    @property
    def takes_writes(self) -> bool:
        """After an error it rests, and then the next write finds out whether it is well again."""
        return self.is_admitting and self._answers and time.monotonic() >= self._resting_until

    @property
    def has_deletions_pending(self) -> bool:
        return (self._is_deleting or bool(self._deletions)) and not self.has_hung

    @property
    def _answers(self) -> bool:
        return not (self.is_stalled or (self._hung and self.has_stand_in))

    def note_arrival(self) -> None:
        """Whatever files it has that the index lacks are orphans by now."""
        self.is_present, self._first_sequence = True, self._ids.sequence
        self.space.set_in_total(True)

    def note_loss(self) -> None:
        self.is_present = self.is_admitting = False
        # Millions of blocks take a while to drop, and must not crowd out other disks' meanwhile.
        self.space.set_in_total(False)
        self.count_error()

    @property
    def lingering_bytes(self) -> int:
        """Of files that are deleted and still in use."""
        files = [file for some in self._deleted_while_open.values() for file in some]
        return sum(self.space.charge(file.url, file.length) for file in files)

    def note_disk(self, room: DiskRoom, bookkeeping_bytes: int) -> None:
        """Files that wait for the thread count as gone, or their room would be made again."""
        room = room._replace(
            free_bytes=room.free_bytes + self._deleted_bytes - self._unlinked_bytes
        )
        if (inodes := room.free_inodes) is not None:
            room = room._replace(free_inodes=inodes + self._deleted_files - self._unlinked_files)
        self.space.note_disk(room, bookkeeping_bytes)

    def new_id(self) -> int:
        return self._ids.new(self.space.subfolders)

    def is_from_this_start(self, file_id: int) -> bool:
        return self._first_sequence < file_id >> 8 <= self._ids.sequence

    def start_write(self, url: str, body: bytes | bytearray, on_end: OnWritten) -> None:
        """Of a block that fits."""
        self.space.take(url, len(body))
        self._writes.append((self.new_id(), url, body, on_end))
        self._has_work.set()

    async def write(self, url: str, body: bytes | bytearray) -> StoredFile | None:
        written: asyncio.Future[StoredFile | None] = asyncio.get_running_loop().create_future()

        def on_end(file: StoredFile | None) -> None:
            if not written.done():
                written.set_result(file)
            elif file is not None:
                self.delete(file)

        self.start_write(url, body, on_end)
        self._awaited.add(written)
        try:
            return await written
        except asyncio.CancelledError:
            if not written.cancelled() and (file := written.result()) is not None:
                self.delete(file)
            raise
        finally:
            self._awaited.discard(written)

    def give_up_writes(self) -> None:
        """They count as failed. One that lands after all is deleted."""
        for writes in (self._writes, self._batch):
            # The thread may take the last one at any moment.
            with suppress(IndexError):
                while True:
                    _, url, body, _ = writes.pop()
                    self.space.give_back(url, len(body))
        for written in self._awaited:
            if not written.done():
                written.set_result(None)

    def delete(self, file: StoredFile) -> None:
        if file.file_id in self.open_counts:
            self._deleted_while_open.setdefault(file.file_id, []).append(file)
        else:
            self.space.give_back(file.url, file.length)
        self._deletions.append(file)
        self._deleted_bytes += self.space.charge(file.url, file.length)
        self._deleted_files += 1
        self._has_work.set()

    def discard(self, file_id: int) -> None:
        """Delete a file that took no room, if it is there."""
        self.space.take("", 0)
        self.delete(StoredFile(file_id, "", 0, disk=self.number))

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

    def next_settled(self) -> asyncio.Event:
        """Set once every write and deletion so far has reached the file system."""
        self._settled = self._settled or asyncio.Event()
        self._has_work.set()
        return self._settled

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

    def hint(self, file_ids: list[int]) -> list[asyncio.Future[None]]:
        """Have these files brought into memory."""
        if len(file_ids) < 2 or not self.is_healthy or len(self._hints) > _HINT_THREADS:
            return []
        loop = asyncio.get_running_loop()
        hints = [
            loop.run_in_executor(self._hinters, self.files.bring_in, file_ids[n::_HINT_THREADS])
            for n in range(_HINT_THREADS)
        ]
        self._hints.update(hints)
        for hint in hints:
            hint.add_done_callback(self._hints.discard)
        return hints

    def in_the_background(self, work: Callable[..., T], *arguments: object) -> Awaitable[T]:
        """With no deadline, and on no thread that anything but this disk needs."""
        return asyncio.wrap_future(self._readers.submit(work, *arguments))

    async def on_a_thread(self, work: Callable[[], T], if_unwanted: _IfUnwanted[T] = None) -> T:
        """Raises ``TimeoutError`` if the disk hangs, at once if enough reads hang already."""
        if len(self._hung) >= (1 if self.has_stand_in else _READER_THREADS // 2):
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

    def count_error(self) -> None:
        self.errors += 1
        self._counters.disk_errors += 1

    def note_error(self, error: BaseException) -> None:
        self.count_error()
        self._resting_until = time.monotonic() + _REST_AFTER_ERROR_S
        if not self._is_failing:
            self._is_failing = True
            log.warning("cache disk %d is failing, and takes no new blocks: %s", self.number, error)

    def note_write(self) -> None:
        """One has succeeded, here or in a worker."""
        if self._is_failing:
            self._is_failing = False
            log.warning("cache disk %d takes writes again", self.number)

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            deletions, self._deletions = self._deletions, []
            writes = self._batch = self._writes
            self._writes, self._is_deleting = deque(), bool(deletions)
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
            self._unlinked_bytes += self.space.charge(file.url, file.length)
            self._unlinked_files += 1
            self._busy_since = time.monotonic()
        self._is_deleting = False
        # These writes were promised the room of those files.
        blocker = next(iter(errors.values()), None)
        tried, written_bytes = [], 0
        while writes and written_bytes < _TURN_BYTES:
            try:
                write, stored = writes.popleft(), None
            except IndexError:
                break  # It was given up just now.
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
        if tried and not errors:
            self.note_write()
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
