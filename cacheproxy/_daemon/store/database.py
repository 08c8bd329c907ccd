"""Values by key, in diskcache. Every call blocks, and is for one thread.

Each value carries a CRC of its key and itself, so a damaged one is dropped rather than believed.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar
from zlib import crc32

import diskcache
from diskcache.core import MODE_RAW
from msgspec import DecodeError, msgpack

T = TypeVar("T")

# What a damaged file makes SQLite, or diskcache's reading of its own settings, raise.
FAILURES = (
    sqlite3.Error,
    diskcache.Timeout,
    OSError,
    ValueError,
    TypeError,
    AssertionError,
    AttributeError,
)

_PAGE_BYTES = 4096


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    """diskcache would unpickle whatever a row claims is pickled, and open any file it names."""

    def get(self, key: Any, raw: bool) -> bytes:
        return key if raw and isinstance(key, bytes) else b""

    def store(self, value: bytes, read: bool, key: Any = None) -> tuple[int, int, None, bytes]:
        return 0, MODE_RAW, None, value

    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> bytes:
        return value if mode == MODE_RAW and isinstance(value, bytes) else b""

    def remove(self, file_path: str) -> None:
        pass


class Database:
    def __init__(self, folder: Path, journal_bytes: int) -> None:
        self._folder = folder
        self._journal_bytes = journal_bytes
        # Half of the journal is for the last transaction before a checkpoint.
        self.journal_pages = journal_bytes // 2 // _PAGE_BYTES
        self._cache: Any = None

    @property
    def is_open(self) -> bool:
        return self._cache is not None

    def is_removed(self) -> bool:
        """SQLite would go on writing to the file that has no name. For any thread."""
        return self.is_open and not (self._folder / "cache.db").exists()

    def open(self) -> None:
        self._cache = diskcache.Cache(
            str(self._folder),
            timeout=5,
            disk=_BytesOnly,
            eviction_policy="none",
            cull_limit=0,
            statistics=0,
            sqlite_cache_size=2048,
            # A damaged or truncated file must be an error, not a SIGBUS.
            sqlite_mmap_size=0,
            sqlite_wal_autocheckpoint=self.journal_pages,
            sqlite_journal_size_limit=self._journal_bytes // 2,
        )

    def close(self) -> None:
        if self._cache is not None:
            with suppress(*FAILURES):
                self._cache.close()
            self._cache = None

    def delete_files(self) -> None:
        self.close()
        for name in ("cache.db", "cache.db-wal", "cache.db-shm"):
            (self._folder / name).unlink(missing_ok=True)

    def transaction(self) -> AbstractContextManager[None]:
        """For reads too: outside one, each would lock and unlock the file."""
        return self._cache.transact()  # type: ignore[no-any-return]

    def newest_keys(self) -> Iterator[bytes]:
        """diskcache's ``iterkeys`` takes quadratic time."""
        return filter(None, reversed(self._cache))

    def get(self, key: bytes, kind: type[T]) -> T | None:
        sealed = self._cache.get(key)
        if not isinstance(sealed, bytes):
            return None
        payload = memoryview(sealed)[4:]
        with suppress(DecodeError):
            if sealed[:4] == _seal(key, payload):
                return msgpack.decode(payload, type=kind)
        return None

    def put(self, key: bytes, value: object) -> None:
        payload = msgpack.encode(value)
        self._cache.set(key, _seal(key, payload) + payload)

    def delete(self, key: bytes) -> None:
        self._cache.delete(key)


def _seal(key: bytes, payload: bytes | memoryview) -> bytes:
    return crc32(payload, crc32(key)).to_bytes(4, "little")
