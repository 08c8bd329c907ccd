"""The CPU and memory of processes together with their children. These need Linux."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

_IDLE_SHARE = 0.05
_IDLE_FOR_S = 0.25
_PATIENCE_S = 15.0


def process_cpu_s(pid: int) -> float:
    """Of one process. /proc counts in ticks of 10 ms, and the process's own clock does not."""
    # What clock_getcpuclockid(3) returns, which Python lacks.
    return time.clock_gettime(~pid << 3 | 2)


class Cpu(NamedTuple):
    """CPU seconds of a contestant's processes, and of the simulated bucket."""

    reader: float
    # All of its processes, and of those the first.
    server: float
    main: float
    bucket: float

    @property
    def own(self) -> float:
        return self.reader + self.server

    def each(self, before: "Cpu", count: float) -> "Cpu":
        return Cpu(*((end - start) / count for start, end in zip(before, self, strict=True)))


class Family:
    """Some processes with their descendants, whenever those start or end."""

    def __init__(self, roots: Iterable[int]) -> None:
        self._roots = [psutil.Process(pid) for pid in roots]

    def _members(self) -> list[psutil.Process]:
        members = []
        for root in self._roots:
            with contextlib.suppress(psutil.NoSuchProcess):
                members += [root, *root.children(recursive=True)]
        return members

    def cpu_s(self) -> float:
        total_s = 0.0
        for member in self._members():
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                ended = member.cpu_times()
                total_s += process_cpu_s(member.pid) + ended.children_user + ended.children_system
        return total_s

    def wait_until_idle(self) -> None:
        """So that work left over from a pass is charged to it, and not to the next."""
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            before_s = self.cpu_s()
            time.sleep(_IDLE_FOR_S)
            if self.cpu_s() - before_s < _IDLE_SHARE * _IDLE_FOR_S:
                return

    def reset_peak(self) -> None:
        for pid in (member.pid for member in self._members()):
            with contextlib.suppress(OSError):
                Path(f"/proc/{pid}/clear_refs").write_text("5")

    def peak_bytes(self) -> int:
        """What they hold now, with shared pages counted once, plus what each has given back."""
        total = 0
        for pid in (member.pid for member in self._members()):
            with contextlib.suppress(OSError, IndexError):
                status = Path(f"/proc/{pid}/status").read_text()
                total += _bytes(Path(f"/proc/{pid}/smaps_rollup").read_text(), "Pss")
                total += _bytes(status, "VmHWM") - _bytes(status, "VmRSS")
        return total


def _bytes(text: str, field: str) -> int:
    return int(text.partition(f"\n{field}:")[2].split()[0]) * 1024
