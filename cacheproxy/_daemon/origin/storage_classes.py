"""The storage classes that charge for each byte read, and the list prices of reading."""

from typing import NamedTuple

from cacheproxy._daemon.model import ObjectInfo

STANDARD = "STANDARD"
# S3 serves these only after a restore.
ARCHIVED = frozenset({"GLACIER", "DEEP_ARCHIVE"})


class Price(NamedTuple):
    usd_per_million_reads: float
    usd_per_gb: float


STANDARD_PRICE = Price(0.40, 0.0)
COLD_PRICES = {
    "STANDARD_IA": Price(1.0, 0.01),
    "ONEZONE_IA": Price(1.0, 0.01),
    "GLACIER_IR": Price(10.0, 0.03),
    "NEARLINE": Price(1.0, 0.01),
    "COLDLINE": Price(10.0, 0.02),
    "ARCHIVE": Price(50.0, 0.05),
}


def storage_class_of(info: ObjectInfo) -> str:
    for name, value in info.headers:
        if name in ("x-amz-storage-class", "x-goog-storage-class"):
            return value.upper()
    return STANDARD
