"""The one place that decides whether a URL is a prefix or a glob. What exists as written wins."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Protocol

from cacheproxy._daemon.origin.walk import Batches, Bucket, PageSource, walk
from cacheproxy._protocol.errors import AccessDeniedError
from cacheproxy._protocol.globs import Glob, Members, escape, has_wildcard, is_glob
from cacheproxy._protocol.urls import ObjectUrl

_URLS_A_TURN = 256


@dataclass(frozen=True, slots=True)
class Pattern:
    """All under ``prefix``. With a glob, only its matches, and the prefix is their folder."""

    prefix: ObjectUrl
    glob: Glob | None = None


class Keys(Protocol):
    """What exists in one bucket."""

    async def first(self, prefix: str) -> str | None:
        """The lowest key that starts with ``prefix``."""

    def matches(self, pattern: Pattern) -> AsyncGenerator[object]: ...


async def read_pattern(url: ObjectUrl, keys: Keys) -> Pattern:
    """In this order: a key or folder as written, a glob that matches, the start of some key."""
    *folders, last = url.key.split("/")
    folder = ""
    for name in folders:
        if is_glob(name) and await keys.first(f"{folder}{name}/") is None:
            return await _as_glob(url, folder)
        folder += f"{name}/"
    if not is_glob(last):
        return Pattern(url)
    first = await keys.first(url.key)
    if first is None:
        return await _as_glob(url, folder)
    if first == url.key or await keys.first(f"{url.key}/") is not None:
        return Pattern(url)
    pattern = await _as_glob(url, folder)
    async with aclosing(keys.matches(pattern)) as matches:
        return pattern if await anext(matches, None) else Pattern(url)


async def _as_glob(url: ObjectUrl, folder: str) -> Pattern:
    rest = url.key.removeprefix(folder)
    if rest.endswith("/") and not has_wildcard(rest):
        rest += "**"  # {train,val}/ is two prefixes, as it would be in a shell.
    # A long pattern with many choices takes a while to compile.
    return Pattern(url._replace(key=folder), await asyncio.to_thread(Glob, escape(folder) + rest))


class Listed:
    """The objects that a URL stands for at the origin."""

    def __init__(self, list_page: PageSource, url: ObjectUrl) -> None:
        self.pattern = Pattern(url)
        # Once the batches have ended: which members of the braces are absent, if only some are.
        self.shortfall: str | None = None
        self._list_page = list_page
        self._url = url

    async def batches(self, *, may_glob: bool = True) -> Batches:
        """``pattern`` is settled before the first."""
        if may_glob:
            self.pattern = await read_pattern(self._url, self)
        members = self.pattern.glob and Members(self.pattern.glob)
        async with aclosing(self.matches(self.pattern)) as batches:
            async for batch in batches:
                if members:
                    members.note(listed.key for listed in batch)
                yield batch
        self.shortfall = members.shortfall(str(self._url)) if members else None

    async def first(self, prefix: str) -> str | None:
        try:
            page = await Bucket(self._list_page, self._url).first_page(prefix, "", "")
        except AccessDeniedError:
            # The rights to list a/ and b/ do not cover the text {a,b}/.
            return None
        return page.objects[0].key if page.objects else None

    def matches(self, pattern: Pattern) -> Batches:
        return walk(self._list_page, pattern.prefix, glob=pattern.glob)


class Cached:
    """The same among the cache's URLs and some ``others``, which needs no origin."""

    def __init__(
        self,
        urls_under: Callable[[str], AsyncIterator[list[str]]],
        url: ObjectUrl | None,
        others: list[str],
    ) -> None:
        self._urls_under = urls_under
        self._root = "" if url is None else str(url._replace(key=""))
        self._others = others

    async def matches(self, pattern: Pattern | None) -> AsyncGenerator[list[str]]:
        """With no pattern, all. The loop gets its turns."""
        glob, cut = pattern and pattern.glob, len(self._root)
        async for urls in self._under("" if pattern is None else str(pattern.prefix)):
            for start in range(0, len(urls), _URLS_A_TURN):
                some = urls[start : start + _URLS_A_TURN]
                if found := [url for url in some if glob.matches(url[cut:])] if glob else some:
                    yield found
                await asyncio.sleep(0)

    async def first(self, prefix: str) -> str | None:
        lowest: list[str] = []
        async for urls in self._under(self._root + prefix):
            lowest = [min(lowest + urls)] if urls else lowest
        return lowest[0].removeprefix(self._root) if lowest else None

    async def _under(self, prefix: str) -> AsyncIterator[list[str]]:
        yield [url for url in self._others if url.startswith(prefix)]
        async for urls in self._urls_under(prefix):
            yield urls
