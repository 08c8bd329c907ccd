"""The service's time, which orders checks, reads and jobs."""

import time
from collections.abc import Callable
from math import inf, nextafter

# Unlike the monotonic clock, this one runs on while the machine is suspended.
_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def busy_s() -> float:
    """How long this thread has run, or waited for a core if the system tells that."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            waited_s = int(file.read().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        waited_s = 0.0
    return time.thread_time() + waited_s


class Clock:
    """Seconds since 1970. It ignores steps of the wall clock, and no two readings are equal."""

    def __init__(self, source: Callable[[], float] | None = None) -> None:
        offset = time.time() - time.clock_gettime(_STEADY)
        self._source = source or (lambda: offset + time.clock_gettime(_STEADY))
        self._last = 0.0

    def now(self) -> float:
        now = self._source()
        self._last = now = now if now > self._last else nextafter(self._last, inf)
        return now
