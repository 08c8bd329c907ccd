"""What the service reports of itself. These go out as JSON, so their fields are public."""

from typing import Literal

from msgspec import Struct

ManifestState = Literal["running", "done", "ahead", "full", "cancelled"]
PeerState = Literal["connecting", "up", "slow", "down"]
DiskState = Literal["ok", "failing", "hung", "missing"]


class DiskUsage(Struct, frozen=True, kw_only=True):
    directory: str
    device: str
    state: DiskState
    # The most that it may hold. With a size in bytes, these add up to more than the cap.
    capacity_bytes: int
    used_bytes: int
    blocks: int
    errors: int


class LastReload(Struct):
    # Of all since the start, the failed ones too.
    count: int = 0
    error: str | None = None
    not_applied: list[str] = []


class Usage(Struct, frozen=True, kw_only=True):
    # Of the first disk.
    directory: str
    device: str
    capacity_bytes: int
    used_bytes: int
    objects: int
    blocks: int
    pins: int
    pinned_bytes: int
    held_paths: int
    loading: bool
    # Every disk is.
    disk_healthy: bool
    disks: list[DiskUsage]
    fills: int
    fill_memory_bytes: int


class PinStatus(Struct):
    name: str
    pinned_at: float
    # As they were then.
    objects: int
    bytes: int
    # Whole ones.
    cached_objects: int = 0
    cached_bytes: int = 0


class Evicted(Struct, omit_defaults=True):
    objects: int
    bytes: int
    # The objects that stayed for a pin.
    pinned: int = 0


class Failure(Struct, frozen=True):
    url: str
    code: str
    message: str


class ManifestStatus(Struct, kw_only=True):
    id: str
    job: str
    state: ManifestState = "running"
    total: int = 0
    ready: int = 0
    failed: int = 0
    read: int = 0
    skipped: int = 0
    fetched_objects: int = 0
    fetched_bytes: int = 0
    ready_bytes: int = 0
    changed: int = 0
    failures: list[Failure] = []
    changed_urls: list[str] = []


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


class PeerStatus(Struct, frozen=True):
    url: str
    state: PeerState
    # Why it is slow or down.
    cause: str
    # The stores and buckets that it takes from another origin, and that are not shared with it.
    other_origins: list[str]


class ClusterStatus(Struct, frozen=True, kw_only=True):
    # As in ``--peers``.
    members_from: str
    advertise: str | None
    # This daemon's entry, if it is among the members.
    name: str | None
    peers: list[PeerStatus]
    requests: dict[str, int]
    fetched_bytes: int
    served_bytes: int
