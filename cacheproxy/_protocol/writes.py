"""What both ends of a write agree on."""

import re

from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown

# Of one request: a whole object, or a part.
MAX_BODY_BYTES = 5 * 2**30
MAX_PARTS = 10_000
METADATA_PREFIXES = {"s3": "x-amz-meta-", "gs": "x-goog-meta-"}
# What is stored with an object, beside user metadata.
CONTENT_HEADERS = (
    "content-type",
    "content-encoding",
    "content-language",
    "content-disposition",
    "cache-control",
)

_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]{1,256}")
_VALUE = re.compile(r"[ -~]{0,4096}")


def check_header(name: str, value: object) -> str:
    """``value``, which with its name must come back from every store as it went in."""
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"{shown(name)} cannot name a header: use letters, digits, '-' and '_'"
        )
    if not isinstance(value, str) or not _VALUE.fullmatch(value):
        raise InvalidRequestError(
            f"{shown(str(value))} cannot be the value of {name}: use a str of up to 4,096 "
            "printable ASCII characters, and percent-encode any others"
        )
    return value
