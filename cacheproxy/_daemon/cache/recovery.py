"""Brings the index back after a start, in the background, and saves it at a stop.

Meanwhile a read has its own shard loaded first. After a clean stop the folder's usage is known, and
new blocks are admitted at once. Otherwise they wait until every row is in and every orphan is gone.
"""

import asyncio
from array import array
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import compress
from operator import attrgetter

from cacheproxy._daemon.blocks import Block, StoredFile
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.cache.migration import Migration
from cacheproxy._daemon.cache.names import info_in, url_in
from cacheproxy._daemon.policy.freshness import LONG_AGO
from cacheproxy._daemon.store.catalogue import Recency, Summary
from cacheproxy._daemon.store.files import SUBFOLDERS
from cacheproxy._daemon.store.format1 import OldFolder
from cacheproxy._daemon.store.rows import SHARDS, Row, blocks_in, digest_of, shard_of
from cacheproxy._daemon.tasks import Tasks, ends_within

_LOOK_UP_PATIENCE_S = 5.0
_FILES_A_TURN = 256


async def drop_vanished(cache: CacheIndex, urls: Iterable[str]) -> None:
    """Take out of the index those blocks of these objects whose files someone has deleted."""
    blocks = [block for url in urls for block in cache.blocks_of(url)]
    # A disk that fails tells nothing of its files, and their readers will cope.
    with suppress(OSError):
        for start in range(0, len(blocks), _FILES_A_TURN):
            some = blocks[start : start + _FILES_A_TURN]
            look = partial(cache.volume.files.missing, [block.file_id for block in some])
            missing = await cache.volume.on_a_thread(look)
            _drop_missing(cache, [block for block in some if block.file_id in missing])


