"""A manifest of a million keys, and a cache of as many objects."""

import contextlib
import http.client
import itertools
import multiprocessing
import random
import shutil
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import (
    Figure,
    Rig,
    WrongBytesError,
    argument_parser,
    at_most,
    report,
    simulated_rig,
    under,
)
from benchmarks.prefilled import CACHE_BYTES, Prefilled, content_of, key_of, url_of
from cacheproxy import Client
from cacheproxy._demo.bucket import Behaviour
from cacheproxy._demo.processes import DaemonProcess, daemon_process
from cacheproxy._protocol.urls import parse_url, path_of

COUNT = 1_000_000
ROUNDS = 3
# More than a paced job fetches ahead of a reader who has not begun.
_FIRST_LEAD = 6000
_HIT_ROUNDS = 10
_HITS_A_ROUND = 500
_TRIMMED_WITHIN_S = 11
_FLAGS = (f"--cache-size={CACHE_BYTES}", "--immutable=s3://data/")


def manifest(count: int) -> Iterator[Figure]:
    ratios, idle_s, loading_s, longest_s, posted_s, peaks = [], [], [], [], [], []
    with simulated_rig("s3", Behaviour(latency_s=0.1)) as rig, _processes() as pool:
        # Outside the manifest, or a read would wait for its new job's recheck and be no hit.
        hot = range(count, count + 100)
        rig.bucket.put_synthetic({key_of(n): content_of(n) for n in [*range(_FIRST_LEAD), *hot]})
        for _ in range(ROUNDS):
            with rig.daemon(*_FLAGS) as daemon, Client(daemon.url) as client:
                client.read_many(map(url_of, hot))
                pool.submit(url_of, 0).result()  # Its start is no part of the load.
                idle = _hits(daemon, [*hot] * 30)
                posted = pool.submit(_post, daemon.url, count)
                while_it_loads = itertools.takewhile(
                    lambda _, posted=posted: not posted.done(), itertools.cycle(hot)
                )
                loading = _hits(daemon, while_it_loads)
                posted_s.append(posted.result())
                peaks.append(daemon.peak_rss_bytes())
            shutil.rmtree(rig.cache_dir)
            idle_s.append(_p99(idle))
            loading_s.append(_p99(loading))
            longest_s.append(max(loading))
            ratios.append(loading_s[-1] / idle_s[-1])

    label, median = f"manifest of {count:,} keys", statistics.median
    yield Figure(f"{label}: time to post", median(posted_s), "s")
    yield Figure(f"{label}: daemon's peak memory", max(peaks) / 1e6, "MB", under(400))
    yield Figure(f"{label}: a hit's p99, idle", median(idle_s) * 1e3, "ms")
    yield Figure(f"{label}: a hit's p99 while it loads", median(loading_s) * 1e3, "ms")
    yield Figure(f"{label}: the slowest hit while it loads", max(longest_s) * 1e3, "ms")
    yield Figure(f"{label}: p99 while it loads, to idle", median(ratios), "x", at_most(10))


def _post(daemon_url: str, count: int) -> float:
    """Runs in another process, so that it cannot hold up the one that times the hits."""
    started = time.perf_counter()
    with Client(daemon_url) as client:
        total = client.prefetch(map(url_of, range(count)), paced=True).status().total
    if total != count:
        raise RuntimeError(f"the daemon took {total} of {count} keys")
    return time.perf_counter() - started


