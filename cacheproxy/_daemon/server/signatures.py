"""Proof that a client has the daemon's token: as a bearer token, or as the secret of an AWS
Signature Version 4. No refusal repeats anything that the client sent."""

import hmac
import re
import time
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from aiohttp import hdrs, web

from cacheproxy._daemon.origin.s3.sigv4 import EMPTY_PAYLOAD, UNSIGNED_PAYLOAD, signing_key
from cacheproxy._daemon.server.statuses import SignatureError, UnauthenticatedError

_ALGORITHM = "AWS4-HMAC-SHA256"
_AUTHORIZATION = re.compile(
    rf"{_ALGORITHM} +Credential=([^,]+), *SignedHeaders=([^,]+), *Signature=(\w+)", re.ASCII
)
_SCOPE = re.compile(r".*/(([0-9]{8})/[\w.-]{0,64}/s3/aws4_request)", re.ASCII)
_STAMP = re.compile(r"[0-9]{8}T[0-9]{6}Z")
# S3's own limits.
_MAX_SKEW_S = 15 * 60
_MAX_PRESIGNED_S = 7 * 86_400
_CURE = "sign with any access key id, and the text of the daemon's --token-file as the secret key"


class _Claim(NamedTuple):
    credential: str
    signed_names: str
    signature: str
    stamp: str
    lifetime_s: int
    payload_sha256: str


def check_bearer(request: web.BaseRequest, token: bytes) -> None:
    if not _has_bearer(request, token):
        raise UnauthenticatedError(
            "this daemon needs its token, the text of its --token-file: set CACHEPROXY_TOKEN_FILE, "
            "or send it after `Authorization: Bearer`"
        )


def check_signature(request: web.BaseRequest, token: bytes) -> None:
    """Take a signed header, a presigned URL, or a bearer token.

    The signature covers the hash that the client states for the body. The front checks the body.
    """
    if _has_bearer(request, token):
        return
    path, _, query = request.raw_path.partition("?")
    pairs = [_canonical_pair(pair) for pair in query.split("&") if pair]
    claim = _claim_in_header(request) or _claim_in_query(dict(pairs))
    scope = _SCOPE.fullmatch(claim.credential)
    if scope is None or not _STAMP.fullmatch(claim.stamp) or scope[2] != claim.stamp[:8]:
        raise _malformed()
    _check_time(claim)

    canonical_query = "&".join(f"{n}={v}" for n, v in sorted(pairs) if n != "X-Amz-Signature")
    rest = "\n".join(
        (canonical_query, _header_lines(request, claim), claim.signed_names, claim.payload_sha256)
    )
    key = signing_key(token, scope[1])
    # Some clients sign the path as they send it, and some its canonical form. Both name one key.
    for signed_path in dict.fromkeys((path, quote(unquote_to_bytes(_raw(path))))):
        digest = sha256(_raw(f"{request.method}\n{signed_path}\n{rest}")).hexdigest()
        text = f"{_ALGORITHM}\n{claim.stamp}\n{scope[1]}\n{digest}".encode()
        if hmac.compare_digest(hmac.digest(key, text, "sha256").hex(), claim.signature):
            return
    raise SignatureError(f"the signature does not match: {_CURE}", "SignatureDoesNotMatch")


def _has_bearer(request: web.BaseRequest, token: bytes) -> bool:
    scheme, _, given = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(_raw(given.strip()), token)


def _claim_in_header(request: web.BaseRequest) -> _Claim | None:
    headers = request.headers
    if (authorization := headers.get(hdrs.AUTHORIZATION)) is None:
        return None
    if (found := _AUTHORIZATION.fullmatch(authorization.strip())) is None:
        raise _malformed()
    payload_sha256 = headers.get("X-Amz-Content-Sha256")
    if payload_sha256 is None and request.body_exists:
        raise SignatureError("a signed request with a body must send x-amz-content-sha256")
    stamp = headers.get("X-Amz-Date", "")
    return _Claim(found[1], found[2], found[3], stamp, _MAX_SKEW_S, payload_sha256 or EMPTY_PAYLOAD)


def _claim_in_query(query: dict[str, str]) -> _Claim:
    if query.get("X-Amz-Algorithm") != _ALGORITHM:
        raise SignatureError(f"this daemon needs Signature Version 4: {_CURE}")
    lifetime = query.get("X-Amz-Expires", "")
    if not re.fullmatch(r"[0-9]{1,6}", lifetime) or int(lifetime) > _MAX_PRESIGNED_S:
        raise SignatureError("a presigned URL may last a week at most: sign it for less")
    credential, signed_names, signature, stamp = (
        query.get(f"X-Amz-{name}", "").replace("%2F", "/").replace("%3B", ";")
        for name in ("Credential", "SignedHeaders", "Signature", "Date")
    )
    return _Claim(credential, signed_names, signature, stamp, int(lifetime), UNSIGNED_PAYLOAD)


def _check_time(claim: _Claim) -> None:
    try:
        age_s = time.time() - datetime.fromisoformat(claim.stamp).timestamp()
    except ValueError:
        raise _malformed() from None
    if not -_MAX_SKEW_S <= age_s <= claim.lifetime_s:
        raise SignatureError(
            "the signature has expired, or is dated in the future: check the client's clock, "
            "and sign again",
            "RequestTimeTooSkewed",
        )


def _header_lines(request: web.BaseRequest, claim: _Claim) -> str:
    headers = request.headers
    names = claim.signed_names.split(";")
    # Else a URL signed for one upload could be sent with x-amz-copy-source, and read any object.
    needed = {"host", *(name for name in map(str.lower, headers) if name.startswith("x-amz-"))}
    if needed.difference(names, ("x-amz-content-sha256",)):
        raise SignatureError("the signature must cover Host and every x-amz-* header: sign them")
    if len(set(names)) < len(names):
        raise _malformed()
    return "".join(
        f"{name}:{','.join(' '.join(value.split()) for value in headers.getall(name, ()))}\n"
        for name in names
    )


def _canonical_pair(pair: str) -> tuple[str, str]:
    name, _, value = _raw(pair.replace("+", " ")).partition(b"=")
    return quote(unquote_to_bytes(name), safe=""), quote(unquote_to_bytes(value), safe="")


def _malformed() -> SignatureError:
    return SignatureError(
        f"the request is not signed with Signature Version 4 for s3: {_CURE}",
        "AuthorizationHeaderMalformed",
    )


def _raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
