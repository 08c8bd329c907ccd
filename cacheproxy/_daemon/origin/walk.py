"""Every object under a prefix, or that matches a glob, in key order and with bounded memory.

Pages of one listing come one after another, so a large prefix is cut at its folders into ranges
that are listed at the same time. That starts only once pages show that there is much to list.
"""

import asyncio
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, TypeVar

from cacheproxy._daemon.model import ListedObject, ListPage, ListQuery, folder_of
from cacheproxy._protocol.errors import OriginRefusedError, OriginUnavailableError
from cacheproxy._protocol.globs import Glob
from cacheproxy._protocol.limits import MAX_KEY_BYTES
from cacheproxy._protocol.urls import ObjectUrl, shown

T = TypeVar("T")
Batches = AsyncGenerator[list[ListedObject], None]
PageSource = Callable[[ListQuery], Awaitable[ListPage]]

MAX_LISTINGS = 16
PAGES_AHEAD = 4
# A range wastes half of its last page on average, so it should be a few pages long.
_PAGES_PER_RANGE = 3
_MAX_PAGES_BETWEEN_SURVEYS = 16
# Folders are listed together, subfolders and all, while one page holds at least this many.
_TINY_FOLDERS_PER_PAGE = 8
_MAX_FOLDERS_BETWEEN_SAMPLES = 64

_key_of = attrgetter("key")


async def walk(list_page: PageSource, prefix: ObjectUrl, *, glob: Glob | None) -> Batches:
    """Batches that are never empty: the glob's matches in the bucket, or else all under ``prefix``.

    Close the generator to stop early.
    """
    bucket = Bucket(list_page, prefix)
    if glob is not None:
        batches = _GlobWalk(bucket, glob).under("", 0, MAX_LISTINGS)
    else:
        batches = _PrefixWalk(bucket, prefix.key, MAX_LISTINGS).batches()
    async with aclosing(batches):
        async for batch in batches:
            wanted = batch if glob is None else [each for each in batch if glob.matches(each.key)]
            if wanted:
                yield wanted


@dataclass(frozen=True, slots=True)
class Bucket:
    list_page: PageSource
    url: ObjectUrl

    async def pages(
        self, prefix: str, delimiter: str = "", start_after: str = "", token: str | None = None
    ) -> AsyncGenerator[ListPage, None]:
        if len(prefix.encode()) > MAX_KEY_BYTES:
            yield ListPage([], [], None)
            return
        url, last_key = self.url._replace(key=prefix), ""
        while True:
            page = await self.list_page(ListQuery(url, delimiter, token, start_after))
            keys = [last_key, *map(_key_of, page.objects)]
            if keys != sorted(keys):
                # Ranges would miss objects on such a server.
                raise OriginRefusedError(
                    f"the origin lists {shown(str(url))} out of order: name the objects in a "
                    "manifest instead"
                )
            yield page
            if page.next_token is None:
                return
            token, last_key = page.next_token, keys[-1]

    async def first_page(self, prefix: str, delimiter: str, start_after: str) -> ListPage:
        """The first that is not empty, or else the last."""
        async with aclosing(self.pages(prefix, delimiter, start_after)) as pages:
            async for page in pages:
                if page.objects or page.prefixes:
                    break
        return page


class _Ahead(Generic[T]):
    """Runs a generator in a task, a few items ahead of its reader, who must ``_stop`` it."""

    def __init__(self, items: AsyncGenerator[T, None]) -> None:
        self._ready: asyncio.Queue[T | Exception | None] = asyncio.Queue(PAGES_AHEAD - 1)
        self.task = asyncio.create_task(self._run(items), name="listing")

    async def next(self) -> T | None:
        item = await self._ready.get()
        if isinstance(item, Exception):
            raise item
        return item

    async def _run(self, items: AsyncGenerator[T, None]) -> None:
        try:
            async with aclosing(items):
                async for item in items:
                    await self._ready.put(item)
        except Exception as error:
            await self._ready.put(error)
        else:
            await self._ready.put(None)


async def _stop(readers: Iterable[_Ahead[T]]) -> None:
    if running := [reader.task for reader in readers if reader.task.cancel()]:
        await asyncio.wait(running)


