"""What the measurements mean: each thing that is wrong, its cure, and the flags that help."""

import math
import os
from collections.abc import Iterator

from msgspec import Struct

from cacheproxy._daemon.origin.storage_classes import ARCHIVED, COLD_PRICES
from cacheproxy._daemon.prefetch.advice import FAR_LATENCY_S
from cacheproxy._doctor.estimates import USD_PER_GB_BETWEEN_REGIONS, Estimates
from cacheproxy._doctor.machine import Machine
from cacheproxy._doctor.probe import THROTTLED_SHARE, Speeds
from cacheproxy._doctor.survey import Dataset
from cacheproxy._launch.peers import troubles
from cacheproxy._launch.words import count, duration, rate, size

# What can hold an epoch back, from the hardest limit to the one that the cache removes.
BOTTLENECKS = (
    "daemon_cpu",
    "throttled",
    "narrow_link",
    "far",
    "does_not_fit",
    "slow_disk",
    "round_trips",
    "request_rate",
    "cpu",
)

_NARROW_BYTES_PER_S = 100e6
# A link is not what holds back a loader that would need this many times its speed to fill it.
_UNFILLED_LINK = 8
_SLOW_DISK_BYTES_PER_S = 100e6
_SLOW_SEEK_S = 0.003
_BUSY_PROBE_SHARE = 0.7
_BUSY_DAEMON_SHARE = 0.85
_FAILING_SHARE = 0.01


class Finding(Struct, frozen=True):
    kind: str
    problem: str
    cure: str
    # For `cacheproxy serve` or `run`.
    flags: tuple[str, ...] = ()


def bottleneck_among(findings: list[Finding], estimates: Estimates) -> Finding | None:
    kinds = [*BOTTLENECKS]
    if estimates.without_cache.seconds >= _UNFILLED_LINK * estimates.first_epoch.seconds:
        kinds.remove("narrow_link")
    return next((finding for kind in kinds for finding in findings if finding.kind == kind), None)


def bucket_findings(speeds: Speeds, estimates: Estimates, region: str | None) -> Iterator[Finding]:
    yield from _ceiling(speeds)
    waits = f"Each read waits {duration(speeds.latency_s)} for its first byte"
    if speeds.latency_s >= FAR_LATENCY_S:
        yield Finding(
            "far",
            f"The bucket is far away{f' (in {region})' if region else ''}. {waits}; in the "
            "machine's own region that is 100 ms or less.",
            "Move the data or the job, so that they share a region. Until then, prefetching "
            "hides the wait, and the cache pays for the transfer once.",
        )
    elif (gain := estimates.without_cache.seconds / estimates.first_epoch.seconds) >= 2:
        yield Finding(
            "round_trips",
            f"The loader has too few reads in flight. {waits}, and "
            f"{speeds.enough.in_flight} at a time are {gain:.0f}x as fast as "
            f"{estimates.readers}.",
            "Let the daemon prefetch: give it the order of the reads through "
            "cacheproxy.torch, cacheproxy.tensorflow or Client.stream, or warm it with "
            "`cacheproxy prefetch`.",
        )
    if estimates.is_multi_region:
        yield Finding(
            "multi_region",
            f"The bucket is in the multi-region {str(region).upper()}, so even a VM within it pays "
            f"${USD_PER_GB_BETWEEN_REGIONS:.2f} or more for each GB that it reads.",
            "Keep training data in a bucket in the VM's own region. With the cache, a run pays "
            "once for what fits.",
        )
    if (failed := sum(speeds.failures.values())) > _FAILING_SHARE * speeds.requests:
        yield Finding(
            "failing",
            f"{failed:,} of {speeds.requests:,} reads failed ({', '.join(speeds.failures)}).",
            "The daemon retries outages and timeouts. Anything else will fail the job too.",
        )


def _ceiling(speeds: Speeds) -> Iterator[Finding]:
    """Why more requests at once stop helping, if they do."""
    best, last, tiny = speeds.best, speeds.steps[-1], speeds.tiny_reads
    throttled = [step for step in speeds.steps if step.throttled_share >= THROTTLED_SHARE]
    if throttled:
        first = throttled[0]
        calm = [step.in_flight for step in speeds.steps if step.in_flight < first.in_flight]
        yield Finding(
            "throttled",
            f"The bucket throttles requests. With {first.in_flight} in flight it refused "
            f"{first.throttled_share:.0%} of them, and it serves about "
            f"{best.reads_per_s:,.0f} a second at best.",
            "The daemon backs off by itself, and cached objects cost no request. To lift the "
            "limit, spread the keys over more prefixes, or stop the bucket's other readers.",
            (f"--prefetch-requests={speeds.enough.in_flight}",) if calm else (),
        )
    elif tiny is None:
        return
    elif last.cpu_share >= _BUSY_PROBE_SHARE:
        yield Finding(
            "cpu",
            f"This machine's CPU was the limit, at {best.reads_per_s:,.0f} reads a second on one "
            "core. The bucket and the link may give more.",
            "With cores to spare, the daemon's --fill-workers make the first epoch faster than "
            "estimated. Cached reads cost much less CPU.",
        )
    elif tiny.reads_per_s >= 2 * best.reads_per_s:
        if best.bytes_per_s < _NARROW_BYTES_PER_S:
            yield Finding(
                "narrow_link",
                f"The link to the bucket is narrow. It carries {rate(best.bytes_per_s)}, however "
                "many reads are in flight.",
                "No setting makes the first epoch faster than that. Keep the cache between "
                "runs, or use a machine with more bandwidth, or one in the bucket's region.",
                (f"--prefetch-requests={max(8, 2 * speeds.enough.in_flight)}",),
            )
    else:
        yield Finding(
            "request_rate",
            f"The store answers about {best.reads_per_s:,.0f} requests a second, however many "
            "are in flight and however small they are.",
            "Only the first epoch has to wait for that. Look for a busy server or proxy.",
        )


