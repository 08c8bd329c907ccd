"""A walk gives what a plain listing gives, in fewer round trips and few more requests."""

import asyncio
import random
from bisect import bisect_left, bisect_right
from contextlib import aclosing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cacheproxy._daemon.model import ListedObject, ListPage, ObjectInfo
from cacheproxy._daemon.origin.walk import MAX_LISTINGS, PAGES_AHEAD, walk
from cacheproxy._protocol.errors import OriginRefusedError, OriginUnavailableError
from cacheproxy._protocol.globs import Glob, is_glob
from cacheproxy._protocol.urls import ObjectUrl

INFO = ObjectInfo(1, "1", '"1"', 0)
TURNS_PER_REQUEST = 40


class Listing:
    """A bucket in memory. A request takes many turns of the loop, which stand for its latency."""

    def __init__(self, keys, page_size=100, chaos=None, fail_at=None):
        self.keys, self.page_size, self.chaos = sorted(set(keys)), page_size, chaos
        self.fail_at = fail_at
        self.prefixes = []
        self.listed = self.in_flight = self.most_in_flight = 0
        self.round_trips = 0.0

    async def list_page(self, query):
        prefix, delimiter, token, start_after = query[:4]
        self.prefixes.append(prefix.key)
        number = len(self.prefixes)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            for _ in range(self.chaos.randrange(8) if self.chaos else TURNS_PER_REQUEST):
                self.round_trips += 1 / TURNS_PER_REQUEST / self.in_flight
                await asyncio.sleep(0)
        finally:
            self.in_flight -= 1
        if number == self.fail_at:
            raise OriginUnavailableError("down")
        size = self.chaos.randint(0, self.page_size) if self.chaos else self.page_size
        first = max(bisect_left(self.keys, prefix.key), bisect_right(self.keys, start_after))
        index, objects, folders = int(token or first), [], []
        while index < len(self.keys) and (key := self.keys[index]).startswith(prefix.key):
            if len(objects) + len(folders) == size:
                break
            if delimiter and (cut := key.find("/", len(prefix.key))) >= 0:
                folders += [key[: cut + 1]] if key[: cut + 1] > start_after else []
                index = bisect_left(self.keys, f"{key[:cut]}0")
            else:
                objects.append(ListedObject(key, INFO))
                index += 1
        else:
            index = None
        self.listed += len(objects)
        return ListPage(objects, folders, None if index is None else str(index))

    def walk(self, pattern):
        glob = Glob(pattern) if is_glob(pattern) else None
        return walk(self.list_page, ObjectUrl("s3", "data", pattern), glob=glob)

    async def check(self, pattern):
        batches = [batch async for batch in self.walk(pattern)]
        wanted = Glob(pattern).matches if is_glob(pattern) else lambda key: key.startswith(pattern)
        assert all(batches)
        assert [listed.key for b in batches for listed in b] == list(filter(wanted, self.keys))
        assert len(asyncio.all_tasks()) == 1
        return len(self.prefixes)


def tree(folders, files, root="d/"):
    return [
        f"{root}{folder:05}/{file:05}.jpg" for folder in range(folders) for file in range(files)
    ]


# Characters on both sides of the slash, and beyond the basic plane.
NAMES = ["", "a", "a-", "a.", "a.b", "a0", "ab", "b", "b!", "c", "d", "e", "f", "\uffff", "😀"]
PATTERN_NAMES = ["*", "*", "*", "**", "a", "a*", "?", "[!a]*", "{a,a-,b}", "{a*,ab,c}", ""]


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    count=st.sampled_from([0, 3, 40, 400]),
    page_size=st.sampled_from([1, 3, 16, 50]),
    is_chaotic=st.booleans(),
    pattern=st.sampled_from(["", "a", "a/", "a/a"])
    | st.lists(st.sampled_from(PATTERN_NAMES), min_size=1, max_size=3).map("/".join),
)
def test_any_walk_equals_a_plain_listing(seed, count, page_size, is_chaotic, pattern):
    rng = random.Random(seed)
    keys = ["/".join(rng.choices(NAMES, k=rng.randint(1, 4))) or "x" for _ in range(count)]
    listing = Listing(keys, page_size, rng if is_chaotic else None)
    asyncio.run(listing.check(pattern))
    assert listing.most_in_flight <= MAX_LISTINGS + 1


@pytest.mark.parametrize(("files", "requests"), [(0, 1), (5, 1), (10, 2)])
async def test_a_small_prefix_costs_only_its_pages(files, requests):
    assert await Listing(tree(20, files)).check("d/") == requests


@pytest.mark.parametrize(
    "keys",
    [
        tree(400, 130),
        tree(1500, 30),
        tree(200, 130, "d/train/") + tree(200, 130, "d/val/"),
    ],
    ids=["large folders", "small folders", "nested"],
)
async def test_a_large_prefix_is_listed_in_parallel(keys):
    listing, pages = Listing(keys), len(keys) / 100
    assert await listing.check("d/") < 1.4 * pages
    assert listing.round_trips < pages / 4


