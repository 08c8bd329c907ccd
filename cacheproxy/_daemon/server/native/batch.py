"""``POST /v1/read``: many objects and ranges in one answer, in order.

Cached objects go out one after another. Whenever the next one has to be waited for, those
behind it are opened too, so that a batch of misses costs about one round trip to the origin.
"""

import asyncio

import msgspec
from aiohttp import web

from cacheproxy._daemon.blocks import blocks_between
from cacheproxy._daemon.read.stream import Read
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.native.documents import Document, Emptied, Fields, RangedEntry
from cacheproxy._daemon.server.native.requests import NativeRequest, checked_job
from cacheproxy._daemon.server.objects import RESTARTS
from cacheproxy._daemon.server.reply import Reply, next_piece
from cacheproxy._protocol import frames
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import (
    CacheProxyError,
    LimitExceededError,
    ObjectChangedError,
    RangeNotSatisfiableError,
    error_to_json,
)
from cacheproxy._protocol.limits import MAX_BATCH_REQUEST_BYTES, MAX_BATCH_URLS
from cacheproxy._protocol.urls import parse_url

# How far one batch opens ahead. Once sizes are known, large objects narrow it.
_WINDOW_OBJECTS = 256
# Of the memory for fills. It is more than all, since what is on the disk already takes none.
_WINDOW_SHARE = 4 / 3
_MIN_WINDOW_OBJECTS = 4
_MAX_OPENS_AHEAD = 2048
# Tiny objects never fill a write, and would keep the event loop to themselves.
_OBJECTS_PER_TURN = 32
_LINES = f"Content-Type: {frames.CONTENT_TYPE}\r\n"


class _Options(Fields):
    urls: Emptied
    job: str | None = None
    fresh: bool = False


class Batches:
    def __init__(self, context: Context) -> None:
        self.service = context.service
        # How many more reads all batches together may hold open ahead of need.
        self.spare_opens = min(_MAX_OPENS_AHEAD, 2 * context.connections.limit)

    async def answer(self, request: NativeRequest) -> web.StreamResponse:
        window = _Window(self, *await _read_request(request))
        try:
            with request.stream(_LINES, on_long_pause=window.release) as reply:
                await self._send(request.http, reply, window)
                return await reply.finish()
        finally:
            await window.close()

    async def _send(self, request: web.BaseRequest, reply: Reply, window: "_Window") -> None:
        def send_hit(body: memoryview) -> bool:
            reply.add(frames.FRAME_HEADER.pack(frames.BODY, len(body)))
            reply.add(body)
            return reply.write_if_worthwhile()

        index = turn_began_at = brought_in = 0
        while index < len(window.urls):
            urls = window.unopened(index, _OBJECTS_PER_TURN)
            sent = self.service.read_many_now(urls, window.job, send_hit) if urls else 0
            if not sent and index >= brought_in:
                # Its file may have left the page cache, and then the next ones have too.
                coming = window.urls[index : index + _WINDOW_OBJECTS]
                brought_in = index + await self.service.bring_in(coming)
            if not sent:
                await _add_frame(request, reply, window, index)
            index += sent or 1
            if reply.full or reply.is_held_up or index - turn_began_at >= _OBJECTS_PER_TURN:
                turn_began_at = index
                await reply.flush()


