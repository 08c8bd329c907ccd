"""Which member of a cluster owns a block, by rendezvous hashing.

Blocks fall into a fixed number of slots, and a slot goes to the member with the highest score for
it. So a member that comes or goes moves its own slots and no others.
"""

from array import array
from collections.abc import Iterable
from hashlib import blake2b
from zlib import crc32

from cacheproxy._protocol.blockfile import BLOCK_BYTES

# Among 512 members, the fullest then has a seventh more than the mean.
SLOTS = 2**18
# One answer of an origin brings up to four blocks, so those have one owner.
STRIPE_BYTES = 4 * BLOCK_BYTES
_PRIME = 2**31 - 1


def slot_of(url: str, start: int = 0) -> int:
    return (crc32(url.encode()) + start // STRIPE_BYTES) % SLOTS


class Placement:
    def __init__(self, members: Iterable[str]) -> None:
        """There is at least one."""
        self.members = sorted(members)
        self._seeds = [_number(member.encode()) for member in self.members]
        # Scoring takes a step for each member, so a slot's winner is kept. It counts from 1.
        self._winners = array("H", [0]) * SLOTS

    def owner(self, url: str, start: int = 0) -> str:
        slot = slot_of(url, start)
        if not (winner := self._winners[slot]):
            number = _number(slot.to_bytes(4))
            scores = [seed * number % _PRIME for seed in self._seeds]
            winner = self._winners[slot] = 1 + scores.index(max(scores))
        return self.members[winner - 1]


def _number(text: bytes) -> int:
    return 1 + int.from_bytes(blake2b(text, digest_size=8).digest()) % (_PRIME - 1)
