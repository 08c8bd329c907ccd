"""One timer for all the requests in flight. Few of them ever need it, and each would pay."""

import asyncio
from math import inf
from time import monotonic
from types import TracebackType
from typing import Protocol

_TICK_S = 0.02


class Watched(Protocol):
    def on_due(self) -> None: ...


class Sweep:
    """It calls up to a tick late, and never early."""

    def __init__(self) -> None:
        self._due_at: dict[Watched, float] = {}
        self._is_ticking = False

    def watch(self, watched: Watched, due_at: float) -> None:
        """Call once, at that time of the monotonic clock. This replaces an earlier time."""
        self._due_at[watched] = due_at
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def forget(self, watched: Watched) -> None:
        self._due_at.pop(watched, None)

    def _tick(self) -> None:
        self._is_ticking = bool(self._due_at)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(_TICK_S, self._tick)
        now = monotonic()
        for watched in [each for each, due_at in self._due_at.items() if due_at <= now]:
            # An earlier call may have changed it.
            if self._due_at.get(watched, inf) <= now:
                del self._due_at[watched]
                watched.on_due()


class Timeout:
    """``asyncio.timeout`` on a sweep."""

    __slots__ = ("_cancelling", "_due_at", "_sweep", "_task", "has_expired")

    def __init__(self, sweep: Sweep, due_at: float) -> None:
        self._sweep = sweep
        self._due_at = due_at
        self.has_expired = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._cancelling = task, task.cancelling()
        self._sweep.watch(self, self._due_at)

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._sweep.forget(self)
        # A cancellation from elsewhere that came at the same time goes on.
        is_ours = self.has_expired and self._task.uncancel() <= self._cancelling
        if is_ours and kind is asyncio.CancelledError:
            raise TimeoutError

    def expire(self) -> None:
        if not self.has_expired:
            self.has_expired = True
            self._task.cancel()

    def on_due(self) -> None:
        self.expire()
