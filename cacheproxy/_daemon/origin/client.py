"""Requests to an origin, up to the answer's headers: hedged, retried and within a deadline."""

import asyncio
import random
import resource
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar

from cacheproxy._daemon.counters import Counters, OriginCounters
from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.hedges import NoAnswerError, Race
from cacheproxy._daemon.origin.pool import KEEP_ALIVE_S
from cacheproxy._daemon.policy.ramp import Ramp
from cacheproxy._daemon.policy.timing import Concurrency, Hedging, backoff_s
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.errors import (
    CacheProxyError,
    OriginThrottledError,
    OriginTimeoutError,
    OriginUnavailableError,
)
from cacheproxy._protocol.urls import ObjectUrl, shown


class _Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T")
Open = TypeVar("Open", bound=_Closable)
Call = Callable[[Origin], Awaitable[T]]

# For a bucket that has never answered, or is known to be down. Others get the whole deadline.
_MOST_FAILURES = 8
_MOST_REQUESTS = 2048
_MOST_BUCKETS = 4096
# The loop's timers can ring a moment early.
_TIMER_SLACK_S = 0.005


@dataclass(slots=True)
class Lane:
    """One kind of request to one bucket."""

    op: str
    origin: Origin
    counters: OriginCounters
    bucket: "Bucket"
    hedging: Hedging


@dataclass(slots=True)
class Bucket:
    """One bucket's limits and health, which its trouble changes for no other."""

    store: str
    slots: asyncio.Semaphore
    # Of prefetches.
    concurrency: Concurrency
    ramp: Ramp = field(default_factory=partial(Ramp, KEEP_ALIVE_S))
    lanes: dict[str, Lane] = field(default_factory=dict)
    # Its latest request failed in all its attempts.
    is_down: bool = False
    # When the latest request began that succeeded, on the monotonic clock.
    served_at: float = 0.0

    @property
    def was_well(self) -> bool:
        return not self.is_down and any(lane.hedging.typical_s for lane in self.lanes.values())


@dataclass(slots=True)
class Failures:
    """The failed attempts at one thing, and the error for a reader if no other succeeds."""

    # On the monotonic clock.
    give_up_at: float
    cause: OriginUnavailableError | None = None
    count: int = 0

    def note(self, error: OriginUnavailableError) -> OriginUnavailableError:
        """Returns the cause. An attempt that the deadline cut short would only hide it."""
        self.count += 1
        is_late = time.monotonic() + _TIMER_SLACK_S >= self.give_up_at
        if self.cause is None or not (is_late and isinstance(error, OriginTimeoutError)):
            self.cause = error
        return self.cause


