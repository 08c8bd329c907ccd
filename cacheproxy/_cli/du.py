"""``cacheproxy du``."""

import argparse
import json
from typing import Any

from cacheproxy._cli.options import add_json_option, add_proxy_option, note
from cacheproxy._client import contents
from cacheproxy._client.client import Client
from cacheproxy._protocol.sizes import show_size
from cacheproxy._protocol.urls import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The bucket is not asked. A large object counts with the part that is cached."
    parser.add_argument("prefix", nargs="?", metavar="PREFIX", help="default: every bucket")
    add_proxy_option(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    prefix = args.prefix
    with Client(args.proxy) as client:
        usage = {}
        if prefix is not None and not prefix.endswith("/"):
            usage = contents.usage(client._transport, f"{prefix}/")
        if not usage.get("objects"):
            usage = contents.usage(client._transport, prefix)
    if args.json:
        print(json.dumps(usage))
        return 0
    print(f"{'objects':>12} {'cached':>10} {'pinned objects':>15} {'pinned':>10}")
    for folder in usage["folders"]:
        print(_line(folder, folder["prefix"]))
    print(_line(usage, f"{usage['prefix']} in all".lstrip()))
    if usage["truncated"]:
        note(f"only {len(usage['folders']):,} folders are shown: give a longer prefix")
    return 0


def _line(tally: dict[str, Any], label: str) -> str:
    return (
        f"{tally['objects']:>12,} {show_size(tally['bytes']):>10} {tally['pinned_objects']:>15,} "
        f"{show_size(tally['pinned_bytes']):>10}  {printable(label)}"
    )
