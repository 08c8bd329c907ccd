"""Jobs and their manifests, as far as they tell what will be read when.

A job's manifests lie end to end on one line of positions, so that any two uses can be compared.
"""

from array import array
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import NamedTuple

from cacheproxy._daemon.blocks import (
    Block,
    CachedObject,
    block_span,
    blocks_between,
    covers,
    overlap,
    part_in,
)
from cacheproxy._daemon.columns import grow
from cacheproxy._daemon.counters import Stopwatch
from cacheproxy._daemon.model import Entry, url_of
from cacheproxy._daemon.policy.cursor import Cursor
from cacheproxy._daemon.policy.extents import MOST_RANGES, span_to_fetch
from cacheproxy._daemon.policy.order import Order
from cacheproxy._protocol.blockfile import BLOCK_BYTES

# A longer range counts as a use of the whole object.
_MOST_BLOCKS_OF_A_RANGE = 16
_READS_TO_CHANGE_EPOCH = 16
_KEPT_BEHIND = 32_768
_RATE_PERIOD_S = 0.25
_FIRST_GUESS_BYTES = 256 * 2**10
_RECENT_SIZES = 8
_LARGE = 2**64


def _entry_blocks(entry: Entry) -> range | None:
    """The blocks that an entry is indexed by, or None if it stands for the whole object."""
    if isinstance(entry, str) or entry[2] is None:
        return None
    blocks = blocks_between(entry[1], entry[2])
    return blocks if blocks.stop - blocks.start <= _MOST_BLOCKS_OF_A_RANGE else None


