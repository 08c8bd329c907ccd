"""Every metric, declared once and read from plain integers when someone scrapes.

Labels come from small fixed sets: none holds a key or a job's name.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, get_args

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

from cacheproxy._daemon.counters import BUCKET_BOUNDS_S, OriginCounters
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.status import DiskUsage, PeerState
from cacheproxy._protocol.urls import STORES, printable

_NO_REQUESTS = dict.fromkeys(("get", "stat", "list", "write"), 0)
_MANIFEST_STATES = ("running", "ahead", "full", "done")
_BOUNDS = [*map(floatToGoString, BUCKET_BOUNDS_S), "+Inf"]
_PROCESS = ProcessCollector(registry=None)


class Reading:
    def __init__(self, kind: Any, name: str, value: object, *labels: str, help: str) -> None:
        """``value`` is a number or ``Durations``, within one mapping for each label."""
        family = self._family = kind(name, help, labels=labels)
        self.name, self.type, self.labels, self.help = name, family.type, labels, help
        for label_values, each in _series(value):
            if kind is HistogramMetricFamily:
                buckets = list(zip(_BOUNDS, accumulate(each.counts), strict=True))
                family.add_metric(label_values, buckets, each.total_s)
            else:
                family.add_metric(label_values, each)

    def collect(self) -> list[Metric]:
        return [self._family]


_counter = partial(Reading, CounterMetricFamily)
_gauge = partial(Reading, GaugeMetricFamily)
_histogram = partial(Reading, HistogramMetricFamily)


def readings(context: Context) -> list[Reading]:
    counters, connections = context.service.counters, context.connections
    usage, jobs = context.service.usage(), context.service.jobs.statuses()
    manifests = [manifest for job in jobs for manifest in job.manifests]
    states = {state: sum(it.state == state for it in manifests) for state in _MANIFEST_STATES}
    # Both stores always show, so that a rate sees their first request.
    origins = {store: counters.origins.get(store) or OriginCounters() for store in STORES}
    requests = {store: {**_NO_REQUESTS, **origin.requests} for store, origin in origins.items()}
    links = context.service.cluster.links.values() if context.service.cluster else ()
    peer_states = {state: sum(it.state == state for it in links) for state in get_args(PeerState)}

    def by_store(field: str) -> dict[str, object]:
        return {store: getattr(origin, field) for store, origin in origins.items()}

    def by_disk(read: Callable[[DiskUsage], object]) -> dict[str, object]:
        return {printable(disk.directory): read(disk) for disk in usage.disks}

    # fmt: off
    return [
        _counter("cacheproxy_reads_total", counters.reads, "result",
                 help="Objects read by clients, each counted once."),
        _counter("cacheproxy_read_bytes_total", counters.read_bytes, "result",
                 help="Bytes that those reads asked for."),
        _counter("cacheproxy_read_errors_total", counters.read_errors, "code",
                 help="Reads that failed."),
        _histogram("cacheproxy_read_wait_seconds", counters.waits,
                   help="Each wait of a reader for the origin."),
        _counter("cacheproxy_waiting_seconds_total", counters.blocked.total_s(time.monotonic()),
                 help="Time during which any reader was waiting for the origin."),
        _counter("cacheproxy_stale_reads_total", counters.stale_reads,
                 help="Expired objects served because the origin was down."),

        _counter("cacheproxy_origin_requests_total", requests, "store", "operation",
                 help="Requests to the origin, retries and hedges included."),
        _counter("cacheproxy_origin_errors_total", by_store("errors"), "store", "code",
                 help="Requests to the origin that failed."),
        _histogram("cacheproxy_origin_latency_seconds", by_store("latency"), "store",
                   help="Time until the headers of the origin's answer."),
        _counter("cacheproxy_origin_fetched_bytes_total", by_store("fetched_bytes"), "store",
                 help="Object bytes received from the origin."),
        _counter("cacheproxy_origin_retries_total", by_store("retries"), "store",
                 help="Requests repeated after a failure."),
        _counter("cacheproxy_origin_hedges_total", by_store("hedges"), "store",
                 help="Second requests sent beside a slow one."),
        _gauge("cacheproxy_origin_requests_in_flight", by_store("in_flight"), "store",
               help="Requests to the origin under way."),
        _gauge("cacheproxy_origin_concurrency_limit", by_store("concurrency_limit"), "store",
               help="Prefetches that may be in flight to the most throttled bucket."),

        _gauge("cacheproxy_peers", peer_states, "state",
               help="The other members of the cluster."),
        _counter("cacheproxy_peer_requests_total", counters.peers.requests, "result",
                 help="Requests to peers. Those not answered went to the origin."),
        _counter("cacheproxy_peer_fetched_bytes_total", counters.peers.fetched_bytes,
                 help="Object bytes received from peers."),
        _counter("cacheproxy_peer_served_bytes_total", counters.peers.served_bytes,
                 help="Object bytes sent to peers."),

        _gauge("cacheproxy_cache_capacity_bytes", usage.capacity_bytes,
               help="The cap on the cache folder."),
        _gauge("cacheproxy_cache_used_bytes", usage.used_bytes,
               help="Disk space that counts against the cap."),
        _gauge("cacheproxy_cache_objects", usage.objects,
               help="Objects in the cache, whole or in part."),
        _gauge("cacheproxy_cache_blocks", usage.blocks,
               help="Block files in the cache."),
        _gauge("cacheproxy_pins", usage.pins,
               help="Pins."),
        _gauge("cacheproxy_pinned_bytes", usage.pinned_bytes,
               help="Cached bytes that pins keep."),
        _gauge("cacheproxy_held_paths", usage.held_paths,
               help="Cached files that clients hold as paths."),
        _gauge("cacheproxy_cache_loading", usage.loading,
               help="1 while the index loads after a start."),
        _counter("cacheproxy_evicted_blocks_total", counters.evicted_blocks,
                 help="Blocks evicted to make room."),
        _counter("cacheproxy_evicted_bytes_total", counters.evicted_bytes,
                 help="Bytes evicted to make room."),
        _counter("cacheproxy_invalidations_total", counters.invalidations,
                 help="Cached objects found replaced or deleted at the origin."),
        _counter("cacheproxy_uncached_bytes_total", counters.uncached_bytes,
                 help="Fetched bytes that were served but found no room on the disk."),
        _counter("cacheproxy_damaged_blocks_total", counters.damaged_blocks,
                 help="Blocks that failed their check and were dropped."),
        _counter("cacheproxy_disk_errors_total", counters.disk_errors,
                 help="Disk operations that failed."),
        _gauge("cacheproxy_disk_healthy", usage.disk_healthy,
               help="0 while a full or failing disk keeps objects from being cached."),
        _gauge("cacheproxy_folder_healthy", by_disk(lambda it: it.state == "ok"), "folder",
               help="0 while this cache folder's disk fails, hangs or is missing."),
        _gauge("cacheproxy_folder_capacity_bytes", by_disk(lambda it: it.capacity_bytes), "folder",
               help="The most that it may hold."),
        _gauge("cacheproxy_folder_used_bytes", by_disk(lambda it: it.used_bytes), "folder",
               help="What it holds."),
        _counter("cacheproxy_folder_errors_total", by_disk(lambda it: it.errors), "folder",
                 help="Its disk operations that failed."),
        _gauge("cacheproxy_fills", usage.fills,
               help="Blocks being fetched."),
        _gauge("cacheproxy_fill_memory_bytes", usage.fill_memory_bytes,
               help="Memory that those fetches hold."),

        _gauge("cacheproxy_jobs", len(jobs),
               help="Live jobs."),
        _gauge("cacheproxy_manifests", states, "state",
               help="Manifests of live jobs."),
        _gauge("cacheproxy_manifest_failed_entries", sum(it.failed for it in manifests),
               help="Entries of those manifests that could not be fetched."),
        _gauge("cacheproxy_prefetch_lead_objects", sum(job.lead_objects for job in jobs),
               help="Objects that are ready ahead of their readers, over all jobs."),
        _gauge("cacheproxy_prefetch_lead_bytes", sum(job.lead_bytes for job in jobs),
               help="Disk space taken by what was fetched ahead of its readers, over all jobs."),

        _gauge("cacheproxy_client_connections", len(connections),
               help="Open client connections."),
        _gauge("cacheproxy_client_connections_limit", connections.limit,
               help="The budget for client connections."),
        _counter("cacheproxy_client_connections_displaced_total", connections.displaced,
                 help="Idle or paused connections closed to admit new ones."),
        _counter("cacheproxy_client_connections_refused_total", connections.refused,
                 help="Connections refused because every other one was at work."),
        _gauge("cacheproxy_client_requests_in_flight", connections.busy,
               help="Client requests being answered, the scrape included."),
        _counter("cacheproxy_refused_requests_total", context.guards.refusals, "guard",
                 help="Requests with a foreign host, from another site, or without the token."),
        _gauge("cacheproxy_build_info", {context.version: 1}, "version",
               help="Always 1."),
    ]
    # fmt: on


def exposition(context: Context) -> bytes:
    """In Prometheus's text format."""
    return b"".join(map(generate_latest, [*readings(context), _PROCESS]))


def _series(value: object, *label_values: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, Mapping):
        for label_value, inner in value.items():
            yield from _series(inner, *label_values, label_value)
    else:
        yield label_values, value
