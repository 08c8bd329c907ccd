"""Globs by pathlib's rules, which unlike the daemon's match folders and know no braces."""

import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from itertools import islice

from cacheproxy._client.client import Client
from cacheproxy._client.listing import Folder
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.globs import has_wildcard
from cacheproxy._protocol.urls import shown

Listed = ObjectInfo | Folder

_LISTINGS_AT_ONCE = 16
_FOLDERS_A_BATCH = 128


def glob(client: Client, folder: str, pattern: str) -> Iterator[Listed]:
    """``folder`` ends in a slash."""
    names = [name for name in pattern.split("/") if name not in ("", ".")]
    if not names or pattern[0] == "/" or "://" in pattern or ".." in names:
        raise InvalidRequestError(
            f"{shown(pattern)} is not a pattern for what lies in {shown(folder)}: write a "
            "relative one, such as '*/*.jpg'"
        )
    found = _select(client, [folder], names)
    if pattern[-1] == "/" or (names[-1] == "**" and sys.version_info < (3, 13)):
        return (entry for entry in found if isinstance(entry, Folder))
    return found


def _select(client: Client, folders: Iterable[str], patterns: list[str]) -> Iterator[Listed]:
    first, *rest = patterns
    if first == "**":
        return (it for folder in folders for it in _descendants(client, folder, patterns))
    if rest and not has_wildcard(first):
        return _select(client, (f"{folder}{first}/" for folder in folders), rest)
    found = _children_of_all(client, iter(folders), first)
    if not rest:
        return found
    return _select(client, (it.url for it in found if isinstance(it, Folder)), rest)


def _children_of_all(client: Client, folders: Iterator[str], pattern: str) -> Iterator[Listed]:
    head = re.split(r"[*?[]", pattern)[0]

    def children(folder: str) -> Iterator[Listed]:
        for entry in client.scan(folder + head, glob=False, recursive=False):
            name = entry.url[len(folder) :].removesuffix("/")
            # The folder's own marker has no name.
            if entry.url != folder and fnmatchcase(name, pattern):
                yield entry

    while batch := list(islice(folders, _FOLDERS_A_BATCH)):
        if len(batch) == 1:
            yield from children(batch[0])
            continue
        # No thread outlives a step of the caller, who may fork.
        with ThreadPoolExecutor(_LISTINGS_AT_ONCE, "cacheproxy-glob") as threads:
            listings: list[list[Listed]] = list(threads.map(list, map(children, batch)))
        for listing in listings:
            yield from listing


def _descendants(client: Client, folder: str, patterns: list[str]) -> Iterator[Listed]:
    """From one listing. Keys come in order, so each folder's are in a row."""
    of_objects = [*patterns, "*"] if patterns[-1] == "**" else patterns
    last = ""
    for entry in client.scan(folder, glob=False):
        names = entry.url[len(folder) :].split("/")
        parent = entry.url[: entry.url.rfind("/") + 1]
        if parent != last:
            for depth in range(len(names)):
                url = folder + "".join(f"{name}/" for name in names[:depth])
                if not last.startswith(url) and _matches(names[:depth], patterns):
                    yield Folder(url)
            last = parent
        if names[-1] and _matches(names, of_objects):
            yield entry


def _matches(names: list[str], patterns: list[str]) -> bool:
    if not patterns:
        return not names
    *others, last = patterns
    if last == "**":
        return any(_matches(names[:count], others) for count in range(len(names) + 1))
    return bool(names) and fnmatchcase(names[-1], last) and _matches(names[:-1], others)
