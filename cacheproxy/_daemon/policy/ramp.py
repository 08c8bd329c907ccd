"""How much to have in flight: up to twice the rate times the latency, found by a slow start.

A round lasts until as much has ended as was in flight at its start, which is the time that one
fetch takes. While rounds stay as quick as the quickest, the width doubles. Longer ones mean that
fetches queue for the link, a worker or the disk, so more of them would only cost connections and
memory. The unit is the caller's: requests or bytes.
"""

from collections.abc import Callable
from math import inf

# What a bucket may have in flight before anything is known of it.
FIRST_WIDTH = 64

_GAIN = 2.0
_MOST_SHRINKAGE = 0.7
# The width grows no further than would take this share of the event loop's core.
_MOST_CPU_SHARE = 0.95
# A round starts again if so much more is put in flight, since it would time the old width.
_RISE = 1.1
# Delay that stays when the width has fallen to this share is not of our making.
_SHARE_THAT_ENDS_A_QUEUE = 0.25
# An unused width halves in this time, and is lost after as long with no round: like connections.
_MEMORY_S = 4.0


class Ramp:
    def __init__(
        self, least: float, clock: Callable[[], float], cpu_clock: Callable[[], float]
    ) -> None:
        """Less than ``least`` in flight is too little to time."""
        self.width = self._least = self._undelayed_width = least
        self._clock = clock
        self._cpu_clock = cpu_clock
        self._in_flight = 0
        self._quickest_s = inf
        self._judged_at = -inf
        self._is_cold = True
        # Of the round under way, or zero: what was in flight, and how much has yet to end.
        self._timed = self._left = 0
        self._began_at = self._cpu_began_at = 0.0

    def note(self, in_flight: int) -> None:
        """Tell of what has ended before more is started, or the one would hide the other."""
        ended, self._in_flight = self._in_flight - in_flight, in_flight
        if self._timed and ended > 0:
            self._left -= ended
            if self._left <= 0:
                self._judge()
            return
        if not self._timed and self._clock() - self._judged_at > _MEMORY_S:
            self.width, self._is_cold = self._least, True
        if ended < 0 and in_flight >= self._least and in_flight > _RISE * self._timed:
            self._timed = self._left = in_flight
            self._began_at, self._cpu_began_at = self._clock(), self._cpu_clock()

    def widen_to(self, width: float) -> None:
        """For a width that another ramp has found to be of use."""
        if width > self.width:
            self.width, self._judged_at = width, self._clock()

    def _judge(self) -> None:
        now, timed, self._timed = self._clock(), self._timed, 0
        if self._is_cold:
            # It opened its connections, and would pass for the quickest once later rounds queue.
            self._is_cold, self._judged_at = False, now
            return
        took_s = max(now - self._began_at, 1e-6)
        cpu_share = max((self._cpu_clock() - self._cpu_began_at) / took_s, 1e-6)
        has_no_queue = self.width <= max(
            self._least, _SHARE_THAT_ENDS_A_QUEUE * self._undelayed_width
        )
        if has_no_queue or took_s < self._quickest_s:
            self._quickest_s = took_s
        growth = _GAIN * self._quickest_s / took_s
        is_used = 2 * timed >= self.width
        if not is_used:
            self.width *= 0.5 ** ((now - self._judged_at) / _MEMORY_S)
        if growth >= 1:
            growth = min(growth, _MOST_CPU_SHARE / cpu_share)
            self.width, self._undelayed_width = max(self.width, timed * growth), timed
        elif is_used:
            self.width = min(self.width, timed) * max(_MOST_SHRINKAGE, growth)
        self.width, self._judged_at = max(self._least, self.width), now
