"""The ``aws-chunked`` encoding, in which a payload is followed by its checksum. No I/O."""

import re

from cacheproxy._daemon.server.statuses import S3Error

# The signature of a chunk is for the daemon's port, not for the origin, so it is dropped.
_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})(?:;[^\r\n]*)?\r\n")
_MAX_LINE_BYTES = 1024
_MAX_TRAILER_BYTES = 8 * 1024


class ChunkDecoder:
    """Takes the body in pieces of any size, and gives the payload."""

    def __init__(self) -> None:
        self._line = b""
        self._left_bytes = 0
        self._after_chunk = False
        self._trailer: bytes | None = None

    def feed(self, data: bytes) -> bytes:
        payload, at = [], 0
        while at < len(data):
            if self._trailer is not None:
                self._trailer += data[at:]
                if len(self._trailer) > _MAX_TRAILER_BYTES:
                    raise _malformed("its trailer is too long")
                break
            if self._left_bytes:
                payload.append(data[at : at + self._left_bytes])
                at += len(payload[-1])
                self._left_bytes -= len(payload[-1])
                continue
            end = data.find(b"\n", at) + 1 or len(data)
            self._line += data[at:end]
            at = end
            if len(self._line) > _MAX_LINE_BYTES:
                raise _malformed("a chunk does not start with its size")
            if self._line.endswith(b"\n"):
                self._end_line()
        return b"".join(payload)

    def finish(self) -> dict[str, str]:
        """The trailer's fields, under lower-case names."""
        if self._trailer is None:
            raise _malformed("it ends before its last chunk")
        lines = self._trailer.decode("ascii", "replace").splitlines()
        fields = (line.partition(":") for line in lines if line)
        return {name.strip().lower(): value.strip() for name, _, value in fields}

    def _end_line(self) -> None:
        line, self._line = self._line, b""
        if self._after_chunk:
            if line != b"\r\n":
                raise _malformed("a chunk is longer than it says")
            self._after_chunk = False
        elif (found := _SIZE_LINE.fullmatch(line)) is None:
            raise _malformed("a chunk does not start with its size")
        elif size := int(found[1], 16):
            self._left_bytes, self._after_chunk = size, True
        else:
            self._trailer = b""


def _malformed(fault: str) -> S3Error:
    return S3Error(400, "IncompleteBody", f"the body is not aws-chunked, as {fault}: send it again")
