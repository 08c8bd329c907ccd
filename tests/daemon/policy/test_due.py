import random
from array import array

import pytest

from cacheproxy._daemon.policy import due


@pytest.mark.parametrize("distinct_ranks", [3, 50, 10_000])
def test_it_keeps_the_order_of_a_sorted_list(distinct_ranks, monkeypatch):
    monkeypatch.setattr(due, "_LONGEST_CHUNK", 4)
    draw, ranks, held = random.Random(0), array("q", [0] * 100), set()
    ranked = due.Due(ranks)
    for _ in range(3000):
        if (slot := draw.randrange(1, 100)) in held:
            ranked.remove(slot)
        else:
            ranks[slot] = draw.randrange(distinct_ranks)
            ranked.add(slot)
        held ^= {slot}
        slots, least = list(ranked), draw.randrange(distinct_ranks)
        assert sorted(slots) == sorted(held)
        assert [ranks[it] for it in slots] == sorted(ranks[it] for it in held)
        assert ranked.first_from(least) == next((it for it in slots if ranks[it] >= least), 0)
        assert not held or (ranked.first, ranked.last) == (slots[0], slots[-1])
