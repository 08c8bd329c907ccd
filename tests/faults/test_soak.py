"""The soak runs outside CI. This shows that its checks can fail."""

import pytest

from benchmarks.harness.damage import flip
from benchmarks.soak import dataset, usage
from benchmarks.soak.clients import Checker, Counters
from benchmarks.soak.dataset import Piece, Versions, content_of
from cacheproxy import NotFoundError, ObjectChangedError

NUMBER = dataset.REPLACED[0]
STALE, OLD, NEW, UNBORN = (content_of(NUMBER, version).read() for version in range(4))
FLAT = usage.Usage(
    memory_bytes=1000, connections=300, descriptors=100, threads=20, disk_bytes=900, processes=3
)


@pytest.fixture
def counters():
    return Counters()


@pytest.fixture
def checker(counters):
    versions = Versions()
    versions.require(NUMBER, versions.announce(NUMBER))
    made = Checker(versions, counters, [NUMBER, NUMBER + 1])
    versions.require(NUMBER, versions.announce(NUMBER))
    return made


def test_a_read_may_give_any_version_from_its_start_to_its_end(checker, counters):
    checker.check(NUMBER, Piece(OLD))
    checker.check(NUMBER, Piece(NEW[:10], 0, 10), Piece(NEW[10:], 10, 10**9))
    assert (counters["reads"], counters["wrong"]) == (2, 0)


def test_flipped_short_stale_and_mixed_bytes_are_wrong(checker, counters):
    for body in (flip(NEW, 50), NEW[:-1], NEW + b"x", STALE, UNBORN):
        checker.check(NUMBER, Piece(body))
    checker.check(NUMBER, Piece(OLD[:10], 0, 10), Piece(NEW[10:20], 10, 20))
    assert counters["wrong"] == 6


def test_only_a_retryable_failure_of_a_changed_object_is_excused(checker, counters):
    checker.note_failure(NUMBER, ObjectChangedError())
    assert (counters["excused"], counters["failed"]) == (1, 0)
    checker.note_failure(NUMBER, NotFoundError())
    checker.note_failure(NUMBER + 1, ObjectChangedError())
    assert (counters["excused"], counters["failed"]) == (1, 2)


def missed(samples):
    return [figure.name for figure in usage.growth(samples, 1000) if figure.met is False]


@pytest.mark.parametrize(
    "field", ["memory_bytes", "connections", "descriptors", "threads", "disk_bytes"]
)
def test_growth_counts_after_the_first_quarter(field):
    low = FLAT._replace(**{field: getattr(FLAT, field) * 0.6})
    assert missed([low] * 10 + [FLAT] * 30) == []
    (name,) = missed([low] * 30 + [FLAT] * 10)
    assert field.removesuffix("_bytes") in name


def test_one_sample_past_the_cap_is_a_miss():
    assert missed([FLAT._replace(disk_bytes=1001)] + [FLAT] * 39) == ["disk at its most"]
