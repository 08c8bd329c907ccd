"""The listing of the JSON API."""

from collections.abc import Mapping

from aiohttp import web

from cacheproxy._daemon.model import ListedObject
from cacheproxy._daemon.origin.gcs.answers import Document, info_in
from cacheproxy._daemon.origin.gcs.requests import bucket_path
from cacheproxy._daemon.server.gcs.origins import look_up
from cacheproxy._daemon.server.gcs.requests import GcsRequest, is_set
from cacheproxy._daemon.server.gcs.resources import json_response, relinked, resource_of
from cacheproxy._daemon.server.s3.requests import whole_number
from cacheproxy._daemon.service import CacheService
from cacheproxy._protocol.urls import ObjectUrl, make_url

_PAGE_KEYS = 1000
_PLAIN = ("prefix", "delimiter", "pageToken", "maxResults")
_FILTERS = ("startOffset", "endOffset", "matchGlob")
_SWITCHES = ("versions", "includeTrailingDelimiter", "includeFoldersAsPrefixes")


async def answer_listing(
    service: CacheService, request: GcsRequest, bucket: ObjectUrl
) -> web.Response:
    query = request.parameters(*_PLAIN, *_FILTERS, *_SWITCHES)
    prefix = make_url("gs", bucket.bucket, query.get("prefix", ""))
    asked = whole_number(query.get("maxResults", "0"), "maxResults")
    limit = min(asked or _PAGE_KEYS, _PAGE_KEYS)
    if any(name in query for name in _FILTERS) or any(is_set(query, name) for name in _SWITCHES):
        query |= {"prefix": prefix.key, "maxResults": str(limit)}
        fields = await _selective_page(service, request.root, prefix, query)
    else:
        page = await service.list_page(
            prefix, delimiter=query.get("delimiter", ""), token=query.get("pageToken"), limit=limit
        )
        root = request.root
        items = [resource_of(root, prefix._replace(key=it.key), it.info) for it in page.objects]
        fields = {"nextPageToken": page.next_token, "prefixes": page.prefixes, "items": items}
    return json_response({"kind": "storage#objects", **{n: v for n, v in fields.items() if v}})


async def _selective_page(
    service: CacheService, root: str, prefix: ObjectUrl, query: Mapping[str, str]
) -> Document:
    """A listing that only GCS has. Each of its options stays within the prefix."""
    asked_at = service.clock()
    page = await look_up(service, f"{bucket_path(prefix)}/o", prefix, "list", query)
    items, live = [], []
    for resource in page.get("items") or ():
        info = info_in(resource, prefix)
        items.append(relinked(root, prefix._replace(key=resource["name"]), resource))
        # Some emulators give a live object the time of year 1.
        if (resource.get("timeDeleted") or "0001").startswith("0001"):
            live.append(ListedObject(resource["name"], info))
    await service.learn_listed(prefix, live, asked_at)
    return {**page, "items": items}
