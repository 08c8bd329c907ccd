"""The floor: the least that Python can do to fetch over TLS, checksum and store.

It keeps no index, has no deadline, and hands nothing to a trainer, so objects end in any order.
"""

import asyncio
import os
import ssl
import time
from collections import Counter, deque
from collections.abc import Iterator
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import urlsplit

import anycrc
import google_crc32c
import httptools
import uvloop

from benchmarks.peers.readers.base import ATTEMPTS, BaseReader, Tally
from benchmarks.peers.readers.messages import BUCKET, Dataset, Delivered, Item, Pass, Setup
from cacheproxy._demo.bucket.signatures import signature

_PART_BYTES = 4 * 2**20
_PART_CONNECTIONS = 64
# All at once, the first request would wait for the last handshake.
_HANDSHAKES = 16
_CRC32C = anycrc.Model("CRC32-ISCSI")


class _Part(NamedTuple):
    item: Item
    start: int
    end: int


class Reader(BaseReader):
    def deliver(self, work: Pass) -> Delivered:
        return uvloop.run(_Fetch(self.setup, self.dataset, work).run())


class _Fetch:
    def __init__(self, setup: Setup, dataset: Dataset, work: Pass) -> None:
        self._setup, self._dataset, self._work = setup, dataset, work
        self._origin = urlsplit(setup.address)
        self._tls = ssl.create_default_context()
        self._handshakes = asyncio.Semaphore(_HANDSHAKES)
        self._parts = _parts_of(work.items)
        self._again: deque[_Part] = deque()
        self._failures: Counter[_Part] = Counter()
        self._crcs: dict[Item, dict[_Part, int]] = {}
        self._stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._scope = f"{self._stamp[:8]}/us-east-1/s3/aws4_request"
        self._signed = {
            "host": self._origin.netloc,
            "x-amz-checksum-mode": "ENABLED",
            "x-amz-content-sha256": sha256().hexdigest(),
            "x-amz-date": self._stamp,
        }
        self._secret_key = os.environ["AWS_SECRET_ACCESS_KEY"]
        self._head = "".join(f"{name}: {value}\r\n" for name, value in self._signed.items()) + (
            f"authorization: AWS4-HMAC-SHA256 Credential={os.environ['AWS_ACCESS_KEY_ID']}/"
            f"{self._scope}, SignedHeaders={';'.join(self._signed)}, Signature="
        )

    async def run(self) -> Delivered:
        self._done = asyncio.get_running_loop().create_future()
        self._tally = Tally(self._dataset, self._work)
        count = _PART_CONNECTIONS if self._dataset.is_streamed else self._setup.threads
        async with asyncio.TaskGroup() as group:
            lanes = [group.create_task(self._stay_connected()) for _ in range(count)]
            await asyncio.wait([self._done])
            for lane in lanes:
                lane.cancel()
        self._done.result()
        return self._tally.delivered()

    async def _stay_connected(self) -> None:
        loop, host, port = asyncio.get_running_loop(), self._origin.hostname, self._origin.port
        while part := self.next_part():
            async with self._handshakes:
                transport, connection = await loop.create_connection(
                    lambda: _Connection(self), host, port, ssl=self._tls
                )
            try:
                connection.ask(part)
                await connection.closed
            finally:
                transport.abort()

    def next_part(self) -> _Part | None:
        return self._again.popleft() if self._again else next(self._parts, None)

    def request(self, part: _Part) -> bytes:
        path = f"/{BUCKET}/{self._dataset.key(part.item.number)}"
        signed = signature(self._secret_key, self._scope, "GET", path, (), self._signed)
        wanted = f"range: bytes={part.start}-{part.end - 1}\r\n" if self._dataset.is_large else ""
        return f"GET {path} HTTP/1.1\r\n{self._head}{signed}\r\n{wanted}\r\n".encode()

    def retry(self, part: _Part, reason: str) -> None:
        self._failures[part] += 1
        self._again.append(part)
        if self._failures[part] == ATTEMPTS:
            self.finish(OSError(f"{self._dataset.key(part.item.number)}: {reason}"))

    def store(self, part: _Part, pieces: list[bytes]) -> None:
        if self._done.done():
            return
        item, crc = part.item, 0
        for piece in pieces:
            crc = google_crc32c.extend(crc, piece)
        path = f"{self._setup.cache_dir}/{item.number}-{item.start}"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
        length = os.pwritev(descriptor, pieces, part.start - item.start)
        os.close(descriptor)
        now = time.perf_counter()
        if item.end - item.start > _PART_BYTES:
            self._tally.first_piece(now)
            crcs = self._crcs.setdefault(item, {})
            crcs[part._replace(end=part.start + length)] = crc
            if len(crcs) * _PART_BYTES < item.end - item.start:
                return
            crc = length = 0
            for one, its_crc in sorted(self._crcs.pop(item).items()):
                crc = _CRC32C.combine(crc, its_crc, one.end - one.start)
                length += one.end - one.start
        if self._tally.add(item, crc, length, now):
            self.finish()

    def finish(self, error: Exception | None = None) -> None:
        if self._done.done():
            return
        if error is None:
            self._done.set_result(None)
        else:
            self._done.set_exception(error)


class _Connection(asyncio.Protocol):
    def __init__(self, fetch: _Fetch) -> None:
        self._fetch = fetch
        self._parser = httptools.HttpResponseParser(self)
        self._part: _Part | None = None
        self._pieces: list[bytes] = []
        self.closed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def ask(self, part: _Part) -> None:
        self._part, self._pieces = part, []
        self._transport.write(self._fetch.request(part))

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            # The parser wraps what its callbacks raise.
            self._fetch.finish(error.__context__ or error)

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        part, self._part = self._part, None
        if (status := self._parser.get_status_code()) < 300:
            self._fetch.store(part, self._pieces)
        else:
            self._fetch.retry(part, f"status {status}")
        if self._parser.should_keep_alive() and (part := self._fetch.next_part()):
            self.ask(part)
        else:
            self._transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)
            if self._part is not None:
                self._fetch.retry(self._part, "the connection was lost")


def _parts_of(items: list[Item]) -> Iterator[_Part]:
    for item in items:
        for start in range(item.start, item.end, _PART_BYTES):
            yield _Part(item, start, min(item.end, start + _PART_BYTES))
