"""``cacheproxy ls``."""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from cacheproxy._cli.options import add_json_option, add_proxy_option
from cacheproxy._client import contents
from cacheproxy._client.client import Client
from cacheproxy._client.listing import Folder, glob_matches
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._protocol.errors import InvalidRequestError, NotFoundError
from cacheproxy._protocol.globs import is_glob, no_match
from cacheproxy._protocol.sizes import show_size
from cacheproxy._protocol.urls import parse_prefix

# Of cached objects. Any more follow in no order, so that memory does not grow.
_MOST_SORTED = 50_000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 1 if nothing is found, except in an empty bucket. With --json, each line is "
        f"one JSON object. --cached is sorted only up to {_MOST_SORTED:,} objects."
    )
    add = parser.add_argument
    add("url", nargs="?", metavar="URL", help="an object, a folder, a prefix or a quoted glob")
    add("--cached", action="store_true", help="what is in the cache, at any depth; needs no URL")
    parser.add_argument("-r", "-R", "--recursive", action="store_true", help="go into subfolders")
    parser.add_argument("-l", "--long", action="store_true", help="add sizes, times and a total")
    add_proxy_option(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    if args.cached:
        return _list_cached(args)
    if args.url is None:
        raise InvalidRequestError("nothing to list: give a URL, or --cached")
    entries = objects = size = 0
    with Client(args.proxy) as client:
        matches = glob_matches(client, args.url)
        for entry in matches or _as_written(client, args.url, args.recursive):
            entries += 1
            if isinstance(entry, ObjectInfo):
                objects += 1
                size += entry.size
            print(_as_json(entry) if args.json else _as_line(entry, args.long))
    if matches and matches.shortfall:
        raise NotFoundError(matches.shortfall)
    if not entries and parse_prefix(args.url).key:
        raise NotFoundError(no_match(args.url, as_glob=False))
    if args.long and not args.json:
        print(_total(objects, size))
    return 0


def _list_cached(args: argparse.Namespace) -> int:
    objects = size = 0
    with Client(args.proxy) as client:
        rest: Iterator[dict[str, Any]] = contents.cached(client._transport, args.url)
        if args.url and not args.url.endswith("/") and not is_glob(args.url):
            inside = contents.cached(client._transport, f"{args.url}/")
            rest = rest if (first := next(inside, None)) is None else chain([first], inside)
        for entry in chain(sorted(islice(rest, _MOST_SORTED), key=itemgetter("url")), rest):
            objects, size = objects + 1, size + entry["cached_bytes"]
            print(json.dumps(entry) if args.json else _as_cached_line(entry, args.long))
    if args.long and not args.json:
        print(_total(objects, size))
    return 0


def _total(objects: int, size: int) -> str:
    return f"{objects:,} {'object' if objects == 1 else 'objects'}, {show_size(size)}"


def _as_cached_line(entry: dict[str, Any], long: bool) -> str:
    if not long:
        return _shown(entry["url"])
    share = 100 * entry["cached_bytes"] // entry["size"] if entry["size"] else 100
    return (
        f"{entry['size']:>13}  {share:3}%  {'pinned' * entry['pinned']:6}  {_shown(entry['url'])}"
    )


def _shown(url: str) -> str:
    """A key may hold a line break, or a terminal's control codes."""
    return url if url.isprintable() else repr(url)


def _as_written(client: Client, url: str, recursive: bool) -> Iterator[ObjectInfo | Folder]:
    """The folder of that name, or else all that starts with it."""
    for prefix in [url] if url.endswith("/") else [f"{url}/", url]:
        entries = client.scan(prefix, glob=False, recursive=recursive)
        if (first := next(entries, None)) is not None:
            yield first
            yield from entries
            return


def _as_json(entry: ObjectInfo | Folder) -> str:
    return json.dumps(asdict(entry) if isinstance(entry, ObjectInfo) else {"prefix": entry.url})


def _as_line(entry: ObjectInfo | Folder, long: bool) -> str:
    url = _shown(entry.url)
    if not long:
        return url
    size = when = ""
    if isinstance(entry, ObjectInfo):
        size = str(entry.size)
        if entry.modified_at is not None:
            when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.modified_at))
    return f"{size:>13}  {when:20}  {url}"
