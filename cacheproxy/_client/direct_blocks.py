"""Direct reads for an open file: any part of a large object, out of the daemon's block files."""

import os
import time
from typing import Any

from cacheproxy._client.blocks import BlockReader
from cacheproxy._client.direct import Direct
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._protocol.blockfile import BLOCK_BYTES, FORMAT
from cacheproxy._protocol.limits import MAX_REPORTED_STRETCHES

_PATH = "/v1/locate/blocks"
# A reader that steps over padding, as in a tar file, still reads in sequence and to the end.
_GAP_BYTES = 32 * 2**10


class DirectBlocks:
    """For one version, and one thread at a time."""

    def __init__(self, direct: Direct, info: ObjectInfo, job: str | None) -> None:
        self._direct = direct
        self._info = info
        self._subject = {"url": info.url, "etag": info.etag, "job": job}
        # By the block's index: its file, or None if it must come over HTTP.
        self._files: dict[int, list[int] | None] = {}
        self._expires_at = 0.0
        self._reader: BlockReader | None = None
        self._unreported: list[list[int]] = []
        self._pid = os.getpid()

    @property
    def may_be_of_use(self) -> bool:
        """A smaller object is mostly through in fewer requests than it takes to ask and report."""
        return self._info.size > BLOCK_BYTES and self._direct.is_usable

    def readinto(self, view: memoryview, start: int, previous_end: int) -> int:
        """As much as lies in one block. 0 means that it must come over HTTP."""
        index, offset = divmod(start, BLOCK_BYTES)
        if time.monotonic() > self._expires_at:
            self._files.clear()
        if index not in self._files and self.may_be_of_use:
            self._locate(index)
        file, reader = self._files.get(index), self._reader
        if file is None or reader is None:
            return 0
        view = view[: BLOCK_BYTES - offset]
        if not reader.read_part(view, offset, *file[:2]):
            if not reader.has_met_the_disk:
                # The other files are likely to have met the same fate.
                self._files.clear()
                self._direct.note_fruitless(reader.folder)
            self._files[index] = None
            return 0
        self._direct.note_fruitful()
        end = start + len(view)
        follows = abs(start - previous_end) <= _GAP_BYTES and previous_end < end
        self._note_read(previous_end if follows else start, end)
        return len(view)

    def report(self) -> None:
        """Before a read over HTTP too, so that the daemon sees the reads in their order."""
        if (report := self._take_report()) is not None:
            self._direct.post_if_possible(_PATH, {**self._subject, "report": report})

    def close(self) -> None:
        self._disown_if_forked()
        if self._unreported and self._info.size - self._unreported[-1][1] <= _GAP_BYTES:
            self._note_read(self._unreported[-1][1], self._info.size)
        self.report()

    def _locate(self, index: int) -> None:
        request = {**self._subject, "report": self._take_report(), "block": index, "format": FORMAT}
        asked_at = time.monotonic()
        fields: dict[str, Any] = self._direct.transport.call("POST", _PATH, request)
        if not self._files:
            self._expires_at = asked_at + fields["valid_s"]
        self._files.update(enumerate(fields["files"] or [None], index))
        self._reader = BlockReader.of(fields)

    def _note_read(self, start: int, end: int) -> None:
        self._disown_if_forked()
        while start < end:
            stop = min(end, (start // BLOCK_BYTES + 1) * BLOCK_BYTES)
            if self._unreported and self._unreported[-1][1] == start and start % BLOCK_BYTES:
                self._unreported[-1][1] = stop
            else:
                if len(self._unreported) == MAX_REPORTED_STRETCHES:
                    self.report()
                self._unreported.append([start, stop])
            start = stop
        if end == self._info.size:
            # Its job goes on to the next entry, even if the file is left open.
            self.report()

    def _take_report(self) -> dict[str, Any] | None:
        self._disown_if_forked()
        stretches, self._unreported = self._unreported, []
        return {"id": os.urandom(8).hex(), "read": stretches} if stretches else None

    def _disown_if_forked(self) -> None:
        """What a forked child inherited is its parent's to report."""
        if self._pid != os.getpid():
            self._pid, self._unreported = os.getpid(), []
