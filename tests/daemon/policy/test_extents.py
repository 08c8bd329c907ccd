from hypothesis import given
from hypothesis import strategies as st

from cacheproxy._daemon.blocks import covers
from cacheproxy._daemon.policy.extents import span_to_fetch

BLOCK = range(10_000, 20_000)
ranges = st.builds(
    lambda at, n: range(at, at + n), st.integers(10_000, 19_700), st.integers(1, 300)
)


@given(st.sets(ranges, min_size=1, max_size=20))
def test_every_range_is_covered_for_at_most_eight_times_the_bytes(named):
    spans = {wanted: span_to_fetch(wanted, named, BLOCK) for wanted in named}
    assert all(covers(span, wanted) and covers(BLOCK, span) for wanted, span in spans.items())
    assert sum(map(len, set(spans.values()))) <= 8 * sum(map(len, named))


def test_neighbours_share_an_extent_and_a_lone_range_has_its_own():
    named = [range(10_000, 10_010), range(10_020, 10_030), range(15_000, 15_010)]
    spans = [span_to_fetch(wanted, named, BLOCK) for wanted in named]
    assert spans == [range(10_000, 10_030), range(10_000, 10_030), named[2]]
