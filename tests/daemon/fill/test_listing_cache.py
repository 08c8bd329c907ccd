from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from cacheproxy._daemon.fill import listing_cache
from cacheproxy._daemon.fill.listing_cache import ListingCache
from cacheproxy._daemon.model import ListQuery
from cacheproxy._protocol.urls import ObjectUrl

PAGE = SimpleNamespace(objects=["an object"], prefixes=["a folder"])
prefixes = st.text("ab/", max_size=3)


def key(prefix, token=None):
    return ListQuery(ObjectUrl("s3", "data", prefix), token=token)


@given(st.lists(st.builds(key, prefixes, st.sampled_from([None, "next"]))), st.lists(prefixes))
def test_exactly_the_pages_that_could_show_a_change_are_forgotten(keys, changed):
    kept = ListingCache()
    for each in keys:
        kept.keep(each, PAGE)
    for prefix in changed:
        kept.forget(f"s3://data/{prefix}")
    for each in keys:
        listed = each.prefix.key
        could_show = any(listed.startswith(p) or p.startswith(listed) for p in changed)
        assert kept.get(each) is (None if could_show else PAGE)


def test_the_oldest_page_makes_room_and_a_forgotten_one_takes_none(monkeypatch):
    monkeypatch.setattr(listing_cache, "_MOST_ENTRIES", 4)
    kept = ListingCache()
    for prefix in "abbc":
        kept.keep(key(prefix), PAGE)
    kept.forget("s3://data/c")
    kept.keep(key("d"), PAGE)
    assert [prefix for prefix in "abcd" if kept.get(key(prefix))] == ["b", "d"]
