"""Which changes of settings a running daemon takes, and their names."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from cacheproxy._daemon.config.table import SETTINGS, Setting, Settings
from cacheproxy._daemon.settings import OriginSettings, ServiceSettings
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import STORES

# fmt: off
# Every other setting keeps its value until a restart.
RELOADABLE = frozenset([
    "tls-cert", "tls-key", "drain-timeout", "log-level", "log-format",
    "cache-size", "min-free", "max-blocks",
    "s3-region", "s3-addressing", "anonymous", "requester-pays", "gcs-billing-project",
    "connect-timeout", "first-byte-timeout", "progress-timeout", "read-deadline",
    "allow", "allow-write", "token-file", "allow-host",
    "ttl", "immutable", "serve-stale", "job-idle",
    "prefetch-requests", "prefetch-bandwidth", "prefetch-job-bytes", "auto-warm",
])
# fmt: on


def applicable(old: Settings, wanted: Settings, unmoved: Collection[str]) -> Settings:
    """``wanted``, with the old value of all that needs a restart.

    The ``unmoved`` origins keep their endpoint, and with it their other settings, which were
    written for another server. Raises ``InvalidRequestError`` if the mixture is unsafe.
    """
    kept = [it for it in SETTINGS.values() if it.name not in RELOADABLE]
    if (old.tls_cert is None) != (wanted.tls_cert is None):
        kept += SETTINGS["tls-cert"], SETTINGS["tls-key"]

    def old_values(owner: type) -> dict[str, Any]:
        return {it.field: _value(old, it) for it in kept if it.owner is owner}

    before, service = old.service, replace(wanted.service, **old_values(ServiceSettings))
    origin = replace(service.origin, **old_values(OriginSettings))
    if any(store in unmoved for store in STORES):
        origin, unmoved = before.origin, {*unmoved, *STORES}
    service = replace(
        service,
        origin=origin,
        buckets=mixed(before.buckets, service.buckets, unmoved),
        locations=mixed(before.locations, service.locations, unmoved),
    )
    settings = replace(wanted, service=service, **old_values(Settings))
    if settings.token is None and (ports := settings.beyond_loopback()):
        raise InvalidRequestError(
            f"the token is needed while {', '.join(ports)} stays beyond loopback: keep token-file "
            "until a restart"
        )
    return settings


def differences(one: Settings, other: Settings) -> list[str]:
    """The settings and tables that differ, by their names in the file."""
    names = {name for name, it in SETTINGS.items() if _value(one, it) != _value(other, it)}
    if one.service.cache_share != other.service.cache_share:
        names.add("cache-size")
    ours, theirs = one.service.buckets, other.service.buckets
    for bucket in ours.keys() | theirs.keys():
        if _table(ours.get(bucket)) != _table(theirs.get(bucket)):
            names.add(table_name(bucket))
    return sorted(names)


def table_name(bucket: str) -> str:
    return f'[buckets."{bucket}"]'


def _table(bucket: OriginSettings | None) -> object:
    return bucket and (bucket.table, bucket.anonymous)


def mixed(old: dict[str, Any], new: dict[str, Any], kept: Collection[str]) -> dict[str, Any]:
    others = {name: value for name, value in new.items() if name not in kept}
    return others | {name: value for name, value in old.items() if name in kept}


def _value(settings: Settings, setting: Setting) -> Any:
    owners = settings, settings.service, settings.service.origin
    return getattr(next(it for it in owners if type(it) is setting.owner), setting.field)
