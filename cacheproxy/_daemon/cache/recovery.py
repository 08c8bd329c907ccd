"""Brings the index back after a start, in the background, and saves it at a stop.

Meanwhile a read has its own shard loaded first. After a clean stop the folder's usage is known, and
new blocks are admitted at once. Otherwise they wait until every row is in and every orphan is gone.
"""

import asyncio
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import TypeVar

from cacheproxy._daemon.blocks import Block, StoredFile
from cacheproxy._daemon.cache.catalogues import new_stamp
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.cache.migration import Migration
from cacheproxy._daemon.cache.names import info_in, url_in
from cacheproxy._daemon.policy.freshness import LONG_AGO
from cacheproxy._daemon.store.catalogue import Recency, Standing, Summary
from cacheproxy._daemon.store.files import SUBFOLDERS
from cacheproxy._daemon.store.format1 import OldFolder
from cacheproxy._daemon.store.rows import SHARDS, Row, blocks_in, digest_of, shard_of
from cacheproxy._daemon.tasks import Tasks

T = TypeVar("T")

_SWEEP_PATIENCE_S = 10.0
# Of one shard, while its disk hangs. Beyond this, all its rows pass for out of date.
_MOST_OVERTAKEN = 2048
_FILES_A_TURN = 256


async def drop_vanished(cache: CacheIndex, urls: Iterable[str]) -> None:
    """Take out of the index those blocks of these objects whose files someone has deleted."""
    blocks = [block for url in urls for block in cache.blocks_of(url)]
    for volume in cache.volume:
        own = [block for block in blocks if block.disk == volume.number]
        # A disk that fails tells nothing of its files, and their readers will cope.
        with suppress(OSError):
            for start in range(0, len(own), _FILES_A_TURN):
                some = own[start : start + _FILES_A_TURN]
                look = partial(volume.files.missing, [block.file_id for block in some])
                missing = await volume.on_a_thread(look)
                _drop_missing(cache, [block for block in some if block.file_id in missing])


class Recovery:
    """Of all disks. One that hangs or has vanished is not waited for."""

    def __init__(
        self, cache: CacheIndex, old: list[OldFolder], tasks: Tasks, clock: Callable[[], float]
    ) -> None:
        self.loaded = asyncio.Event()
        self.is_loading = True
        self.disks = [DiskRecovery(cache, *each, tasks, clock) for each in enumerate(old)]
        self._cache = cache
        self._tasks = tasks
        self._loading: list[DiskRecovery] = []

    def take_stock(self) -> None:
        self._loading = [it for it in self.disks if it.is_loading and it.has_begun]
        self._cache.on_overtaken = self._note_overtaken if self._loading else None
        self.is_loading = not all(disk.is_held_up for disk in self._loading)
        # With no disk to go on with, the index is as far from loaded as ever.
        self.is_loading |= len(self._loading) == len(self.disks)
        if self.is_loading:
            self.loaded.clear()
        else:
            self.loaded.set()

    async def look_up(self, urls: Iterable[str]) -> None:
        """Bring these objects into the index ahead of their turn."""
        urls = list(urls)
        shards = {shard_of(digest_of(url)) for url in urls}
        loads = [(disk, disk.start_loads(shards)) for disk in self._loading]
        for disk in [disk for disk, its in loads if await disk.wait_for(its)]:
            await disk.migration.look_up(urls)

    async def load_rows(self) -> None:
        for disk in self._loading:
            await disk.wait_for([self._tasks.spawn(disk.load_rows())])

    async def load_under(self, prefix: str) -> None:
        """Bring every object whose URL starts like this into the index."""
        await self.load_rows()
        for disk in self._loading:
            await disk.wait_for([self._tasks.spawn(disk.migration.load_under(prefix))])

    def _note_overtaken(self, url: str, is_forgotten: bool) -> None:
        for disk in self._loading:
            disk.note_overtaken(url, is_forgotten)