def objects(count: int) -> Iterator[Figure]:
    label = f"{count:,} cached objects"
    with simulated_rig("s3") as rig, _processes() as pool:
        empty, tenth, full = (
            Prefilled(rig.scratch / f"cache-{n}", rig.bucket.endpoint, n)
            for n in (0, count // 10, count)
        )
        started = time.perf_counter()
        for step in [pool.submit(step) for cache in (full, tenth) for step in cache.steps()]:
            step.result()
        yield Figure(f"{label}: time to build the folders", time.perf_counter() - started, "s")

        # All that the bucket holds, so every other read is a hit or a failure.
        rig.bucket.put_synthetic({key_of(0): content_of(0)})
        first_s: dict[Prefilled, list[float]] = {empty: [], full: []}
        for number in range(ROUNDS):
            shutil.rmtree(empty.path, ignore_errors=True)
            first_s[empty].append(_first_read_s(rig, empty.path, 0))
            full.mark_stopped_cleanly()
            # The oldest rows are the last to be loaded.
            first_s[full].append(_first_read_s(rig, full.path, 1 + number))
        empty_s, full_s = map(statistics.median, first_s.values())
        yield Figure("empty cache: from the start to the first read", empty_s, "s")
        yield Figure(f"{label}: from the start to the first hit", full_s, "s")
        yield Figure(f"{label}: that, to an empty cache's", full_s / empty_s, "x", at_most(2))

        full.mark_stopped_cleanly()
        yield from _loaded(rig, tenth, full, label)
        for removal in [pool.submit(shutil.rmtree, shard) for shard in full.shards()]:
            removal.result()


def _loaded(rig: Rig, tenth: Prefilled, full: Prefilled, label: str) -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        daemons = {}
        for cache in (tenth, full):
            daemon = daemons[cache] = stack.enter_context(_daemon(rig, cache.path))
            started = time.perf_counter()
            while (usage := daemon.status()["cache"])["loading"]:
                time.sleep(0.05)
            if usage["objects"] != cache.count:
                raise RuntimeError(f"the daemon found {usage['objects']} of {cache.count} objects")
        load_s = (time.perf_counter() - started) / full.count * 1e6
        yield Figure(f"{label}: loading the index, for a million", load_s, "s", at_most(2))
        each = _bytes_for_each_further(daemons)
        yield Figure(f"{label}: memory for each further object", each, "B", at_most(120))

        # No object is read twice, since the first read after a start also verifies its file.
        hits = min(_HIT_ROUNDS * _HITS_A_ROUND, tenth.count)
        samples = {cache: random.Random(0).sample(range(cache.count), hits) for cache in daemons}
        took_s: dict[Prefilled, list[float]] = {tenth: [], full: []}
        for number in range(_HIT_ROUNDS):
            for cache, daemon in daemons.items():
                took_s[cache] += _hits(daemon, samples[cache][number::_HIT_ROUNDS])
        tenth_s, full_s = map(statistics.median, took_s.values())
        yield Figure(f"{tenth.count:,} cached objects: a hit, median", tenth_s * 1e6, "µs")
        yield Figure(f"{label}: a hit, median", full_s * 1e6, "µs")
        yield Figure(f"{label}: a hit, to that at a tenth", full_s / tenth_s, "x", at_most(1.2))
        with contextlib.ExitStack() as jobs:
            for cache, daemon in daemons.items():
                client = jobs.enter_context(Client(daemon.url))
                order = random.Random(0).sample(range(cache.count), cache.count)
                job = jobs.enter_context(client.prefetch(map(url_of, order), paced=True))
                if job.status().total != cache.count:
                    raise RuntimeError("the daemon did not take the whole manifest")
            each = _bytes_for_each_further(daemons)
        yield Figure(f"{label}: the same under a job that names them all", each, "B", at_most(120))
        yield Figure(f"{label}: daemon's peak memory", daemons[full].peak_rss_bytes() / 1e6, "MB")


def _bytes_for_each_further(daemons: dict[Prefilled, DaemonProcess]) -> float:
    """Once the daemons are idle, and have given back what they freed."""
    while True:
        cpu_s = sum(daemon.cpu_s() for daemon in daemons.values())
        time.sleep(_TRIMMED_WITHIN_S)
        if sum(daemon.cpu_s() for daemon in daemons.values()) - cpu_s < 0.2 * _TRIMMED_WITHIN_S:
            break
    (few, small), (many, large) = daemons.items()
    return (large.rss_bytes() - small.rss_bytes()) / (many.count - few.count)


def _first_read_s(rig: Rig, cache_dir: Path, number: int) -> float:
    started = time.perf_counter()
    with _daemon(rig, cache_dir) as daemon:
        _hits(daemon, [number])
        return time.perf_counter() - started


def _daemon(rig: Rig, cache_dir: Path) -> contextlib.AbstractContextManager[DaemonProcess]:
    return daemon_process(cache_dir, rig.bucket.endpoint, *_FLAGS, signed=True)


def _hits(daemon: DaemonProcess, numbers: Iterable[int]) -> list[float]:
    """GET these objects one at a time, check them, and return how long each took."""
    took_s = []
    address = daemon.url.removeprefix("http://")
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        for number in numbers:
            path = path_of(parse_url(url_of(number)))
            started = time.perf_counter()
            connection.request("GET", path)
            body = connection.getresponse().read()
            took_s.append(time.perf_counter() - started)
            if body != content_of(number).read():
                raise WrongBytesError(f"{url_of(number)}: {body[:200]!r}")
    return took_s


def _p99(values: list[float]) -> float:
    return sorted(values)[len(values) * 99 // 100]


def _processes() -> Executor:
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


def main() -> int:
    parts = {"manifest": manifest, "objects": objects}
    parser = argument_parser(__doc__)
    parser.add_argument("--part", choices=parts, help="only this part")
    parser.add_argument("--count", type=int, default=COUNT, help="default: %(default)s")
    args = parser.parse_args()
    if args.count < 1000:
        parser.error("--count must be at least 1000")
    chosen = [part for name, part in parts.items() if args.part in (None, name)]
    figures = (figure for part in chosen for figure in part(args.count))
    return report("Scale", figures, as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
