"""The body of a multipart upload: metadata in JSON, then the object's bytes as a stream.

Lines end in CRLF or, as gcsfs writes them, in a bare LF. The first boundary tells which, since
otherwise an object's own last CR could not be told from the framing.
"""

import re
from collections.abc import AsyncIterator
from email.message import Message

from cacheproxy._daemon.origin.gcs.answers import Document
from cacheproxy._daemon.server.gcs.requests import MAX_FIELDS_BYTES, parse_fields
from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError
from cacheproxy._protocol.urls import shown

_MAX_BOUNDARY_CHARS = 200
_AS_IT_IS = ("binary", "8bit", "7bit")


class TwoParts:
    def __init__(self, content_type: str, chunks: AsyncIterator[bytes]) -> None:
        header = Message()
        header["Content-Type"] = content_type
        # Some of Google's clients put the boundary in single quotes.
        boundary = (header.get_boundary() or "").strip("'")
        if not (0 < len(boundary) <= _MAX_BOUNDARY_CHARS and boundary.isascii()):
            raise _malformed("its Content-Type names no boundary")
        self._mark = b"--" + boundary.encode()
        self._chunks = chunks
        self._held = bytearray()
        self._allowance_bytes = MAX_FIELDS_BYTES
        self._newline = b"\n"

    async def fields(self) -> Document:
        """The first part. Unless it has a content type, it gets that of the second."""
        await self._up_to(self._mark)
        if (await self._up_to(b"\n")).endswith(b"\r"):
            self._newline = b"\r\n"
        await self._headers()
        fields = parse_fields(await self._up_to(self._newline + self._mark))
        if (await self._up_to(b"\n")).strip():
            raise _malformed("it has only one part")
        content_type = (await self._headers()).get("content-type")
        if content_type and not fields.get("contentType"):
            fields["contentType"] = content_type
        return fields

    async def media(self) -> AsyncIterator[bytes]:
        """The second part. If the body does not end just after it, this raises at the end."""
        delimiter = self._newline + self._mark
        # Followed by anything else, the boundary's text is part of the object.
        ending = re.compile(re.escape(delimiter) + rb"(--|[ \t]{0,16}\r?\n)")
        undecided_bytes = len(delimiter) + 18
        held = bytes(self._held)
        while (at := held.find(delimiter)) < 0 or (found := ending.search(held, at)) is None:
            if len(held) > undecided_bytes:
                yield held[:-undecided_bytes]
            held = held[-undecided_bytes:] + await self._more()
        if found[1] != b"--":
            raise _malformed("it has more than two parts")
        yield held[: found.start()]
        rest = held[found.end() :]
        while not rest.strip():
            if not (rest := await anext(self._chunks, b"")):
                return
        # Most likely the object holds the boundary, and to go on would store only its start.
        raise _malformed("it goes on after its last boundary")

    async def _headers(self) -> dict[str, str]:
        headers = {}
        while line := (await self._up_to(b"\n")).strip():
            name, _, value = line.decode(errors="replace").partition(":")
            headers[name.lower()] = value.strip()
        encoding = headers.get("content-transfer-encoding", "binary")
        if encoding.lower() not in _AS_IT_IS:
            raise _malformed(f"a part is in {shown(encoding, 40)}")
        return headers

    async def _up_to(self, end: bytes) -> bytes:
        searched = 0
        while (at := self._held.find(end, searched)) < 0 and searched <= self._allowance_bytes:
            searched = max(0, len(self._held) - len(end))
            self._held += await self._more()
        self._allowance_bytes -= at + len(end)
        if at < 0 or self._allowance_bytes < 0:
            raise LimitExceededError(
                f"over {MAX_FIELDS_BYTES:,} bytes come before the object's own: check the "
                "boundary, and send less metadata"
            )
        found = bytes(self._held[:at])
        del self._held[: at + len(end)]
        return found

    async def _more(self) -> bytes:
        if not (chunk := await anext(self._chunks, b"")):
            raise _malformed("it ends before its last boundary")
        return chunk


def _malformed(why: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"the multipart upload is malformed, as {why}: send multipart/related with the metadata "
        "in JSON and then the object's bytes as they are"
    )
