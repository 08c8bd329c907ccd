"""S3 Inventory: its lists, the manifest.json that names them, and which rows are objects."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from cacheproxy._manifests import columns, delimited, parquet, rows, source
from cacheproxy._manifests.columns import SAMPLE_ROWS, Table
from cacheproxy._manifests.rows import Layout
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown

_CSV = Layout(",", trusts_quotes=True)
# A list has no header, but its fields come in a fixed order, and those after the key are optional.
_FIRST_ROW = re.compile(
    r'\s*(?P<quote>"?)(?P<bucket>[a-z0-9][\w.-]{2,254})(?P=quote),"?[^\s",]+"?'
    r'(?:(?P<versions>,[^,\n]*(?:,"?(?:true|false)"?){2})'
    r'|(?P<time>(?:,"?\d*"?)?,"?\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}Z"?))?(?:,|$)',
    re.IGNORECASE | re.MULTILINE,
)
_MANIFEST_FIELDS = {"destinationBucket", "fileFormat", "files"}


def is_manifest(document: Any) -> bool:
    return isinstance(document, dict) and document.keys() >= _MANIFEST_FIELDS


def parse_manifest(document: dict[str, Any], name: str, load: Callable[[str], bytes]) -> Table:
    """The rows of all the lists that a manifest.json names."""
    kind = str(document["fileFormat"])
    if kind.lower() not in ("csv", "parquet"):
        raise InvalidRequestError(
            f"it names an inventory in {shown(kind, 20)}: have S3 write CSV or Parquet"
        )
    parts = _parts(document, name, load)
    if kind.lower() == "parquet" and document["files"]:
        return parquet.parse(list(parts), name)
    names = [it.strip() for it in str(document.get("fileSchema")).split(",")]
    texts = (source.decode(part, name, []) for part in parts)
    table = _parse(chain.from_iterable(rows.split(text, _CSV, []) for text in texts), names)
    if table.places and (table.overflowing or key_columns(table) is None):
        raise InvalidRequestError("its fileSchema does not fit its lists: copy it again")
    return replace(table, unit="row", places=range(1, len(table.places) + 1))


def parse_list(text: str, folder: str | None) -> Table | None:
    """A list in CSV by itself, or None if the text is none."""
    if not (first := _FIRST_ROW.match(text)):
        return None
    # S3 quotes every cell, though a spreadsheet may have saved the list since.
    is_in_own_bucket = folder is not None and folder.split("/")[2] == first["bucket"]
    signs = [first["quote"], first["versions"] or first["time"], is_in_own_bucket]
    if sum(map(bool, signs)) < 2:
        return None
    head = list(islice(rows.split(text, _CSV, []), SAMPLE_ROWS))
    if any(row.cells[0] != first["bucket"] for row in head):
        return None
    known = ["Bucket", "Key"]
    if first["versions"]:
        known += ["VersionId", "IsLatest", "IsDeleteMarker"]
    width = min(max(len(row.cells) for row in head), columns.MAX_COLUMNS)
    return _parse(rows.split(text, _CSV, []), known + columns.numbered(width)[len(known) :])


def key_columns(table: Table) -> tuple[int, int] | None:
    """The columns of buckets and of keys, if the table is an inventory."""
    bucket, key = table.named("bucket"), table.named("key")
    return None if bucket is None or key is None else (bucket, key)


def absent_rows(table: Table) -> Iterator[tuple[str, Sequence[int]]]:
    """The rows whose key does not give the object that they describe, by kind."""
    for name, flag, kind in (
        ("is_delete_marker", "true", "delete markers"),
        ("is_latest", "false", "versions that are not the latest"),
    ):
        if (at := table.named(name)) is not None and table.named("key") is not None:
            yield kind, [n for n, cell in enumerate(table.cells[at]) if str(cell).lower() == flag]


def _parse(body: Iterator[rows.Row], names: list[str]) -> Table:
    return replace(delimited.tabulate(names, body, _CSV), is_url_encoded=True)


def _parts(document: dict[str, Any], name: str, load: Callable[[str], bytes]) -> Iterator[bytes]:
    bucket = str(document["destinationBucket"]).rpartition(":")[2]
    try:
        keys = [str(file["key"]) for file in document["files"]]
    except (TypeError, KeyError):
        raise InvalidRequestError("its files have no keys: copy it again") from None
    total = 0
    for key in keys:
        # A copy of the whole inventory on disk has the lists where S3 puts them.
        copy = os.path.join(os.path.dirname(name), "..", "data", os.path.basename(key))
        location = copy if "://" not in name and os.path.isfile(copy) else f"s3://{bucket}/{key}"
        part = source.unpack(load(location), location)
        total += len(part)
        source.check_size(total, name)
        yield part
