"""The catalogue's rows: one for each file, in pages that are only ever added or merged.

They are stored by position, so fields can only be appended.
"""

from collections.abc import Iterable
from itertools import chain, count
from operator import attrgetter
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from cacheproxy._protocol.blockfile import BLOCK_BYTES

SHARDS = 256
# Ends the name in a record. UTF-8 never has this byte.
NAME_END = b"\xff"


def digest_of(url: str) -> int:
    return crc32(url.encode("utf-8", "surrogatepass"))


def shard_of(digest: int) -> int:
    return digest >> 24


class Part(Struct, array_like=True, gc=False):
    """Where in its object a file belongs, unless it is all of a small one."""

    size: int
    start: int
    # By the origin's algorithms, so that the whole can be checked with no block read again.
    origin_crcs: dict[str, int]
    # For a file that is all of a large object: each block's ``crc32`` and ``origin_crcs``.
    joined: list[tuple[int, dict[str, int]]] = []


class Row(Struct, array_like=True, gc=False):
    file_id: int
    length: int
    crc32: int
    # Of the URL.
    digest: int
    url_chars: int
    checked_at: float
    modified_s: int
    # See ``compact``. A record is the name within folder and suffix, ``NAME_END`` and the own part.
    common: bytes
    record: bytes
    part: Part | None = None


class Page(Struct, array_like=True):
    """Its rows replace earlier ones of the same files. Then the ``removed`` files go."""

    rows: list[Row] = []
    removed: list[int] = []

    def __len__(self) -> int:
        return len(self.rows) + len(self.removed)


file_id_of = attrgetter("file_id")


def blocks_in(row: Row) -> list[Row]:
    """A joined file's row, as one for each of its blocks."""
    if (part := row.part) is None or not part.joined:
        return [row]
    return [
        replace(
            row,
            length=min(BLOCK_BYTES, part.size - start),
            crc32=crc,
            part=Part(part.size, start, origin_crcs, part.joined),
        )
        for start, (crc, origin_crcs) in zip(count(0, BLOCK_BYTES), part.joined)
    ]


def merged(pages: Iterable[Page]) -> Page:
    """What the pages say together, the oldest first."""
    rows: dict[int, Row] = {}
    removed = []
    for page in pages:
        rows.update(zip(map(file_id_of, page.rows), page.rows, strict=True))
        for file_id in page.removed:
            rows.pop(file_id, None)
        removed.append(page.removed)
    return Page(list(rows.values()), list(chain.from_iterable(removed)))
