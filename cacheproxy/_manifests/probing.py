"""The bucket decides among readings: a few URLs of each are tried, until one reading holds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from cacheproxy._client.client import Client
from cacheproxy._manifests import paths
from cacheproxy._manifests.readings import Reading
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    CacheProxyError,
    CredentialsError,
    InvalidRequestError,
    NotFoundError,
)
from cacheproxy._protocol.urls import parse_url, path_of, shown

_ROWS_TRIED = 5
# Where in the file the rows are taken from. Even steps would meet a periodic gap every time.
_SHARES = (0.0, 1.0, 0.5, 0.19, 0.83, 0.37, 0.68)
_TEMPLATE_HINT = (
    "To add a folder and an extension to each id, or to join columns, give --template "
    "'train/{id}.png' or '{1}/{2}', which is taken unchecked (in Python, template=)"
)


def choose(readings: Iterable[Reading], client: Client | None) -> Reading:
    """The first reading that the bucket bears out, or else the likely one if any of it exists."""
    bucket = _Bucket(client)
    likely = None
    for reading in readings:
        if reading.is_likely:
            likely = reading
            if not reading.is_guess:
                return reading
        if not bucket.silence and bucket.bears_out(reading):
            if reading.refusal:
                raise InvalidRequestError(reading.refusal)
            return reading
        if likely and bucket.silence:
            break
    assert likely is not None
    return _settle_for(likely, bucket)


def _settle_for(reading: Reading, bucket: "_Bucket") -> Reading:
    table = reading.table
    # A fault in a row, such as a relative path with no base, says more than its absence.
    groups = [
        [(row, url) for row in rows for url in next(reading.samples(row), ())]
        for rows in _groups(reading)
    ]
    absent = [it[0] for it in groups if it and not any(bucket.has(url) for _, url in it)]
    if not absent:
        return reading
    example = f"{table.place(absent[0][0])} was read as {shown(absent[0][1])}"
    if cause := bucket.silence or bucket.denial:
        note = f"this reading is unchecked, as {cause}; {example}"
        if not paths.has_extension(absent[0][1]):
            note += f". {_TEMPLATE_HINT}"
    elif any(bucket.has(url) for group in groups for _, url in group):
        note = f"{example}, which does not exist"
    else:
        raise InvalidRequestError(
            f"{example}, and neither that nor any other object that was tried exists. Name the "
            f"folder with --base, or one of the columns {table.listed()} with --column (in "
            f"Python, base= and column=). {_TEMPLATE_HINT}"
        )
    return replace(reading, notes=(*reading.notes, note))


def _groups(reading: Reading) -> Iterator[Sequence[int]]:
    """Rows from all over the file, then each kind of row on which readings differ."""
    rows, table = reading.rows, reading.table
    yield list(dict.fromkeys(rows[round(share * (len(rows) - 1))] for share in _SHARES))
    yield table.disputed[:_ROWS_TRIED]
    cells = table.cells[reading.templates[0].columns[-1]]
    kinds: dict[int | None, list[int]] = {}
    for row in rows:
        if odd := paths.ODD.search(str(cells[row])):
            kinds.setdefault(odd.lastindex, []).append(row)
    for found in kinds.values():
        yield found[:: -(-len(found) // _ROWS_TRIED)]


class _Bucket:
    def __init__(self, client: Client | None) -> None:
        self._client = client
        self._known: dict[str, bool] = {}
        # Why nothing more can be asked.
        self.silence = None if client else "there is no daemon to ask"
        # S3 denies an absent key to those who may not list, so a denial proves nothing.
        self.denial: str | None = None

    def bears_out(self, reading: Reading) -> bool:
        """Whether an object of every group exists. A dataset may well lack a few."""
        return all(
            any(self._has_row(reading, row) for row in rows) for rows in _groups(reading) if rows
        )

    def has(self, url: str) -> bool:
        if url not in self._known:
            self._known[url] = self._ask(url)
        return self._known[url]

    def _has_row(self, reading: Reading, row: int) -> bool:
        try:
            sample = next(reading.samples(row), None)
        except InvalidRequestError:
            return False
        return sample is not None and all(map(self.has, sample))

    def _ask(self, url: str) -> bool:
        if self._client is None or self.silence:
            return False
        try:
            # Unlike `exists`, this does not wait for an absent daemon or a slow origin.
            self._client._transport.call("HEAD", path_of(parse_url(url)), patient=False)
        except (NotFoundError, InvalidRequestError):
            return False
        except CacheProxyError as error:
            if isinstance(error, AccessDeniedError) and not isinstance(error, CredentialsError):
                self.denial = self.denial or f"access to {shown(url)} is denied"
            else:
                self.silence = f"the bucket could not be asked ({error})"
            return False
        return True
