"""What the readers share."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import google_crc32c

from benchmarks.peers.readers.accelerator import Accelerator
from benchmarks.peers.readers.messages import Dataset, Delivered, Item, Pass, Setup

T = TypeVar("T")
U = TypeVar("U")

# For each item in order, the pieces of its body.
Bodies = Generator[Iterable[bytes], None, None]

PIECE_BYTES = 2**20
# For the peers that have such a setting: their defaults of a minute would lose to any fault.
READ_TIMEOUT_S = 1
ATTEMPTS = 5
_BATCH = 32
# So that one slow object does not leave the other threads idle at once.
_QUEUED_A_THREAD = 16


class Tally:
    """Checks and times what a pass delivers, from now on."""

    def __init__(self, dataset: Dataset, work: Pass) -> None:
        self._dataset, self._work = dataset, work
        self._ends_s: list[float] = []
        self._waits_s: list[float] = []
        self._read_bytes = 0
        self._first_piece_s: float | None = None
        self.started = time.perf_counter()

    def first_piece(self, now: float) -> None:
        """Of a large object, one piece holds a batch."""
        if self._first_piece_s is None:
            self._first_piece_s = now - self.started

    def add(
        self, item: Item, crc32c: int, length: int, now: float, waited_s: float | None = None
    ) -> bool:
        """Count an object, and say whether the pass is over."""
        if crc32c != item.crc32c or length != item.end - item.start:
            raise ValueError(f"wrong bytes for {self._dataset.key(item.number)}")
        end_s = now - self.started
        if waited_s is None:
            waited_s = end_s - (self._ends_s[-1] if self._ends_s else 0.0)
        self._ends_s.append(end_s)
        self._waits_s.append(waited_s)
        self._read_bytes += length
        count = len(self._ends_s)
        if end_s > self._work.limit_s and (count >= _BATCH or self._dataset.is_streamed):
            return True
        return count == len(self._work.items)

    def delivered(self) -> Delivered:
        first_s = self._first_piece_s or self._ends_s[:_BATCH][-1]
        return Delivered(self._read_bytes, first_s, self._ends_s, self._waits_s)


class BaseReader:
    """Reads small objects and ranges on threads, and large objects one after another."""

    dataset: Dataset

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def open(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def prepare(self, work: Pass) -> None:
        """What a trainer has done before its epoch begins."""

    def deliver(self, work: Pass) -> Delivered:
        """Take the objects in order, as a trainer would, and check every byte."""
        accelerator = work.step and Accelerator(work.step)
        is_streamed, tally = self.dataset.is_streamed, Tally(self.dataset, work)
        asked = tally.started
        with contextlib.closing(self.read(work)) as bodies:
            for item, pieces in zip(work.items, bodies, strict=True):
                crc = length = 0
                waited_s = 0.0
                for piece in pieces:
                    waited_s += time.perf_counter() - asked
                    crc, length = google_crc32c.extend(crc, piece), length + len(piece)
                    asked = time.perf_counter()
                    if is_streamed:
                        tally.first_piece(asked)
                is_over = tally.add(item, crc, length, asked, waited_s)
                if accelerator and (room_at := accelerator.take(asked)) > asked:
                    time.sleep(room_at - asked)
                # An accelerator's first step shows nothing of the reader's pace.
                if is_over and (not accelerator or accelerator.steps > 1):
                    break
                asked = time.perf_counter()
        return tally.delivered()._replace(busy_share=accelerator.busy_share() if accelerator else 0)

    def read(self, work: Pass) -> Bodies:
        if self.dataset.is_streamed:
            for item in work.items:
                yield self.pieces(item)
        else:
            yield from self.read_small(work)

    def read_small(self, work: Pass) -> Bodies:
        threads = 1 if work.is_hot else self.setup.threads
        yield from in_order(lambda item: (retried(self.fetch, item),), work.items, threads)

    def fetch(self, item: Item) -> bytes:
        raise NotImplementedError

    def pieces(self, item: Item) -> Iterable[bytes]:
        raise NotImplementedError


def pieces_of(file: Any) -> Iterator[bytes]:
    with file:
        while piece := file.read(PIECE_BYTES):
            yield piece


def retried(call: Callable[[T], U], argument: T) -> U:
    """The loop that a user writes around a library that gives up on a body cut short."""
    for _ in range(ATTEMPTS - 1):
        try:
            return call(argument)
        except Exception:
            continue
    return call(argument)


def in_order(
    call: Callable[[T], U], arguments: Iterable[T], threads: int, queued: int = _QUEUED_A_THREAD
) -> Iterator[U]:
    """``map`` on threads, a bounded way ahead of its consumer."""
    if threads == 1:
        yield from map(call, arguments)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        submitted = (pool.submit(call, argument) for argument in arguments)
        ahead = deque(itertools.islice(submitted, threads * queued))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(submitted, 1))
    finally:
        pool.shutdown(cancel_futures=True)
