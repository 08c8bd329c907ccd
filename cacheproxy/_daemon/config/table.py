"""Every setting, once. Flags, variables, the file's keys and the help all come from here."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from cacheproxy._daemon.config import values
from cacheproxy._daemon.config.values import Address, Kind
from cacheproxy._daemon.settings import OriginSettings, ServiceSettings

VARIABLE_PREFIX = "CACHEPROXY_"


class Settings(Struct, frozen=True, kw_only=True):
    service: ServiceSettings
    listen: Address | Path = Address("127.0.0.1", 8470)
    s3_listen: Address | Path | None = Address("127.0.0.1", 8471)
    gcs_listen: Address | Path | None = Address("127.0.0.1", 8472)
    metrics_listen: Address | Path | None = None
    socket_mode: int = 0o600
    tls_cert: Path | None = None
    tls_key: Path | None = None
    token: str | None = None
    allow_hosts: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()
    advertise: str | None = None
    drain_s: float = 10.0
    log_level: str = "info"
    log_format: str = "text"

    def beyond_loopback(self) -> dict[str, Address]:
        """Where other machines can ask for objects, by the setting's name."""
        ports = {"listen": self.listen, "s3-listen": self.s3_listen, "gcs-listen": self.gcs_listen}
        return {
            name: a for name, a in ports.items() if isinstance(a, Address) and not a.is_loopback
        }


_DEFAULTS: dict[type[Struct], dict[str, Any]] = {
    owner: {field.name: field.default for field in msgspec.structs.fields(owner)}
    for owner in (Settings, ServiceSettings, OriginSettings)
}


class Setting(NamedTuple):
    name: str
    # The field that it sets, which also holds its default.
    field: str
    kind: Kind
    help: str
    # The default in words, where the field's value does not tell it.
    unset: str | None = None

    @property
    def flag(self) -> str:
        return f"--{self.name}"

    @property
    def variable(self) -> str:
        return VARIABLE_PREFIX + self.name.upper().replace("-", "_")

    @property
    def owner(self) -> type[Struct]:
        return next(owner for owner, fields in _DEFAULTS.items() if self.field in fields)

    @property
    def default(self) -> str:
        return self.unset or self.kind.show(_DEFAULTS[self.owner][self.field])


_DEFAULT_SHARE = _DEFAULTS[ServiceSettings]["cache_share"]

