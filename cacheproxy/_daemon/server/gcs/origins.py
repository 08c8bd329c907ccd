"""The GCS origin, for the requests that the cache cannot answer."""

from collections.abc import Mapping
from typing import cast

from cacheproxy._daemon.access import Use
from cacheproxy._daemon.origin.gcs.answers import Document
from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.server.gcs.versions import Wanted
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.urls import ObjectUrl


def gcs_origin(service: CacheService, wanted: Wanted | None = None) -> GcsOrigin:
    origin = cast(GcsOrigin, service.origin("gs"))
    return origin if wanted is None else origin.selecting(wanted.selection, wanted.key_headers)


async def look_up(
    service: CacheService,
    path: str,
    url: ObjectUrl,
    use: Use,
    query: Mapping[str, str],
    wanted: Wanted | None = None,
) -> Document:
    origin = gcs_origin(service, wanted)
    return await service.forward(url, use, lambda _: origin.look_up(path, url, query))
