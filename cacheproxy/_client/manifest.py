"""One manifest, with a copy of its unread entries, which the daemon may lose at any time.

Positions count from the first entry that was ever added. The daemon counts from the first that it
was last given, ``_base``.
"""

import json
import os
import zlib
from collections import deque
from typing import Any, NamedTuple

from cacheproxy._client.arguments import WireEntry
from cacheproxy._client.progress import ManifestStatus
from cacheproxy._client.transport import Transport, encode_json

# Whatever the keys, a part of this length is within the limit on a request.
PART_ENTRIES = 10_000


class _Part(NamedTuple):
    start: int
    end: int
    # URLs share most of their text, so millions of them keep in a few megabytes.
    compressed: bytes

    def entries_from(self, position: int) -> list[WireEntry]:
        entries: list[WireEntry] = json.loads(zlib.decompress(self.compressed))
        return entries[max(0, position - self.start) :]


class Manifest:
    """Not thread-safe: its lease takes care of that."""

    def __init__(self, transport: Transport, job: str, *, paced: bool) -> None:
        self.id = os.urandom(12).hex()
        self.paced = paced
        self.status: ManifestStatus | None = None
        self._transport = transport
        self._job = job
        self._parts: deque[_Part] = deque()
        self._length = 0
        self._read_to = 0
        self._base = 0
        self._sent_to: int | None = None

    @property
    def live(self) -> bool:
        """Whether anything would be lost if the daemon forgot this manifest."""
        if self.status is None or (self._sent_to or self._read_to) < self._length:
            return True
        if self.paced:
            return self._read_to < self._length and self.status.state != "cancelled"
        return self.status.state == "running"

    def add(self, entries: list[WireEntry]) -> None:
        start, self._length = self._length, self._length + len(entries)
        self._parts.append(_Part(start, self._length, zlib.compress(encode_json(entries), 1)))

    def send(self, *, patient: bool) -> None:
        """Give the daemon what it lacks. It is safe to call again after any failure."""
        if self._sent_to is None:
            entries = self._part_from(self._base)
            request = {"id": self.id, "job": self._job, "warm": not self.paced, "urls": entries}
            fields = self._transport.call("POST", "/v1/manifests", request, patient=patient)
            self._sent_to = self._base + len(entries)
            self._learn(fields)
        while self._sent_to < self._length:
            entries = self._part_from(self._sent_to)
            request = {"at": self._sent_to - self._base, "urls": entries}
            path = f"/v1/manifests/{self.id}/urls"
            fields = self._transport.call("POST", path, request, patient=patient)
            self._sent_to += len(entries)
            self._learn(fields)

    def poll(self, *, patient: bool) -> ManifestStatus:
        self.send(patient=patient)
        return self._learn(self._transport.call("GET", f"/v1/manifests/{self.id}", patient=patient))

    def mark_lost(self) -> None:
        """The daemon has forgotten this manifest, so the next ``send`` posts its unread rest."""
        self._base, self._sent_to = self._read_to, None

    def mark_read(self, position: int) -> None:
        """Forget the entries before ``position``. A warm-up keeps all, as it must fetch all."""
        if self.paced and self._sent_to is not None:
            self._read_to = max(self._read_to, min(position, self._sent_to))
            while self._parts and self._parts[0].end <= self._read_to:
                self._parts.popleft()

    def mark_read_through(self, entry: WireEntry) -> None:
        """Forget the entries up to the next that is ``entry``, if there is one."""
        for part in self._parts:
            entries = part.entries_from(self._read_to)
            if entry in entries:
                self.mark_read(max(part.start, self._read_to) + entries.index(entry) + 1)
                return

    def _part_from(self, position: int) -> list[WireEntry]:
        part = next((part for part in self._parts if position < part.end), None)
        return [] if part is None else part.entries_from(position)

    def _learn(self, fields: dict[str, Any]) -> ManifestStatus:
        self.status = ManifestStatus.from_json(fields, omitted=self._base)
        self.mark_read(self.status.read + self.status.skipped)
        return self.status