class _Range:
    """The pages after ``start`` or ``token`` until one reaches ``end``, the next range's start."""

    def __init__(self, bucket: Bucket, prefix: str, start: str, token: str | None = None) -> None:
        self.start = self.reached = start
        self.end: str | None = None
        self.is_final = False
        self.pages = _Ahead(self._list(bucket.pages(prefix, "", start, token)))

    async def _list(self, pages: AsyncGenerator[ListPage, None]) -> AsyncGenerator[ListPage, None]:
        async with aclosing(pages):
            async for page in pages:
                self.is_final = page.next_token is None
                if page.objects:
                    self.reached = page.objects[-1].key
                yield page
                if self.end is not None and self.reached >= self.end:
                    return


class _PrefixWalk:
    """A range is left only once the keys have passed the next one's start, so there is no gap."""

    def __init__(self, bucket: Bucket, prefix: str, max_ranges: int) -> None:
        self._bucket = bucket
        self._prefix = prefix
        self._max_ranges = max_ranges
        self._ranges: deque[_Range] = deque()
        # Where ranges can start: the folders that the last survey found in its parent.
        self._parent = prefix
        self._folders: list[str] = []
        self._pages_until_survey = self._survey_gap = 1

    async def batches(self) -> Batches:
        ranges, last_key, width = self._ranges, "", 0
        # Where the last page's range began, and the token that continues it.
        start, token = "", None
        ranges.append(_Range(self._bucket, self._prefix, ""))
        try:
            while page := await ranges[0].pages.next():
                is_new_range = ranges[0].start != start
                if page.next_token is None and is_new_range:
                    # MinIO counts some keys from before start-after toward a page's size, and
                    # then calls the short page the last. So the range before goes on instead.
                    await _stop(each.pages for each in ranges)
                    ranges.clear()
                    ranges.append(_Range(self._bucket, self._prefix, start, token))
                    width = 0
                    continue
                yield page.objects[bisect_right(page.objects, last_key, key=_key_of) :]
                start, token = ranges[0].start, page.next_token
                if token is None:
                    self._check_end(last_key)
                    return
                if not page.objects:
                    continue
                last_key = max(last_key, page.objects[-1].key)
                # One more range for each page of use, and half as many for each that was of none.
                width = min(width + 1, self._max_ranges)
                passed = 0
                while len(ranges) > 1 and ranges[1].start <= last_key:
                    await _stop([ranges.popleft().pages])
                    width, passed = width // 2 if passed else width, passed + 1
                if len(ranges) < width and not ranges[-1].is_final:
                    await self._add_ranges(page.objects, width)
        finally:
            await _stop(each.pages for each in ranges)

    def _check_end(self, last_key: str) -> None:
        """MinIO takes a token whose listing it has lost for a start-after, and can end early."""
        last_key = max(last_key, self._ranges[0].reached)
        if any(each.reached > max(each.start, last_key) for each in self._ranges):
            url = self._bucket.url._replace(key=self._prefix)
            raise OriginUnavailableError(
                f"the origin ended the listing of {shown(str(url))} before objects that it had "
                "already shown: list it again"
            )

    async def _add_ranges(self, sample: list[ListedObject], width: int) -> None:
        if self._cut(sample, width):
            return
        self._pages_until_survey -= 1
        if self._pages_until_survey > 0:
            return
        self._parent, self._folders = self._parent_of(sample), []
        # With very small folders, a page of them covers too few pages of objects to pay.
        if _stride(sample, self._parent) * 4 <= max(len(sample), 4):
            page = await self._bucket.first_page(self._parent, "/", self._ranges[-1].reached)
            self._folders = sorted(page.prefixes)
        if self._cut(sample, width):
            self._survey_gap = 1
        else:
            self._survey_gap = min(2 * self._survey_gap, _MAX_PAGES_BETWEEN_SURVEYS)
        self._pages_until_survey = self._survey_gap

    def _cut(self, sample: list[ListedObject], width: int) -> bool:
        """Start ranges at the known folders, and say whether any was of use."""
        if not self._folders:
            return False
        stride, before = _stride(sample, self._parent), len(self._ranges)
        while len(self._ranges) < width:
            last = self._ranges[-1]
            index = bisect_right(self._folders, last.reached) + stride - 1
            if index >= len(self._folders):
                self._folders = []
                break
            last.end = self._folders[index]
            self._ranges.append(_Range(self._bucket, self._prefix, last.end))
        return len(self._ranges) > before

    def _parent_of(self, sample: list[ListedObject]) -> str:
        """The folder whose subfolders a page runs through, or the parent of the one it stays in."""
        first, last = sample[0].key, sample[-1].key
        folder = folder_of(first)
        while not last.startswith(folder):
            folder = folder_of(folder[:-1])
        if "/" not in first[len(folder) :] and "/" not in last[len(folder) :]:
            folder = folder_of(folder[:-1])
        return max(folder, self._prefix, key=len)


