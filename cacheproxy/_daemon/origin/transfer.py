"""A stretch of one version, resumed where it stopped if the body is cut or falls silent."""

import time
from typing import Self

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.base import Download
from cacheproxy._daemon.origin.client import Failures, OriginClient
from cacheproxy._daemon.origin.refusals import changed
from cacheproxy._daemon.origin.sweep import Timeout
from cacheproxy._protocol.errors import (
    OriginTimeoutError,
    OriginUnavailableError,
    RangeNotSatisfiableError,
)
from cacheproxy._protocol.urls import shown

# A silent body is asked for again this early if a hedge is to spare. It doubles each time.
_FIRST_SILENCE_S = 2.0


class Transfer:
    info: ObjectInfo
    _download: Download

    def __init__(self, client: OriginClient, url: AllowedUrl, start: int, end: int | None) -> None:
        self.client = client
        self.url = url
        # For a body that stops.
        self.share_of_deadline = 1.0
        self._position = start
        self._end = end
        self._surplus = b""
        self._silence_s = _FIRST_SILENCE_S

    @classmethod
    async def begin(
        cls,
        client: OriginClient,
        url: AllowedUrl,
        start: int = 0,
        end: int | None = None,
        known: ObjectInfo | None = None,
        after: Failures | None = None,
    ) -> Self:
        """Ask for bytes of the ``known`` version, or else the current. The caller closes it."""
        # Without a range, the answer carries the object's checksum.
        is_whole = known is not None and (start, end) == (0, known.size)
        transfer = cls(client, url, start, None if is_whole else end)
        info = transfer.info = await transfer._ask(known, after)
        transfer._end = info.size if end is None else min(end, info.size)
        return transfer

    async def read(self, most: int) -> bytes:
        """Between one and ``most`` bytes. The caller knows how many are left."""
        piece = self._surplus or await self._next()
        self._surplus = piece[most:]
        return piece[:most]

    def close(self) -> None:
        self._download.close()

    async def _next(self) -> bytes:
        failures = None
        while True:
            try:
                if self._download.is_at_hand:
                    piece = await self._download.read()
                else:
                    failures = failures or self.client.no_failures(self.share_of_deadline)
                    piece = await self._progress(failures)
            except (OriginUnavailableError, MemoryError) as cause:
                failures = failures or self.client.no_failures(self.share_of_deadline)
                error = cause if isinstance(cause, OriginUnavailableError) else self._lost()
                self.client.counters.errors[error.code] += 1
                self._download.close()
                await self.client.pause_after(error, failures)
                await self._ask(self.info, failures)
            else:
                if not piece:
                    raise changed(self.url)
                self._position += len(piece)
                self.client.counters.fetched_bytes += len(piece)
                return piece

    async def _progress(self, failures: Failures) -> bytes:
        left_s = failures.give_up_at - time.monotonic()
        patience_s = min(self.client.settings.progress_timeout_s, left_s)
        silent_s = 0.0
        while silent_s < patience_s:
            step_s = min(self._silence_s, patience_s - silent_s)
            try:
                with Timeout(self.client.sweep, time.monotonic() + step_s):
                    return await self._download.read()
            except TimeoutError:
                silent_s += step_s
                if silent_s < patience_s and self.client.hedging["get"].take(silent_s):
                    self.client.counters.hedges += 1
                    self._silence_s *= 2
                    break
        raise OriginTimeoutError(
            f"the origin stopped sending {shown(str(self.url))}: try again, or raise "
            "--progress-timeout and --read-deadline"
        )

    async def _ask(self, known: ObjectInfo | None, after: Failures | None) -> ObjectInfo:
        url, start, end = self.url, self._position, self._end
        version = None if known is None else known.version
        try:
            self._download = await self.client.ask(
                url, "get", lambda origin: origin.get(url, start, end, version), after
            )
        except RangeNotSatisfiableError:
            if known is None:
                raise
            # The pinned version had those bytes.
            raise changed(url) from None
        if known is not None and self._download.info.size != known.size:
            self.close()
            raise changed(url)
        return self._download.info

    def _lost(self) -> OriginUnavailableError:
        return OriginUnavailableError(
            f"the daemon lost its connection for {shown(str(self.url))}, most likely for lack of "
            "memory: try again"
        )
