"""Shared paths beside local files, and the commands that go through a large cache."""

import os
import shutil
import subprocess
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy
import torch
from PIL import Image
from torch.utils import data

import cacheproxy
from benchmarks.harness import (
    Figure,
    WrongBytesError,
    argument_parser,
    at_most,
    report,
    simulated_rig,
)
from benchmarks.harness.rig import child_settings
from benchmarks.prefilled import CACHE_BYTES, Prefilled
from cacheproxy._client import holds, shared
from cacheproxy._demo.images import write_jpegs
from cacheproxy._demo.processes import DaemonProcess
from cacheproxy.torch import NoManifestWarning, prefetched

PROCESSES = 8
JPEG_BYTES = 110_000
BATCH_SAMPLES = 64


def decoded(path: Path) -> int:
    with Image.open(path) as image:
        return zlib.crc32(image.convert("RGB").resize((8, 8), Image.Resampling.NEAREST).tobytes())


def undecoded(path: Path) -> int:
    with open(path, "rb") as file:
        return len(file.read())


class Photos(data.Dataset):
    def __init__(self, root: Path, load: Callable[[Path], int]) -> None:
        self.paths = sorted(root.glob("*/*.jpg"))
        self.load = load

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> int:
        return self.load(self.paths[index])


def small_files(count: int, rounds: int) -> Iterator[Figure]:
    with simulated_rig("s3") as rig, rig.daemon() as daemon:
        local = rig.scratch / "local"
        files = write_jpegs(local, count, JPEG_BYTES)
        rig.bucket.put_files({f"train/{file.relative_to(local)}": file for file in files})
        root = cacheproxy.Path(rig.bucket.url("train"), client=cacheproxy.Client(daemon.url))
        for name, load, workers, wrap in (
            ("Pillow", decoded, 0, prefetched),
            ("Pillow, 2 workers", decoded, 2, prefetched),
            ("Pillow, not prefetched", decoded, 0, lambda dataset: dataset),
            ("open and read, no decoding", undecoded, 0, prefetched),
        ):
            ours, theirs = (
                partial(_epoch, data.DataLoader(it, BATCH_SAMPLES, True, num_workers=workers))
                for it in (wrap(Photos(root, load)), Photos(local, load))
            )
            with warnings.catch_warnings(action="ignore", category=NoManifestWarning):
                ours_s, local_s = _in_turns(ours, theirs, rounds, partial(_let_go, daemon))
            label = f"warm epoch, {name}"
            yield Figure(f"{label}: a local sample", median(local_s) / count * 1e6, "µs")
            yield Figure(
                f"{label}: against local files", _ratio(ours_s, local_s), "x", at_most(1.3)
            )


def large_file(size: int, rounds: int) -> Iterator[Figure]:
    with simulated_rig("s3") as rig, rig.daemon(f"--cache-size={2 * size}B") as daemon:
        workload = rig.workload(1, size)
        (url,), client = workload.urls, cacheproxy.Client(daemon.url)
        started = time.perf_counter()
        with ProcessPoolExecutor(PROCESSES, get_context("fork")) as pool:
            seen = set(pool.map(partial(_map_shared, client), [url] * PROCESSES))
        label = f"{PROCESSES} processes map one cold object"
        yield Figure(f"{label}: time", time.perf_counter() - started, "s")
        yield Figure(f"{label}: distinct files", len(seen), "", at_most(1))
        fetched = daemon.metrics().total("cacheproxy_origin_fetched_bytes_total")
        yield Figure(f"{label}: fetched, against its size", fetched / size, "x", at_most(1.01))
        usage = subprocess.check_output(["du", "-sB1", rig.cache_dir]).split()[0]
        yield Figure(
            f"{label}: on the disk, against its size", int(usage) / size, "x", at_most(1.05)
        )

        local = rig.scratch / "local.bin"
        with client.local_path(url, shared=True) as path, open(path, "rb") as file:
            workload.check_file(url, file)
            file.seek(0)
            with open(local, "wb") as copy:
                shutil.copyfileobj(file, copy, 4 * 2**20)
        os.sync()
        written = _written_bytes(daemon.pid) + _written_bytes(os.getpid())
        ours = lambda _: _map_shared(client, url)[1]  # noqa: E731
        ours_s, local_s = _in_turns(ours, lambda _: _sum_of(local), 5 * rounds)
        written = _written_bytes(daemon.pid) + _written_bytes(os.getpid()) - written
        yield Figure("later paths: written, against its size", written / size, "x", at_most(0.01))
        name = "a later path, got, read and let go: against a local file"
        yield Figure(name, _ratio(ours_s, local_s), "x")
        with client.local_path(url, shared=True) as path:
            times_s = _in_turns(lambda _: _sum_of(path), lambda _: _sum_of(local), 5 * rounds)
        yield Figure("the read alone: against a local file", _ratio(*times_s), "x", at_most(1.1))


