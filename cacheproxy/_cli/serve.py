"""``cacheproxy serve``."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager

from cacheproxy._protocol.errors import StartupError


def configure(parser: argparse.ArgumentParser) -> None:
    with _needing_libraries():
        from cacheproxy._daemon.config.sources import add_flags

    parser.add_argument(
        "--check", action="store_true", help="only check the settings and the files that they name"
    )
    add_flags(parser)


def run(args: argparse.Namespace) -> int:
    from cacheproxy._daemon.config.sources import load_settings, load_settings_again

    settings = load_settings(args, os.environ)
    # Only now, so that help and a bad setting are answered at once.
    with _needing_libraries():
        from cacheproxy._daemon.app import check
        from cacheproxy._daemon.process import run_daemon

    if args.check:
        check(settings)
    else:
        run_daemon(settings, lambda: load_settings_again(args, os.environ))
    return 0


@contextmanager
def _needing_libraries() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise StartupError(
            f"the daemon needs {error.name}, which is not installed: "
            "install cacheproxy again, without --no-deps"
        ) from None
