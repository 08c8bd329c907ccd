"""The budget for client connections, shared by every front.

When it runs out, connections that only wait for their client give way: idle ones first, then
those whose client has stopped in the middle of a request or an answer.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from cacheproxy._protocol.errors import DaemonUnavailableError

# A socket, its duplicate for sendfile, a block file and a connection to the origin.
_DESCRIPTORS_PER_CONNECTION = 4
# For prefetches, batches that read ahead, and the catalogue.
_RESERVED_DESCRIPTORS = 8192
_MAX_CONNECTIONS = 16_384
# A shorter wait is a client at work.
_PATIENCE_S = 0.25


def connection_limit(descriptor_limit: int) -> int:
    """How many clients a process with this many descriptors can serve at once."""
    spare = descriptor_limit - min(descriptor_limit // 2, _RESERVED_DESCRIPTORS)
    return max(1, min(spare // _DESCRIPTORS_PER_CONNECTION, _MAX_CONNECTIONS))


class Connections:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.displaced = 0
        self.refused = 0
        self._open: set[asyncio.Transport] = set()
        self._busy: set[asyncio.Transport] = set()
        # Since when each has waited for its client, longest first.
        self._idle: dict[asyncio.Transport, float] = {}
        self._stalled: dict[asyncio.Transport, float] = {}
        self._none_busy: asyncio.Event | None = None

    def __len__(self) -> int:
        return len(self._open)

    @property
    def busy(self) -> int:
        """How many requests are being answered."""
        return len(self._busy)

    def opened(self, transport: asyncio.Transport) -> None:
        self._open.add(transport)
        self._make_room()
        self._idle[transport] = monotonic()

    def closed(self, transport: asyncio.Transport) -> None:
        self._open.discard(transport)
        self._idle.pop(transport, None)
        self._stalled.pop(transport, None)

    def mark_busy(self, transport: asyncio.Transport) -> None:
        self._idle.pop(transport, None)
        self._busy.add(transport)

    def mark_idle(self, transport: asyncio.Transport) -> None:
        self._busy.discard(transport)
        if transport in self._open:
            self._idle.setdefault(transport, monotonic())
        if self._none_busy is not None and not self._busy:
            self._none_busy.set()

    @contextmanager
    def stalled(self, transport: asyncio.Transport) -> Iterator[None]:
        """Around a wait for the client to read or write."""
        if transport in self._open:
            self._stalled[transport] = monotonic()
        try:
            yield
        finally:
            self._stalled.pop(transport, None)

    def check_room(self) -> None:
        """Refuse a request that came in over the limit, if nobody can give way to it."""
        if len(self._open) > self.limit and not self._make_room():
            self.refused += 1
            raise DaemonUnavailableError(
                f"all {self.limit} client connections are in use: try again, "
                "or start the daemon with a higher `ulimit -n`"
            )

    async def drained(self) -> None:
        """Wait until no request is being answered."""
        if self._busy:
            self._none_busy = asyncio.Event()
            await self._none_busy.wait()

    def abort_all(self) -> None:
        for transport in list(self._open):
            transport.abort()

    def _make_room(self) -> bool:
        while len(self._open) > self.limit:
            victim = self._least_missed()
            if victim is None:
                return False
            self.displaced += 1
            self.closed(victim)
            victim.abort()
        return True

    def _least_missed(self) -> asyncio.Transport | None:
        now = monotonic()
        for waiting in (self._idle, self._stalled):
            longest = next(iter(waiting), None)
            if longest is not None and now - waiting[longest] >= _PATIENCE_S:
                return longest
        return next(iter(self._idle), None)
