"""What lies under a URL: one timed listing, of which only totals and a sample are kept."""

import asyncio
import random
import time
from collections import Counter
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from cacheproxy._daemon.model import ListedObject, ListPage, ListQuery
from cacheproxy._daemon.origin.base import Origin
from cacheproxy._daemon.origin.patterns import Listed
from cacheproxy._daemon.origin.storage_classes import ARCHIVED, storage_class_of
from cacheproxy._doctor.origin import retried
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    CacheProxyError,
    CredentialsError,
    NotFoundError,
    OriginRefusedError,
)
from cacheproxy._protocol.globs import no_match
from cacheproxy._protocol.urls import ObjectUrl, shown

_SAMPLE = 4096


class Dataset(Struct, kw_only=True):
    objects: int
    bytes: int
    median_bytes: int
    largest_bytes: int
    # The number of objects in each.
    storage_classes: dict[str, int]
    listing_s: float
    listing_requests: int
    # "all"; "part" if time ran out, so that the totals are too low; or "scaled" to a given count.
    counted: str = "all"

    @property
    def mean_bytes(self) -> float:
        return self.bytes / self.objects


class Survey(NamedTuple):
    dataset: Dataset
    # Readable objects, picked evenly and in random order.
    sample: list[ListedObject]


class _Totals:
    def __init__(self) -> None:
        self.objects = self.bytes = self.largest_bytes = 0
        self.classes: Counter[str] = Counter()
        self.sample: list[ListedObject] = []
        self.chance = random.Random(0)

    def add(self, listed: ListedObject) -> None:
        size = listed.info.size
        if not size and listed.key.endswith("/"):
            return  # It only marks a folder.
        self.objects += 1
        self.bytes += size
        self.largest_bytes = max(self.largest_bytes, size)
        self.classes[storage_class_of(listed.info)] += 1
        if len(self.sample) < _SAMPLE:
            self.sample.append(listed)
        elif (place := self.chance.randrange(self.objects)) < _SAMPLE:
            self.sample[place] = listed


class _Lister:
    def __init__(self, origin: Origin, timeout_s: float) -> None:
        self._origin = origin
        self._timeout_s = timeout_s
        self.requests = 0

    async def __call__(self, query: ListQuery) -> ListPage:
        return await retried(partial(self._attempt, query), query.prefix, self._timeout_s)

    async def _attempt(self, query: ListQuery) -> ListPage:
        self.requests += 1
        return await self._origin.list_page(query)


async def survey(
    origin: Origin, url: ObjectUrl, *, budget_s: float, timeout_s: float, objects: int | None
) -> Survey:
    """``objects`` is the true count, for a listing that does not end within the budget."""
    totals, lister = _Totals(), _Lister(origin, timeout_s)
    selected = Listed(lister, url)
    began = time.monotonic()
    try:
        is_whole = await _list(selected, totals, budget_s)
    except AccessDeniedError as denied:
        if isinstance(denied, CredentialsError) or not url.key:
            raise
        # A role may read and not list. One object still tells how far away the bucket is.
        try:
            async with asyncio.timeout(timeout_s):
                totals.add(ListedObject(url.key, await origin.stat(url)))
        except (CacheProxyError, TimeoutError):
            raise AccessDeniedError(
                f"{denied}. If it may read but not list, give the URL of one object"
            ) from None
        is_whole = False
    listing_s = time.monotonic() - began
    if not totals.objects:
        if selected.pattern.glob is not None:
            raise NotFoundError(no_match(str(url), as_glob=True))
        raise NotFoundError(f"there is no object under {shown(str(url))}: check the prefix")
    if selected.shortfall is not None:
        raise NotFoundError(selected.shortfall)

    sizes = sorted(listed.info.size for listed in totals.sample)
    scale = 1.0 if is_whole or objects is None else objects / totals.objects
    dataset = Dataset(
        objects=round(totals.objects * scale),
        bytes=round(totals.bytes * scale),
        median_bytes=sizes[len(sizes) // 2],
        largest_bytes=totals.largest_bytes,
        storage_classes={name: round(n * scale) for name, n in totals.classes.most_common()},
        listing_s=listing_s,
        listing_requests=lister.requests,
        counted="all" if is_whole else "part" if objects is None else "scaled",
    )
    sample = [listed for listed in totals.sample if storage_class_of(listed.info) not in ARCHIVED]
    if not sample:
        raise OriginRefusedError(
            f"the objects under {shown(str(url))} are archived "
            f"({', '.join(sorted(ARCHIVED & set(totals.classes)))}): restore them, and copy them "
            "to the standard class"
        )
    totals.chance.shuffle(sample)
    return Survey(dataset, sample)


async def _list(selected: Listed, totals: _Totals, budget_s: float) -> bool:
    """Whether the listing reached its end. The budget starts with the first object."""
    limit = asyncio.timeout(None)
    try:
        async with limit, aclosing(selected.batches()) as batches:
            async for batch in batches:
                for listed in batch:
                    totals.add(listed)
                if totals.objects and limit.when() is None:
                    limit.reschedule(asyncio.get_running_loop().time() + budget_s)
    except TimeoutError:
        if not limit.expired():
            raise
    return not limit.expired()
