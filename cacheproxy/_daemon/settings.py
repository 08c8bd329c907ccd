"""What can be set in the service."""

from pathlib import Path
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from cacheproxy._protocol.urls import STORES


class BucketTable(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one bucket's table says that outranks the flags and the environment."""

    # As in ``s3://bucket``. Empty for the buckets that have no table.
    bucket: str = ""
    endpoint: str | None = None
    profile: str | None = None
    credentials_file: Path | None = None
    region: str | None = None
    addressing: str | None = None
    # As written. Who pays in the end is in ``OriginSettings``.
    requester_pays: bool | None = None
    billing_project: str | None = None

    @property
    def names_credentials(self) -> bool:
        return bool(self.profile or self.credentials_file)

    def source(self, key: str, flag: str | None = None) -> str:
        """For a message: where a setting is made."""
        return f'{key} in [buckets."{self.bucket}"]' if self.bucket else flag or f"--{key}"


class Location(Struct, frozen=True):
    """Where an origin is, once the flags, the variables and the AWS files have been read."""

    # Scheme, authority and path. None means AWS, where the host depends on the bucket.
    endpoint: tuple[str, str, str] | None
    # The first guess for every S3 bucket. Empty if nothing names one.
    region: str = ""
    # Such as ``cn``, with buckets of its own. Empty for AWS's usual one, and for other stores.
    partition: str = ""
    is_emulator: bool = False


class OriginSettings(Struct, frozen=True, kw_only=True):
    s3_endpoint: str | None = None
    s3_region: str | None = None
    s3_addressing: str | None = None
    gcs_endpoint: str | None = None
    anonymous: bool = False
    requester_pays: bool = False
    gcs_billing_project: str | None = None
    connect_timeout_s: float = 5.0
    # Where the daemon itself listens, so that it never takes itself for its origin.
    own_ports: tuple[int, ...] = (8470, 8471, 8472)
    table: BucketTable = BucketTable()
    # None outside a daemon, where it is looked up on demand.
    location: Location | None = None


class ServiceSettings(Struct, kw_only=True):
    """A process has one, which a reload updates. Whoever copies a value must ``reconfigure``."""

    # One for each disk.
    cache_dirs: tuple[Path, ...]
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
    # By URL, those that have a table. Read them through ``origins``.
    buckets: dict[str, OriginSettings] = {}
    # By ``origin_name``. Looked up only at a start or reload: what is cached is tagged with them.
    locations: dict[str, Location] = {}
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
    # What that may grow to. None holds it still, as a flag does.
    most_fill_memory_bytes: int | None = None
    fill_workers: int = 0

    prefetch_requests: int = 6144
    prefetch_bytes_per_s: int | None = None
    prefetch_job_bytes: int | None = None
    auto_warm: tuple[str, ...] = ()

    def origins(self) -> dict[str, OriginSettings]:
        """By ``origin_name``: each store's, and that of each bucket with a table."""
        return {
            name: replace(it, own_ports=self.origin.own_ports, location=self.locations.get(name))
            for name, it in (dict.fromkeys(STORES, self.origin) | self.buckets).items()
        }

    def update(self, new: "ServiceSettings") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(new, name))

    def with_own_ports(self, ports: tuple[int, ...]) -> "ServiceSettings":
        return replace(self, origin=replace(self.origin, own_ports=ports))
