"""An attempt and its hedges. The first runs in the caller's task, since it nearly always wins."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from cacheproxy._daemon.counters import OriginCounters
from cacheproxy._daemon.origin.sweep import Sweep, Timeout
from cacheproxy._daemon.policy.timing import Hedging
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.errors import OriginUnavailableError

T = TypeVar("T")

_MOST_RACERS = 3


class Race(Timeout, Generic[T]):
    """It expires when a hedge wins, or when its patience is over."""

    def __init__(
        self,
        attempt: Callable[[], Coroutine[Any, Any, T]],
        discard: Callable[[T], None] | None,
        patience_s: float,
        hedging: Hedging,
        counters: OriginCounters,
        tasks: Tasks,
        sweep: Sweep,
        began_at: float | None = None,
    ) -> None:
        self._began_at = began_at or time.monotonic()
        super().__init__(sweep, self._began_at + min(hedging.delay_s, patience_s))
        self._attempt = attempt
        self._discard = discard
        self._patience_s = patience_s
        self._hedging = hedging
        self._counters = counters
        self._tasks = tasks
        self._hedges: list[asyncio.Task[T]] = []
        self._winner: asyncio.Task[T] | None = None
        self._first_is_running = True
        self._is_over = False

    async def run(self) -> T:
        """Raises ``TimeoutError`` if nobody finishes in time."""
        try:
            with self:
                try:
                    return await self._attempt()
                except OriginUnavailableError:
                    if not self._hedges:
                        raise
                self._first_is_running = False
                interrupted: asyncio.Future[T] = asyncio.get_running_loop().create_future()
                return await interrupted
        except TimeoutError:
            winner, self._winner = self._winner, None
            if winner is None:
                raise
        finally:
            self._is_over = True
            for hedge in self._hedges:
                hedge.cancel()
            if self._winner is not None:
                self._drop(self._winner)
        return winner.result()

    def on_due(self) -> None:
        now = time.monotonic()
        waited_s, delay_s = now - self._began_at, self._hedging.delay_s
        if self.has_expired or waited_s >= self._patience_s:
            self.expire()
            return
        has_room = len(self._hedges) + self._first_is_running < _MOST_RACERS
        if has_room and waited_s >= delay_s and self._hedging.take(waited_s):
            self._counters.hedges += 1
            hedge = self._tasks.spawn(self._attempt())
            self._hedges.append(hedge)
            hedge.add_done_callback(self._finish)
        next_s = delay_s if waited_s < delay_s else waited_s + delay_s
        self._sweep.watch(self, self._began_at + min(next_s, self._patience_s))

    def _finish(self, hedge: asyncio.Task[T]) -> None:
        self._hedges.remove(hedge)
        if self._is_over or self.has_expired or hedge.cancelled():
            self._drop(hedge)
        elif not isinstance(hedge.exception(), OriginUnavailableError) or not (
            self._first_is_running or self._hedges
        ):
            self._winner = hedge
            self.expire()

    def _drop(self, hedge: asyncio.Task[T]) -> None:
        if self._discard is not None and not hedge.cancelled() and hedge.exception() is None:
            self._discard(hedge.result())
