"""Datasets larger than the cache, several jobs, large objects, and loaders that post nothing."""

import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import starmap
from pathlib import Path

from benchmarks.harness import (
    Figure,
    Workload,
    argument_parser,
    at_least,
    at_most,
    realistic_rig,
    report,
    simulated_rig,
    under,
)
from cacheproxy import Client
from cacheproxy._demo import plain_http
from cacheproxy._demo.bucket import Behaviour
from cacheproxy._protocol.urls import parse_url, path_of

OBJECT_BYTES = 110_000
ORIGIN = Behaviour(latency_s=0.1)


def half_cache() -> Iterator[Figure]:
    objects = 8000
    cap_bytes = objects * OBJECT_BYTES // 2
    for eviction, ranks in (("planned", 1), ("planned", 8), ("lru", 1), ("lru", 8)):
        flags = (f"--cache-size={cap_bytes}B", f"--eviction={eviction}")
        with simulated_rig("s3", ORIGIN) as rig, rig.daemon(*flags) as daemon:
            workload = rig.workload(objects, OBJECT_BYTES)
            with _watching_du(rig.cache_dir) as samples:
                for epoch in range(3):
                    order = workload.shuffled(epoch)
                    orders = [order[rank::ranks] for rank in range(ranks)]
                    last = rig.measure(daemon, partial(_side_by_side, daemon.url, workload, orders))
        name = f"half cache, {eviction}, {ranks} ranks"
        refetched = 100 * last.origin.sent_bytes / workload.size_bytes
        target = at_most(58) if eviction == "planned" else None
        yield Figure(f"{name}: third epoch refetches", refetched, "%", target)
        peak = 100 * max(samples) / cap_bytes
        yield Figure(f"{name}: peak du, of the cap", peak, "%", at_most(100))


def paced_trainer() -> Iterator[Figure]:
    objects, batch, per_s = 8000, 40, 400
    flag = f"--cache-size={objects * OBJECT_BYTES // 4}B"
    with simulated_rig("s3", ORIGIN) as rig, rig.daemon(flag) as daemon:
        workload = rig.workload(objects, OBJECT_BYTES)
        order = workload.shuffled(0) + workload.shuffled(1)
        with Client(daemon.url) as client, client.prefetch(order, paced=True) as job:
            client.read_many(order[:batch], job=job)
            waited_before_s = daemon.status()["jobs"][0]["waited_s"]
            reading_s, began_at = 0.0, time.perf_counter()
            for number, start in enumerate(range(batch, len(order), batch), 1):
                time.sleep(max(0.0, began_at + number * batch / per_s - time.perf_counter()))
                urls, asked_at = order[start : start + batch], time.perf_counter()
                bodies = client.read_many(urls, job=job)
                reading_s += time.perf_counter() - asked_at
                workload.check_all(urls, zip(urls, bodies, strict=True))
            elapsed_s = time.perf_counter() - began_at
            waited_s = daemon.status()["jobs"][0]["waited_s"] - waited_before_s
    yield Figure("paced trainer: objects a second", (len(order) - batch) / elapsed_s)
    yield Figure("paced trainer: waits for the origin", 100 * waited_s / elapsed_s, "%", under(2))
    yield Figure("paced trainer: in read calls, copying too", 100 * reading_s / elapsed_s, "%")


def four_jobs() -> Iterator[Figure]:
    with simulated_rig("s3", ORIGIN) as rig, rig.daemon("--cache-size=1GB") as daemon:
        workload = rig.workload(4000, OBJECT_BYTES)
        orders = [workload.shuffled(job) for job in range(4)]
        cost = rig.measure(daemon, lambda: _side_by_side(daemon.url, workload, orders))
    times = cost.origin.sent_bytes / workload.size_bytes
    yield Figure("four jobs: times that the dataset is fetched", times, "x", at_most(1.01))
    yield Figure("four jobs: requests an object", sum(cost.origin.requests.values()) / 4000)


