"""Single warm GETs from the three servers, sent by the same plain client."""

import base64
import contextlib
import functools
import http.client
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import google_crc32c

from benchmarks.harness import Figure, Rig, WrongBytesError, at_least, at_most, simulated_rig
from benchmarks.peers import servers
from benchmarks.peers.arena import in_turn, write_files
from benchmarks.peers.costs import Family
from benchmarks.peers.readers.base import PIECE_BYTES
from benchmarks.peers.readers.messages import BUCKET, LARGE_BYTES, Dataset
from benchmarks.peers.workloads import SHARD_BYTES, SMALL_BYTES, TINY_BYTES
from cacheproxy._demo.bucket import Synthetic
from cacheproxy._protocol.urls import parse_url, path_of

PROGRAMS = ("nginx", "rclone", "wrk")
_SERVERS = {"cacheproxy": servers.cacheproxy, "nginx": servers.nginx, "rclone": servers.rclone}
_OBJECTS = 100
_CONNECTIONS = 8
_WRK_S = 2
_SHARD_READS = 4


class _Load(NamedTuple):
    gets: float
    gets_per_s: float
    p50_s: float
    p99_s: float
    cpu_s_each: float = 0.0


def figures(rounds: int, scale: float) -> Iterator[Figure]:
    small, tiny = Dataset("small/", _OBJECTS, SMALL_BYTES), Dataset("tiny/", _OBJECTS, TINY_BYTES)
    shard = Dataset("shard/", 1, max(LARGE_BYTES, round(SHARD_BYTES * scale)))
    with simulated_rig("s3") as rig, contextlib.ExitStack() as stack:
        running = {}
        for name, start in _SERVERS.items():
            site = servers.Site(rig.bucket.endpoint, rig.scratch / name)
            site.folder.mkdir()
            running[name] = stack.enter_context(start(site))
        for dataset in (small, tiny, shard):
            rig.workload(dataset.count, dataset.object_bytes, dataset.prefix)

        for label, dataset in (("110 KB", small), ("4 KB", tiny)):
            write_files(rig.scratch, dataset)
            wrk = functools.partial(_wrk, files=rig.scratch / dataset.prefix)
            yield from _small_figures(label, _compare(rig, running, dataset, wrk, rounds))
        loads = _compare(rig, running, shard, _download, rounds)

    for name, load in loads.items():
        yield Figure(f"warm 256 MB, {name}", load.gets_per_s * shard.object_bytes / 1e6, "MB/s")
        yield Figure(f"warm 256 MB, {name}'s CPU", load.cpu_s_each * 1e3, "ms")
    ratio = loads["cacheproxy"].gets_per_s / loads["nginx"].gets_per_s
    yield Figure("warm 256 MB, throughput to nginx's", ratio, "x", at_least(0.8))


def _small_figures(size: str, loads: dict[str, _Load]) -> Iterator[Figure]:
    label = f"warm GET of {size}"
    for name, load in loads.items():
        yield Figure(f"{label}, {name}", load.gets_per_s, "GETs/s")
        yield Figure(f"{label}, {name}'s CPU", load.cpu_s_each * 1e6, "µs")
        yield Figure(f"{label}, {name}'s p50", load.p50_s * 1e3, "ms")
        yield Figure(f"{label}, {name}'s p99", load.p99_s * 1e3, "ms")
    ours = loads["cacheproxy"]
    cpu = ours.cpu_s_each / loads["nginx"].cpu_s_each
    yield Figure(f"{label}, CPU to nginx's", cpu, "x", at_most(2))
    rate = ours.gets_per_s / loads["rclone"].gets_per_s
    yield Figure(f"{label}, throughput to rclone's", rate, "x", at_least(1))


def _compare(
    rig: Rig,
    running: dict[str, servers.Server],
    dataset: Dataset,
    apply: Callable[[str, Dataset], _Load],
    rounds: int,
) -> dict[str, _Load]:
    """Warm each server, and then give each the same load in turn."""
    paths = dict.fromkeys(running, f"/{BUCKET}/{dataset.prefix}")
    paths["cacheproxy"] = path_of(parse_url(dataset.url(0))).rpartition("/")[0] + "/"
    folders = {name: server.url + paths[name] for name, server in running.items()}
    for name, folder in folders.items():
        _download(folder, dataset, times=2)
        Family([running[name].pid]).wait_until_idle()
    rig.bucket.reset_counts()
    loads: dict[str, list[_Load]] = {name: [] for name in running}
    for round_number in range(rounds):
        for name in in_turn(list(running), round_number):
            family = Family([running[name].pid])
            cpu_s = family.cpu_s()
            load = apply(folders[name], dataset)
            loads[name].append(load._replace(cpu_s_each=(family.cpu_s() - cpu_s) / load.gets))
    if fetched_bytes := rig.bucket.counts().sent_bytes:
        raise RuntimeError(f"the caches were not warm: they fetched {fetched_bytes} bytes")
    return {
        name: _Load(*map(statistics.median, zip(*taken, strict=True)))
        for name, taken in loads.items()
    }


def _wrk(folder_url: str, dataset: Dataset, files: Path) -> _Load:
    command = [
        *("wrk", f"-t{_CONNECTIONS}", f"-c{_CONNECTIONS}", f"-d{_WRK_S}s"),
        *("-s", Path(__file__).with_name("checked_gets.lua"), folder_url),
        *("--", files, str(dataset.count)),
    ]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    gets, bad, elapsed_us, p50_us, p99_us = map(float, output.splitlines()[-1].split())
    if bad or not gets:
        raise WrongBytesError(f"{bad:.0f} of {gets:.0f} GETs under {folder_url}")
    return _Load(gets, gets / elapsed_us * 1e6, p50_us / 1e6, p99_us / 1e6)


def _download(folder_url: str, dataset: Dataset, times: int = _SHARD_READS) -> _Load:
    """Read each object into one small buffer, so that the client costs as little as it can."""
    address, buffer = urlsplit(folder_url), memoryview(bytearray(PIECE_BYTES))
    took_s = []
    with contextlib.closing(http.client.HTTPConnection(address.netloc, timeout=60)) as connection:
        for number in [*range(dataset.count)] * times:
            started, crc = time.perf_counter(), 0
            connection.request("GET", f"{address.path}{number:07}.bin")
            response = connection.getresponse()
            while length := response.readinto(buffer):
                crc = google_crc32c.extend(crc, buffer[:length])
            took_s.append(time.perf_counter() - started)
            expected = Synthetic(dataset.object_bytes, seed=number).checksum("crc32c")
            if crc.to_bytes(4) != base64.b64decode(expected):
                raise WrongBytesError(f"object {number} under {folder_url}")
    return _Load(len(took_s), len(took_s) / sum(took_s), statistics.median(took_s), max(took_s))
