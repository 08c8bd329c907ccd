"""Whether a cached version may be served without asking the origin."""

from math import inf

from cacheproxy._daemon.blocks import CachedObject

# How long a client may read the files of a grant without asking again.
LEASE_S = 0.5
_SHARE_OF_AGE = 0.1


class Freshness:
    def __init__(self, ttl_s: float, immutable: tuple[str, ...]) -> None:
        self.ttl_s = ttl_s
        self._immutable = immutable

    def is_immutable(self, url: str) -> bool:
        return url.startswith(self._immutable)

    def trust_s(self, url: str, modified_at: float, checked_at: float) -> float:
        """How long a check holds. What changed lately is likely to change again."""
        if url.startswith(self._immutable):
            return inf
        return min(self.ttl_s, max(0.0, _SHARE_OF_AGE * (checked_at - modified_at)))


def is_fresh(cached: CachedObject, now: float, job_began_at: float | None) -> bool:
    """``job_began_at`` is given for a read that a live job is expecting."""
    if job_began_at is None:
        return now - cached.checked_at < cached.trusted_for_s
    return cached.checked_at >= job_began_at or cached.trusted_for_s == inf
