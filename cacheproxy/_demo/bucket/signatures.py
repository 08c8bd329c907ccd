"""Signature Version 4 as S3 checks it. It shares no code with the signer that it judges."""

import functools
import hmac
import re
from collections.abc import Iterable, Mapping
from hashlib import sha256
from urllib.parse import quote, unquote_to_bytes

from aiohttp.web import BaseRequest

from cacheproxy._demo.bucket.answers import RefusalError, path_and_query

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=[^/]+/(\d{8}/[^/]+/s3/aws4_request), ?"
    r"SignedHeaders=([^,]+), ?Signature=(\w+)"
)


def check_signature(request: BaseRequest, secret_key: str) -> None:
    """Refuse a request unless its Authorization header was made for it, with this key."""
    parsed = _AUTHORIZATION.fullmatch(request.headers["Authorization"])
    if parsed is None:
        raise RefusalError(400, "AuthorizationHeaderMalformed", "It is not Signature Version 4.")
    scope, names, given = parsed.groups()
    signed = {name: ",".join(request.headers.getall(name, ())) for name in names.split(";")}
    if not signed.keys() >= {"host", "x-amz-date", "x-amz-content-sha256"}:
        raise RefusalError(403, message="A header that must be signed is not.")
    path, query = path_and_query(request)
    if given != signature(secret_key, scope, request.method, path, query.items(), signed):
        raise RefusalError(403, "SignatureDoesNotMatch", "The signature does not fit the request.")


def signature(
    secret_key: str,
    scope: str,
    method: str,
    path: str,
    query: Iterable[tuple[str, str]],
    headers: Mapping[str, str],
) -> str:
    """Of a path as it is sent, a decoded query, and headers in order of their lower-case names."""
    pairs = sorted((quote(name, safe=""), quote(value, safe="")) for name, value in query)
    request = (
        method,
        quote(unquote_to_bytes(path)),
        "&".join(map("=".join, pairs)),
        "".join([f"{name}:{' '.join(value.split())}\n" for name, value in headers.items()]),
        ";".join(headers),
        headers["x-amz-content-sha256"],
    )
    digest = sha256("\n".join(request).encode(errors="surrogateescape")).hexdigest()
    text = f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{scope}\n{digest}"
    keyed = _keyed(secret_key, scope).copy()
    keyed.update(text.encode(errors="surrogateescape"))
    return keyed.hexdigest()


@functools.lru_cache(maxsize=8)
def _keyed(secret_key: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(errors="surrogateescape"), "sha256")
    return hmac.new(key, digestmod="sha256")
