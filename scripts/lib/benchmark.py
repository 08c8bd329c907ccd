"""Install what one module of benchmarks/ needs, and run it from the checkout's root."""

from __future__ import annotations

import argparse
import os
from typing import NamedTuple

import programs
from environments import Environment
from workspace import ROOT, exit_with


class Needs(NamedTuple):
    # It runs in the first.
    environments: tuple[str, ...] = ("benchmarks",)
    programs: tuple[str, ...] = ()


NEEDS = {
    "endpoints": Needs(("benchmarks", "clients")),
    "paths": Needs(("torch",)),
    "peers": Needs(("peers",), ("nginx", "rclone", "wrk")),
    "prediction": Needs(("torch",)),
    "tensorflow_jobs": Needs(("tensorflow",)),
    "torch_jobs": Needs(("torch",)),
}


def names() -> list[str]:
    """The modules and packages that print a report."""
    folder = ROOT / "benchmarks"
    modules = {path.stem: path for path in folder.glob("*.py")}
    modules |= {path.parent.name: path for path in folder.glob("*/__main__.py")}
    return sorted(name for name, path in modules.items() if "report(" in path.read_text("utf-8"))


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("name", choices=names())
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its own; try NAME --help")
    args = parser.parse_args()
    needs = NEEDS.get(args.name, Needs())
    environments = [Environment(name) for name in needs.environments]
    for environment in environments:
        environment.build()
    for name in needs.programs:
        programs.install(name)
    for variable, folder in (("PATH", programs.BIN), ("LD_LIBRARY_PATH", programs.LIB)):
        os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.getenv(variable)]))
    os.chdir(ROOT)
    python = environments[0].python
    os.execv(python, [python, "-m", f"benchmarks.{args.name}", *args.arguments])


if __name__ == "__main__":
    exit_with(main)
