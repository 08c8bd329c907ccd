from collections import Counter

from cacheproxy._daemon.policy.placement import STRIPE_BYTES, Placement
from cacheproxy._daemon.policy.shares import merge, split

MEMBERS = [f"http://10.0.0.{number}:8470" for number in range(8)]
URLS = [f"s3://data/train/{number:07}.jpg" for number in range(8000)]


def test_members_own_equal_shares_of_objects_and_of_one_large_object():
    placement = Placement(MEMBERS)
    stripes = (placement.owner(URLS[0], number * STRIPE_BYTES) for number in range(8000))
    for owners in (map(placement.owner, URLS), stripes):
        assert [900 < count < 1100 for count in Counter(owners).values()] == [True] * 8


def test_a_member_that_comes_or_goes_moves_its_own_share_alone():
    everyone, fewer = Placement(MEMBERS), Placement(reversed(MEMBERS[1:]))
    moved = [url for url in URLS if everyone.owner(url) != fewer.owner(url)]
    assert moved == [url for url in URLS if everyone.owner(url) == MEMBERS[0]]
    assert {fewer.owner(url) for url in moved} == set(MEMBERS[1:])


def test_placement_is_the_same_in_every_release():
    """Daemons of two releases would decline each other's requests. Change the protocol's name."""
    placement = Placement(MEMBERS)
    assert [MEMBERS.index(placement.owner(url)) for url in URLS[:8]] == [3, 2, 7, 6, 2, 7, 0, 6]


def test_large_objects_and_long_ranges_are_cut_among_their_owners():
    placement, [url, other, *_] = Placement(MEMBERS), URLS
    shares = split([(0, url), (1, (other, 5, STRIPE_BYTES + 5))], placement, 2 * STRIPE_BYTES)
    assert sorted(merge(shares.values())) == [
        (url, 0, STRIPE_BYTES),
        (url, STRIPE_BYTES, 2 * STRIPE_BYTES),
        (other, 5, STRIPE_BYTES),
        (other, STRIPE_BYTES, STRIPE_BYTES + 5),
    ]
    assert all(placement.owner(*it[:2]) == owner for owner in shares for _, it in shares[owner])


def test_shares_are_merged_by_how_soon_each_entry_is_needed():
    assert merge([[(0, "a"), (7, "d")], [(2, "b"), (3, "c")]]) == list("abcd")
