"""The soak's client processes. Each reads in one way, and checks every byte."""

import itertools
import multiprocessing
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks.soak import dataset
from benchmarks.soak.dataset import Piece, Versions, content_of, url_of
from cacheproxy import CacheProxyError, Client
from cacheproxy._demo import plain_http

_PAUSE_S = 0.05
_WRITE_EVERY_S = 1.0


class Counters:
    """One role's counts, in shared memory, so that they outlast its processes."""

    _NAMES = ("reads", "bytes", "writes", "wrong", "excused", "failed")

    def __init__(self) -> None:
        self._values = multiprocessing.RawArray("q", len(self._NAMES))

    def add(self, name: str, amount: int = 1) -> None:
        self._values[self._NAMES.index(name)] += amount

    def __getitem__(self, name: str) -> int:
        return self._values[self._NAMES.index(name)]


class Checker:
    """Judges reads that begin after it was made."""

    def __init__(self, versions: Versions, counters: Counters, numbers: list[int]) -> None:
        self._versions = versions
        self._counters = counters
        self._oldest = versions.oldest(numbers)

    def check(self, number: int, *pieces: Piece) -> None:
        allowed = self._versions.since(number, self._oldest[number])
        self._counters.add("reads")
        self._counters.add("bytes", sum(len(piece.body) for piece in pieces))
        if not dataset.is_one_version(number, allowed, pieces):
            self._counters.add("wrong")
            spans = [(piece.start, piece.end, len(piece.body)) for piece in pieces[:5]]
            print(f"WRONG: {url_of(number)} is no version in {allowed}: {spans}", file=sys.stderr)

    def note_failure(self, number: int, error: CacheProxyError) -> None:
        """Only a change or a corrupt body may fail a read, and then it must be retryable."""
        has_changed = len(self._versions.since(number, self._oldest[number])) > 1
        if error.retryable and (has_changed or number in dataset.CORRUPTED):
            self._counters.add("excused")
        else:
            self._counters.add("failed")
            print(f"FAILED: {url_of(number)}: {error!r}", file=sys.stderr)


class SoakClient:
    def __init__(
        self,
        address: str,
        versions: Versions,
        counters: Counters,
        is_paused: Callable[[], bool],
        seed: int,
    ) -> None:
        self._client = Client(address, reconnect_timeout=0)
        self._versions = versions
        self._counters = counters
        self._is_paused = is_paused
        self._chance = random.Random(seed)

    def train(self) -> None:
        """One job for the whole run. It keeps its objects fresh, so they are those that stay."""
        orders = (self._chance.sample(dataset.UNCHANGING, 3000) for _ in itertools.count())
        epochs = itertools.pairwise(orders)
        first = next(epochs)
        with self._client.prefetch(map(url_of, first[0]), paced=True, label="train") as job:
            for order, following in itertools.chain([first], epochs):
                job.next_epoch(map(url_of, following))
                for number in order:
                    with self._reading(number) as pieces:
                        pieces.append(Piece(self._client.read(url_of(number), job=job)))

    def stream(self) -> None:
        order = self._order(600)
        checker = self._checker(order)
        with self._client.stream([url_of(number) for number in order]) as stream:
            for number in order:
                self._keep_pace()
                try:
                    _, body = next(stream)
                except CacheProxyError as error:
                    checker.note_failure(number, error)
                    return
                checker.check(number, Piece(body))

    def read_many(self) -> None:
        order = self._order(480)
        with self._client.prefetch(map(url_of, order), paced=self._chance.random() < 0.7) as job:
            for at in range(0, len(order), 32):
                self._keep_pace()
                batch = order[at : at + 32]
                checker = self._checker(batch)
                bodies = self._client.read_many(map(url_of, batch), job=job, return_exceptions=True)
                for number, body in zip(batch, bodies, strict=True):
                    if isinstance(body, CacheProxyError):
                        checker.note_failure(number, body)
                    else:
                        checker.check(number, Piece(body))

    def open_and_ranges(self) -> None:
        order = self._chance.sample(dataset.LARGE, 2) + self._order(6)
        with self._client.prefetch(map(url_of, order[1:]), paced=True) as job:
            for number in order:
                url, size = url_of(number), content_of(number, 0).size
                with self._reading(number) as pieces, self._client.open(url, job=job) as file:
                    for start, end in self._spans(size):
                        file.seek(start)
                        pieces.append(Piece(file.read(end - start), start, end))
                for start, end in self._spans(size):
                    with self._reading(number) as pieces:
                        pieces.append(Piece(self._client.read(url, start, end), start, end))

    def plain_gets(self) -> None:
        """These name no job, and never try again."""
        order = self._order(200)
        with self._client.prefetch(map(url_of, order[:150]), paced=True):
            for number in itertools.chain(*zip(order, itertools.cycle(dataset.POLLED))):
                with self._reading(number) as pieces:
                    ((_, body),) = plain_http.from_daemon(self._client.url, [url_of(number)])
                    pieces.append(Piece(body))

    def write(self) -> None:
        # In turn, so that a killed process's last write has ended before its key's next one.
        number = dataset.WRITTEN[self._counters["writes"] % len(dataset.WRITTEN)]
        self._counters.add("writes")
        version = self._versions.announce(number)
        content = content_of(number, version)
        with self._client.open(url_of(number), "wb") as file:
            for start in range(0, content.size, 2**22):
                file.write(content.read(start, start + 2**22))
            # As a kill often finds it: with parts at the origin, and the rest to come.
            time.sleep(_WRITE_EVERY_S)
        self._versions.require(number, version)
        with self._reading(number) as pieces:
            pieces.append(Piece(self._client.read(url_of(number))))

    def _order(self, count: int) -> list[int]:
        """Any objects, with more than their share of those that change."""
        changing = self._chance.sample([*dataset.REPLACED, *dataset.WRITTEN], 1 + count // 50)
        order = changing + self._chance.sample(dataset.IN_JOBS, count - len(changing))
        return self._chance.sample(order, count)

    def _spans(self, size: int) -> list[tuple[int, int]]:
        starts = [self._chance.randrange(size) for _ in range(4)]
        return [(start, start + self._chance.choice([10, 70_000, 5_000_000])) for start in starts]

    def _checker(self, numbers: list[int]) -> Checker:
        return Checker(self._versions, self._counters, numbers)

    @contextmanager
    def _reading(self, number: int) -> Iterator[list[Piece]]:
        """All that is put in the list must be of one version."""
        self._keep_pace()
        checker, pieces = self._checker([number]), []
        try:
            yield pieces
        except CacheProxyError as error:
            checker.note_failure(number, error)
        if pieces:
            checker.check(number, *pieces)

    def _keep_pace(self) -> None:
        while self._is_paused() and _has_parent():
            time.sleep(_PAUSE_S)


ROLES = {
    "one long job": SoakClient.train,
    "stream": SoakClient.stream,
    "read_many": SoakClient.read_many,
    "open and ranges": SoakClient.open_and_ranges,
    "plain GETs": SoakClient.plain_gets,
    "its own writes": SoakClient.write,
}


def run(role: str, address: str, versions: Versions, counters: Counters, pause, seed: int) -> None:
    """Until it is killed. Any error that is not a read's ends the process, which fails the soak."""
    client = SoakClient(address, versions, counters, lambda: pause.value, seed)
    while _has_parent():
        ROLES[role](client)


def _has_parent() -> bool:
    return multiprocessing.parent_process().is_alive()
