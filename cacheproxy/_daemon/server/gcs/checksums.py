"""The checksums of an upload. They go to the origin too, but not every origin checks them."""

import hashlib
from base64 import b64encode
from collections.abc import AsyncIterable, AsyncIterator, Mapping

from awscrt.checksums import crc32c

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.gcs.answers import Document, hashes_in
from cacheproxy._daemon.server.gcs.requests import GcsRequest
from cacheproxy._daemon.server.gcs.resources import FIELD_OF_CHECKSUM
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown


def declared_checksums(request: GcsRequest, fields: Document) -> dict[str, str]:
    """What the client says of the whole object, by algorithm."""
    claims = list(hashes_in(request.http.headers.getall("X-Goog-Hash", ())).items())
    claims += [(name, fields.get(field) or "") for name, field in FIELD_OF_CHECKSUM.items()]
    declared: dict[str, str] = {}
    for name, value in claims:
        if name in FIELD_OF_CHECKSUM and value and declared.setdefault(name, value) != value:
            raise InvalidRequestError(f"the request gives two values for the {name}: send one")
    return declared


class Checksums:
    """Of the bytes so far. The MD5, which is slow, is taken only if one was declared at first."""

    def __init__(self, declared: Mapping[str, str]) -> None:
        self.size = 0
        self._declared = declared
        self._crc32c = 0
        self._md5 = hashlib.md5(usedforsecurity=False) if "md5" in declared else None

    def continued(self, declared: Mapping[str, str]) -> "Checksums":
        """A copy for the next chunk, which may fail or be taken only in part."""
        later = Checksums({**self._declared, **declared})
        later.size, later._crc32c = self.size, self._crc32c
        if self.size:
            later._md5 = self._md5 and self._md5.copy()
        return later

    async def passing(self, chunks: AsyncIterable[bytes], *, is_last: bool) -> AsyncIterator[bytes]:
        """If these end the object and it is not as declared, this raises at their end."""
        async for chunk in chunks:
            self.size += len(chunk)
            self._crc32c = crc32c(chunk, self._crc32c)
            if self._md5 is not None:
                self._md5.update(chunk)
            yield chunk
        for name, value in self.values().items() if is_last else ():
            if (declared := self._declared.get(name, value)) != value:
                raise InvalidRequestError(
                    f"the {name} of the bytes is {value}, not {shown(str(declared), 40)} as "
                    "declared, so nothing was written: send them again"
                )

    def describe(self, info: ObjectInfo) -> bool:
        """Whether the origin has stored just these bytes."""
        values = self.values()
        return info.size == self.size and all(values.get(n, v) == v for n, v in info.checksums)

    def values(self) -> dict[str, str]:
        digests = {"crc32c": self._crc32c.to_bytes(4)}
        if self._md5 is not None:
            digests["md5"] = self._md5.digest()
        return {name: b64encode(digest).decode() for name, digest in digests.items()}
