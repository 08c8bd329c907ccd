"""A path made of a row's cells, as in ``train/{id}.png``."""

import re
from string import Formatter
from typing import Any, NamedTuple, Self

from cacheproxy._manifests.columns import Table
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown

_ZEROS = re.compile(r"(?:0(\d\d?)d?)?")


class Field(NamedTuple):
    column: int
    # The width to fill with zeros.
    digits: int = 0
    # Whether the cell is a folder, with a closing slash or none, or empty.
    is_folder: bool = False


class Template(NamedTuple):
    parts: tuple[str | Field, ...]

    @classmethod
    def parse(cls, text: str, table: Table) -> Self:
        parts = (
            it if isinstance(it, str) else Field(table.find(it[0]), it[1]) for it in _split(text)
        )
        return cls(tuple(parts))

    @property
    def columns(self) -> list[int]:
        return [part.column for part in self.parts if isinstance(part, Field)]

    def paths(self, table: Table, row: int) -> list[str]:
        """One path, or where a cell is a list, one for each of its items."""
        if len(self.parts) == 1 and isinstance(only := self.parts[0], Field):
            cell = table.cells[only.column][row]
            if cell and isinstance(cell, str) and not only.digits:
                return [cell]
        paths = [""]
        for part in self.parts:
            if isinstance(part, str):
                texts = [part]
            else:
                cell = table.cells[part.column][row]
                items = cell if isinstance(cell, list) else [cell]
                texts = [self._text(item, part, table) for item in items]
            if len(paths) > 1 and len(texts) > 1:
                raise InvalidRequestError("the template has several lists: use one")
            paths = [path + text for path in paths for text in texts]
        return paths

    def _text(self, cell: Any, field: Field, table: Table) -> str:
        if field.is_folder:
            return "" if cell in ("", None) else str(cell).rstrip("/") + "/"
        # A number may be part of a path, but is none by itself.
        if (cell and isinstance(cell, str)) or (type(cell) is int and len(self.parts) > 1):
            return str(cell).zfill(field.digits)
        raise InvalidRequestError(
            f"the column {table.listed([field.column])} holds {shown(str(cell or ''), 40)}, not a "
            "path: fill it in, remove the row, or choose another column with --column (in "
            "Python, column=)"
        )


def column_names(text: str) -> list[str]:
    return [part[0] for part in _split(text) if not isinstance(part, str)]


def _split(text: str) -> list[str | tuple[str, int]]:
    parts: list[str | tuple[str, int]] = []
    try:
        for literal, name, spec, conversion in Formatter().parse(text):
            parts += [literal] if literal else []
            if name is not None:
                if not name or conversion or not (zeros := _ZEROS.fullmatch(spec or "")):
                    raise ValueError(name)
                parts.append((name, int(zeros[1] or 0)))
    except ValueError:
        parts = []
    if all(isinstance(part, str) for part in parts):
        raise InvalidRequestError(
            f"{shown(text)} is no template: put a column's name or position in braces, as in "
            "'train/{id}.png', '{1}/{2}' or '{id:06}.jpg', and write a brace itself twice"
        )
    return parts
