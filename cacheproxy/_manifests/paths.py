"""What looks like a path, and the URL that a path stands for."""

import itertools
import math
import re
from enum import IntEnum

from cacheproxy._protocol.braces import BRACES, MAX_MEMBERS, groups_of, too_many
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import check_url, parse_prefix, percent_decode, shown

RANGE = re.compile(r"\{(?:\d+\.\.\d+|[a-zA-Z]\.\.[a-zA-Z])(?:\.\.\d+)?\}")
# What a key may hold, but may also be a pattern, a separator or an escape: a group for each.
ODD = re.compile(rf"(?=[{{ +%])(?:({RANGE.pattern})|({BRACES.pattern})|( )|(\+)|(%))")

_STORE_OF = {"s3": "s3", "s3a": "s3", "s3n": "s3", "gs": "gs", "gcs": "gs"}
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]{1,15})://")
_DRIVE = re.compile(r"[A-Za-z]:[\\/]")
# One letter at least, so that 1.25 and 01.02.2024 are no file names; and 1.5e3 is none either.
_EXTENSION = re.compile(r"\.(?![0-9]+[eE][0-9]+\Z)[0-9]?[A-Za-z][A-Za-z0-9]{0,9}\Z")
_DATE = re.compile(r"\d{1,4}/\d{1,2}/\d{1,4}(?![\w/])")
# The bucket is in the host's name, or else first in the path.
_ADDRESS = re.compile(
    r"https?://(?:(?P<bucket>[\w.-]{1,222})\.)?"
    r"(?:(?P<s3>s3(?:[.-](?!website|accesspoint|object|outposts)[a-z0-9-]+){0,2}"
    r"\.amazonaws\.com(?:\.cn)?)|storage\.googleapis\.com|storage\.cloud\.google\.com)"
    r"/(?!(?:download/)?storage/v1/b/)(?P<path>[^?]*)(?:\?(?P<query>.*))?",
    re.IGNORECASE,
)
_VERSION = re.compile(r"(?:^|&)(versionId|generation)=")
_ABSENT = {"n/a", "#n/a"}


class Likeness(IntEnum):
    """How much a cell looks like an object's path."""

    NONE = 0
    SLASHED = 1
    FILE_NAME = 2
    URL = 3


def likeness(cell: object) -> Likeness:
    if not isinstance(cell, str):
        return Likeness.NONE
    if scheme := _SCHEME.match(cell):
        return Likeness.URL if scheme[1].lower() in _STORE_OF else Likeness.SLASHED
    if has_extension(cell):
        return Likeness.FILE_NAME
    if ("/" in cell or "\\" in cell) and not _DATE.search(cell) and cell.lower() not in _ABSENT:
        return Likeness.SLASHED
    return Likeness.NONE


def has_extension(cell: str) -> bool:
    return _EXTENSION.search(cell[-16:]) is not None


def as_url(text: str) -> str | None:
    """``text`` with its scheme in our spelling, or None if it is no bucket URL."""
    scheme = _SCHEME.match(text)
    store = scheme and _STORE_OF.get(scheme[1].lower())
    return f"{store}://{text[scheme.end() :]}" if scheme and store else None


def as_folder(base: str) -> str:
    """A base URL, checked, with its closing slash."""
    url = str(parse_prefix(as_url(base) or base))
    return url if url.endswith("/") else f"{url}/"


def count_members(pattern: str) -> int:
    """How many paths the braces stand for."""
    count = math.prod(group.size for group in groups_of(tuple(pattern)))
    if count > MAX_MEMBERS:
        raise too_many(MAX_MEMBERS, "members")
    return count


def expand(pattern: str) -> list[str]:
    members = (map(group.member, range(group.size)) for group in groups_of(tuple(pattern)))
    return ["".join(parts) for parts in itertools.product(*members)]


def resolve(path: str, folder: str | None, *, url_decode: bool = False) -> str:
    """A URL is literal. Any other path lies under ``folder``, even one that starts with ``/``."""
    if address := _ADDRESS.fullmatch(path):
        url = _at_address(address)
    else:
        path = _url_decoded(path) if url_decode else path
        url = path if path.startswith(("s3://", "gs://")) else as_url(path) or _joined(folder, path)
    check_url(url)
    return url


def _url_decoded(text: str) -> str:
    return percent_decode(text.replace("+", " "))


def _at_address(address: re.Match[str]) -> str:
    """The object at one of the stores' own HTTP addresses."""
    if version := _VERSION.search(address["query"] or ""):
        raise InvalidRequestError(
            f"the address has a {version[1]}, and only an object's current version can be read: "
            "remove it"
        )
    bucket = f"{address['bucket']}/" if address["bucket"] else ""
    # S3 takes a plus in a path for a space, and GCS does not.
    if address["s3"]:
        return f"s3://{bucket}{_url_decoded(address['path'])}"
    return f"gs://{bucket}{percent_decode(address['path'])}"


def _joined(folder: str | None, path: str) -> str:
    if _SCHEME.match(path) or _DRIVE.match(path):
        raise InvalidRequestError(
            f"{shown(path)} is not in a bucket: write s3://bucket/key, gs://bucket/key or a "
            "relative path"
        )
    if folder is None:
        raise InvalidRequestError(
            f"{shown(path)} is a relative path, and the file is not in a bucket: name the folder "
            "that it lies under, with --base s3://bucket/folder/ (in Python, base=)"
        )
    rest = (path if "/" in path else path.replace("\\", "/")).lstrip("/")
    # Only leading dots are steps. Further in, a key such as a/./b is an object of its own.
    start = 0
    while rest.startswith(("./", "../"), start):
        if rest.startswith("../", start):
            if folder.count("/") == 3:
                raise InvalidRequestError(
                    f"{shown(path)} leads out of the bucket: name the folder that it starts "
                    "from, with --base (in Python, base=)"
                )
            folder = folder[: folder.rindex("/", 0, -1) + 1]
        start = rest.index("/", start) + 1
    return folder + rest[start:]
