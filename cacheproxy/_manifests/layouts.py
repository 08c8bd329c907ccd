"""The layouts that a text may have, told from its first lines."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from statistics import median_high

from cacheproxy._manifests import rows
from cacheproxy._manifests.columns import SAMPLE_ROWS
from cacheproxy._manifests.headers import has_header
from cacheproxy._manifests.paths import Likeness, has_extension, likeness
from cacheproxy._manifests.rows import SPACES, WHOLE_LINES, Layout, Row
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown

_SEPARATORS = "\t,;|"
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": SPACES, "none": WHOLE_LINES}
_SAMPLE_CHARS = 2**16
# As many as `ls -l` prints.
_MAX_WORDS_BEFORE = 8
_DIGIT = re.compile(r"\d")
_ALIGNED = re.compile(r"^ +(?!0\d)\S|\S  ")
# A file's name, then labels with no full stop among them, or numbers.
_RARE_TAIL = re.compile(
    r"\.[A-Za-z][A-Za-z0-9]{1,9}(?:([,;|\t])[^.\n]*+|( )[-\d][-\d., ]*+)$", re.MULTILINE
)
_LINES = Layout(WHOLE_LINES)


def candidates(text: str, separator: str | None) -> Iterator[tuple[Layout, bool]]:
    """Each layout in the order of trial, and whether it is the likely one."""
    sample = text.lstrip("\n")[:_SAMPLE_CHARS]
    lines = [row.padded[0].rstrip() for row in _head(sample, _LINES)]
    spaced, has_columns = _spaced(lines)
    if separator:
        separator = _checked(separator)
        found = spaced if separator == SPACES else [Layout(separator)]
        found = found or [Layout(SPACES, has_tail=True)]
    else:
        separator, gives_paths = _best_separator(sample, lines)
        separated = [Layout(separator)] if separator else []
        if has_columns and not gives_paths:
            # A key that exists as it is written wins.
            if 2 * sum(map(has_extension, lines)) > len(lines):
                yield _LINES, False
            found = [*spaced, *separated, _LINES]
        elif not separated and (tail := _RARE_TAIL.search(text)):
            found = [Layout(tail[1] or tail[2], has_tail=True, is_sparse=True), _LINES, *spaced]
        else:
            found = [*separated, _LINES, *spaced]
    yield found[0], True
    if '"' in text and found[0].separator not in (SPACES, WHOLE_LINES):
        yield found[0]._replace(trusts_quotes=True), False
    for layout in found[1:]:
        yield layout, False


def _checked(separator: str) -> str:
    separator = _NAMED_SEPARATORS.get(separator.lower(), separator)
    if separator != WHOLE_LINES and (len(separator) != 1 or separator in '"\r\n'):
        raise InvalidRequestError(
            f"{shown(separator)} is no separator: give one character, or tab, space or none"
        )
    return separator


def _head(text: str, layout: Layout) -> list[Row]:
    head: list[Row] = []
    # If this is the layout, the real pass reports the fault.
    with suppress(InvalidRequestError):
        head.extend(islice(rows.split(text, layout, []), SAMPLE_ROWS))
    return head


def _best_separator(text: str, lines: list[str]) -> tuple[str | None, bool]:
    """The separator that gives the cleanest column of paths, and whether it gives one at all."""
    best, best_score, gives_paths = None, (False, 0, 0.0, 0), False
    for separator in _SEPARATORS:
        head = _head(text, Layout(separator))
        split = [row for row in head if len(row.cells) > 1]
        # In a short file, the title rows may outnumber the table's.
        if not has_header(head) and (2 * len(split) < len(head) or _cuts_paths(split)):
            continue
        cells = [cell for row in split for cell in row.cells]
        clean = [cell for cell in cells if not any(other in cell for other in _SEPARATORS)]
        paths = sum(has_extension(cell) or likeness(cell) is Likeness.URL for cell in clean)
        score = (has_header(head), paths, len(split) / len(head), len(cells))
        if score > best_score:
            best, best_score = separator, score
            gives_paths = has_header(head) or 2 * paths >= len(split)
    if best:
        return best, gives_paths
    # A spreadsheet pads a single column, too, with separators.
    bare = [line.strip() for line in lines if line.strip()]
    for separator in _SEPARATORS:
        if bare and all(separator in (line[0], line[-1]) for line in bare):
            return separator, True
    return None, False


def _cuts_paths(split: list[Row]) -> bool:
    """Whether these are keys with the separator in them, such as ``cats/a,b.jpg``."""
    return all(
        "/" in cells[0]
        and likeness(cells[0])
        and not has_extension(cells[0])
        and has_extension(cells[-1])
        and likeness(cells[-1]) is not Likeness.URL
        for _, cells, *_ in split
    )


def _spaced(lines: list[str]) -> tuple[list[Layout], bool]:
    """The ways to split at spaces, best first, and whether they beat one path a line."""
    starts = {n: at for n, line in enumerate(lines) if (at := _path_start(line)) is not None}
    lines = [lines[n] for n in starts]
    if 2 * sum(len(line.split()) > 1 for line in lines) <= len(lines):
        return [], False
    before = min(starts.values())
    rests = [line.split()[before:] for line in lines]
    tails = [rest for rest in rests if (rows.path_length(rest) or len(rest)) < len(rest)]
    has_tail = 2 * len(tails) > len(rests)
    counts = [before, *range(min(before - 1, _MAX_WORDS_BEFORE), -1, -1)]
    counts.append(median_high(starts.values()))
    found = [Layout(SPACES, count, has_tail) for count in counts if count or has_tail]
    found.append(Layout(SPACES, before, has_tail=True))
    if has_tail:
        # Not `Mr. J.Smith at home.jpg`, which is one name.
        has_columns = any(has_extension(it[0]) or not has_extension(it[-1]) for it in tails)
    else:
        has_columns = before > 0 and _opens_with_columns(lines, before)
    return list(dict.fromkeys(found)), has_columns


def _path_start(line: str) -> int | None:
    """The first word that looks like a path, or like a part of one."""
    if line.endswith("/"):
        # A listing writes a folder's line in a form of its own.
        return None
    kinds = [likeness(word.strip('"')) for word in line.split()]
    if Likeness.URL in kinds:
        return kinds.index(Likeness.URL)
    return next((n for n, kind in enumerate(kinds) if kind), None)


def _opens_with_columns(lines: list[str], count: int) -> bool:
    """As in a listing, or ``utt1 wavs/1.wav``. ``01 intro.mp3`` is one name."""
    rests = [line.split(None, count)[-1] for line in lines]
    if all(likeness(rest) is Likeness.URL or rest.startswith(("https://", "/")) for rest in rests):
        return True
    fronts = [line[: -len(rest)] for line, rest in zip(lines, rests, strict=True)]
    if not all(map(_DIGIT.search, fronts)):
        return False
    is_aligned = 2 * sum(_ALIGNED.search(front) is not None for front in fronts) > len(fronts)
    are_ids = len(set(fronts)) == len(fronts) and all("/" in rest for rest in rests)
    return is_aligned or are_ids
