"""``cacheproxy mirror``."""

import argparse
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing

from cacheproxy._cli.options import add_json_option, add_proxy_option
from cacheproxy._client.client import Client
from cacheproxy._mirror.folder import LocalFolder
from cacheproxy._mirror.passes import Report, follow
from cacheproxy._mirror.pull import Pull
from cacheproxy._mirror.push import Push, check_writable
from cacheproxy._mirror.remote import folder_url
from cacheproxy._protocol.errors import InvalidRequestError, NotFoundError
from cacheproxy._protocol.sizes import show_size
from cacheproxy._protocol.urls import shown

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "One side is a folder in a bucket, and the other a local folder. Files that differ are "
        "replaced, and nothing is deleted. A file that fails stops no other: one pass then exits "
        "with 1, and --follow tries it again. `checkpoint` and `saved_model.pb` are copied after "
        "the files beside them. Links are not uploaded. One mirror can write to a folder at a "
        "time, and keeps its notes there in .cacheproxy-mirror.json."
    )
    parser.add_argument("source", metavar="FROM", help="s3://bucket/logs, a quoted glob, or ./logs")
    parser.add_argument("target", metavar="TO", help="such as ./logs, or s3://bucket/logs")
    parser.add_argument("--follow", action="store_true", help="go on copying what changes")
    parser.add_argument(
        "--interval",
        type=float,
        default=2.0,
        metavar="SECONDS",
        help="the pause between passes with --follow (default: %(default)g)",
    )
    add_proxy_option(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    if not 0 < args.interval <= 86400:
        raise InvalidRequestError("--interval is a number of seconds above 0, and at most 86400")
    is_upload = "://" in args.target
    if is_upload == ("://" in args.source):
        raise InvalidRequestError(
            "give one s3:// or gs:// folder and one local folder, as in "
            "`cacheproxy mirror s3://bucket/logs ./logs`"
        )
    with Client(args.proxy) as client, ExitStack() as stack:
        if is_upload:
            run_pass = _push(client, args.source, args.target, may_be_absent=args.follow)
        else:
            url = folder_url(args.source)
            client.status()  # Without a daemon, make no folder.
            folder = stack.enter_context(closing(LocalFolder(args.target)))
            run_pass = Pull(client, args.source, folder).run
        if args.follow:
            return _follow(run_pass, args, once_more=is_upload)
        report = run_pass()
    if not report.files and not is_upload:
        cause = report.problems[0] if report.problems else f"there is nothing under {shown(url)}"
        raise NotFoundError(f"{cause}: check it, or wait for files with --follow")
    _show(report, args.json)
    if not args.json:
        size = show_size(sum(change.bytes for change in report.changes))
        print(f"copied {len(report.changes):,} of {report.files:,} files ({size})")
    return 1 if report.problems else 0


def _push(client: Client, folder: str, url: str, *, may_be_absent: bool) -> Callable[[], Report]:
    if not os.path.isdir(folder) and (os.path.exists(folder) or not may_be_absent):
        raise InvalidRequestError(
            f"{shown(folder)} is not a folder: check it, or copy one file with `cacheproxy cp`"
        )
    check_writable(client, url)
    return Push(client, folder, url).run


def _follow(run_pass: Callable[[], Report], args: argparse.Namespace, *, once_more: bool) -> int:
    stop = threading.Event()

    def ask_to_stop(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)  # A second signal ends it at once.
        # This thread may have been interrupted while it held the event's lock.
        threading.Thread(target=stop.set).start()

    for number in _STOP_SIGNALS:
        signal.signal(number, ask_to_stop)
    # A failure of the first pass is most likely a slip in the command, so it is fatal.
    report = run_pass()
    _show(report, args.json)
    if not report.files:
        print(f"cacheproxy: waiting for files in {shown(args.source)}", file=sys.stderr)
    for later in follow(run_pass, args.interval, stop, report.problems):
        if later.changes or later.problems:
            _show(later, args.json)
    if not once_more:
        return 0
    # The trainer's last lines are the ones that somebody will look for.
    report = run_pass()
    _show(report, args.json)
    return 1 if report.problems else 0


def _show(report: Report, as_json: bool) -> None:
    if as_json:
        changes = [change._asdict() for change in report.changes]
        print(json.dumps({"files": report.files, "changes": changes, "problems": report.problems}))
    else:
        for name, action, size in report.changes:
            print(f"{action} {name if name.isprintable() else repr(name)} ({show_size(size)})")
        for problem in report.problems:
            print(f"cacheproxy: {problem}", file=sys.stderr)
    sys.stdout.flush()
