"""Makes, lists and ends pins. One is on a disk before anything is fetched for it."""

import asyncio
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import TypeVar

from cacheproxy._daemon.blocks import block_count
from cacheproxy._daemon.cache.disk import Disk
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.cache.inventory import in_turns, stored_of
from cacheproxy._daemon.policy.keeping import Draft, Pin, fingerprint, needs_of
from cacheproxy._daemon.status import PinStatus
from cacheproxy._daemon.tasks import Tasks
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import (
    CacheProxyError,
    DoesNotFitError,
    LimitExceededError,
    NotFoundError,
)
from cacheproxy._protocol.limits import MAX_PINS
from cacheproxy._protocol.sizes import show_size
from cacheproxy._protocol.urls import shown

T = TypeVar("T")

_SAVE_PATIENCE_S = 30.0
_PARTS_A_TURN = 16
_BLOCKS_A_TURN = 512


class Pins:
    def __init__(
        self, cache: CacheIndex, disks: list[Disk], tasks: Tasks, clock: Callable[[], float]
    ) -> None:
        self._cache = cache
        self._disks = disks
        self._tasks = tasks
        self._clock = clock
        self._changing = asyncio.Lock()

    @property
    def _pins(self) -> dict[str, Pin]:
        return self._cache.keeping.pins

    def __len__(self) -> int:
        return len(self._pins)

    def add_to(self, draft: Draft, url: str, size: int) -> None:
        charge, whole_blocks = self._cache.space.charge, block_count(size) - 1
        last_bytes = size - whole_blocks * BLOCK_BYTES
        draft.add(url, size, whole_blocks * charge(url, BLOCK_BYTES) + charge(url, last_bytes))

    async def add(self, name: str, draft: Draft, most_objects: int) -> Pin:
        """In place of any of that name. Raises ``DoesNotFitError``, and then changes nothing."""
        pin = Pin(name, self._clock(), 0, array("Q"), array("Q"))
        await _in_steps(draft.move_to(pin))
        async with self._changing:
            others = [other for other in self._pins.values() if other.name != name]
            if len(others) >= MAX_PINS:
                raise LimitExceededError(f"there are {MAX_PINS} pins: unpin some")
            await self._check_room(pin, others, most_objects)
            await asyncio.shield(self._tasks.spawn(self._change([*others, pin])))
        return pin

    async def remove(self, name: str) -> PinStatus:
        async with self._changing:
            if name not in self._pins:
                raise NotFoundError(f"there is no pin {shown(name)}: `cacheproxy pin` lists them")
            (status,) = await self.statuses([name])
            others = [pin for pin in self._pins.values() if pin.name != name]
            await asyncio.shield(self._tasks.spawn(self._change(others)))
        return status

    async def mark(self) -> None:
        """Tell eviction of each cached block that is pinned, or is so no longer."""
        cache, table = self._cache, self._cache.table
        for slots in table.turns() if self._pins or cache.eviction.pinned_blocks else ():
            for start in slots[::_BLOCKS_A_TURN]:
                some = range(start, min(slots.stop, start + _BLOCKS_A_TURN))
                for slot in compress(some, table.file_ids[some.start : some.stop]):
                    cache.review(table.block(slot))
                await asyncio.sleep(0)

    async def statuses(self, names: Iterable[str] | None = None) -> list[PinStatus]:
        pins = [self._pins[name] for name in sorted(names or self._pins) if name in self._pins]
        found = [
            (it, PinStatus(it.name, it.pinned_at, len(it.fingerprints), it.size)) for it in pins
        ]
        if pins:
            async for urls in in_turns(self._cache.urls_under("")):
                for url in urls:
                    key = fingerprint(url)
                    owners = [status for pin, status in found if pin.has(key)]
                    if owners and (stored := stored_of(self._cache, url)):
                        for status in owners:
                            status.cached_objects += stored.cached_bytes == stored.size
                            status.cached_bytes += stored.cached_bytes
        return [status for _, status in found]

    async def _change(self, pins: list[Pin]) -> None:
        """It is a task of its own, so that a client which leaves cannot leave it half done."""
        before = list(self._pins.values())
        self._replace(pins)
        disks = [disk for disk in self._disks if disk.volume.is_present and disk.state != "hung"]
        savings = [self._tasks.spawn(disk.save_pins()) for disk in disks]
        done = (await asyncio.wait(savings, timeout=_SAVE_PATIENCE_S))[0] if savings else set()
        if not (is_saved := any(saving.result() for saving in done)):
            self._replace(before)
        await self.mark()
        if not is_saved:
            raise CacheProxyError("no cache disk could record the pins: see `cacheproxy status`")

    def _replace(self, pins: list[Pin]) -> None:
        keeping = self._cache.keeping
        keeping.take_if_newer(max(time.time_ns(), keeping.changed_ns + 1), pins)

    async def _check_room(self, pin: Pin, others: list[Pin], most_objects: int) -> None:
        parts = await _in_steps(needs_of([*others, pin]))
        objects, needed_bytes = map(sum, zip(*parts, strict=True))
        limit_bytes = self._cache.space.limit_bytes
        if needed_bytes > limit_bytes:
            others_bytes = sum(size for _, size in await _in_steps(needs_of(others)))
            raise DoesNotFitError(
                f"the pin {shown(pin.name)} of {show_size(pin.size)} needs "
                f"{show_size(needed_bytes - others_bytes)} more on the disk, and other pins take "
                f"{show_size(others_bytes)} of the cache's {show_size(limit_bytes)}: raise "
                "--cache-size, pin less, or unpin another"
            )
        if objects > most_objects:
            raise DoesNotFitError(
                f"with {shown(pin.name)}, {objects:,} objects would be pinned, and the cache takes "
                f"{most_objects:,}: raise --max-blocks, pin less, or unpin another"
            )


async def _in_steps(steps: Iterator[T]) -> list[T]:
    results = []
    for result in steps:
        results.append(result)
        if len(results) % _PARTS_A_TURN == 0:
            await asyncio.sleep(0)
    return results
