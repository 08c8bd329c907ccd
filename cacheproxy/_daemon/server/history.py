"""The counters of the last minutes, so that the status page has a past as soon as it opens."""

import asyncio
import time
from collections import deque

from cacheproxy._daemon.counters import READ_RESULTS, Counters
from cacheproxy._protocol.urls import STORES

STEP_S = 2.0
KEPT_S = 15 * 60


class History:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._started_at = time.monotonic()
        self.samples = deque([self.now()], maxlen=int(KEPT_S / STEP_S) + 1)

    async def record(self) -> None:
        while True:
            await asyncio.sleep(STEP_S)
            self.samples.append(self.now())

    def now(self) -> dict[str, float]:
        """Totals since the start."""
        counters, now = self._counters, time.monotonic()
        reads, origins = counters.reads, counters.origins
        # An absent object is an answer, and no sign of a sick origin.
        errors = {
            s: sum(o.errors.values()) - o.errors.get("not_found", 0) for s, o in origins.items()
        }
        return {
            "uptime_s": round(now - self._started_at, 3),
            **{result: reads[result] for result in READ_RESULTS},
            "read_bytes": sum(counters.read_bytes.values()),
            "fetched_bytes": sum(origin.fetched_bytes for origin in origins.values()),
            "waited_s": round(counters.blocked.total_s(now), 3),
            **{f"{store}_errors": errors.get(store, 0) for store in STORES},
        }
