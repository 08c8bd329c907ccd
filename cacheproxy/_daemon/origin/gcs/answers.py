"""The headers and JSON of GCS."""

from collections.abc import Iterable
from typing import Any

import msgspec

from cacheproxy._daemon.model import ListedObject, ListPage, ObjectInfo
from cacheproxy._daemon.origin.answer import Response
from cacheproxy._daemon.origin.metadata import (
    quoted_etag,
    seconds_from_http_date,
    seconds_from_iso_date,
    shared_headers,
)
from cacheproxy._daemon.origin.refusals import Refusal, size_in_refusal, unintelligible
from cacheproxy._protocol.errors import OriginRefusedError, OriginUnavailableError
from cacheproxy._protocol.urls import ObjectUrl, shown

Document = dict[str, Any]

# The fields of a resource that ``ObjectInfo.headers`` holds, by their names there.
FIELD_OF_HEADER = {
    "cache-control": "cacheControl",
    "content-disposition": "contentDisposition",
    "content-encoding": "contentEncoding",
    "content-language": "contentLanguage",
    "content-type": "contentType",
    "x-goog-custom-time": "customTime",
    "x-goog-encryption-kms-key-name": "kmsKeyName",
    "x-goog-metageneration": "metageneration",
    "x-goog-storage-class": "storageClass",
    "x-goog-time-created": "timeCreated",
}
COMPONENT_COUNT = "x-goog-component-count"
KEY_HASH = "x-goog-encryption-key-sha256"
USER_METADATA = "x-goog-meta-"

# A download's Cache-Control and Content-Disposition are the API's own, not the object's.
_DOWNLOAD_HEADERS = (
    "content-encoding",
    "content-type",
    "x-goog-metageneration",
    "x-goog-storage-class",
)
# What a document of another shape raises.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


def was_zipped_on_the_way(response: Response) -> bool:
    headers = response.headers
    return (
        headers.get("Content-Encoding", "").lower() == "gzip"
        and headers.get("x-goog-stored-content-encoding", "gzip").lower() != "gzip"
    )


def hashes_in(values: Iterable[str]) -> dict[str, str]:
    """What the ``x-goog-hash`` headers say, by algorithm."""
    items = (item.strip().partition("=") for item in ",".join(values).split(","))
    return {algorithm: value for algorithm, _, value in items}


def parse_download(response: Response, url: ObjectUrl, size: int, is_whole: bool) -> ObjectInfo:
    """GCS gives the whole object's checksums with any range, so ``is_whole`` does not matter."""
    headers = response.headers
    generation = headers.get("x-goog-generation", "")
    if not generation.isdecimal():
        raise unintelligible(url, "no generation, without which versions cannot be told apart")
    stored_encoding = headers.get("x-goog-stored-content-encoding")
    is_zipped = headers.get("Content-Encoding", "").lower() == "gzip"
    if stored_encoding is not None and (stored_encoding.lower() == "gzip") != is_zipped:
        cure = "turn that off in the proxy or server before the bucket"
        if not is_zipped:
            # GCS itself does so if the object's type is gzip too, whatever we accept.
            cure = f"give the object the header Cache-Control: no-transform, or {cure}"
        raise OriginRefusedError(
            f"{shown(str(url))} was {'zipped' if is_zipped else 'unzipped'} on its way, so these "
            f"are not its stored bytes: {cure}"
        )
    hashes = hashes_in(headers.getall("x-goog-hash", ()))
    return ObjectInfo(
        size,
        generation,
        quoted_etag(headers.get("ETag", "")) or f'"{generation}"',
        seconds_from_http_date(headers.get("Last-Modified", "")),
        _checksums(hashes.get("crc32c"), hashes.get("md5")),
        shared_headers(tuple([(n, headers[n]) for n in _DOWNLOAD_HEADERS if headers.get(n)])),
        False,
    )


def checked_document(document: object, url: ObjectUrl) -> Document:
    if not isinstance(document, dict):
        raise unintelligible(url, "something other than a JSON object")
    if "error" in document:
        raise OriginUnavailableError(
            f"the origin failed on {shown(str(url))} ({shown(str(document['error']))}): try again"
        )
    return document


def parse_document(body: bytes, url: ObjectUrl) -> Document:
    try:
        return checked_document(msgspec.json.decode(body), url)
    except (ValueError, RecursionError):
        return checked_document(None, url)


def info_in(resource: Any, url: ObjectUrl) -> ObjectInfo:
    """The version that a part of a document describes."""
    try:
        return _info_of(resource)
    except _MALFORMED:
        raise unintelligible(url, "something other than an object's metadata") from None


def page_in(document: Any, url: ObjectUrl) -> ListPage:
    try:
        # An empty listing may have no field at all, so an error inside a 200 could pass for one.
        if document.get("error") is not None:
            raise ValueError
        items = document.get("items") or []
        keys = msgspec.convert([item["name"] for item in items], list[str])
        objects = list(map(ListedObject, keys, map(_info_of, items)))
        folders = msgspec.convert(document.get("prefixes") or [], list[str])
        return ListPage(objects, folders, _text(document.get("nextPageToken")) or None)
    except _MALFORMED:
        raise unintelligible(url, "something other than a page of a listing") from None


def parse_refusal(response: Response, body: bytes) -> Refusal:
    try:
        message = str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        # A download fails with a line of text. A whole page is from something else on the way.
        message = "" if b"<" in body else body[:2000].decode(errors="replace").strip()
    generation = response.headers.get("x-goog-generation", "")
    return Refusal(response.status, "", message, size_in_refusal(response), generation)


def _checksums(crc32c: str | None, md5: str | None) -> tuple[tuple[str, str], ...]:
    if crc32c and md5:
        return ("crc32c", crc32c), ("md5", md5)
    return (("crc32c", crc32c),) if crc32c else (("md5", md5),) if md5 else ()


def _text(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError
    return value or ""


def _info_of(resource: Document) -> ObjectInfo:
    values = {name: resource.get(field) for name, field in FIELD_OF_HEADER.items()}
    values[COMPONENT_COUNT] = resource.get("componentCount")
    values[KEY_HASH] = (resource.get("customerEncryption") or {}).get("keySha256")
    if str(resource.get("metageneration") or 1) == "1":
        # It tells no more than ``updated``, and without it most objects share their headers.
        del values["x-goog-time-created"]
    headers = [(name, str(value)) for name, value in values.items() if value]
    # The user's names keep their case, which matters on GCS.
    headers += [(USER_METADATA + n, _text(v)) for n, v in (resource.get("metadata") or {}).items()]
    generation = str(int(resource["generation"]))
    return ObjectInfo(
        # Some emulators leave a zero out.
        int(resource.get("size", 0)),
        generation,
        quoted_etag(resource.get("etag") or "") or f'"{generation}"',
        seconds_from_iso_date(resource.get("updated") or ""),
        _checksums(_text(resource.get("crc32c")), _text(resource.get("md5Hash"))),
        shared_headers(tuple(headers)),
    )
