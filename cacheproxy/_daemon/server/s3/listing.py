"""ListObjects, versions 1 and 2. The XML API of GCS lists in the same way."""

from collections.abc import Callable
from functools import partial
from urllib.parse import quote_plus

from aiohttp import web

from cacheproxy._daemon.model import ListedObject, ListPage, ListQuery
from cacheproxy._daemon.server.headers import iso_date
from cacheproxy._daemon.server.requests import StoreRequest, choice, whole_number
from cacheproxy._daemon.server.s3.documents import as_text, elements, xml_response
from cacheproxy._protocol.urls import make_url

_BOTH = ("prefix", "delimiter", "max-keys", "encoding-type")
PARAMETERS = frozenset(
    {*_BOTH, "marker", "list-type", "continuation-token", "start-after", "fetch-owner"}
)
_PAGE_KEYS = 1000


async def answer_listing(request: StoreRequest) -> web.Response:
    bucket, query = request.url, request.query
    prefix = make_url(bucket.store, bucket.bucket, query.get("prefix", ""))
    delimiter = query.get("delimiter", "")
    max_keys = whole_number(query.get("max-keys") or str(_PAGE_KEYS), "max-keys")
    is_v2 = choice(query.get("list-type", ""), "list-type", "2", "")
    is_encoded = choice(query.get("encoding-type", ""), "encoding-type", "url", "")
    token = (query.get("continuation-token") or None) if is_v2 else None
    start_after = query.get("start-after" if is_v2 else "marker", "")
    with_owners = not is_v2 or query.get("fetch-owner", "").lower() == "true"

    next_token = token
    while True:
        page = await request.service.list_page(
            ListQuery(
                prefix,
                delimiter,
                next_token,
                start_after,
                # Even a page of no keys must find out whether the bucket may be listed.
                max(1, min(max_keys, _PAGE_KEYS)),
                with_owners,
            )
        )
        next_token = page.next_token
        # Version 1 goes on from the last entry, and many clients take an empty page for the end.
        if page.objects or page.prefixes or next_token is None:
            break
    if not max_keys:
        page = ListPage([], [], None)

    spell: Callable[[str], str] = partial(quote_plus, safe="/") if is_encoded else str
    fields: dict[str, str | None] = {"Name": bucket.bucket, "Prefix": spell(prefix.key)}
    if is_v2:
        fields["ContinuationToken"] = token
        fields["NextContinuationToken"] = page.next_token
        fields["StartAfter"] = spell(start_after) or None
        fields["KeyCount"] = str(len(page.objects) + len(page.prefixes))
    else:
        fields["Marker"] = spell(start_after)
        if page.next_token is not None:
            last = [listed.key for listed in page.objects[-1:]] + page.prefixes[-1:]
            fields["NextMarker"] = spell(max(last))
    fields["MaxKeys"] = str(max_keys)
    fields["Delimiter"] = spell(delimiter) or None
    fields["EncodingType"] = "url" if is_encoded else None
    fields["IsTruncated"] = "false" if page.next_token is None else "true"
    entries = [_entry(listed, spell) for listed in page.objects]
    entries += [
        f"<CommonPrefixes>{elements(Prefix=spell(folder))}</CommonPrefixes>"
        for folder in page.prefixes
    ]
    return xml_response("ListBucketResult", elements(**fields) + "".join(entries))


def _entry(listed: ListedObject, spell: Callable[[str], str]) -> str:
    info = listed.info
    storage_class = next(
        (value for name, value in info.headers if name.endswith("-storage-class")), "STANDARD"
    )
    owner = f"<Owner>{elements(**dict(listed.owner))}</Owner>" if listed.owner else ""
    return (
        f"<Contents><Key>{as_text(spell(listed.key))}</Key>"
        f"<LastModified>{iso_date(int(info.modified_at))}</LastModified>"
        f"<ETag>{as_text(info.etag)}</ETag><Size>{info.size}</Size>{owner}"
        f"<StorageClass>{as_text(storage_class)}</StorageClass></Contents>"
    )
