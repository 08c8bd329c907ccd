"""Listings, read as they stream."""

import json
import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard
from urllib.parse import unquote, urlencode

from cacheproxy._client.connections import Answer, AnswerCutError
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._client.transport import MAX_CUTS, Transport, cut_too_often
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    CacheProxyError,
    DaemonUnavailableError,
    InvalidRequestError,
    NotFoundError,
    error_from_json,
)
from cacheproxy._protocol.globs import is_glob, no_match
from cacheproxy._protocol.urls import shown

_log = logging.getLogger("cacheproxy")


@dataclass(frozen=True, slots=True)
class Folder:
    """A prefix that objects lie under. Its URL ends in a slash."""

    url: str


class Listing(Iterator[ObjectInfo | Folder]):
    """Each entry once, in key order, even when the listing is cut and asked for again.

    It is under way once it is made, so the daemon has said how it reads the text.
    """

    def __init__(self, transport: Transport, text: str, *, glob: bool, recursive: bool) -> None:
        # The folder before the first wildcard, or nothing unless the text was read as a glob.
        self.glob_folder = ""
        self._text = text
        self._absent_members: str | None = None
        query = {"url": text, "glob": "true" if glob else "false"}
        if not recursive:
            query["delimiter"] = "/"
        self._rest = self._fetch(transport, f"/v1/list?{urlencode(query)}")
        self._first = next(self._rest, None)
        self.is_empty = self._first is None

    def __next__(self) -> ObjectInfo | Folder:
        first, self._first = self._first, None
        return first or next(self._rest)

    def close(self) -> None:
        self._rest.close()

    @property
    def shortfall(self) -> str | None:
        """Once it has ended: that nothing matches, or which members of its braces nothing does."""
        return self.no_match() if self.is_empty else self._absent_members

    def no_match(self) -> str:
        return no_match(self._text, as_glob=bool(self.glob_folder))

    def _fetch(self, transport: Transport, path: str) -> Generator[ObjectInfo | Folder, None, None]:
        # Strings compare by code point, which is the order of the keys' UTF-8 bytes.
        last_urls = {ObjectInfo: "", Folder: ""}
        cuts = 0
        while cuts < MAX_CUTS:
            repeated = dict(last_urls) if cuts else None
            try:
                with transport.send("GET", path) as answer:
                    self.glob_folder = unquote(answer.header("X-Cacheproxy-Glob-Folder", ""))
                    for entry in self._entries(answer):
                        if repeated is None or entry.url > repeated[type(entry)]:
                            last_urls[type(entry)], cuts = entry.url, 0
                            yield entry
                    return
            except AnswerCutError:
                cuts += 1
        raise cut_too_often(f"the listing of {shown(self._text)}")

    def _entries(self, answer: Answer) -> Iterator[ObjectInfo | Folder]:
        for line in json_lines(answer):
            if "url" in line:
                modified_at = line["modified_at"] or None
                yield ObjectInfo(line["url"], line["size"], line["etag"], modified_at)
            elif "prefix" in line:
                yield Folder(line["prefix"])
            elif "error" in line:
                error = error_from_json(line["error"])
                raise AnswerCutError if isinstance(error, DaemonUnavailableError) else error
            elif "end" in line:
                self._absent_members = line.get("shortfall")
                answer.read_rest()
                return


class Lister(Protocol):
    """What listing needs of a ``Client``."""

    _transport: Transport

    def exists(self, url: str) -> bool: ...


def glob_matches(client: Lister, text: str) -> Listing | None:
    """The matches if the daemon reads ``text`` as a glob, or None if it stands as written."""
    if not is_glob(text):
        return None
    try:
        listing = Listing(client._transport, text, glob=True, recursive=True)
    except AccessDeniedError:
        # A role may read and not list.
        with suppress(CacheProxyError):
            if client.exists(text):
                return None
        raise
    if listing.glob_folder:
        return listing
    listing.close()
    return None


def is_read_as_glob(client: Lister, text: str) -> bool:
    if (matches := glob_matches(client, text)) is not None:
        matches.close()
    return matches is not None


def scan(
    client: Lister, text: str, *, glob: bool, recursive: bool, strict: bool, markers: bool
) -> Generator[ObjectInfo | Folder, None, None]:
    matches = glob_matches(client, text) if glob else None
    listing = matches or Listing(client._transport, text, glob=False, recursive=recursive)
    has_any = False
    with closing(listing):
        if matches and not recursive:
            raise InvalidRequestError(
                f"{shown(text)} is a glob, and one level is listed only of a prefix: drop "
                "recursive=False, or add glob=False"
            )
        for entry in listing if markers else filter(is_content, listing):
            has_any = True
            yield entry
    if (shortfall := listing.shortfall if has_any else listing.no_match()) is not None:
        report(shortfall, glob=glob, strict=strict)


def report(shortfall: str, *, glob: bool, strict: bool) -> None:
    """A literal look-up may well find nothing, so it is no cause for a warning."""
    if strict:
        raise NotFoundError(shortfall)
    if glob:
        _log.warning("%s", shortfall)


def is_content(entry: ObjectInfo | Folder) -> TypeGuard[ObjectInfo]:
    """Not a folder, nor the empty object that a console makes to stand for one."""
    return isinstance(entry, ObjectInfo) and (entry.size > 0 or not entry.url.endswith("/"))


def by_name(entries: Iterable[ObjectInfo | Folder], folder: str) -> dict[str, ObjectInfo]:
    """The contents, by their names within ``folder``."""
    return {entry.url.removeprefix(folder): entry for entry in entries if is_content(entry)}


def json_lines(answer: Answer) -> Iterator[dict[str, Any]]:
    partial = b""
    while True:
        whole, _, partial = (partial + answer.read_some()).rpartition(b"\n")
        # One call for all the lines that have arrived is several times as fast as one for each.
        yield from json.loads(b"[" + whole.replace(b"\n", b",") + b"]")
