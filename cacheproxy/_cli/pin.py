"""``cacheproxy pin``."""

import argparse
import json
import time
from dataclasses import asdict

from cacheproxy._cli import prefetch
from cacheproxy._cli.options import StoreOnce, add_json_option, add_proxy_option, note
from cacheproxy._cli.prefetch_progress import Progress, count_of
from cacheproxy._client import contents
from cacheproxy._client.client import Client
from cacheproxy._protocol.errors import DoesNotFitError
from cacheproxy._protocol.sizes import show_size
from cacheproxy._protocol.urls import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With no source it lists the pins. Exits as prefetch does, and with 3 if the pin cannot "
        "fit, in which case nothing is fetched or evicted."
    )
    prefetch.add_source_options(parser)
    parser.add_argument(
        "--name", action=StoreOnce, help="replaces any pin of that name (default: the sources)"
    )
    add_proxy_option(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    if not (args.patterns or args.manifest or args.name):
        return _list(args)
    prefetch.check_sources(args, "pin")
    name, started = args.name or name_of(args.patterns, args.manifest), time.monotonic()
    with Client(args.proxy) as client, Progress() as progress:
        transport, urls = client._transport, prefetch.manifest_urls(client, args)
        try:
            job = contents.start_pin(transport, name, args.patterns, urls, glob=not args.no_glob)
        except DoesNotFitError as error:
            note(str(error))
            return prefetch.EXIT_DOES_NOT_FIT
        status = prefetch.follow(job, None, progress)
        contents.end_warm_up(transport, job)
    if not args.json:
        print(f"pinned as {printable(name)}")
    return prefetch.report(status, {}, time.monotonic() - started, as_json=args.json, name=name)


def name_of(patterns: list[str], manifests: list[str]) -> str:
    return " ".join([*patterns, *manifests])


def _list(args: argparse.Namespace) -> int:
    with Client(args.proxy) as client:
        pins = client.pins()
    if args.json:
        print(json.dumps({"pins": [{**asdict(pin), "complete": pin.complete} for pin in pins]}))
        return 0
    for pin in pins:
        cached = f"{pin.cached_objects:,} of {count_of(pin.objects)} cached"
        print(f"{printable(pin.name)}: {cached} ({show_size(pin.cached_bytes)})")
    if not pins:
        print("nothing is pinned")
    return 0
