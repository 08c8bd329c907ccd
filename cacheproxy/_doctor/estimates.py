"""The time and the list price of reading a dataset once, with the cache and without."""

import math

from msgspec import Struct

from cacheproxy._daemon.origin.storage_classes import COLD_PRICES, STANDARD_PRICE
from cacheproxy._doctor.machine import Machine
from cacheproxy._doctor.probe import Speeds
from cacheproxy._doctor.survey import Dataset
from cacheproxy._protocol.blockfile import BLOCK_BYTES

_USD_PER_GB_OUT_OF_THE_CLOUD = {"s3": 0.09, "gs": 0.12}
# On both clouds, within North America or within Europe.
USD_PER_GB_BETWEEN_REGIONS = 0.02
# No VM is in one of these locations of GCS, so each read is billed as from another region.
_MULTI_REGIONS = ("us", "eu", "asia")
# A file's row in the catalogue and its name; then the disk rounds it up.
_FILE_OVERHEAD_BYTES = 1200
_DISK_UNIT_BYTES = 4096


class Epoch(Struct, kw_only=True):
    # Of reading alone.
    seconds: float
    # Requests and retrieval.
    usd: float
    # On top of that, if the bytes go to another region of the bucket's cloud.
    cross_region_usd: float
    # Or if they leave that cloud.
    transfer_usd: float


class Estimates(Struct, kw_only=True):
    # How many reads the loader has in flight without the cache.
    readers: int
    # What the dataset takes in the cache.
    needed_bytes: int
    needed_files: int
    cached_share: float
    is_multi_region: bool
    without_cache: Epoch
    first_epoch: Epoch
    later_epochs: Epoch


def estimate(
    store: str,
    dataset: Dataset,
    speeds: Speeds,
    machine: Machine,
    readers: int,
    region: str | None = None,
) -> Estimates:
    files = dataset.objects * max(1, math.ceil(dataset.mean_bytes / BLOCK_BYTES))
    file_bytes = dataset.bytes / files + _FILE_OVERHEAD_BYTES
    needed_bytes = round(files * max(_DISK_UNIT_BYTES, file_bytes + _DISK_UNIT_BYTES / 2))
    share = min(
        1.0,
        machine.nodes * machine.cache_bytes / needed_bytes,
        machine.nodes * machine.most_files / files,
    )

    # The sample's reads are the dataset's in small, except that each stops after one block.
    best = speeds.best
    fetch_s = dataset.objects / best.reads_per_s
    if dataset.largest_bytes > BLOCK_BYTES and best.bytes_per_s:
        fetch_s = max(fetch_s, dataset.bytes / best.bytes_per_s)
    direct_s = fetch_s * best.reads_per_s / _reads_per_s(speeds, readers)
    first_s, disk_s = fetch_s, 0.0
    if (disk := machine.disk) is not None:
        first_s = max(fetch_s, dataset.bytes / disk.write_bytes_per_s)
        disk_s = files * disk.seek_s + dataset.bytes / disk.read_bytes_per_s
    # What is missing is prefetched while the rest is read.
    later_s = max(share * disk_s, (1 - share) * first_s)

    def epoch(seconds: float, requests: int, fetched_share: float) -> Epoch:
        fetched_gb = fetched_share * dataset.bytes / 1e9
        return Epoch(
            seconds=seconds,
            usd=fetched_share * _price_usd(dataset, requests),
            cross_region_usd=fetched_gb * USD_PER_GB_BETWEEN_REGIONS,
            transfer_usd=fetched_gb * _USD_PER_GB_OUT_OF_THE_CLOUD[store],
        )

    return Estimates(
        readers=readers,
        needed_bytes=needed_bytes,
        needed_files=files,
        cached_share=share,
        is_multi_region=store == "gs" and region in _MULTI_REGIONS,
        without_cache=epoch(direct_s, dataset.objects, 1),
        first_epoch=epoch(first_s, files, 1),
        later_epochs=epoch(later_s, files, 1 - share),
    )


def _reads_per_s(speeds: Speeds, readers: int) -> float:
    """In proportion from the nearest step below, and never above the next or the best."""
    steps = [step for step in speeds.steps if step.reads_per_s]
    below = next((step for step in reversed(steps) if step.in_flight <= readers), steps[0])
    above = next((step for step in steps if step.in_flight >= readers), speeds.best)
    return min(below.reads_per_s * readers / below.in_flight, above.reads_per_s)


def _price_usd(dataset: Dataset, requests: int) -> float:
    usd = 0.0
    for name, objects in dataset.storage_classes.items():
        price = COLD_PRICES.get(name, STANDARD_PRICE)
        whole = (
            requests / 1e6 * price.usd_per_million_reads + dataset.bytes / 1e9 * price.usd_per_gb
        )
        usd += whole * objects / dataset.objects
    return usd
