"""When to hedge, how long to back off, and how many requests an origin will bear."""

from collections import deque

HEDGE_SHARE = 0.04
_SHORTEST_HEDGE_DELAY_S = 0.25
_UNINFORMED_HEDGE_DELAY_S = 1.0
_MOST_SAVED_HEDGES = 200.0
_HEDGES_ON_CREDIT = 2.0

_THROTTLED_SHARE_TO_SLOW = 0.1
_FEWEST_REQUESTS = 4
# In answers.
_SHORTEST_WINDOW = 48
_USUAL_WINDOW = 192


def backoff_s(failures: int, chance: float) -> float:
    """The pause after a number of failures in a row. ``chance`` is uniform in [0, 1)."""
    return min(2.0, 0.05 * 2.0 ** min(failures - 1, 10)) * (0.25 + 0.75 * chance)


class Hedging:
    """Recent latencies of one kind of request, and the budget for second attempts."""

    def __init__(self) -> None:
        self.typical_s = 0.0
        self.delay_s = _UNINFORMED_HEDGE_DELAY_S
        self._latencies_s: deque[float] = deque(maxlen=256)
        self._answers = 0
        self._budget = 0.0

    @property
    def fastest_s(self) -> float:
        return min(self._latencies_s, default=0.0)

    def note_request(self) -> None:
        self._budget = min(_MOST_SAVED_HEDGES, self._budget + HEDGE_SHARE)

    def note_answer(self, latency_s: float) -> None:
        self._latencies_s.append(latency_s)
        self._answers += 1
        if self._answers % 32 == 0 or self._answers < 32:
            ordered = sorted(self._latencies_s)
            self.typical_s = ordered[len(ordered) // 2]
            slow_s = ordered[len(ordered) * 9 // 10]
            shortest_s = _SHORTEST_HEDGE_DELAY_S if len(ordered) > 16 else _UNINFORMED_HEDGE_DELAY_S
            self.delay_s = max(shortest_s, 3 * self.typical_s, 2 * slow_s)

    def take(self, waited_s: float) -> bool:
        """Spend a hedge, if the budget has one."""
        # Credit spares a light user the whole deadline, once the origin is known to be quicker.
        is_plainly_stuck = self._answers > 0 and waited_s >= max(1.0, self.delay_s)
        if self._budget - 1 < (-_HEDGES_ON_CREDIT if is_plainly_stuck else 0.0):
            return False
        self._budget -= 1
        return True


class Concurrency:
    """A limit on requests in flight, judged over windows so that scattered 503s leave it alone."""

    def __init__(self, most: int) -> None:
        self.limit = self._most = most
        self._answers = 0
        self._throttled = 0

    def note_answer(self, width: int, *, throttled: bool, count: int = 1) -> None:
        """``width`` is what would be in flight but for this limit, and may be far below it."""
        self._answers += count
        self._throttled += throttled * count
        window = min(self.limit // 2, max(_USUAL_WINDOW, width // 2))
        if self._answers < max(_SHORTEST_WINDOW, window):
            return
        if self._throttled > _THROTTLED_SHARE_TO_SLOW * self._answers:
            self.limit = max(min(_FEWEST_REQUESTS, self._most), int(min(self.limit, width) * 0.7))
        else:
            self.limit = min(self._most, self.limit + max(1, self.limit // 16))
        self._answers = self._throttled = 0


class ByteRate:
    """A token bucket that may go into debt, since a size is known only after the fetch."""

    def __init__(self, bytes_per_s: float, now: float) -> None:
        self._bytes_per_s = bytes_per_s
        self._paid_until = now

    def wait_s(self, now: float) -> float:
        return max(0.0, self._paid_until - now)

    def spend(self, size: int, now: float) -> None:
        self._paid_until = max(self._paid_until, now - 0.1) + size / self._bytes_per_s
