"""The cache's disks from their opening to their closing, with the upkeep in between.

Each disk's work is a task of its own, and nothing waits long for one while another is well.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from functools import cache, partial
from typing import Any

from cacheproxy._daemon.cache.disk import Disk
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.cache.names import Names
from cacheproxy._daemon.cache.pins import Pins
from cacheproxy._daemon.cache.recovery import Recovery
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.origin.registry import cache_tag
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.store.folder import Folder, RefusedFolderError
from cacheproxy._daemon.store.format1 import OldFolder
from cacheproxy._daemon.store.space import Space
from cacheproxy._daemon.store.volumes import Volumes
from cacheproxy._daemon.tasks import Tasks, ends_within
from cacheproxy._protocol.errors import StartupError

_VICTIMS_A_TURN = 128
_OPEN_PATIENCE_S = 3.0
_UPKEEP_PATIENCE_S = 2.0


class Storage:
    def __init__(
        self,
        settings: ServiceSettings,
        counters: Counters,
        clock: Callable[[], float],
    ) -> None:
        """This blocks."""
        self.endpoints = _endpoints(settings)
        self._settings = settings
        self.on_admitting: Callable[[], None] = lambda: None
        folders = [Folder(it, group_access=settings.group_access) for it in settings.cache_dirs]
        volumes = Volumes(folders, Space(settings), counters)
        names, planned = Names(self.endpoints), settings.eviction == "planned"
        self.cache = CacheIndex(volumes, names, counters, clock, planned=planned)
        self._tasks = Tasks()
        old_folders = [OldFolder(folder.path) for folder in folders]
        self.recovery = Recovery(self.cache, old_folders, self._tasks, clock)
        self.disks = [
            Disk(number, folder, self.cache, self.recovery.disks[number])
            for number, folder in enumerate(folders)
        ]
        self.pins = Pins(self.cache, self.disks, self._tasks, clock)
        self._joined: list[Disk] = []
        # By disk, work that is no longer waited for.
        self._overdue: dict[Disk, asyncio.Task[None]] = {}

    async def open(self) -> None:
        """Raises ``StartupError`` if no folder can be used, or one is another daemon's."""
        try:
            opened = await self._open_disks()
        except BaseException:
            await self._release()
            raise
        self.cache.persistence.begin([disk.persistence for disk in opened])
        for disk in self.disks:
            self._tasks.keep_running(disk.volume.run)
            if disk in opened:
                self._join(disk)
            else:
                disk.warn_of_loss()
        await ends_within(_OPEN_PATIENCE_S, self.cache.persistence.flush())
        self._take_stock()

    def load(self) -> None:
        for disk in self._joined:
            self._tasks.spawn(self._load(disk))

    def reconfigure(self) -> None:
        """The next upkeep evicts down to the new limits."""
        self.endpoints.clear()
        self.endpoints.update(_endpoints(self._settings))
        self.cache.names.set_endpoints(self.endpoints)
        self.cache.volume.set_limits()

    async def keep_house(self) -> None:
        self.cache.volume.relieve_stalled()
        await self._on_each(self.disks, self._tend, _UPKEEP_PATIENCE_S)
        self._take_stock()
        catalogues, unwell = self.cache.persistence, [it for it in self.disks if it.state != "ok"]
        if unwell != self.disks and any(catalogues.is_in_step(it.persistence) for it in unwell):
            # So that the others record it if one drops out, even if no write comes.
            await ends_within(_UPKEEP_PATIENCE_S, catalogues.flush())
        while self.cache.admitting.is_set() and self.cache.trim(_VICTIMS_A_TURN):
            await asyncio.sleep(0)

    async def close(self) -> None:
        await self._on_each(self._joined, Disk.restore, _UPKEEP_PATIENCE_S)
        await self.cache.settle()
        places = cache(partial(self.cache.eviction.places, self.cache.volume.ids.new(1)))
        present = [disk for disk in self._joined if disk.volume.is_present]
        await asyncio.gather(*(disk.recovery.save(places) for disk in present))
        await self._release()

    async def _open_disks(self) -> list[Disk]:
        """Those that were used before come first: they know where the others were mounted."""
        opening = partial(Disk.open, disks=len(self.disks))
        await self._on_each(self.disks, partial(opening, may_create=False), _OPEN_PATIENCE_S)
        for known in self.disks:
            for disk in self.disks:
                mount = known.persistence.mounts.get(bytes(disk.folder.path))
                if mount and disk.folder.mount is None:
                    disk.folder.mount = mount
        while True:
            untried = [disk for disk in self.disks if not disk.error]
            await self._on_each(untried, partial(opening, may_create=True), _OPEN_PATIENCE_S)
            opened = [disk for disk in self.disks if disk.has_opened]
            if opened or all(disk.error for disk in self.disks):
                break
            if self._overdue:
                await asyncio.wait(self._overdue.values(), return_when=asyncio.FIRST_COMPLETED)
        for disk in self.disks:
            if disk.error and (not opened or isinstance(disk.error, RefusedFolderError)):
                raise StartupError(str(disk.error))
        return opened

    async def _on_each(
        self,
        disks: Iterable[Disk],
        work: Callable[[Disk], Coroutine[Any, Any, None]],
        patience_s: float,
    ) -> None:
        """A disk whose earlier work has outlasted its patience is passed over."""
        tasks = {it: self._tasks.spawn(work(it)) for it in disks if it not in self._overdue}
        if not tasks:
            return
        try:
            await asyncio.wait(tasks.values(), timeout=patience_s)
        finally:
            for disk, task in tasks.items():
                if not task.done() and self._overdue.setdefault(disk, task) is task:
                    task.add_done_callback(partial(self._overdue.pop, disk))

    def _join(self, disk: Disk) -> None:
        self._joined.append(disk)
        disk.volume.note_arrival()
        disk.recovery.begin()
        self.recovery.take_stock()
        mounts = {bytes(it.folder.path): it.folder.mount for it in self.disks if it.folder.mount}
        for each in self.disks:
            each.persistence.mounts = mounts
        self._tasks.keep_running(disk.persistence.run)

    async def _load(self, disk: Disk) -> None:
        async def on_usage() -> None:
            await disk.measure()
            self._take_stock()
            # What format 1 stored is older than any row, and must not take the place of one.
            await self.recovery.load_rows()

        await disk.recovery.load(on_usage)
        self._take_stock()
        if not self.recovery.is_loading:
            await self.pins.mark()

    async def _tend(self, disk: Disk) -> None:
        if disk not in self._joined:
            await disk.open(may_create=True, disks=len(self.disks))
            if not disk.has_opened or disk in self._joined:
                return
            self._join(disk)
            if self.cache.persistence.admit_late(disk.persistence):
                await self.recovery.load_rows()
                await self.cache.distrust_all()
            self._tasks.spawn(self._load(disk))
        await disk.restore()
        if not disk.volume.is_present:
            await self.cache.drop_disk(disk.volume.number)
            return
        await disk.measure()
        await disk.volume.retry_deletions()
        await disk.save_pins()
        self._take_stock()
        if disk.volume.space.is_closed and disk.volume.is_admitting:
            await self.cache.shed(disk.volume.number)
        await self.cache.persistence.take_back(disk.persistence)

    def _take_stock(self) -> None:
        """New blocks wait until it is known what each disk holds, unless that one hangs."""
        present = [disk for disk in self._joined if disk.volume.is_present]
        for disk in present:
            if disk.recovery.knows_usage and not disk.volume.is_admitting:
                disk.volume.is_admitting = True
                disk.volume.space.held_bytes = disk.volume.space.used_bytes
        self.cache.volume.set_limits()
        self.cache.volume.relieve_stalled()
        self.recovery.take_stock()
        if not any(disk.volume.is_admitting for disk in present):
            self.cache.admitting.clear()
        elif not self.cache.admitting.is_set() and all(
            disk.volume.is_admitting or disk.recovery.is_held_up for disk in present
        ):
            self.cache.admitting.set()
            self.on_admitting()

    async def _release(self) -> None:
        await self._tasks.close()
        await self.cache.persistence.close()
        await asyncio.gather(*(disk.persistence.close() for disk in self.disks))
        for disk in self.disks:
            disk.volume.shut_down()
            disk.folder.close()


def _endpoints(settings: ServiceSettings) -> dict[str, str]:
    return {name: cache_tag(it, name[:2]) for name, it in settings.origins().items()}
