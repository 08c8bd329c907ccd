"""``cacheproxy doctor``."""

import argparse
import json
import os
import sys

from cacheproxy._cli.options import add_json_option, add_proxy_option, note, positive
from cacheproxy._launch.libraries import needing_libraries
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import parse_prefix

_INSTEAD = "run it where the daemon is installed"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "urls", metavar="URL", nargs="+", help="a prefix or a glob; a second is compared with it"
    )
    for flag, kind, default, text in (
        ("--read-time", float, 8, "about how many seconds to read from each URL (default: 8)"),
        ("--list-time", float, 30, "the most seconds to list each URL (default: 30)"),
        ("--objects", int, None, "the true count, if there are too many to list in that time"),
        ("--readers", int, 4, "the reads that your loader has in flight (default: 4)"),
    ):
        parser.add_argument(flag, type=positive(kind), default=default, metavar="N", help=text)
    add_proxy_option(parser)
    add_json_option(parser)
    with needing_libraries("cacheproxy doctor", _INSTEAD):
        from cacheproxy._daemon.config.sources import add_flags

    add_flags(parser)
    parser.usage = "%(prog)s [options] URL [URL]"
    parser.epilog = (
        "It needs no daemon. The options of `cacheproxy serve` say which origin and which cache "
        "to judge; without them, those of the running daemon are judged."
    )


def run(args: argparse.Namespace) -> int:
    if len(args.urls) > 2:
        raise InvalidRequestError(f"give one URL, or two to compare, not {len(args.urls)}")
    if len(args.urls) > 1 and args.objects is not None:
        raise InvalidRequestError("--objects is the count of one URL: raise --list-time instead")
    urls = [parse_prefix(text) for text in args.urls]
    with needing_libraries("cacheproxy doctor", _INSTEAD):
        import msgspec

        from cacheproxy._doctor.comparison import compare
        from cacheproxy._doctor.examination import Options, examine
        from cacheproxy._doctor.report import report
        from cacheproxy._launch.requested import RequestedSettings

    options = Options(args.read_time, args.list_time, args.readers, args.objects)
    say = note if sys.stderr.isatty() else lambda _: None
    examination = examine(urls, RequestedSettings(args.proxy, args, os.environ), options, say)
    comparison = compare(*examination.urls) if len(urls) == 2 else None
    if args.json:
        fields = {**msgspec.to_builtins(examination), "comparison": msgspec.to_builtins(comparison)}
        print(json.dumps(fields, indent=2))
    else:
        print(report(examination, comparison))
    return 0 if all(diagnosis.speeds for diagnosis in examination.urls) else 1
