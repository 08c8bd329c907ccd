"""Figures, their targets, and the table that says which are met."""

import argparse
import json
import operator
import os
import platform
import sys
from collections.abc import Iterable
from typing import Literal, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Target(NamedTuple):
    relation: Literal["at least", "at most", "under"]
    bound: float


def at_least(bound: float) -> Target:
    return Target("at least", bound)


def at_most(bound: float) -> Target:
    return Target("at most", bound)


def under(bound: float) -> Target:
    return Target("under", bound)


class Figure(NamedTuple):
    """A measurement. One without a target is there to explain the others."""

    name: str
    value: float
    unit: str = ""
    target: Target | None = None

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return bool(_RELATIONS[self.target.relation](self.value, self.target.bound))


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that every benchmark has."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="report as JSON")
    return parser


def machine() -> str:
    return (
        f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}"
    )


def report(title: str, figures: Iterable[Figure], *, as_json: bool = False) -> int:
    """Take the figures as they are measured, print them, and return the exit code."""
    taken = []
    for figure in figures:
        print(f"{figure.name}: {_amount(figure.value, figure.unit)}", file=sys.stderr)
        taken.append(figure)
    if as_json:
        rows = [{**figure._asdict(), "met": figure.met} for figure in taken]
        print(json.dumps({"title": title, "machine": machine(), "figures": rows}, indent=2))
    else:
        console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 120)
        console.print(f"\n{title}\nSimulated bucket; {machine()}", _table(taken))
    return 1 if any(figure.met is False for figure in taken) else 0


def _table(figures: list[Figure]) -> Table:
    table = Table("Figure", Column("Measured", justify="right"), "Target", "", box=box.SIMPLE_HEAD)
    for figure in figures:
        cells: list[str | Text] = [figure.name, _amount(figure.value, figure.unit)]
        if figure.target is not None:
            cells.append(f"{figure.target.relation} {_amount(figure.target.bound, figure.unit)}")
            cells.append(Text("met", "green") if figure.met else Text("NOT MET", "bold red"))
        table.add_row(*cells)
    return table


def _amount(value: float, unit: str) -> str:
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return number + (unit if unit in ("", "x", "%") else f" {unit}")