class Requests:
    def __init__(
        self,
        settings: ServiceSettings,
        counters: Counters,
        origins: Mapping[str, Origin],
        tasks: Tasks,
    ) -> None:
        self.settings = settings
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _MOST_REQUESTS if descriptors < 0 else min(_MOST_REQUESTS, descriptors // 4)
        # Prefetch leaves a quarter of the requests to reads that are waiting.
        self.most_prefetches = max(1, most * 3 // 4)
        self._counters = counters
        self._origins = origins
        self._tasks = tasks
        self._slots = asyncio.Semaphore(most)
        # A bucket leaves an eighth to the others.
        self._slots_a_bucket = most - most // 8
        self._buckets: dict[tuple[str, str], Bucket] = {}

    def bucket(self, url: ObjectUrl) -> Bucket:
        bucket = self._buckets.get(url[:2])
        if bucket is None:
            if len(self._buckets) >= _MOST_BUCKETS:
                self._buckets.clear()
            concurrency = Concurrency(min(self.settings.prefetch_requests, self.most_prefetches))
            bucket = Bucket(url.store, asyncio.Semaphore(self._slots_a_bucket), concurrency)
            self._buckets[url[:2]] = bucket
            counters = self._counters.origins[url.store]
            counters.concurrency_limit = counters.concurrency_limit or concurrency.limit
        return bucket

    def latency_s(self, url: ObjectUrl) -> float:
        return self.lane(url, "get").hedging.typical_s

    def fastest_s(self, url: ObjectUrl) -> float:
        """The bucket's best recent latency, which a busy daemon does not inflate."""
        return self.lane(url, "get").hedging.fastest_s

    def count_elsewhere(self, store: str, begun: int) -> None:
        self._counters.origins[store].in_flight += begun

    def note_answer_elsewhere(self, url: ObjectUrl, latency_s: float) -> None:
        self._note_success(self.lane(url, "get"), time.monotonic() - latency_s, latency_s)

    def add_counters(self, by_store: Mapping[str, OriginCounters]) -> None:
        """Count the requests of another process."""
        for store, counters in by_store.items():
            self._counters.origins[store].add(counters)
            for name, count in counters.throttled.items():
                for _ in range(count):
                    self._note_load(self.bucket(ObjectUrl(store, name, "")), throttled=True)

    def is_down(self, url: ObjectUrl) -> bool:
        bucket = self._buckets.get(url[:2])
        return bucket is not None and bucket.is_down

    def lane(self, url: ObjectUrl, op: str) -> Lane:
        bucket = self.bucket(url)
        if op not in bucket.lanes:
            origin, counters = self._origins[url.store], self._counters.origins[url.store]
            bucket.lanes[op] = Lane(op, origin, counters, bucket, Hedging())
        return bucket.lanes[op]

    async def ask(self, url: ObjectUrl, op: str, call: Call[T]) -> T:
        """Make a call that is safe to repeat."""
        return await self._persist(url, self.lane(url, op), call, None, self.no_failures())

    async def download(
        self, url: ObjectUrl, call: Call[Open], after: Failures | None = None
    ) -> Open:
        """The caller closes the result. One that resumes a body keeps that body's deadline."""
        failures = self.no_failures() if after is None else Failures(after.give_up_at, after.cause)
        return await self._persist(url, self.lane(url, "get"), call, _close, failures)

    def no_failures(self) -> Failures:
        """With the whole deadline ahead."""
        return Failures(time.monotonic() + self.settings.read_deadline_s)

    async def progress(self, read: Callable[[], Awaitable[bytes]]) -> bytes:
        """The next piece of a body that is passed on as it is, and so cannot be resumed."""
        try:
            async with asyncio.timeout(self.settings.progress_timeout_s):
                return await read()
        except TimeoutError:
            raise OriginTimeoutError("the origin stopped sending the object: try again") from None

    async def pause_after(
        self, url: ObjectUrl, error: OriginUnavailableError, failures: Failures
    ) -> None:
        """Wait until the next attempt, or raise the cause if there is to be none."""
        cause = failures.note(error)
        # A lone failure is most often a kept connection that the origin had closed.
        is_lone = failures.count == 1 and type(error) is OriginUnavailableError
        pause_s = 0.0 if is_lone else backoff_s(failures.count, random.random())
        may_pass = isinstance(error, OriginThrottledError) or self.bucket(url).was_well
        if (
            failures.count >= _MOST_FAILURES and not may_pass
        ) or time.monotonic() + pause_s >= failures.give_up_at:
            self.bucket(url).is_down = True
            raise cause
        self._counters.origins[url.store].retries += 1
        await asyncio.sleep(pause_s)

    async def _persist(
        self,
        url: ObjectUrl,
        lane: Lane,
        call: Call[T],
        discard: Callable[[T], None] | None,
        failures: Failures,
    ) -> T:
        lane.hedging.note_request()
        while True:
            try:
                return await self._race(url, lane, call, discard, failures.give_up_at)
            except OriginUnavailableError as error:
                await self.pause_after(url, error, failures)
            except CacheProxyError:
                lane.bucket.is_down = False  # A refusal is an answer too.
                raise

    async def _race(
        self,
        url: ObjectUrl,
        lane: Lane,
        call: Call[T],
        discard: Callable[[T], None] | None,
        give_up_at: float,
    ) -> T:
        """The first answer of an attempt and its hedges."""
        patience_s = min(self.settings.first_byte_timeout_s, give_up_at - time.monotonic())
        attempt = partial(self._attempt, url, lane, call)
        race = Race(attempt, discard, lane.hedging, lane.counters, self._tasks)
        try:
            return await race.run(patience_s)
        except NoAnswerError:
            lane.counters.errors[OriginTimeoutError.code] += 1
            raise OriginTimeoutError(
                f"the origin did not answer for {shown(str(url))} in time: try again, or raise "
                "--first-byte-timeout and --read-deadline"
            ) from None

    async def _attempt(self, url: ObjectUrl, lane: Lane, call: Call[T]) -> T:
        counters = lane.counters
        async with lane.bucket.slots, self._slots:
            counters.requests[lane.op] += 1
            counters.in_flight += 1
            began_at = time.monotonic()
            try:
                answer = await call(lane.origin)
            except CacheProxyError as error:
                counters.errors[error.code] += 1
                if isinstance(error, OriginThrottledError):
                    counters.throttled[url.bucket] += 1
                    self._note_load(lane.bucket, throttled=True)
                raise
            finally:
                counters.in_flight -= 1
        latency_s = time.monotonic() - began_at
        counters.latency.add(latency_s)
        self._note_success(lane, began_at, latency_s)
        return answer

    def _note_success(self, lane: Lane, began_at: float, latency_s: float) -> None:
        bucket = lane.bucket
        lane.hedging.note_answer(latency_s)
        bucket.is_down, bucket.served_at = False, max(bucket.served_at, began_at)
        self._note_load(bucket, throttled=False)

    def _note_load(self, bucket: Bucket, *, throttled: bool) -> None:
        limit = bucket.concurrency.limit
        bucket.concurrency.note_answer(throttled=throttled)
        if bucket.concurrency.limit != limit:
            others = (other for other in self._buckets.values() if other.store == bucket.store)
            lowest = min(each.concurrency.limit for each in (bucket, *others))
            self._counters.origins[bucket.store].concurrency_limit = lowest


def _close(download: _Closable) -> None:
    download.close()
