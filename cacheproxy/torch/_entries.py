"""What a sample is made of: objects and local files, whole or as ``(location, start, end)``."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from cacheproxy._client.arguments import Entry, checked_entry, offset, url_or_path, url_text
from cacheproxy._manifests.paths import as_url
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown

_SCHEMES = ("s3://", "gs://")
_FSSPEC_PREFIX = re.compile(r"\A(?:cacheproxy://)?(s3|gs)(?:/|://)")
# pathlib makes gs:/bucket of gs://bucket.
_ONE_SLASH = re.compile(r"\A(s3|gs):/(?!/)")


def is_entry(value: Any) -> bool:
    """Whether it is one entry, and not several."""
    if isinstance(value, tuple | list):
        return len(value) == 3 and hasattr(value[1], "__index__")
    return isinstance(value, str | bytes) or not isinstance(value, Iterable)


def location_of(entry: Entry) -> str:
    return entry if isinstance(entry, str) else entry[0]


def is_in_bucket(entry: Entry) -> bool:
    return location_of(entry).startswith(_SCHEMES)


def location_text(location: Any) -> str:
    text = url_text(url_or_path(location))
    return _ONE_SLASH.sub(r"\1://", text)


def checked(entry: Any) -> Entry:
    if type(entry) is str and entry.startswith(_SCHEMES):
        return checked_entry(entry)
    if not (isinstance(entry, tuple | list) and len(entry) == 3):
        location = location_text(entry)
        return checked_entry(location) if "://" in location else location
    location = location_text(entry[0])
    if "://" in location:
        return checked_entry((location, entry[1], entry[2]))
    start, end = offset(entry[1]), None if entry[2] is None else offset(entry[2])
    if start < 0 or (end is not None and end <= start):
        raise InvalidRequestError(
            f"{shown(str(entry))} is no range of a file: write (path, start, end) with "
            "0 <= start < end, or None for the file's end"
        )
    return location, start, end


def bucket_entries(entries: Sequence[Any]) -> list[Entry]:
    """Those that the daemon serves, in its spelling and not fsspec's."""
    found: list[Entry] = []
    for entry in entries:
        if type(entry) is str and entry.startswith(_SCHEMES):
            found.append(entry)
            continue
        location, *bounds = entry if isinstance(entry, tuple | list) else (entry,)
        if url := as_url(_FSSPEC_PREFIX.sub(r"\1://", location_text(location))):
            found.append((url, bounds[0], bounds[1]) if bounds else url)
    return found
