"""The defaults that suit this machine."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MIB = 2**20
_LEAST_FILL_MEMORY_BYTES = 96 * _MIB
_INDEX_BYTES_A_BLOCK = 150
_FEWEST_BLOCKS = 4_000_000
_MOST_BLOCKS = 200_000_000
_FEWEST_REQUESTS = 384
_MOST_REQUESTS = 6144
# A connection with its TLS, and the task that uses it.
_REQUEST_BYTES = 128 * 1024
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


def first_fill_memory_bytes(cores: int, workers: int, memory_bytes: int) -> int:
    """What the budget starts at, and never falls below. A VM's network grows with its cores."""
    wanted = _LEAST_FILL_MEMORY_BYTES + (48 * workers + 8 * max(0, cores - 8)) * _MIB
    return min(wanted, 1024 * _MIB, most_fill_memory_bytes(memory_bytes))


def most_fill_memory_bytes(memory_bytes: int) -> int:
    return max(_LEAST_FILL_MEMORY_BYTES, min(4096 * _MIB, memory_bytes // 8))


def default_prefetch_requests(memory_bytes: int) -> int:
    """Their connections, which are outside the fill memory, may take another eighth."""
    return max(_FEWEST_REQUESTS, min(_MOST_REQUESTS, memory_bytes // 8 // _REQUEST_BYTES))
