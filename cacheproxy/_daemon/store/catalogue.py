"""The durable record of what is cached. Every call blocks, and is for one thread.

It holds no object bytes. Rows are sharded by their URL's digest, so that a read at the start needs
only its own shard. A change adds a page to its shard, and pages of like size are merged.
"""

import re
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import repeat, takewhile
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from cacheproxy._daemon.store.database import Database
from cacheproxy._daemon.store.rows import Page, Row, file_id_of, merged

_SUMMARY_KEY = b"summary"
_STANDING_KEY = b"standing"
_RECENCY_KEY = b"recency %d"
# The shard, the page's number in it, and the page's length.
_PAGE_KEY = b"page %d %d %d"
_IS_PAGE_KEY = re.compile(rb"page ([0-9]{1,3}) ([0-9]{1,9}) ([0-9]{1,9})")
_PAGES_TO_MERGE = 8
_JOURNAL_PAGES_A_PAGE = 4
_ROWS_A_JOURNAL_PAGE = 4


class Summary(Struct, array_like=True):
    """Written by a clean stop, and removed by the next start."""

    used_bytes: int


class Standing(Struct, array_like=True):
    """What a catalogue knows of the other disks. See ``Catalogues``."""

    stamps: list[int] = []
    # Its rows have yet to be marked for a check at the origin.
    is_distrusted: bool = False
    # By folder, where its file system is mounted.
    mounts: dict[bytes, bytes] = {}


class Recency(Struct, array_like=True):
    """Of one shard's files: their places in the order of eviction. By default it is the id."""

    file_ids: list[int]
    places: list[int]


class Change(NamedTuple):
    shard: int
    page: Page
    # How many rows the shard has with it, if that is known.
    rows: int | None
    # The page takes the place of all earlier ones.
    is_all: bool = False


class Catalogue:
    def __init__(self, folder: Path, journal_bytes: int) -> None:
        self.database = Database(folder, journal_bytes)
        # By shard, the keys and lengths of its pages, the oldest first.
        self._pages: defaultdict[int, list[tuple[bytes, int]]] = defaultdict(list)

    def open(self) -> bool:
        self.database.open()
        self._pages.clear()
        matches = filter(None, map(_IS_PAGE_KEY.fullmatch, self.database.newest_keys()))
        for match in sorted(matches, key=lambda match: int(match[2])):
            self._pages[int(match[1])].append((match[0], int(match[3])))
        return True

    def start_afresh(self) -> bool:
        self.database.delete_files()
        return self.open()

    def shards(self) -> set[int]:
        """Those that have pages."""
        return {shard for shard, pages in self._pages.items() if pages}

    def read(self, shard: int, is_distrusted: bool = False) -> tuple[list[Row], "array[int]"]:
        """A shard's rows from the least recently used on, and their places in that order."""
        with self.database.transaction():
            pages = [self.database.get(key, Page) for key, _ in self._pages[shard]]
            saved = self.database.get(_RECENCY_KEY % shard, Recency) or Recency([], [])
        rows = _rows_of(pages)
        if is_distrusted:
            deque(map(setattr, rows, repeat("checked_at"), repeat(0.0)), maxlen=0)
        if is_distrusted or None in pages:
            self.write([Change(shard, Page(rows), len(rows), is_all=True)])
        places = list(map(file_id_of, rows))
        if saved.file_ids:
            saved_places = dict(zip(saved.file_ids, saved.places, strict=False))
            places = [saved_places.get(file_id, file_id) for file_id in places]
        order = sorted(range(len(rows)), key=places.__getitem__)
        return list(map(rows.__getitem__, order)), array("q", sorted(places))

    def write(self, changes: Iterable[Change]) -> bool:
        """In transactions that keep the journal within its size."""
        changes, is_done = iter(changes), False
        while not is_done:
            # They count only once their transaction has passed.
            written: dict[int, list[tuple[bytes, int]]] = {}
            with self.database.transaction():
                room, is_done = self.database.journal_pages, True
                for change in changes:
                    pages = written[change.shard] = self._append(change)
                    length = pages[-1][1] if pages else 0
                    room -= _JOURNAL_PAGES_A_PAGE + length // _ROWS_A_JOURNAL_PAGE
                    if room <= 0:
                        is_done = False
                        break
            self._pages.update(written)
        return True

    def take_summary(self) -> Summary | None:
        summary = self.database.get(_SUMMARY_KEY, Summary)
        self.database.delete(_SUMMARY_KEY)
        return summary

    def put_summary(self, summary: Summary) -> None:
        self.database.put(_SUMMARY_KEY, summary)

    def standing(self) -> Standing | None:
        return self.database.get(_STANDING_KEY, Standing)

    def put_standing(self, standing: Standing) -> bool:
        self.database.put(_STANDING_KEY, standing)
        return True

    def put_recency(self, shard: int, recency: Recency) -> None:
        self.database.put(_RECENCY_KEY % shard, recency)

    def _append(self, change: Change) -> list[tuple[bytes, int]]:
        """Gives the shard's pages."""
        shard, page, rows, is_all = change
        pages = self._pages[shard]
        kept = len(pages) - _count_to_merge([length for _, length in pages], len(page), rows)
        if is_all:
            kept = 0
        elif kept < len(pages):
            page = merged([*(self._sound_page(key) for key, _ in pages[kept:]), page])
        for key, _ in pages[kept:]:
            self.database.delete(key)
        page = page if kept else Page(page.rows)
        if not page:
            if not kept:
                self.database.delete(_RECENCY_KEY % shard)
            return pages[:kept]
        number = int(pages[-1][0].split()[2]) + 1 if kept else 0
        self.database.put(key := _PAGE_KEY % (shard, number, len(page)), page)
        return [*pages[:kept], (key, len(page))]

    def _sound_page(self, key: bytes) -> Page:
        if (page := self.database.get(key, Page)) is None:
            raise ValueError("a page fails its checksum")
        return page


def _rows_of(pages: list[Page | None]) -> list[Row]:
    """None is a damaged page, which may have told that an earlier row is out of date."""
    sound: list[Page] = []
    for page in pages:
        if page is not None:
            sound.append(page)
            continue
        for row in (row for earlier in sound for row in earlier.rows):
            row.checked_at = 0.0
    return (sound[0] if len(sound) == 1 else merged(sound)).rows


def _count_to_merge(lengths: list[int], new_length: int, rows: int | None) -> int:
    """How many of a shard's last pages go into the new one. A row is rewritten log(n) times."""
    if rows is not None and sum(lengths) + new_length > 2 * rows:
        return len(lengths)
    count = 0
    while True:
        tier = new_length.bit_length() // 3
        earlier = reversed(lengths[: len(lengths) - count])
        alike = list(takewhile(lambda it: it.bit_length() // 3 <= tier, earlier))  # noqa: B023
        if len(alike) + 1 < _PAGES_TO_MERGE:
            return count
        count, new_length = count + len(alike), new_length + sum(alike)
