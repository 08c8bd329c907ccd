"""A daemon's status in a screenful. Rates are those since an earlier reading."""

from collections.abc import Iterator
from typing import Any

from cacheproxy._launch import peers
from cacheproxy._launch.activity import Activity, Status, activity_between
from cacheproxy._launch.running import Running
from cacheproxy._launch.words import count, duration, rate, size, table
from cacheproxy._protocol.urls import printable

_MOST_JOBS = 20
# Of the time. Shorter waits are noise.
_WAITING_SHARE = 0.05


def overview(daemon: Running, before: Status) -> list[str]:
    status = daemon.status
    if before["instance"] != status["instance"]:
        before = {**before, "origins": {}}
    total, recent = activity_between(None, status), activity_between(before, status)
    fields = [
        (
            "daemon",
            f"{daemon.url}, version {status['version']}, pid {daemon.pid}, up "
            f"{duration(total.seconds)}, {recent.cpu_share:.0%} of a core",
        ),
        ("writes", f"under {', '.join(daemon.writable)}" if daemon.writable else "none: read-only"),
        ("cache", _cache(status["cache"])),
        ("reads", _reads(total)),
        ("now", _now(recent)),
        ("trainer", _trainer(recent)),
        *(
            (store, _origin(origin, before["origins"].get(store)))
            for store, origin in status["origins"].items()
        ),
        *(
            ("bucket", f"{name} from {daemon.origin(name)}, as {daemon.identity(name)}")
            for name in daemon.buckets
        ),
        *_peers(status.get("cluster"), total),
    ]
    lines = [printable(f"{name:<8} {text}") for name, text in fields]
    return [*lines, "", *_jobs(status["jobs"])] if status["jobs"] else lines


def _peers(cluster: peers.Cluster | None, total: Activity) -> Iterator[tuple[str, str]]:
    if cluster is not None:
        yield "peers", peers.census(cluster)
        yield from (("", trouble) for trouble in peers.troubles(cluster))
        yield (
            "bytes",
            f"{size(total.saved_bytes)} from the disk, {size(total.peer_bytes)} from peers, "
            f"{size(total.fetched_bytes)} from the origin; "
            f"{size(cluster['served_bytes'])} to peers",
        )


def _cache(cache: dict[str, Any]) -> str:
    notes = f"; {size(cache['pinned_bytes'])} pinned" if cache.get("pins") else ""
    notes += "; still loading its index" * cache["loading"]
    # An older daemon names no disks.
    if len(disks := cache.get("disks", ())) > 1:
        places = ", ".join(f"{disk['directory']} ({disk['state']})" for disk in disks)
    else:
        places = cache["directory"]
        notes += "; THE DISK IS FAILING, so reads go uncached" * (not cache["disk_healthy"])
    return (
        f"{size(cache['used_bytes'])} of {size(cache['capacity_bytes'])} "
        f"({cache['used_bytes'] / max(1, cache['capacity_bytes']):.0%}), "
        f"{count(cache['objects'], 'object')}, in {places}{notes}"
    )


def _reads(total: Activity) -> str:
    if total.hit_rate is None:
        return "none yet"
    return (
        f"{total.reads:,}, hit rate {total.hit_rate:.1%}, {size(total.saved_bytes)} saved, "
        f"waited {duration(total.waited_s)}"
    )


def _now(recent: Activity) -> str:
    fetched_bytes = recent.fetched_bytes + recent.peer_bytes
    fetching = f"fetching {rate(fetched_bytes / recent.seconds)}"
    if recent.hit_rate is None:
        return fetching if fetched_bytes else "idle"
    return (
        f"{recent.reads / recent.seconds:,.0f} reads/s, hit rate {recent.hit_rate:.1%}, "
        f"serving {rate(recent.read_bytes / recent.seconds)}, {fetching}"
    )


def _trainer(recent: Activity) -> str:
    if (share := recent.waited_s / recent.seconds) >= _WAITING_SHARE:
        return f"waiting for data {min(share, 1):.0%} of the time"
    return "not waiting for data" if recent.reads else "not reading"


def _origin(origin: dict[str, Any], before: dict[str, Any] | None) -> str:
    earlier = before["errors"] if before else {}
    # A missing object is an answer, not a fault of the origin.
    faults = {
        code: number - earlier.get(code, 0)
        for code, number in origin["errors"].items()
        if code not in ("not_found", "range_not_satisfiable", "object_changed")
    }
    new = ", ".join(f"{number:,} {code}" for code, number in faults.items() if number)
    old = ", ".join(f"{origin['errors'][code]:,} {code}" for code in faults)
    health = f"failing now ({new})" if new else f"earlier errors ({old})" if old else "healthy"
    latency_s = origin["mean_latency_s"]
    return (
        f"{health}; {count(sum(origin['requests'].values()), 'request')}, "
        f"{'' if latency_s is None else f'{duration(latency_s)} each, '}"
        f"{origin['in_flight']:,} in flight, {size(origin['fetched_bytes'])} fetched"
    )


def _jobs(jobs: list[dict[str, Any]]) -> Iterator[str]:
    shown = sorted(jobs, key=lambda job: job["idle_s"])[:_MOST_JOBS]
    heads = ("job", "state", "read", "ready", "failed", "prefetch lead", "waited", "idle")
    yield from (line[2:] for line in table(heads, [_job(job) for job in shown]))
    if len(jobs) > len(shown):
        yield f"and {len(jobs) - len(shown):,} more: see --json"


def _job(job: dict[str, Any]) -> tuple[str, ...]:
    def summed(field: str) -> int:
        return sum(manifest[field] for manifest in job["manifests"])

    unread = [m for m in job["manifests"] if m["read"] + m["skipped"] < m["total"]]
    current = (unread or job["manifests"] or [{"state": "-"}])[0]
    name = job["job"]
    return (
        name if len(name) <= 32 else f"{name[:29]}...",
        current["state"],
        f"{summed('read'):,}/{summed('total'):,}",
        f"{summed('ready'):,}",
        f"{summed('failed'):,}",
        f"{job['lead_objects']:,} ({size(job['lead_bytes'])})",
        duration(job["waited_s"]),
        duration(round(job["idle_s"])),
    )
