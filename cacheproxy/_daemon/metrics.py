"""Every metric, declared once and read from plain integers when someone scrapes.

Labels come from small fixed sets: none holds a key or a job's name.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Final, Literal, NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from cacheproxy._daemon.counters import BUCKET_BOUNDS_S, Counters, Durations, OriginCounters
from cacheproxy._daemon.server.connections import Connections
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.guards import Guard
from cacheproxy._daemon.status import JobStatus, Usage
from cacheproxy._protocol.urls import STORES

_OPERATIONS = ("get", "stat", "list", "write")
_MANIFEST_STATES: Final = ("running", "ahead", "full", "done")
_BOUNDS = [*map(floatToGoString, BUCKET_BOUNDS_S), "+Inf"]


class Scrape(NamedTuple):
    counters: Counters
    usage: Usage
    jobs: list[JobStatus]
    connections: Connections
    refusals: Mapping[Guard, int]
    version: str

    def by_store(self, read: Callable[[OriginCounters], "Reading"]) -> "Reading":
        """Both stores always show, so that a rate sees their first request."""
        origins = self.counters.origins
        return {store: read(origins.get(store) or OriginCounters()) for store in STORES}

    def manifests_by_state(self) -> "Reading":
        states = Counter(manifest.state for job in self.jobs for manifest in job.manifests)
        return {state: states[state] for state in _MANIFEST_STATES}


# A value, within one mapping for each label.
Reading = float | Durations | Mapping[str, "Reading"]


class Declared(NamedTuple):
    name: str
    type: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    help: str
    read: Callable[[Scrape], Reading]


def _texts(counts: Iterable[tuple[str, int]]) -> Reading:
    return dict(counts)


# fmt: off
METRICS = (
    Declared("cacheproxy_reads_total", "counter", ("result",),
             "Objects read by clients, each counted once.",
             lambda s: _texts(s.counters.reads.items())),
    Declared("cacheproxy_read_bytes_total", "counter", ("result",),
             "Bytes that those reads asked for.",
             lambda s: _texts(s.counters.read_bytes.items())),
    Declared("cacheproxy_read_errors_total", "counter", ("code",),
             "Reads that failed.",
             lambda s: s.counters.read_errors),
    Declared("cacheproxy_read_wait_seconds", "histogram", (),
             "Each wait of a reader for the origin.",
             lambda s: s.counters.waits),
    Declared("cacheproxy_waiting_seconds_total", "counter", (),
             "Time during which any reader was waiting for the origin.",
             lambda s: s.counters.blocked.total_s(time.monotonic())),
    Declared("cacheproxy_stale_reads_total", "counter", (),
             "Expired objects served because the origin was down.",
             lambda s: s.counters.stale_reads),

    Declared("cacheproxy_origin_requests_total", "counter", ("store", "operation"),
             "Requests to the origin, retries and hedges included.",
             lambda s: s.by_store(lambda o: {**dict.fromkeys(_OPERATIONS, 0), **o.requests})),
    Declared("cacheproxy_origin_errors_total", "counter", ("store", "code"),
             "Requests to the origin that failed.",
             lambda s: s.by_store(lambda o: o.errors)),
    Declared("cacheproxy_origin_latency_seconds", "histogram", ("store",),
             "Time until the headers of the origin's answer.",
             lambda s: s.by_store(lambda o: o.latency)),
    Declared("cacheproxy_origin_fetched_bytes_total", "counter", ("store",),
             "Object bytes received from the origin.",
             lambda s: s.by_store(lambda o: o.fetched_bytes)),
    Declared("cacheproxy_origin_retries_total", "counter", ("store",),
             "Requests repeated after a failure.",
             lambda s: s.by_store(lambda o: o.retries)),
    Declared("cacheproxy_origin_hedges_total", "counter", ("store",),
             "Second requests sent beside a slow one.",
             lambda s: s.by_store(lambda o: o.hedges)),
    Declared("cacheproxy_origin_requests_in_flight", "gauge", ("store",),
             "Requests to the origin under way.",
             lambda s: s.by_store(lambda o: o.in_flight)),
    Declared("cacheproxy_origin_concurrency_limit", "gauge", ("store",),
             "Prefetches that may be in flight to the most throttled bucket.",
             lambda s: s.by_store(lambda o: o.concurrency_limit)),

    Declared("cacheproxy_cache_capacity_bytes", "gauge", (),
             "The cap on the cache folder.",
             lambda s: s.usage.capacity_bytes),
    Declared("cacheproxy_cache_used_bytes", "gauge", (),
             "Disk space that counts against the cap.",
             lambda s: s.usage.used_bytes),
    Declared("cacheproxy_cache_objects", "gauge", (),
             "Objects in the cache, whole or in part.",
             lambda s: s.usage.objects),
    Declared("cacheproxy_cache_blocks", "gauge", (),
             "Block files in the cache.",
             lambda s: s.usage.blocks),
    Declared("cacheproxy_cache_loading", "gauge", (),
             "1 while the index loads after a start.",
             lambda s: s.usage.loading),
    Declared("cacheproxy_evicted_blocks_total", "counter", (),
             "Blocks evicted to make room.",
             lambda s: s.counters.evicted_blocks),
    Declared("cacheproxy_evicted_bytes_total", "counter", (),
             "Bytes evicted to make room.",
             lambda s: s.counters.evicted_bytes),
    Declared("cacheproxy_invalidations_total", "counter", (),
             "Cached objects found replaced or deleted at the origin.",
             lambda s: s.counters.invalidations),
    Declared("cacheproxy_uncached_bytes_total", "counter", (),
             "Fetched bytes that were served but found no room on the disk.",
             lambda s: s.counters.uncached_bytes),
    Declared("cacheproxy_damaged_blocks_total", "counter", (),
             "Blocks that failed their check and were dropped.",
             lambda s: s.counters.damaged_blocks),
    Declared("cacheproxy_disk_errors_total", "counter", (),
             "Disk operations that failed.",
             lambda s: s.counters.disk_errors),
    Declared("cacheproxy_disk_healthy", "gauge", (),
             "0 while a full or failing disk keeps objects from being cached.",
             lambda s: s.usage.disk_healthy),
    Declared("cacheproxy_fills", "gauge", (),
             "Blocks being fetched.",
             lambda s: s.usage.fills),
    Declared("cacheproxy_fill_memory_bytes", "gauge", (),
             "Memory that those fetches hold.",
             lambda s: s.usage.fill_memory_bytes),

    Declared("cacheproxy_jobs", "gauge", (),
             "Live jobs.",
             lambda s: len(s.jobs)),
    Declared("cacheproxy_manifests", "gauge", ("state",),
             "Manifests of live jobs.",
             Scrape.manifests_by_state),
    Declared("cacheproxy_manifest_failed_entries", "gauge", (),
             "Entries of those manifests that could not be fetched.",
             lambda s: sum(manifest.failed for job in s.jobs for manifest in job.manifests)),
    Declared("cacheproxy_prefetch_lead_objects", "gauge", (),
             "Objects that are ready ahead of their readers, over all jobs.",
             lambda s: sum(job.lead_objects for job in s.jobs)),
    Declared("cacheproxy_prefetch_lead_bytes", "gauge", (),
             "Disk space taken by what was fetched ahead of its readers, over all jobs.",
             lambda s: sum(job.lead_bytes for job in s.jobs)),

    Declared("cacheproxy_client_connections", "gauge", (),
             "Open client connections.",
             lambda s: len(s.connections)),
    Declared("cacheproxy_client_connections_limit", "gauge", (),
             "The budget for client connections.",
             lambda s: s.connections.limit),
    Declared("cacheproxy_client_connections_displaced_total", "counter", (),
             "Idle or paused connections closed to admit new ones.",
             lambda s: s.connections.displaced),
    Declared("cacheproxy_client_connections_refused_total", "counter", (),
             "Connections refused because every other one was at work.",
             lambda s: s.connections.refused),
    Declared("cacheproxy_client_requests_in_flight", "gauge", (),
             "Client requests being answered, the scrape included.",
             lambda s: s.connections.busy),
    Declared("cacheproxy_refused_requests_total", "counter", ("guard",),
             "Requests with a foreign host, from another site, or without the token.",
             lambda s: _texts(s.refusals.items())),
    Declared("cacheproxy_build_info", "gauge", ("version",),
             "Always 1.",
             lambda s: {s.version: 1}),
)
# fmt: on


class _DaemonCollector(Collector):
    def __init__(self, context: Context) -> None:
        self._context = context

    def collect(self) -> Iterator[Metric]:
        context, service = self._context, self._context.service
        scrape = Scrape(
            service.counters,
            service.usage(),
            service.jobs.statuses(),
            context.connections,
            context.guards.refusals,
            context.version,
        )
        return (_family(declared, declared.read(scrape)) for declared in METRICS)


def register_metrics(registry: CollectorRegistry, context: Context) -> None:
    registry.register(_DaemonCollector(context))
    ProcessCollector(registry=registry)


def _family(declared: Declared, reading: Reading) -> Metric:
    name, kind, labels, text, _ = declared
    if kind == "histogram":
        histogram = HistogramMetricFamily(name, text, labels=labels)
        for label_values, durations in _series(reading, ()):
            assert isinstance(durations, Durations)
            buckets = list(zip(_BOUNDS, accumulate(durations.counts), strict=True))
            histogram.add_metric(label_values, buckets, durations.total_s)
        return histogram
    family_type = CounterMetricFamily if kind == "counter" else GaugeMetricFamily
    family = family_type(name, text, labels=labels)
    for label_values, value in _series(reading, ()):
        assert not isinstance(value, Durations)
        family.add_metric(label_values, value)
    return family


def _series(
    reading: Reading, label_values: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], float | Durations]]:
    if isinstance(reading, Mapping):
        for label_value, inner in reading.items():
            yield from _series(inner, (*label_values, label_value))
    else:
        yield label_values, reading
