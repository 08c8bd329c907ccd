"""An attempt and its hedges. The first runs in the caller's task, since it nearly always wins."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from cacheproxy._daemon.counters import OriginCounters
from cacheproxy._daemon.policy.timing import Hedging
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.errors import OriginUnavailableError

T = TypeVar("T")

_MOST_RACERS = 3


@dataclass(eq=False)
class Race(Generic[T]):
    _attempt: Callable[[], Coroutine[Any, Any, T]]
    _discard: Callable[[T], None] | None
    _hedging: Hedging
    _counters: OriginCounters
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._hedges: set[asyncio.Task[T]] = set()
        self._winner: asyncio.Task[T] | None = None
        self._first_is_running = True
        self._is_over = False

    async def run(self, patience_s: float) -> T:
        """Raises ``TimeoutError`` if nobody finishes in time."""
        self._began_at, self._patience_s = time.monotonic(), patience_s
        self._look_again(0.0)
        try:
            async with asyncio.timeout(None) as self._interruption:
                return await self._first()
        except TimeoutError:
            if not self._interruption.expired():
                raise
            winner, self._winner = self._winner, None
            if winner is None:
                raise
        finally:
            self._is_over = True
            self._timer.cancel()
            for hedge in self._hedges:
                hedge.cancel()
            if self._winner is not None:
                self._drop(self._winner)
        return winner.result()

    async def _first(self) -> T:
        try:
            return await self._attempt()
        except OriginUnavailableError:
            if not self._hedges:
                raise
        self._first_is_running = False
        interrupted: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        return await interrupted

    def _look_again(self, waited_s: float) -> None:
        delay_s = min(self._hedging.delay_s, self._patience_s - waited_s)
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._look)

    def _look(self) -> None:
        waited_s = time.monotonic() - self._began_at
        if waited_s >= self._patience_s:
            self._interrupt()
            return
        has_room = len(self._hedges) + self._first_is_running < _MOST_RACERS
        # The loop's timers can ring a moment early.
        if has_room and waited_s >= 0.9 * self._hedging.delay_s and self._hedging.take(waited_s):
            self._counters.hedges += 1
            hedge = self._tasks.spawn(self._attempt())
            self._hedges.add(hedge)
            hedge.add_done_callback(self._finish)
        self._look_again(waited_s)

    def _finish(self, hedge: asyncio.Task[T]) -> None:
        self._hedges.remove(hedge)
        if self._is_over or hedge.cancelled():
            self._drop(hedge)
        elif not isinstance(hedge.exception(), OriginUnavailableError) or not (
            self._first_is_running or self._hedges
        ):
            self._winner = hedge
            self._interrupt()

    def _interrupt(self) -> None:
        self._is_over = True
        self._timer.cancel()
        self._interruption.reschedule(0)

    def _drop(self, hedge: asyncio.Task[T]) -> None:
        if self._discard is not None and not hedge.cancelled() and hedge.exception() is None:
            self._discard(hedge.result())
