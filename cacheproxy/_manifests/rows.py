"""From lines of text to rows of cells, in a given layout."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from cacheproxy._manifests.paths import Likeness, has_extension, likeness
from cacheproxy._protocol.errors import InvalidRequestError

WHOLE_LINES = "none"
SPACES = " "

_PADDING = " \t\xa0\u200b\u3000\n"
_LINE = re.compile(r".*\n|.+")
_COMMENT = re.compile(r"\s*(#+|//)( |$)")
# Groups repeat as (?>(...)*), since Python 3.11.2 (Debian 12) ends (...)*+ at the wrong place.
_QUOTED = r'"(?>(?:[^"]++|"")*)"'
_ID = re.compile(r"(?=\D*\d)(?=[^A-Za-z]*[A-Za-z])[\w-]+")


class Layout(NamedTuple):
    separator: str
    # With spaces as the separator, the path may hold some too. So it begins after a count of
    # words, and ends with the line, or if there is a tail of further cells, with its extension.
    words_before: int = 0
    has_tail: bool = False
    # Whether only a few rows have more than a path, as where most images have no label.
    is_sparse: bool = False
    # Whether a quoted cell runs on over lines that look like rows of their own.
    trusts_quotes: bool = False


class Row(NamedTuple):
    line: int
    # Without padding, and without empty cells at the end.
    cells: list[str]
    padded: list[str]
    # Whether a quote above may have been meant to take this line in.
    is_disputed: bool = False


def split(text: str, layout: Layout, notes: list[str]) -> Iterator[Row]:
    """The rows that hold anything."""
    if layout.separator == WHOLE_LINES:
        found = ((n, [_unquoted(line)], False) for n, line in lines(text))
    elif layout.separator == SPACES:
        found = ((n, _split_at_spaces(line, layout), False) for n, line in lines(text))
    else:
        found = (row for row in _separated(text, layout, notes))
    for line, padded, is_disputed in found:
        cells = [cell.strip(_PADDING) for cell in padded]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, cells, padded, is_disputed)


def lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line but the comments, with its number, and without a copy of the text."""
    for number, found in enumerate(_LINE.finditer(text), 1):
        if not _COMMENT.match(found[0]):
            yield number, found[0]


def path_length(words: list[str]) -> int | None:
    """How many of the first words make a path, if anything shows where it ends."""
    for n, word in enumerate(words):
        if n and likeness(word) is Likeness.URL:
            return n
        if has_extension(word.rstrip('"')):
            return n + 1
    return None


def _split_at_spaces(line: str, layout: Layout) -> list[str]:
    cells = line.split(None, layout.words_before)
    if layout.has_tail and len(cells) > layout.words_before:
        words = cells[-1].split()
        cells[-1:] = cells[-1].rsplit(None, len(words) - (path_length(words) or 1))
    return [_unquoted(cell) for cell in cells]


def _unquoted(cell: str) -> str:
    bare = cell.strip(_PADDING)
    is_quoted = len(bare) > 1 and bare[0] == bare[-1] == '"'
    return bare[1:-1].replace('""', '"') if is_quoted else cell


def _separated(
    text: str, layout: Layout, notes: list[str]
) -> Iterator[tuple[int, list[str], bool]]:
    """CSV where its quotes are sound. Elsewhere they are text, as in a transcript.

    The csv module cannot tell the two apart, and lets a stray quote swallow the rows below.
    """
    separator = layout.separator
    cell, record, left_open = _grammar(separator)
    may_span, is_noted, disputed = True, False, range(0)
    number, at = 1, 0
    while found := _LINE.match(text, at):
        line = found[0]
        if _COMMENT.match(line):
            cells = []
        elif '"' not in line:
            cells = line.split(separator)
        else:
            whole = record.fullmatch(line)
            if not whole and may_span and (opened := left_open.fullmatch(line)):
                whole = record.match(text, at)
                if whole and not layout.trusts_quotes and _holds_rows(whole[0], separator):
                    disputed, whole = range(found.end(), whole.end()), None
                if not whole:
                    # No CSV writer made this file, so no later quote spans lines either.
                    may_span = False
                    _check_stray(opened[1].partition(separator)[0], number)
                    notes.append(f"line {number} leaves a quote open, which was taken as text")
                elif not is_noted and separator in whole[0][len(line) :]:
                    is_noted = True
                    notes.append(f"line {number} has a quoted cell that takes in the next line")
            line = whole[0] if whole else line
            # Where commas separate, a quotation that holds one is still one cell.
            quoted = cell.findall(line) if whole or separator in ",;" else line.split(separator)
            cells = [_unquoted(it) for it in quoted]
        yield number, cells, at in disputed
        number += line.count("\n")
        at += len(line)


@cache
def _grammar(separator: str) -> tuple[re.Pattern[str], ...]:
    """A cell, a sound record, and a line that ends inside a quoted cell."""
    mark = re.escape(separator)
    padding = f"[{_PADDING.replace(separator, '')[:-1]}]*+"
    cell = rf'(?:{padding}{_QUOTED}{padding}|(?!{padding}")[^{mark}\n]*+)'
    return (
        re.compile(rf"((?:{padding}{_QUOTED})?[^{mark}\n]*+)(?:{mark}|\n|\Z)"),
        re.compile(rf"{cell}(?>(?:{mark}{cell})*)(?:\n|\Z)"),
        re.compile(rf'(?>(?:{cell}{mark})*){padding}"((?>(?:[^"]++|"")*))'),
    )


def _holds_rows(record: str, separator: str) -> bool:
    """Whether a later line of a record has a path or an id in the same cell as its first."""
    first, *others = record.split("\n")
    kinds = [_kind(cell) for cell in first.split(separator)]
    return any(
        kind and kind == _kind(cell)
        for line in others
        if separator in line
        for kind, cell in zip(kinds, line.split(separator), strict=False)
    )


def _kind(cell: str) -> Likeness | str:
    cell = cell.strip(_PADDING)
    return likeness(cell) or ("id" if _ID.fullmatch(cell) else "")


def _check_stray(rest_of_cell: str, line: int) -> None:
    if has_extension(rest_of_cell.strip(_PADDING)) and " " not in rest_of_cell.strip(_PADDING):
        raise InvalidRequestError(
            f"line {line} opens a quote before a path, and never closes it: mend that line"
        )
