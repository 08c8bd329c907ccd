"""What the service reports of itself. These go out as JSON, so their fields are public."""

from typing import Literal

from msgspec import Struct

ManifestState = Literal["running", "done", "ahead", "full", "cancelled"]


class Usage(Struct, frozen=True, kw_only=True):
    directory: str
    device: str
    capacity_bytes: int
    used_bytes: int
    objects: int
    blocks: int
    loading: bool
    disk_healthy: bool
    fills: int
    fill_memory_bytes: int


class Failure(Struct, frozen=True):
    url: str
    code: str
    message: str


class ManifestStatus(Struct, frozen=True, kw_only=True):
    id: str
    job: str
    state: ManifestState
    total: int
    ready: int
    failed: int
    read: int
    skipped: int
    fetched_objects: int
    fetched_bytes: int
    ready_bytes: int
    changed: int
    failures: list[Failure]
    changed_urls: list[str]


class JobStatus(Struct, frozen=True, kw_only=True):
    job: str
    manifests: list[ManifestStatus]
    lead_objects: int
    lead_bytes: int
    cached_bytes: int
    fetched_bytes: int
    next_epoch_bytes: int
    reads: int
    waited_s: float
    idle_s: float