# fmt: off
SECTIONS: dict[str, tuple[Setting, ...]] = {
    "Listening": (
        Setting("listen", "listen", values.ADDRESS,
                "where to serve objects, manifests, metrics and status; port 0 picks a free one"),
        Setting("s3-listen", "s3_listen", values.ADDRESS_OR_OFF,
                "where to serve the S3 protocol, or off"),
        Setting("gcs-listen", "gcs_listen", values.ADDRESS_OR_OFF,
                "where to serve the GCS protocols, or off"),
        Setting("metrics-listen", "metrics_listen", values.ADDRESS_OR_OFF,
                "a further port with only /metrics, /healthz and /readyz, and no token or TLS"),
        Setting("socket-mode", "socket_mode", values.MODE,
                "the file mode of a Unix socket; 660 admits the daemon's group"),
        Setting("tls-cert", "tls_cert", values.FILE,
                "serve HTTPS with this PEM certificate and chain", "none"),
        Setting("tls-key", "tls_key", values.FILE,
                "the certificate's PEM key", "in the --tls-cert file"),
        Setting("drain-timeout", "drain_s", values.DURATION,
                "how long answers under way may take after SIGTERM or SIGINT"),
        Setting("log-level", "log_level", values.choice("debug", "info", "warning", "error"),
                "the least that is logged to standard error"),
        Setting("log-format", "log_format", values.choice("text", "json"),
                "a line of text or a JSON object for each event"),
    ),
    "Cache": (
        Setting("cache-dir", "cache_dirs", values.FOLDERS,
                "where the cache lives, best on a local SSD; repeat it for each disk",
                "systemd's $CACHE_DIRECTORY, $XDG_CACHE_HOME/cacheproxy or ~/.cache/cacheproxy"),
        Setting("cache-size", "cache_bytes", values.CACHE_SIZE,
                "the most that the folders take together: a size, or a share of the free disk",
                f"{_DEFAULT_SHARE:.0%}"),
        Setting("min-free", "min_free_bytes", values.SIZE,
                "the free space to leave for the disk's other users",
                "2% of the disk, at most 1GiB"),
        Setting("max-blocks", "max_cached_blocks", values.COUNT,
                "the most block files to keep, which bounds memory and inodes",
                "what an eighth of the memory can index, from 4 to 200 million"),
        Setting("eviction", "eviction", values.choice("planned", "lru"),
                "planned is LRU plus what manifests tell; lru is LRU alone"),
        Setting("fill-memory", "fill_memory_bytes", values.POSITIVE_SIZE,
                "the memory for bytes on their way from the origin",
                "as needed, from 96MiB to 4GiB"),
        Setting("fill-workers", "fill_workers", values.COUNT_OR_ZERO,
                "processes that prefetch beside the daemon's own; 0 for none",
                "by the number of cores"),
    ),
    "Origins": (
        Setting("s3-endpoint", "s3_endpoint", values.ENDPOINT,
                "an S3-compatible store", "AWS"),
        Setting("s3-region", "s3_region", values.NAME,
                "the region to try first", "from the AWS configuration, or the instance's"),
        Setting("s3-addressing", "s3_addressing", values.ADDRESSING,
                "whether the bucket goes in the path or the host name; auto is path, except on AWS",
                "from the AWS configuration, or auto"),
        Setting("gcs-endpoint", "gcs_endpoint", values.ENDPOINT,
                "a server of the GCS JSON API", "Google"),
        Setting("anonymous", "anonymous", values.SWITCH,
                "sign nothing, and look for no credentials"),
        Setting("requester-pays", "requester_pays", values.SWITCH,
                "accept the charges of requester-pays buckets"),
        Setting("gcs-billing-project", "gcs_billing_project", values.NAME,
                "the project that pays for requester-pays buckets on GCS", "none"),
        Setting("connect-timeout", "connect_timeout_s", values.POSITIVE_DURATION,
                "how long one attempt may take to connect"),
        Setting("first-byte-timeout", "first_byte_timeout_s", values.POSITIVE_DURATION,
                "how long one attempt may wait for its answer to begin"),
        Setting("progress-timeout", "progress_timeout_s", values.POSITIVE_DURATION,
                "how long a body may be silent before it is resumed"),
        Setting("read-deadline", "read_deadline_s", values.POSITIVE_DURATION,
                "how long a read may go without progress, over all attempts, before it fails"),
    ),
    "Access": (
        Setting("allow", "allow", values.PREFIXES,
                "read only under this prefix; repeatable", "all that the credentials can read"),
        Setting("allow-write", "allow_write", values.PREFIXES,
                "permit writes under this prefix; repeatable", "nothing"),
        Setting("token-file", "token", values.FILE,
                "a file with the secret that clients must have; needed beyond loopback", "none"),
        Setting("allow-host", "allow_hosts", values.HOSTS,
                "also answer to this host name; repeatable", "none"),
        Setting("group-access", "group_access", values.SWITCH,
                "let the daemon's group read cached files directly, which bypasses --allow"),
    ),
    "Cluster": (
        Setting("peers", "peers", values.PEERS,
                "share one cache: all daemons' URLs with commas, dns:NAME:PORT, or auto", "none"),
        Setting("advertise", "advertise", values.MEMBER,
                "this daemon's own entry among the peers", "the one at which it finds itself"),
    ),
    "Freshness": (
        Setting("ttl", "ttl_s", values.DURATION,
                "the longest that a replaced object can still be served, outside a job"),
        Setting("immutable", "immutable", values.PREFIXES,
                "never recheck objects under this prefix; repeatable", "nothing"),
        Setting("serve-stale", "serve_stale", values.SWITCH,
                "serve expired objects from the cache while the origin is down"),
        Setting("job-idle", "job_idle_s", values.POSITIVE_DURATION,
                "how long a job may be idle before it expires"),
    ),
    "Prefetching": (
        Setting("prefetch-requests", "prefetch_requests", values.COUNT,
                "the most prefetches in flight for each bucket", "384 to 6144, by the memory"),
        Setting("prefetch-bandwidth", "prefetch_bytes_per_s", values.RATE,
                "the most that prefetches fetch in a second, such as 200MB/s", "no limit"),
        Setting("prefetch-job-bytes", "prefetch_job_bytes", values.POSITIVE_SIZE,
                "the most that is prefetched for one job", "no limit"),
        Setting("auto-warm", "auto_warm", values.PREFIXES,
                "under this prefix, misses in a folder warm the rest of it; repeatable", "nothing"),
    ),
}
# fmt: on

SETTINGS = {setting.name: setting for section in SECTIONS.values() for setting in section}