def requests() -> Iterator[Figure]:
    with realistic_rig() as rig, rig.daemon("--cache-size=3GB") as daemon:
        client = Client(daemon.url)

        def count(work: Callable[[], object]) -> int:
            return sum(rig.measure(daemon, work).origin.requests.values())

        def open_each() -> None:
            for url in small.urls:
                with client.open(url) as file:
                    small.check(url, file.read())

        # The first use of a bucket may ask about the bucket itself.
        client.read(rig.workload(1, 1, "first/").urls[0])
        for size_bytes in (OBJECT_BYTES, 10**6):
            small = rig.workload(10, size_bytes, f"{size_bytes}/")
            name = f"cold open().read() of {size_bytes // 1000:,} KB: origin requests"
            yield Figure(name, count(open_each) / len(small.urls), "", at_most(1))

        ways = {
            "one at a time": lambda entries: starmap(client.read, entries),
            "shuffled, in a manifest": lambda entries: (body for _, body in client.stream(entries)),
        }
        for number, (label, read) in enumerate(ways.items()):
            events = rig.workload(1, 43 * 10**6, f"events-{number}/")
            total = count(partial(_in_ranges, read, events, is_shuffled=bool(number)))
            yield Figure(f"43 MB in 16 KB ranges, {label}: origin requests", total, "", at_most(20))


def large_objects() -> Iterator[Figure]:
    with simulated_rig("s3", ORIGIN) as rig, rig.daemon("--cache-size=3GB") as daemon:
        client = Client(daemon.url)
        table = rig.workload(1, 10**9, "table/")
        rig.bucket.reset_counts()
        client.read(table.urls[0], start=table.size_bytes - 8)
        while daemon.status()["cache"]["fills"]:
            time.sleep(0.05)
        fetched = rig.bucket.counts().sent_bytes / 2**20
        yield Figure("last 8 bytes of 1 GB: fetched", fetched, "MiB", at_most(9))

        rig.bucket.behave(Behaviour(latency_s=0.1, connection_bytes_per_s=20e6))
        sample, shard = rig.workload(1, 10**8, "sample/"), rig.workload(1, 10**9, "shard/")
        one_stream_s = 10 * rig.direct_s_each(sample)
        elapsed_s = rig.measure(daemon, lambda: _download(daemon.url, shard)).elapsed_s
        yield Figure("cold 1 GB: one stream, scaled from 100 MB", one_stream_s, "s")
        yield Figure("cold 1 GB: speed-up", one_stream_s / elapsed_s, "x", at_least(8))


def no_manifest() -> Iterator[Figure]:
    ttl_s = 20
    with simulated_rig("s3", ORIGIN) as rig, rig.daemon(f"--ttl={ttl_s}s") as daemon:
        workload = rig.workload(5000, OBJECT_BYTES)
        with Client(daemon.url) as client, client.prefetch(workload.urls) as job:
            job.wait()
        time.sleep(ttl_s)
        urls = workload.shuffled(0)
        cost = rig.measure(
            daemon, lambda: workload.check_all(urls, plain_http.from_daemon(daemon.url, urls))
        )
    per_100 = 100 * sum(cost.origin.requests.values()) / len(urls)
    yield Figure("no manifest, TTL run out: requests for 100 reads", per_100, "", at_most(1))


def _side_by_side(daemon_url: str, workload: Workload, orders: list[list[str]]) -> None:
    """Stream each order as a job of its own."""
    with Client(daemon_url) as client, ThreadPoolExecutor(len(orders)) as pool:
        list(pool.map(lambda order: workload.check_all(order, client.stream(order)), orders))


def _in_ranges(
    read: Callable[[list], Iterable[bytes]], workload: Workload, is_shuffled: bool
) -> None:
    (url,) = workload.urls
    entries = [(url, at, at + 16_000) for at in range(0, workload.size_bytes, 16_000)]
    if is_shuffled:
        random.Random(0).shuffle(entries)
    workload.check(
        url, b"".join(body for _, body in sorted(zip(entries, read(entries), strict=True)))
    )


def _download(daemon_url: str, workload: Workload) -> None:
    (url,) = workload.urls
    connection = HTTPConnection(daemon_url.removeprefix("http://"), timeout=120)
    connection.request("GET", path_of(parse_url(url)))
    workload.check_file(url, connection.getresponse())
    connection.close()


@contextmanager
def _watching_du(folder: Path) -> Iterator[list[int]]:
    """``du`` counts as it walks, so under churn it can see both a victim and its successor."""
    samples: list[int] = []
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(0.5):
            done = subprocess.run(["du", "-sB1", folder], capture_output=True, check=False)
            samples.append(int(done.stdout.split()[0]))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()


def main() -> int:
    parts = {
        part.__name__: part
        for part in (half_cache, paced_trainer, four_jobs, requests, large_objects, no_manifest)
    }
    parser = argument_parser(__doc__)
    parser.add_argument("--part", choices=parts, action="append", help="only this part")
    args = parser.parse_args()
    figures = (figure for name in args.part or parts for figure in parts[name]())
    return report("Planning, behind 100 ms", figures, as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
