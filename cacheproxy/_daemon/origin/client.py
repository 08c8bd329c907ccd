"""Requests to one bucket, up to the answer's headers: hedged, retried and within a deadline."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import TypeVar

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.clock import busy_s
from cacheproxy._daemon.counters import OriginCounters
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.hedges import Race
from cacheproxy._daemon.origin.sweep import Sweep
from cacheproxy._daemon.policy.ramp import FIRST_WIDTH, Ramp
from cacheproxy._daemon.policy.timing import Concurrency, Hedging, backoff_s
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.errors import (
    CacheProxyError,
    OriginThrottledError,
    OriginTimeoutError,
    OriginUnavailableError,
)
from cacheproxy._protocol.urls import shown

T = TypeVar("T")
Call = Callable[[Origin], Awaitable[T]]

# For a bucket that has never answered, or is known to be down. Others get the whole deadline.
_MOST_FAILURES = 8
_FEWEST_TO_TIME = 8
# A node's ranks start together, and each asks for several batches at once.
_FIRST_WIDTH_OF_SEVERAL_JOBS = 384
_CLOSE = methodcaller("close")


@dataclass(slots=True)
class Failures:
    """The failed attempts at one thing, and the error for a reader if no other succeeds."""

    # On the monotonic clock.
    give_up_at: float
    cause: OriginUnavailableError | None = None
    count: int = 0
    # Of a first attempt that is under way already.
    sent_at: float | None = None


@dataclass(eq=False)
class OriginClient:
    """One bucket's limits and health, which its trouble changes for no other."""

    origin: Origin
    settings: ServiceSettings
    # Of the whole store.
    counters: OriginCounters
    # Of prefetches.
    concurrency: Concurrency
    _slots: asyncio.Semaphore
    # For the requests of all stores together.
    _shared_slots: asyncio.Semaphore
    _tasks: Tasks
    _on_new_limit: Callable[[], None]

    def __post_init__(self) -> None:
        self.sweep = Sweep()
        # Of prefetches. The scheduler tells it of them.
        self.ramp = Ramp(_FEWEST_TO_TIME, time.monotonic, busy_s)
        # By operation: get, stat, list.
        self.hedging: defaultdict[str, Hedging] = defaultdict(Hedging)
        # Its latest request failed in all its attempts.
        self.is_down = False
        # When the latest request began that succeeded, on the monotonic clock.
        self.served_at = 0.0

    def use(self, origin: Origin) -> None:
        """For the attempts from now on."""
        if origin is not self.origin:
            self.origin, self.is_down = origin, False

    def prefetch_width(self, jobs: int = 1) -> int:
        first_width = FIRST_WIDTH if jobs <= 1 else _FIRST_WIDTH_OF_SEVERAL_JOBS
        return min(self.concurrency.limit, max(first_width, self._ramped_width()))

    async def stat(self, url: AllowedUrl) -> ObjectInfo:
        return await self.ask(url, "stat", lambda origin: origin.stat(url))

    async def ask(
        self, url: AllowedUrl, op: str, call: Call[T], after: Failures | None = None
    ) -> T:
        """Make a call that is safe to repeat. One that resumes a body keeps that body's deadline.

        The answer to a ``get`` is open, and the caller closes it.
        """
        failures = self.no_failures() if after is None else Failures(after.give_up_at, after.cause)
        discard = _CLOSE if op == "get" else None
        hedging, attempt = self.hedging[op], partial(self._attempt, url, op, call)
        hedging.note_request()
        sent_at = None if after is None else after.sent_at
        while True:
            left_s = failures.give_up_at - time.monotonic()
            patience_s = min(self.settings.first_byte_timeout_s, left_s)
            race: Race[T] = Race(
                attempt,
                discard,
                patience_s,
                hedging,
                self.counters,
                self._tasks,
                self.sweep,
                sent_at,
            )
            sent_at = None
            try:
                return await race.run()
            except OriginUnavailableError as error:
                failure = error
            except CacheProxyError:
                self.is_down = False  # A refusal is an answer too.
                raise
            except TimeoutError:
                self.counters.errors[OriginTimeoutError.code] += 1
                failure = OriginTimeoutError(
                    f"the origin did not answer for {shown(str(url))} in time: try again, or raise "
                    "--first-byte-timeout and --read-deadline"
                )
            await self.pause_after(failure, failures)

    def no_failures(self, share: float = 1.0) -> Failures:
        """With this much of the deadline ahead."""
        return Failures(time.monotonic() + self.settings.read_deadline_s * share)

    async def pause_after(self, error: OriginUnavailableError, failures: Failures) -> None:
        """Wait until the next attempt, or raise the cause if there is to be none."""
        failures.count += 1
        left_s = failures.give_up_at - time.monotonic()
        # An attempt that the deadline cut short would only hide the cause.
        is_cut_short = left_s <= 0 and isinstance(error, OriginTimeoutError)
        if failures.cause is None or not is_cut_short:
            failures.cause = error
        # A lone failure is most often a kept connection that the origin had closed.
        is_lone = failures.count == 1 and type(error) is OriginUnavailableError
        pause_s = 0.0 if is_lone else backoff_s(failures.count, random.random())
        was_well = not self.is_down and any(each.typical_s for each in self.hedging.values())
        may_pass = was_well or isinstance(error, OriginThrottledError)
        if pause_s >= left_s or (failures.count >= _MOST_FAILURES and not may_pass):
            self.is_down = True
            raise failures.cause
        self.counters.retries += 1
        await asyncio.sleep(pause_s)

    def note_whole_get(self, latency_s: float, size: int) -> None:
        """Of one that has gone past ``ask``."""
        self.counters.requests["get"] += 1
        self.counters.fetched_bytes += size
        self.counters.latency.add(latency_s)
        self.hedging["get"].note_request()
        self.note_successes("get", [latency_s])

    def note_successes(self, op: str, latencies_s: list[float]) -> None:
        """Of requests that have just been answered, in this process or in a worker."""
        for latency_s in latencies_s:
            self.hedging[op].note_answer(latency_s)
        self.is_down = False
        self.served_at = max(self.served_at, time.monotonic() - min(latencies_s))
        self.note_load(throttled=False, count=len(latencies_s))

    def note_load(self, *, throttled: bool, count: int = 1) -> None:
        limit = self.concurrency.limit
        self.concurrency.note_answer(self._ramped_width(), throttled=throttled, count=count)
        if self.concurrency.limit != limit:
            self._on_new_limit()

    def _ramped_width(self) -> int:
        return max(FIRST_WIDTH, int(self.ramp.width))

    async def _attempt(self, url: AllowedUrl, op: str, call: Call[T]) -> T:
        counters = self.counters
        async with self._slots, self._shared_slots:
            counters.requests[op] += 1
            counters.in_flight += 1
            began_at = time.monotonic()
            try:
                answer = await call(self.origin)
            except CacheProxyError as error:
                counters.errors[error.code] += 1
                if isinstance(error, OriginThrottledError):
                    counters.throttled[url.bucket] += 1
                    self.note_load(throttled=True)
                raise
            finally:
                counters.in_flight -= 1
        latency_s = time.monotonic() - began_at
        counters.latency.add(latency_s)
        self.note_successes(op, [latency_s])
        return answer
