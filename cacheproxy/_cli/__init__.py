"""The command line. Each command is a module with ``configure(parser)`` and ``run(args)``.

Only the chosen command is imported, so those that talk to a daemon start quickly and work
where the daemon's libraries are not installed.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError
from cacheproxy._protocol.urls import printable

COMMANDS = {
    "serve": "run the daemon",
    "demo": "see what it does for a slow bucket, with no cloud account",
    "run": "run a command with its S3 and GCS clients pointed at the daemon",
    "env": "print the variables that point S3 and GCS clients at the daemon",
    "stop": "stop a daemon that run or start() left running",
    "prefetch": "warm the cache from prefixes, globs or a manifest file",
    "ls": "list the objects of a prefix or a glob",
    "cp": "copy files and folders to, from or between buckets",
    "mirror": "keep a local copy of a folder in a bucket, or the reverse",
    "evict": "drop the cached objects of a prefix or a glob",
    "status": "show what the daemon is doing",
    "doctor": "measure a bucket and this machine, and say why reading is slow",
}

EXIT_FAILURE = 1
EXIT_USAGE = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"cacheproxy: {printable(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    try:
        code = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except CacheProxyError as error:
        print(f"cacheproxy: {printable(str(error))}", file=sys.stderr)
        return EXIT_USAGE if isinstance(error, InvalidRequestError) else EXIT_FAILURE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return code


def _run(argv: list[str]) -> int:
    parser = _Parser(
        prog="cacheproxy",
        description="An SSD cache for S3 and GCS that prefetches what a trainer will read next.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            module = import_module(f"{__name__}.{name}")
            module.configure(subparser)
            code: int = module.run(subparser.parse_args(argv[1:]))
            return code
    if parser.parse_args(argv).version:
        from importlib.metadata import version

        print(f"cacheproxy {version('cacheproxy')}")
        return 0
    parser.print_help(sys.stderr)
    return EXIT_USAGE
