"""A table, and which of its columns holds the paths or the labels."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from cacheproxy._manifests.paths import Likeness, likeness
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown

# A name, in any letter case, or a position from 1.
Column: TypeAlias = str | int

MAX_COLUMNS = 1000
SAMPLE_ROWS = 200

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]+")
_PATH_WORD = re.compile(
    r"(file|image|img|full|rel|s3|gcs)?(path|file|filename|fname|url|uri|key)s?"
    r"|(object|blob|location|image|img|mask|annotation|audio|video|shard|source|src|ref)s?"
)
_NAME_FILLER = re.compile(r"name|s3|gs|gcs|full|rel|relative|data|to|of|the")
_FOLDER_NAME = re.compile(
    r"(sub|parent|file|image|img|audio|video|data|class)?(folder|dir|directory)(name|path)?"
)
_LABEL_WORD = re.compile(r"(label|class|classe|category|target)s?|y")


@dataclass(frozen=True, slots=True)
class Table:
    """Cells by column. A file with no header has columns named ``1``, ``2`` and so on."""

    names: list[str]
    cells: Sequence[Sequence[Any]]
    # Where each row is in the file, for messages: "line" 7, or "entry" 7.
    unit: str
    places: Sequence[int]
    # The folder that the file itself gives for its relative paths.
    base: str | None = None
    # A line above the rows that may be that folder, or a folder on somebody's disk.
    root: str | None = None
    # Rows with more cells than there are columns. The last column holds the surplus.
    overflowing: Sequence[int] = ()
    # Rows that another layout reads otherwise, such as for part of a quoted cell above them.
    disputed: Sequence[int] = ()
    is_url_encoded: bool = False
    notes: list[str] = field(default_factory=list)

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"

    def some(self, rows: Sequence[int]) -> str:
        return self.place(rows[0]) + (f" and {len(rows) - 1:,} more" if len(rows) > 1 else "")

    def named(self, name: str) -> int | None:
        return next((n for n, it in enumerate(self.names) if same_name(it, name)), None)

    def find(self, column: Column) -> int:
        text = str(column)
        if isinstance(column, str):
            for spelling in (str, _plain):
                found = [n for n, name in enumerate(self.names) if spelling(name) == spelling(text)]
                if len(found) == 1:
                    return found[0]
                if found:
                    raise InvalidRequestError(
                        f"{len(found)} columns are named {shown(text)}: give the position of "
                        f"one, such as {found[0] + 1}"
                    )
        if text.isdecimal() and len(text) < 9 and 1 <= int(text) <= len(self.names):
            return int(text) - 1
        raise InvalidRequestError(
            f"there is no column {shown(text)}: give one of {self.listed()}, or a position from 1"
        )

    def listed(self, positions: Sequence[int] | None = None) -> str:
        names = self.names if positions is None else [self.names[n] for n in positions]
        return ", ".join(shown(name, 40) for name in names[:20]) + ", ..." * (len(names) > 20)


def numbered(count: int) -> list[str]:
    return [str(position) for position in range(1, count + 1)]


def same_name(one: str, other: str) -> bool:
    return _plain(one) == _plain(other)


def mentions_paths(name: str) -> bool:
    """True for ``img_path``, ``FileName`` and ``Image URL (full size)``."""
    return any(map(_PATH_WORD.fullmatch, _words(name)))


def names_paths(name: str) -> bool:
    """True for ``img_path``. False for ``image_id`` and ``image_001``, which may be a key."""
    words = _words(name)
    return (
        likeness(name) is Likeness.NONE
        and mentions_paths(name)
        and all(_PATH_WORD.fullmatch(word) or _NAME_FILLER.fullmatch(word) for word in words)
    )


def names_folders(name: str) -> bool:
    return _FOLDER_NAME.fullmatch(_plain(name)) is not None


def names_labels(name: str) -> bool:
    return any(map(_LABEL_WORD.fullmatch, _words(name)))


def column_likeness(cells: Sequence[Any]) -> Likeness:
    """What at least half of the first cells look like. Empty ones do not count."""
    kinds = sorted(likeness(cell) for cell in cells[:SAMPLE_ROWS] if cell not in ("", None))
    return kinds[len(kinds) // 2] if kinds else Likeness.NONE


def find_paths(table: Table) -> int:
    """The one column of paths. Content counts for more than a name, and a tie is an error."""
    kinds = [column_likeness(cells) for cells in table.cells]
    everything = range(len(kinds))
    filled = [n for n in everything if any(cell not in ("", None) for cell in table.cells[n])]
    if any(kinds[n] is Likeness.FILE_NAME and not names_folders(table.names[n]) for n in filled):
        filled = [n for n in filled if not names_folders(table.names[n])]
    for found in (
        [n for n in filled if kinds[n] is Likeness.URL],
        [n for n in filled if kinds[n] is Likeness.FILE_NAME],
        [n for n in filled if column_likeness(_items(table.cells[n])) >= Likeness.FILE_NAME],
        [n for n in filled if names_paths(table.names[n])],
        [n for n in filled if kinds[n] is Likeness.SLASHED],
        filled if len(filled) == 1 else [],
    ):
        likely = (
            [n for n in found if mentions_paths(table.names[n])]
            # A column such as `label` may hold file names too, and is then no less likely.
            if not any(names_labels(table.names[n]) for n in found)
            else found
        ) or found
        if len(likely) == 1:
            return likely[0]
        if likely:
            raise InvalidRequestError(
                f"the columns {table.listed(likely)} all look like paths: choose with --column, "
                "once for each that you want (in Python, column=)"
            )
    raise InvalidRequestError(
        f"none of the columns {table.listed()} looks like paths: choose one with --column, or "
        "add a folder and an extension to ids with --template 'train/{id}.png' (in Python, "
        "column= or template=)"
    )


def find_labels(table: Table, paths: Container[int]) -> int | None:
    """The column named like a label, or else the only other one. None if only paths are there."""
    others = [n for n in range(len(table.names)) if n not in paths]
    # pandas writes its row numbers in a column with no name.
    others = [n for n in others if table.names[n] and not table.names[n].startswith("Unnamed: ")]
    exact = [n for n in others if _LABEL_WORD.fullmatch(_plain(table.names[n]))]
    likely = exact or [n for n in others if names_labels(table.names[n])] or others
    if len(likely) > 1:
        raise InvalidRequestError(
            f"any of the columns {table.listed(likely)} could hold the labels: choose with label="
        )
    return likely[0] if likely else None


def _items(cells: Sequence[Any]) -> list[Any]:
    """The first cells, with each list opened."""
    lists = (cell if isinstance(cell, list) else [cell] for cell in cells[:SAMPLE_ROWS])
    return [item for items in lists for item in items[:SAMPLE_ROWS]]


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?i)s3", " s3 ", name[:100])
    return [
        word.lower()
        for part in spaced.split()
        for word in ([part] if part == "s3" else _WORD.findall(part))
    ]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
