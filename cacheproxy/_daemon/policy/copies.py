"""Blocks that another node owns, and that have been read here. They are the first to go.

To lose one costs a request to its owner. To lose any other block costs the cluster a fetch.
"""

from collections.abc import Callable

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.columns import grow
from cacheproxy._daemon.policy.recency import Links, Recency

# The latest may be in the middle of a read, or wanted by the node's other ranks.
_KEPT_SHARE = 1 / 32
_SLOTS_TO_GROW_BY = 1024


class Copies:
    def __init__(self, owns: Callable[[str, int], bool]) -> None:
        self._owns = owns
        self._links = Links()
        self._order = Recency(self._links)
        self._bytes = 0

    def note_read(self, block: Block) -> None:
        self.remove(block)
        if not self._owns(block.url, block.start):
            if block.slot >= len(self._links.older):
                grow(self._links.older, block.slot + _SLOTS_TO_GROW_BY)
                grow(self._links.newer, block.slot + _SLOTS_TO_GROW_BY)
            self._order.add_newest(block.slot)
            self._bytes += block.length

    def remove(self, block: Block) -> None:
        slot, older = block.slot, self._links.older
        if slot == self._order.oldest or (slot < len(older) and older[slot]):
            self._order.remove(slot)
            older[slot] = 0
            self._bytes -= block.length

    def victim(self, block_at: Callable[[int], Block], capacity_bytes: int) -> Block | None:
        while self._bytes > _KEPT_SHARE * capacity_bytes:
            block = block_at(self._order.oldest)
            if not self._owns(block.url, block.start):
                return block
            self.remove(block)  # The members have changed.
        return None