class DiskRecovery:
    def __init__(
        self, cache: CacheIndex, disk: int, old: OldFolder, tasks: Tasks, clock: Callable[[], float]
    ) -> None:
        self.has_begun = False
        self.is_loading = True
        self.knows_usage = False
        self.migration = Migration(cache, disk, old, clock)
        self._cache = cache
        self._disk = disk
        self._volume = cache.volume[disk]
        self._persistence = cache.persistence[disk]
        self._tasks = tasks
        self._clock = clock
        self._unloaded_bytes = 0
        self._loading: dict[int, asyncio.Task[None]] = {}
        self._sweeping_since: float | None = None
        # By shard, until it is loaded: the digests of the names whose rows are out of date.
        self._overtaken: defaultdict[int, set[int]] = defaultdict(set)

    @property
    def is_held_up(self) -> bool:
        since = self._sweeping_since
        is_stuck = since is not None and time.monotonic() - since > _SWEEP_PATIENCE_S
        return is_stuck or self._persistence.is_stalled or not self._volume.is_healthy

    async def open(self) -> None:
        persistence, volume = self._persistence, self._volume
        catalogue, standing = persistence.catalogue, Standing()
        if await persistence.call(catalogue.open):
            saved = await persistence.call(catalogue.standing)
            standing = saved or standing
        persistence.stamps, persistence.mounts = standing.stamps, standing.mounts
        persistence.is_distrusted = standing.is_distrusted
        await persistence.save()  # Replaces a catalogue that would not open.
        persistence.unloaded, persistence.catch_up = catalogue.shards(), self._catch_up
        summary = await persistence.call(catalogue.take_summary)
        if summary is None and not await volume.in_the_background(volume.files.subfolders):
            summary = Summary(0)
        is_old = await self.migration.open()
        if not persistence.stamps and (is_old or persistence.unloaded):
            # It was filled apart from any other disk.
            persistence.stamps = [new_stamp()]
        if not is_old and summary is not None:
            self.knows_usage, self._unloaded_bytes = True, summary.used_bytes

    def begin(self) -> None:
        """From now on it is told of what overtakes its rows."""
        self.has_begun = True
        self._volume.space.count(self._unloaded_bytes)
        for url in self._cache.bare_urls():
            self.note_overtaken(url, is_forgotten=False)

    async def wait_for(self, loads: list[asyncio.Task[None]]) -> bool:
        """False on a disk that hangs, whose objects then pass for absent."""
        for load in loads:
            if not await self._persistence.unless_stalled(load):
                # It is not told of all that is learned about them meanwhile.
                self._persistence.is_distrusted = True
                return False
        return True

    async def load(self, on_usage: Callable[[], Awaitable[None]]) -> None:
        """``on_usage`` is told once it is known how much the folder holds."""
        await self.load_rows()
        await self.reconcile()
        self._volume.space.count(-self._unloaded_bytes)
        self._unloaded_bytes = 0
        await self.migration.count()
        self.knows_usage = True
        await on_usage()
        await self.migration.run()
        self._persistence.catch_up = None
        self.is_loading = self._persistence.is_distrusted = False

    async def reconcile(self) -> None:
        """Delete the files that have no block, and drop the blocks that have no file."""
        cache, table = self._cache, self._cache.table
        file_ids: list[array[int]] = [array("Q") for _ in range(SUBFOLDERS)]
        appends = [each.append for each in file_ids]
        for slots in table.turns():
            is_own = map(self._disk.__eq__, table.disks[slots.start : slots.stop])
            for file_id in filter(None, compress(table.file_ids[slots.start : slots.stop], is_own)):
                appends[file_id % SUBFOLDERS](file_id)
            await asyncio.sleep(0)
        missing: set[int] = set()
        present = await self._watched(self._volume.files.subfolders)
        for number in {*present, *compress(range(SUBFOLDERS), file_ids)}:
            try:
                missing.update(await self._watched(self._sweep, number, file_ids[number]))
            except OSError as error:
                self._volume.note_error(error)
            del file_ids[number][:]
        for slots in table.turns() if missing else ():
            own = table.slots_on(self._disk, slots)
            is_missing = map(missing.__contains__, map(table.file_ids.__getitem__, own))
            _drop_missing(cache, list(map(table.block, compress(own, is_missing))))
            await asyncio.sleep(0)

    async def save(self, places: Callable[[], "array[int]"]) -> None:
        """For a stop, once nothing changes any more."""
        await self._persistence.unless_stalled(self._tasks.spawn(self._save(places)))
        await self.migration.close()

    async def _save(self, places: Callable[[], "array[int]"]) -> None:
        table, space, call = self._cache.table, self._volume.space, self._persistence.call
        catalogue = self._persistence.catalogue
        is_settled = not (self._volume.is_stalled or self._volume.has_deletions_pending)
        if not await self._persistence.flush() or not is_settled or self.is_loading:
            return
        if space.files != table.blocks_on(self._disk):
            return
        used_shards = compress(range(SHARDS), table.block_counts[self._disk])
        for shard in used_shards if self._cache.eviction.has_used_any else ():
            slots = table.slots(shard, self._disk)
            columns = (list(map(it.__getitem__, slots)) for it in (table.file_ids, places()))
            await call(catalogue.put_recency, shard, Recency(*columns))
        await call(catalogue.put_summary, Summary(space.used_bytes))

    async def _watched(self, work: Callable[..., T], *arguments: object) -> T:
        self._sweeping_since = time.monotonic()
        try:
            return await self._volume.in_the_background(work, *arguments)
        finally:
            self._sweeping_since = None

    def note_overtaken(self, url: str, is_forgotten: bool) -> None:
        if shard_of(digest := digest_of(url_in(url))) in self._persistence.unloaded:
            overtaken = self._overtaken[shard_of(digest)]
            if len(overtaken) < _MOST_OVERTAKEN:
                overtaken.add(digest)
        if is_forgotten:
            self.migration.forget(url)

    async def _catch_up(self) -> bool:
        if loads := self.start_loads(set(self._overtaken)):
            await asyncio.wait(loads)
        return await self.migration.catch_up()

    async def load_rows(self) -> None:
        for shard in sorted(self._persistence.unloaded):
            for load in self.start_loads({shard}):
                await asyncio.shield(load)

    def start_loads(self, shards: set[int]) -> list[asyncio.Task[None]]:
        wanted = shards & self._persistence.unloaded
        for shard in wanted - self._loading.keys():
            self._loading[shard] = self._tasks.spawn(self._load_shard(shard))
        return [self._loading[shard] for shard in wanted]

    async def _load_shard(self, shard: int) -> None:
        cache, persistence = self._cache, self._persistence
        try:
            read = persistence.catalogue.read
            found = await persistence.call(read, shard, was_distrusted := persistence.is_distrusted)
            if found is not None and persistence.is_distrusted and not was_distrusted:
                found = await persistence.call(read, shard, True)
            if found is None:
                # Its files are about to go as orphans, and its rows must not come back later.
                self._persistence.rebuild_shard(shard)
                return
            rows, places = _by_block(*found)
            # A check in the future means that the wall clock was set back.
            if max(map(attrgetter("checked_at"), rows), default=0) > (now := self._clock()):
                for row in rows:
                    row.checked_at = row.checked_at if row.checked_at <= now else LONG_AGO
            kinds = self._sort_out(shard, rows)
            for kind in (False, True):
                if count := kinds.count(kind):
                    some, own_places = rows, places
                    if count < len(rows):
                        is_of_kind = [it is kind for it in kinds]
                        some = list(compress(rows, is_of_kind))
                        own_places = array("q", compress(places, is_of_kind))
                    charge = cache.restore(shard, self._disk, some, own_places)
                    self._volume.space.count(-min(charge, self._unloaded_bytes))
                    self._unloaded_bytes = max(0, self._unloaded_bytes - charge)
        finally:
            self._persistence.unloaded.discard(shard)
            del self._loading[shard]

    def _sort_out(self, shard: int, rows: list[Row]) -> list[bool | None]:
        """For each row, whether it has a ``part``. None for one that is dropped here."""
        volume, overtaken = self._volume, self._overtaken.pop(shard, set())
        digests = list(map(attrgetter("digest"), rows))
        kinds: list[bool | None] = [row.part is not None for row in rows]
        dropped = set()
        if len(overtaken) >= _MOST_OVERTAKEN:
            overtaken = set(digests)
        counts = Counter(digests)
        # Among millions, some digests are the same by chance.
        repeated = (
            compress(counts, map((1).__lt__, counts.values())) if len(counts) < len(rows) else ()
        )
        if suspects := overtaken.union(repeated):
            ats = compress(range(len(rows)), map(suspects.__contains__, digests))
            dropped = _superseded(rows, ats, self._cache.names.name_in, overtaken)
        known = self._cache.table.digests(shard)
        is_known = map(known.__contains__, digests if known else ())
        for at in compress(range(len(rows)), is_known):
            if at not in dropped and not self._is_news(rows[at]):
                dropped.add(at)
        for at in dropped:
            row, kinds[at] = rows[at], None
            # What was fetched since this start has its row here already, and is in the index.
            if not volume.is_from_this_start(row.file_id):
                self._persistence.note_dropped_row(shard, row.file_id)
                volume.space.take("", row.length)
                volume.delete(StoredFile(row.file_id, "", row.length, disk=self._disk))
        return kinds

    def _is_news(self, row: Row) -> bool:
        """For a name that another disk may have too. Of two versions, the later check's stays."""
        cache, info = self._cache, info_in(row)
        if self._volume.is_from_this_start(row.file_id):
            return False
        if (known := cache.get(cache.names.name_in(row))) is None:
            return True
        if (known.info.version, known.size) != (info.version, info.size):
            if row.checked_at <= known.checked_at:
                return False
        # The blocks of a joined file stay or go together.
        elif known.is_joined or not (row.part and row.part.joined):
            start = 0 if row.part is None else row.part.start
            return known.covering(range(start, start + row.length)) is None
        cache.drop(known)
        return True

    def _sweep(self, subfolder: int, file_ids: "array[int]") -> list[int]:
        """Delete the subfolder's other files. Gives those of ``file_ids`` that are not there."""
        volume = self._volume
        missing, others = volume.files.compare(subfolder, file_ids)
        for file_id in others:
            if not volume.is_from_this_start(file_id):
                volume.files.delete(file_id)
        return missing


