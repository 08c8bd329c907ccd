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
            most_prefetches = min(self.settings.prefetch_requests, self.most_prefetches)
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
        for origin in self._by_name.values():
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


def cache_tag(settings: OriginSettings, store: str) -> str:
    """Origins with the same tag have the same buckets."""
    endpoint, partition = endpoint_of(settings, store), locate(settings, store).partition
    return f"{endpoint}#{partition}" if partition else endpoint


def endpoint_of(settings: OriginSettings, store: str) -> str:
    """Where a store's bytes come from, as a URL that is the same from one start to the next.

    This may block. It raises ``StartupError`` if the endpoint is malformed or is the daemon.
    """
    return str(endpoint_at(locate(settings, store)) or DEFAULT_ENDPOINTS[store])
