"""``cacheproxy unpin``."""

import argparse
import json
from dataclasses import asdict

from cacheproxy._cli.options import add_json_option, add_proxy_option
from cacheproxy._cli.pin import name_of
from cacheproxy._cli.prefetch_progress import count_of
from cacheproxy._client.client import Client
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.sizes import show_size
from cacheproxy._protocol.urls import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The objects stay cached until they are evicted like any others."
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a pin's name, which by default is its sources")
    add("--name", action="append", default=[], help="the same")
    add("--manifest", action="append", default=[], metavar="FILE_OR_URL", help="as given to pin")
    add_proxy_option(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    if not (given := [*args.names, *args.name, *args.manifest]):
        raise InvalidRequestError("nothing to unpin: give a name that `cacheproxy pin` lists")
    with Client(args.proxy) as client:
        together = name_of(args.names, args.manifest)
        if len(given) > 1 and not args.name and together in (pin.name for pin in client.pins()):
            given = [together]
        ended = []
        for pin in map(client.unpin, given):
            ended.append(asdict(pin))
            if not args.json:
                cached = f"{count_of(pin.cached_objects)} ({show_size(pin.cached_bytes)})"
                print(f"unpinned {printable(pin.name)}, with {cached} in the cache")
    if args.json:
        print(json.dumps({"unpinned": ended}))
    return 0
