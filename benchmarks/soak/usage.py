"""What the daemon's processes hold over time, and whether that grows. This needs Linux."""

import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import Figure, at_most

# The cache, the pools and the allocator fill in the first of these equal parts of a run.
_PARTS = 4


class Usage(NamedTuple):
    memory_bytes: int
    # To the bucket. The pools come and go by hundreds, which would hide a leak among the rest.
    connections: int
    descriptors: int
    threads: int
    disk_bytes: int
    processes: int


def measure(pid: int, cache_dir: Path, origin_port: int) -> Usage:
    memory_bytes = connections = descriptors = threads = 0
    for process in (family := _family(pid)):
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            # Without the pages of files, which the kernel drops and shares as it likes.
            memory_bytes += memory.rss - memory.shared
            pooled = sum(it.raddr[1:] == (origin_port,) for it in process.net_connections("tcp4"))
            connections += pooled
            descriptors += process.num_fds() - pooled
            threads += process.num_threads()
    return Usage(
        memory_bytes, connections, descriptors, threads, _disk_bytes(cache_dir), len(family)
    )


def cpu_s(pid: int) -> float:
    """Of a process and all its descendants, also those that have ended."""
    total_s = 0.0
    for process in _family(pid):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total_s += times.user + times.system + times.children_user + times.children_system
    return total_s


def growth(samples: Sequence[Usage], cap_bytes: int) -> Iterator[Figure]:
    """The last part of the run against the second, by their medians."""
    part = max(1, len(samples) // _PARTS)
    early, late = (
        Usage(*map(statistics.median, zip(*some, strict=True)))
        for some in (samples[part : 2 * part], samples[-part:])
    )
    most = Usage(*map(max, zip(*samples, strict=True)))
    for name, field, unit, scale, bound in (
        ("memory", "memory_bytes", "MB", 1e6, 1.1),
        ("connections to the bucket", "connections", "", 1, 1.5),
        ("other descriptors", "descriptors", "", 1, 1.25),
        ("threads", "threads", "", 1, 1.25),
        ("disk", "disk_bytes", "MB", 1e6, 1.1),
    ):
        before, after = getattr(early, field), getattr(late, field)
        yield Figure(f"{name}, early", before / scale, unit)
        yield Figure(f"{name}, late against early", after / max(before, 1), "x", at_most(bound))
    yield Figure("memory at its most", most.memory_bytes / 1e6, "MB")
    yield Figure(
        "descriptors at their most", max(it.connections + it.descriptors for it in samples)
    )
    yield Figure("disk at its most", 100 * most.disk_bytes / cap_bytes, "%", at_most(100))


def _family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def _disk_bytes(folder: Path) -> int:
    """As ``du``, but all names come first, so no file counts beside one that took its room."""
    sizes = []
    for path in [Path(top, name) for top, dirs, files in os.walk(folder) for name in dirs + files]:
        with suppress(FileNotFoundError):
            sizes.append(path.lstat().st_blocks * 512)
    return sum(sizes)
