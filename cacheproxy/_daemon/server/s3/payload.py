"""The body of an S3 request: its framing taken off, and its checksums tested."""

import re
from collections.abc import AsyncIterator

from aiohttp import hdrs

from cacheproxy._daemon.fill.checksums import CRC_NAMES, Digest
from cacheproxy._daemon.origin.s3.trailers import Trailer
from cacheproxy._daemon.server.bodies import stream_body
from cacheproxy._daemon.server.requests import StoreRequest, whole_number
from cacheproxy._daemon.server.s3.chunks import ChunkDecoder
from cacheproxy._daemon.server.statuses import S3Error, not_implemented
from cacheproxy._protocol.urls import shown

_TRAILER = "x-amz-trailer"
_DECODED_LENGTH = "x-amz-decoded-content-length"
FRAMING_HEADERS = frozenset({_TRAILER, _DECODED_LENGTH})
SHA256 = "x-amz-content-sha256"
_HEX_SHA256 = re.compile("[0-9A-Fa-f]{64}")
_CHUNKED = "aws-chunked"
_ALGORITHMS = {
    "content-md5": "md5",
    **{f"x-amz-checksum-{name}": name for name in (*CRC_NAMES, "md5", "sha1", "sha256", "sha512")},
}
CHECKSUM_HEADERS = frozenset({*_ALGORITHMS, "x-amz-sdk-checksum-algorithm"})


class Payload:
    """It can be read once. Whatever is wrong with it is raised at its end at the latest."""

    def __init__(self, request: StoreRequest) -> None:
        self._request = request
        headers = request.http.headers
        stated = headers.get(SHA256, "")
        self.sha256 = stated.lower() if _HEX_SHA256.fullmatch(stated) else None
        encodings = ",".join(headers.getall(hdrs.CONTENT_ENCODING, ())).lower()
        self._is_chunked = stated.startswith("STREAMING-") or (
            _CHUNKED in encodings and _DECODED_LENGTH in request.amz
        )
        name = _DECODED_LENGTH if self._is_chunked else "Content-Length"
        if (length := headers.get(name)) is None:
            raise S3Error(411, "MissingContentLength", f"the body's size is unknown: send {name}")
        self.size = whole_number(length, "the body's size")
        self.trailer: Trailer | None = None
        if name := request.amz.get(_TRAILER, "").strip().lower():
            if not (self._is_chunked and name.startswith("x-amz-") and name in _ALGORITHMS):
                raise not_implemented(f"the trailer {shown(name, 60)} on this body")
            algorithm = _ALGORITHMS[name]
            digest = self._digest = Digest([algorithm])
            self.trailer = Trailer(name, lambda: digest.in_base64()[algorithm])

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._decoded() if self._is_chunked else stream_body(self._request.http)

    async def checked(self, checksums: dict[str, str]) -> AsyncIterator[bytes]:
        """For a body that ends here, so that no origin will test these headers against it."""
        stated = {name: value for name, value in checksums.items() if name in _ALGORITHMS}
        digest = Digest({"sha256", *map(_ALGORITHMS.__getitem__, stated)})
        async for piece in self:
            digest.update(piece)
            yield piece
        if self.sha256 is not None and bytes.fromhex(self.sha256) != digest.value("sha256"):
            raise _mismatch(SHA256, "XAmzContentSHA256Mismatch")
        for name, value in stated.items():
            if digest.in_base64()[_ALGORITHMS[name]] != value:
                raise _mismatch(name)

    async def _decoded(self) -> AsyncIterator[bytes]:
        decoder, received = ChunkDecoder(), 0
        async for data in stream_body(self._request.http):
            piece = decoder.feed(data)
            received += len(piece)
            if received > self.size:
                break
            if self.trailer is not None:
                self._digest.update(piece)
            if piece:
                yield piece
        if received != self.size:
            message = f"the chunks do not add up to {_DECODED_LENGTH}: send the body again"
            raise S3Error(400, "IncompleteBody", message)
        fields = decoder.finish()
        if self.trailer is not None and fields.get(self.trailer.name) != self.trailer.value():
            raise _mismatch(self.trailer.name)


def stored_encoding(content_encoding: str) -> str:
    """``aws-chunked`` is of the request, and the rest of the object."""
    parts = content_encoding.split(",")
    return ",".join(part for part in parts if part.strip().lower() != _CHUNKED).strip()


def _mismatch(name: str, code: str = "BadDigest") -> S3Error:
    return S3Error(400, code, f"the body does not match its {name}, so nothing was written")
