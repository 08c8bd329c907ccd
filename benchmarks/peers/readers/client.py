"""cacheproxy's client, which is told the order."""

from collections.abc import Iterable

from benchmarks.peers.readers.base import BaseReader, Bodies, pieces_of
from benchmarks.peers.readers.messages import Item, Pass, Setup
from cacheproxy import Client


class Reader(BaseReader):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._client = Client(setup.address, direct=setup.direct)

    def prepare(self, work: Pass) -> None:
        url = self.dataset.url
        if self.dataset.is_read_in_ranges:
            self._entries = [(url(item.number), item.start, item.end) for item in work.items]
        else:
            self._entries = [url(item.number) for item in work.items]

    def read(self, work: Pass) -> Bodies:
        if self.dataset.is_streamed:
            with self._client.prefetch(self._entries, paced=True) as self._job:
                yield from super().read(work)
        elif self.dataset.is_read_in_ranges and work.is_hot:
            for entry in self._entries:
                yield (self._client.read(*entry),)
        else:
            with self._client.stream(self._entries) as stream:
                for _, body in stream:
                    yield (body,)

    def pieces(self, item: Item) -> Iterable[bytes]:
        return pieces_of(self._client.open(self.dataset.url(item.number), job=self._job))
