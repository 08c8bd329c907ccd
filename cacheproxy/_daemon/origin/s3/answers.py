"""S3's headers and XML, read directly: botocore's general parser would stall the loop."""

import asyncio
import re
from collections.abc import Callable
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from cacheproxy._daemon.model import ListedObject, ListPage, ObjectInfo
from cacheproxy._daemon.origin.answer import Response
from cacheproxy._daemon.origin.metadata import (
    quoted_etag,
    seconds_from_http_date,
    seconds_from_iso_date,
    shared_headers,
)
from cacheproxy._daemon.origin.refusals import Refusal, size_in_refusal, unintelligible
from cacheproxy._protocol.errors import OriginUnavailableError
from cacheproxy._protocol.urls import ObjectUrl, shown

# LookupError is for an unknown encoding.
_MALFORMED = (ElementTree.ParseError, ValueError, LookupError)
# While S3 works on a copy it sends blanks, before or after the declaration.
PREAMBLE = re.compile(rb"(?>(?:\s+|<\?xml[^>]*>)*)")
_XML_SLICE_BYTES = 64 * 1024
_OBJECT_HEADERS = frozenset(
    {
        "cache-control",
        "content-disposition",
        "content-encoding",
        "content-language",
        "content-type",
        "expires",
        "x-amz-missing-meta",
        "x-amz-server-side-encryption",
        "x-amz-server-side-encryption-aws-kms-key-id",
        "x-amz-server-side-encryption-bucket-key-enabled",
        "x-amz-storage-class",
        "x-amz-tagging-count",
        "x-amz-version-id",
        "x-amz-website-redirect-location",
    }
)
_CHECKSUM_HEADERS = {
    f"x-amz-checksum-{algorithm}": algorithm
    for algorithm in ("crc32c", "crc32", "crc64nvme", "md5", "sha1", "sha256")
}
_PASSED_HEADERS = _OBJECT_HEADERS | {"content-range", "etag", "last-modified"}
# About the daemon's own request, not about the object.
_OWN_HEADERS = frozenset({"x-amz-id-2", "x-amz-request-id", "x-amz-request-charged"})
_REFUSAL_HEADERS = ("x-amz-request-id", "x-amz-delete-marker", "x-amz-version-id", "Last-Modified")
# The status that an error would have had, had it not come inside a 200. Any other is a 500.
_LATE_STATUSES = {
    "BadDigest": 400,
    "EntityTooSmall": 400,
    "InvalidPart": 400,
    "InvalidPartOrder": 400,
    "InvalidRequest": 400,
    "AccessDenied": 403,
    "NoSuchKey": 404,
    "NoSuchUpload": 404,
    "ConditionalRequestConflict": 409,
    "PreconditionFailed": 412,
    "SlowDown": 503,
}


def passed_headers(response: Response) -> list[tuple[str, str]]:
    """The headers that describe the object, or what a write did to it."""
    return [
        (spelled if name in _PASSED_HEADERS and not name.startswith("x-") else name, value)
        for spelled, value in response.headers.items()
        if (name := spelled.lower()) in _PASSED_HEADERS
        or (name.startswith("x-amz-") and name not in _OWN_HEADERS)
    ]


async def parse_document(body: bytes, root_name: str, url: ObjectUrl) -> ElementTree.Element:
    """An answer's XML, or an Error, with the namespace taken off every name."""
    try:
        root = await _parse_in_slices(PREAMBLE.sub(b"", body, count=1))
    except _MALFORMED:
        root = ElementTree.Element("")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    # Servers spell the root of GetObjectAttributes in three ways.
    if root.tag != "Error" and not root.tag.lower().startswith(root_name.lower()):
        raise unintelligible(url, f"something other than a {root_name}")
    return root


def parse_info(response: Response, url: ObjectUrl, size: int, is_whole: bool) -> ObjectInfo:
    headers = response.headers
    etag = quoted_etag(headers.get("ETag", ""))
    if not etag:
        raise unintelligible(url, "no ETag, without which versions cannot be told apart")
    kept, checksums = [], []
    for spelled_name, value in headers.items():
        name = spelled_name.lower()
        if name in _OBJECT_HEADERS or name.startswith("x-amz-meta-"):
            kept.append((name, value))
        # With a range the checksum may be one part's. With "-N" it is one of N parts' checksums.
        elif name in _CHECKSUM_HEADERS and is_whole and "-" not in value and value.isascii():
            checksums.append((_CHECKSUM_HEADERS[name], value))
    if checksums and headers.get("x-amz-checksum-type") == "COMPOSITE":
        checksums.clear()
    modified_at = seconds_from_http_date(headers.get("Last-Modified", ""))
    return ObjectInfo(size, etag, etag, modified_at, tuple(checksums), shared_headers(tuple(kept)))


