"""A body whose checksum is known only at its end, sent so that the origin checks and keeps it."""

from collections.abc import AsyncIterator, Callable, Mapping
from typing import NamedTuple

from cacheproxy._daemon.origin.streams import BodyStream, RequestBody

# Chunks of one size make the length known beforehand. S3 wants 8 KiB or more, MinIO 16 MiB or less.
_CHUNK_BYTES = 2**20


class Trailer(NamedTuple):
    # The header's, such as x-amz-checksum-crc32.
    name: str
    # The checksum in base64 of the bytes so far, which is always of one length.
    value: Callable[[], str]


def with_trailer(
    headers: Mapping[str, str], body: RequestBody, trailer: Trailer
) -> tuple[Mapping[str, str], RequestBody]:
    """The headers and the body to send instead of these."""
    if isinstance(body, bytes):
        return {**headers, trailer.name: trailer.value()}, body
    assert body.size is not None
    whole_chunks, rest_bytes = divmod(body.size, _CHUNK_BYTES)
    framing_bytes = whole_chunks * (len(_head(_CHUNK_BYTES)) + 2) + len(_tail(trailer))
    if rest_bytes:
        framing_bytes += len(_head(rest_bytes)) + 2
    encodings = filter(None, (headers.get("content-encoding"), "aws-chunked"))
    framed_headers = {
        **headers,
        "content-encoding": ",".join(encodings),
        "x-amz-content-sha256": "STREAMING-UNSIGNED-PAYLOAD-TRAILER",
        "x-amz-decoded-content-length": str(body.size),
        "x-amz-trailer": trailer.name,
    }
    framed = _framed(body.take(), body.size, trailer)
    return framed_headers, BodyStream(framed, body.size + framing_bytes)


async def _framed(
    pieces: AsyncIterator[bytes], size: int, trailer: Trailer
) -> AsyncIterator[bytes]:
    sent = 0
    async for piece in pieces:
        parts, rest = [], piece
        while rest:
            room = _CHUNK_BYTES - sent % _CHUNK_BYTES
            if room == _CHUNK_BYTES:
                parts.append(_head(min(room, size - sent)))
            parts.append(rest[:room])
            sent += len(parts[-1])
            rest = rest[room:]
            if sent == size or not sent % _CHUNK_BYTES:
                parts.append(b"\r\n")
        yield b"".join(parts)
    yield _tail(trailer)


def _head(chunk_bytes: int) -> bytes:
    return b"%x\r\n" % chunk_bytes


def _tail(trailer: Trailer) -> bytes:
    return f"0\r\n{trailer.name}:{trailer.value()}\r\n\r\n".encode()
