"""The tables that a file may hold: one in JSON or Parquet, and one for each layout of a text."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from cacheproxy._manifests import delimited, inventory, layouts, parquet, source, structured
from cacheproxy._manifests.columns import Table


class Candidate(NamedTuple):
    # Most are never parsed, as the bucket confirms an earlier one.
    parse: Callable[[], Table]
    is_likely: bool = True


def tables(
    content: bytes,
    name: str,
    *,
    separator: str | None,
    wanted: Sequence[str],
    folder: str | None,
    load: Callable[[str], bytes],
    notes: list[str],
) -> Iterator[Candidate]:
    """In the order of trial. ``load`` gives a file that this one names."""
    content = source.unpack(content, name)
    if parquet.is_parquet(content):
        yield Candidate(partial(parquet.parse, [content], name))
        return
    text = source.decode(content, name, notes)
    if separator is None and structured.is_json(text, name):
        yield Candidate(partial(_from_json, text, name, load))
        return
    text, separator = delimited.without_hint(text, separator)
    if separator is None:
        delimited.refuse_commands(text)
    if separator in (None, ",") and (listed := inventory.parse_list(text, folder)):
        yield Candidate(lambda: listed)
    for layout, is_likely in layouts.candidates(text, separator):
        yield Candidate(partial(delimited.parse, text, layout, wanted), is_likely)


def _from_json(text: str, name: str, load: Callable[[str], bytes]) -> Table:
    values = structured.load(text)
    if len(values) == 1 and inventory.is_manifest(values[0]):
        return inventory.parse_manifest(values[0], name, load)
    return structured.parse(values)
