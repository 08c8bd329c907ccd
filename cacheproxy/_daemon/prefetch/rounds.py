"""What peers will ask of this owner, as jobs of its own.

The shares that come at about the same time, as at the start of an epoch, are merged into one
manifest: a round. So an owner has a few jobs more, however many nodes there are. A share that
is lost or left out costs its plan, and no read.
"""

import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field

from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.policy.plan import Expected
from cacheproxy._daemon.policy.shares import Use, merge
from cacheproxy._daemon.prefetch.jobs import Jobs
from cacheproxy._daemon.prefetch.manifest import Lease
from cacheproxy._daemon.prefetch.sharing import MOST_ENTRIES_AHEAD
from cacheproxy._protocol.errors import CacheProxyError

log = logging.getLogger(__name__)

_MOST_ROUNDS = 16
_MOST_UNMERGED_USES = 2 * MOST_ENTRIES_AHEAD
# A round begins once no share has come for this long, or the first has waited so many times that.
_QUIET_S = 0.25
_MOST_QUIETS = 8


@dataclass(slots=True, eq=False)
class Share:
    # When its job began, on our clock.
    since: float
    uses: list[Use] = field(default_factory=list)
    round: Lease | None = None


class Rounds:
    def __init__(self, jobs: Jobs, clock: Callable[[], float]) -> None:
        self.quiet_s = _QUIET_S
        self._jobs = jobs
        self._leases = jobs.scheduler.leases
        self._clock = clock
        self._unmerged_uses = 0
        # Whole shares, with when each came on the monotonic clock.
        self._gathered: dict[Share, float] = {}
        self._rounds: dict[Lease, set[Share]] = {}

    def add(self, share: Share, uses: list[Use], *, is_last: bool) -> None:
        if share.round is None:
            if self._unmerged_uses < _MOST_UNMERGED_USES:
                share.uses += uses
                self._unmerged_uses += len(uses)
            if is_last and share.uses:
                self._gathered.setdefault(share, time.monotonic())

    def withdraw(self, share: Share) -> None:
        self._unmerged_uses -= len(share.uses)
        share.uses = []
        self._gathered.pop(share, None)
        if share.round in self._rounds:
            self._rounds[share.round].discard(share)

    def expect(self, shares: Iterable[Share], read: Entry, index: int) -> Expected | None:
        """The entry that a read of the node with these shares stands for."""
        for job in dict.fromkeys(share.round for share in shares):
            if job is not None and (expected := job.expect(read, index)) is not None:
                return expected
        return None

    async def keep_house(self) -> None:
        for job, shares in list(self._rounds.items()):
            job.renewed_at = self._clock()
            if not shares or job.ended.is_set():
                del self._rounds[job]
                self._jobs.close_job(job.name)
        if self._gathered and len(self._rounds) < _MOST_ROUNDS:
            first_at, last_at = min(self._gathered.values()), max(self._gathered.values())
            if time.monotonic() >= min(
                last_at + self.quiet_s, first_at + _MOST_QUIETS * self.quiet_s
            ):
                await self._begin(list(self._gathered))

    async def _begin(self, shares: list[Share]) -> None:
        entries = merge(share.uses for share in shares)
        for share in shares:
            self.withdraw(share)
        try:
            job = self._jobs.open(f"peers-{secrets.token_hex(4)}", max(it.since for it in shares))
            job.is_for_peers = True
            self._rounds[job] = set(shares)
            for share in shares:
                share.round = job
            await self._jobs.post(_at_once(entries), job=job.name, warm=False)
        except CacheProxyError as error:
            log.warning("cannot plan for the reads of peers: %s", error)


async def _at_once(entries: list[Entry]) -> AsyncIterator[list[Entry]]:
    yield entries
