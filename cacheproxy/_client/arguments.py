"""Checks of what a caller passes, so that a slip gets a message that names it."""

import math
import operator
import os
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pickle import PickleBuffer
from typing import Any, SupportsIndex, TypeAlias, TypeVar

from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.limits import MAX_JOB_NAME_CHARS
from cacheproxy._protocol.urls import check_url, shown

T = TypeVar("T")

# An object, or a range of it: (url, start, end), where an end of None is the object's end.
Entry: TypeAlias = str | tuple[str, int, int | None]
WireEntry: TypeAlias = str | dict[str, Any]

_MAX_OFFSET = 2**63 - 1


class InBucket:
    """A path whose ``str`` is its URL, and whose ``os.fspath`` would fetch the object."""

    __slots__ = ()


def url_or_path(path: Any) -> Any:
    """The URL or the local path that a path object stands for. Anything else as it is."""
    if isinstance(path, InBucket):
        return str(path)
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def url_text(url: object) -> str:
    """``url``, which must be a string."""
    if not isinstance(url, str):
        raise InvalidRequestError(
            f"a URL is a str such as 's3://bucket/key', not {type(url).__name__}: {shown(str(url))}"
        )
    return url


def batch_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Entries that JSON can carry. The daemon checks each URL, and fails a bad one alone."""
    batch = [entry if type(entry) is str else _plain(entry) for entry in each_of(entries)]
    for text in filterfalse(str.isascii, (it if isinstance(it, str) else it[0] for it in batch)):
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(f"the URL {shown(text)} is not valid UTF-8") from None
    return batch


def each_of(urls: Iterable[T]) -> Iterator[T]:
    """Iterate over ``urls``, and refuse a bare string, which would give its characters."""
    if isinstance(urls, str | bytes):
        raise InvalidRequestError(
            f"expected a list of URLs, and got the one string {shown(str(urls))}: write [url] for "
            "one object, or client.list(url) for a prefix or glob"
        )
    try:
        return iter(urls)
    except TypeError as error:
        raise InvalidRequestError(f"expected a list of URLs: {error}") from error


def offset(value: SupportsIndex) -> int:
    """A position in an object. Past any real size, all positions mean the same."""
    try:
        return max(-_MAX_OFFSET, min(operator.index(value), _MAX_OFFSET))
    except TypeError:
        raise InvalidRequestError(
            f"a byte offset is an integer, not {type(value).__name__}: {shown(str(value))}"
        ) from None


def forward_range(url: str, start: int | None, end: int | None) -> tuple[int, int | None] | None:
    """The bounds of a slice of ``url`` as plain integers, unless it is empty or from the end."""
    url_text(url)
    start = start if type(start) is int else 0 if start is None else offset(start)
    end = end if type(end) is int or end is None else offset(end)
    is_forward = 0 <= start < (_MAX_OFFSET if end is None else end) <= _MAX_OFFSET
    return (start, end) if is_forward else None


def seconds(name: str, value: float, *, zero_allowed: bool = False) -> float:
    """A finite length of time."""
    if isinstance(value, int | float) and 0 <= value < math.inf and (value or zero_allowed):
        return value
    least = "0 or more" if zero_allowed else "more than 0"
    raise InvalidRequestError(f"{name} is a number of seconds, {least}, not {value!r}")


def job_name(name: object, max_chars: int = MAX_JOB_NAME_CHARS) -> str:
    """``name``, which must be fit to name a job."""
    if isinstance(name, str) and 0 < len(name) <= max_chars and name.isprintable():
        return name
    raise InvalidRequestError(
        f"{shown(str(name))} cannot name a job: use a str of 1 to {max_chars} printable characters"
    )


def checked_entry(entry: Entry) -> Entry:
    """A sound URL, or a sound range as a tuple with plain integers."""
    plain = entry if type(entry) is str else _plain(entry)
    check_url(plain if isinstance(plain, str) else plain[0])
    return plain


def wire_entry(entry: Entry) -> WireEntry:
    """An entry, checked, as it is posted."""
    return to_wire(checked_entry(entry))


def to_wire(entry: Entry) -> WireEntry:
    """The same for one that has been checked."""
    if isinstance(entry, str):
        return entry
    return {"url": entry[0], "start": entry[1], "end": entry[2]}


def _plain(entry: object) -> Entry:
    if not isinstance(entry, tuple | list):
        return url_text(url_or_path(entry))
    if len(entry) == 3:
        start, end = offset(entry[1]), None if entry[2] is None else offset(entry[2])
        if start >= 0 and (end is None or start < end):
            return url_text(url_or_path(entry[0])), start, end
    raise InvalidRequestError(
        f"{shown(str(entry))} is not an entry: write a URL, or (url, start, end) with "
        "0 <= start < end, or None for the object's end"
    )


def writable_bytes(buffer: Any) -> memoryview:
    """The memory of ``buffer`` as flat bytes, whatever its shape, order and item type."""
    try:
        view = PickleBuffer(buffer).raw()
    except (TypeError, ValueError, BufferError) as error:
        problem = str(error)
    else:
        if not view.readonly:
            return view
        problem = "it is read-only"
    raise InvalidRequestError(
        f"cannot read into this {type(buffer).__name__} ({problem}): pass a writable, contiguous "
        "buffer, such as a bytearray or a NumPy array"
    )
