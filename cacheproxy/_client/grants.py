"""One answer of the daemon: the files of some entries, and what came of reading them."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from cacheproxy._client.arguments import Entry
from cacheproxy._client.blocks import BlockReader, File, blank
from cacheproxy._protocol.blockfile import BLOCK_BYTES, VERIFIED

_START = itemgetter(1)
# Of each kind, so that a request's reports fit in it. The rest are only checked again.
_MOST_REPORTED_FILES = 1024


class Grant:
    """For the first ``count`` of the entries asked for."""

    def __init__(self, fields: dict[str, Any], asked_at: float, *, may_load: bool) -> None:
        self.id: str | None = fields["grant"]
        self.expires_at: float = asked_at + fields["valid_s"]
        # Of a lease's object.
        self.etag: str = fields.get("etag", "")
        self.modified_at: int | None = fields.get("modified_at")
        # Each has its size and then its files, or is None if it must come over HTTP.
        self.objects: list[list[Any] | None] = fields["objects"]
        self.count = len(self.objects)
        self.reader = BlockReader(fields)
        self.may_load = may_load
        self.tried = 0
        self.failed: list[int] = []
        # Those of the failed that another grant, which may load, would give.
        self.on_disk: list[int] = []
        self.loads = 0
        self.has_hung = False

    def report(self) -> dict[str, Any]:
        return {
            "grant": self.id,
            "tried": self.tried,
            "failed": self.failed,
            "checked": self.reader.checked[:_MOST_REPORTED_FILES],
            "unsound": self.reader.unsound[:_MOST_REPORTED_FILES],
        }

    def read_next(self, entry: Entry) -> bytes | None:
        """The next entry, which is this one, or None if it must come another way."""
        place = self.tried
        self.tried = place + 1
        if (located := self.objects[place]) is None:
            return None
        try:
            size = located[0]
            if not isinstance(entry, str):
                body = self.read(place, entry[1], min(entry[2] or size, size))
            elif len(located) == 2 and not self.may_load:
                body = self.reader.read(located[1], 0, size)
            else:
                body = self.read(place, 0, size)
        except BlockingIOError:
            body = None
            self.on_disk.append(place)
        if body is None:
            self.failed.append(place)
        return body

    def read(self, place: int, start: int, end: int) -> bytes | None:
        """Of the object at ``place``. Raises ``BlockingIOError`` if that needs leave to load."""
        located = self.objects[place]
        assert located is not None
        file = located[1] if len(located) == 2 else self.file_at(place, start)
        if file is not None and file[1] <= start and end <= file[1] + file[2]:
            try:
                return self.reader.read(file, start - file[1], end - start)
            except BlockingIOError:
                if not self._load(place, file):
                    return None
            try:
                return self.reader.read(file, start - file[1], end - start)
            except BlockingIOError:
                return None
        body = blank(end - start)
        return body.getvalue() if self.fill(place, body.getbuffer(), start) else None

    def fill(self, place: int, view: memoryview, start: int) -> bool:
        """The same into ``view``, whose content is undefined after a failure."""
        while view:
            if (file := self.file_at(place, start)) is None:
                return False
            skip = start - file[1]
            part = view[: file[2] - skip]
            if not self.fill_from(place, file, part, skip):
                return False
            view, start = view[len(part) :], start + len(part)
        return True

    def fill_from(self, place: int, file: File, view: memoryview, skip: int) -> bool:
        try:
            return self.reader.fill(view, file, skip)
        except BlockingIOError:
            if not self._load(place, file):
                return False
        with suppress(BlockingIOError):
            return self.reader.fill(view, file, skip)
        return False

    def file_at(self, place: int, position: int) -> File | None:
        """The files are in the order of their starts, and extents may overlap."""
        located = self.objects[place] or [0]
        at = bisect_right(located, position, 1, key=_START) - 1
        while at and located[at][1] + BLOCK_BYTES > position:
            file: File = located[at]
            if position < file[1] + file[2]:
                return file
            at -= 1
        return None

    def _load(self, place: int, file: File) -> bool:
        """With those that come next. False if it is of no use to read the file again."""
        if not self.may_load:
            raise BlockingIOError
        if self.has_hung or file[6] == VERIFIED or (file[0], file[1]) in self.reader.unsound:
            return False
        self.loads += 1
        try:
            self.reader.load(self._unchecked_from(place, file))
        except TimeoutError:
            self.has_hung = True
        return bool(file[6] == VERIFIED)

    def _unchecked_from(self, place: int, first: File) -> Iterator[File]:
        own, *later = (it[1:] for it in islice(self.objects, place, None) if it)
        files = chain(own[own.index(first) :], *later)
        return (file for file in files if file[6] != VERIFIED)
