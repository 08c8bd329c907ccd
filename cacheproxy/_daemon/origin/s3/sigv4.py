"""AWS Signature Version 4 for S3, for requests that are in canonical form already.

botocore's signer parses and encodes the URL again and derives the key for each request. A test
holds that this one gives the same signature.
"""

import hmac
import time
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256

EMPTY_PAYLOAD = sha256().hexdigest()
UNSIGNED_PAYLOAD = "UNSIGNED-PAYLOAD"


@dataclass(frozen=True, slots=True)
class AwsKeys:
    access_key: str
    secret_key: str = field(repr=False)
    token: str | None = field(default=None, repr=False)


def sign(
    keys: AwsKeys,
    region: str,
    method: str,
    path: str,
    query: str,
    headers: dict[str, str],
    payload_sha256: str,
    now: float,
) -> None:
    """Sign all of ``headers``, and add the signature to them.

    Their names are in lower case, ``host`` among them. ``path`` and ``query`` are encoded, and
    the query is sorted by name.
    """
    stamp, scope, keyed = _for_second(keys.secret_key, region, int(now))
    headers["x-amz-date"] = stamp
    headers["x-amz-content-sha256"] = payload_sha256
    if keys.token:
        headers["x-amz-security-token"] = keys.token
    names = sorted(headers)
    lines = "".join([f"{name}:{_trimmed(headers[name])}\n" for name in names])
    signed_names = ";".join(names)
    request = f"{method}\n{path}\n{query}\n{lines}\n{signed_names}\n{payload_sha256}"
    signature = keyed.copy()
    signature.update(sha256(request.encode()).hexdigest().encode())
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, "
        f"SignedHeaders={signed_names}, Signature={signature.hexdigest()}"
    )


@lru_cache(maxsize=16)
def signing_key(secret: bytes, scope: str) -> bytes:
    key = b"AWS4" + secret
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key


def _trimmed(value: str) -> str:
    return " ".join(value.split()) if " " in value or "\t" in value else value


@lru_cache(maxsize=16)
def _for_second(secret_key: str, region: str, second: int) -> tuple[str, str, hmac.HMAC]:
    """The time stamp, the scope, and an HMAC that lacks only the hash of the request."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
    scope = f"{stamp[:8]}/{region}/s3/aws4_request"
    key = signing_key(secret_key.encode(), scope)
    return stamp, scope, hmac.new(key, f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n".encode(), "sha256")
