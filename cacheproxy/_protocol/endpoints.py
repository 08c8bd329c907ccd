"""Whether two endpoint URLs name the same store. It asks no server and no resolver."""

import ipaddress
import re
from urllib.parse import urlsplit

from cacheproxy._protocol.access import DEFAULT_ENDPOINTS
from cacheproxy._protocol.urls import shown

# GovCloud and China have buckets of their own, so their hosts are other stores.
_AWS_HOST = re.compile(r"s3(-fips)?(\.dualstack)?([.-](?!us-gov-)[a-z-]+-\d+)?\.amazonaws\.com")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def is_same_store(one: str, other: str) -> bool:
    return _normalised(one) == _normalised(other)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def shown_endpoint(endpoint: str) -> str:
    """For a message. What comes before an "@" may be a password."""
    return shown(re.sub(r"(?s)^(\w+://)?.*@", r"\1", endpoint))


def _normalised(endpoint: str) -> str:
    text = endpoint.strip()
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    except ValueError:
        return text
    # Google's clients disagree on whether an endpoint includes this.
    path = url.path.rstrip("/").removesuffix("/storage/v1")
    if port in (80, 443) and not path:
        if _AWS_HOST.fullmatch(host):
            return DEFAULT_ENDPOINTS["s3"]
        if host in ("storage.googleapis.com", "www.googleapis.com"):
            return DEFAULT_ENDPOINTS["gs"]
    return f"{'localhost' if host in _LOOPBACK else host}:{port}{path}"
