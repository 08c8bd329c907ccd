"""Which version of each key is the current one. What we learn wins at once.

Answers can overtake one another, so the latest to arrive need not be the latest. Each pending
check therefore collects its conflicts: the versions that others saw while it was out. An answer
that disagrees with them is not believed.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from cacheproxy._daemon.blocks import Block, CachedObject
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.policy.freshness import Freshness

# Among conflicts: the key was absent, or was changed to we know not what.
ABSENT = ""
UNKNOWN = "?"
# A listing has fractions of a second where a header has none.
_SAME_TIME_S = 1.0
# A write that got no answer may still land. Until this has passed, each read asks the origin.
DOUBT_S = 15 * 60.0


@dataclass(slots=True, eq=False)
class PendingCheck:
    """A request about a key's current version, shared by all who wait for the answer."""

    asked_at: float
    wants_body: bool
    # A peer may answer, by a check of its own since then. With None, only the origin may.
    peer_since: float | None = None
    # A peer has, by an earlier check. ``asked_at`` is then the time of that.
    is_aged: bool = False
    conflicts: set[str] = field(default_factory=set)
    has_ended: bool = False
    # Most have no waiter but the one who asked.
    awaited: asyncio.Event | None = None
    # With neither of these it was given up, and whoever waited asks again.
    cached: CachedObject | None = None
    error: BaseException | None = None

    async def ended(self) -> None:
        self.awaited = self.awaited or asyncio.Event()
        if not self.has_ended:
            await self.awaited.wait()


