"""Warms the rest of a folder after its first misses, while that fits in free space."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from cachetools import TTLCache

from cacheproxy._daemon.access import Access, AllowedUrl
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.fill.listings import Listings
from cacheproxy._daemon.model import Entry, ListQuery, folder_of
from cacheproxy._daemon.prefetch.jobs import Jobs
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import ObjectUrl

_JOB = "auto-warm"
_MISSES_TO_WARM = 2
_MOST_FOLDERS = 65_536
_FOLDERS_AT_ONCE = 8
_FORGET_AFTER_S = 900.0
_POLL_S = 30.0


@dataclass(eq=False)
class AutoWarm:
    prefixes: tuple[str, ...]
    _jobs: Jobs
    _listings: Listings
    _cache: CacheIndex
    _access: Access
    _tasks: Tasks
    _clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._misses: TTLCache[ObjectUrl, Iterator[int]]
        self._misses = TTLCache(_MOST_FOLDERS, _FORGET_AFTER_S, self._clock)
        self._turns = asyncio.Semaphore(_FOLDERS_AT_ONCE)

    def note_miss(self, url: AllowedUrl) -> None:
        text = str(url)
        if not text.startswith(self.prefixes):
            return
        # A prefix may end within the folder, and nothing outside it is warmed.
        widest = min((p for p in self.prefixes if text.startswith(p)), key=len)
        key = max(folder_of(url.key), widest.split("/", 3)[3], key=len)
        folder = url._replace(key=key)
        misses = next(self._misses.setdefault(folder, count(1)))
        if misses == _MISSES_TO_WARM and self._access.may_read(str(folder)):
            self._tasks.spawn(self._warm(folder))

    async def _warm(self, folder: AllowedUrl) -> None:
        async with self._turns:
            name = f"{_JOB} {folder}"
            try:
                with suppress(CacheProxyError):
                    status = await self._jobs.post(
                        self._entries(folder), job=name, warm=True, speculative=True
                    )
                    while status.state == "running":
                        status = await self._jobs.wait(status.id, _POLL_S)
            finally:
                self._jobs.close_job(name)

    async def _entries(self, folder: AllowedUrl) -> AsyncIterator[list[Entry]]:
        space, root = self._cache.space, str(folder._replace(key=""))
        free_bytes, token = space.free_bytes, None
        while free_bytes > 0 and self._access.may_read(str(folder)):
            page = await self._listings.page(folder, ListQuery(folder, "/", token))
            entries: list[Entry] = []
            for listed in page.objects:
                text = root + listed.key
                if text not in self._cache:
                    free_bytes -= space.charge(text, listed.info.size)
                    if free_bytes > 0:
                        entries.append(text)
            yield entries
            if (token := page.next_token) is None:
                return
