"""The budget for object bytes in memory. Work that nobody waits for leaves a share to demand.

Given room to grow, it follows the rate of bytes times the time for which each is held.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from operator import itemgetter
from typing import NamedTuple

from cacheproxy._daemon.clock import busy_s
from cacheproxy._daemon.policy.ramp import Ramp
from cacheproxy._protocol.blockfile import BLOCK_BYTES

_BACKGROUND_SHARE = 0.75
_FEWEST_BYTES_TO_TIME = 8 * BLOCK_BYTES
# How often a waiter considers giving up.
_REVIEW_S = 0.1
# After the system has refused memory, the budget stays smaller for this long.
_SHRUNK_FOR_S = 30.0


class Urgency(NamedTuple):
    """The least goes first."""

    # Since when a reader can do nothing without these bytes, on the monotonic clock.
    blocked_at: float = inf
    is_background: bool = False


class MemoryBudget:
    def __init__(self, limit_bytes: int, most_bytes: int | None = None) -> None:
        self.used_bytes = 0
        self._least_bytes = limit_bytes
        self._most_bytes = most_bytes or limit_bytes
        self._aside_bytes = 0
        # Of the background's share.
        self._ramp = Ramp(_FEWEST_BYTES_TO_TIME, time.monotonic, busy_s)
        self._resize()
        self._ceiling_bytes = inf
        self._regrowth: asyncio.TimerHandle | None = None
        # In order of arrival: each one's size, and its priority, which changes as readers come.
        self.waiting: dict[asyncio.Future[None], tuple[int, Callable[[], Urgency]]] = {}
        self._takers: dict[Callable[[], bool], None] = {}

    @property
    def least_background_bytes(self) -> int:
        return int(_BACKGROUND_SHARE * self._least_bytes) - self._aside_bytes

    def try_take(self, size: int, *, background: bool = False) -> bool:
        limit = min(self.background_bytes if background else self.limit_bytes, self._ceiling_bytes)
        if self.used_bytes + size > limit:
            return False
        self.used_bytes += size
        self._note_use()
        return True

    async def take(
        self, size: int, urgency: Callable[[], Urgency], gives_up: Callable[[], bool]
    ) -> bool:
        """Wait for memory until ``gives_up``. False at once if the whole budget is too small."""
        if size > self.limit_bytes:
            return False
        granted = asyncio.get_running_loop().create_future()
        self.waiting[granted] = (size, urgency)
        try:
            self._grant(granted, urgency())
            while not (granted.done() or gives_up()):
                await asyncio.wait([granted], timeout=_REVIEW_S)
        except BaseException:
            if granted.done():
                self.give_back(size)
            raise
        finally:
            if self.waiting.pop(granted, None):
                self.give_back(0)  # Memory may have been kept for it.
        return granted.done()

    def give_back(self, size: int) -> None:
        self.used_bytes -= size
        self._note_use()
        if self.waiting:
            queue = [(urgency(), granted) for granted, (_, urgency) in self.waiting.items()]
            for urgency, granted in sorted(queue, key=itemgetter(0)):
                if not self._grant(granted, urgency) and urgency.blocked_at < inf:
                    return  # Or smaller blocks would take each bit as it comes back.
        for taker in self._takers:
            if not taker():
                break

    def set_aside(self, size: int) -> None:
        """Give a part of the background's share to other processes."""
        self._aside_bytes += size
        self._resize()

    def widen_to(self, background_bytes: int) -> None:
        """For fetches that are known to be of use, as far as the machine has the memory."""
        if background_bytes > self.background_bytes:
            self._ramp.widen_to(background_bytes + self._aside_bytes)
            self._resize()

    def shrink(self) -> None:
        """The system has refused memory that the budget allowed."""
        self._ceiling_bytes = max(BLOCK_BYTES, min(self._ceiling_bytes, self.used_bytes) // 2)
        if self._regrowth is not None:
            self._regrowth.cancel()
        self._regrowth = asyncio.get_running_loop().call_later(_SHRUNK_FOR_S, self._regrow)

    @contextmanager
    def offering(self, taker: Callable[[], bool]) -> Iterator[None]:
        """Call ``taker`` when memory comes back. It says whether it found all that it wanted."""
        self._takers[taker] = None
        try:
            yield
        finally:
            del self._takers[taker]

    def _note_use(self) -> None:
        width = self._ramp.width
        self._ramp.note(self.used_bytes)
        if self._ramp.width != width:
            self._resize()

    def _resize(self) -> None:
        wanted = max(self._least_bytes, int(self._ramp.width / _BACKGROUND_SHARE))
        whole = min(self._most_bytes, wanted)
        self.limit_bytes = whole - self._aside_bytes
        self.background_bytes = int(_BACKGROUND_SHARE * whole) - self._aside_bytes

    def _regrow(self) -> None:
        self._ceiling_bytes = inf
        self.give_back(0)

    def _grant(self, granted: asyncio.Future[None], urgency: Urgency) -> bool:
        size, _ = self.waiting[granted]
        # What is larger than the background's share would never get its turn.
        background = urgency.is_background and size <= self.background_bytes
        if self.try_take(size, background=background):
            del self.waiting[granted]
            granted.set_result(None)
        return granted.done()
