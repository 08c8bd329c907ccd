"""Keeps the catalogue in step with the index, in batches and on a thread of its own."""

import asyncio
import hashlib
import logging
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

from cacheproxy._daemon.blocks import CachedObject
from cacheproxy._daemon.store.catalogue import FAILURES, Catalogue, Row, pack_info
from cacheproxy._protocol.access import origin_name

log = logging.getLogger(__name__)

T = TypeVar("T")

# Begins the index's name for an object from another endpoint, which no URL can match.
FOREIGN = "\0"
_GATHER_S = 0.2
_REST_AFTER_ERROR_S = 2.0
_CLOSE_PATIENCE_S = 5.0
_TAG_CHARS = 16


class Persistence:
    def __init__(
        self,
        objects: Mapping[str, CachedObject],
        catalogue: Catalogue,
        endpoints: Mapping[str, str],
        note_error: Callable[[BaseException], None],
    ) -> None:
        self.catalogue = catalogue
        self._objects = objects
        # While the index loads: the names whose rows are out of date or have been read already.
        self.overtaken: set[str] | None = set()
        self._tags = {
            name: hashlib.sha256(endpoint.encode()).hexdigest()[:_TAG_CHARS]
            for name, endpoint in endpoints.items()
        }
        self._note_error = note_error
        self._thread = ThreadPoolExecutor(1, "cacheproxy-catalogue")
        self._changed: dict[str, None] = {}
        self._has_changes = asyncio.Event()
        self._flushing = asyncio.Lock()
        self._is_broken = False

    def key_of(self, name: str) -> bytes:
        return (name[1:] if name[0] == FOREIGN else self._tag_of(name) + name).encode()

    def name_of(self, key: bytes) -> str:
        text = key.decode(errors="replace")
        url = text[_TAG_CHARS:]
        return url if url and self._tag_of(url) == text[:_TAG_CHARS] else FOREIGN + text

    def note_change(self, name: str) -> None:
        if not self._changed:
            self._has_changes.set()
        self._changed[name] = None
        if self.overtaken is not None:
            self.overtaken.add(name)

    async def call(self, work: Callable[..., T], *arguments: Any) -> T | None:
        """Run a call of the catalogue's. None if it fails."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except FAILURES as error:
            # A full or busy disk passes. Anything else is damage.
            is_passing = isinstance(error, OSError) or (
                isinstance(error, sqlite3.OperationalError)
                and getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) != sqlite3.SQLITE_ERROR
            )
            if is_passing:
                self._note_error(error)
            elif not self._is_broken:
                log.warning("the catalogue is damaged, and will be rebuilt: %s", error)
                self.rebuild()
            return None

    def rebuild(self) -> None:
        """Have the next flush write a new catalogue from the index."""
        self._is_broken = True
        self._has_changes.set()

    async def run(self) -> None:
        while True:
            await self._has_changes.wait()
            await asyncio.sleep(_GATHER_S)
            self._has_changes.clear()
            if not await self.flush():
                self._has_changes.set()
                await asyncio.sleep(_REST_AFTER_ERROR_S)

    async def flush(self) -> bool:
        """Write what has changed so far. False if the catalogue fails."""
        async with self._flushing:
            if self._is_broken or not self.catalogue.is_open:
                if not await self.call(self.catalogue.start_afresh):
                    return False
                self._is_broken, self._changed = False, dict.fromkeys(self._objects)
            changed, self._changed = self._changed, {}
            names = iter(changed)
            is_written = False
            try:
                while batch := list(islice(names, self.catalogue.rows_a_batch)):
                    rows = [(self.key_of(name), self._row(name)) for name in batch]
                    if await self.call(self.catalogue.write, rows) is None:
                        return False
                is_written = True
            finally:
                if not is_written:
                    self._changed |= changed
                    self._has_changes.set()
            return True

    async def close(self) -> None:
        closed = asyncio.wrap_future(self._thread.submit(self.catalogue.close))
        await asyncio.wait([closed], timeout=_CLOSE_PATIENCE_S)
        self._thread.shutdown(wait=False)

    def _tag_of(self, url: str) -> str:
        """That of the endpoint of the URL's own bucket."""
        return self._tags.get(origin_name(self._tags, url), "")

    def _row(self, name: str) -> Row | None:
        cached = self._objects.get(name)
        if cached is None or not cached.has_blocks:
            return None
        files = [(block.index, block.file_id) for block in cached.blocks()]
        # So that after a restart the whole can be checked with no block read again.
        known = {} if cached.evidence is None else cached.evidence.crcs
        crcs = [(index, *crc) for index, _ in files for crc in known.get(index, {}).items()]
        return Row(pack_info(cached.info), cached.checked_at, files, crcs)