def parse_refusal(response: Response, body: bytes) -> tuple[Refusal, str]:
    """The refusal, and the region that it names for the bucket, if any."""
    try:
        root = ElementTree.fromstring(body.lstrip())
        fields = {child.tag.rpartition("}")[2]: child.text or "" for child in root}
    except _MALFORMED:
        fields = {}
    code = fields.get("Code") or response.headers.get("x-minio-error-code", "")
    if response.status == 405 and not code:
        code = "MethodNotAllowed"  # A HEAD of a delete marker.
    region = fields.get("Region") or response.headers.get("x-amz-bucket-region", "")
    size = size_in_refusal(response, fields.get("ActualObjectSize", ""))
    passed = tuple((n, response.headers[n]) for n in _REFUSAL_HEADERS if n in response.headers)
    return Refusal(response.status, code, fields.get("Message", ""), size, "", passed), region


def with_late_status(code: str, message: str) -> Refusal:
    return Refusal(_LATE_STATUSES.get(code, 500), code, message)


def broke_off(url: ObjectUrl) -> OriginUnavailableError:
    return OriginUnavailableError(
        f"the origin broke off before it said how the write to {shown(str(url))} ended: "
        "write it again"
    )


async def parse_page(body: bytes, url: ObjectUrl, with_owners: bool) -> ListPage:
    try:
        return _parse_page(await _parse_in_slices(body.lstrip()), with_owners)
    except _MALFORMED:
        raise unintelligible(url, "something other than a ListObjectsV2 page") from None


async def _parse_in_slices(body: bytes) -> ElementTree.Element:
    """A full page takes some milliseconds, so the loop gets a turn after each slice."""
    parser = ElementTree.XMLParser()
    for start in range(0, len(body), _XML_SLICE_BYTES):
        parser.feed(body[start : start + _XML_SLICE_BYTES])
        await asyncio.sleep(0)
    root: ElementTree.Element = parser.close()
    return root


def key_decoder(page: ElementTree.Element) -> Callable[[str | None], str]:
    """It raises ``ValueError`` for what is no key."""
    # A server that ignores encoding-type does not repeat it.
    is_encoded = page.findtext(f"{_space_of(page)}EncodingType") == "url"

    def decoded(text: str | None) -> str:
        if not text:
            raise ValueError
        if is_encoded and ("%" in text or "+" in text):
            return unquote_plus(text, errors="strict")
        return text

    return decoded


def parse_entries(
    page: ElementTree.Element, entries: list[ElementTree.Element], with_owners: bool = False
) -> list[ListedObject]:
    """Of a listing of objects or of versions. Raises ``ValueError``."""
    space, decoded = _space_of(page), key_decoder(page)
    key_tag, size_tag, etag_tag = f"{space}Key", f"{space}Size", f"{space}ETag"
    date_tag, class_tag = f"{space}LastModified", f"{space}StorageClass"
    objects = []
    for entry in entries:
        etag = quoted_etag(entry.findtext(etag_tag, ""))
        storage_class = entry.findtext(class_tag) or "STANDARD"
        info = ObjectInfo(
            int(entry.findtext(size_tag, "")),
            etag,
            etag,
            seconds_from_iso_date(entry.findtext(date_tag, "")),
            (),
            # A HEAD leaves the standard class out too.
            ()
            if storage_class == "STANDARD"
            else shared_headers((("x-amz-storage-class", storage_class),)),
            False,
        )
        owner = _fields(entry.find(f"{space}Owner")) if with_owners else ()
        objects.append(ListedObject(decoded(entry.findtext(key_tag)), info, owner))
    return objects


def _fields(element: ElementTree.Element | None) -> tuple[tuple[str, str], ...]:
    children = () if element is None else element
    return shared_headers(tuple((c.tag.rpartition("}")[2], c.text or "") for c in children))


def _space_of(element: ElementTree.Element) -> str:
    return element.tag[: element.tag.find("}") + 1]


def _parse_page(root: ElementTree.Element, with_owners: bool) -> ListPage:
    if not root.tag.endswith("ListBucketResult"):
        raise ValueError
    space, decoded = _space_of(root), key_decoder(root)
    objects = parse_entries(root, root.findall(f"{space}Contents"), with_owners)
    prefixes = [
        decoded(prefix.text)
        for group in root.findall(f"{space}CommonPrefixes")
        for prefix in group.findall(f"{space}Prefix")
    ]
    token = root.findtext(f"{space}NextContinuationToken") or None
    is_truncated = root.findtext(f"{space}IsTruncated", "").strip().lower()
    if is_truncated == "true" and token is None:
        # To stop here would pass a part of the listing off as all of it.
        raise ValueError
    return ListPage(objects, prefixes, None if is_truncated == "false" else token)
