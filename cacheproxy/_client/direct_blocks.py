"""Direct reads of any part of an object, under leases: for an open file, and for single ranges."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from cacheproxy._client.direct import Direct
from cacheproxy._client.grants import Grant
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._protocol.blockfile import BLOCK_BYTES, LEASE_BYTES
from cacheproxy._protocol.limits import MAX_REPORTED_GRANTS, MAX_REPORTED_STRETCHES
from cacheproxy._protocol.urls import parse_url

# A URL, its ETag and the reader's job; and then a start and an end.
_Read = tuple[tuple[str, str, str | None], int, int]

# A reader that steps over padding, as in a tar file, still reads in sequence and to the end.
_GAP_BYTES = 32 * 2**10
# Of the objects that one report names, so that it fits in a request however they are escaped.
_MOST_REPORTED_CHARS = 12_000
# Of an open file, whose reports travel together.
_MOST_GRANTS = MAX_REPORTED_GRANTS // 4

# A lease costs as much as a read over HTTP, so it is for long ranges, or many in a row.
_READS_TO_LEASE = 3
_LONG_BYTES = 2**20
_CLOSE_TOGETHER_S = 0.5
_MOST_LEASES = 1024
_REPORT_AFTER_S = 0.25


class DirectBlocks:
    """For an open file of one version, and one thread at a time."""

    def __init__(
        self, direct: Direct, info: ObjectInfo, job: str | None, grant: Grant | None = None
    ) -> None:
        self._direct = direct
        self.info = info
        self._subject = (info.url, info.etag, job)
        self._grants = [grant] if grant else []
        # A block that must come over HTTP, by its index, and until when it is not asked for.
        self._refused: dict[int, float] = {}
        self._expires_at = grant.expires_at if grant else 0.0
        self._unreported: deque[_Read] = deque()
        self._pid = os.getpid()

    @classmethod
    def open(cls, direct: Direct, url: str, job: str | None) -> Self | None:
        """In one round trip, if it is a large object whose beginning can be read in place."""
        grant = direct.locate([url], job, {}, lease=True, etag="*")
        size, *_ = grant.objects[0] or [0]
        if size <= BLOCK_BYTES or grant.file_at(0, 0) is None:
            return None
        modified_at = grant.modified_at and float(grant.modified_at)
        return cls(direct, ObjectInfo(url, size, grant.etag, modified_at), job, grant)

    @property
    def may_be_of_use(self) -> bool:
        """A smaller object is mostly through in fewer requests than it takes to ask and report."""
        return self.info.size > BLOCK_BYTES and self._direct.is_usable

    def readinto(self, view: memoryview, start: int, previous_end: int, run_bytes: int) -> int:
        """As much as lies in one file. 0 means that it must come over HTTP."""
        index, grant, now = start // BLOCK_BYTES, None, time.monotonic()
        if now < self._refused.get(index, now):
            return 0
        if now <= self._expires_at:
            grant = next((it for it in self._grants if it.file_at(0, start)), None)
        try:
            count = self._read(view, start, grant or self._locate(start))
        except BlockingIOError:
            # Over HTTP a small range costs the disk a chunk, and here it would cost whole blocks.
            is_long = run_bytes + len(view) >= _LONG_BYTES
            count = self._read(view, start, self._locate(start, load=True)) if is_long else 0
        if not count:
            self._refused[index] = self._expires_at
            return 0
        end = start + count
        follows = abs(start - previous_end) <= _GAP_BYTES and previous_end < end
        self._note_read(previous_end if follows else start, end)
        return count

    def report(self) -> None:
        """Before a read over HTTP, so that the daemon sees the reads in their order.

        The grants end, since that read may bring in pages of their files which nobody checks.
        """
        self._direct.send(self._news(concludes=True))

    def close(self) -> None:
        self._disown_if_forked()
        if self._unreported and self.info.size - self._unreported[-1][2] <= _GAP_BYTES:
            self._note_read(self._unreported[-1][2], self.info.size)
        self.report()

    def _read(self, view: memoryview, start: int, grant: Grant | None) -> int:
        if grant is None or (file := grant.file_at(0, start)) is None:
            return 0
        view = view[: file[1] + file[2] - start]
        if grant.fill_from(0, file, view, start - file[1]):
            return len(view)
        grant.failed.append(0)
        return 0

    def _locate(self, start: int, *, load: bool = False) -> Grant | None:
        if not self.may_be_of_use:
            return None
        has_expired = time.monotonic() > self._expires_at
        news = self._news(concludes=load or has_expired or len(self._grants) == _MOST_GRANTS)
        url, etag, job = self._subject
        grant = self._direct.locate(
            [(url, start, None)], job, news, lease=True, etag=etag, load=load
        )
        if not self._grants:
            self._expires_at = grant.expires_at
        self._grants.insert(0, grant)
        return grant

    def _note_read(self, start: int, end: int) -> None:
        self._disown_if_forked()
        unreported = self._unreported
        while start < end:
            stop = min(end, (start // BLOCK_BYTES + 1) * BLOCK_BYTES)
            if unreported and unreported[-1][2] == start and start % BLOCK_BYTES:
                unreported[-1] = (self._subject, unreported[-1][1], stop)
            else:
                if len(unreported) == MAX_REPORTED_STRETCHES:
                    self._direct.send(self._news(concludes=False))
                unreported.append((self._subject, start, stop))
            start = stop
        if end == self.info.size:
            # Its job goes on to the next entry, even if the file is left open.
            # While the lease holds, the connection that it came on is as good as sure to be open.
            is_open = time.monotonic() < self._expires_at
            self._direct.send(self._news(concludes=True, keeps=True), waits=not is_open)

    def _news(self, *, concludes: bool, keeps: bool = False) -> dict[str, Any]:
        self._disown_if_forked()
        news = next(_reports(self._unreported), {})
        if concludes:
            news |= self._direct.conclude(self._grants)
            for grant in self._grants:
                grant.id = None
            self._grants = self._grants if keeps else []
        return news

    def _disown_if_forked(self) -> None:
        """What a forked child inherited is its parent's to report."""
        if self._pid != os.getpid():
            self._pid, self._unreported, self._grants = os.getpid(), deque(), []


