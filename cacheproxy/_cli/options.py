"""Options that several commands share, and their notes to the user."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from cacheproxy._protocol.urls import printable

# More than a count or a wait needs, and less than would overflow.
_LARGEST = {int: 10**12, float: 10**6}


class StoreOnce(argparse.Action):
    """For an option that selects data, where to let the last one win would drop the others."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option_string} is given twice: give it once, or run a command for each")
        setattr(namespace, self.dest, values)


def add_proxy_option(parser: argparse.ArgumentParser) -> None:
    """Add ``--proxy``. Its default is None, which makes ``Client`` apply its own."""
    parser.add_argument(
        "--proxy",
        metavar="URL",
        help="the daemon (default: $CACHEPROXY_URL, then http://127.0.0.1:8470)",
    )


def add_json_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="report as JSON")


def add_all_of_aws_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all-of-aws",
        action=argparse.BooleanOptionalAction,
        help="also set AWS_ENDPOINT_URL, for clients that read nothing else; it cuts off STS, SQS "
        "and the other services (default: redirect s3torchconnector through PYTHONPATH instead)",
    )


def positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    """An option's ``type``."""

    def parse(text: str) -> float:
        try:
            if 0 < (number := kind(text)) <= _LARGEST[kind]:
                return number
        except ValueError:
            pass
        wanted = "a whole number" if kind is int else "a number of seconds"
        raise argparse.ArgumentTypeError(f"write {wanted} above zero, not {text[:40]!r}")

    return parse


def note(message: str) -> None:
    """One line on standard error, which leaves standard output to the result."""
    print(f"cacheproxy: {printable(message)}", file=sys.stderr, flush=True)