@pytest.mark.parametrize(
    "keys",
    [tree(10_000, 1), tree(1, 10_000), tree(3, 1000, "d/0") + tree(7000, 1, "d/1")],
    ids=["tiny folders", "one folder", "large, then tiny"],
)
@pytest.mark.parametrize(("pattern", "most_requests"), [("d/", 125), ("d/*/*.jpg", 300)])
async def test_tiny_folders_do_not_cost_a_request_each(keys, pattern, most_requests):
    assert await Listing(keys).check(pattern) <= most_requests


@pytest.mark.parametrize(
    ("pattern", "prefixes"),
    [
        ("d/00001/0000?.jpg", ["d/00001/0000"]),
        ("d/*.csv", ["d/"]),
        ("d/0000[12]/00007.*", ["d/0000", "d/00001/00007.", "d/00002/00007."]),
        ("d/{00001,00003}/0001*", ["d/00001/0001", "d/00003/0001"]),
        ("d/00001/000[1]*.{jpg,png}", ["d/00001/0001"]),
        ("d/00001/{00010..00012}.jpg", ["d/00001/0001"]),
        ("e/**/*.jpg", ["e/"]),
    ],
)
async def test_a_glob_lists_only_what_it_has_to(pattern, prefixes):
    listing = Listing(tree(5, 500))
    await listing.check(pattern)
    assert listing.prefixes == prefixes


async def test_a_long_range_costs_only_the_pages_of_its_members():
    listing = Listing((f"s-{n:06}.tar" for n in range(120_000)), page_size=1000)
    assert await listing.check("s-{000000..099999}.tar") == 100


async def test_a_glob_goes_through_large_folders_in_parallel_without_listing_them():
    listing = Listing(tree(90, 500))
    assert await listing.check("d/*/00007.jpg") < 100
    assert listing.listed < 500
    assert listing.round_trips < 20


@pytest.mark.parametrize("pattern", ["d/", "d/*/*", "**"])
async def test_a_paused_reader_bounds_what_is_listed_and_may_leave(pattern):
    listing, read = Listing(tree(40, 1500)), 0
    async with aclosing(listing.walk(pattern)) as batches:
        while read < 5000:
            read += len(await anext(batches))
        for _ in range(50 * TURNS_PER_REQUEST):
            await asyncio.sleep(0)
        assert listing.in_flight == 0
        assert listing.listed - read <= (MAX_LISTINGS + 1) * PAGES_AHEAD * 100
    assert len(asyncio.all_tasks()) == 1


@pytest.mark.parametrize("pattern", ["d/", "d/*/*"])
async def test_a_failed_request_never_shortens_the_result(pattern):
    keys, failures = tree(12, 13), 0
    for number in range(1, await Listing(keys, 10).check(pattern) + 1):
        try:
            await Listing(keys, 10, fail_at=number).check(pattern)
        except OriginUnavailableError:
            failures += 1
        assert len(asyncio.all_tasks()) == 1
    assert failures >= len(keys) / 10


class EndsEarly(Listing):
    """As MinIO does, it calls the pages that ``is_cut`` picks the last, after ``kept`` objects."""

    def __init__(self, keys, is_cut, kept):
        super().__init__(keys)
        self.is_cut, self.kept, self.cuts = is_cut, kept, 0

    async def list_page(self, query):
        page = await super().list_page(query)
        if query.delimiter or not self.is_cut(query):
            return page
        self.cuts += 1
        return ListPage(page.objects[: self.kept], [], None)


@pytest.mark.parametrize("kept", [0, 80])
@pytest.mark.parametrize("ending", ["/", "1/"], ids=["every range", "some ranges"])
async def test_a_range_whose_first_page_is_wrongly_the_last_loses_nothing(kept, ending):
    listing = EndsEarly(
        tree(100, 130), lambda q: not q.token and q.start_after.endswith(ending), kept
    )
    assert await listing.check("d/") < 3 * len(listing.keys) / listing.page_size
    assert listing.cuts


@pytest.mark.parametrize("kept", [0, 80])
async def test_a_glob_loses_no_folder_to_a_page_that_is_wrongly_the_last(kept):
    listing = EndsEarly(tree(100, 7), lambda q: q.start_after, kept)
    await listing.check("d/*/*.jpg")
    assert listing.cuts


async def test_an_end_before_objects_that_were_already_shown_is_an_error():
    listing = EndsEarly(tree(100, 130), lambda q: q.token and 6000 <= int(q.token) < 6100, 80)
    with pytest.raises(OriginUnavailableError, match="before objects that it had already shown"):
        await listing.check("d/")
    assert len(asyncio.all_tasks()) == 1


async def test_keys_out_of_order_are_refused():
    async def list_page(query):
        return ListPage([ListedObject("b", INFO), ListedObject("a", INFO)], [], None)

    with pytest.raises(OriginRefusedError, match="out of order"):
        await anext(walk(list_page, ObjectUrl("s3", "data", ""), glob=None))