class _Lease:
    """A client's recent reads of one part of an object, and its grant if they are many."""

    __slots__ = ("ends_at", "grant", "reads")

    def __init__(self, ends_at: float, grant: Grant | None = None) -> None:
        self.ends_at, self.grant, self.reads = ends_at, grant, 0


class DirectRanges:
    """For a client's single reads. Its threads share it, and a race costs at most a request."""

    def __init__(self, direct: Direct) -> None:
        self._direct = direct
        self._leases: dict[tuple[str, int, str | None], _Lease] = {}
        self._unreported: deque[_Read] = deque()
        self._is_report_due = False
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return DirectRanges, (self._direct,)

    def read(self, url: str, start: int, end: int | None, job: str | None) -> bytes | None:
        """None if it must come over HTTP."""
        if (found := self._find(url, start, end, job)) is None:
            return None
        grant, end = found
        is_on_disk = False
        try:
            if (body := grant.read(0, start, end)) is not None:
                self._note_read(((url, grant.etag, job), start, end))
                return body
        except BlockingIOError:
            is_on_disk = True
        self._give_up(grant, start, end, is_on_disk=is_on_disk)
        return None

    def readinto(
        self, url: str, view: memoryview, start: int, end: int | None, job: str | None
    ) -> int | None:
        if (found := self._find(url, start, end, job)) is None or found[1] - start > len(view):
            return None
        grant, end = found
        is_on_disk = False
        try:
            if grant.fill(0, view[: end - start], start):
                self._note_read(((url, grant.etag, job), start, end))
                return end - start
        except BlockingIOError:
            is_on_disk = True
        self._give_up(grant, start, end, is_on_disk=is_on_disk)
        return None

    def forget(self) -> None:
        """For when the next reads may have to be fresher than a lease is."""
        self._leases = {}

    def report(self) -> None:
        self._disown_if_forked()
        # All are taken first, or this thread would chase the others' reads one request at a time.
        for news in list(_reports(self._unreported)):
            self._direct.send(news)

    def _find(
        self, url: str, start: int, end: int | None, job: str | None
    ) -> tuple[Grant, int] | None:
        """The grant for a range, and where that ends in the object."""
        if not self._direct.is_usable:
            return None
        key, now = (url, start // LEASE_BYTES, job), time.monotonic()
        lease = self._leases.get(key)
        is_busy = lease is not None and lease.reads + 1 >= _READS_TO_LEASE
        if lease is None or now > lease.ends_at:
            is_busy = is_busy and lease is not None and now < lease.ends_at + _CLOSE_TOGETHER_S
            if len(self._leases) >= _MOST_LEASES:
                self.forget()
            lease = self._leases[key] = _Lease(now + _CLOSE_TOGETHER_S)
        lease.reads += 1
        if lease.grant is None:
            is_long = end is not None and end - start >= _LONG_BYTES
            if not (is_busy or is_long):
                return None
            parse_url(url)
            grant = self._direct.locate([(url, start, end)], job, {}, lease=True)
            lease.ends_at, lease.grant, lease.reads = grant.expires_at, grant, 0
        if (located := lease.grant.objects[0]) is None:
            return None
        end = located[0] if end is None else min(end, located[0])
        # From the known end on, the object may have grown.
        return (lease.grant, end) if start < end <= start + LEASE_BYTES else None

    def _give_up(self, grant: Grant, start: int, end: int, *, is_on_disk: bool) -> None:
        """The read over HTTP may bring in pages of these files that nobody checks."""
        size, *files = grant.objects[0] or [0]
        touched = {file[0] for file in files if start < file[1] + file[2] and file[1] < end}
        rest = [file for file in files if file[0] not in touched]
        has_failed = touched and grant.file_at(0, start) and not is_on_disk
        grant.objects[0] = [size, *rest]
        if has_failed and not grant.reader.has_read:
            grant.objects[0] = [size]
            self._direct.note_fruitless(grant)

    def _note_read(self, read: _Read) -> None:
        self._disown_if_forked()
        self._unreported.append(read)
        if len(self._unreported) >= MAX_REPORTED_STRETCHES:
            self.report()
        elif not self._is_report_due:
            self._is_report_due = True
            try:
                threading.Thread(target=self._report_soon, name="cacheproxy-report").start()
            except RuntimeError:
                # No thread starts once Python is exiting.
                self._is_report_due = False
                self.report()

    def _report_soon(self) -> None:
        # The program's end cuts this wait short, and then waits for the report.
        threading.main_thread().join(_REPORT_AFTER_S)
        self._is_report_due = False
        self.report()

    def _disown_if_forked(self) -> None:
        if self._pid != os.getpid():
            self._unreported, self._is_report_due, self._pid = deque(), False, os.getpid()


def _reports(reads: deque[_Read]) -> Iterator[dict[str, Any]]:
    """Take the reads out, each once however many threads do so, in as few reports as will fit."""
    while reads:
        places: dict[tuple[str, str, str | None], int] = {}
        ranges: list[tuple[int, int, int]] = []
        room_chars = _MOST_REPORTED_CHARS
        with suppress(IndexError):
            while room_chars > 0 and len(ranges) < MAX_REPORTED_STRETCHES:
                subject, start, end = reads.popleft()
                if subject not in places:
                    places[subject] = len(places)
                    room_chars -= len(str(subject))
                ranges.append((places[subject], start, end))
        yield {"ranges": {"id": os.urandom(8).hex(), "objects": list(places), "read": ranges}}
