"""Arrays with an item for each slot of the index. A Python object apiece takes far more."""

from array import array
from collections.abc import Sequence


def widened(column: "array[int]", values: Sequence[int]) -> "array[int]":
    """A column that can take these values. Each starts narrow, since few ever outgrow that."""
    return array("I", column) if max(values, default=0) >> 8 * column.itemsize else column


def grow(column: "array[int] | array[float]", length: int) -> None:
    """With zeros."""
    column.frombytes(bytes(max(0, length - len(column)) * column.itemsize))