def commands(count: int) -> Iterator[Figure]:
    with simulated_rig("s3") as rig:
        for step in Prefilled(rig.cache_dir, rig.bucket.endpoint, count).steps():
            step()
        with rig.daemon(f"--cache-size={CACHE_BYTES}B", f"--max-blocks={2 * count}") as daemon:
            while daemon.status()["cache"]["loading"]:
                time.sleep(0.1)
            env = {**os.environ, **child_settings(None), "CACHEPROXY_URL": daemon.url}
            for command in (["du"], ["ls", "--cached"], ["evict", "--all"]):
                Path(f"/proc/{daemon.pid}/clear_refs").write_text("5")  # Resets the peak.
                before, started = daemon.rss_bytes(), time.perf_counter()
                arguments = [sys.executable, "-m", "cacheproxy", *command, "--json"]
                subprocess.run(arguments, env=env, stdout=subprocess.DEVNULL, check=True)
                label = f"{' '.join(command)} of {count:,} objects"
                yield Figure(f"{label}: time", time.perf_counter() - started, "s")
                grown_mb = (daemon.peak_rss_bytes() - before) / 1e6
                yield Figure(f"{label}: the daemon's further memory", grown_mb, "MB", at_most(32))


def _epoch(loader: data.DataLoader, seed: int) -> list[int]:
    torch.manual_seed(seed)
    return torch.cat(list(loader)).tolist()


def _let_go(daemon: DaemonProcess) -> None:
    """An epoch here is so short that it would find the last one's links, as no real one does."""
    for holder in shared._holders.values():
        holds.release(f"{holder.route}/hold")
    shared._holders.clear()
    while daemon.status()["cache"]["held_paths"]:
        time.sleep(0.01)
    time.sleep(0.1)


def _in_turns(
    ours: Callable[[int], object],
    local: Callable[[int], object],
    rounds: int,
    between: Callable[[], None] = lambda: None,
) -> tuple[list[float], list[float]]:
    """The times of each. A first round warms both, and is left out."""
    elapsed_s: dict[object, list[float]] = {ours: [], local: []}
    for turn in range(rounds + 1):
        results = []
        for way in (ours, local) if turn % 2 else (local, ours):
            started = time.perf_counter()
            results.append(way(turn))
            elapsed_s[way].append(time.perf_counter() - started)
            between()
        if results[0] != results[1]:
            raise WrongBytesError("the paths and the local files gave different results")
    return elapsed_s[ours][1:], elapsed_s[local][1:]


def _ratio(ours_s: list[float], local_s: list[float]) -> float:
    return median(a / b for a, b in zip(ours_s, local_s, strict=True))


def _map_shared(client: cacheproxy.Client, url: str) -> tuple[int, int]:
    with client.local_path(url, shared=True) as path:
        return os.stat(path).st_ino, _sum_of(path)


def _sum_of(path: str | Path) -> int:
    return int(numpy.memmap(path, "u8", "r").sum())


def _written_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/io").read_text().partition("wchar:")[2].split()[0])


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--objects", type=int, default=1000, help="JPEGs in the dataset")
    parser.add_argument("--megabytes", type=int, default=2000, help="of the large object")
    parser.add_argument("--cached", type=int, default=200_000, help="objects, for the commands")
    parser.add_argument("--rounds", type=int, default=3, help="of each comparison")
    parts = {
        "large": lambda: large_file(args.megabytes * 10**6, args.rounds),
        "small": lambda: small_files(args.objects, args.rounds),
        "commands": lambda: commands(args.cached),
    }
    parser.add_argument("--part", choices=parts, action="append", help="default: all")
    args = parser.parse_args()
    figures = (figure for name in args.part or parts for figure in parts[name]())
    return report("Shared paths, in the page cache", figures, as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
