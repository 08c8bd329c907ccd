"""Where a table begins: its title rows, its header if it has one, and its first row of data."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from cacheproxy._manifests import columns
from cacheproxy._manifests.paths import Likeness, likeness
from cacheproxy._manifests.rows import Row

NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")

_MAX_TITLE_ROWS = 20


def has_header(head: list[Row]) -> bool:
    """Whether a row of several names, one of them a path column's, stands above all paths."""
    for _, cells, *_ in head[:_MAX_TITLE_ROWS]:
        if any(likeness(cell) >= Likeness.FILE_NAME for cell in cells):
            break
        if len(cells) > 1 and any(map(columns.names_paths, cells)):
            return True
    return False


def usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    # Rows may leave their last cells empty, so the widest that is common counts.
    return max((width for width, count in widths.items() if 4 * count >= len(rows)), default=0) or (
        max(widths, default=0)
    )


def find_start(head: list[Row], wanted: Sequence[str]) -> tuple[Row | None, int]:
    """The header, if there is one, and the index of the first row of data."""
    width = usual_width(head[len(head) // 2 :])
    kinds = [
        columns.column_likeness([row.cells[n] for row in head[len(head) // 2 :] if row.cells[n:]])
        for n in range(width)
    ]
    kind = max(kinds)
    place = kinds.index(kind)

    def is_named(row: Row) -> bool:
        return any(
            columns.names_paths(cell) or any(columns.same_name(cell, name) for name in wanted)
            for cell in row.cells
        )

    def is_data(row: Row) -> bool:
        cell = row.cells[place] if row.cells[place:] else ""
        if width > 1 and len(row.cells) == 1 and " " in row.cells[0] and kind is not likeness(cell):
            return False
        if kind is Likeness.NONE:
            return False
        return likeness(cell) >= Likeness.FILE_NAME or (bool(likeness(cell)) and " " not in cell)

    leading = head[:_MAX_TITLE_ROWS]
    if kind and (at := _named_above_paths(leading, place, is_data)) is not None:
        return leading[at], at + 1
    first = next((n for n, row in enumerate(leading) if is_data(row)), len(leading))
    above = leading[:first]
    named = [n for n, row in enumerate(above) if is_named(row) and 2 * len(row.cells) >= width]
    if named:
        # A label may be called "image", so of two that are equally wide the first is the header.
        at = max(named, key=lambda n: (min(len(above[n].cells), width), -n))
        return above[at], at + 1
    if first in (0, len(leading)):
        return None, 0
    if width == 1:
        # One word may well be a key, such as README. Several are a title, as is one set apart.
        while first and kind is not Likeness.URL and not _is_title(head, first - 1):
            first -= 1
        return None, first
    last = above[-1]
    if len(last.cells) < min(width, place + 1) or len(last.cells) == 1:
        return None, first
    if _reads_like_data(last, head[first:], place):
        return None, 0
    return last, first


def _named_above_paths(rows: list[Row], place: int, is_data: Callable[[Row], bool]) -> int | None:
    """The last row that names the path column. A title above it may well mention a file."""
    found = None
    for n, row in enumerate(rows):
        if row.cells[place:] and columns.names_paths(row.cells[place]):
            found = n
        elif is_data(row) and (found is not None or " " not in "".join(row.cells)):
            break
    return found


def _is_title(head: list[Row], index: int) -> bool:
    gaps = [below.line - row.line for row, below in pairwise(head[index : index + 3])]
    return " " in head[index].cells[0] or (gaps[0] > 1 and gaps[1:] == [1])


def _reads_like_data(row: Row, data: list[Row], place: int) -> bool:
    """Whether a row that has no path is data all the same, as its other cells suggest."""
    # pandas names columns by their positions.
    if row.cells == [str(n) for n in range(len(row.cells))]:
        return False
    return any(
        NUMBER.fullmatch(cell) or any(other.cells[n : n + 1] == [cell] for other in data)
        for n, cell in enumerate(row.cells)
        if cell and n != place
    )
