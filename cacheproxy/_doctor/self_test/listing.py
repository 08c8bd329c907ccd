"""Checks of listings, each against the first page under the prefix."""

from itertools import pairwise

from cacheproxy._daemon.model import ListPage, ListQuery
from cacheproxy._doctor.self_test.access import AccessChecks
from cacheproxy._doctor.self_test.bucket import PAGE_KEYS, Bucket
from cacheproxy._doctor.self_test.verdicts import RUN_AGAIN, UncheckedError, require

WITHOUT_LISTING = "Name the objects in a manifest, not by a prefix or a glob."

_PAGED_KEYS = 6
_MOST_PAGES = 8


class ListingChecks:
    def __init__(self, bucket: Bucket, access: AccessChecks) -> None:
        self._bucket = bucket
        self._access = access

    async def listing(self) -> str:
        keys = keys_of(self._access.page())
        if self._access.denial is not None:
            raise self._access.denial
        require(
            keys,
            "No object was listed under the prefix.",
            "Give a prefix that holds some objects. It is taken as written, not as a glob.",
        )
        return "The prefix can be listed."

    async def listing_order(self) -> str:
        keys = self._keys(at_least=2)
        require(
            all(one < other for one, other in pairwise(keys)),
            "Keys are not listed in the order of their UTF-8 bytes.",
            WITHOUT_LISTING,
        )
        return f"{len(keys)} keys came in the order of their bytes."

    async def paging(self) -> str:
        expected = self._keys(at_least=3)[:_PAGED_KEYS]
        query = ListQuery(self._bucket.prefix, limit=2)
        keys: list[str] = []
        for _ in range(_MOST_PAGES):
            page = await self._bucket.page(query)
            if len(page.objects) >= len(expected) and query.token is None:
                raise UncheckedError("The server ignores the size of a page, so one held them all.")
            keys += keys_of(page)
            if page.next_token is None or len(keys) >= len(expected):
                break
            query = query._replace(token=page.next_token)
        require(
            keys[: len(expected)] == expected,
            "Small pages lose, repeat or reorder keys.",
            f"{RUN_AGAIN} {WITHOUT_LISTING}",
        )
        return "Small pages hold the same keys as a large one."

    async def start_after(self) -> str:
        # The origin drops earlier keys itself, so a server that starts at the first key must be
        # unable to reach the last in these two pages.
        *_, before_last, last = self._keys(at_least=5)
        query = ListQuery(self._bucket.prefix, start_after=before_last, limit=2)
        require(
            keys_of(await self._bucket.first_page(query, most_requests=2))[:1] == [last],
            "A listing does not start after the key that it is given, which parallel ones need.",
            f"{RUN_AGAIN} {WITHOUT_LISTING}",
        )
        return "A listing can start after a given key."

    async def folders(self) -> str:
        prefix = self._bucket.prefix
        names = (key.removeprefix(prefix.key).partition("/") for key in self._keys(at_least=1))
        expected = {prefix.key + name + slash for name, slash, _ in names}
        if not any(name.endswith("/") for name in expected - {prefix.key}):
            raise UncheckedError("The first keys have no folder: leave off the prefix's last /.")
        page = await self._bucket.first_page(ListQuery(prefix, "/", limit=PAGE_KEYS))
        listed = {*keys_of(page), *page.prefixes}
        if page.next_token is not None and listed:
            expected = {name for name in expected if name <= max(listed)}
        require(
            expected <= listed,
            "A listing by folders differs from the plain one, so globs would miss objects.",
            f"{RUN_AGAIN} {WITHOUT_LISTING}",
        )
        return "A listing by folders agrees with the plain one."

    def _keys(self, at_least: int) -> list[str]:
        keys = keys_of(self._access.page())
        if self._access.denial is not None or not keys:
            raise UncheckedError("`listing` failed.")
        if len(keys) < at_least:
            raise UncheckedError(f"It takes a prefix with {at_least} objects or more.")
        return keys


def keys_of(page: ListPage) -> list[str]:
    return [listed.key for listed in page.objects]
