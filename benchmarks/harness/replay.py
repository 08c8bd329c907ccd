"""Replays orders of equal objects against the real policy, with no I/O, and against the optimum."""

import heapq
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from itertools import count
from math import inf

from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.policy import window
from cacheproxy._daemon.policy.eviction import FILE_WEIGHT_BYTES, EvictionPolicy, Priority
from cacheproxy._daemon.policy.plan import Job, Plan

Epochs = Sequence[Sequence[str]]

OBJECT_BYTES = 110_000
READS_PER_S = 400
_LATENCY_S = 0.1


def reshuffled(objects: int, epochs: int) -> Epochs:
    names = [str(number) for number in range(objects)]
    return [random.Random(epoch).sample(names, objects) for epoch in range(epochs)]


def repeated(objects: int, epochs: int) -> Epochs:
    return [reshuffled(objects, 1)[0]] * epochs


def with_replacement(objects: int, epochs: int) -> Epochs:
    names = [str(number) for number in range(objects)]
    return [random.Random(epoch).choices(names, k=objects) for epoch in range(epochs)]


class Replay:
    """A cache whose fetches take no time."""

    def __init__(self, capacity: int) -> None:
        self._blocks: dict[int, Block] = {}
        self._slots = count(1)
        self.eviction = EvictionPolicy(self._blocks.__getitem__, 0.0, planned=True)
        self.cached: dict[str, Block] = {}
        self.fetches = 0
        self.misses = 0
        self.now = 0.0
        self._capacity = capacity
        self._capacity_bytes = capacity * (OBJECT_BYTES + FILE_WEIGHT_BYTES)
        self._entries: dict[tuple[Job, int], Sequence[str]] = {}

    def post(self, name: str, order: Sequence[str]) -> Job:
        job = self.eviction.jobs.get(name) or Job(name, self.now)
        self.eviction.open_job(job)
        plan = Plan(job, warm=False)
        plan.extend(len(order))
        job.note_sizes([OBJECT_BYTES])
        self._entries[job, plan.offset] = order
        plan.index(order)
        for position, url in enumerate(order):
            self._claim(url, plan, position)
        return job

    def read(self, url: str, job: Job | None) -> None:
        self.now += 1 / READS_PER_S
        if job is not None:
            self.prefetch(job)
        expected = self.eviction.expect(url, 0, job.name) if job else None
        if url not in self.cached:
            self.now += _LATENCY_S
            self.misses += 1
            self.fetches += 1
            if self._make_room(Priority()):
                self._add(url, job, prefetched=False)
        if job is not None and expected is not None:
            job.note_read(expected, OBJECT_BYTES, self.now, finished=True)
        if url in self.cached:
            self.eviction.note_read(self.cached[url], self.now, expected, to_end=True)

    def prefetch(self, job: Job) -> None:
        self.eviction.tidy(self.now, self._capacity)
        for plan in job.plans:
            while (position := plan.cursor.next_due()) is not None:
                has_room = len(self.cached) < self._capacity
                jobs = len(self.eviction.jobs)
                conditions = window.Conditions(self._capacity_bytes, has_room, jobs, _LATENCY_S)
                need = window.priority_for(plan, position, conditions)
                url = self._entries[job, plan.offset][position]
                if need is None or not (url in self.cached or self._make_room(need)):
                    return
                if url not in self.cached:
                    self.fetches += 1
                    self._add(url, job, prefetched=True)
                self._claim(url, plan, position)
                plan.cursor.schedule(position)

    def _claim(self, url: str, plan: Plan, position: int) -> None:
        if url in self.cached:
            self.eviction.claim([(position, self.cached[url])], plan, self.now)

    def _make_room(self, need: Priority) -> bool:
        if len(self.cached) < self._capacity:
            return True
        victim = self.eviction.victim(need, self._capacity_bytes, self.now)
        if victim is not None:
            if self.eviction.is_due(victim):
                self.eviction.note_loss(victim, for_room=True)
            self.eviction.remove(victim)
            del self.cached[victim.url], self._blocks[victim.slot]
        return victim is not None

    def _add(self, url: str, job: Job | None, *, prefetched: bool) -> None:
        slot = next(self._slots)
        block = self.cached[url] = self._blocks[slot] = Block(slot, url, OBJECT_BYTES, slot=slot)
        self.eviction.add(block, self.now, job, prefetched=prefetched)


def planned_fetches(epochs: Epochs, capacity: int, *, whole_run: bool) -> int:
    """With ``whole_run`` every epoch is posted at the start, and otherwise each at its own."""
    replay = Replay(capacity)
    for number, order in enumerate(epochs):
        for posted in ([] if number else epochs) if whole_run else [order]:
            job = replay.post("job", posted)
        for url in order:
            replay.read(url, job)
    return replay.fetches


def lru_fetches(epochs: Epochs, capacity: int) -> int:
    cached: OrderedDict[str, None] = OrderedDict()
    fetches = 0
    for order in epochs:
        for url in order:
            fetches += url not in cached
            cached[url] = None
            cached.move_to_end(url)
            if len(cached) > capacity:
                cached.popitem(last=False)
    return fetches


def optimal_fetches(epochs: Epochs, capacity: int, *, whole_run: bool) -> int:
    """Belady's rule, which need not keep what it fetches, over as much as is known."""
    cached: set[str] = set()
    fetches = 0
    for known in [[url for order in epochs for url in order]] if whole_run else epochs:
        uses: defaultdict[str, deque[float]] = defaultdict(deque)
        for position, url in enumerate(known):
            uses[url].append(position)
        latest_first = [(-uses[url][0] if uses[url] else -inf, url) for url in cached]
        heapq.heapify(latest_first)
        for url in known:
            uses[url].popleft()
            fetches += url not in cached
            cached.add(url)
            # An entry that this outdates lies in the past, so it never comes to the top.
            heapq.heappush(latest_first, (-uses[url][0] if uses[url] else -inf, url))
            if len(cached) > capacity:
                cached.remove(heapq.heappop(latest_first)[1])
    return fetches


def reuse_percent(epochs: Epochs, fetches: int) -> float:
    """The share of reads that cost no fetch, among those that are not an object's first."""
    reads = sum(map(len, epochs))
    first_reads = len({url for order in epochs for url in order})
    return 100 * (reads - fetches) / (reads - first_reads)
