"""The headers and JSON of GCS."""

from collections.abc import Iterable
from typing import Any

import msgspec

from cacheproxy._daemon.model import ListedObject, ListPage, ObjectInfo
from cacheproxy._daemon.origin.metadata import (
    quoted_etag,
    seconds_from_http_date,
    seconds_from_iso_date,
    shared_headers,
)
from cacheproxy._daemon.origin.refusals import Refusal, size_in_refusal, unintelligible
from cacheproxy._daemon.origin.response import Response
from cacheproxy._protocol.errors import OriginRefusedError, OriginUnavailableError
from cacheproxy._protocol.urls import ObjectUrl, shown

Document = dict[str, Any]

MAX_RESOURCE_BYTES = 2**20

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


class _CustomerEncryption(msgspec.Struct, rename="camel"):
    key_sha256: str = ""


class _Resource(msgspec.Struct, rename="camel", gc=False):
    name: str
    generation: str | int
    # Some emulators leave a zero out.
    size: str | int = 0
    etag: str | None = None
    updated: str | None = None
    crc32c: str | None = None
    md5_hash: str | None = None
    cache_control: str | None = None
    content_disposition: str | None = None
    content_encoding: str | None = None
    content_language: str | None = None
    content_type: str | None = None
    metageneration: str | int | None = None
    storage_class: str | None = None
    metadata: dict[str, str | None] | None = None
    time_created: str | None = None
    custom_time: str | None = None
    component_count: int | None = None
    kms_key_name: str | None = None
    customer_encryption: _CustomerEncryption | None = None


class _Page(msgspec.Struct, rename="camel"):
    items: list[_Resource] | None = None
    prefixes: list[str] | None = None
    next_page_token: str | None = None
    # An empty listing may have no field at all, so an error inside a 200 is refused by its type.
    error: None = None


_RESOURCE = msgspec.json.Decoder(_Resource)
_PAGE = msgspec.json.Decoder(_Page)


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
        raise OriginRefusedError(
            f"{shown(str(url))} was {'zipped' if is_zipped else 'unzipped'} on its way, so these "
            "are not its stored bytes: turn that off in the proxy or server before the bucket"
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


def parse_resource(body: bytes, url: ObjectUrl) -> ObjectInfo:
    try:
        return _info_of(_RESOURCE.decode(body))
    except (ValueError, RecursionError):
        raise unintelligible(url, "something other than an object's metadata") from None


def parse_document(body: bytes, url: ObjectUrl) -> Document:
    try:
        document = msgspec.json.decode(body, type=Document)
    except (ValueError, RecursionError):
        raise unintelligible(url, "something other than a JSON object") from None
    if "error" in document:
        raise OriginUnavailableError(
            f"the origin failed on {shown(str(url))} ({shown(str(document['error']))}): try again"
        )
    return document


def info_in(resource: object, url: ObjectUrl) -> ObjectInfo:
    """The version that a part of a document describes."""
    return parse_resource(msgspec.json.encode(resource), url)


def parse_page(body: bytes, url: ObjectUrl) -> ListPage:
    try:
        page = _PAGE.decode(body)
        objects = [ListedObject(item.name, _info_of(item)) for item in page.items or ()]
    except (ValueError, RecursionError):
        raise unintelligible(url, "something other than a page of a listing") from None
    return ListPage(objects, page.prefixes or [], page.next_page_token or None)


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


def _info_of(resource: _Resource) -> ObjectInfo:
    encryption = resource.customer_encryption
    # Kept only if it tells more than ``updated``, so that most objects still share their headers.
    is_patched = str(resource.metageneration or 1) != "1"
    fields = (
        ("cache-control", resource.cache_control),
        ("content-disposition", resource.content_disposition),
        ("content-encoding", resource.content_encoding),
        ("content-language", resource.content_language),
        ("content-type", resource.content_type),
        (COMPONENT_COUNT, str(resource.component_count or "")),
        ("x-goog-custom-time", resource.custom_time),
        (KEY_HASH, encryption.key_sha256 if encryption else None),
        ("x-goog-encryption-kms-key-name", resource.kms_key_name),
        ("x-goog-metageneration", str(resource.metageneration or "")),
        ("x-goog-storage-class", resource.storage_class),
        ("x-goog-time-created", resource.time_created if is_patched else None),
    )
    headers = [(name, value) for name, value in fields if value]
    if resource.metadata:
        # The user's names keep their case, which matters on GCS.
        headers += [(USER_METADATA + n, value or "") for n, value in resource.metadata.items()]
    generation = str(int(resource.generation))
    return ObjectInfo(
        int(resource.size),
        generation,
        quoted_etag(resource.etag or "") or f'"{generation}"',
        seconds_from_iso_date(resource.updated or ""),
        _checksums(resource.crc32c, resource.md5_hash),
        shared_headers(tuple(headers)),
    )
