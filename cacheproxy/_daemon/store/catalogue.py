"""The durable record of what is cached, in diskcache. Every call blocks, and is for one thread.

It holds no object bytes. Each row carries a CRC of its key and value, so a damaged row is
dropped rather than believed.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar
from zlib import crc32

import diskcache
from diskcache.core import MODE_RAW
from msgspec import DecodeError, Struct, msgpack

from cacheproxy._daemon.model import ObjectInfo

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

_SUMMARY_KEY = b"!summary"
_RECENCY_KEY = b"!recency %d"
_PAGE_BYTES = 4096
_PAGES_A_ROW_MAY_TOUCH = 4

_ROWS_A_QUERY = 128
_KEYS_A_STEP = 128

pack_info = msgpack.Encoder().encode
unpack_info = msgpack.Decoder(ObjectInfo).decode


class Row(Struct, array_like=True, gc=False):
    packed_info: bytes
    checked_at: float
    # The index and file id of each block.
    files: list[tuple[int, int]]
    # The index of a block, an algorithm of the origin's, and the block's CRC by it.
    crcs: list[tuple[int, str, int]] = []


class Summary(Struct, array_like=True):
    """Written by a clean stop, and removed by the next start."""

    used_bytes: int
    recency_chunks: int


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


class Catalogue:
    def __init__(self, folder: Path, journal_bytes: int) -> None:
        self._folder = folder
        self._journal_bytes = journal_bytes
        # Half of the journal is for the last transaction before a checkpoint.
        self._journal_pages = journal_bytes // 2 // _PAGE_BYTES
        self.rows_a_batch = min(256, self._journal_pages // _PAGES_A_ROW_MAY_TOUCH)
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
            sqlite_wal_autocheckpoint=self._journal_pages,
            sqlite_journal_size_limit=self._journal_bytes // 2,
        )

    def close(self) -> None:
        if self._cache is not None:
            with suppress(*FAILURES):
                self._cache.close()
            self._cache = None

    def start_afresh(self) -> bool:
        self.close()
        for name in ("cache.db", "cache.db-wal", "cache.db-shm"):
            (self._folder / name).unlink(missing_ok=True)
        self.open()
        return True

    def get(self, key: bytes) -> Row | None:
        return self._get(key, _decode_row)

    def rows(self, prefix: bytes = b"") -> Iterator[tuple[bytes, Row | None]]:
        """The rows under ``prefix``, the newest first. None stands for a damaged one.

        diskcache cannot seek, and ``iterkeys`` takes quadratic time. So this looks at every key,
        and gives one in every few other rows too, which keeps each step short if no key matches.
        """
        every = enumerate(reversed(self._cache), 1)
        keys = (key for at, key in every if key.startswith(prefix) or not at % _KEYS_A_STEP)
        while page := list(islice(keys, _ROWS_A_QUERY)):
            # Outside a transaction, each `get` would lock and unlock the file.
            with self._cache.transact():
                rows = [(key, self.get(key)) for key in page if key and not key.startswith(b"!")]
            yield from rows

    def write(self, rows: Iterable[tuple[bytes, Row | None]]) -> bool:
        """Store rows, or with None delete them, in one transaction."""
        with self._cache.transact():
            for key, row in rows:
                if row is None:
                    self._cache.delete(key)
                else:
                    self._set(key, row)
        return True

    def take_summary(self) -> Summary | None:
        return self._take(_SUMMARY_KEY, Summary)

    def put_summary(self, summary: Summary) -> None:
        self._set(_SUMMARY_KEY, summary)

    def take_recency(self, chunk: int) -> list[tuple[str, int]]:
        """URLs and block indexes, the least recently used first."""
        return self._take(_RECENCY_KEY % chunk, list[tuple[str, int]]) or []

    def put_recency(self, chunk: int, blocks: list[tuple[str, int]]) -> None:
        self._set(_RECENCY_KEY % chunk, blocks)

    def _set(self, key: bytes, value: object) -> None:
        payload = _encode(value)
        self._cache.set(key, _seal(key, payload) + payload)

    def _get(self, key: bytes, decoder: "msgpack.Decoder[T]") -> T | None:
        sealed = self._cache.get(key)
        if not isinstance(sealed, bytes) or sealed[:4] != _seal(key, sealed[4:]):
            return None
        try:
            return decoder.decode(sealed[4:])
        except DecodeError:
            return None

    def _take(self, key: bytes, kind: type[T]) -> T | None:
        value = self._get(key, msgpack.Decoder(kind))
        self._cache.delete(key)
        return value


def _seal(key: bytes, payload: bytes) -> bytes:
    return crc32(payload, crc32(key)).to_bytes(4, "little")


_encode = msgpack.Encoder().encode
_decode_row = msgpack.Decoder(Row)
