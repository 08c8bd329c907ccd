"""Prints what programs may rely on, a fact a line: ``surface.py PART``.

To record a release, save the lines that are new on its commit as ``COMMIT/PART.txt``, with a ``-``
before any that has gone, and add the commit to ``RELEASES``.
"""

import argparse
import asyncio
import importlib
import inspect
import sys
import tempfile
from collections.abc import Iterator


def of_module(name: str) -> Iterator[str]:
    module = importlib.import_module(name)
    for export in module.__all__:
        value = getattr(module, export)
        yield from of_value(f"{name}.{export}", value)
        if not inspect.isclass(value):
            continue
        for base in value.__mro__[1:]:
            if base.__name__ in module.__all__ or issubclass(base, BaseException):
                yield f"{name}.{export} is a {base.__name__}"
        ours = [base for base in value.__mro__ if base.__module__.startswith("cacheproxy")]
        members = {it for base in ours for it in (*vars(base), *inspect.get_annotations(base))}
        for member in sorted(it for it in members if not it.startswith("_")):
            yield from of_value(f"{name}.{export}.{member}", getattr(value, member, None))


def of_value(name: str, value) -> Iterator[str]:
    yield name
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isroutine(function) or not getattr(function, "__module__", None):
        return
    parameters = inspect.signature(function).parameters.values()
    named = [it for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    for place, it in enumerate(named):
        if it.name != "self":
            yield f"{name} takes {it.name}" + ("" if it.kind is it.KEYWORD_ONLY else f" at {place}")
            if it.default is it.empty:
                yield f"{name} requires {it.name}"


def of_commands() -> Iterator[str]:
    from cacheproxy._cli import COMMANDS

    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"cacheproxy._cli.{command}").configure(parser)
        yield f"command {command}"
        for action in parser._actions:  # argparse has no public list.
            yield from (f"command {command} {flag}" for flag in action.option_strings)


async def of_daemon() -> list[str]:
    from cacheproxy._daemon.app import serving
    from cacheproxy._daemon.config.sources import add_flags, load_settings
    from cacheproxy._daemon.server.native.front import NativeFront
    from cacheproxy._daemon.server.native.metrics import readings

    add_flags(parser := argparse.ArgumentParser())
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--cache-dir={folder}", "--listen=127.0.0.1:0", "--anonymous", "--min-free=0"]
        flags += ["--s3-listen=off", "--gcs-listen=off"]
        async with serving(load_settings(parser.parse_args(flags), {})) as context:
            routes, metrics = NativeFront(context).routes, readings(context)
    return [
        *(f"route {method} {path}" for path, methods in routes.items() for method in methods),
        *(f"metric {it.name} {it.type} {' '.join(it.labels)}".rstrip() for it in metrics),
    ]


def of_part(part: str) -> list[str]:
    if part != "core":
        return list(of_module(f"cacheproxy.{part}"))
    return [*of_module("cacheproxy"), *of_commands(), *asyncio.run(of_daemon())]


if __name__ == "__main__":
    print(*of_part(sys.argv[1]), sep="\n")
