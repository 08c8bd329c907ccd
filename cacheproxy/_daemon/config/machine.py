"""The defaults that suit this machine."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MIB = 2**20
_LEAST_FILL_MEMORY_BYTES = 96 * _MIB
_INDEX_BYTES_A_BLOCK = 150
_FEWEST_BLOCKS = 4_000_000
_MOST_BLOCKS = 200_000_000
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    """The machine's memory, or less in a container or a service that has a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    own = PurePosixPath("/")
    with suppress(OSError):
        own = PurePosixPath(_OWN_CGROUP.read_text().rpartition(":")[2].strip())
    files = [f".{group}/memory.max" for group in (own, *own.parents)]
    for file in (*files, "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int((_CGROUPS / file).read_text()))
    return min(limits)


def default_max_blocks(memory_bytes: int) -> int:
    """As many as an eighth of the memory can index."""
    return min(_MOST_BLOCKS, max(_FEWEST_BLOCKS, memory_bytes // 8 // _INDEX_BYTES_A_BLOCK))


def default_fill_workers(cores: int) -> int:
    return min(8, cores // 4) if cores >= 8 else 0


def default_fill_memory_bytes(cores: int, workers: int, memory_bytes: int) -> int:
    """A VM's network grows with its cores. 1 GiB keeps 140 blocks in flight, for 100 Gb/s."""
    wanted = _LEAST_FILL_MEMORY_BYTES + (48 * workers + 8 * max(0, cores - 8)) * _MIB
    return max(_LEAST_FILL_MEMORY_BYTES, min(wanted, 1024 * _MIB, memory_bytes // 8))
