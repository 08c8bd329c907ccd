"""Each store's origin, and each bucket's client."""

import asyncio
import resource
from collections import Counter
from collections.abc import Mapping
from functools import partial

from cacheproxy._daemon.counters import Counters, OriginCounters
from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.client import OriginClient
from cacheproxy._daemon.origin.endpoints import gcs_endpoint, s3_endpoint
from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.origin.s3.origin import S3Origin
from cacheproxy._daemon.policy.timing import Concurrency
from cacheproxy._daemon.settings import OriginSettings, ServiceSettings
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.urls import ObjectUrl

_MOST_REQUESTS = 2048
_MOST_BUCKETS = 4096


class Origins:
    def __init__(self, settings: ServiceSettings, counters: Counters, tasks: Tasks) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _MOST_REQUESTS if descriptors < 0 else min(_MOST_REQUESTS, descriptors // 4)
        self.settings = settings
        self.by_store = open_origins(settings.origin)
        # Prefetch leaves a quarter of the requests to reads that are waiting.
        self.most_prefetches = max(1, most * 3 // 4)
        self._counters = counters
        self._tasks = tasks
        self._slots = asyncio.Semaphore(most)
        # A bucket leaves an eighth to the others.
        self._slots_a_bucket = most - most // 8
        self._clients: dict[tuple[str, str], OriginClient] = {}

    def client(self, url: ObjectUrl) -> OriginClient:
        client = self._clients.get(url[:2])
        if client is None:
            if len(self._clients) >= _MOST_BUCKETS:
                self._clients.clear()
            origin, counters = self.by_store[url.store], self._counters.origins[url.store]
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
        for origin in self.by_store.values():
            await origin.close()

    def _show_lowest_limit(self, store: str) -> None:
        limits = [c.concurrency.limit for (of, _), c in self._clients.items() if of == store]
        self._counters.origins[store].concurrency_limit = min(limits, default=0)


def open_origins(settings: OriginSettings) -> dict[str, Origin]:
    """An origin for each store. Each does nothing until it is first used."""
    return {"s3": S3Origin(settings), "gs": GcsOrigin(settings)}


def endpoint_of(settings: OriginSettings, store: str) -> str:
    """Where a store's bytes come from, as a URL that is the same from one start to the next.

    This may block. It raises ``StartupError`` if the endpoint is malformed or is the daemon.
    """
    if store == "s3":
        endpoint = s3_endpoint(settings)
        return "https://s3.amazonaws.com" if endpoint is None else str(endpoint)
    return str(gcs_endpoint(settings))