class Recovery:
    def __init__(
        self, cache: CacheIndex, old: OldFolder, tasks: Tasks, clock: Callable[[], float]
    ) -> None:
        self.loaded = asyncio.Event()
        self.is_loading = True
        self.knows_usage = False
        self._cache = cache
        self._persistence = cache.persistence
        self._catalogue = cache.persistence.catalogue
        self._tasks = tasks
        self._clock = clock
        self._migration = Migration(cache, old, clock)
        self._unloaded_bytes = 0
        self._loading: dict[int, asyncio.Task[None]] = {}
        # By shard, until it is loaded: the digests of the names whose rows are out of date.
        self._overtaken: defaultdict[int, set[int]] = defaultdict(set)

    async def open(self) -> None:
        cache, persistence = self._cache, self._persistence
        await persistence.call(self._catalogue.open)
        await persistence.save()  # Replaces a catalogue that would not open.
        persistence.unloaded = self._catalogue.shards()
        persistence.catch_up, cache.on_overtaken = self._catch_up, self._note_overtaken
        summary = await persistence.call(self._catalogue.take_summary)
        if summary is None and not await asyncio.to_thread(cache.volume.files.subfolders):
            summary = Summary(0)
        if not await self._migration.open() and summary is not None:
            self.knows_usage, self._unloaded_bytes = True, summary.used_bytes
            cache.space.count(self._unloaded_bytes)

    async def look_up(self, urls: Iterable[str]) -> None:
        """Bring these objects into the index ahead of their turn."""
        urls = list(urls)
        loads = self._start_loads({shard_of(digest_of(url)) for url in urls})
        # On a disk that hangs, they pass for absent.
        if not loads or await ends_within(_LOOK_UP_PATIENCE_S, asyncio.wait(loads)):
            await self._migration.look_up(urls)

    async def load_under(self, prefix: str) -> None:
        """Bring every object whose URL starts like this into the index."""
        await self._load_rows()
        await self._migration.load_under(prefix)

    async def load(self, on_usage: Callable[[], Awaitable[None]]) -> None:
        """``on_usage`` is told once it is known how much the folder holds."""
        await self._load_rows()
        await self.reconcile()
        self._cache.space.count(-self._unloaded_bytes)
        self._unloaded_bytes = 0
        await self._migration.count()
        self.knows_usage = True
        await on_usage()
        await self._migration.run()
        self._persistence.catch_up = self._cache.on_overtaken = None
        self.is_loading = False
        self.loaded.set()

    async def reconcile(self) -> None:
        """Delete the files that have no block, and drop the blocks that have no file."""
        cache, table = self._cache, self._cache.table
        file_ids: list[array[int]] = [array("Q") for _ in range(SUBFOLDERS)]
        appends = [each.append for each in file_ids]
        for slots in table.turns():
            for file_id in filter(None, table.file_ids[slots.start : slots.stop]):
                appends[file_id % SUBFOLDERS](file_id)
            await asyncio.sleep(0)
        missing: set[int] = set()
        present = await asyncio.to_thread(cache.volume.files.subfolders)
        for number in {*present, *compress(range(SUBFOLDERS), file_ids)}:
            try:
                missing.update(await asyncio.to_thread(self._sweep, number, file_ids[number]))
            except OSError as error:
                cache.volume.note_error(error)
            del file_ids[number][:]
        for slots in table.turns() if missing else ():
            is_missing = map(missing.__contains__, table.file_ids[slots.start : slots.stop])
            _drop_missing(cache, list(map(table.block, compress(slots, is_missing))))
            await asyncio.sleep(0)

    async def save(self) -> None:
        """For a stop, once nothing changes any more."""
        cache, call = self._cache, self._persistence.call
        is_settled = await cache.settle() and await self._persistence.flush()
        await self._migration.close()
        if not is_settled or self.is_loading or cache.space.files != cache.blocks:
            return
        places = cache.eviction.places(cache.volume.new_id())
        used_shards = compress(range(SHARDS), cache.table.blocks_by_shard)
        for shard in used_shards if cache.eviction.has_used_any else ():
            slots = cache.table.slots(shard)
            file_ids = list(map(cache.table.file_ids.__getitem__, slots))
            await call(
                self._catalogue.put_recency, shard, Recency(file_ids, [places[it] for it in slots])
            )
        await call(self._catalogue.put_summary, Summary(cache.space.used_bytes))

    def _note_overtaken(self, url: str, is_forgotten: bool) -> None:
        if shard_of(digest := digest_of(url_in(url))) in self._persistence.unloaded:
            self._overtaken[shard_of(digest)].add(digest)
        if is_forgotten:
            self._migration.forget(url)

    async def _catch_up(self) -> bool:
        if loads := self._start_loads(set(self._overtaken)):
            await asyncio.wait(loads)
        return await self._migration.catch_up()

    async def _load_rows(self) -> None:
        for shard in sorted(self._persistence.unloaded):
            for load in self._start_loads({shard}):
                await asyncio.shield(load)

    def _start_loads(self, shards: set[int]) -> list[asyncio.Task[None]]:
        wanted = shards & self._persistence.unloaded
        for shard in wanted - self._loading.keys():
            self._loading[shard] = self._tasks.spawn(self._load_shard(shard))
        return [self._loading[shard] for shard in wanted]

    async def _load_shard(self, shard: int) -> None:
        cache = self._cache
        try:
            if (found := await self._persistence.call(self._catalogue.read, shard)) is None:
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
                is_of_kind = [it is kind for it in kinds]
                if some := list(compress(rows, is_of_kind)):
                    charge = cache.restore(shard, some, array("q", compress(places, is_of_kind)))
                    cache.space.count(-min(charge, self._unloaded_bytes))
                    self._unloaded_bytes = max(0, self._unloaded_bytes - charge)
        finally:
            self._persistence.unloaded.discard(shard)
            del self._loading[shard]

    def _sort_out(self, shard: int, rows: list[Row]) -> list[bool | None]:
        """For each row, whether it has a ``part``. None for one that is dropped here."""
        volume, overtaken = self._cache.volume, self._overtaken.pop(shard, set())
        digests = list(map(attrgetter("digest"), rows))
        kinds: list[bool | None] = [row.part is not None for row in rows]
        if overtaken.isdisjoint(digests) and len(set(digests)) == len(digests):
            return kinds
        for at in _superseded(rows, self._cache.names.name_in, overtaken):
            row, kinds[at] = rows[at], None
            # What was fetched since this start has its row here already, and is in the index.
            if not volume.is_from_this_start(row.file_id):
                self._persistence.note_dropped_row(shard, row.file_id)
                volume.space.take("", row.length)
                volume.delete(StoredFile(row.file_id, "", row.length))
        return kinds

    def _sweep(self, subfolder: int, file_ids: "array[int]") -> list[int]:
        """Delete the subfolder's other files. Gives those of ``file_ids`` that are not there."""
        volume = self._cache.volume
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


def _superseded(rows: list[Row], name_in: Callable[[Row], str], overtaken: set[int]) -> set[int]:
    """The rows of those digests, and any that repeats or contradicts a later file of its name.

    Only a damaged page leaves such, by the removals that were lost with it.
    """
    dropped, by_digest = set(), defaultdict(list)
    for at, row in enumerate(rows):
        by_digest[row.digest].append(at)
    for digest, alike in by_digest.items():
        if digest in overtaken:
            dropped.update(alike)
        elif len(alike) > 1:
            versions: dict[str, tuple[str, int]] = {}
            spans = set()
            for at in sorted(alike, key=lambda at: -rows[at].file_id):
                row, name, info = rows[at], name_in(rows[at]), info_in(rows[at])
                span = (name, row.part and row.part.start, row.length)
                if (
                    versions.setdefault(name, (info.version, info.size))
                    != (info.version, info.size)
                    or span in spans
                ):
                    dropped.add(at)
                spans.add(span)
    return dropped


def _drop_missing(cache: CacheIndex, blocks: list[Block]) -> None:
    for block in blocks:
        cache.note_unreadable(block, FileNotFoundError())
