"""What an S3 request names and asks for, and which of its headers go on to the origin. No I/O."""

from collections.abc import Collection
from urllib.parse import quote

from aiohttp import hdrs, web

from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.headers import CONTENT_HEADERS
from cacheproxy._daemon.server.requests import StoreRequest, endpoint_path, parse_query
from cacheproxy._daemon.server.s3.payload import CHECKSUM_HEADERS, FRAMING_HEADERS, stored_encoding
from cacheproxy._daemon.server.statuses import S3Error, not_implemented
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.limits import MAX_KEY_BYTES
from cacheproxy._protocol.urls import ObjectUrl, make_url, percent_decode, shown

CUSTOMER_KEY = frozenset(
    f"x-amz-server-side-encryption-customer-{part}" for part in ("algorithm", "key", "key-md5")
)
EXPECTED_OWNER = "x-amz-expected-bucket-owner"
COPY_SOURCE = "x-amz-copy-source"

# These are about the client's own signature or software, and end here.
_FOR_US = frozenset(
    {
        "x-amz-algorithm",
        "x-amz-api-version",
        "x-amz-content-sha256",
        "x-amz-credential",
        "x-amz-date",
        "x-amz-expires",
        "x-amz-region-set",
        # Who pays is the daemon's setting.
        "x-amz-request-payer",
        "x-amz-security-token",
        "x-amz-signature",
        "x-amz-signedheaders",
        "x-amz-te",
        "x-amz-user-agent",
    }
)
_IGNORED_PARAMETERS = frozenset({"x-id", "AWSAccessKeyId", "Signature", "Expires"})

_METADATA = "x-amz-meta-"
_ACL = "x-amz-acl"
# --allow-write lends the right to write, not the right to publish.
_PRIVATE_ACLS = ("private", "bucket-owner-read", "bucket-owner-full-control")

_CONDITIONS = frozenset({"if-match", "if-none-match"})
READ_CONDITIONS = _CONDITIONS | {"if-modified-since", "if-unmodified-since"}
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
        *(f"{COPY_SOURCE}-{name}" for name in READ_CONDITIONS),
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


def parse_request(context: Context, http: web.BaseRequest) -> StoreRequest:
    path, _, raw_query = http.raw_path.partition("?")
    amz: dict[str, str] = {}
    for spelled, value in http.headers.items():
        name = spelled.lower()
        if name.startswith("x-amz-") and name not in _FOR_US:
            amz[name] = f"{amz[name]},{value}" if name in amz else value
    query = {}
    for spelled, value in parse_query(raw_query).items():
        name = spelled.lower()
        if not name.startswith("x-amz-"):
            if spelled not in _IGNORED_PARAMETERS:
                query[spelled] = value
        elif name not in _FOR_US:
            amz[name] = value
    url = _url_at(endpoint_path(path), http.headers.get(hdrs.HOST, ""))
    return StoreRequest(context, http, url, query, amz)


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


def object_url(bucket: str, key: str) -> ObjectUrl:
    """``make_url``, with S3's own code for each fault."""
    try:
        return make_url("s3", bucket, key)
    except InvalidRequestError as error:
        is_long = len(key.encode("utf-8", "replace")) > MAX_KEY_BYTES
        code = "KeyTooLongError" if is_long else "InvalidBucketName"
        raise S3Error(400, code, str(error)) from None


def _url_at(rest: str, host: str) -> ObjectUrl:
    # A client that is given http://localhost:8471 may put the bucket in front of the host.
    bucket = host.partition(":")[0].rpartition(".localhost")
    if bucket[0] and not bucket[2]:
        return object_url(bucket[0], rest)
    if not rest:
        raise not_implemented("ListBuckets")
    name, _, key = rest.partition("/")
    return object_url(name, key)
