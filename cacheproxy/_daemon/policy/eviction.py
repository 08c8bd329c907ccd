"""Which block goes next. The policy names victims, and its caller deletes them.

Every cached block is in one of three states:

- due: a job will read it at a known position, and it is ranked by that;
- spent: a job has read it and names it no more, so it is needed later than all that is due;
- unplanned: no job has to do with it, and it is in plain LRU order.

Room comes first from what nobody has touched lately, then from whoever holds far more than a
fair share, then from spent blocks, and only then from the due block that is needed last.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cacheproxy._daemon.blocks import NOT_DUE, Block, CachedObject
from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.policy.plan import Expected, Job, entry_blocks
from cacheproxy._daemon.policy.recency import Recency

_INDEX_BITS = 24
# Counted on top of a block's bytes, so that tiny objects have a weight too.
FILE_WEIGHT_BYTES = 4096
_UNPLANNED_IN_USE_S = 60.0
_PRESUMED_DEAD_S = 120.0
# For a job whose client has stopped showing itself.
DESERTED_AFTER_S = 10.0
_FAR = 2**40


@dataclass(slots=True)
class Priority:
    """For whom room is wanted, and how badly."""

    job: Job | None = None
    # On the job's line. None is a read that is waiting now.
    position: int | None = None
    may_evict: bool = True
    # Each due block that is evicted costs a fetch.
    may_evict_due: bool = True


class EvictionPolicy:
    def __init__(self, *, planned: bool = True) -> None:
        # Without planning, blocks still belong to jobs, but all stay in the one LRU order.
        self._planned = planned
        self.jobs: dict[str, Job] = {}
        self._closed: list[Job] = []
        self._lru = Recency()
        self._unplanned_bytes = 0

    def open_job(self, job: Job) -> None:
        self.jobs[job.name] = job

    def close_job(self, job: Job) -> None:
        """Its plans have been retired."""
        del self.jobs[job.name]
        self._closed.append(job)

    def expect(self, read: Entry, index: int, job_name: str | None) -> Expected | None:
        """The entry that a read stands for: in the named job, or in whichever is nearest to it."""
        if job_name is not None and (job := self.jobs.get(job_name)) is not None:
            job.was_named, job.is_deserted = True, False
            return job.expect(read, index)
        nearest = since = None
        for job in self.jobs.values():
            if job.speculative or (found := job.expect(read, index)) is None:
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

    def add(
        self, block: Block, now: float, job: Job | None = None, read: Expected | None = None
    ) -> None:
        """Take in a block that was fetched for ``job``, and perhaps ``read`` already."""
        block.used_at = now
        if not self._planned:
            self._lru.add_newest(block)
        self._place(block, now, job, read)

    def remove(self, block: Block, *, for_room: bool = True) -> None:
        """Every job that has yet to read the block will fetch it again."""
        if block.rank != NOT_DUE:
            for job in self.jobs.values():
                job.note_loss(block.owner.url, block.index, for_room=for_room)
        self._detach(block)
        if not self._planned:
            self._lru.remove(block)

    def note_read(self, block: Block, now: float, read: Expected | None, *, to_end: bool) -> None:
        if block.rank != NOT_DUE and _is_lead(block):
            block.job.lead_bytes -= block.length + FILE_WEIGHT_BYTES
        block.used_at, block.prefetched = now, False
        if block.job is None or not self._planned:
            self._lru.remove(block)
            self._lru.add_newest(block)
        if read is not None and to_end:
            self._detach(block)
            self._place(block, now, read.plan.job, read)

    def claim(self, uses: Iterable[tuple[int, Entry, CachedObject]], job: Job, now: float) -> None:
        """Rank cached objects by uses at these positions, unless they have sooner ones."""
        # Where none of the job's own ranks is void, they compare as they are.
        lowest_rank = _FAR << _INDEX_BITS if job.void else job.floor << _INDEX_BITS
        for position, entry, cached in uses:
            wanted = None if isinstance(entry, str) else entry_blocks(entry)
            blocks = cached.blocks() if wanted is None else filter(None, map(cached.block, wanted))
            for block in blocks:
                if block.job is job and lowest_rank <= block.rank < (position + 1) << _INDEX_BITS:
                    continue
                if block.rank == NOT_DUE or not _is_due_by(block, job, position, now):
                    self._detach(block)
                    self._attach(block, job, position)

    def make_oldest(self, block: Block) -> None:
        """For restoring a saved order. A block that has been used since keeps its place."""
        if block.job is None and not block.used_at:
            self._lru.remove(block)
            self._lru.add_oldest(block)

    def tidy(self, now: float, limit: int) -> bool:
        """Rank up to ``limit`` blocks that were skipped or lost their job. True if more wait."""
        for job in (*self._closed, *self.jobs.values()):
            while (block := self._misplaced(job)) is not None:
                if limit == 0:
                    return True
                limit -= 1
                self._detach(block)
                self._place(block, now, job, None)
        self._closed.clear()
        return False

    def victim(self, priority: Priority, capacity_bytes: int, now: float) -> Block | None:
        """A block that the caller must remove."""
        if not priority.may_evict:
            return None
        if not self._planned or not (self.jobs or self._closed):
            return self._lru.oldest
        self.tidy(now, 4)
        victim = self._unused(priority, now) or self._spare(priority, capacity_bytes)
        if victim is None and priority.may_evict_due:
            return self._needed_last(priority, now)
        return victim

    def by_recency(self) -> Iterator[Block]:
        """Every block, roughly from the least to the most recently used."""
        yield from self._lru
        if self._planned:
            for job in (*self._closed, *self.jobs.values()):
                yield from job.spent
                yield from job.due.values()

    def _unused(self, priority: Priority, now: float) -> Block | None:
        oldest = self._lru.oldest
        in_use_since = max(
            now - _UNPLANNED_IN_USE_S, priority.job.began_at if priority.job else 0.0
        )
        if oldest is not None and oldest.used_at <= in_use_since:
            return oldest
        for job in self.jobs.values():
            is_dead = now - job.active_at > _PRESUMED_DEAD_S
            if is_dead and job.held_bytes and job is not priority.job:
                return job.spent.oldest or job.due.peekitem()[1]
        return None

    def _spare(self, priority: Priority, capacity_bytes: int) -> Block | None:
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
            block = self._lru.oldest if job is None else job.spent.oldest
            if block is not None:
                return block
            if job is not None and job.due and held[job] > rich and own_bytes < poor:
                block = job.due.peekitem()[1]
                # A lead is bounded and soon read, so its room comes back at no cost.
                if not _is_lead(block) or any(plan.warm for plan in job.plans):
                    return block
        return None

    def _needed_last(self, priority: Priority, now: float) -> Block | None:
        furthest, victim = -_FAR, None
        if priority.job is not None and priority.position is not None:
            furthest = _distance(priority.job, priority.position, now)
        for job in (*self._closed, *self.jobs.values()):
            if job.due:
                rank, block = job.due.peekitem()
                distance = _distance(job, rank >> _INDEX_BITS, now)
                if distance > furthest:
                    furthest, victim = distance, block
        return victim

    def _misplaced(self, job: Job) -> Block | None:
        while job.void:
            first, last = job.void[0].start << _INDEX_BITS, job.void[0].stop << _INDEX_BITS
            for rank in job.due.irange(first, last - 1):
                return job.due[rank]
            del job.void[0]
        if job.due:
            rank, block = job.due.peekitem(0)
            if rank >> _INDEX_BITS < job.floor:
                return block
        return None if self.jobs.get(job.name) is job else job.spent.oldest

    def _place(self, block: Block, now: float, last_job: Job | None, read: Expected | None) -> None:
        url, index = block.owner.url, block.index
        holder, next_position = None, NOT_DUE
        for job in self.jobs.values():
            if job.speculative or (position := job.next_use(url, index, read)) < 0:
                continue
            if not holder or _distance(job, position, now) < _distance(holder, next_position, now):
                holder, next_position = job, position
        if holder is None and self._planned and last_job is not None:
            is_open = self.jobs.get(last_job.name) is last_job
            holder = last_job if is_open and not last_job.speculative else None
        self._attach(block, holder, next_position)

    def _attach(self, block: Block, job: Job | None, position: int) -> None:
        weight = block.length + FILE_WEIGHT_BYTES
        block.job = job
        if job is None:
            self._unplanned_bytes += weight
            if self._planned:
                self._lru.add_newest(block)
            return
        job.held_bytes += weight
        if position == NOT_DUE:
            job.spent.add_newest(block)
            return
        block.rank = position << _INDEX_BITS | block.index
        job.due[block.rank] = block
        if _is_lead(block):
            job.lead_bytes += weight

    def _detach(self, block: Block) -> None:
        weight = block.length + FILE_WEIGHT_BYTES
        job: Job | None = block.job
        if job is None:
            self._unplanned_bytes -= weight
            if self._planned:
                self._lru.remove(block)
            return
        job.held_bytes -= weight
        if block.rank == NOT_DUE:
            job.spent.remove(block)
        else:
            del job.due[block.rank]
            if _is_lead(block):
                job.lead_bytes -= weight
        block.job, block.rank = None, NOT_DUE


def _is_lead(block: Block) -> bool:
    """Of a due block. What an earlier warm-up left must not keep its job from fetching the rest."""
    job: Job = block.job
    return block.prefetched and block.used_at >= job.began_at


def _is_due_by(block: Block, job: Job, position: int, now: float) -> bool:
    """Whether a due block's rank is sound, and no later than this use."""
    holder, held_at = block.job, block.rank >> _INDEX_BITS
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
