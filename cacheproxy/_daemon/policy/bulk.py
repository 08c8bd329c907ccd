"""When one listing should take the place of many rechecks.

A page checks a thousand objects and costs as much as 12.5 single requests.
"""

from collections import deque

from cacheproxy._daemon.model import folder_of

_RECHECKS_TO_LIST = 8
_WITHIN_S = 30.0
_CHECKS_A_PAGE_COSTS = 12.5
_PAGES_ON_TRUST = 2
_PAGES_FOR_NO_READER = 8
_REST_S = 300.0
# After this many listings in vain, the whole bucket rests.
_MOST_RESTING = 4


class Suspects:
    """The keys of one bucket that lately needed a request of their own."""

    def __init__(self) -> None:
        # Longer than one trigger, so that a reader who goes folder by folder widens the listing.
        self._keys: deque[str] = deque(maxlen=2 * _RECHECKS_TO_LIST)
        self._unlisted = 0
        self._last_at = 0.0
        self._resting_until: dict[str, float] = {}

    def note(self, key: str, now: float) -> list[str]:
        """The prefixes worth a listing now, the widest first."""
        if now - self._last_at > _WITHIN_S:
            self._keys.clear()
            self._unlisted = 0
        self._last_at = now
        if key in self._keys:
            return []
        self._keys.append(key)
        self._unlisted += 1
        if self._unlisted < _RECHECKS_TO_LIST:
            return []
        self._unlisted = 0
        self._resting_until = {p: until for p, until in self._resting_until.items() if until > now}
        if len(self._resting_until) >= _MOST_RESTING:
            return []
        keys = list(self._keys)
        prefixes = [folder_of(_common_start(keys)), _common_start(keys[-_RECHECKS_TO_LIST:])]
        prefixes.insert(1, folder_of(prefixes[1]))
        return [p for p in dict.fromkeys(prefixes) if p not in self._resting_until]

    def rest(self, prefix: str, now: float) -> None:
        """Leave a prefix alone for a while: its listing was refused, or did not pay."""
        self._resting_until[prefix] = now + _REST_S


def has_paid(pages: int, refreshed: int) -> bool:
    return refreshed >= pages * _CHECKS_A_PAGE_COSTS


def is_worth_a_page(pages: int, refreshed: int, askers: int) -> bool:
    """Go on while the pages have paid, and readers still come upon expired objects."""
    is_paying = pages < _PAGES_ON_TRUST or has_paid(pages, refreshed)
    return is_paying and pages < _PAGES_FOR_NO_READER + askers


def _common_start(keys: list[str]) -> str:
    first, last = min(keys), max(keys)
    differing = (i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return first[: next(differing, len(first))]
