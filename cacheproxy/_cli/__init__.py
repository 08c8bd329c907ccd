"""The command line. Each command is a module with ``configure(parser)`` and ``run(args)``.

Only the chosen command is imported, so those that talk to a daemon start quickly and work
where the daemon's libraries are not installed.
"""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from cacheproxy._cli.parsers import COMMANDS, EXIT_USAGE, make_parsers
from cacheproxy._protocol.errors import CacheProxyError, InvalidRequestError
from cacheproxy._protocol.urls import printable

EXIT_FAILURE = 1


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
    if argv[:1] == ["serve"]:
        # Before the slow imports. The daemon takes it once it can reload.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    parser, commands = make_parsers(argv[:1])
    if argv and not argv[0].startswith("-"):
        if argv[0] not in COMMANDS:
            parser.refuse(argv[0], "a command", COMMANDS)
        args = commands[argv[0]].parse(argv[1:])
        code: int = import_module(f"{__name__}.{argv[0]}").run(args)
        return code
    if parser.parse(argv).version:
        from importlib.metadata import version

        print(f"cacheproxy {version('cacheproxy')}")
        return 0
    parser.print_help(sys.stderr)
    return EXIT_USAGE