def dataset_findings(dataset: Dataset, estimates: Estimates, machine: Machine) -> Iterator[Finding]:
    if estimates.cached_share < 1:
        yield _does_not_fit(estimates, machine)
    for name, objects in dataset.storage_classes.items():
        if name in COLD_PRICES:
            price = COLD_PRICES[name]
            yield Finding(
                "cold_class",
                f"The cold storage class {name} holds {count(objects, 'object')}. It charges "
                f"${price.usd_per_gb:.2f} a GB, and ${price.usd_per_million_reads:.0f} a million "
                "reads.",
                "Keep training data in the standard class. With the cache, a run pays once for "
                "what fits.",
            )
        elif name in ARCHIVED:
            yield Finding(
                "archived",
                f"The archive class {name} holds {count(objects, 'object')}, which cannot be read.",
                "Restore them, and copy them to the standard class.",
            )
    if dataset.counted == "part":
        yield Finding(
            "partly_listed",
            f"Only {count(dataset.objects, 'object')} could be listed, so the totals and the "
            "estimates are too low.",
            "Give the true count with --objects, or more time with --list-time.",
        )


def _does_not_fit(estimates: Estimates, machine: Machine) -> Finding:
    wanted_gb = math.ceil(1.05 * estimates.needed_bytes / machine.nodes / 1e9)
    flags, cures = [], []
    if estimates.needed_bytes > machine.nodes * machine.cache_bytes:
        if machine.room_bytes is None or wanted_gb * 1e9 <= 0.95 * machine.room_bytes:
            flags.append(f"--cache-size={wanted_gb}GB")
            cures.append(f"Give the cache {wanted_gb} GB.")
        else:
            flags.append("--cache-size=90%")
            cures.append(
                f"Its disk has room for {size(machine.room_bytes)}: put --cache-dir on one with "
                f"{wanted_gb} GB, or share the cache among more machines with --peers."
            )
    if estimates.needed_files > machine.nodes * machine.most_files:
        flags.append(f"--max-blocks={math.ceil(1.05 * estimates.needed_files / machine.nodes)}")
        cures.append(f"Raise --max-blocks, since it takes {estimates.needed_files:,} files.")
    return Finding(
        "does_not_fit",
        f"The dataset does not fit. It needs {size(estimates.needed_bytes)} and the cache holds "
        f"{size(machine.nodes * machine.cache_bytes)}, so each epoch fetches "
        f"{1 - estimates.cached_share:.0%} of it again, and more without a manifest.",
        " ".join(cures),
        tuple(flags),
    )


def machine_findings(machine: Machine) -> Iterator[Finding]:
    if (
        daemon := machine.daemon
    ) and daemon.cpu_share + daemon.cpu_wait_share >= _BUSY_DAEMON_SHARE:
        is_crowded = daemon.cpu_wait_share >= 0.2
        yield Finding(
            "daemon_cpu",
            f"The daemon is short of CPU. It uses {daemon.cpu_share:.0%} of a core, and waits "
            f"for one {daemon.cpu_wait_share:.0%} of the time.",
            "Leave it a core: run fewer loader workers, or raise its CPU limit."
            if is_crowded
            else "Read through cacheproxy's own client or datasets, which cost it less than "
            "single requests do, and raise --fill-workers if it is fetching.",
        )
    if machine.cluster and (found := troubles(machine.cluster)):
        yield Finding(
            "peers",
            f"Not all of the cluster shares its cache: {'; '.join(found)}.",
            "Until that is mended, more comes from the origin. No read fails for it.",
        )
    disk = machine.disk
    if disk and (disk.read_bytes_per_s < _SLOW_DISK_BYTES_PER_S or disk.seek_s > _SLOW_SEEK_S):
        yield Finding(
            "slow_disk",
            f"The cache's disk is slow. It reads {rate(disk.read_bytes_per_s)}, and takes "
            f"{duration(disk.seek_s)} to reach a file.",
            "Put --cache-dir on a local SSD.",
        )
    if (ssd := machine.idle_ssd) is not None:
        folder = ssd.mounted_at and os.path.join(ssd.mounted_at, "cacheproxy")
        yield Finding(
            "boot_disk",
            f"The cache is on the boot disk, while the SSD {ssd.device} ({size(ssd.bytes)}) is "
            f"{'idle' if folder else 'not mounted'}.",
            f"Move the cache to {folder}."
            if folder
            else "See what it holds with `lsblk -f`, mount it, and put --cache-dir on it.",
            (f"--cache-dir={folder}",) if folder else (),
        )
