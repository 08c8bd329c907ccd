"""The routes that tell of the daemon itself."""

import os
import time
from pathlib import Path
from typing import Any

from aiohttp import web

from cacheproxy._daemon.config.machine import cores
from cacheproxy._daemon.counters import OriginCounters
from cacheproxy._daemon.server.native.metrics import exposition
from cacheproxy._daemon.server.native.requests import NativeRequest

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


async def status(request: NativeRequest) -> object:
    context, service, counters = request.context, request.service, request.service.counters
    return {
        "version": context.version,
        "instance": context.instance,
        "pid": os.getpid(),
        "uptime_s": context.history.now()["uptime_s"],
        "addresses": context.addresses,
        "access": {
            **context.origin_access,
            "token": context.guards.token is not None,
            "allow": service.settings.allow,
            "allow_write": service.settings.allow_write,
        },
        "reload": context.last_reload,
        "cpu": {"used_s": time.process_time(), "waited_s": _core_wait_s(), "cores": cores()},
        "connections": {"open": len(context.connections), "limit": context.connections.limit},
        "cache": service.usage(),
        "reads": counters.reads,
        "read_bytes": counters.read_bytes,
        "read_errors": dict(counters.read_errors),
        "waited_s": counters.blocked.total_s(time.monotonic()),
        "origins": {store: _origin_status(origin) for store, origin in counters.origins.items()},
        "cluster": service.cluster and service.cluster.status(),
        "jobs": service.jobs.statuses(),
    }


async def history(request: NativeRequest) -> object:
    samples = [*request.context.history.samples, request.context.history.now()]
    return {"columns": list(samples[0]), "samples": [list(it.values()) for it in samples]}


async def metrics(request: NativeRequest) -> web.Response:
    return web.Response(
        body=exposition(request.context), headers={"Content-Type": _PROMETHEUS_TEXT}
    )


async def alive(request: NativeRequest) -> web.Response:
    return web.Response(body=b"ok\n", content_type="text/plain")


async def ready(request: NativeRequest) -> web.Response:
    request.context.guards.check_serving()
    return await alive(request)


def _core_wait_s() -> float | None:
    """How long this thread, the event loop's, was ready to run but had no core."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return None


def _origin_status(origin: OriginCounters) -> dict[str, Any]:
    answers = sum(origin.latency.counts)
    return {
        "requests": dict(origin.requests),
        "errors": dict(origin.errors),
        "fetched_bytes": origin.fetched_bytes,
        "mean_latency_s": origin.latency.total_s / answers if answers else None,
        "retries": origin.retries,
        "hedges": origin.hedges,
        "in_flight": origin.in_flight,
        "concurrency_limit": origin.concurrency_limit,
    }
