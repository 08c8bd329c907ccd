"""``cacheproxy evict``."""

import argparse
import json
import sys

from cacheproxy._cli.options import add_json_option, add_proxy_option, note
from cacheproxy._client import contents
from cacheproxy._client.client import Client, Evicted
from cacheproxy._protocol.errors import NotFoundError
from cacheproxy._protocol.globs import is_glob
from cacheproxy._protocol.sizes import show_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The bucket is not touched. The next read of each object fetches it again. Exits with 1 "
        "if a glob matches nothing that is cached."
    )
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("prefix", nargs="?", metavar="PREFIX_OR_GLOB", help="such as 's3://bucket/*/*.png'")
    either("--all", action="store_true", help="everything that is not pinned")
    parser.add_argument("--no-glob", action="store_true", help="take *, ?, [ and { literally")
    add_proxy_option(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    glob, code = not args.no_glob, 0
    with Client(args.proxy) as client:
        try:
            if args.all:
                fields = contents.evict_all(client._transport)
                evicted = Evicted(fields["objects"], fields["bytes"])
                if "pinned" in fields:
                    note(
                        f"{fields['pinned']:,} pinned objects stay: `cacheproxy pin` lists the pins"
                    )
            else:
                evicted = client.evict(args.prefix, glob=glob, strict=True)
        except NotFoundError as error:
            print(f"cacheproxy: {error}", file=sys.stderr)
            # A prefix is now out of the cache, as was asked. A glob may not say what was meant.
            evicted, code = Evicted(0, 0), int(glob and is_glob(args.prefix))
    if args.json:
        print(json.dumps({"objects": evicted.objects, "bytes": evicted.bytes}))
    else:
        noun = "object" if evicted.objects == 1 else "objects"
        print(f"evicted {evicted.objects:,} {noun} ({show_size(evicted.bytes)})")
    return code
