"""Text, CSV and TSV as a table: its rows, less the titles above them and the totals below."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from cacheproxy._manifests import columns, rows
from cacheproxy._manifests.columns import MAX_COLUMNS, SAMPLE_ROWS, Table
from cacheproxy._manifests.headers import find_start, usual_width
from cacheproxy._manifests.paths import Likeness, has_extension, likeness
from cacheproxy._manifests.rows import Layout, Row
from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError
from cacheproxy._protocol.urls import shown

_EXCEL_HINT = re.compile(r'\s*"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
# Kaldi's: an id, a program, its arguments and a pipe.
_COMMAND = re.compile(r"^ *+[^\s,;|]++[ \t]++([^\s,;|]++) ([^\n]*)\|[ \t]*$", re.MULTILINE)


def without_hint(text: str, separator: str | None) -> tuple[str, str | None]:
    """Excel names the separator in a line of its own."""
    if hint := _EXCEL_HINT.match(text):
        return "\n" * hint[0].count("\n") + text[hint.end() :], separator or hint[1]
    return text, separator


def refuse_commands(text: str) -> None:
    """What a command prints is not the file that it reads, so that file is no sample."""
    for found in _COMMAND.finditer(text) if "|" in text else ():
        first, program, *arguments = found[0].partition("|")[0].split()
        is_row = first[0] == "#" or has_extension(first) or has_extension(program)
        if not is_row and any(map(likeness, arguments)):
            line = text.count("\n", 0, found.start()) + 1
            raise InvalidRequestError(
                f"line {line} is a command and no path, {shown(found[0], 80)}, and no command is "
                "ever run: list the files themselves, or pick their column with --separator "
                "space and --column (in Python, separator= and column=)"
            )


def parse(text: str, layout: Layout, wanted: Sequence[str]) -> Table:
    """``wanted`` are the names of columns that the caller knows of, which give a header away."""
    notes: list[str] = []
    found = rows.split(text, layout, notes)
    head = list(islice(found, SAMPLE_ROWS))
    if not head:
        return Table(["1"], [[]], "line", [])
    if (widest := max(len(row.cells) for row in head)) > MAX_COLUMNS:
        raise LimitExceededError(f"it has {widest:,} columns, and the limit is {MAX_COLUMNS:,}")
    root = head.pop(0).cells[0] if _opens_with_root(head, wanted) else None
    header, first = find_start(head, wanted)
    if titles := [row for row in head[:first] if row is not header]:
        lines = ", ".join(str(row.line) for row in titles)
        notes.append(f"skipped as a title: line {lines}, {shown(' '.join(titles[0].cells), 60)}")
    width = len(header.cells) if header else usual_width(head[first:])
    if layout.is_sparse:
        width = max(width, 2)
    if header and head[first:]:
        # A last column may have no name.
        width = max(width, min(len(row.cells) for row in head[first:]))
    names = columns.numbered(width)
    if header:
        names[: len(header.cells)] = header.cells
    body = _without_totals(chain(head[first:], found), notes)
    table = tabulate(names, body, layout, header)
    if layout.is_sparse and not table.disputed:
        # Only a comment or a title had more than a path.
        return parse(text, Layout(rows.WHOLE_LINES), wanted)
    return replace(table, root=root, notes=notes)


def tabulate(
    names: list[str], body: Iterable[Row], layout: Layout, header: Row | None = None
) -> Table:
    cells: list[list[str]] = [[] for _ in names]
    lines, overflowing, disputed = array("L"), array("L"), array("L")
    last = len(names) - 1
    for line, row, padded, is_disputed in body:
        # Files that were joined with `cat` repeat their header.
        if header and row == header.cells:
            continue
        if len(row) > len(names):
            overflowing.append(len(lines))
            row[last:] = [layout.separator.join(padded[last : len(row)]).strip()]
        if is_disputed or (layout.is_sparse and row[1:]):
            disputed.append(len(lines))
        row.extend([""] * (len(names) - len(row)))
        for column, cell in zip(cells, row, strict=True):
            column.append(cell)
        lines.append(line)
    return Table(names, cells, "line", lines, overflowing=overflowing, disputed=disputed)


def _opens_with_root(head: list[Row], wanted: Sequence[str]) -> bool:
    """Whether the first line is a lone folder above relative paths, as in fairseq's lists."""
    (first, *others), below = head[0].cells, head[1:]
    if others or not below or has_extension(first) or first in wanted:
        return False
    is_absolute = first.startswith("/") or likeness(first) is Likeness.URL
    if not is_absolute and (" " in first or columns.names_paths(first)):
        return False
    if not (is_absolute and first.endswith("/")) and usual_width(below) == 1:
        return False
    paths = [row.cells[0] for row in below]
    return columns.column_likeness(paths) is Likeness.FILE_NAME and not paths[0].startswith(first)


def _without_totals(body: Iterator[Row], notes: list[str]) -> Iterator[Row]:
    """A spreadsheet or a listing may end in rows of sums."""
    held: list[Row] = []
    for row in body:
        if _TOTAL.fullmatch(row.cells[0]) and row.cells[1:] and not any(map(likeness, row.cells)):
            held.append(row)
            continue
        yield from held
        held.clear()
        yield row
    if held:
        lines = ", ".join(str(row.line) for row in held[:20]) + ", ..." * (len(held) > 20)
        notes.append(f"skipped as a row of totals: line {lines}")
