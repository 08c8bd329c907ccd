"""How fast prefetch may widen where each new connection costs a TLS handshake.

A handshake takes the CPU of several fetches. Hundreds at once would hold up the first objects
and every hit, and a daemon with no CPU to spare gains nothing from the connections.
"""

FIRST_WIDTH = 32
_ANSWERS_A_CONNECTION_WHEN_BUSY = 64
# A round of the event loop this long means that work is queuing for the CPU.
_BUSY_LAG_S = 0.01
_BUSY_FOR_S = 0.1


class Ramp:
    def __init__(self, keep_alive_s: float) -> None:
        # By then the pool has closed the connections that were not used.
        self._keep_alive_s = keep_alive_s
        self._width = float(FIRST_WIDTH)
        self._answers = 0
        self._busy_until = 0.0
        self._peak = 0
        self._peak_since = 0.0

    def width(self, *, in_flight: int, answers: int, now: float, lag_s: float) -> int:
        """The most prefetches to have in flight. ``answers`` is a running total."""
        if lag_s >= _BUSY_LAG_S:
            self._busy_until = now + _BUSY_FOR_S
        # Those of a long time without prefetch say nothing of how many connections are open.
        new_answers, self._answers = min(answers - self._answers, int(self._width)), answers
        used = in_flight + new_answers
        if now - self._peak_since >= self._keep_alive_s:
            still_open = self._peak if now - self._peak_since < 2 * self._keep_alive_s else 0
            self._width = min(self._width, max(FIRST_WIDTH, still_open, used))
            self._peak, self._peak_since = 0, now
        self._peak = max(self._peak, used)
        if 2 * used >= self._width:
            is_busy = now < self._busy_until
            self._width += new_answers / (_ANSWERS_A_CONNECTION_WHEN_BUSY if is_busy else 1)
        return int(self._width)