def _stride(sample: list[ListedObject], parent: str) -> int:
    """How many of ``parent``'s folders make a range, if they are like those in the sample."""
    skip = len(parent)
    keys = (listed.key for listed in sample if listed.key.startswith(parent))
    folders = {key[: key.find("/", skip) + 1] for key in keys}
    return max(1, _PAGES_PER_RANGE * (len(folders) - 1))


@dataclass(frozen=True, slots=True)
class _GlobWalk:
    """Goes down the folders that match, name by name. ``width`` is a branch's share of listings."""

    bucket: Bucket
    glob: Glob

    async def under(self, folder: str, depth: int, width: int) -> Batches:
        """What may match in a folder that matches the first ``depth`` names."""
        name, last_depth = self.glob.names[depth], len(self.glob.names) - 1
        while depth < last_depth and name and name.literals and len(name.literals) == 1:
            folder, depth = f"{folder}{name.literals[0]}/", depth + 1
            name = self.glob.names[depth]

        sources: Iterable[Batches]
        if name is None:
            sources = [_PrefixWalk(self.bucket, folder, width).batches()]
        elif depth == last_depth:
            sources = (self._objects(folder + head) for head in name.heads)
        elif name.literals:
            folders = sorted(f"{folder}{literal}/" for literal in name.literals)
            sources = [self._each(folders, depth + 1, width)]
        else:
            sources = (self._folders(folder, head, depth, width) for head in name.heads)
        for source in sources:
            async with aclosing(source):
                async for batch in source:
                    yield batch

    async def _objects(self, prefix: str) -> Batches:
        async with aclosing(self.bucket.pages(prefix, "/")) as pages:
            async for page in pages:
                yield page.objects

    async def _folders(self, parent: str, head: str, depth: int, width: int) -> Batches:
        name = self.glob.names[depth]
        assert name is not None
        async with aclosing(self.bucket.pages(parent + head, "/")) as pages:
            async for page in pages:
                folders = sorted(f for f in page.prefixes if name.match(f[len(parent) : -1]))
                count = MAX_LISTINGS
                while folders:
                    if len(folders) > _TINY_FOLDERS_PER_PAGE:
                        objects, covered = await self._sample(parent + head, folders)
                        yield objects
                        del folders[:covered]
                        if covered >= _TINY_FOLDERS_PER_PAGE:
                            continue
                    async with aclosing(self._each(folders[:count], depth + 1, width)) as batches:
                        async for batch in batches:
                            yield batch
                    del folders[:count]
                    count = min(2 * count, _MAX_FOLDERS_BETWEEN_SAMPLES)

    async def _sample(self, prefix: str, folders: list[str]) -> tuple[list[ListedObject], int]:
        """The objects of the first folders, as many as one page holds whole, and how many."""
        # A full stop sorts just before a slash, so this skips little but never the folder's marker.
        page = await self.bucket.first_page(prefix, "", f"{folders[0][:-1]}.")
        # Only its keys say how far the page reaches, since MinIO may wrongly call it the last.
        last_key = page.objects[-1].key if page.objects else ""
        covered = bisect_right(folders, last_key)
        covered -= covered > 0 and last_key.startswith(folders[covered - 1])
        if not covered:
            return [], 0
        # And a zero sorts just after one.
        start = bisect_left(page.objects, folders[0], key=_key_of)
        end = bisect_left(page.objects, f"{folders[covered - 1][:-1]}0", key=_key_of)
        return page.objects[start:end], covered

    async def _each(self, folders: list[str], depth: int, width: int) -> Batches:
        at_once = min(width, len(folders))
        waiting = deque(folders)
        running: deque[_Ahead[list[ListedObject]]] = deque()
        try:
            while waiting or running:
                while waiting and len(running) < at_once:
                    running.append(_Ahead(self.under(waiting.popleft(), depth, width // at_once)))
                while (batch := await running[0].next()) is not None:
                    yield batch
                running.popleft()
        finally:
            await _stop(running)
