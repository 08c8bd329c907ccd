"""One cache folder from its opening to its closing: it may be late, be removed or vanish."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.cache.recovery import DiskRecovery
from cacheproxy._daemon.status import DiskState, DiskUsage
from cacheproxy._daemon.store.catalogue import Catalogue
from cacheproxy._daemon.store.folder import DiskRoom, Folder
from cacheproxy._daemon.store.pin_files import read_pins, write_pins
from cacheproxy._protocol.errors import StartupError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Disk:
    def __init__(
        self, number: int, folder: Folder, cache: CacheIndex, recovery: DiskRecovery
    ) -> None:
        self.folder = folder
        self.recovery = recovery
        self.volume = cache.volume[number]
        self.persistence = cache.persistence[number]
        # Its catalogue was opened, in this start.
        self.has_opened = False
        # Why it is out of use.
        self.error: Exception | None = None
        self._device = "an unknown device"
        self._cache = cache
        self._is_in_use = asyncio.Lock()
        # Of the pins that it has.
        self._pins_changed_ns = 0
        self._is_saving_pins = asyncio.Lock()

    async def open(self, *, may_create: bool, disks: int) -> None:
        """A failure is left in ``error``."""
        async with self._is_in_use:
            try:
                if self.has_opened or not (room := await self._call(self._open, may_create)):
                    return
            except (OSError, StartupError) as error:
                self.error = error
                return
            self.volume.space.open(room, disks)
            self.persistence.attach(
                Catalogue(self.folder.catalogue, self.volume.space.journal_bytes)
            )
            self._pins_changed_ns, pins = await self._call(read_pins, self.folder.path)
            self._cache.keeping.take_if_newer(self._pins_changed_ns, pins)
            await self.recovery.open()
            self.has_opened, self.error = True, None

    async def restore(self) -> None:
        """Take back the lock and write the catalogue anew, if someone has removed either."""
        async with self._is_in_use:
            try:
                if not await self._call(self._reopen_unless_intact):
                    return
            except (OSError, StartupError) as error:
                if self.volume.is_present:
                    self.error = error
                    self.warn_of_loss()
                    self.volume.note_loss()
                    self.persistence.is_away = True
                return
            path = str(self.folder.path)
            log.warning("the cache folder %r was gone, whole or in part, and is made again", path)
            if not self.volume.is_present:
                await self._cache.drop_disk(self.volume.number)
                self.volume.note_arrival()
            self.error, self.persistence.is_away = None, False
            self._pins_changed_ns = 0
            self.persistence.rebuild()
            await self.persistence.flush()
            if not self.recovery.is_loading:
                await self.recovery.reconcile()

    async def save_pins(self) -> bool:
        """Unless it has them as they are. False if that fails."""
        async with self._is_saving_pins:
            changed_ns, pins = self._cache.keeping.changed_ns, self._cache.keeping.pins
            if self._pins_changed_ns != changed_ns:
                try:
                    await self._call(write_pins, self.folder.path, changed_ns, pins.values())
                except OSError:
                    self.volume.count_error()
                    return False
                self._pins_changed_ns = changed_ns
        return True

    async def measure(self) -> None:
        try:
            self.volume.note_disk(*await self._call(self.folder.measure))
        except OSError:
            # The disk need not rest for this: a folder that was removed is soon made again.
            self.volume.count_error()

    def warn_of_loss(self) -> None:
        reason = self.error or "it does not answer"
        log.warning("nothing is cached in %r until it is back: %s", str(self.folder.path), reason)

    def usage(self) -> DiskUsage:
        volume = self.volume
        return DiskUsage(
            directory=str(self.folder.path),
            device=self._device,
            state=self.state,
            capacity_bytes=volume.space.cap_bytes if volume.is_present else 0,
            used_bytes=volume.space.used_bytes,
            blocks=self._cache.table.blocks_on(volume.number),
            errors=volume.errors,
        )

    @property
    def state(self) -> DiskState:
        if self.volume.is_stalled or self.volume.has_hung_reads or self.persistence.is_stalled:
            return "hung"
        if not self.volume.is_present:
            return "missing" if self.error else "hung"
        return "ok" if self.volume.is_healthy else "failing"

    def _call(self, work: Callable[..., T], *arguments: object) -> Awaitable[T]:
        return self.volume.in_the_background(work, *arguments)

    def _open(self, may_create: bool) -> DiskRoom | None:
        if not (may_create or self.folder.was_used()):
            return None
        self.folder.open()
        self._device = self.folder.device()
        return self.folder.room()

    def _reopen_unless_intact(self) -> bool:
        is_intact = self.folder.is_intact() and not self.persistence.catalogue.database.is_removed()
        if is_intact and self.volume.is_present:
            return False
        self.folder.open()
        self._device = self.folder.device()
        return True
