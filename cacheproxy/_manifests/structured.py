"""JSON and JSON Lines, in the shapes that scripts, pandas and labelling tools write."""

import json
import re
from collections.abc import Sequence
from typing import Any

from cacheproxy._manifests import columns
from cacheproxy._manifests.columns import MAX_COLUMNS, SAMPLE_ROWS, Table
from cacheproxy._manifests.paths import Likeness, as_url, likeness
from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError
from cacheproxy._protocol.urls import shown

# Not a mere bracket: a list of keys may begin with "[1] intro.mp4".
_OPENING = re.compile(r'\s*(\{\s*["}]|\[\s*["{\[\]])')
_SPACE = re.compile(r"[\s\x1e]*")
_SUFFIX = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?\Z", re.IGNORECASE)
_TOO_DEEP = "its JSON is nested too deeply: use a list of paths"


def is_json(text: str, name: str) -> bool:
    if _OPENING.match(text):
        return True
    return _SUFFIX.search(name) is not None and text.lstrip()[:1] in ("{", "[", '"', "/")


def load(text: str) -> list[Any]:
    """Every top-level value: one for JSON, and one a line for JSON Lines."""
    try:
        return _documents(text)
    except json.JSONDecodeError as error:
        raise InvalidRequestError(
            f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}): mend "
            "that line"
        ) from None
    except RecursionError:
        raise InvalidRequestError(_TOO_DEEP) from None


def parse(values: list[Any]) -> Table:
    try:
        return _table(values if len(values) > 1 else _records_in(values[0]))
    except RecursionError:
        raise InvalidRequestError(_TOO_DEEP) from None


def _documents(text: str) -> list[Any]:
    # An integer of thousands of digits would raise, where a float is merely infinite.
    decoder = json.JSONDecoder(
        parse_int=lambda digits: (int if len(digits) < 99 else float)(digits)
    )
    values, at = [], 0
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        value, at = decoder.raw_decode(text, space.end())
        values.append(value)
    return values


def _records_in(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    if not document:
        return []
    values = list(document.values())
    if columns.column_likeness(list(document)) >= Likeness.FILE_NAME:
        return [{"path": path, "label": label} for path, label in document.items()]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        rows = [row if isinstance(row, list) else [row] for row in document["data"]]
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in rows]
    holders = [name for name, value in document.items() if _holds_paths(value)]
    if len(values) > 1 and _are_columns(document, holders):
        cells = [list(value.values()) if isinstance(value, dict) else value for value in values]
        return [dict(zip(document, row, strict=True)) for row in zip(*cells, strict=True)]
    if len(holders) > 1 and all(isinstance(document[name], dict) for name in holders):
        return values
    if len(holders) > 1:
        # A caption may end like a file name.
        holders = [name for name in holders if not _holds_prose(document[name])] or holders
    if len(holders) > 1:
        raise InvalidRequestError(
            f"the lists {', '.join(shown(name, 40) for name in holders[:20])} all hold paths: "
            "save the one that you want in a file of its own"
        )
    if holders and not any(likeness(value) >= Likeness.FILE_NAME for value in values):
        inner = document[holders[0]]
        return _records_in(inner) if isinstance(inner, list) or len(values) == 1 else [document]
    lists = [name for name, value in document.items() if isinstance(value, list)]
    for name in lists:
        if name in holders or len(values) == 1 or columns.names_paths(name):
            return _records_in(document[name])
    return [document]


def _holds_paths(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return False
    return any(
        likeness(item) >= Likeness.FILE_NAME or _holds_paths(item) for item in value[:SAMPLE_ROWS]
    )


def _holds_prose(records: Any) -> bool:
    """Whether these records have no field of paths, and so hold one only by chance."""
    if not isinstance(records, list) or not all(isinstance(it, dict) for it in records):
        return False
    table = _table(records[:SAMPLE_ROWS])
    return not any(
        _holds_paths(cells)
        and (columns.mentions_paths(name) or not any(" " in str(cell) for cell in cells))
        for name, cells in zip(table.names, table.cells, strict=True)
    )


def _are_columns(document: dict[str, Any], holders: Sequence[str]) -> bool:
    """As in ``{"path": [...], "label": [...]}``, but not ``{"train": [...], "test": [...]}``."""
    values = list(document.values())
    if not all(isinstance(value, list | dict) and len(value) == len(values[0]) for value in values):
        return False
    if isinstance(values[0], dict) and not all(map(str.isdecimal, values[0])):
        return False
    items = (value.values() if isinstance(value, dict) else value for value in values)
    return any(map(columns.mentions_paths, holders or document)) and not any(
        isinstance(item, dict) for column in items for item in column
    )


def _table(records: list[Any]) -> Table:
    base = None
    # SageMaker's manifests open with the folder of all that follows.
    if records and isinstance(records[0], dict) and list(records[0]) == ["prefix"]:
        base, records = as_url(str(records[0]["prefix"])), records[1:]
    cells: dict[str, list[Any]] = {}
    for index, record in enumerate(records):
        for name, value in _fields(record).items():
            if name not in cells:
                if len(cells) == MAX_COLUMNS:
                    raise LimitExceededError(f"it has over {MAX_COLUMNS:,} different fields")
                cells[name] = []
            column = cells[name]
            column.extend([None] * (index - len(column)))
            column.append(value)
    for column in cells.values():
        column.extend([None] * (len(records) - len(column)))
    cells = cells or {"1": [None] * len(records)}
    return Table(list(cells), list(cells.values()), "entry", range(1, len(records) + 1), base)


def _fields(record: Any, prefix: str = "") -> dict[str, Any]:
    """A record's cells. Those of a nested object are named like ``image.path``."""
    if not isinstance(record, dict):
        row = record if isinstance(record, list) else [record]
        return dict(zip(columns.numbered(len(row)), row, strict=True))
    fields: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            fields.update(_fields(value, f"{prefix}{name}."))
        else:
            fields[prefix + name] = value
            if value and isinstance(value, list) and isinstance(value[0], dict):
                for inner, cell in value[0].items():
                    if likeness(cell) >= Likeness.FILE_NAME and columns.names_paths(inner):
                        fields[f"{prefix}{name}.{inner}"] = [
                            it.get(inner) if isinstance(it, dict) else it for it in value
                        ]
    return fields
