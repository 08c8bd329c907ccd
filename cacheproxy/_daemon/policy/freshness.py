"""Whether a cached version may be served without asking the origin."""

# How long a client may read the files of a grant without asking again.
LEASE_S = 0.5
# For a check whose time is not known.
LONG_AGO = 1.0
_SHARE_OF_AGE = 0.1


class Freshness:
    def __init__(self, ttl_s: float, immutable: tuple[str, ...]) -> None:
        self.set_rules(ttl_s, immutable)

    def set_rules(self, ttl_s: float, immutable: tuple[str, ...]) -> None:
        self.ttl_s = ttl_s
        self._immutable = immutable

    def is_immutable(self, url: str) -> bool:
        return url.startswith(self._immutable)

    def holds(
        self, url: str, modified_at: float, checked_at: float, now: float, since: float | None
    ) -> bool:
        """``since`` is when the job began, for a read that a live one is expecting."""
        if since is None:
            # What changed lately is likely to change again.
            age_s = now - checked_at
            is_recent = age_s < self.ttl_s and age_s < _SHARE_OF_AGE * (checked_at - modified_at)
        else:
            is_recent = checked_at >= since
        return checked_at > 0 and (is_recent or url.startswith(self._immutable))
