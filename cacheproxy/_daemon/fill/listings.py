"""Listings, which refresh or invalidate what they show, and bulk revalidation by them."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from cachetools import LRUCache

from cacheproxy._daemon.access import Access, AllowedUrl
from cacheproxy._daemon.cache.recovery import Recovery
from cacheproxy._daemon.fill.listing_cache import ListingCache
from cacheproxy._daemon.fill.revalidator import Revalidator
from cacheproxy._daemon.model import ListedObject, ListPage, ListQuery
from cacheproxy._daemon.origin.registry import Origins
from cacheproxy._daemon.peers.cluster import Cluster
from cacheproxy._daemon.policy import bulk
from cacheproxy._daemon.policy.freshness import Freshness
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.errors import CacheProxyError

_MOST_BULK_LISTINGS = 4
_MOST_BUCKETS = 1024
# Past this age a bulk listing holds up nobody: a request of one's own is quicker.
_BULK_PATIENCE_S = 2.0
# A peer that is kept waiting for a second fetches the whole object from the origin.
_PATIENCE_FOR_PEERS_S = 0.4


@dataclass(eq=False)
class Listings:
    _origins: Origins
    _revalidator: Revalidator
    _recovery: Recovery
    _freshness: Freshness
    _clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._kept = ListingCache()
        self._forgotten_at = 0.0
        self.cluster: Cluster | None = None

    async def page(self, prefix: AllowedUrl, query: ListQuery) -> ListPage:
        if (page := self._kept.get(query)) is not None:
            return page
        text, asked_at = str(prefix), self._clock()
        page, _ = await self.fetch(prefix, query)
        self.note_shown(prefix, page.objects)
        is_keepable = self._freshness.is_immutable(text) and asked_at > self._forgotten_at
        # An empty listing is like a 404, which is never remembered. A write in doubt may yet land.
        is_keepable = is_keepable and bool(page.objects or page.prefixes)
        if is_keepable and not any(url.startswith(text) for url in self._revalidator.in_doubt):
            self._kept.keep(query, page)
        return page

    async def fetch(self, prefix: AllowedUrl, query: ListQuery) -> tuple[ListPage, int]:
        """A page from the origin, and how many cached objects it confirms."""
        asked_at, client = self._clock(), self._origins.client(prefix)
        page = await client.ask(prefix, "list", lambda origin: origin.list_page(query))
        return page, await self.learn(prefix, page.objects, asked_at)

    async def learn(self, prefix: AllowedUrl, objects: list[ListedObject], asked_at: float) -> int:
        root = str(prefix._replace(key=""))
        if self._recovery.is_loading:
            await self._recovery.look_up(root + listed.key for listed in objects)
        learn = self._revalidator.observe_listed
        return sum(learn(root + listed.key, listed.info, asked_at) for listed in objects)

    def note_shown(self, prefix: AllowedUrl, objects: list[ListedObject]) -> None:
        """To a client, which must then get no older version from a peer."""
        if self.cluster is not None:
            root = str(prefix._replace(key=""))
            self.cluster.note_listed(root + listed.key for listed in objects)

    def forget(self, prefix: str) -> None:
        """Drop the pages that could show a key with this prefix."""
        self._forgotten_at = self._clock()
        self._kept.forget(prefix)


@dataclass(slots=True, eq=False)
class _BulkListing:
    prefix: AllowedUrl
    began_at: float = field(default_factory=time.monotonic)
    # The last key that it has shown. None once it has ended.
    reached: str | None = ""
    askers: int = 0
    moved: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def patience_s(self) -> float:
        return self.began_at + _BULK_PATIENCE_S - time.monotonic()

    def is_before(self, url: AllowedUrl) -> bool:
        return self.reached is not None and url.key > self.reached

    def covers(self, url: AllowedUrl) -> bool:
        return url[:2] == self.prefix[:2] and url.key.startswith(self.prefix.key)


@dataclass(eq=False)
class BulkRevalidation:
    _listings: Listings
    _access: Access
    _tasks: Tasks
    _clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._suspects: LRUCache[tuple[str, str], bulk.Suspects] = LRUCache(_MOST_BUCKETS)
        self._bulk: list[_BulkListing] = []
        # Told when a listing has shown more, or holds up nobody any longer.
        self.on_news: Callable[[], None] = lambda: None

    def note_suspects(self, urls: Iterable[AllowedUrl]) -> None:
        """These cached objects need a check. Once a listing covers one, the rest add nothing."""
        any(map(self._listing_for, urls))

    def is_about_to_check(self, url: AllowedUrl, askers: int) -> bool:
        listing = next((it for it in self._bulk if it.covers(url)), None)
        if listing is None:
            return False
        listing.askers = max(listing.askers, askers)
        return listing.is_before(url) and listing.patience_s > 0

    async def wait_for(self, url: AllowedUrl, *, is_for_peer: bool = False) -> None:
        """Note that a cached object needs a check, and wait if a listing is about to give it."""
        if (listing := self._listing_for(url)) is None:
            return
        listing.askers += 1
        patience_s = listing.patience_s
        if is_for_peer:
            patience_s -= _BULK_PATIENCE_S - _PATIENCE_FOR_PEERS_S
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                while listing.is_before(url):
                    await listing.moved.wait()

    def _listing_for(self, url: AllowedUrl) -> _BulkListing | None:
        return next((it for it in self._bulk if it.covers(url)), None) or self._consider(url)

    def _consider(self, url: AllowedUrl) -> _BulkListing | None:
        suspects = self._suspects.setdefault(url[:2], bulk.Suspects())
        for key in suspects.note(url.key, self._clock()):
            prefix = url._replace(key=key)
            if len(self._bulk) < _MOST_BULK_LISTINGS and self._access.may_read(str(prefix)):
                self._bulk.append(listing := _BulkListing(prefix))
                self._tasks.spawn(self._run(listing, suspects))
                return listing
        return None

    async def _run(self, listing: _BulkListing, suspects: bulk.Suspects) -> None:
        pages = refreshed = 0
        token = None
        impatience = asyncio.get_running_loop().call_later(_BULK_PATIENCE_S + 0.01, self.on_news)
        try:
            # Listing is only ever a short cut: a role may read and not list.
            with suppress(CacheProxyError):
                while bulk.is_worth_a_page(pages, refreshed, listing.askers):
                    self._access.allow(listing.prefix, "list")  # A reload may withdraw it.
                    query = ListQuery(listing.prefix, token=token)
                    page, confirmed = await self._listings.fetch(listing.prefix, query)
                    pages, refreshed, token = pages + 1, refreshed + confirmed, page.next_token
                    if token is None:
                        break
                    listing.reached = page.objects[-1].key if page.objects else listing.reached
                    listing.moved.set()
                    listing.moved.clear()
                    self.on_news()
            if not pages or not bulk.has_paid(pages, refreshed):
                suspects.rest(listing.prefix.key, self._clock())
        finally:
            self._bulk.remove(listing)
            listing.reached = None
            listing.moved.set()
            impatience.cancel()
            self.on_news()
