"""The disks' catalogues together, and which of them may have missed a change.

A disk that was away holds rows of versions that may have been replaced since. So the catalogues
that are kept in step share a list of random stamps, and get a new one at each start and whenever
one of them drops out. One that lacks another's last stamp is distrusted: its bytes stay, and each
of its objects is checked at the origin before it is served.
"""

import asyncio
import secrets
from collections.abc import Iterator
from itertools import chain

from cacheproxy._daemon.cache.persistence import Persistence
from cacheproxy._daemon.tasks import Tasks

# A disk that is away for more starts than this also has the others distrusted.
_MOST_STAMPS = 256
# Shorter than a write waits for the catalogue.
_PATIENCE_WITH_ONE_S = 0.5


def new_stamp() -> int:
    return secrets.randbits(63)


class Catalogues:
    def __init__(self, each: list[Persistence]) -> None:
        self._each = each
        self._stamps: list[int] = []
        self._tasks = Tasks()
        # They lack the last stamp, so nobody need wait for them.
        self._left_behind = set(each)

    def __getitem__(self, disk: int) -> Persistence:
        return self._each[disk]

    def __iter__(self) -> Iterator[Persistence]:
        return iter(self._each)

    def begin(self, opened: list[Persistence]) -> None:
        """Judge the catalogues that are there at the start by one another."""
        last_stamps = {it.stamps[-1] for it in opened if it.stamps}
        for each in opened:
            each.is_distrusted |= bool(each.stamps) and not last_stamps <= set(each.stamps)
        trusted_last = sorted(opened, key=lambda it: not it.is_distrusted)
        self._stamps = list(dict.fromkeys(chain.from_iterable(it.stamps for it in trusted_last)))
        self._left_behind.difference_update(opened)
        self._add_stamp()

    def admit_late(self, late: Persistence) -> bool:
        """True if it has seen a time that the others missed."""
        late.is_distrusted = True
        unknown = [stamp for stamp in late.stamps if stamp not in self._stamps]
        self._stamps = unknown + self._stamps
        self._add_stamp()
        return bool(unknown)

    def is_in_step(self, each: Persistence) -> bool:
        return each not in self._left_behind

    async def take_back(self, each: Persistence) -> None:
        """Let one that was left behind catch up, if it can by now."""
        if each in self._left_behind and await each.flush():
            self._left_behind.discard(each)
            await self.flush()

    async def flush(self) -> bool:
        """Make all that is known so far outlast a crash. False if no catalogue can record it."""
        while in_step := [each for each in self._each if each not in self._left_behind]:
            stamps = self._stamps
            flushes = {self._tasks.spawn(each.flush(stamps)): each for each in in_step}
            pending = set(flushes)
            try:
                while pending and not any(map(_has_succeeded, flushes)):
                    _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                if pending:
                    await asyncio.wait(pending, timeout=_PATIENCE_WITH_ONE_S)
            finally:
                for flush in pending:
                    flush.cancel()
            laggards = [each for flush, each in flushes.items() if not _has_succeeded(flush)]
            if len(laggards) in (0, len(in_step)):
                return not laggards
            self._left_behind.update(laggards)
            self._add_stamp()
        return False

    async def close(self) -> None:
        await self._tasks.close()

    def _add_stamp(self) -> None:
        self._stamps = [*self._stamps, new_stamp()][-_MOST_STAMPS:]


def _has_succeeded(flush: asyncio.Task[bool]) -> bool:
    return flush.done() and not flush.cancelled() and flush.result()
