"""Writes in terms that hold for every store, for a front that speaks no store's protocol."""

import logging
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from functools import partial

from cachetools import FIFOCache

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.base import OriginWriter, Part, Upload, WriteOptions, Written
from cacheproxy._daemon.origin.refusals import condition_failed
from cacheproxy._daemon.write.writer import Writer
from cacheproxy._protocol.errors import CacheProxyError, NotFoundError
from cacheproxy._protocol.urls import ObjectUrl, shown

log = logging.getLogger(__name__)

# An upload that is idle for this long is aborted, since the origin charges for its parts.
ABANDONED_AFTER_S = 24 * 3600.0
_MAX_WATCHED_UPLOADS = 10_000


class ObjectWriter:
    def __init__(self, writes: Writer, stat: Callable[..., Awaitable[ObjectInfo]]) -> None:
        self._writes = writes
        self._stat = stat
        # When each open upload was last used.
        self._used_at: FIFOCache[tuple[ObjectUrl, str], float] = FIFOCache(_MAX_WATCHED_UPLOADS)

    async def version_with(self, url: ObjectUrl, etag: str) -> str:
        """The version to make a write conditional on. GCS takes a generation, and no ETag."""
        self._writes.check(url)
        try:
            info = await self._stat(url, fresh=True)
        except NotFoundError:
            raise condition_failed(url) from None
        if info.etag.strip('"') != etag.strip('"'):
            raise condition_failed(url)
        return info.version

    async def put(
        self,
        url: ObjectUrl,
        chunks: AsyncIterable[bytes],
        size: int,
        options: WriteOptions,
        md5: str | None,
    ) -> Written:
        writer = self._writer(url)
        async with self._writes.changing(url) as change:
            written = await self._writes.send_body(
                url, lambda body: writer.put(url, body, options, md5), change.tee(chunks), size
            )
            change.keep(written.version, written.info)
        return written

    async def delete(self, url: ObjectUrl) -> None:
        async with self._writes.changing(url):
            await self._writes.send(url, partial(self._writer(url).delete, url))

    async def start_upload(self, url: ObjectUrl, options: WriteOptions) -> Upload:
        upload = await self._writes.send(url, partial(self._writer(url).start_upload, url, options))
        self._used_at[url, upload.id] = self._writes.clock()
        return upload

    async def put_part(
        self,
        url: ObjectUrl,
        upload_id: str,
        part: Part,
        chunks: AsyncIterable[bytes],
        md5: str | None,
    ) -> str:
        writer, uploads = self._writer(url), self._writes.uploads
        with uploads.new_part(url, upload_id, part.number, part.size, part.offset) as spool:
            tag = await self._writes.send_body(
                url,
                lambda body: writer.put_part(url, upload_id, part, body, md5),
                spool.tee(chunks),
                part.size,
            )
            uploads.keep_part(url, upload_id, part.number, tag, spool)
        self._used_at[url, upload_id] = self._writes.clock()
        return tag

    async def finish_upload(
        self, url: ObjectUrl, upload_id: str, parts: Sequence[Part], options: WriteOptions
    ) -> Written:
        finish = partial(self._writer(url).finish_upload, url, upload_id, parts, options)
        async with self._writes.changing(url) as change:
            written = await self._writes.send(url, finish, slow=True)
            self._used_at.pop((url, upload_id), None)
            tags = [(part.number, part.tag) for part in parts]
            change.take_from(self._writes.uploads.join(url, upload_id, tags))
            change.keep(written.version, written.info)
        return written

    async def abort_upload(self, url: ObjectUrl, upload_id: str) -> None:
        abort = partial(self._writer(url).abort_upload, url, upload_id)
        self._writes.uploads.drop(url, upload_id)
        await self._writes.send(url, abort, slow=True)
        self._used_at.pop((url, upload_id), None)

    def expire(self) -> None:
        used_by = self._writes.clock() - ABANDONED_AFTER_S
        for key in [key for key, used_at in self._used_at.items() if used_at <= used_by]:
            del self._used_at[key]
            self._writes.tasks.spawn(self._abandon(*key))

    async def _abandon(self, url: ObjectUrl, upload_id: str) -> None:
        try:
            await self.abort_upload(url, upload_id)
        except CacheProxyError as error:
            log.warning("an abandoned upload to %s keeps its parts: %s", shown(str(url)), error)

    def _writer(self, url: ObjectUrl) -> OriginWriter:
        self._writes.check(url)
        return self._writes.origins.origin(url).writer
