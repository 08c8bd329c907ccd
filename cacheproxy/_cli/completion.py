"""``cacheproxy completion``."""

import argparse

from cacheproxy._cli.parsers import COMMANDS, actions_of, make_parsers
from cacheproxy._launch.libraries import needing_libraries

_FILE_PLACEHOLDERS = ("FILE", "FILE_OR_URL", "SOURCE", "DESTINATION", "FROM", "TO")


def configure(parser: argparse.ArgumentParser) -> None:
    with needing_libraries("cacheproxy completion", "do without"):
        import shtab

    parser.epilog = 'Use it as: eval "$(cacheproxy completion bash)"'
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS, help="the shell")


def run(args: argparse.Namespace) -> int:
    import shtab

    paths = dict.fromkeys(_FILE_PLACEHOLDERS, shtab.FILE) | {"FOLDER": shtab.DIRECTORY}
    parser, commands = make_parsers(COMMANDS)
    for command in commands.values():
        for action in actions_of(command):
            if action.metavar in paths:
                vars(action)["complete"] = paths[str(action.metavar)]
            elif str(action.metavar).startswith("{"):
                # A setting checks its own value, so argparse has only the placeholder.
                action.choices = str(action.metavar).strip("{}").split(",")
    print(shtab.complete(parser, args.shell))
    return 0
