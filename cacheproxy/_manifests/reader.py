"""A manifest file's URLs, and the columns beside them."""

import logging
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from cacheproxy._client.arguments import url_or_path
from cacheproxy._client.client import Client
from cacheproxy._manifests import candidates, columns, formats, paths, probing, source, templates
from cacheproxy._manifests.columns import Column
from cacheproxy._manifests.labels import Labels, as_labels
from cacheproxy._manifests.readings import Reading
from cacheproxy._manifests.source import Location
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown

_log = logging.getLogger("cacheproxy")


class ManifestFile:
    """The rows of a manifest file, in order and with repeats.

    A row with a list of paths or a brace range counts once for each path.
    """

    urls: list[str]
    """Every URL, row by row."""

    width: int
    """How many URLs a row has: one for each path column."""

    notes: list[str]
    """What the reader assumed or skipped, which a user may want to know."""

    def __init__(self, name: str, reading: Reading, notes: list[str]) -> None:
        self._name = name
        self._table = reading.table
        self._used = {column for template in reading.templates for column in template.columns}
        self._folders = {n for template in reading.templates for n in template.columns[:-1]}
        # Where in the table each row is.
        self._rows = array("L")
        self.width = len(reading.templates)
        self.notes = [*notes, *reading.notes]
        self.urls = []
        self._fill(reading)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def columns(self) -> list[str]:
        """The header's names, or ``"1"``, ``"2"`` and so on if there is none."""
        return list(self._table.names)

    def log_notes(self) -> None:
        for note in self.notes:
            _log.warning("the manifest %s: %s", shown(self._name), note)

    def values(self, column: Column) -> list[Any]:
        """A column's cells: text from a table, and any value from JSON."""
        with _about(self._name):
            return self._cells(self._table.find(column))

    def labels(self, column: Column | None = None) -> Labels | None:
        """The labels in ``column``, by default the one that looks like it. None if none is left."""
        with _about(self._name):
            table = self._table
            # The labels may name the folders too.
            taken = self._used - {n for n in self._folders if columns.names_labels(table.names[n])}
            at = columns.find_labels(table, taken) if column is None else table.find(column)
            if at is None:
                return None
            is_in_place = at < len(table.names) - 1 and self._used.issuperset(range(at))
            if table.overflowing and not is_in_place:
                raise InvalidRequestError(
                    f"{table.place(table.overflowing[0])} has more cells than the table has "
                    "columns, so its label is unclear: give each row one label, and put quotes "
                    "around a cell that holds the separator"
                )
            cells = self._cells(at)
            for row, cell in zip(self._rows, cells, strict=True):
                if cell in ("", None):
                    raise InvalidRequestError(
                        f"{table.place(row)} has no label in the column {table.listed([at])}: "
                        "fill it in, or remove the row"
                    )
            notes: list[str] = []
            labels = as_labels(cells, notes)
        for note in notes:
            _log.warning("the manifest %s: %s", shown(self._name), note)
        return labels

    def _fill(self, reading: Reading) -> None:
        several, empty = [], []
        for row in reading.rows:
            samples = list(reading.samples(row))
            for sample in samples:
                self.urls += sample
                self._rows.append(row)
            if not samples:
                empty.append(row)
            elif len(samples) > 1 and not reading.braces:
                several.append(row)
        if not self.urls:
            raise InvalidRequestError("it lists no objects: all of its lists are empty")
        if several:
            self.notes.append(f"each path of a list counts as a row: {self._table.some(several)}")
        if empty:
            self.notes.append(f"skipped for an empty list of paths: {self._table.some(empty)}")

    def _cells(self, column: int) -> list[Any]:
        cells = self._table.cells[column]
        return [cells[row] for row in self._rows]


def read_manifest(
    location: Location,
    *,
    client: Client | None = None,
    base: str | None = None,
    column: Column | Sequence[Column] | None = None,
    separator: str | None = None,
    template: str | Sequence[str] | None = None,
    url_decode: bool | None = None,
) -> ManifestFile:
    """Read a local file, or one in a bucket.

    Args:
        client: Reads the file, and tries a few of its URLs where their reading is a guess. By
            default ``Client()``. If no daemon answers, a note says that it is unchecked.
        base: The folder that relative paths lie under. By default the file's own, in a bucket.
        column: The path column, or several for several objects a row. By default it is found.
        separator: One character, ``tab``, ``space``, or ``none`` for one path a line.
        template: In place of ``column``, a path made of columns, as in ``train/{id}.png``.
        url_decode: Whether the paths are URL-encoded. By default only an S3 Inventory's are.
    """
    name = url_or_path(location)
    with nullcontext(client) if client else Client() as connected:
        return parse_manifest(
            source.load(name, connected),
            name,
            client=connected,
            base=base,
            column=column,
            separator=separator,
            template=template,
            url_decode=url_decode,
        )


def parse_manifest(
    content: bytes,
    name: str,
    *,
    client: Client | None = None,
    base: str | None = None,
    column: Column | Sequence[Column] | None = None,
    separator: str | None = None,
    template: str | Sequence[str] | None = None,
    url_decode: bool | None = None,
) -> ManifestFile:
    """``read_manifest`` for bytes that came from ``name``. With no client, nobody is asked."""
    chosen = [] if column is None else [column] if isinstance(column, str | int) else list(column)
    texts = [] if template is None else [template] if isinstance(template, str) else list(template)
    if chosen and texts:
        raise InvalidRequestError(
            "give --column or --template, not both: the template '{path}' is the column path"
        )
    wanted = [*chosen, *(it for text in texts for it in templates.column_names(text))]
    notes: list[str] = []
    with _about(name):
        own_url = paths.as_url(name)
        home = own_url and paths.as_folder(own_url.rpartition("/")[0])
        base = paths.as_folder(base) if base else None
        tables = formats.tables(
            content,
            name,
            separator=separator,
            wanted=[it for it in wanted if isinstance(it, str) and not it.isdecimal()],
            folder=base or home,
            load=partial(source.load, client=client),
            notes=notes,
        )
        options = candidates.Options(chosen, texts, base, url_decode, home)
        reading = probing.choose(candidates.readings(tables, options), client)
        return ManifestFile(name, reading, notes)


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if shown(name) in str(error):
            raise
        raise type(error)(f"the manifest {shown(name)}: {error}") from None
