"""How fast a bucket answers: one byte at a time, then ever more reads at once until it stops
gaining. Nothing is retried or cached, so what the bucket does is what shows."""

import asyncio
import itertools
import operator
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from msgspec import Struct

from cacheproxy._daemon.model import ListedObject
from cacheproxy._daemon.origin.base import Origin
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import CacheProxyError, OriginThrottledError, OriginTimeoutError
from cacheproxy._protocol.urls import ObjectUrl

CONCURRENCIES = (1, 4, 16, 64, 256)
THROTTLED_SHARE = 0.02

_STEP_BYTES = 256 * 2**20
_PINGS = 7
# Four times the requests must bring this much more, or something other than waiting is the limit.
_LEAST_GAIN = 1.3
_PAUSE_AFTER_FAILURE_S = 0.05


class Step(Struct, kw_only=True):
    in_flight: int
    reads_per_s: float
    bytes_per_s: float
    # The median, or None if nothing answered.
    first_byte_s: float | None
    # Of the requests that were answered.
    throttled_share: float
    # Of the time in which this process could have had a core, the part that it used.
    cpu_share: float


class Speeds(Struct, kw_only=True):
    # Until the first byte, with nothing else in flight.
    latency_s: float
    steps: list[Step]
    # If the steps stopped gaining: the last again, with one byte a read. Where that is much
    # faster, bytes are the limit and not requests.
    tiny_reads: Step | None
    requests: int
    bytes: int
    # By error code, without throttling.
    failures: dict[str, int]

    @property
    def best(self) -> Step:
        return max(self.steps, key=lambda step: step.reads_per_s)

    @property
    def enough(self) -> Step:
        """The fewest in flight that come close to the best."""
        return next(s for s in self.steps if s.reads_per_s >= 0.8 * self.best.reads_per_s)


class _Round:
    """What the readers of one step saw."""

    def __init__(self) -> None:
        self.began = self.last_byte_at = time.monotonic()
        # With the fractions of those that were cut off.
        self.reads = 0.0
        self.bytes = self.throttled = 0
        self.waits_s: list[float] = []


class Prober:
    def __init__(
        self, origin: Origin, bucket: ObjectUrl, sample: Sequence[ListedObject], timeout_s: float
    ) -> None:
        self._origin = origin
        self._bucket = bucket
        self._objects = itertools.cycle(sample)
        self._timeout_s = timeout_s
        self._requests = self._bytes = 0
        self._failures: Counter[str] = Counter()
        self._last_error: CacheProxyError = OriginTimeoutError(
            "the bucket lists its objects, but sent none of their bytes in time: check the network"
        )

    async def measure(self, budget_s: float) -> Speeds:
        latency_s = await self._ping()
        step_s = max(budget_s / len(CONCURRENCIES), 3 * latency_s)
        steps: list[Step] = []
        tiny_reads = None
        for in_flight in CONCURRENCIES:
            steps.append(await self._step(in_flight, step_s, BLOCK_BYTES))
            if len(steps) == 1:
                continue
            # Throttling that does not stop the gain, as while S3 scales, is no reason to stop.
            if _has_gained(*steps[-2:]):
                continue
            if steps[-1].throttled_share >= THROTTLED_SHARE:
                break
            tiny_reads = await self._step(in_flight, step_s, 1)
            # One hiccup of the machine or the network must not pass for a ceiling.
            again = await self._step(in_flight, step_s, BLOCK_BYTES)
            steps[-1] = max(steps[-1], again, key=lambda step: step.reads_per_s)
            if not _has_gained(*steps[-2:]):
                break
            tiny_reads = None
        if not any(step.reads_per_s for step in steps):
            raise self._last_error
        return Speeds(
            latency_s=latency_s,
            steps=steps,
            tiny_reads=tiny_reads,
            requests=self._requests,
            bytes=self._bytes,
            failures=dict(self._failures),
        )

    async def _ping(self) -> float:
        seen = _Round()
        for _ in range(3 * _PINGS):
            await self._read(seen, 1)
            is_late = time.monotonic() - seen.began > 3 * self._timeout_s
            if is_late or len(seen.waits_s) == _PINGS:
                break
        if not seen.waits_s:
            raise self._last_error
        return statistics.median(seen.waits_s)

    async def _step(self, in_flight: int, duration_s: float, most_bytes: int) -> Step:
        # Handshakes are paid for once in a run, so they are left out of its speed.
        with suppress(TimeoutError):
            async with asyncio.timeout(max(2.0, duration_s)), asyncio.TaskGroup() as group:
                for _ in range(in_flight):
                    group.create_task(self._read(_Round(), 1))

        seen, cpu_before_s = _Round(), _cpu_times_s()

        async def keep_reading() -> None:
            while seen.bytes < _STEP_BYTES:
                await self._read(seen, most_bytes)

        with suppress(TimeoutError):
            async with asyncio.timeout(duration_s), asyncio.TaskGroup() as group:
                for _ in range(in_flight):
                    group.create_task(keep_reading())
        spent_s = time.monotonic() - seen.began
        ran_s, waited_s = map(operator.sub, _cpu_times_s(), cpu_before_s)
        # Readers move in step, so the wait after the last byte would skew a short round.
        useful_s = max(seen.last_byte_at - seen.began, spent_s / 2)
        return Step(
            in_flight=in_flight,
            reads_per_s=seen.reads / useful_s,
            bytes_per_s=seen.bytes / useful_s,
            first_byte_s=statistics.median(seen.waits_s) if seen.waits_s else None,
            throttled_share=seen.throttled / max(1, seen.throttled + len(seen.waits_s)),
            cpu_share=ran_s / max(spent_s - waited_s, ran_s, 1e-9),
        )

    async def _read(self, seen: _Round, most_bytes: int) -> None:
        listed = next(self._objects)
        size = min(listed.info.size, most_bytes)
        end = size if size < listed.info.size else None
        self._requests += 1
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._timeout_s):
                download = await self._origin.get(self._bucket._replace(key=listed.key), end=end)
                with closing(download):
                    seen.waits_s.append(time.monotonic() - began)
                    while piece := await download.read():
                        self._bytes += len(piece)
                        seen.bytes += len(piece)
                        seen.reads += len(piece) / max(size, len(piece))
                        seen.last_byte_at = time.monotonic()
            if not size:
                seen.reads += 1
                seen.last_byte_at = time.monotonic()
            return
        except CacheProxyError as error:
            self._last_error = error
            if isinstance(error, OriginThrottledError):
                seen.throttled += 1
            else:
                self._failures[error.code] += 1
        except TimeoutError:
            self._failures[OriginTimeoutError.code] += 1
        await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)


def _has_gained(before: Step, after: Step) -> bool:
    return after.reads_per_s >= _LEAST_GAIN * before.reads_per_s


def _cpu_times_s() -> tuple[float, float]:
    """How long this thread has run, and how long it has waited for a core."""
    try:
        waited_s = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        waited_s = 0.0
    return time.thread_time(), waited_s
