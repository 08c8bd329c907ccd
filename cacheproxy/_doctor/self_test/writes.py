"""Checks of writes, all in the scratch folder."""

import gzip
import os
from collections.abc import AsyncIterator, Awaitable

from cacheproxy._daemon.fill.checksums import Digest
from cacheproxy._daemon.origin.base import ABSENT, Part, WriteOptions, Written
from cacheproxy._daemon.origin.streams import BodyStream
from cacheproxy._doctor.self_test.listing import WITHOUT_LISTING
from cacheproxy._doctor.self_test.reads import NO_PROXY, can_read_version, require_checksums
from cacheproxy._doctor.self_test.scratch import Scratch
from cacheproxy._doctor.self_test.verdicts import FailedError, UncheckedError, require
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.errors import InvalidRequestError, PreconditionFailedError

_SMALL_BYTES = 1024
# The least that S3 allows of a part that is not the last.
_PART_BYTES = 5 * 2**20
# In the order of their UTF-8 bytes. By UTF-16, the last two would change places.
_ODD_NAMES = ("a b+c%20&=?#", "a-b", "a/b", "\uff5e", "\U0001f600")
_WRITE_ELSEWHERE = "Leave this bucket out of --allow-write, and write to it directly."
_ONE_WRITER = "Let only one program write each key, and do not rely on create-only writes."


