"""How far ahead of its reader a job may fetch, and what it may evict for that.

With free space the lead starts at a few thousand objects and grows with what is read, so one
batch in a notebook does not download a dataset. In a full cache every byte of lead displaces
something, so the lead is what the reader's rate needs. All leads together keep to a quarter of
the cache. The rest is for what is being read, for later jobs and for objects that prove larger.
"""

from typing import NamedTuple

from cacheproxy._daemon.policy.eviction import FILE_WEIGHT_BYTES, Priority
from cacheproxy._daemon.policy.plan import Job, Plan
from cacheproxy._protocol.blockfile import BLOCK_BYTES

_FIRST_LEAD = 4096
_FIRST_LEAD_BYTES = 2**30
_SHORTEST_LEAD = 256
# Enough to hide a request that hangs and is sent again.
_COVERED_STALL_S = 2.0
# The share of the cache that may be emptied of due blocks to open a lead. Each costs a fetch.
_COSTLY_SHARE = 0.03
# And the share if less would make the reader wait for every fetch.
_COSTLY_SHARE_TO_KEEP_UP = 0.1
_SLACK_S = 0.2
_FEWEST_COSTLY_BLOCKS = 4
_FEWEST_IN_FLIGHT = 8
_PROBES_BEFORE_SIZES = 32
# An object that was taken for a small one comes whole, up to this size.
_LONGEST_ANSWER_BYTES = 4 * BLOCK_BYTES
# In a small cache, fetches in flight are so few that they would fit at this size.
_PLAUSIBLE_BYTES = 2**20
_LONGEST_RUN = 32


class Conditions(NamedTuple):
    capacity_bytes: int
    has_free_space: bool
    jobs: int
    latency_s: float
    # The most that other jobs' leads may come to.
    others_lead_bytes: int = 0


def priority_for(plan: Plan, position: int, conditions: Conditions) -> Priority | None:
    """The terms on which an entry may be fetched now, or None if the job is far enough ahead."""
    job = plan.job
    wanted = _wanted_lead(job, conditions.latency_s)
    share_bytes = conditions.capacity_bytes / conditions.jobs
    fewest_bytes = _FEWEST_COSTLY_BLOCKS * (min(job.likely_bytes, BLOCK_BYTES) + FILE_WEIGHT_BYTES)
    is_paced = not plan.warm or (plan.outgrew_cache and not conditions.has_free_space)
    if is_paced:
        if conditions.has_free_space:
            lead, lead_bytes = float(_FIRST_LEAD + job.reads), _FIRST_LEAD_BYTES + job.read_bytes
        else:
            lead, lead_bytes = wanted, _FIRST_LEAD_BYTES
        if most_lead_bytes(job) >= min(lead_bytes, share_bytes / 4):
            return None
        if _is_crowded_out(plan, position, conditions):
            return None
        # Off the pointer lie detours and the later blocks of an object already scheduled.
        if position == plan.cursor.pointer and job.lead >= lead:
            return None
    in_flight_bytes = job.reads_per_s * (2 * conditions.latency_s + _SLACK_S) * job.mean_bytes
    costly_bytes = max(
        min(_COSTLY_SHARE * share_bytes, wanted * job.mean_bytes),
        min(_COSTLY_SHARE_TO_KEEP_UP * share_bytes, in_flight_bytes),
    )
    may_evict = not job.speculative
    if is_paced and not job.plans[0].cursor.read:
        # Other ranks are about to post their epochs, and claim what looks spent now.
        may_evict = job.lead_bytes < max(costly_bytes / 2, fewest_bytes)
    may_evict_due = job.lead_bytes < max(costly_bytes, fewest_bytes)
    return Priority(job, plan.offset + position, may_evict, may_evict_due)


def most_lead_bytes(job: Job) -> int:
    """Until a job knows a size, each of its fetches may prove to be the longest answer."""
    unsized = 0 if job.sized else sum(len(plan.checking) for plan in job.plans)
    return job.lead_bytes + unsized * _LONGEST_ANSWER_BYTES


def _is_crowded_out(plan: Plan, position: int, conditions: Conditions) -> bool:
    """A job that finds the quarter taken still gets half of its part, until the others read."""
    job, quarter_bytes = plan.job, conditions.capacity_bytes / 4
    own_bytes = most_lead_bytes(job)
    if own_bytes + conditions.others_lead_bytes < quarter_bytes:
        return False
    if not job.sized:
        # What its reader needs first must be fetched anyway, and tells a size.
        return bool(own_bytes) or position != plan.cursor.floor
    return own_bytes + min(job.likely_bytes, BLOCK_BYTES) > quarter_bytes / (2 * conditions.jobs)


def is_in_no_hurry(plan: Plan, in_flight: int, latency_s: float) -> bool:
    """With enough in hand, fetch at twice the reader's rate: a burst would take the model's CPU."""
    job = plan.job
    if plan.warm or not job.reads or job.lead - in_flight < _wanted_lead(job, latency_s):
        return False
    return in_flight >= _FEWEST_IN_FLIGHT + 2 * job.reads_per_s * latency_s


def _wanted_lead(job: Job, latency_s: float) -> float:
    return max(_SHORTEST_LEAD, job.reads_per_s * (_COVERED_STALL_S + 2 * latency_s))


def room_to_reserve_bytes(job: Job) -> int:
    """For an object of unknown size. Generous, since a fetch that then finds no room is lost."""
    if not job.sized:
        return job.mean_bytes
    return min(job.largest_bytes, 2 * job.likely_bytes, BLOCK_BYTES)


def longest_run(reserved_bytes_each: int, capacity_bytes: int, cached_files: int) -> int:
    """How many fetches one decision may start. They can overshoot the lead by so many."""
    share = _COSTLY_SHARE / 8
    fitting = min(BLOCK_BYTES, share * capacity_bytes) / (reserved_bytes_each + FILE_WEIGHT_BYTES)
    # The cache may be full by its number of files too.
    return max(1, int(min(_LONGEST_RUN, fitting, cached_files / 32)))


def most_probes(job: Job, capacity_bytes: int, memory_bytes: int) -> int | None:
    """A bound on first blocks in flight, so that shards arrive one after another."""
    if not job.sized:
        return max(1, min(_PROBES_BEFORE_SIZES, capacity_bytes // (2 * _LONGEST_ANSWER_BYTES)))
    if job.likely_bytes > BLOCK_BYTES:
        return max(2, memory_bytes * 4 // 3 // job.likely_bytes)
    return None


def most_in_flight(capacity_bytes: int) -> int:
    """Sizes can jump, and what arrives with no room for it must be fetched a second time."""
    return max(_PROBES_BEFORE_SIZES, capacity_bytes // _PLAUSIBLE_BYTES)


def bucket_share(budget: int, held_by_others: int) -> int:
    """What one bucket's prefetches may hold. Some is always left, as they may never end."""
    left = max(0, budget - held_by_others)
    return left - left // 8


def budget_for(reserved_bytes: int) -> int:
    """The memory in which so much may be in flight, also if it is all one bucket's, in workers."""
    return reserved_bytes * 3 // 2


def next_epoch_bytes(plan: Plan, room_bytes: int) -> int:
    """An estimate of what another epoch like ``plan`` will fetch."""
    epoch_bytes = plan.cursor.total * plan.job.mean_bytes if plan.job.sized else 0
    dataset_bytes = epoch_bytes * plan.order.distinct_share()
    return (
        round(epoch_bytes * (1 - room_bytes / dataset_bytes)) if dataset_bytes > room_bytes else 0
    )
