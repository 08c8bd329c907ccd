"""``cacheproxy doctor``."""

import argparse
import json
import os
import sys

from cacheproxy._cli.options import StoreOnce, add_json_option, add_proxy_option, note, positive
from cacheproxy._launch.libraries import needing_libraries
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import parse_prefix

_INSTEAD = "run it where the daemon is installed"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "urls", metavar="URL", nargs="*", help="a prefix or a glob; a second is compared with it"
    )
    parser.add_argument(
        "--self-test",
        metavar="PREFIX",
        action=StoreOnce,
        help="measure nothing, but check that this bucket does all that the daemon assumes",
    )
    parser.add_argument(
        "--write-prefix",
        metavar="PREFIX",
        action=StoreOnce,
        help="let the self-test check writes, in a new folder under this prefix, which it removes",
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
    parser.usage = (
        "%(prog)s [options] URL [URL]\n"
        "       %(prog)s [options] --self-test PREFIX [--write-prefix PREFIX]"
    )
    parser.epilog = (
        "It needs no daemon. The options of `cacheproxy serve` say which origin and which cache "
        "to judge; without them, those of the running daemon are judged."
    )


def run(args: argparse.Namespace) -> int:
    if args.self_test is not None:
        return _self_test(args)
    if args.write_prefix is not None:
        raise InvalidRequestError("--write-prefix is for the self-test: add --self-test PREFIX")
    if len(args.urls) not in (1, 2):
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


def _self_test(args: argparse.Namespace) -> int:
    if args.urls:
        raise InvalidRequestError("--self-test takes one prefix: leave out the other URLs")
    prefix = parse_prefix(args.self_test)
    write_prefix = None if args.write_prefix is None else parse_prefix(args.write_prefix)
    if write_prefix is not None and write_prefix[:2] != prefix[:2]:
        raise InvalidRequestError("--write-prefix is in another bucket: test each bucket by itself")
    with needing_libraries("cacheproxy doctor", _INSTEAD):
        import msgspec

        from cacheproxy._doctor.self_test.report import self_test_report
        from cacheproxy._doctor.self_test.runner import self_test
        from cacheproxy._launch.requested import RequestedSettings

    test = self_test(prefix, write_prefix, RequestedSettings(args.proxy, args, os.environ), note)
    print(json.dumps(msgspec.to_builtins(test), indent=2) if args.json else self_test_report(test))
    if test.stopped_by is not None:
        return 128 + test.stopped_by
    return 1 if any(outcome.result == "failed" for outcome in test.checks) else 0
