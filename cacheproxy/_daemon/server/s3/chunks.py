"""The ``aws-chunked`` encoding, in which a payload is followed by its checksum. No I/O."""

import re

from cacheproxy._daemon.server.statuses import S3Error

# With the end of the chunk before it. The signature of a chunk is for the daemon's port, not for
# the origin, so it is dropped.
_SIZE_LINE = re.compile(rb"\r\n([0-9A-Fa-f]{1,16})(?:;[^\r\n]{0,1000})?\r\n")
_MAX_LINE_BYTES = 1024
_MAX_TRAILER_BYTES = 8 * 1024


class ChunkDecoder:
    """Takes the body in pieces of any size, and gives the payload."""

    def __init__(self) -> None:
        # The start of a size line, or after the last one, the trailer.
        self._held = b"\r\n"
        self._left_bytes = 0
        self._has_ended = False

    def feed(self, data: bytes) -> bytes:
        data, payload, at = self._held + data, [], 0
        while at < len(data) and not self._has_ended:
            if self._left_bytes:
                payload.append(data[at : at + self._left_bytes])
                at += len(payload[-1])
                self._left_bytes -= len(payload[-1])
            elif found := _SIZE_LINE.match(data, at):
                at, self._left_bytes = found.end(), int(found[1], 16)
                self._has_ended = not self._left_bytes
            elif not b"\r\n".startswith(data[at : at + 2]):
                raise _malformed("a chunk is longer than it says")
            elif b"\n" in data[at + 2 :] or len(data) - at > _MAX_LINE_BYTES:
                raise _malformed("a chunk does not start with its size")
            else:
                break
        self._held = data[at:]
        if len(self._held) > _MAX_TRAILER_BYTES:
            raise _malformed("its trailer is too long")
        return b"".join(payload)

    def finish(self) -> dict[str, str]:
        """The trailer's fields, under lower-case names."""
        if not self._has_ended:
            raise _malformed("it ends before its last chunk")
        lines = self._held.decode("ascii", "replace").splitlines()
        fields = (line.partition(":") for line in lines if line)
        return {name.strip().lower(): value.strip() for name, _, value in fields}


def _malformed(fault: str) -> S3Error:
    return S3Error(400, "IncompleteBody", f"the body is not aws-chunked, as {fault}: send it again")
