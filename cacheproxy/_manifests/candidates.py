"""The readings that a file allows, in the order in which the bucket is asked about them.

A reading is a table, its path columns, the folder that they lie under, and their spelling. The
first likely one is taken where the bucket cannot be asked.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from cacheproxy._manifests import columns, inventory, paths, source
from cacheproxy._manifests.columns import SAMPLE_ROWS, Column, Table
from cacheproxy._manifests.formats import Candidate
from cacheproxy._manifests.paths import Likeness, likeness
from cacheproxy._manifests.readings import Reading
from cacheproxy._manifests.templates import Field, Template
from cacheproxy._protocol.braces import BRACES
from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError
from cacheproxy._protocol.urls import shown

_MAX_FOLDER_COLUMNS = 6


class Options(NamedTuple):
    """What the user has said."""

    columns: Sequence[Column]
    templates: Sequence[str]
    base: str | None
    url_decode: bool | None
    # The manifest's own folder, if it is in a bucket.
    home: str | None


def readings(tables: Iterable[Candidate], options: Options) -> Iterator[Reading]:
    """Exactly one is likely. A fault in its table is raised, and any other table's rules it out."""
    has_likely = False
    for parse, is_likely in tables:
        try:
            for reading in _of_table(parse(), options):
                leads = is_likely and reading.is_likely and not has_likely
                has_likely |= leads
                yield replace(reading, is_likely=leads)
        except InvalidRequestError:
            if is_likely and not has_likely:
                raise


def _of_table(table: Table, options: Options) -> Iterator[Reading]:
    if not table.places:
        raise InvalidRequestError("it lists no objects: write one path or URL a row")
    keys = None if options.templates else inventory.key_columns(table)
    if options.templates:
        templates = [Template.parse(text, table) for text in options.templates]
    else:
        chosen = [table.find(column) for column in options.columns]
        chosen = chosen or [keys[1] if keys and _is_inventory(table) else columns.find_paths(table)]
        templates = [Template((Field(column),)) for column in chosen]
    notes = [*table.notes, *_check_overflow(table, templates)]
    rows = _object_rows(table, templates[0].columns[-1], notes)
    folder = options.base or (table.base and paths.as_folder(table.base)) or options.home
    url_decode = table.is_url_encoded if options.url_decode is None else options.url_decode
    plain = Reading(table, rows, templates, folder, url_decode, notes=tuple(notes))

    if options.templates:
        placed: Iterable[Reading] = _rooted(replace(plain, is_guess=False), options)
    elif keys and templates == [Template((Field(keys[1]),))]:
        placed = _in_bucket_column(plain, *keys, options)
    else:
        plain = replace(plain, is_guess=not _is_stated(plain, options))
        placed = (it for rooted in _rooted(plain, options) for it in _joined(rooted))
    for reading in placed:
        yield from _spelled(reading, options)


def _is_inventory(table: Table) -> bool:
    """Whether its keys are the paths, even if they have no extension and another column has."""
    return table.is_url_encoded or table.names[:2] in (["bucket", "key"], ["Bucket", "Key"])


def _check_overflow(table: Table, templates: list[Template]) -> list[str]:
    """A row may have surplus cells, so long as they cannot have moved or cut its path."""
    used = sorted({column for template in templates for column in template.columns})
    for column in used if table.overflowing else ():
        kind = columns.column_likeness(table.cells[column])
        is_leading = used[: column + 1] == list(range(column + 1))
        for row in table.overflowing:
            cell = table.cells[column][row]
            is_whole = likeness(cell) == kind and (is_leading or kind > Likeness.NONE)
            if column == len(table.names) - 1 or not is_whole:
                raise InvalidRequestError(
                    f"{table.place(row)} has more cells than the table's {len(table.names)} "
                    "columns: put quotes around a cell that holds the separator, or name the "
                    "separator with --separator (in Python, separator=)"
                )
    if not table.overflowing:
        return []
    return [f"surplus cells were taken as part of the last column: {table.some(table.overflowing)}"]


def _object_rows(table: Table, column: int, notes: list[str]) -> Sequence[int]:
    """All but the rows that a listing has for what is no object to read."""
    is_inventory = inventory.key_columns(table) is not None
    endings = ("/", "%2F") if table.is_url_encoded else "/"
    markers = [
        row
        for row, cell in enumerate(table.cells[column])
        if isinstance(cell, str)
        and cell.endswith(endings)
        and (is_inventory or any(str(cells[row]) == "0" for cells in table.cells))
    ]
    skipped: set[int] = set()
    for kind, found in [*inventory.absent_rows(table), ("folder markers", markers)]:
        if rows := [row for row in found if row not in skipped]:
            notes.append(f"skipped as {kind}: {table.some(rows)}")
            skipped.update(rows)
    if len(skipped) == len(table.places):
        raise InvalidRequestError(f"it lists no objects: {'; '.join(notes)}")
    everything = range(len(table.places))
    return [row for row in everything if row not in skipped] if skipped else everything


