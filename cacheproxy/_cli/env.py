"""``cacheproxy env``."""

import argparse
import json
import os
import shlex

from cacheproxy._cli.options import add_all_of_aws_option, add_json_option, add_proxy_option, note
from cacheproxy._launch.environment import redirect_clients
from cacheproxy._launch.running import Running


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'Use it as: eval "$(cacheproxy env)"'
    add_proxy_option(parser)
    add_all_of_aws_option(parser)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--format",
        choices=("sh", "fish", "plain"),
        default="sh",
        help="plain is NAME=value, as for docker --env-file (default: sh)",
    )
    add_json_option(formats)


def run(args: argparse.Namespace) -> int:
    daemon = Running.at(args.proxy)
    redirection = redirect_clients(daemon, os.environ, all_of_aws=args.all_of_aws)
    for warning in redirection.warnings:
        note(warning)
    if args.json:
        print(json.dumps(redirection.variables, indent=2))
    else:
        for name, value in redirection.variables.items():
            print(_line(args.format, name, value))
    return 0


def _line(form: str, name: str, value: str | None) -> str:
    if form == "plain":
        return f"{name}={value or ''}"
    if value is None:
        return f"unset {name}" if form == "sh" else f"set -e {name};"
    if form == "sh":
        return f"export {name}={shlex.quote(value)}"
    escaped = value.replace("\\", "\\\\").replace("'", "\\'")
    return f"set -gx {name} '{escaped}';"
