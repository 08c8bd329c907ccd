"""How recent a peer's check of a key must be, so that it undoes nothing that this node has learned.

The index forgets a key with its last block, so this is kept apart, by the key's slot. Keys that
share a slot cost one another a recheck at worst.
"""

from array import array

from cacheproxy._daemon.policy.placement import SLOTS, slot_of


class News:
    def __init__(self) -> None:
        self._of_all_at = 0.0
        self._at = array("d", [0.0]) * SLOTS
        self._sources: list[str | None] = [None] * SLOTS

    def note(self, url: str, now: float) -> None:
        self._at[slot_of(url)] = now

    def note_of_all(self, now: float) -> None:
        self._of_all_at = now

    def note_source(self, url: str, source: str, now: float) -> None:
        """One source never goes back to an older version, but another may be behind it."""
        slot = slot_of(url)
        if self._sources[slot] not in (None, source):
            self._at[slot] = now
        self._sources[slot] = source

    def latest_at(self, url: str) -> float:
        return max(self._of_all_at, self._at[slot_of(url)])