class _Window:
    """The reads that one batch has opened and not yet sent, by their place in the batch."""

    def __init__(
        self, batches: Batches, entries: list[str | RangedEntry], options: _Options
    ) -> None:
        self.opens: dict[int, asyncio.Task[Read]] = {}
        self._batches = batches
        self.urls = [entry if isinstance(entry, str) else entry.url for entry in entries]
        self._ranges = {at: it for at, it in enumerate(entries) if not isinstance(it, str)}
        self.job = options.job
        self._is_fresh = options.fresh
        self._width = _WINDOW_OBJECTS
        self._end = 0
        self._abandoned: set[asyncio.Task[Read]] = set()

    def unopened(self, index: int, most: int) -> list[str]:
        """The URLs from ``index`` on that could be served without opening a read."""
        if self._is_fresh:
            return []
        stops = (at for at in range(index, index + most) if at in self.opens or at in self._ranges)
        return self.urls[index : next(stops, index + most)]

    async def take(self, index: int, reply: Reply) -> Read:
        """The read at ``index``, which the caller must close."""
        if index not in self.opens:
            self._start(index)
            await asyncio.sleep(0)  # A cached object opens within one turn.
        if not self.opens[index].done():
            self._widen(index)
        # From here on `release` leaves it alone.
        task = self.opens.pop(index)
        self._batches.spare_opens += 1
        try:
            if not task.done():
                await reply.flush()
            read = await task
        except BaseException:
            self._abandon(task)
            raise
        # A range costs the blocks that it touches.
        size = min(read.info.size, len(blocks_between(read.start, read.end)) * BLOCK_BYTES)
        memory_bytes = self._batches.service.settings.fill_memory_bytes
        fitting = int(_WINDOW_SHARE * memory_bytes) // max(1, size)
        self._width = max(_MIN_WINDOW_OBJECTS, min(_WINDOW_OBJECTS, fitting))
        if read.result in ("miss", "waited"):
            self._widen(index)
        return read

    def release(self) -> None:
        """Let go of all that is open ahead. What it fetched stays in the cache."""
        for task in self.opens.values():
            self._abandon(task)
        self._batches.spare_opens += len(self.opens)
        self.opens.clear()
        self._end = 0

    async def close(self) -> None:
        self.release()
        if self._abandoned:
            await asyncio.wait(self._abandoned)

    def _widen(self, index: int) -> None:
        self._end = max(self._end, index + 1)
        goal = min(len(self.urls), index + self._width)
        while self._end < goal and self._batches.spare_opens > 0:
            self._start(self._end)
            self._end += 1

    def _start(self, index: int) -> None:
        self._batches.spare_opens -= 1
        self.opens[index] = asyncio.create_task(self._open(index))

    async def _open(self, index: int) -> Read:
        url, ranged = parse_url(self.urls[index]), self._ranges.get(index)
        byte_range = None if ranged is None else ranged.byte_range()
        return await self._batches.service.open(url, byte_range, fresh=self._is_fresh, job=self.job)

    def _abandon(self, task: asyncio.Task[Read]) -> None:
        if task.cancel():
            self._abandoned.add(task)
            task.add_done_callback(self._discard)
        else:
            self._discard(task)

    def _discard(self, task: asyncio.Task[Read]) -> None:
        self._abandoned.discard(task)
        if not task.cancelled() and task.exception() is None:
            task.result().close()


async def _read_request(request: NativeRequest) -> tuple[list[str | RangedEntry], _Options]:
    cure = "split the batch"
    document = Document(_Options)
    entries: list[str | RangedEntry] = []
    with request.body(MAX_BATCH_REQUEST_BYTES, cure) as body:
        async for data in body:
            if run := document.feed(data):
                entries += run.items
            if len(entries) > MAX_BATCH_URLS:
                raise LimitExceededError(f"a batch has at most {MAX_BATCH_URLS:,} URLs: {cure}")
    options = document.finish()
    checked_job(options.job)
    return entries, options


async def _add_frame(request: web.BaseRequest, reply: Reply, window: _Window, index: int) -> None:
    """A failure before the object's first byte becomes its frame. A later one is raised."""
    for restarts_left in range(RESTARTS, -1, -1):
        begun = False
        try:
            with await window.take(index, reply) as read:
                first = await next_piece(request, read)
                begun = True
                reply.add(frames.FRAME_HEADER.pack(frames.BODY, read.end - read.start))
                await reply.add_rest(read, first)
                return
        except CacheProxyError as error:
            if begun:
                raise
            if isinstance(error, RangeNotSatisfiableError):
                # As with a slice, a range that starts past the end is empty.
                reply.add(frames.FRAME_HEADER.pack(frames.BODY, 0))
                return
            if not (restarts_left and isinstance(error, ObjectChangedError)):
                payload = msgspec.json.encode(error_to_json(error))
                reply.add(frames.FRAME_HEADER.pack(frames.ERROR, len(payload)) + payload)
                return
