"""The headers and parameters of each write that go on to the origin. No I/O."""

from collections.abc import Collection
from urllib.parse import quote

from cacheproxy._daemon.server.headers import CONTENT_HEADERS
from cacheproxy._daemon.server.requests import StoreRequest, parse_query
from cacheproxy._daemon.server.s3.payload import CHECKSUM_HEADERS, FRAMING_HEADERS, stored_encoding
from cacheproxy._daemon.server.s3.requests import CUSTOMER_KEY, EXPECTED_OWNER, object_url
from cacheproxy._daemon.server.statuses import not_implemented
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import ObjectUrl, percent_decode, shown

COPY_SOURCE = "x-amz-copy-source"

_METADATA = "x-amz-meta-"
_ACL = "x-amz-acl"
# --allow-write lends the right to write, not the right to publish.
_PRIVATE_ACLS = ("private", "bucket-owner-read", "bucket-owner-full-control")

_CONDITIONS = frozenset({"if-match", "if-none-match"})
_CHOICE_OF_CHECKSUM = frozenset({"x-amz-checksum-algorithm", "x-amz-checksum-type"})
_NEW_OBJECT = CUSTOMER_KEY | {
    *CONTENT_HEADERS,
    _ACL,
    "x-amz-object-lock-legal-hold",
    "x-amz-object-lock-mode",
    "x-amz-object-lock-retain-until-date",
    "x-amz-server-side-encryption",
    "x-amz-server-side-encryption-aws-kms-key-id",
    "x-amz-server-side-encryption-bucket-key-enabled",
    "x-amz-server-side-encryption-context",
    "x-amz-storage-class",
    "x-amz-tagging",
    "x-amz-website-redirect-location",
}
_SOURCE = frozenset(
    {
        COPY_SOURCE,
        "x-amz-source-expected-bucket-owner",
        *(name.replace("x-amz", COPY_SOURCE) for name in CUSTOMER_KEY),
        *(f"{COPY_SOURCE}-{name}" for name in _CONDITIONS),
        f"{COPY_SOURCE}-if-modified-since",
        f"{COPY_SOURCE}-if-unmodified-since",
    }
)
_DIRECTIVES = frozenset({"x-amz-metadata-directive", "x-amz-tagging-directive"})

PUT = _NEW_OBJECT | _CONDITIONS | CHECKSUM_HEADERS | _CHOICE_OF_CHECKSUM
COPY = _NEW_OBJECT | _CONDITIONS | _SOURCE | _DIRECTIVES | _CHOICE_OF_CHECKSUM
DELETE = frozenset({"if-match"})
START_UPLOAD = _NEW_OBJECT | _CHOICE_OF_CHECKSUM | {"x-amz-sdk-checksum-algorithm"}
PUT_PART = CUSTOMER_KEY | CHECKSUM_HEADERS | _CHOICE_OF_CHECKSUM
COPY_PART = CUSTOMER_KEY | _SOURCE | {f"{COPY_SOURCE}-range"}
# Here the checksums are those of the whole object, and Content-MD5 alone is the body's.
COMPLETE = (PUT_PART | _CONDITIONS | {"x-amz-mp-object-size"}) - {"content-md5"}


def passed_headers(
    request: StoreRequest, names: Collection[str] = (), parameters: Collection[str] = ()
) -> dict[str, str]:
    """Refuse the request unless it keeps to these names, and give the headers to send on."""
    names = {EXPECTED_OWNER, *names}
    # Some clients repeat the object's description on each request of an upload. S3 ignores it.
    metadata = {name for name in request.amz if name.startswith(_METADATA)}
    request.allow(parameters, names | metadata | FRAMING_HEADERS)
    headers = request.headers(names | metadata if _ACL in names else names)
    if headers.get(_ACL, "private") not in _PRIVATE_ACLS:
        raise not_implemented(f"the ACL {shown(headers[_ACL], 40)}, which shares an object")
    if encoding := stored_encoding(headers.pop("content-encoding", "")):
        headers["content-encoding"] = encoding
    return headers


def take_source(headers: dict[str, str]) -> ObjectUrl:
    """The object to copy. Its header is written anew, so the origin reads the same one in it."""
    path, _, raw_query = headers[COPY_SOURCE].partition("?")
    bucket, _, key = percent_decode(path).removeprefix("/").partition("/")
    query = parse_query(raw_query)
    version_id = query.pop("versionId", None)
    if not key or query:
        raise InvalidRequestError(
            f"{shown(headers[COPY_SOURCE])} names no object: write bucket/key, percent-encoded"
        )
    source = object_url(bucket, key)
    version = "" if version_id is None else f"?versionId={quote(version_id, safe='')}"
    headers[COPY_SOURCE] = f"/{bucket}/{quote(key)}{version}"
    return source
