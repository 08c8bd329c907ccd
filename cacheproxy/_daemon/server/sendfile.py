"""From a block file to a client's socket without a copy.

``sendfile`` can block on the disk, so it runs on a thread. The socket never blocks: when the
client stops reading, the thread is given back and the event loop does the waiting.
"""

import asyncio
import os
import select
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from cacheproxy._daemon.read.stream import FileSpan
from cacheproxy._daemon.server.completion import run_to_completion
from cacheproxy._daemon.store.files import DamagedBlockError

# A reader that keeps up empties the socket sooner than two hops between threads would take.
_KEEP_THREAD_MS = 2
_THREADS = ThreadPoolExecutor(16, thread_name_prefix="cacheproxy-sendfile")


class UnsentError(Exception):
    """The file failed, or with no cause is verified no more. The socket is owed the rest."""

    def __init__(self, unsent_bytes: int, cause: Exception | None) -> None:
        self.unsent_bytes = unsent_bytes
        self.cause = cause


async def send_span(
    transport: asyncio.Transport,
    span: FileSpan,
    waiting: Callable[[], AbstractContextManager[None]],
) -> None:
    """Send ``span`` on a transport that has nothing buffered.

    Even when cancelled, this returns only after the thread has let go of the span's file.
    ``waiting`` is entered around each wait for the client.
    """
    loop = asyncio.get_running_loop()
    # The transport closes its own descriptor whenever the client leaves, and the number could
    # then be another client's.
    socket_fd = os.dup(transport.get_extra_info("socket").fileno())
    try:
        offset, end = span.offset, span.offset + span.length
        while True:
            if not span.is_verified():
                raise UnsentError(end - offset, None)
            offset = await run_to_completion(
                loop.run_in_executor(_THREADS, _send_some, socket_fd, span.fd, offset, end)
            )
            if offset == end:
                return
            with waiting():
                await _writable(loop, socket_fd)
    finally:
        os.close(socket_fd)


def _send_some(socket_fd: int, file_fd: int, offset: int, end: int) -> int:
    """Send for as long as the client keeps up, and return the offset reached."""
    room = select.poll()
    room.register(socket_fd, select.POLLOUT)
    while offset < end and room.poll(_KEEP_THREAD_MS):
        try:
            sent = os.sendfile(socket_fd, file_fd, offset, end - offset)
        except BlockingIOError:
            break
        except ConnectionError:
            raise
        except OSError as error:
            raise UnsentError(end - offset, error) from None
        if not sent:
            raise UnsentError(end - offset, DamagedBlockError())
        offset += sent
    return offset


async def _writable(loop: asyncio.AbstractEventLoop, socket_fd: int) -> None:
    ready = asyncio.Event()
    loop.add_writer(socket_fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_writer(socket_fd)
