"""The cache folder from its opening to its closing, with the upkeep in between."""

import asyncio
import logging
from collections.abc import Callable

from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.cache.names import Names
from cacheproxy._daemon.cache.recovery import Recovery
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.origin.registry import cache_tag
from cacheproxy._daemon.settings import ServiceSettings
from cacheproxy._daemon.store.catalogue import Catalogue
from cacheproxy._daemon.store.files import BlockFiles
from cacheproxy._daemon.store.folder import Folder
from cacheproxy._daemon.store.format1 import OldFolder
from cacheproxy._daemon.store.space import SMALLEST_CAP_BYTES, Space
from cacheproxy._daemon.store.volume import Volume
from cacheproxy._daemon.tasks import Tasks, ends_within
from cacheproxy._protocol.errors import StartupError

log = logging.getLogger(__name__)

_VICTIMS_A_TURN = 128
_CLOSE_PATIENCE_S = 5.0


class Storage:
    def __init__(
        self,
        settings: ServiceSettings,
        counters: Counters,
        clock: Callable[[], float],
    ) -> None:
        """This blocks."""
        self.endpoints = _endpoints(settings)
        self.folder = folder = Folder(settings.cache_dir, group_access=settings.group_access)
        folder.open()
        self.device = folder.device()
        self.on_admitting: Callable[[], None] = lambda: None
        self._settings = settings
        self._counters = counters
        self._room_at_start = room = folder.room()
        self._tasks = Tasks()
        self._restoring = asyncio.Lock()
        self._is_locked_out = False
        self._held_bytes = 0
        space = Space(self._cap_bytes(0), settings.max_cached_blocks, settings.min_free_bytes, room)
        volume = Volume(
            BlockFiles(folder.blocks, folder.folder_mode, folder.file_mode), space, counters
        )
        catalogue = Catalogue(folder.catalogue, space.journal_bytes)
        names, planned = Names(self.endpoints), settings.eviction == "planned"
        self.cache = CacheIndex(volume, catalogue, names, counters, clock, planned=planned)
        self.recovery = Recovery(self.cache, OldFolder(folder.path), self._tasks, clock)

    async def open(self) -> None:
        self._tasks.keep_running(self.cache.volume.run)
        await self.recovery.open()
        self._tasks.keep_running(self.cache.persistence.run)
        await self._admit_if_ready()

    async def load(self) -> None:
        await self.recovery.load(self._admit_if_ready)
        await self.keep_house()

    def reconfigure(self) -> None:
        """The next upkeep measures by the new limits, and evicts down to them."""
        settings, space = self._settings, self.cache.space
        self.endpoints.clear()
        self.endpoints.update(_endpoints(settings))
        self.cache.names.set_endpoints(self.endpoints)
        space.cap_bytes = self._cap_bytes(self._held_bytes)
        space.set_limits(settings.max_cached_blocks, settings.min_free_bytes, self._room_at_start)

    async def keep_house(self) -> None:
        await self._restore_folder()
        if self.cache.admitting.is_set():
            await self._measure()
            await self.cache.volume.retry_deletions()
            while self.cache.trim(_VICTIMS_A_TURN):
                await asyncio.sleep(0)

    async def close(self) -> None:
        await ends_within(_CLOSE_PATIENCE_S, self._restore_folder())
        await self.recovery.save()
        await self._tasks.close()
        await self.cache.persistence.close()
        self.cache.volume.shut_down()
        self.folder.close()

    async def _restore_folder(self) -> None:
        """Take back the lock and write the catalogue anew, if someone has removed either."""
        async with self._restoring:
            try:
                if not await asyncio.to_thread(self._reopen_unless_intact):
                    return
            except OSError:
                self._counters.disk_errors += 1
                return
            except StartupError as error:
                if not self._is_locked_out:
                    log.warning("the cache folder is lost, and nothing new is cached: %s", error)
                self._is_locked_out = True
                self.cache.admitting.clear()
                return
            log.warning("the cache folder was removed, whole or in part, and is made again")
            self._is_locked_out = False
            self.cache.persistence.rebuild()
            await self.cache.persistence.flush()
            if not self.recovery.is_loading:
                await self.recovery.reconcile()
            await self._admit_if_ready()

    def _reopen_unless_intact(self) -> bool:
        if self.folder.is_intact() and not self.cache.persistence.catalogue.database.is_removed():
            return False
        self.folder.open()
        return True

    async def _admit_if_ready(self) -> None:
        if self.cache.admitting.is_set() or self._is_locked_out or not self.recovery.knows_usage:
            return
        self._held_bytes = self.cache.space.used_bytes
        self.cache.space.cap_bytes = self._cap_bytes(self._held_bytes)
        await self._measure()
        self.cache.admitting.set()
        self.on_admitting()

    def _cap_bytes(self, held_bytes: int) -> int:
        share_bytes = self._settings.cache_share * (held_bytes + self._room_at_start.free_bytes)
        return self._settings.cache_bytes or max(SMALLEST_CAP_BYTES, int(share_bytes))

    async def _measure(self) -> None:
        try:
            self.cache.space.note_disk(*await asyncio.to_thread(self.folder.measure))
        except OSError:
            # The disk need not rest for this: a folder that was removed is soon made again.
            self._counters.disk_errors += 1


def _endpoints(settings: ServiceSettings) -> dict[str, str]:
    return {name: cache_tag(it, name[:2]) for name, it in settings.origins().items()}
