"""What a daemon did between two readings of its status."""

from dataclasses import dataclass
from typing import Any

Status = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Activity:
    seconds: float
    reads: int
    # Reads that were on disk from before, and reads that were fetched ahead of their reader.
    hits: int
    prefetched: int
    read_bytes: int
    # Those of the hits, which cost the origin no body.
    saved_bytes: int
    fetched_bytes: int
    origin_errors: int
    # The time in which at least one reader waited for the origin.
    waited_s: float
    # Of one core.
    cpu_share: float
    cpu_wait_share: float
    peer_bytes: int = 0

    @property
    def hit_rate(self) -> float | None:
        """The share of reads that found their bytes on the disk."""
        return (self.hits + self.prefetched) / self.reads if self.reads else None


def activity_between(before: Status | None, after: Status) -> Activity:
    """Since the daemon's start if there is no ``before``, or if it has restarted since."""
    now = _totals(after)
    if before is not None and before["instance"] == after["instance"]:
        now = {name: now[name] - earlier for name, earlier in _totals(before).items()}
    seconds = max(now["seconds"], 0.001)
    shares = {"cpu_share": now.pop("cpu_s"), "cpu_wait_share": now.pop("cpu_wait_s")}
    return Activity(**now, **{name: spent_s / seconds for name, spent_s in shares.items()})


def _totals(status: Status) -> dict[str, Any]:
    origins = status["origins"].values()
    return {
        "seconds": status["uptime_s"],
        "reads": sum(status["reads"].values()),
        "hits": status["reads"]["hit"],
        "prefetched": status["reads"]["prefetched"],
        "read_bytes": sum(status["read_bytes"].values()),
        "saved_bytes": status["read_bytes"]["hit"],
        "fetched_bytes": sum(origin["fetched_bytes"] for origin in origins),
        "peer_bytes": (status.get("cluster") or {}).get("fetched_bytes", 0),
        "origin_errors": sum(sum(origin["errors"].values()) for origin in origins),
        "waited_s": status["waited_s"],
        "cpu_s": status["cpu"]["used_s"],
        "cpu_wait_s": status["cpu"]["waited_s"] or 0.0,
    }
