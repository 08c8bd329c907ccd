"""The policy in replay: no daemon, no disk and no clock."""

import random

import pytest

from benchmarks.harness import replay
from benchmarks.harness.replay import Replay
from cacheproxy._daemon.blocks import Block
from cacheproxy._daemon.policy import window
from cacheproxy._daemon.policy.eviction import EvictionPolicy
from cacheproxy._daemon.policy.keeping import PINNED


def names(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


def test_the_references_agree_with_a_worked_example():
    order = [list("70120304230321201701")]
    assert replay.lru_fetches(order, 3) == 12
    # The textbook's 9 must keep what it fetches. Passing over the lone 4 saves one.
    assert replay.optimal_fetches(order, 3, whole_run=True) == 8


@pytest.mark.parametrize("percent", [10, 50, 80])
@pytest.mark.parametrize(
    ("make", "whole_run"),
    [(replay.reshuffled, False), (replay.repeated, False), (replay.with_replacement, True)],
)
def test_it_comes_within_three_points_of_the_optimum(make, whole_run, percent, monkeypatch):
    # A tenth of the benchmark's dataset, read a tenth as fast.
    monkeypatch.setattr(replay, "READS_PER_S", 40)
    epochs, capacity = make(2000, 3), 20 * percent
    planned, optimal = (
        replay.reuse_percent(epochs, fetches(epochs, capacity, whole_run=whole_run))
        for fetches in (replay.planned_fetches, replay.optimal_fetches)
    )
    assert optimal - 3 <= planned <= optimal + 0.5
    assert planned > replay.reuse_percent(epochs, replay.lru_fetches(epochs, capacity))


def test_what_no_manifest_names_is_plain_lru():
    order = random.Random(1).choices(names("k", 300), k=3000)
    cache = Replay(100)
    for url in order:
        cache.read(url, None)
    assert cache.fetches == replay.lru_fetches([order], 100)


def test_prefetch_never_evicts_what_it_fetched_before_that_is_read():
    order, cache = names("k", 3000), Replay(50)
    job = cache.post("job", order)
    for url in order:
        cache.read(url, job)
    assert (cache.fetches, cache.misses) == (3000, 0)


def test_the_lead_covers_the_latency_even_if_all_that_is_cached_is_due():
    first, second = replay.reshuffled(4000, 2)
    cache = Replay(2000)
    job = cache.post("job", [*first, *second])
    for url in first[:3000]:
        cache.read(url, job)
    assert job.lead >= 3 * 0.1 * replay.READS_PER_S


def test_prefetch_hurries_only_until_it_has_enough_in_hand():
    order, cache = names("k", 2000), Replay(8000)
    job = cache.post("job", order)
    for url in order[:200]:
        cache.read(url, job)
    (plan,) = job.plans
    assert not window.is_in_no_hurry(plan, 50, 0.1)
    assert window.is_in_no_hurry(plan, 100, 0.1)
    assert not window.is_in_no_hurry(plan, job.lead - 100, 0.1)


def test_one_batch_does_not_download_the_dataset():
    order, cache = names("k", 20_000), Replay(20_000)
    job = cache.post("job", order)
    for url in order[:32]:
        cache.read(url, job)
    assert 2000 < cache.fetches < 5000


def out_of_order(order):
    batches = [order[start : start + 32] for start in range(0, len(order), 32)]
    groups = (batches[start : start + 4] for start in range(0, len(batches), 4))
    return [url for group in groups for batch in reversed(group) for url in batch]


@pytest.mark.parametrize(
    ("reading", "most_misses"),
    [
        (out_of_order, 100),
        (lambda order: [url for n, url in enumerate(order) if n % 10], 0),
        (lambda order: order[5000:], 40),
    ],
    ids=["workers out of order", "skipped samples", "a resume in mid-epoch"],
)
def test_a_full_cache_keeps_ahead_of_an_untidy_reader(reading, most_misses):
    order, cache = names("k", 10_000), Replay(2500)
    job = cache.post("job", order)
    for url in reading(order):
        cache.read(url, job)
    assert cache.misses <= most_misses
    assert cache.fetches <= len(order)


def test_a_late_job_gets_its_share_of_a_full_cache():
    cache = Replay(1000)
    first = cache.post("first", names("a", 5000))
    cache.read("a0", first)
    second = cache.post("second", names("b", 5000))
    for number in range(1, 2000):
        cache.read(f"a{number}", first)
        cache.read(f"b{number}", second)
    assert 0.5 < first.held_bytes / second.held_bytes < 2
    assert cache.misses <= 2


def test_a_dead_trainer_gives_way():
    cache = Replay(1000)
    dead = cache.post("dead", names("a", 1000))
    cache.read("a0", dead)
    cache.now += 600
    for _ in range(2):
        live = cache.post("live", names("b", 1000))
        before = cache.fetches
        for url in names("b", 1000):
            cache.read(url, live)
    assert (cache.fetches, dead.held_bytes) == (before, 0)


def test_an_endless_manifest_forgets_what_was_read():
    cache = Replay(10)
    job = cache.post("job", [])
    (plan,) = job.plans
    for position in range(70_000):
        plan.extend(1)
        plan.index([f"k{position}"])
        job.note_read(job.expect(f"k{position}", 0), 1, position / 1000, finished=True)
        plan.forget_the_past()
    assert plan.cursor.read == 70_000
    assert plan.cursor.base > 30_000
    assert not plan.names("k0")
    assert plan.names("k69999")


def test_the_search_for_a_pinned_victim_goes_on_from_the_last_and_misses_none():
    blocks = [Block(slot, f"k{slot}", 1, slot=slot) for slot in range(4)]
    policy, victims = EvictionPolicy(blocks.__getitem__, 0.0, planned=True), []
    for newly_pinned in ([2, 3], [1], []):
        for slot in newly_pinned:
            policy.add(blocks[slot], 0.0)
            policy.park(blocks[slot], PINNED, 0.0)
        policy.remove(victim := policy.any_pinned())
        victims.append(victim.slot)
    assert (victims, policy.any_pinned()) == ([2, 3, 1], None)