def _is_stated(reading: Reading, options: Options) -> bool:
    """Whether the file and the options leave nothing to guess."""
    table = reading.table
    is_chosen = len(table.names) == 1 or (
        options.columns and not any(map(columns.names_folders, table.names))
    )
    plainest = Likeness.FILE_NAME if is_chosen and options.base else Likeness.URL
    for template in reading.templates:
        cells = table.cells[template.columns[0]]
        text = "".join(map(str, cells))
        # A space may part a path from a label, unless the table has a separator already.
        text = text.replace(" ", "") if len(table.names) > 1 else text
        if columns.column_likeness(cells) < plainest or paths.ODD.search(text):
            return False
    return not (table.root or table.disputed)


def _rooted(reading: Reading, options: Options) -> Iterator[Reading]:
    """Under the folder that the first line may name, or not."""
    root = reading.table.root
    if root is None:
        yield reading
        return
    without = replace(reading, notes=(*reading.notes, f"skipped as a title: {shown(root)}"))
    try:
        folder = paths.as_folder(paths.resolve(root.rstrip("/") + "/.", reading.folder)[:-1])
    except InvalidRequestError:
        yield without
        return
    note = f"the first line was taken as the folder of the others, {shown(folder)}"
    under = replace(reading, folder=folder, notes=(*reading.notes, note))
    # A folder on somebody's disk is what --base stands in for, and a word may be a title.
    is_local = root.startswith("/") and options.base is not None
    yield from (without, under) if is_local or not likeness(root) else (under, without)


def _in_bucket_column(
    reading: Reading, bucket: int, key: int, options: Options
) -> Iterator[Reading]:
    """In the bucket that each row names, or under the base, as for a copy of that bucket."""
    table = reading.table
    store = "s3" if table.is_url_encoded or not reading.folder else reading.folder[:2]
    own = replace(reading, templates=[Template((f"{store}://", Field(bucket), "/", Field(key)))])
    is_copy = options.base and options.base.split("/")[2] != table.cells[bucket][0]
    if is_copy or likeness(table.cells[key][reading.rows[0]]) is Likeness.URL:
        yield reading
    elif _is_inventory(table) or not reading.folder:
        yield from (own, reading)
    else:
        yield reading
        if reading.folder.split("/")[2] == table.cells[bucket][0]:
            yield own


def _joined(reading: Reading) -> Iterator[Reading]:
    """The paths by themselves, or each in the folder that another column names."""
    table, used = reading.table, [template.columns[0] for template in reading.templates]
    if not reading.is_guess or columns.column_likeness(table.cells[used[0]]) is Likeness.URL:
        yield reading
        return
    others = [
        n
        for n, cells in enumerate(table.cells)
        if n not in used and all(isinstance(it, str | int) for it in cells[:SAMPLE_ROWS])
    ]
    named = [n for n in others if columns.names_folders(table.names[n])]
    labels = [n for n in others if columns.names_labels(table.names[n])]
    are_bare = not any("/" in str(cell) for cell in table.cells[used[0]][:SAMPLE_ROWS])
    leading = named[:1] if are_bare else []
    for column in leading:
        yield _in_folder_column(reading, column)
    yield reading
    rest = (n for n in dict.fromkeys([*named, *labels, *others]) if n not in leading)
    for column in islice(rest, _MAX_FOLDER_COLUMNS):
        # A URL in another column may be another object, or in another's bucket.
        if column in named or "://" not in str(table.cells[column][0]):
            yield _in_folder_column(reading, column)


def _in_folder_column(reading: Reading, column: int) -> Reading:
    table = reading.table
    templates = [Template((Field(column, is_folder=True), *it.parts)) for it in reading.templates]
    note = (
        f"the columns {table.listed(templates[0].columns)} were joined as a folder and a file's "
        "name; --template (in Python, template=) joins others, or none"
    )
    return replace(reading, templates=templates, notes=(*reading.notes, note))


def _spelled(reading: Reading, options: Options) -> Iterator[Reading]:
    """As written, which wins if it exists, then with brace ranges expanded, or URL-decoded."""
    table = reading.table
    if not reading.is_guess or table.is_url_encoded:
        yield reading
        return
    cells = table.cells[reading.templates[0].columns[-1]]
    braced = {row: text for row in reading.rows if "{" in (text := str(cells[row]))}
    # Programs write tables and JSON, and list every key.
    is_list = table.unit == "line" and len(table.names) == 1
    has_ranges = any(map(paths.RANGE.search, braced.values()))
    yield replace(reading, is_likely=not (is_list and has_ranges))
    for braces in (paths.RANGE, BRACES):
        if found := {row: text for row, text in braced.items() if braces.search(text)}:
            size = sum(len(text) * paths.count_members(text) for text in found.values())
            if size > source.MAX_FILE_BYTES:
                raise LimitExceededError("its braces stand for too many paths: split it")
            note = (
                f"braces were expanded in {table.some(list(found))}, though a key may hold them "
                "too: --template '{1}' (in Python, template=) keeps them"
            )
            yield replace(reading, braces=braces, notes=(*reading.notes, note))
    if options.url_decode is None:
        refusal = (
            "the keys look URL-encoded, as they exist only once decoded: decode them with "
            "--url-decode, or keep them with --no-url-decode (in Python, url_decode=)"
        )
        yield replace(reading, url_decode=True, is_likely=False, refusal=refusal)
