"""All the cache's disks as one: a file is read where it lies, and written where there is room."""

import asyncio
from collections.abc import Awaitable, Collection, Iterator, Sequence

from cacheproxy._daemon.blocks import StoredFile
from cacheproxy._daemon.counters import Counters
from cacheproxy._daemon.store.folder import Folder
from cacheproxy._daemon.store.space import DiskSpace, Space
from cacheproxy._daemon.store.volume import FileIds, Volume
from cacheproxy._daemon.tasks import ends_within

_DELETION_PATIENCE_S = 1.0
# Past this, a hint goes on behind the reads.
_HINT_PATIENCE_S = 0.1
_LOOK_AGAIN_S = 0.25


class Volumes:
    def __init__(self, folders: Sequence[Folder], space: Space, counters: Counters) -> None:
        self.space = space
        self.ids = FileIds()
        # By the number that a ``StoredFile`` has, which holds for one start.
        self.files = [folder.block_files(number) for number, folder in enumerate(folders)]
        self._all = [Volume(it, DiskSpace(space), self.ids, counters) for it in self.files]

    def __getitem__(self, number: int) -> Volume:
        return self._all[number]

    def __iter__(self) -> Iterator[Volume]:
        return iter(self._all)

    @property
    def is_healthy(self) -> bool:
        """Every disk is."""
        return all(volume.is_healthy for volume in self._all)

    @property
    def takes_writes(self) -> bool:
        """Some disk does."""
        for volume in self._all:  # noqa: SIM110 - twice as fast, and asked for each fill
            if volume.takes_writes:
                return True
        return False

    @property
    def is_stalled(self) -> bool:
        """One is, and no other takes the writes."""
        return not self.takes_writes and any(volume.is_stalled for volume in self._all)

    @property
    def has_deletions_pending(self) -> bool:
        return any(volume.has_deletions_pending for volume in self._all)

    def has_other_than(self, number: int) -> bool:
        """Whether another disk could take over what this one fails to do."""
        return any(it.number != number and it.is_healthy and it.takes_writes for it in self._all)

    def choose(self, charge: int, tried: Collection[Volume] = ()) -> Volume | None:
        """The disk that is least full, among those that can take so much."""
        chosen, most_free = None, -1.0
        for volume in self._all:
            space = volume.space
            free = space.free_bytes / (space.limit_bytes or 1)
            if free > most_free and volume.takes_writes and volume not in tried:  # noqa: SIM102
                if space.fits(charge):
                    chosen, most_free = volume, free
        return chosen

    async def write(self, url: str, body: bytes | bytearray, charge: int) -> StoredFile | None:
        """Of a block that fits. What one disk fails to take goes to the next."""
        tried: list[Volume] = []
        while (volume := self.choose(charge, tried)) is not None:
            tried.append(volume)
            # It may have been promised the room of files that are still on other disks.
            if others := [it for it in self._all if it is not volume and it.has_deletions_pending]:
                await self._await_deletions(others, volume, charge)
            if (file := await volume.write(url, body)) is not None or not self.space.fits(charge):
                return file
        return None

    def delete(self, file: StoredFile) -> None:
        self._all[file.disk].delete(file)

    def read(self, file: StoredFile) -> Awaitable[bytearray]:
        return self._all[file.disk].read(file)

    def open(self, file: StoredFile) -> Awaitable[int]:
        return self._all[file.disk].open(file)

    def close(self, file: StoredFile, fd: int) -> None:
        self._all[file.disk].close(file.file_id, fd)

    async def bring_in(self, files: Sequence[StoredFile]) -> None:
        """For files that are about to be read one by one, and may not be in memory."""
        hints = [
            hint
            for volume in self._all
            for hint in volume.hint([it.file_id for it in files if it.disk == volume.number])
        ]
        if hints:
            await asyncio.wait(hints, timeout=_HINT_PATIENCE_S)

    async def settle(self, volumes: Sequence[Volume] | None = None) -> None:
        """Wait until every write and deletion so far is done, except on a disk that hangs."""
        for volume, settled in [(it, it.next_settled()) for it in volumes or self._all]:
            while not (settled.is_set() or volume.has_hung):
                await ends_within(_LOOK_AGAIN_S, settled.wait())

    def set_limits(self) -> None:
        present = [volume for volume in self._all if volume.is_present]
        in_service = [it for it in present if it.is_admitting and not it.cannot_write]
        self.space.set_limits([it.space for it in present], [it.space for it in in_service])

    def relieve_stalled(self) -> None:
        """The writes that wait for one disk hold the memory that fills for the others need."""
        for volume in self._all:
            volume.has_stand_in = self.has_other_than(volume.number)
            if volume.has_stand_in and volume.is_stalled:
                volume.give_up_writes()

    async def _await_deletions(self, others: list[Volume], volume: Volume, charge: int) -> None:
        for account in (self.space, volume.space):
            account.reserved_bytes += charge
        try:
            await ends_within(_DELETION_PATIENCE_S, self.settle(others))
        finally:
            for account in (self.space, volume.space):
                account.reserved_bytes -= charge
