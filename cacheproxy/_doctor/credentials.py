"""Who may read the URL. The doctor measures with its own credentials, and tries the daemon's."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from cacheproxy._daemon.settings import BucketTable, OriginSettings
from cacheproxy._doctor.findings import Finding
from cacheproxy._launch.requested import RequestedSettings
from cacheproxy._launch.running import Running
from cacheproxy._protocol.access import ANONYMOUS, DEFAULT_ENDPOINTS
from cacheproxy._protocol.errors import AccessDeniedError, CacheProxyError, CredentialsError
from cacheproxy._protocol.urls import ObjectUrl, bucket_of


def borrowed_origin(
    requested: RequestedSettings, daemon: Running | None, url: ObjectUrl
) -> OriginSettings:
    """The origin that was asked for. Where none was, the running daemon's."""
    store, name = url.store, bucket_of(url)
    origin = requested.origin(daemon, name)
    if daemon is None:
        return origin
    if name in daemon.buckets and not origin.table.bucket:
        # A table outranks the flags here too.
        fields, payer = daemon.buckets[name]["table"], daemon.buckets[name]["payer"]
        table = msgspec.convert(fields, BucketTable, dec_hook=lambda _, text: Path(text))
        origin = replace(origin, table=table, anonymous=daemon.identity(name) == ANONYMOUS, **payer)
    asked, its_endpoint = requested.endpoint(name, daemon), daemon.origin(name)
    if asked not in (None, its_endpoint):
        return origin
    if asked is None and its_endpoint != DEFAULT_ENDPOINTS[store]:
        origin = replace(
            origin, **{"s3_endpoint" if store == "s3" else "gcs_endpoint": its_endpoint}
        )
    wants_signing = requested.wants_signing or origin.table.names_credentials
    if daemon.identity(name) == ANONYMOUS and not wants_signing:
        origin = replace(origin, anonymous=True)
    return origin


def failure_finding(
    error: CacheProxyError, name: str, identity: str, daemon: Running | None
) -> Finding:
    """The origin's errors name their own cure."""
    problem = f"Nothing could be measured: {error}."
    if not isinstance(error, AccessDeniedError):
        return Finding(error.code, problem, "")
    cure = f"The doctor asked as {identity}."
    if daemon is not None and daemon.identity(name) != identity:
        cure += f" The daemon uses {daemon.identity(name)}: run the doctor in its environment."
    return Finding(
        "credentials" if isinstance(error, CredentialsError) else error.code, problem, cure
    )


def daemon_access(daemon: Running, url: ObjectUrl) -> list[Finding]:
    """A finding if the daemon cannot read an object that the doctor could."""
    try:
        with daemon.client() as client:
            client.stat(str(url), fresh=True)
    except AccessDeniedError as error:
        return [
            Finding(
                "daemon_access",
                f"The doctor can read the data, but the daemon cannot: {error}.",
                f"The daemon asks as {daemon.identity(bucket_of(url))}.",
            )
        ]
    except CacheProxyError:
        pass  # The measurements already tell of a bucket that fails.
    return []
