"""The names of origins and identities, in a daemon and in its status."""

from collections.abc import Container, Mapping
from typing import Any

DEFAULT_ENDPOINTS = {"s3": "https://s3.amazonaws.com", "gs": "https://storage.googleapis.com"}

ANONYMOUS = "anonymous"
# The environment names none, so it is the user's default login or the machine's role.
DEFAULT_IDENTITY = "default credentials"


def origin_name(names: Container[str], url: str) -> str:
    """The URL's bucket, as ``s3://bucket``, if that has settings of its own. Else its store."""
    bucket = url[: url.find("/", len("s3://"))]
    return bucket if bucket in names else url[:2]


def access_of(status: Mapping[str, Any], name: str) -> Any:
    """What a status says of the origin of a store, or of a bucket such as ``s3://bucket``."""
    return status["access"].get("buckets", {}).get(name) or status["access"][name[:2]]
