"""A simulated accelerator: it does no work, and is busy for a fixed time with each batch."""

from collections import deque

from benchmarks.peers.readers.messages import Step

# A loader holds only so many, so a fast stretch cannot hide a long stall.
QUEUED_BATCHES = 4


class Accelerator:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._samples = 0
        self._starts: deque[float] = deque(maxlen=QUEUED_BATCHES)
        self._first_start = self._free_at = 0.0

    @property
    def steps(self) -> int:
        return self._samples // self._step.samples

    def take(self, now: float) -> float:
        """Take a sample, and say when the loader has room for the next."""
        self._samples += 1
        if self._samples % self._step.samples:
            return now
        if not self._starts:
            self._first_start = now
        self._starts.append(max(now, self._free_at))
        self._free_at = self._starts[-1] + self._step.compute_s
        return max(now, self._starts[0]) if len(self._starts) == QUEUED_BATCHES else now

    def busy_share(self) -> float:
        """Of the time since its first batch came."""
        if not self.steps:
            return 0.0
        return self.steps * self._step.compute_s / (self._free_at - self._first_start)
