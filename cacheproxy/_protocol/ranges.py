"""Byte ranges. Ends are exclusive everywhere but in the text of a header."""

import re
from typing import NamedTuple

from cacheproxy._protocol.errors import RangeNotSatisfiableError

# The client asks for this much of a file that it opens, so that a typical sample costs one request.
OPENING_BYTES = 256 * 2**10

_SINGLE_RANGE = re.compile(r"bytes=[ \t]*([0-9]{0,30})-([0-9]{0,30})[ \t]*", re.IGNORECASE)


class ByteRange(NamedTuple):
    """From ``start`` up to ``end``, or to the object's end.

    With no ``start``, it is the last ``end`` bytes.
    """

    start: int | None
    end: int | None

    def within(self, size: int) -> tuple[int, int]:
        """The start and end in an object of ``size`` bytes."""
        if self.start is None:
            start, end = max(0, size - (self.end or 0)), size
        else:
            start, end = self.start, size if self.end is None else min(self.end, size)
        if start >= end:
            error = RangeNotSatisfiableError(
                f"the range {self.header()} lies outside the object, which has {size} bytes"
            )
            error.size = size
            raise error
        return start, end

    def header(self) -> str:
        """The value of a ``Range`` header."""
        if self.start is None:
            return f"bytes=-{self.end}"
        return f"bytes={self.start}-{'' if self.end is None else self.end - 1}"


def parse_range(header: str) -> ByteRange | None:
    """The range in a ``Range`` header.

    None means the whole object: HTTP lets a server ignore a header that is malformed or
    names several ranges, and S3 does.
    """
    match = _SINGLE_RANGE.fullmatch(header)
    if match is None:
        return None
    first, last = match.groups()
    if not first:
        return ByteRange(None, int(last)) if last else None
    if not last:
        return ByteRange(int(first), None)
    return ByteRange(int(first), int(last) + 1) if int(first) <= int(last) else None
