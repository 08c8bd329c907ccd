"""What a job's first fetches say about its bucket, as warnings in the log."""

import logging

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.storage_classes import COLD_PRICES, storage_class_of
from cacheproxy._protocol.urls import ObjectUrl, shown

log = logging.getLogger(__name__)

# A bucket in the machine's own region can take 100 ms to begin an answer.
FAR_LATENCY_S = 0.15


def warn_of_bucket(job: str, url: ObjectUrl, info: ObjectInfo, latency_s: float) -> None:
    """Called once a job."""
    bucket = url._replace(key="")
    if latency_s >= FAR_LATENCY_S:
        log.warning(
            "job %s reads from %s, which seems far away: each request waits %.0f ms. A bucket in "
            "this machine's region is faster, and free of transfer charges. Run `cacheproxy "
            "doctor %s` to measure it",
            *(shown(job), bucket, latency_s * 1000, bucket),
        )
    if (storage_class := storage_class_of(info)) in COLD_PRICES:
        log.warning(
            "job %s reads from %s in the cold storage class %s, at a list price of $%.2f for each "
            "GB fetched: keep training data in the standard class, or let all of it fit the cache",
            *(shown(job), bucket, storage_class, COLD_PRICES[storage_class].usd_per_gb),
        )
