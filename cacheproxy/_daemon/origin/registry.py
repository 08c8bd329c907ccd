"""Each bucket's origin and client. The buckets with no table share their store's origin."""

import asyncio
import resource
from collections import Counter
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from cacheproxy._daemon.counters import Counters, OriginCounters
from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.client import OriginClient
from cacheproxy._daemon.origin.endpoints import endpoint_at, locate
from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.origin.s3.origin import S3Origin
from cacheproxy._daemon.policy.timing import Concurrency
from cacheproxy._daemon.settings import OriginSettings, ServiceSettings
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.access import DEFAULT_ENDPOINTS, origin_name
from cacheproxy._protocol.errors import UnsupportedError
from cacheproxy._protocol.urls import ObjectUrl, bucket_of

_MOST_REQUESTS = 8192
_MOST_BUCKETS = 4096


class Origins:
    def __init__(self, settings: ServiceSettings, counters: Counters, tasks: Tasks) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _MOST_REQUESTS if descriptors < 0 else min(_MOST_REQUESTS, descriptors // 3)
        self.settings = settings
        self._own = settings.origins()
        self._by_name = {name: open_origin(it, name[:2]) for name, it in self._own.items()}
        # Prefetch leaves a quarter of the requests to reads that are waiting.
        self.most_prefetches = max(1, most * 3 // 4)
        self._counters = counters
        self._tasks = tasks
        self._slots = asyncio.Semaphore(most)
        # A bucket leaves an eighth to the others.
        self._slots_a_bucket = most - most // 8
        self._clients: dict[tuple[str, str], OriginClient] = {}
        # Those that a reload has replaced. Requests under way end on them.
        self._retired: list[Origin] = []
        self._prefetches_a_bucket = min(settings.prefetch_requests, self.most_prefetches)

    def reconfigure(self) -> None:
        """An origin whose settings are as they were keeps its connections and credentials."""
        before, self._own = self._own, self.settings.origins()
        for name in [name for name, it in before.items() if it != self._own.get(name)]:
            self._retired.append(self._by_name.pop(name))
        for name in self._own.keys() - self._by_name.keys():
            self._by_name[name] = open_origin(self._own[name], name[:2])
        most = min(self.settings.prefetch_requests, self.most_prefetches)
        for (store, bucket), client in self._clients.items():
            client.use(self.origin(ObjectUrl(store, bucket, "")))
            if most != self._prefetches_a_bucket:
                client.concurrency = Concurrency(most)
        self._prefetches_a_bucket = most
        for store in {store for store, _ in self._clients}:
            self._show_lowest_limit(store)

    def has_served(self, url: ObjectUrl) -> bool:
        """Whether any request about its bucket has succeeded."""
        return url[:2] in self._clients and self._clients[url[:2]].served_at > 0

    def origin(self, url: ObjectUrl) -> Origin:
        return self._by_name[origin_name(self._by_name, str(url))]

    def check_copy(self, source: ObjectUrl, target: ObjectUrl) -> None:
        """The origin of the target reads the source, by name and with the target's credentials."""
        if self._account(source) != self._account(target):
            raise UnsupportedError(
                f"{bucket_of(source)} and {bucket_of(target)} have different origins, credentials "
                "or payers, so no server can copy between them: read the object and write it again"
            )

    def client(self, url: ObjectUrl) -> OriginClient:
        client = self._clients.get(url[:2])
        if client is None:
            if len(self._clients) >= _MOST_BUCKETS:
                self._clients.clear()
            origin, counters = self.origin(url), self._counters.origins[url.store]
            on_new_limit = partial(self._show_lowest_limit, url.store)
            most_prefetches = self._prefetches_a_bucket
            limits = Concurrency(most_prefetches), asyncio.Semaphore(self._slots_a_bucket)
            client = self._clients[url[:2]] = OriginClient(
                origin, self.settings, counters, *limits, self._slots, self._tasks, on_new_limit
            )
            counters.concurrency_limit = counters.concurrency_limit or most_prefetches
        return client

    def add_counters(self, by_store: Mapping[str, OriginCounters]) -> None:
        """Count the requests of another process."""
        for store, counters in by_store.items():
            self._counters.origins[store].add(counters)
            for bucket in Counter(counters.throttled).elements():
                self.client(ObjectUrl(store, bucket, "")).note_load(throttled=True)

    async def close(self) -> None:
        for origin in (*self._by_name.values(), *self._retired):
            await origin.close()

    def _account(self, url: ObjectUrl) -> OriginSettings:
        """The bucket's settings, without those that only say how to find it there."""
        own = self._own[origin_name(self._own, str(url))]
        table = replace(own.table, bucket="", region=None, addressing=None)
        table = replace(table, requester_pays=None, billing_project=None)
        location = own.location and replace(own.location, region="")
        return replace(own, table=table, location=location)

    def _show_lowest_limit(self, store: str) -> None:
        limits = [c.concurrency.limit for (of, _), c in self._clients.items() if of == store]
        self._counters.origins[store].concurrency_limit = min(limits, default=0)


def open_origin(settings: OriginSettings, store: str) -> Origin:
    """It does nothing until it is first used."""
    return S3Origin(settings) if store == "s3" else GcsOrigin(settings)


def located(settings: ServiceSettings) -> ServiceSettings:
    """So that a later edit of an AWS file moves no origin. This may block."""
    locations = {name: locate(it, name[:2]) for name, it in settings.origins().items()}
    return replace(settings, locations=locations)


def moved_origins(old: ServiceSettings, new: ServiceSettings) -> set[str]:
    """The stores and buckets whose bytes would come from elsewhere. Both must be ``located``."""

    def tag(origins: dict[str, OriginSettings], name: str) -> str:
        return cache_tag(origins.get(name) or origins[name[:2]], name[:2])

    before, after = old.origins(), new.origins()
    return {name for name in before | after if tag(before, name) != tag(after, name)}


def cache_tag(settings: OriginSettings, store: str) -> str:
    """Origins with the same tag have the same buckets."""
    endpoint, partition = endpoint_of(settings, store), locate(settings, store).partition
    return f"{endpoint}#{partition}" if partition else endpoint


def endpoint_of(settings: OriginSettings, store: str) -> str:
    """Where a store's bytes come from, as a URL that is the same from one start to the next.

    This may block. It raises ``StartupError`` if the endpoint is malformed or is the daemon.
    """
    return str(endpoint_at(locate(settings, store)) or DEFAULT_ENDPOINTS[store])
