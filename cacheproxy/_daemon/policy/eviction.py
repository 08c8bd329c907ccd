"""Which block goes next. The policy names victims, and its caller deletes them.

Every cached block is in one of four states:

- parked: it is pinned or its path is held, and it has no place in any order;
- due: a job will read it at a known position, and it is ranked by that;
- spent: a job has read it and names it no more, so it is needed later than all that is due;
- unplanned: no job has to do with it, and it is in plain LRU order.

Room comes first from what nobody has touched lately, then from whoever holds far more than a
fair share, then from spent blocks, and only then from the due block that is needed last.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, count

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.columns import grow, widened
from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.policy.copies import Copies
from cacheproxy._daemon.policy.due import Due
from cacheproxy._daemon.policy.keeping import FREE, PINNED
from cacheproxy._daemon.policy.plan import Expected, Job, Plan
from cacheproxy._daemon.policy.recency import Links, Recency, Untouched
from cacheproxy._protocol.blockfile import BLOCK_BYTES

_NOT_DUE = -1
_INDEX_BITS = 24
# Counted on top of a block's bytes, so that tiny objects have a weight too.
FILE_WEIGHT_BYTES = 4096
_UNPLANNED_IN_USE_S = 60.0
_PRESUMED_DEAD_S = 120.0
# For a job whose client has stopped showing itself.
DESERTED_AFTER_S = 10.0
_FAR = 2**40
_SLOTS_TO_GROW_BY = 1024
_LONG_AGO = -1e30


@dataclass(slots=True)
class Priority:
    """For whom room is wanted, and how badly."""

    job: Job | None = None
    # On the job's line. None is a read that is waiting now.
    position: int | None = None
    may_evict: bool = True
    # Each due block that is evicted costs a fetch.
    may_evict_due: bool = True


@dataclass(slots=True, eq=False)
class _Holding:
    """The blocks that a job needs next, and those that it has read."""

    job: Job
    number: int
    due: Due
    spent: Recency
    # When the job began, as ``_used_at`` counts.
    began_at: float


class EvictionPolicy:
    def __init__(self, block_at: Callable[[int], Block], now: float, *, planned: bool) -> None:
        self._block_at = block_at
        # Without planning, blocks still belong to jobs, but all stay in the one LRU order.
        self._planned = planned
        self.jobs: dict[str, Job] = {}
        # With those of closed jobs, until their blocks are ranked anew.
        self._holdings: dict[Job, _Holding] = {}
        self._by_number: dict[int, _Holding] = {}
        self._unplanned_bytes = 0
        self._began_at = now
        self.pinned_blocks = self.pinned_bytes = 0
        # In a cluster.
        self.copies: Copies | None = None

        # By slot. It was fetched ahead of a read that has not come yet.
        self.prefetched = array("B")
        # Since the policy began, which is exact enough in four bytes.
        self._used_at = array("f")
        self._holders = array("B")
        # Why it is parked.
        self._parked = array("B")
        self._ranks = array("q")
        self._links = Links()
        self._lru = Recency(self._links)
        self._untouched = Untouched(self._ranks)

    def open_job(self, job: Job) -> None:
        self.jobs[job.name] = job
        if job not in self._holdings:
            number = next(it for it in count(1) if it not in self._by_number)
            self._holders = widened(self._holders, [number])
            began_at = array("f", [job.began_at - self._began_at])[0]
            holding = _Holding(job, number, Due(self._ranks), Recency(self._links), began_at)
            self._holdings[job] = self._by_number[number] = holding

    def close_job(self, job: Job) -> None:
        """Its plans have been retired."""
        del self.jobs[job.name]

    def expect(self, read: Entry, index: int, job_name: str | None) -> Expected | None:
        """The entry that a read stands for: in the named job, or in whichever is nearest to it."""
        if job_name is not None and (job := self.jobs.get(job_name)) is not None:
            job.was_named, job.is_deserted = True, False
            return job.expect(read, index)
        nearest = since = None
        for job in self.jobs.values():
            if job.speculative or job.is_for_peers or (found := job.expect(read, index)) is None:
                continue
            # The read may be a re-run's, beside a dead job's lease. So the latest job wins a
            # tie, and its freshness holds whichever is nearest.
            if nearest is None or found.distance <= nearest.distance:
                nearest = found
            if not job.is_deserted:
                since = found.since
        if nearest is None or nearest.since == since:
            return nearest
        return nearest._replace(since=since)

    def is_due(self, block: Block) -> bool:
        return self._ranks[block.slot] >= 0

    def unused_for_s(self, block: Block, now: float) -> float:
        return now - self._began_at - self._used_at[block.slot]

    def add(
        self,
        block: Block,
        now: float,
        job: Job | None = None,
        read: Expected | None = None,
        *,
        prefetched: bool = False,
        first_use: int | None = None,
    ) -> None:
        """Take in a block that was fetched for ``job``, and perhaps ``read`` already.

        ``first_use`` is where the job next needs it, if that is known.
        """
        slot = block.slot
        if slot >= len(self._ranks):
            self._grow(slot + _SLOTS_TO_GROW_BY)
        self._used_at[slot], self.prefetched[slot] = now - self._began_at, prefetched
        self._ranks[slot] = _NOT_DUE
        if not self._planned:
            self._lru.add_newest(slot)
        if job is None or first_use is None or len(self.jobs) > 1:
            self._place(block, now, job, read)
        else:
            self._attach(block, self._holdings[job], first_use)
        if self.copies is not None and not prefetched:
            self.copies.note_read(block)

    def restore(self, slots: range, places: "array[int]", size: int) -> None:
        """Take in new slots of ``size`` bytes together, by their rising ``places`` at a stop."""
        self._grow(slots.stop)
        self._used_at[slots.start : slots.stop] = array("f", [_LONG_AGO]) * len(slots)
        self._untouched.add(slots, places)
        self._unplanned_bytes += size + len(slots) * FILE_WEIGHT_BYTES

    def make_oldest(self, block: Block) -> None:
        """For a block that was just added, but is from before the start."""
        if not (self._holders[block.slot] or self._parked[block.slot]):
            self._used_at[block.slot] = _LONG_AGO
            self._lru.remove(block.slot)
            self._lru.add_oldest(block.slot)

    def note_loss(self, block: Block, *, for_room: bool) -> None:
        """Every job that has yet to read the block will fetch it again."""
        for job in self.jobs.values():
            job.note_loss(block, for_room=for_room)

    def remove(self, block: Block) -> None:
        if self.copies is not None:
            self.copies.remove(block)
        if self._parked[block.slot]:
            self._set_parked(block, FREE)
            return
        self._detach(block)
        if not self._planned:
            self._lru.remove(block.slot)

    def is_parked(self, block: Block) -> bool:
        return bool(self._parked[block.slot])

    def park(self, block: Block, reason: int, now: float) -> None:
        """Keep it from being a victim, or with ``FREE`` rank it again as one that was just used."""
        if reason != self._parked[block.slot]:
            self.remove(block)
            if reason:
                self._set_parked(block, reason)
            else:
                self.add(block, now)

    def any_pinned(self) -> Block | None:
        return self._block_at(self._parked.index(PINNED)) if self.pinned_blocks else None

    def note_read(self, block: Block, now: float, read: Expected | None, *, to_end: bool) -> None:
        slot = block.slot
        if self.prefetched[slot] and self._ranks[slot] >= 0 and self._is_lead(slot):
            self._by_number[self._holders[slot]].job.lead_bytes -= block.length + FILE_WEIGHT_BYTES
        self._used_at[slot], self.prefetched[slot] = now - self._began_at, False
        if self._parked[slot]:
            return
        if self._ranks[slot] < _NOT_DUE:
            self._ranks[slot] = _NOT_DUE
            self._lru.add_newest(slot)
        elif not (self._holders[slot] and self._planned):
            self._lru.remove(slot)
            self._lru.add_newest(slot)
        if self.copies is not None:
            self.copies.note_read(block)
        if read is None or not to_end:
            return
        job, holding = read.plan.job, self._by_number.get(self._holders[slot])
        if holding and self._ranks[slot] >= 0 and self._planned and self._is_alone(holding, job):
            # What the general way below comes to, with the job's accounts left as they are.
            holding.due.remove(slot)
            self._rank(block, holding, job.next_use(block, read))
        else:
            self._detach(block)
            self._place(block, now, job, read)

    def claim(self, uses: Iterable[tuple[int, Block]], plan: Plan, now: float) -> None:
        """Rank blocks by uses at these positions of a plan, unless they have sooner ones."""
        job, ranks, holding = plan.job, self._ranks, self._holdings[plan.job]
        # Where none of the job's own ranks is void, they compare as they are.
        lowest_rank = _FAR << _INDEX_BITS if job.void else job.floor << _INDEX_BITS
        for at, block in uses:
            position = plan.offset + at
            is_own, rank = self._holders[block.slot] == holding.number, ranks[block.slot]
            if is_own and lowest_rank <= rank < (position + 1) << _INDEX_BITS:
                continue
            if self._parked[block.slot]:
                continue
            if rank < 0 or not self._is_due_by(block.slot, job, position, now):
                self._detach(block)
                self._attach(block, holding, position)

    def tidy(self, now: float, limit: int) -> bool:
        """Rank up to ``limit`` blocks that were skipped or lost their job. True if more wait."""
        for holding in sorted(self._holdings.values(), key=lambda it: self._is_open(it.job)):
            while slot := self._misplaced(holding):
                if limit == 0:
                    return True
                limit -= 1
                self._detach(block := self._block_at(slot))
                self._place(block, now, holding.job, None)
            if not self._is_open(holding.job):
                del self._holdings[holding.job], self._by_number[holding.number]
        return False

    def victim(self, priority: Priority, capacity_bytes: int, now: float) -> Block | None:
        """A block that the caller must remove."""
        if not priority.may_evict:
            return None
        if self.copies is not None:
            copy = self.copies.victim(self._block_at, capacity_bytes)
            # Any other block may be due for a peer, so it goes for a short lead only.
            is_warm_up = priority.job is not None and any(it.warm for it in priority.job.plans)
            if copy is not None or not (priority.may_evict_due or is_warm_up):
                return copy
        if not self._planned or not self._holdings:
            slot = self._oldest
        else:
            self.tidy(now, 4)
            slot = self._unused(priority, now) or self._spare(priority, capacity_bytes)
            if not slot and priority.may_evict_due:
                slot = self._needed_last(priority, now)
        return self._block_at(slot) if slot else None

    def places(self, first: int) -> "array[int]":
        """By slot, for ``restore``. Those that were used since the start count from ``first``."""
        places = array("q", map((-2).__sub__, self._ranks))
        for place, slot in enumerate(self._used_slots(), first):
            places[slot] = place
        return places

    @property
    def has_used_any(self) -> bool:
        return next(self._used_slots(), 0) > 0

    @property
    def _oldest(self) -> int:
        return self._untouched.oldest or self._lru.oldest

    def _used_slots(self) -> Iterator[int]:
        """Roughly from the least to the most recently used."""
        yield from self._lru
        if self._planned:
            for holding in sorted(self._holdings.values(), key=lambda it: self._is_open(it.job)):
                yield from holding.spent
                yield from holding.due
        yield from compress(count(), self._parked)

    def _set_parked(self, block: Block, reason: int) -> None:
        change = (reason == PINNED) - (self._parked[block.slot] == PINNED)
        self.pinned_blocks += change
        self.pinned_bytes += change * block.length
        self._parked[block.slot] = reason

    def _grow(self, length: int) -> None:
        grow(self._used_at, length)
        grow(self._parked, length)
        links = self._links
        for column in (self.prefetched, self._holders, self._ranks, links.older, links.newer):
            grow(column, length)

    def _is_open(self, job: Job) -> bool:
        return self.jobs.get(job.name) is job

    def _unused(self, priority: Priority, now: float) -> int:
        oldest = self._oldest
        in_use_since = max(
            now - _UNPLANNED_IN_USE_S, priority.job.began_at if priority.job else 0.0
        )
        if oldest and self._used_at[oldest] <= in_use_since - self._began_at:
            return oldest
        for job in self.jobs.values():
            is_dead = now - job.active_at > _PRESUMED_DEAD_S
            if is_dead and job.held_bytes and job is not priority.job:
                return self._holdings[job].spent.oldest or self._holdings[job].due.last
        return 0

    def _spare(self, priority: Priority, capacity_bytes: int) -> int:
        """A block whose loss costs no known fetch, or that fairness takes from another job."""
        # Readers without a manifest count as one more job, None.
        held: dict[Job | None, int] = {job: job.held_bytes for job in self.jobs.values()}
        if priority.job is None or self._unplanned_bytes:
            held[None] = self._unplanned_bytes
        share = capacity_bytes / max(1, len(held))
        poor, rich = 0.75 * share, 1.25 * share
        own_bytes = held.get(priority.job, 0)
        for job in sorted(held, key=held.__getitem__, reverse=True):
            if own_bytes > rich and held[job] < poor and job is not None:
                continue
            if slot := self._oldest if job is None else self._holdings[job].spent.oldest:
                return slot
            if job is not None and held[job] > rich and own_bytes < poor:
                due = self._holdings[job].due
                # A lead is bounded and soon read, so its room comes back at no cost.
                if due and (not self._is_lead(due.last) or any(it.warm for it in job.plans)):
                    return due.last
        return 0

    def _needed_last(self, priority: Priority, now: float) -> int:
        furthest, victim = -_FAR, 0
        if priority.job is not None and priority.position is not None:
            furthest = _distance(priority.job, priority.position, now)
        for job, holding in self._holdings.items():
            if holding.due:
                distance = _distance(job, self._ranks[holding.due.last] >> _INDEX_BITS, now)
                if distance > furthest:
                    furthest, victim = distance, holding.due.last
        return victim

    def _misplaced(self, holding: _Holding) -> int:
        job, due = holding.job, holding.due
        while job.void:
            slot = due.first_from(job.void[0].start << _INDEX_BITS)
            if slot and self._ranks[slot] >> _INDEX_BITS in job.void[0]:
                return slot
            del job.void[0]
        if self._is_open(job):
            return due.first if due and self._ranks[due.first] >> _INDEX_BITS < job.floor else 0
        return due.first if due else holding.spent.oldest

    def _place(self, block: Block, now: float, last_job: Job | None, read: Expected | None) -> None:
        holder, next_position = None, _NOT_DUE
        for job in self.jobs.values():
            if job.speculative or (position := job.next_use(block, read)) < 0:
                continue
            if not holder or _distance(job, position, now) < _distance(holder, next_position, now):
                holder, next_position = job, position
        if holder is None and self._planned and last_job is not None:
            holder = last_job if self._is_open(last_job) and not last_job.speculative else None
        self._attach(block, None if holder is None else self._holdings[holder], next_position)

    def _attach(self, block: Block, holding: _Holding | None, position: int) -> None:
        slot, weight = block.slot, block.length + FILE_WEIGHT_BYTES
        if holding is None:
            self._unplanned_bytes += weight
            if self._planned:
                self._lru.add_newest(slot)
            return
        self._holders[slot] = holding.number
        holding.job.held_bytes += weight
        self._rank(block, holding, position)
        if position != _NOT_DUE and self.prefetched[slot] and self._is_lead(slot):
            holding.job.lead_bytes += weight

    def _rank(self, block: Block, holding: _Holding, position: int) -> None:
        if position == _NOT_DUE:
            self._ranks[block.slot] = _NOT_DUE
            holding.spent.add_newest(block.slot)
        else:
            self._ranks[block.slot] = position << _INDEX_BITS | block.start // BLOCK_BYTES
            holding.due.add(block.slot)

    def _is_alone(self, holding: _Holding, job: Job) -> bool:
        return holding.job is job and len(self.jobs) == 1 and self.jobs.get(job.name) is job

    def _detach(self, block: Block) -> None:
        slot, weight = block.slot, block.length + FILE_WEIGHT_BYTES
        if not (number := self._holders[slot]):
            self._unplanned_bytes -= weight
            if self._ranks[slot] < _NOT_DUE:
                if not self._planned:
                    self._lru.add_oldest(slot)
            elif self._planned:
                self._lru.remove(slot)
        else:
            holding = self._by_number[number]
            holding.job.held_bytes -= weight
            if self._ranks[slot] == _NOT_DUE:
                holding.spent.remove(slot)
            else:
                holding.due.remove(slot)
                if self.prefetched[slot] and self._is_lead(slot):
                    holding.job.lead_bytes -= weight
        self._holders[slot], self._ranks[slot] = 0, _NOT_DUE

    def _is_lead(self, slot: int) -> bool:
        """Of a due block. What an earlier warm-up left must not keep its job from fetching."""
        began_at = self._by_number[self._holders[slot]].began_at
        return bool(self.prefetched[slot]) and self._used_at[slot] >= began_at

    def _is_due_by(self, slot: int, job: Job, position: int, now: float) -> bool:
        """Whether a due block's rank is sound, and no later than this use."""
        holder, held_at = self._by_number[self._holders[slot]].job, self._ranks[slot] >> _INDEX_BITS
        if holder is job and held_at == position:
            return True
        if held_at < holder.floor or any(held_at in stretch for stretch in holder.void):
            return False
        return _distance(holder, held_at, now) <= _distance(job, position, now)


def _distance(job: Job, position: int, now: float) -> int:
    """How many of its reads away a job's use is. A job that is gone or silent is far away."""
    patience_s = DESERTED_AFTER_S if job.is_deserted else _PRESUMED_DEAD_S
    silent = not job.plans or now - job.active_at > patience_s
    return position - job.floor + (_FAR if silent else 0)
