"""Warm reads through the client, beside opening and reading the same objects as local files."""

import operator
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice, starmap
from pathlib import Path
from statistics import median
from typing import TypeVar

from benchmarks.harness import (
    Figure,
    Rig,
    Workload,
    WrongBytesError,
    argument_parser,
    at_most,
    like_s3,
    realistic_rig,
    report,
)
from benchmarks.peers.costs import Family
from cacheproxy import Client
from cacheproxy._demo.processes import DaemonProcess

T = TypeVar("T")

OBJECT_BYTES = 110_000
BATCH_OBJECTS = 200
STREAM_BATCH_OBJECTS = 4
SHARD_BYTES, RANGE_BYTES = 64 * 10**6, 4000
LOCAL = "local files"

# Reads the objects of one round, and gives them in batches.
Way = Callable[[list[str]], Iterable[list[bytes]]]


def figures(objects: int, rounds: int, epochs: int) -> Iterator[Figure]:
    with realistic_rig(like_s3(latency_s=0)) as rig, rig.daemon() as daemon:
        workload = rig.workload(objects, OBJECT_BYTES)
        direct, http = Client(daemon.url, direct=True), Client(daemon.url, direct=False)
        paths = _save(http.stream(workload.urls), rig.scratch / "local")

        def local(urls: list[str]) -> Iterator[bytes]:
            for url in urls:
                with open(paths[url], "rb") as file:
                    yield file.read()

        def in_batches(read: Callable[[list[str]], list[bytes]]) -> Way:
            return lambda urls: map(read, _batches(urls, BATCH_OBJECTS))

        def streamed(client: Client) -> Way:
            return lambda urls: _batches(
                (body for _, body in client.stream(urls)), STREAM_BATCH_OBJECTS
            )

        ways = {
            LOCAL: in_batches(lambda urls: list(local(urls))),
            "direct": in_batches(direct.read_many),
            "HTTP alone": in_batches(http.read_many),
        }
        targets = {"direct": 1.1, "HTTP alone": 1.6}
        yield from _compare("read_many", ways, targets, daemon, workload, rounds, range(1))

        ways = {
            LOCAL: lambda urls: _batches(local(urls), STREAM_BATCH_OBJECTS),
            "direct": streamed(direct),
            "HTTP alone": streamed(http),
        }
        # Each stream is a new job, which posts its order and rechecks every object at the origin.
        # Its first epoch pays for that.
        for name, timed, targets in (
            (f"stream, epochs 2 to {epochs}", range(1, epochs), {"direct": 1.5}),
            (f"new stream of {epochs} epochs", range(epochs), {"direct": 1.2}),
            ("new stream of 1 epoch", range(1), {}),
        ):
            yield from _compare(name, ways, targets, daemon, workload, rounds // 2, timed)

        yield from _ranges(rig, direct, objects, rounds)


def _ranges(rig: Rig, client: Client, count: int, rounds: int) -> Iterator[Figure]:
    """One call for each range of a large object, with no job and no file kept open."""
    shards = rig.workload(4, SHARD_BYTES, "shards/")
    paths = _save(client.stream(shards.urls), rig.scratch / "shards")

    def local(url: str, start: int, end: int) -> bytes:
        with open(paths[url], "rb", buffering=0) as file:
            file.seek(start)
            return file.read(end - start)

    ways = {LOCAL: local, "direct": client.read}
    elapsed_s: dict[str, list[float]] = {label: [] for label in ways}
    chance = random.Random(0)
    for turn in range(rounds):
        starts = chance.sample(range(SHARD_BYTES - RANGE_BYTES), count)
        entries = [(chance.choice(shards.urls), at, at + RANGE_BYTES) for at in starts]
        expected = [shards.contents[url].read(start, end) for url, start, end in entries]
        for label in reversed(ways) if turn % 2 else ways:
            read, started = ways[label], time.perf_counter()
            is_right = all(map(operator.eq, starmap(read, entries), expected))
            elapsed_s[label].append(time.perf_counter() - started)
            if not is_right:
                raise WrongBytesError(f"a range, {label}")
    name = f"read of a {RANGE_BYTES // 1000} KB range"
    for label, times_s in elapsed_s.items():
        yield Figure(f"{name}, {label}: time", median(times_s) / count * 1e6, "µs")
    ratio = median(map(operator.truediv, elapsed_s["direct"], elapsed_s[LOCAL]))
    yield Figure(f"{name}, direct: against {LOCAL}", ratio, "x", at_most(5))


def _compare(
    name: str,
    ways: Mapping[str, Way],
    targets: Mapping[str, float],
    daemon: DaemonProcess,
    workload: Workload,
    rounds: int,
    timed_epochs: range,
) -> Iterator[Figure]:
    """The ways take turns, and each ratio is the median of those within a round."""
    for way in ways.values():
        urls = workload.shuffled(0)
        workload.check_all(urls, (("", body) for body in chain.from_iterable(way(urls))))
    elapsed_s: dict[str, list[float]] = {label: [] for label in ways}
    daemon_cpu_s = dict.fromkeys(ways, 0.0)
    family = Family([daemon.pid])
    labels, epochs = list(ways), timed_epochs.stop
    count = len(timed_epochs) * len(workload.urls)
    for turn in range(rounds := max(1, rounds)):
        urls = [url for epoch in range(epochs) for url in workload.shuffled(turn * epochs + epoch)]
        first = turn % len(labels)
        for label in labels[first:] + labels[:first]:
            cpu_s = family.cpu_s()
            batches = iter(ways[label](urls))
            untimed = len(urls) - count
            while untimed > 0:
                untimed -= len(next(batches))
            started = time.perf_counter()
            size = sum(sum(map(len, batch)) for batch in batches)
            elapsed_s[label].append(time.perf_counter() - started)
            if size != (count + untimed) * OBJECT_BYTES:
                raise RuntimeError(f"{name}, {label} gave {size} bytes for {count} objects")
            daemon.status()  # What the daemon does after its last answer is this way's cost.
            daemon_cpu_s[label] += family.cpu_s() - cpu_s
    for label, times_s in elapsed_s.items():
        yield Figure(f"{name}, {label}: time an object", median(times_s) / count * 1e6, "µs")
        if label != LOCAL:
            cpu_s = daemon_cpu_s[label] / rounds / len(urls)
            yield Figure(f"{name}, {label}: daemon CPU an object", cpu_s * 1e6, "µs")
            ratio = median(a / b for a, b in zip(times_s, elapsed_s[LOCAL], strict=True))
            target = at_most(targets[label]) if label in targets else None
            yield Figure(f"{name}, {label}: against {LOCAL}", ratio, "x", target)


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def _save(objects: Iterable[tuple[str, bytes]], folder: Path) -> dict[str, str]:
    folder.mkdir()
    paths = {}
    for number, (url, body) in enumerate(objects):
        paths[url] = str(folder / f"{number:07}.bin")
        Path(paths[url]).write_bytes(body)
    return paths


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--objects", type=int, default=4000, help="in the dataset")
    parser.add_argument("--rounds", type=int, default=15, help="of read_many; streams get half")
    parser.add_argument("--epochs", type=int, default=4, help="of the longer stream")
    args = parser.parse_args()
    if args.epochs < 2 or min(args.objects, args.rounds) < 1:
        parser.error("--epochs must be at least 2, and --objects and --rounds at least 1")
    title = f"{args.objects:,} objects of {OBJECT_BYTES // 1000} KB, all in the page cache"
    return report(title, figures(args.objects, args.rounds, args.epochs), as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
