"""Tells each owner its share of this node's manifests, some way ahead of the scheduler."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.peers import messages
from cacheproxy._daemon.peers.cluster import Cluster
from cacheproxy._daemon.peers.messages import MAX_USES_A_MESSAGE
from cacheproxy._daemon.policy.shares import Use, split
from cacheproxy._daemon.prefetch.manifest import Lease, Manifest

# Of all manifests together. An owner holds about as many unpacked, until it has merged them.
MOST_ENTRIES_AHEAD = 2**20
# So many are placed in one turn of the loop.
ENTRIES_A_STEP = 2048
_PAGE_ENTRIES = 1024


@dataclass(slots=True)
class _Stretch:
    id: int
    positions: range
    owners: set[str] = field(default_factory=set)


class Sharing:
    def __init__(
        self, cluster: Cluster, leases: dict[str, Lease], clock: Callable[[], float]
    ) -> None:
        self._cluster = cluster
        self._leases = leases
        self._clock = clock
        self._ids = count()
        self._told: dict[Manifest, list[_Stretch]] = {}
        self._changes = cluster.changes

    async def tell_owners(self) -> None:
        self._withdraw(everything=self._changes != self._cluster.changes)
        self._changes = self._cluster.changes
        # An object's size says whether it has one owner, and the first fetch tells a size.
        jobs = [it for it in self._leases.values() if it.sized]
        jobs = [it for it in jobs if not (it.speculative or it.is_for_peers)]
        for job in jobs if self._cluster.links else ():
            # A later epoch waits, since an owner takes what it is told to be next.
            manifest = next((it for it in job.plans if it.cursor.pointer < it.cursor.total), None)
            if manifest is not None and not manifest.is_growing:
                await self._tell(manifest, MOST_ENTRIES_AHEAD // len(jobs))

    def _withdraw(self, *, everything: bool) -> None:
        for manifest, stretches in list(self._told.items()):
            is_void = everything or not manifest.live
            while stretches and (is_void or manifest.cursor.floor >= stretches[0].positions.stop):
                stretch = stretches.pop(0)
                for link in filter(None, map(self._cluster.links.get, stretch.owners)):
                    link.tell(messages.Withdraw(stretch.id))
            if not stretches:
                del self._told[manifest]

    async def _tell(self, manifest: Manifest, most: int) -> None:
        first, stretches = manifest.cursor.pointer, self._told.get(manifest, [])
        start = max(first, stretches[-1].positions.stop) if stretches else first
        end = min(manifest.cursor.total, first + most)
        if start >= end or start - first > most // 2:
            return
        stretch = _Stretch(next(self._ids), range(start, end))
        self._told[manifest] = [*stretches, stretch]
        uses: list[Use] = []
        while start < end and (entries := await _page(manifest, start, end)):
            uses += enumerate(entries, start - first)
            start += len(entries)
            if start == end or len(uses) >= ENTRIES_A_STEP:
                shares = split(uses, self._cluster.placement, manifest.job.likely_bytes)
                uses = []
                for owner, share in shares.items():
                    self._send(stretch, manifest, owner, share, is_last=False)
        for owner in stretch.owners:
            self._send(stretch, manifest, owner, [], is_last=True)

    def _send(
        self, stretch: _Stretch, manifest: Manifest, owner: str, share: list[Use], *, is_last: bool
    ) -> None:
        if (link := self._cluster.links.get(owner)) is not None:
            stretch.owners.add(owner)
            age_s = self._clock() - manifest.job.began_at
            for at in range(0, len(share) or 1, MAX_USES_A_MESSAGE):
                uses = share[at : at + MAX_USES_A_MESSAGE]
                link.tell(messages.Share(stretch.id, age_s, uses, is_last))


async def _page(manifest: Manifest, start: int, end: int) -> list[Entry]:
    """Empty if the manifest has gone, or its reader is far past."""
    await asyncio.sleep(0)
    for _ in range(2):
        if not manifest.live or start < manifest.cursor.base:
            break
        if entries := manifest.pages.get(start, min(_PAGE_ENTRIES, end - start)):
            return entries
        with suppress(OSError):
            await manifest.pages.load(start)
    return []
