"""Who holds which path, and until when. A loan is one link, shared by all its holders."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.policy.plan import Plan
from cacheproxy._daemon.store.files import DamagedBlockError
from cacheproxy._daemon.store.links import Links, remove_link
from cacheproxy._daemon.store.volume import Volume
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.errors import LimitExceededError, NotFoundError
from cacheproxy._protocol.limits import BARE_PATH_S, PATH_AHEAD_S, RECENT_PATHS
from cacheproxy._protocol.urls import shown

_MOST_HOLDERS = 4096
_MOST_KEPT_PATHS = 100_000
# A holder's latest bare paths outlast their time, within this part of the cache.
_RECENT_SHARE = 1 / 8
_LINKS_A_TURN = 512


@dataclass(slots=True, eq=False)
class Loan:
    # The file's first block.
    block: Block
    size: int
    path: str
    # The room that it keeps from other objects. A pinned one keeps none of its own.
    weight_bytes: int
    users: int = 0
    is_linked: bool = False
    # So that those who ask at once share one verification.
    linking: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(slots=True, eq=False)
class Holder:
    """One client process."""

    seen_at: float
    connections: int = 0
    # By the client's own tokens, until it gives them back.
    kept: dict[str, Loan] = field(default_factory=dict)
    timed: deque[tuple[float, list[Loan]]] = field(default_factory=deque)
    recent: OrderedDict[Loan, None] = field(default_factory=OrderedDict)
    recent_bytes: int = 0
    # The manifest whose entries it was last given ahead.
    plan: Plan | None = None


class Loans:
    def __init__(
        self,
        cache: CacheIndex,
        tasks: Tasks,
        clock: Callable[[], float],
        idle_s: Callable[[], float],
    ) -> None:
        # By file.
        self.by_file: dict[int, Loan] = {}
        self.weight_bytes = 0
        self._cache = cache
        self._tasks = tasks
        self._clock = clock
        self._idle_s = idle_s
        self._links = Links()
        self._holders: dict[str, Holder] = {}
        self._ended: list[Loan] = []
        self._removal: asyncio.Task[None] | None = None

    def holder(self, name: str) -> Holder:
        if (holder := self._holders.get(name)) is None:
            if len(self._holders) >= _MOST_HOLDERS:
                raise LimitExceededError(f"{_MOST_HOLDERS} processes hold paths: end some")
            holder = self._holders[name] = Holder(0.0)
        holder.seen_at = self._clock()
        return holder

    @contextmanager
    def holding(self, name: str, has_left: Callable[[], bool]) -> Iterator[None]:
        """Around a connection that lasts as long as the holder's process."""
        if (holder := self._holders.get(name)) is None:
            raise NotFoundError(f"there is no holder {shown(name)}: ask for a path first")
        holder.connections += 1
        try:
            yield
        finally:
            holder.connections -= 1
            holder.seen_at = self._clock()
            if not holder.connections and has_left():
                self._dismiss(name)

    def borrow(self, block: Block, size: int) -> Loan:
        """Of a file that is cached. The caller links it, and must ``give_back``."""
        cache = self._cache
        if (loan := self.by_file.get(block.file_id)) is None:
            path = self._links.new_path(cache.volume.files[block.disk], block.url)
            is_pinned = cache.keeping.is_pinned(block.url)
            weight_bytes = 0 if is_pinned else cache.space.charge(block.url, size)
            loan = self.by_file[block.file_id] = Loan(block, size, path, weight_bytes)
            self.weight_bytes += weight_bytes
            cache.hold(block.url)
            # So that it counts even once it has left the cache.
            cache.volume[block.disk].open_counts[block.file_id] += 1
        loan.users += 1
        return loan

    def give_back(self, loans: Iterable[Loan]) -> None:
        for loan in loans:
            loan.users -= 1
            if not loan.users:
                del self.by_file[loan.block.file_id]
                self._ended.append(loan)
        if self._ended and self._removal is None:
            self._removal = self._tasks.spawn(self._remove_ended())

    def keep(self, holder: Holder, token: str, loan: Loan) -> None:
        """Until ``release``."""
        if len(holder.kept) >= _MOST_KEPT_PATHS:
            raise LimitExceededError(f"a process holds at most {_MOST_KEPT_PATHS:,} shared paths")
        loan.users += 1
        self.release(holder, [token])
        holder.kept[token] = loan

    def release(self, holder: Holder, tokens: Iterable[str]) -> None:
        self.give_back([holder.kept.pop(token) for token in tokens if token in holder.kept])

    def keep_a_while(self, holder: Holder, asked: Loan, ahead: list[Loan]) -> None:
        """For bare paths, of which nobody says when they are done with."""
        for loan in (loans := [asked, *ahead]):
            loan.users += 1
        holder.timed.append((self._clock() + PATH_AHEAD_S + BARE_PATH_S, loans))
        if asked not in holder.recent:
            asked.users += 1
            holder.recent[asked] = None
            holder.recent_bytes += asked.size
        holder.recent.move_to_end(asked)
        most_bytes = asked.size + _RECENT_SHARE * self._cache.space.limit_bytes / len(self._holders)
        while len(holder.recent) > RECENT_PATHS or holder.recent_bytes > most_bytes:
            oldest, _ = holder.recent.popitem(last=False)
            holder.recent_bytes -= oldest.size
            self.give_back([oldest])

    def expire(self) -> None:
        now = self._clock()
        for name, holder in list(self._holders.items()):
            while holder.timed and holder.timed[0][0] <= now:
                self.give_back(holder.timed.popleft()[1])
            if not (holder.connections or holder.timed) and now - holder.seen_at > self._idle_s():
                self._dismiss(name)

    def remove_stale_links(self) -> None:
        for volume in self._cache.volume:
            self._tasks.spawn(self._remove_stale_links(volume))

    async def settle(self) -> None:
        """Wait until the links that nobody holds are gone."""
        if self._removal is not None:
            await asyncio.shield(self._removal)

    async def close(self) -> None:
        for name in list(self._holders):
            self._dismiss(name)
        await self.settle()

    def _dismiss(self, name: str) -> None:
        if (holder := self._holders.pop(name, None)) is not None:
            timed = [loan for _, loans in holder.timed for loan in loans]
            self.give_back([*holder.kept.values(), *holder.recent, *timed])

    async def _remove_ended(self) -> None:
        try:
            while loans := self._ended[:_LINKS_A_TURN]:
                del self._ended[:_LINKS_A_TURN]
                await asyncio.gather(*starmap(self._remove, by_volume(self._cache, loans)))
        finally:
            self._removal = None

    async def _remove(self, volume: Volume, loans: list[Loan]) -> None:
        try:
            for loan in await volume.on_a_thread(partial(_unlink_all, loans)):
                self._cache.note_unreadable(loan.block, DamagedBlockError())
        except OSError:
            volume.count_error()
        finally:
            for loan in loans:
                self.weight_bytes -= loan.weight_bytes
                volume.let_go(loan.block.file_id)
                self._cache.let_go(loan.block.url)

    async def _remove_stale_links(self, volume: Volume) -> None:
        try:
            await volume.in_the_background(self._links.remove_stale, volume.files)
        except OSError:
            volume.count_error()


def by_volume(cache: CacheIndex, loans: list[Loan]) -> list[tuple[Volume, list[Loan]]]:
    disks = {loan.block.disk for loan in loans}
    return [(cache.volume[disk], [it for it in loans if it.block.disk == disk]) for disk in disks]


def _unlink_all(loans: list[Loan]) -> list[Loan]:
    """Gives those whose files were written to."""
    return [it for it in loans if not remove_link(it.block.file_id, it.size, it.path)]
