"""A stretch of one version, resumed where it stopped if the body is cut or falls silent."""

import asyncio
import time
from typing import Self

from cacheproxy._daemon.access import AllowedUrl
from cacheproxy._daemon.origin.base import Download
from cacheproxy._daemon.origin.client import Failures, OriginClient
from cacheproxy._daemon.origin.refusals import changed
from cacheproxy._protocol.errors import (
    OriginTimeoutError,
    OriginUnavailableError,
    RangeNotSatisfiableError,
)
from cacheproxy._protocol.urls import ObjectUrl, shown

# A silent body is asked for again this early if a hedge is to spare. It doubles each time.
_FIRST_SILENCE_S = 2.0


class Transfer:
    def __init__(
        self, client: OriginClient, url: AllowedUrl, download: Download, start: int, end: int | None
    ) -> None:
        self.info = download.info
        self.client = client
        self.url = url
        self._download = download
        self._position = start
        self._end = self.info.size if end is None else min(end, self.info.size)
        self._surplus = b""
        self._silence_s = _FIRST_SILENCE_S

    @classmethod
    async def begin(
        cls,
        client: OriginClient,
        url: AllowedUrl,
        start: int = 0,
        end: int | None = None,
        version: str | None = None,
        after: Failures | None = None,
    ) -> Self:
        """The caller closes the result."""
        download = await _ask(client, url, start, end, version, after)
        return cls(client, url, download, start, end)

    async def read(self, most: int) -> bytes:
        """Between one and ``most`` bytes. The caller knows how many are left."""
        piece = self._surplus or await self._next()
        self._surplus = piece[most:]
        return piece[:most]

    def close(self) -> None:
        self._download.close()

    async def _next(self) -> bytes:
        failures = self.client.no_failures()
        while True:
            try:
                is_at_hand = self._download.is_at_hand
                piece = await (self._download.read() if is_at_hand else self._progress(failures))
            # aiohttp raises the last after its connection has died for lack of memory.
            except (OriginUnavailableError, MemoryError, RuntimeError) as cause:
                error = cause if isinstance(cause, OriginUnavailableError) else _lost(self.url)
                self.client.counters.errors[error.code] += 1
                self._download.close()
                await self.client.pause_after(error, failures)
                await self._resume(failures)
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
                async with asyncio.timeout(step_s):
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

    async def _resume(self, failures: Failures) -> None:
        self._download = await _ask(
            self.client, self.url, self._position, self._end, self.info.version, failures
        )
        if self._download.info.size != self.info.size:
            raise changed(self.url)


def _lost(url: ObjectUrl) -> OriginUnavailableError:
    return OriginUnavailableError(
        f"the daemon lost its connection for {shown(str(url))}, most likely for lack of memory: "
        "try again"
    )


async def _ask(
    client: OriginClient,
    url: AllowedUrl,
    start: int,
    end: int | None,
    version: str | None,
    after: Failures | None,
) -> Download:
    try:
        return await client.download(
            url, lambda origin: origin.get(url, start, end, version), after
        )
    except RangeNotSatisfiableError:
        if version is None:
            raise
        # The pinned version had those bytes.
        raise changed(url) from None
