"""A file that waits on the local disk: for the end of its transaction, or to be appended."""

import io
import logging
import os
import tempfile
from collections.abc import Callable
from types import TracebackType
from typing import BinaryIO

from cacheproxy._protocol.errors import AccessDeniedError
from cacheproxy._protocol.urls import shown

log = logging.getLogger("cacheproxy")


class StagedFile(io.BufferedWriter):
    """``store`` gets what was written. With ``autocommit`` that happens on ``close``.

    ``start`` is the position of the first byte. Encoders and archives read it from ``tell``.
    """

    def __init__(
        self,
        url: str,
        store: Callable[[BinaryIO], object],
        *,
        autocommit: bool,
        start: int | None = None,
    ) -> None:
        self._url = url
        self._store = store
        self._autocommit = autocommit
        self._start = start or 0
        self._pid = os.getpid()
        self._is_pending = False
        self._folder = tempfile.TemporaryDirectory(prefix="cacheproxy-")
        self._local = os.path.join(self._folder.name, "object")
        raw = io.FileIO(self._local, "w" if start is None else "a")
        # A hole, which takes no space.
        raw.seek(raw.truncate(self._start))
        super().__init__(raw)
        self._is_pending = True

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()

    def __del__(self) -> None:
        # Python's own would store the file, and hide a failure to do so.
        if self._is_pending and self._pid == os.getpid():
            log.warning("%s was never closed or committed, so it is not stored", shown(self._url))
            self.discard()

    def close(self) -> None:
        if self._pid != os.getpid():
            # A forked child must neither flush nor store its parent's bytes a second time.
            self.raw.close()
        elif self._autocommit:
            self.commit()
        else:
            super().close()

    def commit(self) -> None:
        if not self._is_pending:
            return
        try:
            super().close()
            with open(self._local, "rb") as written:
                written.seek(self._start)
                self._store(written)
        except AccessDeniedError as error:
            # Lightning drops a PermissionError from the transaction that saves a checkpoint.
            log.warning("a file was not stored: %s", error)
            raise
        finally:
            self.discard()

    def discard(self) -> None:
        self._is_pending = False
        self.raw.close()
        self._folder.cleanup()
