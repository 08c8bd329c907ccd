"""The parsers of the commands, which answer a slip with what may have been meant."""

import argparse
import difflib
from collections.abc import Container, Iterable
from importlib import import_module
from typing import NoReturn

from cacheproxy._protocol.urls import printable, shown

COMMANDS = {
    "serve": "run the daemon",
    "demo": "see what it does for a slow bucket, with no cloud account",
    "run": "run a command with its S3 and GCS clients pointed at the daemon",
    "env": "print the variables that point S3 and GCS clients at the daemon",
    "stop": "stop a daemon that run or start() left running",
    "prefetch": "warm the cache from prefixes, globs or a manifest file",
    "pin": "warm the cache, and keep those objects from eviction; or list the pins",
    "unpin": "end a pin",
    "du": "show what is cached and pinned, by folder",
    "ls": "list the objects of a prefix or a glob",
    "cp": "copy files and folders to, from or between buckets",
    "mirror": "keep a local copy of a folder in a bucket, or the reverse",
    "evict": "drop the cached objects of a prefix or a glob, or all",
    "status": "show what the daemon is doing",
    "doctor": "measure a bucket and this machine, and say why reading is slow",
    "completion": "print the script that completes these commands in a shell",
}

EXIT_USAGE = 2


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"cacheproxy: {printable(message)} (see {self.prog} --help)\n")

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_args(arguments)
        if flags := [text.partition("=")[0] for text in unknown if text.startswith("-")]:
            known = [flag for action in actions_of(self) for flag in action.option_strings]
            self.refuse(flags[0], "an option", known)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return args

    def refuse(self, text: str, kind: str, known: Iterable[str]) -> NoReturn:
        # Without the dashes, which would make any two flags alike.
        word, names = text.lstrip("-").lower(), {name.lstrip("-"): name for name in known}
        near = [name for name in names if len(word) > 2 and name.startswith(word)]
        near = near or difflib.get_close_matches(word, names, 1)
        guess = f": did you mean {' or '.join(names[it] for it in near[:3])}?" if near else ""
        self.error(f"{shown(text, 80)} is not {kind}{guess}")


def make_parsers(configured: Container[str]) -> tuple[Parser, dict[str, Parser]]:
    """The top one and each command's. Only the ``configured`` commands are imported."""
    parser = Parser(
        prog="cacheproxy",
        description="An SSD cache for S3 and GCS that prefetches what a trainer will read next.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    group = parser.add_subparsers(dest="subcommand", metavar="COMMAND")
    commands = {}
    for name, summary in COMMANDS.items():
        commands[name] = group.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        if name in configured:
            import_module(f"{__package__}.{name}").configure(commands[name])
    return parser, commands


def actions_of(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return parser._actions  # argparse has no public list.
