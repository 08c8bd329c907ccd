"""S3's headers and XML, read directly: botocore's general parser would stall the loop."""

import asyncio
import re
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from cacheproxy._daemon.model import ListedObject, ListPage, ObjectInfo
from cacheproxy._daemon.origin.metadata import (
    quoted_etag,
    seconds_from_http_date,
    seconds_from_iso_date,
    shared_headers,
)
from cacheproxy._daemon.origin.refusals import Refusal, size_in_refusal, unintelligible
from cacheproxy._daemon.origin.response import Response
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


def parse_document(body: bytes, root_name: str, url: ObjectUrl) -> ElementTree.Element:
    """A short answer's XML, with the namespace taken off every name."""
    try:
        root = ElementTree.fromstring(PREAMBLE.sub(b"", body, count=1))
    except _MALFORMED:
        root = ElementTree.Element("")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    if root.tag not in (root_name, "Error"):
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
    region = fields.get("Region") or response.headers.get("x-amz-bucket-region", "")
    size = size_in_refusal(response, fields.get("ActualObjectSize", ""))
    return Refusal(response.status, code, fields.get("Message", ""), size), region


def with_late_status(code: str, message: str) -> Refusal:
    return Refusal(_LATE_STATUSES.get(code, 500), code, message)


def broke_off(url: ObjectUrl) -> OriginUnavailableError:
    return OriginUnavailableError(
        f"the origin broke off before it said how the write to {shown(str(url))} ended: "
        "write it again"
    )


async def parse_page(body: bytes, url: ObjectUrl) -> ListPage:
    """A full page takes some milliseconds, so the loop gets a turn after each slice."""
    parser, body = ElementTree.XMLParser(), body.lstrip()
    try:
        for start in range(0, len(body), _XML_SLICE_BYTES):
            parser.feed(body[start : start + _XML_SLICE_BYTES])
            await asyncio.sleep(0)
        return _parse_page(parser.close())
    except _MALFORMED:
        raise unintelligible(url, "something other than a ListObjectsV2 page") from None


def _parse_page(root: ElementTree.Element) -> ListPage:
    if not root.tag.endswith("ListBucketResult"):
        raise ValueError
    space = root.tag.removesuffix("ListBucketResult")
    key_tag, size_tag, etag_tag = f"{space}Key", f"{space}Size", f"{space}ETag"
    date_tag, class_tag = f"{space}LastModified", f"{space}StorageClass"
    # A server that ignores encoding-type does not repeat it.
    is_encoded = root.findtext(f"{space}EncodingType") == "url"

    def decoded(text: str | None) -> str:
        if not text:
            raise ValueError
        if is_encoded and ("%" in text or "+" in text):
            return unquote_plus(text, errors="strict")
        return text

    objects = []
    for entry in root.findall(f"{space}Contents"):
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
        objects.append(ListedObject(decoded(entry.findtext(key_tag)), info))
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
