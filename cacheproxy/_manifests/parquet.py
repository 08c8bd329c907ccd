"""Parquet, through pyarrow. Only the columns that are used become Python objects."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from cacheproxy._manifests import source
from cacheproxy._manifests.columns import MAX_COLUMNS, SAMPLE_ROWS, Table
from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError

_MAGIC = b"PAR1"


def is_parquet(content: bytes) -> bool:
    # A list of keys may begin with the same letters.
    return content.startswith(_MAGIC) and content[4:5] < b" " and content[4:5] not in b"\t\r\n"


def parse(parts: Sequence[bytes], name: str) -> Table:
    """One table of all the parts, which have the same columns."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise InvalidRequestError(
            "it is in Parquet, which needs pyarrow: pip install 'cacheproxy[parquet]'"
        ) from None
    try:
        files = [pq.ParquetFile(pa.BufferReader(part)) for part in parts]
        groups = [it.metadata.row_group(n) for it in files for n in range(it.num_row_groups)]
        # Repeats take next to no room in the file, and a pointer each once they are read.
        cells = sum(group.num_rows * group.num_columns for group in groups)
        source.check_size(max(cells, sum(group.total_byte_size for group in groups)), name)
        # No threads, as a trainer forks its workers next.
        table = pa.concat_tables([file.read(use_threads=False) for file in files])
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        # Python's own times cannot hold nanoseconds.
        arrays = [it.cast(pa.string()) if pa.types.is_temporal(it.type) else it for it in table]
    except (pa.ArrowException, OSError) as error:
        raise InvalidRequestError(
            f"it is a damaged or incomplete Parquet file ({error}): copy it again"
        ) from None
    if table.num_columns > MAX_COLUMNS:
        raise LimitExceededError(
            f"it has {table.num_columns:,} columns, and the limit is {MAX_COLUMNS:,}"
        )
    places = range(1, table.num_rows + 1)
    return Table(table.column_names, [_Cells(array) for array in arrays], "row", places)


class _Cells(Sequence[Any]):
    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: int | slice) -> Any:
        return self._array[index].to_pylist() if isinstance(index, slice) else self._all[index]

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), SAMPLE_ROWS):
            yield from self[start : start + SAMPLE_ROWS]

    @cached_property
    def _all(self) -> Any:
        return self._array.to_pylist()