class WriteChecks:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._bucket = scratch.bucket
        self._key = scratch.key("object")
        self._body = os.urandom(_SMALL_BYTES)
        self._written: Written | None = None

    async def put(self) -> str:
        await self._scratch.open()
        options = WriteOptions(headers=(("content-type", "text/x-test"),), metadata=(("n", "1"),))
        body = self._body
        self._written = await self._scratch.put(self._key, _stream(body), options, _md5(body))
        return "An object can be written."

    async def read_after_write(self) -> str:
        written = self._first_write()
        described = await self._bucket.stat(self._key)
        downloaded, body = await self._bucket.read(self._key)
        listed = {it.key: it.info.version for it in await self._scratch.listed()}
        require(body == self._body, "A read gives other bytes than were written.", NO_PROXY)
        require(
            {described.version, downloaded.version, listed.get(self._key)} == {written.version},
            "A stat, a read or a listing does not show the version that was just written.",
            f"{NO_PROXY} {_WRITE_ELSEWHERE}",
        )
        kept = {name.rpartition("-meta-")[2]: value for name, value in described.headers}
        require(
            (kept.get("content-type"), kept.get("n")) == ("text/x-test", "1"),
            "An object loses its type or its metadata.",
            NO_PROXY,
        )
        require_checksums(described, body)
        return "A stat, a read and a listing show it at once."

    async def overwrite(self) -> str:
        old, body = self._first_write(), os.urandom(_SMALL_BYTES)
        await self._scratch.put(self._key, body)
        require(
            (await self._bucket.read(self._key))[1] == body,
            "A read gives the old bytes after an overwrite.",
            NO_PROXY,
        )
        require(
            not await can_read_version(self._bucket, self._key, old.version),
            "New bytes keep the old version, so the daemon would go on serving the old ones.",
            "Never overwrite an object on this server: give new bytes a new key.",
        )
        return "New bytes get a new version, and a read of the old one is refused."

    async def conditional_put(self) -> str:
        self._first_write()
        key = self._scratch.key("conditional")

        def put(if_version: str) -> Awaitable[Written]:
            return self._scratch.put(key, os.urandom(16), WriteOptions(if_version=if_version))

        first = await put(ABSENT)
        require(await _is_refused(put(ABSENT)), "A create-only write overwrites.", _ONE_WRITER)
        await put(first.version)
        require(
            await _is_refused(put(first.version)),
            "A write that names an old version overwrites a newer one.",
            _ONE_WRITER,
        )
        return "A write happens only if its condition holds."

    async def upload_checksum(self) -> str:
        self._first_write()
        try:
            await self._scratch.put(self._scratch.key("damaged"), self._body, md5=_md5(b"other"))
        except InvalidRequestError:
            return "A body that does not match its MD5 is refused."
        raise FailedError(
            "A body that does not match its MD5 is stored, so damage on the way would not show.",
            "Use an https:// endpoint, and read back what matters.",
        )

    async def parts(self) -> str:
        self._first_write()
        key, body = self._scratch.key("parts"), os.urandom(_PART_BYTES + _SMALL_BYTES)
        written = await self._upload(key, [body[:_PART_BYTES], body[_PART_BYTES:]], WriteOptions())
        blocks = [
            (await self._bucket.read(key, at, at + BLOCK_BYTES, written.version))[1]
            for at in range(0, len(body), BLOCK_BYTES)
        ]
        require(b"".join(blocks) == body, "Parts are joined to other bytes.", _WRITE_ELSEWHERE)
        require_checksums(await self._bucket.stat(key), body)
        return "An object that is sent in parts reads back whole."

    async def conditional_parts(self) -> str:
        self._first_write()
        require(
            await _is_refused(self._upload(self._key, [b"part"], WriteOptions(if_version=ABSENT))),
            "A create-only upload in parts overwrites.",
            _ONE_WRITER,
        )
        return "A create-only upload in parts leaves an existing object alone."

    async def key_names(self) -> str:
        self._first_write()
        folder = self._scratch.key("names/")
        keys = [folder + name for name in _ODD_NAMES]
        for key in keys:
            await self._scratch.put(key, self._body)
        require(
            [it.key for it in await self._scratch.listed() if it.key.startswith(folder)] == keys,
            "Keys with spaces, signs or other scripts are listed changed or out of order.",
            f"Keep keys to ASCII letters, digits and / . _ - on this server. {WITHOUT_LISTING}",
        )
        return "Keys with spaces, signs and other scripts are listed as written, in order."

    async def stored_gzip(self) -> str:
        self._first_write()
        key, body = self._scratch.key("zipped"), gzip.compress(bytes(_SMALL_BYTES))
        headers = (("content-encoding", "gzip"), ("content-type", "text/plain"))
        await self._scratch.put(key, body, WriteOptions(headers=headers))
        require(
            (await self._bucket.read(key))[1] == body,
            "An object with Content-Encoding: gzip does not come back as it was stored.",
            f"{NO_PROXY} Or store objects without that header.",
        )
        return "An object with Content-Encoding: gzip comes back as it was stored."

    async def delete(self) -> str:
        self._first_write()
        await self._scratch.delete(self._key)
        is_listed = any(it.key == self._key for it in await self._scratch.listed())
        require(
            not is_listed and not await self._bucket.exists(self._key),
            "A deleted object is still there.",
            f"{NO_PROXY} {_WRITE_ELSEWHERE}",
        )
        return "A deleted object is gone at once."

    def _first_write(self) -> Written:
        if self._written is None:
            raise UncheckedError("`put` did not pass.")
        return self._written

    async def _upload(self, key: str, bodies: list[bytes], options: WriteOptions) -> Written:
        writer, url = self._bucket.origin.writer, self._bucket.url(key)
        upload, parts = await self._scratch.start_upload(key), []
        for place, body in enumerate(bodies):
            part = Part(place + 1, place * _PART_BYTES, len(body))
            sending = writer.put_part(url, upload.id, part, _stream(body), _md5(body))
            parts.append(part._replace(tag=await self._scratch.send(sending, len(body))))
        return await self._scratch.send(writer.finish_upload(url, upload.id, parts, options))


async def _is_refused(write: Awaitable[Written]) -> bool:
    try:
        await write
    except PreconditionFailedError:
        return True
    return False


def _stream(body: bytes) -> BodyStream:
    """As the daemon passes a client's body on."""

    async def chunks() -> AsyncIterator[bytes]:
        yield body

    return BodyStream(chunks(), len(body))


def _md5(body: bytes) -> str:
    digest = Digest(["md5"])
    digest.update(body)
    return digest.in_base64()["md5"]
