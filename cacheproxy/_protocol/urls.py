"""Object URLs, ``s3://bucket/key`` and ``gs://bucket/key``, and their HTTP paths.

A key inside a URL is literal. Only an HTTP path is percent-encoded, and exactly once.
"""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.limits import MAX_KEY_BYTES

STORES = ("s3", "gs")

# Wide enough for legacy S3 names and for GCS, and nothing that could alter a host name or path.
_BUCKET = re.compile(r"(?!.*\.\.)[A-Za-z0-9](?:[A-Za-z0-9._-]{0,253}[A-Za-z0-9])?")
# Most URLs are plainly sound, which one match shows more cheaply than parsing.
_PLAIN_URL = re.compile(
    rf"(?:s3|gs)://[a-z0-9][a-z0-9_-]{{0,61}}[a-z0-9]/[ -~]{{1,{MAX_KEY_BYTES}}}"
)
_SUFFIX = re.compile(r"(?:\.[\w+-]{1,20}){1,3}\Z", re.ASCII)


class ObjectUrl(NamedTuple):
    """An object, or with a partial or empty key, a prefix."""

    store: str
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"{self.store}://{self.bucket}/{self.key}"


def bucket_of(url: ObjectUrl) -> str:
    """As in ``s3://bucket``, with no slash at the end."""
    return f"{url.store}://{url.bucket}"


def shown(text: str, limit: int = 200) -> str:
    """A user's text for a message or log: quoted, shortened, with control characters escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def printable(text: str) -> str:
    """With line breaks and terminal controls escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def make_url(store: str, bucket: str, key: str) -> ObjectUrl:
    """Check the parts of a URL. The key may be empty."""
    if not _BUCKET.fullmatch(bucket):
        if bucket.startswith("arn:"):
            raise InvalidRequestError(
                f"{shown(bucket)} is an ARN, which is not supported: name the bucket, or the "
                "alias of the access point"
            )
        raise InvalidRequestError(
            f"{shown(bucket)} is not a bucket name: use letters, digits, '.', '-' and '_', "
            "with a letter or digit at each end"
        )
    try:
        key_bytes = len(key) if key.isascii() else len(key.encode())
    except UnicodeEncodeError:
        raise InvalidRequestError(f"the key {shown(key)} is not valid UTF-8") from None
    if key_bytes > MAX_KEY_BYTES:
        raise InvalidRequestError(
            f"the key {shown(key, 60)} has {key_bytes} bytes, and the limit is {MAX_KEY_BYTES}"
        )
    return ObjectUrl(store, bucket, key)


def parse_prefix(text: str) -> ObjectUrl:
    """Parse a URL whose key may be partial or empty."""
    store, separator, rest = text.partition("://")
    if not separator or store not in STORES:
        raise InvalidRequestError(
            f"{shown(text)} is not an object URL: write s3://bucket/key or gs://bucket/key"
        )
    bucket, _, key = rest.partition("/")
    return make_url(store, bucket, key)


def parse_url(text: str) -> ObjectUrl:
    """Parse the URL of one object."""
    url = parse_prefix(text)
    if not url.key:
        raise InvalidRequestError(f"{shown(text)} names a bucket, not an object: add a key")
    return url


def check_url(text: str) -> None:
    """Raise what ``parse_url`` would."""
    if not _PLAIN_URL.fullmatch(text):
        parse_url(text)


def percent_decode(text: str) -> str:
    """Decode once, as strict UTF-8. A plus stays a plus."""
    if "%" not in text and text.isascii():
        return text
    try:
        return unquote_to_bytes(text.encode("utf-8", "surrogateescape")).decode()
    except UnicodeError:
        raise InvalidRequestError(
            f"{shown(text)} does not decode to UTF-8: percent-encode the key's UTF-8 bytes"
        ) from None


def url_from_path(raw_path: str) -> ObjectUrl:
    """The object at an HTTP path such as ``/s3/bucket/a%20b?ignored``."""
    store, _, rest = percent_decode(raw_path.partition("?")[0])[1:].partition("/")
    return parse_url(f"{store}://{rest}")


def path_of(url: ObjectUrl) -> str:
    """The HTTP path at which the daemon serves ``url``."""
    return f"/{url.store}/{url.bucket}/{quote(url.key)}"


def plain_suffix(url: str) -> str:
    """All of a key that may reach a local file's name."""
    suffix = _SUFFIX.search(url.rpartition("/")[2])
    return suffix[0] if suffix else ""
