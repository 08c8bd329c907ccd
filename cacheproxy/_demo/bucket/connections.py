"""The limits on a connection: how many requests it carries, and how long it may be idle."""

import asyncio
from dataclasses import dataclass

from cacheproxy._demo.bucket.faults import Behaviour


@dataclass(slots=True)
class Connection:
    transport: asyncio.BaseTransport
    requests: int = 0
    _idle_timer: asyncio.TimerHandle | None = None

    def begin_request(self, behaviour: Behaviour) -> bool:
        """Say whether this request is the connection's last."""
        self.stop_timer()
        self.requests += 1
        limit = behaviour.requests_per_connection
        return limit is not None and self.requests >= limit

    def await_request(self, behaviour: Behaviour) -> None:
        if behaviour.idle_timeout_s is not None and not self.transport.is_closing():
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(behaviour.idle_timeout_s, self.transport.close)

    def stop_timer(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