def _by_block(rows: list[Row], places: "array[int]") -> tuple[list[Row], "array[int]"]:
    if not any(part.joined for part in filter(None, map(attrgetter("part"), rows))):
        return rows, places
    pairs = [(it, place) for row, place in zip(rows, places, strict=True) for it in blocks_in(row)]
    return [row for row, _ in pairs], array("q", [place for _, place in pairs])


def _superseded(
    rows: list[Row], ats: Iterable[int], name_in: Callable[[Row], str], overtaken: set[int]
) -> set[int]:
    """Of the rows at ``ats``: the overtaken, and any that repeats or contradicts a later file.

    Only a damaged page leaves such, by the removals that were lost with it.
    """
    dropped, by_digest = set(), defaultdict(list)
    for at in ats:
        by_digest[rows[at].digest].append(at)
    for digest, alike in by_digest.items():
        if digest in overtaken:
            dropped.update(alike)
        elif len(alike) > 1:
            versions: dict[str, tuple[str, int]] = {}
            spans = set()
            for at in sorted(alike, key=lambda at: -rows[at].file_id):
                row, name, info = rows[at], name_in(rows[at]), info_in(rows[at])
                span = (name, row.part and row.part.start, row.length)
                version = info.version, info.size
                if versions.setdefault(name, version) != version or span in spans:
                    dropped.add(at)
                spans.add(span)
    return dropped


def _drop_missing(cache: CacheIndex, blocks: list[Block]) -> None:
    for block in blocks:
        cache.note_unreadable(block, FileNotFoundError())
