"""A GET that is sent with no task, since most answers for small objects need none.

All that is out of the ordinary is left to ``Transfer``, which takes the answer over: a refusal, a
large object, a cut body, or a wait that calls for a hedge.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.answer import FULL_BYTES, Answer
from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.client import Failures, OriginClient
from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._daemon.origin.transport import taking_over
from cacheproxy._protocol.errors import CacheProxyError

# A connection stops reading a longer body until someone takes from it.
MOST_BYTES = FULL_BYTES - 1


class HeadStart:
    __slots__ = ("_answer", "_on_end", "_origin", "body", "client", "info", "sent_at", "url")

    def __init__(
        self, client: OriginClient, url: AllowedUrl, answer: Answer, on_end: "OnEnd"
    ) -> None:
        self.client = client
        self.url = url
        self.sent_at = time.monotonic()
        # At its end: the whole object, or else None.
        self.info: ObjectInfo | None = None
        self.body = b""
        self._origin: Origin = client.origin
        self._answer = answer
        self._on_end = on_end
        answer.on_news = self._look
        client.counters.in_flight += 1
        patience_s = min(client.hedging["get"].delay_s, client.settings.first_byte_timeout_s)
        client.sweep.watch(self, self.sent_at + (0 if answer.has_ended else patience_s))

    @classmethod
    def begin(cls, client: OriginClient, url: AllowedUrl, on_end: "OnEnd") -> bool:
        """False if the request would have to wait, for a connection or for credentials."""
        if (answer := client.origin.start_get(url)) is not None:
            cls(client, url, answer, on_end)
        return answer is not None

    async def transfer(self, after: Failures) -> Transfer:
        """For one that has ended with no ``info``."""
        after.sent_at = self.sent_at
        with taking_over(self._answer):
            return await Transfer.begin(self.client, self.url, after=after)

    def on_due(self) -> None:
        self._end()

    def _look(self) -> None:
        answer = self._answer
        length = answer.content_length
        if answer.status == 200 and length is not None and length <= MOST_BYTES:
            if not answer.has_ended:
                return
            with suppress(CacheProxyError):
                if answer.buffered_bytes == length and "Content-Range" not in answer.headers:
                    info = self._origin.info_of_whole(answer, self.url, length)
                    # Otherwise it takes a second request to learn of its checksum.
                    self.info = info if info and (info.checksums or info.complete) else None
        if self.info is not None:
            self.body = answer.take()
            self.client.note_whole_get(time.monotonic() - self.sent_at, len(self.body))
        self._end()

    def _end(self) -> None:
        self._answer.on_news = None
        self.client.sweep.forget(self)
        self.client.counters.in_flight -= 1
        self._on_end(self)


OnEnd = Callable[[HeadStart], None]
