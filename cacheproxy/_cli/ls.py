"""``cacheproxy ls``."""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import asdict

from cacheproxy._cli.options import add_json_option, add_proxy_option
from cacheproxy._client.client import Client
from cacheproxy._client.listing import Folder, glob_matches
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._protocol.errors import NotFoundError
from cacheproxy._protocol.globs import no_match
from cacheproxy._protocol.sizes import show_size
from cacheproxy._protocol.urls import parse_prefix


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With --json, each line is one JSON object."
    parser.add_argument("url", metavar="URL", help="an object, a folder, a prefix or a quoted glob")
    parser.add_argument("-r", "-R", "--recursive", action="store_true", help="go into subfolders")
    parser.add_argument("-l", "--long", action="store_true", help="add sizes, times and a total")
    add_proxy_option(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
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
        print(f"{objects:,} {'object' if objects == 1 else 'objects'}, {show_size(size)}")
    return 0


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
    # A key may hold a line break, or a terminal's control codes.
    url = entry.url if entry.url.isprintable() else repr(entry.url)
    if not long:
        return url
    size = when = ""
    if isinstance(entry, ObjectInfo):
        size = str(entry.size)
        if entry.modified_at is not None:
            when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.modified_at))
    return f"{size:>13}  {when:20}  {url}"
