"""The GCS origin, for the requests that the cache cannot answer."""

from collections.abc import Mapping
from typing import cast

from cacheproxy._daemon.origin.gcs.answers import Document
from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.server.gcs.versions import Wanted
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.urls import ObjectUrl


def gcs_origin(service: CacheService, wanted: Wanted | None = None) -> GcsOrigin:
    origin = cast(GcsOrigin, service.origins["gs"])
    return origin if wanted is None else origin.selecting(wanted.selection, wanted.key_headers)


async def look_up(
    service: CacheService,
    path: str,
    url: ObjectUrl,
    query: Mapping[str, str],
    wanted: Wanted | None = None,
) -> Document:
    """With the service's retries, deadlines and counters. The caller has checked access."""
    origin = gcs_origin(service, wanted)
    operation = "list" if "prefix" in query else "stat"
    return await service.requests.ask(url, operation, lambda _: origin.look_up(path, url, query))
