"""How the simulated bucket behaves, and how it is made to misbehave."""

import asyncio
import random
import threading
from concurrent.futures import Future
from typing import Literal, Self, get_args

from msgspec import Struct

from cacheproxy._demo.bucket.traffic import Call, Operation

FaultName = Literal[
    "hang",  # no headers, for ever
    "reset",  # the connection drops before the headers
    "slow",  # the headers come ``delay_s`` late
    "cut",  # part of the body, then a close
    "stall",  # part of the body, then silence
    "corrupt",  # one byte of the body is wrong
    "ignore_conditions",
    "ignore_range",
]


class Behaviour(Struct, kw_only=True, forbid_unknown_fields=True):
    """Settings that hold for every request. They may be changed at any time."""

    latency_s: float = 0.0
    # Each request waits up to this much longer.
    jitter_s: float = 0.0
    connection_bytes_per_s: float | None = None
    total_bytes_per_s: float | None = None
    # A request beyond this many in flight gets S3's 503 SlowDown or GCS's 429.
    throttle_above: int | None = None
    page_size: int = 1000
    empty_pages: bool = False
    # As on S3, a missing key is then a 403.
    deny_listing: bool = False
    region: str = "us-east-1"
    # With a key, S3's signatures are checked. As at a public bucket, a request may have none.
    secret_key: str | None = None
    # A connection is closed after this many answers, or this long without a request.
    requests_per_connection: int | None = None
    idle_timeout_s: float | None = None


class Rule(Struct, kw_only=True, forbid_unknown_fields=True):
    """Picks requests: of those that match, ``times`` of them from the ``nth`` on."""

    op: Operation | None = None
    key: str | None = None
    nth: int = 1
    # None is without end.
    times: int | None = None
    # The chance that a request which could be picked is.
    rate: float = 1.0
    seen: int = 0
    fired: int = 0

    def picks(self, call: Call, chance: random.Random) -> bool:
        if self.op not in (None, call.op) or self.key not in (None, call.key):
            return False
        self.seen += 1
        if self.seen < self.nth or self.fired == self.times:
            return False
        if self.rate < 1 and chance.random() >= self.rate:
            return False
        self.fired += 1
        return True


class Fault(Rule, kw_only=True):
    # A number is an HTTP status, answered with the store's own error for it. With 200, the error
    # comes inside a success, as it may when S3 copies or completes an upload.
    kind: FaultName | int
    # For a status: S3's error code or GCS's reason, in place of the usual one.
    code: str | None = None
    # For cut, stall and corrupt: the place in the answer's body. The default is its middle.
    after_bytes: int | None = None
    delay_s: float = 1.0

    def __post_init__(self) -> None:
        if isinstance(self.kind, str) and self.kind not in get_args(FaultName):
            names = ", ".join(get_args(FaultName))
            raise ValueError(f"{self.kind!r} is not a fault: give an HTTP status or {names}")


class Gate:
    """Holds requests until it is released. Leaving it as a context manager releases it."""

    def __init__(self, rule: Rule, *, after_bytes: int | None, decided: bool) -> None:
        self.rule = rule
        self.after_bytes = after_bytes
        self.decided = decided
        # Every request that has reached the gate, also those whose client has since left.
        self.calls: list[Call] = []
        self._arrival = threading.Condition()
        self._released: Future[None] = Future()
        # A running future cannot be cancelled, so one client that leaves frees no other.
        self._released.set_running_or_notify_cancel()

    def wait(self, count: int = 1, timeout_s: float = 10.0) -> None:
        """Block until ``count`` requests have reached the gate."""
        with self._arrival:
            if not self._arrival.wait_for(lambda: len(self.calls) >= count, timeout_s):
                raise TimeoutError(
                    f"{len(self.calls)} of {count} requests reached the gate in {timeout_s} s"
                )

    async def arrived(self, count: int = 1, timeout_s: float = 10.0) -> None:
        """``wait``, for a coroutine."""
        await asyncio.to_thread(self.wait, count, timeout_s)

    def release(self) -> None:
        """Let the held requests go on, and hold no more."""
        if not self.released:
            self._released.set_result(None)

    @property
    def released(self) -> bool:
        return self._released.done()

    async def hold(self, call: Call) -> None:
        with self._arrival:
            self.calls.append(call)
            self._arrival.notify_all()
        await asyncio.wrap_future(self._released)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()
