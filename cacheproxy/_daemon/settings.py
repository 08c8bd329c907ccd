"""What can be set in the service."""

from pathlib import Path
from typing import Literal

from msgspec import Struct, field


class OriginSettings(Struct, frozen=True, kw_only=True):
    s3_endpoint: str | None = None
    s3_region: str | None = None
    gcs_endpoint: str | None = None
    anonymous: bool = False
    requester_pays: bool = False
    gcs_billing_project: str | None = None
    connect_timeout_s: float = 5.0
    # Where the daemon itself listens, so that it never takes itself for its origin.
    own_ports: tuple[int, ...] = (8470, 8471, 8472)


class ServiceSettings(Struct, frozen=True, kw_only=True):
    cache_dir: Path
    # Without a size in bytes, the cap is a share of what the cache holds plus the free disk.
    cache_bytes: int | None = None
    cache_share: float = 0.5
    # Without a size in bytes, the floor is 2% of the disk and at most 1 GiB.
    min_free_bytes: int | None = None
    max_cached_blocks: int = 4_000_000
    # Lets the daemon's group read the block files.
    group_access: bool = False
    eviction: Literal["planned", "lru"] = "planned"

    origin: OriginSettings = field(default_factory=OriginSettings)
    allow: tuple[str, ...] = ()
    allow_write: tuple[str, ...] = ()

    ttl_s: float = 60.0
    immutable: tuple[str, ...] = ()
    serve_stale: bool = False
    job_idle_s: float = 900.0

    first_byte_timeout_s: float = 10.0
    progress_timeout_s: float = 10.0
    # How long a read may go without progress, over all its attempts.
    read_deadline_s: float = 30.0
    fill_memory_bytes: int = 96 * 2**20
    fill_workers: int = 0

    prefetch_requests: int = 384
    prefetch_bytes_per_s: int | None = None
    prefetch_job_bytes: int | None = None
    auto_warm: tuple[str, ...] = ()