class Plan:
    """One manifest of a job. A new one follows the job's others."""

    def __init__(self, job: "Job", *, warm: bool) -> None:
        job.plans.append(self)
        self.job = job
        self.offset = job.end
        self.warm = warm
        self.live = True
        # A warm-up that has filled the cache can only go on as the reader frees room.
        self.outgrew_cache = False
        # Entries that were scheduled, and then left the cache before their read.
        self.lost = 0
        # Entries whose version is being asked for. Their fetches have yet to see what is missing.
        self.checking: set[int] = set()
        # A finished warm-up must not undo an ``evict``, so its losses wait for a reader.
        self.awaits_reader = False
        self.cursor = Cursor()
        self.order = Order()
        self.indexed = 0
        # As far as its latest ranges, and the sizes that were found for them, suggest.
        self.has_small_objects = True
        self._has_ranges = False
        # The start and end of each entry from ``_bounds_base`` on, if it is indexed by blocks.
        self._bounds = array("Q")
        self._bounds_base = 0

    def extend(self, count: int) -> None:
        """Only for a job's last plan."""
        self.cursor.extend(count)
        self.awaits_reader = False
        self.job.end += count

    def retire(self) -> None:
        self.job.plans.remove(self)
        self.job.void.append(range(self.offset, self.offset + self.cursor.total))
        self.live = False
        self.order, self._bounds = Order(), array("Q")

    def index(self, entries: Sequence[Entry]) -> None:
        """Make the next entries findable."""
        add = self.order.add
        for position, entry in enumerate(entries, self.indexed):
            if isinstance(entry, str):
                add(entry, position)
                continue
            if not self._has_ranges:
                self._has_ranges, self._bounds_base = True, position
            add(entry, position)
            self.has_small_objects &= entry[1] < BLOCK_BYTES
            if (blocks := _entry_blocks(entry)) is None:
                add(entry[0], position)
            else:
                for index in blocks:
                    add((entry[0], index), position)
                grow(self._bounds, 2 * (position - self._bounds_base))
                self._bounds.extend((entry[1], entry[2] or 0))
        self.indexed += len(entries)

    def span_to_fetch(self, read: Entry, index: int, size: int | None) -> range:
        """What to fetch for a read's part of one block: all of that, or an extent of it."""
        block = block_span(size, index)
        # A small object is fetched whole, since only then can it be held against its checksum.
        is_small = self.has_small_objects and not index if size is None else size <= BLOCK_BYTES
        if isinstance(read, str) or is_small or not self._has_ranges or self.names(read[0]):
            return block
        # As if its size were unknown, so that knowing it changes no extent.
        return overlap(self._extent(read, block_span(None, index)), block)

    def first_span(self, read: Entry, known: CachedObject | None) -> range:
        """The same for a read's first block, if the object may have another size by now."""
        index = 0 if isinstance(read, str) else read[1] // BLOCK_BYTES
        if known is None:
            return self.span_to_fetch(read, index, None)
        return (
            self.span_to_fetch(read, index, _LARGE)
            if known.size > BLOCK_BYTES
            else block_span(None, index)
        )

    def next_use(self, block: Block, start: int = 0) -> int:
        if not self._has_ranges:
            floor = self.cursor.floor
            return -1 if block.is_extent else self._first_unread(block.url, max(start, floor))
        if not block.is_extent:
            return self._next_use(block.url, block.index, start)
        # One that several ranges share counts as needed for as long as its whole block is.
        entry = (block.url, block.start, block.start + block.length)
        key = entry if self.order.first(entry, 0) >= 0 else (block.url, block.index)
        return self._first_unread(key, max(start, self.cursor.floor))

    def nearest_use(self, read: Entry, index: int) -> tuple[int, int] | None:
        """The distance from the floor, and the position, that a read most likely stands for."""
        # Workers read a block's ranges out of order, so an entry of that very range comes first.
        is_range = self._has_ranges and not isinstance(read, str)
        if is_range and (use := self._nearest(self._first_unread(read, self.cursor.floor), read)):
            return use
        url = url_of(read)
        return self._nearest(self._next_use(url, index), url, (url, index))

    def note_loss(self, position: int, *, for_room: bool) -> None:
        """A block that this entry needs has left the cache, so the entry is due again."""
        cursor = self.cursor
        if not cursor.is_scheduled(position) or position in self.checking:
            return
        self.lost += 1
        if for_room:
            self.outgrew_cache = True
        elif not cursor.note_setback(position):
            cursor.fail(position, may_pass=False)
            return
        elif self.warm and not self.job.read_bytes and cursor.pointer == cursor.total:
            self.awaits_reader = True
        cursor.unschedule(position)

    def names(self, url: str) -> bool:
        return self.order.first(url, 0) >= 0

    def forget_the_past(self) -> bool:
        """Keep an endless manifest in constant memory. True if the base has moved."""
        if self.cursor.floor - self.cursor.base <= 2 * _KEPT_BEHIND:
            return False
        self.cursor.forget_before(self.cursor.floor - _KEPT_BEHIND)
        self.order.forget_before(self.cursor.base)
        del self._bounds[: 2 * max(0, self.cursor.base - self._bounds_base)]
        self._bounds_base = max(self._bounds_base, self.cursor.base)
        return True

    def _extent(self, read: Entry, block: range) -> range:
        url, wanted = url_of(read), part_in(read, block)
        named = set()
        # Several epochs in one manifest name each range again.
        for position in islice(self.order.all((url, block.start // BLOCK_BYTES)), 8 * MOST_RANGES):
            at = 2 * (position - self._bounds_base)
            start, end = self._bounds[at], self._bounds[at + 1]
            is_within = block.start <= start and end <= block.stop
            named.add(range(start, end) if is_within else overlap(range(start, end), block))
            if len(named) == MOST_RANGES:
                break
        is_named = wanted in named or any(covers(each, wanted) for each in named)
        return span_to_fetch(wanted, named, block) if wanted and is_named else block

    def _next_use(self, url: str, index: int, start: int = 0) -> int:
        """The first unread position, from the floor or ``start`` on, that needs a block, or -1."""
        start = max(start, self.cursor.floor)
        position = self._first_unread(url, start)
        if self._has_ranges:
            ranged = self._first_unread((url, index), start)
            if position < 0 or 0 <= ranged < position:
                return ranged
        return position

    def _nearest(self, position: int, *keys: Hashable) -> tuple[int, int] | None:
        """The use at ``position``, or a nearer one of ``keys`` that the reader has skipped."""
        cursor = self.cursor
        nearest = None if position < 0 else (position - cursor.floor, position)
        if cursor.skipped and position != cursor.floor:
            for key in keys:
                for passed in islice(self.order.before(key, cursor.floor), 8):
                    late = (2 * (cursor.floor - passed), passed)
                    if not cursor.is_read(passed) and (nearest is None or late < nearest):
                        nearest = late
        return nearest

    def _first_unread(self, key: Hashable, start: int) -> int:
        position = self.order.first(key, start)
        while position >= 0 and self.cursor.is_read(position):
            position = self.order.first(key, position + 1)
        return position


class Expected(NamedTuple):
    """The entry that a read stands for."""

    distance: int
    position: int
    plan: Plan
    # The object must have been checked since then. With None, it is as fresh as for any read.
    since: float | None
    # A later manifest, whose start fits the read better.
    better_fit: Plan | None = None


class Job:
    def __init__(self, name: str, now: float, *, speculative: bool = False) -> None:
        self.name = name
        self.began_at = now
        self.active_at = now
        # The daemon's own guess: it expects no reads, and takes only free space.
        self.speculative = speculative
        # It holds what other nodes will ask for, and expects no read of a client.
        self.is_for_peers = False
        # Its client seems to be gone, so a read that does not name it is someone else's.
        self.is_deserted = False
        # A read has named it, since that was last looked at.
        self.was_named = False
        self.plans: list[Plan] = []
        self.end = 0

        # Stretches of positions whose manifest is gone, while blocks are still ranked there.
        self.void: list[range] = []
        self.held_bytes = 0
        # What is fetched or being fetched for it, and not yet read.
        self.lead_bytes = 0

        self.reads = 0
        self.read_bytes = 0
        self.fetched_bytes = 0
        self.blocked = Stopwatch()
        self.reads_per_s = 0.0
        self.sized = 0
        self.largest_bytes = 0
        self._sized_bytes = 0
        self._recent_bytes = 0
        self._rate_mark = (now, 0)
        self._reads_of_later = 0

    @property
    def floor(self) -> int:
        return self.plans[0].offset + self.plans[0].cursor.floor if self.plans else self.end

    @property
    def lead(self) -> int:
        return sum(plan.cursor.lead for plan in self.plans)

    @property
    def mean_bytes(self) -> int:
        return self._sized_bytes // self.sized if self.sized else _FIRST_GUESS_BYTES

    @property
    def likely_bytes(self) -> int:
        """The size to expect of the next entry. Larger ones may follow many small ones."""
        return max(self.mean_bytes, self._recent_bytes)

    def note_sizes(self, sizes: Sequence[int]) -> None:
        self.sized += len(sizes)
        self._sized_bytes += sum(sizes)
        self.largest_bytes = max(self.largest_bytes, *sizes)
        for size in sizes[-_RECENT_SIZES:]:
            # Capped, so that one huge object is soon forgotten.
            self._recent_bytes += (min(size, 2 * BLOCK_BYTES) - self._recent_bytes) // _RECENT_SIZES

    def note_loss(self, block: Block, *, for_room: bool) -> None:
        """A block has left the cache. Fetched for its next use, it serves the later ones too."""
        for plan in self.plans:
            if (position := plan.next_use(block)) >= 0:
                plan.note_loss(position, for_room=for_room)
                return

    def next_use(self, block: Block, after: Expected | None = None) -> int:
        """The position on the job's line that next needs a block, or -1."""
        for plan in self.plans:
            start = after.position + 1 if after is not None and after.plan is plan else 0
            if (position := plan.next_use(block, start)) >= 0:
                return plan.offset + position
        return -1

    def expect(self, read: Entry, index: int) -> Expected | None:
        """The earliest manifest that names an object gets its read."""
        found = None
        for plan in self.plans:
            if (use := plan.nearest_use(read, index)) is None:
                continue
            if found is not None:
                return found._replace(better_fit=plan) if use[0] < found.distance else found
            found = Expected(use[0], use[1], plan, self.began_at)
        return found

    def note_read(
        self, expected: Expected, size: int, now: float, *, finished: bool, count: int = 1
    ) -> None:
        """Of ``count`` unread entries in a row, which have ``size`` bytes together."""
        plan, position = expected.plan, expected.position
        cursor = plan.cursor
        self.active_at = now
        self.read_bytes += size
        plan.awaits_reader = False
        # Another reader may have taken the entry, or its manifest may have gone, meanwhile.
        if not plan.live or position < cursor.base or cursor.is_read(position):
            return
        cursor.may_skip = not plan.warm or plan.outgrew_cache
        if finished:
            cursor.mark_read(position, now, count)
            self._count_reads(count, now)
        else:
            cursor.observe(position, now)
        if len(self.plans) > 1:
            self._follow_epoch(expected.better_fit or plan, count)

    def _follow_epoch(self, best_fit: Plan, reads: int) -> None:
        """Drop the first manifest once it is read, or the reader has plainly left it."""
        first = self.plans[0]
        self._reads_of_later = 0 if best_fit is first else self._reads_of_later + reads
        if (
            first.cursor.floor == first.cursor.total
            or self._reads_of_later >= _READS_TO_CHANGE_EPOCH
        ):
            first.cursor.skip_to(first.cursor.total)
            first.retire()
            self._reads_of_later = 0

    def _count_reads(self, count: int, now: float) -> None:
        self.reads += count
        since, reads_then = self._rate_mark
        if now - since >= _RATE_PERIOD_S:
            # Quick to rise and slow to fall: a stall must not shorten the lead that cures it.
            rate = (self.reads - reads_then) / (now - since)
            self.reads_per_s = max(rate, 0.9 * self.reads_per_s + 0.1 * rate)
            self._rate_mark = (now, self.reads)
