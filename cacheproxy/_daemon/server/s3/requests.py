"""What an S3 request names and asks for. No I/O."""

from aiohttp import hdrs, web

from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.requests import StoreRequest, endpoint_path, parse_query
from cacheproxy._daemon.server.statuses import S3Error, not_implemented
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.limits import MAX_KEY_BYTES
from cacheproxy._protocol.urls import ObjectUrl, make_url

CUSTOMER_KEY = frozenset(
    f"x-amz-server-side-encryption-customer-{part}" for part in ("algorithm", "key", "key-md5")
)
EXPECTED_OWNER = "x-amz-expected-bucket-owner"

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
    return StoreRequest(context.service, context.bodies, http, url, query, amz)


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
