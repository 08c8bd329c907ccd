"""Plain GETs to nginx or rclone, on one kept connection for each thread."""

import contextlib
import http.client
import itertools
import threading
from collections.abc import Iterable

from benchmarks.peers.readers.base import (
    PIECE_BYTES,
    BaseReader,
    Bodies,
    in_order,
    pieces_of,
    retried,
)
from benchmarks.peers.readers.messages import BUCKET, WIDE_THREADS, Item, Pass


class Reader(BaseReader):
    def read(self, work: Pass) -> Bodies:
        self._of_thread = threading.local()
        if self.dataset.is_streamed and self.setup.threads == WIDE_THREADS:
            return self._read_in_slices(work.items)
        return super().read(work)

    def _read_in_slices(self, items: list[Item]) -> Bodies:
        """A proxy fetches an object on one connection, unless it is asked for many ranges."""
        slices = (
            item._replace(start=start, end=min(item.end, start + PIECE_BYTES))
            for item in items
            for start in range(0, item.end, PIECE_BYTES)
        )
        pieces = in_order(lambda one: retried(self.fetch, one), slices, WIDE_THREADS, queued=2)
        with contextlib.closing(pieces):
            for item in items:
                yield itertools.islice(pieces, -(-item.end // PIECE_BYTES))

    def fetch(self, item: Item) -> bytes:
        try:
            return self._get(item).read()
        except Exception:
            self._of_thread.connection.close()
            raise

    def pieces(self, item: Item) -> Iterable[bytes]:
        return pieces_of(self._get(item))

    def _get(self, item: Item) -> http.client.HTTPResponse:
        if not hasattr(self._of_thread, "connection"):
            host = self.setup.address.removeprefix("http://")
            self._of_thread.connection = http.client.HTTPConnection(host, timeout=30)
        connection, headers = self._of_thread.connection, {}
        if self.dataset.is_read_in_ranges or item.end - item.start < self.dataset.object_bytes:
            headers = {"Host": "sliced", "Range": f"bytes={item.start}-{item.end - 1}"}
        connection.request("GET", f"/{BUCKET}/{self.dataset.key(item.number)}", headers=headers)
        response = connection.getresponse()
        if response.status not in (200, 206):
            raise OSError(f"status {response.status}")
        return response
