"""An object as a file to write. Only a ``close`` after writes that all succeeded stores it."""

import io
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from cacheproxy._client.objects import ObjectInfo
from cacheproxy._client.uploads import Upload
from cacheproxy._protocol.errors import ConflictError
from cacheproxy._protocol.urls import shown

log = logging.getLogger("cacheproxy")


class ObjectWriter(io.BufferedIOBase):
    """A file that becomes the object on ``close``.

    Nothing is stored if its ``with`` block raises, or if it is discarded or never closed, and
    ``flush`` stores nothing. It cannot seek, and is for one thread of the process that opened it.
    It holds at most 144 MiB. If the answer to a conditional write or to an upload's last step is
    lost, ``close`` can raise ``PreconditionFailedError`` or ``UploadNotFoundError`` although the
    object is stored.
    """

    mode = "wb"
    info: ObjectInfo
    """The new version, once the file is closed."""

    def __init__(self, upload: Upload) -> None:
        self.name = upload.url
        self._upload = upload
        self._buffer = bytearray()
        self._position = 0
        self._failure: BaseException | None = None
        self._pid = os.getpid()

    def __repr__(self) -> str:
        return f"<ObjectWriter {self.name!r}>"

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
            return
        self.discard()
        if isinstance(self._failure, Exception) and isinstance(error, RuntimeError):
            # torch.save replaces a failed write's error with one about its archive.
            raise self._failure

    def __del__(self) -> None:
        if not self.closed and self._pid == os.getpid():
            log.warning("%s was never closed, so it is not stored", shown(self.name))
            # The collector may run in one of the upload's own threads.
            self._upload.abort(waiting=False)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def expect_size(self, size_bytes: int) -> None:
        """Say, before the first write, about how large the object will be.

        Only a store that wants equal parts needs it, as Cloudflare R2 does, and only above 134 GB.
        """
        self._upload.expect_size(size_bytes)

    def write(self, data: Any) -> int:
        view = memoryview(data)
        # A view with a zero in its shape cannot be cast.
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        length = len(view)
        with self._all_or_nothing():
            self.expect_size(self._position + length)
            while view:
                # A full part waits for the next byte, so that the last is never empty.
                if len(self._buffer) == self._upload.next_part_bytes:
                    part, self._buffer = self._buffer, bytearray()
                    self._upload.send_part(part)
                room = self._upload.next_part_bytes - len(self._buffer)
                self._buffer += view[:room]
                view = view[room:]
        self._position += length
        return length

    def close(self) -> None:
        """Store the object, and return once the origin has it."""
        if self.closed:
            return
        try:
            with self._all_or_nothing():
                self.info = self._upload.finish(self._buffer)
        except BaseException:
            self.discard()
            raise
        self._buffer = bytearray()
        super().close()

    def discard(self) -> None:
        """Close the file and store nothing. The old object stays as it is."""
        if not self.closed:
            self._buffer = bytearray()
            super().close()
            if self._pid == os.getpid():
                self._upload.abort()

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """After a failure the bytes have a gap, so a caller who ignores it must not store them."""
        if self.closed:
            raise ValueError("write to a closed file")
        if self._pid != os.getpid():
            raise ConflictError(
                f"another process opened {shown(self.name)} for writing: open it in this one"
            )
        if isinstance(self._failure, Exception):
            raise self._failure
        if self._failure is not None:
            raise ConflictError(f"a write to {shown(self.name)} was interrupted: open it again")
        try:
            yield
        except BaseException as error:
            self._failure = error
            raise


class TextWriter(io.TextIOWrapper):
    """Python's own wrapper would close the file, and so store it, whatever had happened."""

    def __init__(
        self, writer: ObjectWriter, encoding: str | None, errors: str | None, newline: str | None
    ) -> None:
        self._writer = writer
        try:
            super().__init__(writer, encoding or "utf-8", errors, newline)
        except BaseException:
            writer.discard()
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._writer.discard()

    def __del__(self) -> None:
        pass
