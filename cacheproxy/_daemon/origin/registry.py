"""The way into this package."""

from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.endpoints import gcs_endpoint, s3_endpoint
from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.origin.s3.origin import S3Origin
from cacheproxy._daemon.settings import OriginSettings


def open_origins(settings: OriginSettings) -> dict[str, Origin]:
    """An origin for each store. Each does nothing until it is first used."""
    return {"s3": S3Origin(settings), "gs": GcsOrigin(settings)}


def endpoint_of(settings: OriginSettings, store: str) -> str:
    """Where a store's bytes come from, as a URL that is the same from one start to the next.

    This may block. It raises ``StartupError`` if the endpoint is malformed or is the daemon.
    """
    if store == "s3":
        endpoint = s3_endpoint(settings)
        return "https://s3.amazonaws.com" if endpoint is None else str(endpoint)
    return str(gcs_endpoint(settings))
