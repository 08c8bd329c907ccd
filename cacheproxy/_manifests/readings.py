"""A reading: one way to take a table's rows as URLs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cacheproxy._manifests import paths
from cacheproxy._manifests.columns import Table
from cacheproxy._manifests.templates import Template
from cacheproxy._protocol.errors import InvalidRequestError


@dataclass(frozen=True, slots=True)
class Reading:
    table: Table
    # The rows that stand for objects.
    rows: Sequence[int]
    # One for each object of a sample.
    templates: Sequence[Template]
    folder: str | None
    url_decode: bool = False
    # The braces of a path that holds this are expanded.
    braces: re.Pattern[str] | None = None
    # Whether this is the one to take if the bucket cannot be asked.
    is_likely: bool = True
    is_guess: bool = True
    notes: tuple[str, ...] = ()
    # What to tell the user if the bucket bears this reading out, as only they may choose it.
    refusal: str | None = None

    def samples(self, row: int) -> Iterator[tuple[str, ...]]:
        """The URLs of each sample in a row. A list or a brace range makes several samples."""
        try:
            columns = [self._urls(template, row) for template in self.templates]
            if len(columns) > 1 and len(set(map(len, columns))) > 1:
                raise InvalidRequestError(
                    "its columns hold different numbers of paths: read one column at a time"
                )
        except InvalidRequestError as error:
            raise type(error)(f"{self.table.place(row)}: {error}") from None
        return zip(*columns, strict=True)

    def _urls(self, template: Template, row: int) -> list[str]:
        found = template.paths(self.table, row)
        if self.table.unit == "line" and "\n" in found[0]:
            raise InvalidRequestError("the path runs over several lines: check its quotes")
        if self.braces and len(found) == 1 and self.braces.search(found[0]):
            found = paths.expand(found[0])
        return [paths.resolve(path, self.folder, url_decode=self.url_decode) for path in found]
