"""The folder that the self-test writes in. Its name is random, so no key in it is the user's."""

import asyncio
import secrets
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar

from cacheproxy._daemon.model import ListedObject, ListQuery
from cacheproxy._daemon.origin.base import Upload, WriteOptions, Written
from cacheproxy._daemon.origin.streams import RequestBody
from cacheproxy._doctor.origin import in_time
from cacheproxy._doctor.self_test.bucket import PAGE_KEYS, Bucket
from cacheproxy._doctor.self_test.old_versions import delete_old_versions
from cacheproxy._doctor.self_test.redaction import without_names
from cacheproxy._doctor.self_test.verdicts import FailedError, UncheckedError, require
from cacheproxy._protocol.errors import CacheProxyError

T = TypeVar("T")

_MOST_PAGES = 4


class Scratch:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self.name = f"cacheproxy-self-test-{secrets.token_hex(16)}/"
        under = bucket.prefix.key
        self.folder = bucket.url(under + ("/" if under[-1:] not in ("", "/") else "") + self.name)
        self._writer = bucket.origin.writer
        # Each is noted before its request, whose outcome may stay unknown.
        self._keys: set[str] = set()
        self._uploads: dict[str, str] = {}
        self._writes: list[asyncio.Task[Any]] = []
        self._may_delete = False

    def key(self, name: str) -> str:
        return self.folder.key + name

    async def open(self) -> None:
        """Fail, with nothing written, unless what is written could be found and removed."""
        # Aborting an upload to GCS deletes all that is listed under its parts' prefix.
        require(
            not (await self.bucket.first_page(ListQuery(self.folder, limit=1))).objects,
            "The server lists objects in a folder that is new, so nothing was written.",
            "Leave this bucket out of --allow-write.",
        )
        await self._write(self.delete(self.key("absent")))
        self._may_delete = True

    async def listed(self) -> list[ListedObject]:
        query, found = ListQuery(self.folder, limit=PAGE_KEYS), []
        for _ in range(_MOST_PAGES):
            page = await self.bucket.page(query)
            # Whatever a server lists, only keys of this folder may be deleted.
            found += [it for it in page.objects if it.key.startswith(self.folder.key)]
            if page.next_token is None:
                break
            query = query._replace(token=page.next_token)
        return found

    async def put(
        self,
        key: str,
        body: RequestBody,
        options: WriteOptions | None = None,
        md5: str | None = None,
    ) -> Written:
        self._keys.add(key)
        url = self.bucket.url(key)
        return await self.send(self._writer.put(url, body, options or WriteOptions(), md5))

    async def delete(self, key: str) -> None:
        await self.bucket.ask(partial(self._writer.delete, self.bucket.url(key)))

    async def start_upload(self, key: str) -> Upload:
        async def start() -> Upload:
            upload = await self._writer.start_upload(self.bucket.url(key), WriteOptions())
            self._uploads[upload.id] = key
            return upload

        self._keys.add(key)
        return await self.send(start())

    async def send(self, request: Coroutine[Any, Any, T], body_bytes: int = 0) -> T:
        """A write, which is tried once."""
        return await self._write(in_time(request, self.folder, self.bucket.timeout_for(body_bytes)))

    async def clean_up(self) -> str:
        if self._writes:
            await asyncio.gather(*self._writes, return_exceptions=True)
        if not self._may_delete:
            raise UncheckedError("Nothing was written.")
        cure = f"Delete {self.name} under the write prefix, and abort any upload in it."
        try:
            await self._remove_all()
            require(not await self.listed(), "Some test objects are still listed.", cure)
        except CacheProxyError as error:
            cause = without_names(error, self.folder)
            raise FailedError(f"Some test objects may be left. {cause}", cure) from None
        try:
            await delete_old_versions(self.bucket, self.folder)
        except CacheProxyError:
            raise UncheckedError(
                "The test objects are deleted, but their old versions could not be looked for or "
                f"removed. If the bucket keeps versions, delete those in {self.name} too."
            ) from None
        return "All that the test wrote is gone."

    async def _write(self, request: Coroutine[Any, Any, T]) -> T:
        """An interruption lets it end. If it were cancelled, it could land after the clean-up."""
        self._writes.append(task := asyncio.create_task(request))
        return await asyncio.shield(task)

    async def _remove_all(self) -> None:
        """One request that fails does not keep the others from being sent."""
        aborts = [
            self.bucket.ask(partial(self._writer.abort_upload, self.bucket.url(key), upload_id))
            for upload_id, key in self._uploads.items()
        ]
        ends = await asyncio.gather(*aborts, *map(self.delete, self._keys), return_exceptions=True)
        # A server may have stored a key under another spelling.
        for listed in await self.listed():
            await self.delete(listed.key)
        for end in ends:
            if end is not None:
                raise end