class Revalidator:
    def __init__(self, cache: CacheIndex, freshness: Freshness, counters: Counters) -> None:
        self.pending: dict[str, list[PendingCheck]] = {}
        # By URL, until when a write with no known outcome may still land.
        self.in_doubt: dict[str, float] = {}
        # Told of each cached version that proves replaced or deleted.
        self.on_change: Callable[[CachedObject], None] = lambda cached: None
        # Told when something is learned of a key, or with None of any, that the index forgets.
        self.on_news: Callable[[str | None], None] = lambda url: None
        self._cache = cache
        self._freshness = freshness
        self._counters = counters

    def lookup(self, url: str, now: float, job_began_at: float | None) -> CachedObject | None:
        """The cached version, if it may be served as it is."""
        cached = self._cache.get(url)
        if cached is None or url in self.in_doubt:
            return None
        times = cached.info.modified_at, cached.checked_at, now, job_began_at
        return cached if self._freshness.holds(url, *times) else None

    def lookup_small(self, url: str, now: float, job_began_at: float | None) -> Block | None:
        """The same for the block of a small object that is on the disk."""
        block, table = self._cache.small_block(url), self._cache.table
        if block is None or url in self.in_doubt:
            return None
        times = table.modified_s[block.slot], table.checked_at[block.slot], now, job_began_at
        return block if self._freshness.holds(url, *times) else None

    def begin(self, url: str, asked_at: float, *, wants_body: bool) -> PendingCheck:
        check = PendingCheck(asked_at, wants_body=wants_body)
        self.pending.setdefault(url, []).append(check)
        return check

    def to_share(
        self, url: str, not_before: float, *, may_be_older: bool, is_for_peer: bool = False
    ) -> PendingCheck | None:
        for check in reversed(self.pending.get(url, ())):
            if is_for_peer and check.peer_since is not None:
                continue  # It may be waiting for that very peer.
            # An older GET still brings the bytes, which a cheaper check can then confirm.
            is_of_use = check.asked_at >= not_before or (may_be_older and check.wants_body)
            # A GET that is contradicted asks again, which is cheaper than a second one now.
            is_doomed = UNKNOWN in check.conflicts if check.wants_body else check.conflicts
            if is_of_use and not is_doomed:
                return check
        return None

    def conclude(self, url: str, check: PendingCheck, info: ObjectInfo | None) -> None:
        """End a check, and believe its answer if it has one that nothing contradicts."""
        checks = self.pending.get(url, [])
        if check in checks:
            checks.remove(check)
            if not checks:
                del self.pending[url]
        check.has_ended = True
        if check.awaited is not None:
            check.awaited.set()
        if info is not None and check.conflicts <= {info.version}:
            check.cached = self.observe(url, info, check.asked_at)

    def is_undisturbed(self, url: str, check: PendingCheck) -> bool:
        """Whether nobody else has asked for the key, or heard of it, since the check began."""
        return not (check.conflicts or check.awaited) and len(self.pending[url]) == 1

    def observe(self, url: str, info: ObjectInfo, asked_at: float) -> CachedObject:
        """Make ``info`` the current version."""
        self.note_conflict(url, info.version)
        cached = self._cache.get(url)
        if cached is not None:
            if cached.size == info.size and cached.info.version == info.version:
                self.enrich(cached, info)
                self._confirm(cached, asked_at)
                return cached
            self.lose(cached)
        cached = CachedObject(url, info, asked_at)
        self._cache.insert(cached)
        return cached

    def observe_absent(self, url: str) -> None:
        self.note_conflict(url, ABSENT)
        if (cached := self._cache.get(url)) is not None:
            self.lose(cached)

    def observe_listed(self, url: str, listed: ObjectInfo, asked_at: float) -> bool:
        """True if the listing confirms a cached version."""
        if listed.version:
            self.note_conflict(url, listed.version)
        if not listed.complete and self._confirms_small(url, listed, asked_at):
            return True
        cached = self._cache.get(url)
        if cached is None:
            return False
        info = cached.info
        if listed.size != info.size or listed.version not in ("", info.version):
            if asked_at > cached.checked_at > 0:
                self.lose(cached)
            else:
                self.distrust(cached)
        elif listed.version and abs(listed.modified_at - info.modified_at) <= _SAME_TIME_S:
            if not cached.checked_at:
                return False  # The listing may be older than what raised the doubt.
            if listed.complete:
                self.enrich(cached, listed)
            self._confirm(cached, asked_at)
            return True
        elif listed.version:
            # The same bytes were written again, perhaps with other headers.
            self.distrust(cached)
        return False

    def enrich(self, cached: CachedObject, info: ObjectInfo) -> ObjectInfo:
        """Add what another answer shows of the same version."""
        known = cached.info
        if not info.complete:
            if known.complete and abs(known.modified_at - info.modified_at) <= _SAME_TIME_S:
                return known
            info = replace(
                info,
                checksums=info.checksums or known.checksums,
                headers=info.headers or known.headers,
            )
        if info != known:
            self._cache.describe(cached, info)
        return info

    def lose(self, cached: CachedObject) -> None:
        """The origin no longer has this version."""
        if self._cache.is_current(cached):
            self._counters.invalidations += cached.has_blocks
            self.on_change(cached)
            self.on_news(cached.url)
            self._cache.drop(cached)

    def distrust(self, cached: CachedObject) -> None:
        """Keep its bytes, and ask the origin before serving them again."""
        self._cache.note_check(cached, 0.0)
        self.on_news(cached.url)

    def forget(self, url: str) -> None:
        self.on_news(url)
        self.note_conflict(url, UNKNOWN)
        self._cache.forget(url)

    def doubt(self, url: str) -> None:
        """Like ``forget``, but the bytes stay until the origin says otherwise."""
        if (cached := self._cache.get(url)) is None:
            self.forget(url)
        else:
            self.note_conflict(url, UNKNOWN)
            self.distrust(cached)

    def note_unanswered_write(self, url: str, now: float) -> None:
        self.in_doubt[url] = now + DOUBT_S

    def end_doubts(self, now: float) -> None:
        for url in [url for url, until in self.in_doubt.items() if until <= now]:
            del self.in_doubt[url]
            self.doubt(url)

    def note_conflict(self, url: str, version: str) -> None:
        for check in self.pending.get(url, ()):
            check.conflicts.add(version)

    def _confirms_small(self, url: str, listed: ObjectInfo, asked_at: float) -> bool:
        """What most of a listing comes to, told from the index's columns alone."""
        table = self._cache.table
        slot = block.slot if (block := table.find(url)) else 0
        is_same = (
            0 < table.checked_at[slot] < asked_at
            and table.lengths[slot] == listed.size
            and abs(listed.modified_at - table.modified_s[slot]) < _SAME_TIME_S
            and table.version(slot) == listed.version
        )
        if is_same:
            self._cache.repeat_check(url, slot, asked_at)
        return is_same

    def _confirm(self, cached: CachedObject, asked_at: float) -> None:
        if asked_at > cached.checked_at:
            self._cache.note_check(cached, asked_at)
