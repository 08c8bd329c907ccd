"""Lock each dependency group of pyproject.toml in requirements/GROUP.txt.

A lock holds exact versions and hashes for every platform, and names no registry. Versions that are
already locked stay, unless an upgrade is asked for.
"""

from __future__ import annotations

import argparse
import ast
import hashlib
import json
import os
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from environments import Environment
from workspace import LOCKS, PYPROJECT, TOOLS, SetupError, exclusively, exit_with, run, say

# The daemon has the same versions in every environment but the lowest: this group's.
RUNTIME = "runtime"


@dataclass(frozen=True)
class Group:
    name: str
    requirements: list[str]
    python_floor: str
    omitted: list[str]
    follows_runtime: bool
    is_lowest: bool

    @property
    def lock(self) -> Path:
        return LOCKS / f"{self.name}.txt"

    def header(self, pins: str) -> str:
        """Its digest ties the pins to what they were resolved from, so a check needs no network."""
        runtime = (LOCKS / f"{RUNTIME}.txt").read_text("utf-8") if self.follows_runtime else ""
        inputs = json.dumps([self.requirements, self.python_floor, self.omitted, runtime, pins])
        digest = hashlib.sha256(inputs.encode()).hexdigest()[:32]
        return f"# Made by scripts/lock from pyproject.toml; do not edit. Digest: {digest}"

    def is_locked(self) -> bool:
        if not self.lock.exists():
            return False
        header, _, pins = self.lock.read_text("utf-8").partition("\n")
        return header == self.header(pins)


def read_groups() -> list[Group]:
    """Every group, with the one that the others follow first."""
    try:
        pyproject = tomllib.loads(PYPROJECT.read_text("utf-8"))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"pyproject.toml is not valid TOML: {error}") from None
    project, options = pyproject["project"], pyproject["tool"]["environments"]
    declared = pyproject["dependency-groups"]
    groups = []
    for name in sorted(declared, key=lambda name: name != RUNTIME):
        has_daemon = name not in options["standalone"]
        is_lowest = name in options["lowest"]
        requirements = _expand(declared, name) + (project["dependencies"] if has_daemon else [])
        groups.append(
            Group(
                name=name,
                requirements=sorted(set(requirements)),
                python_floor=project["requires-python"].removeprefix(">="),
                omitted=options["omit"],
                follows_runtime=has_daemon and name != RUNTIME and not is_lowest,
                is_lowest=is_lowest,
            )
        )
    return groups


def _expand(declared: dict[str, Any], name: str) -> list[str]:
    requirements = []
    for item in declared[name]:
        requirements += (
            [item] if isinstance(item, str) else _expand(declared, item["include-group"])
        )
    return requirements


def resolve(group: Group, upgrades: list[str]) -> None:
    uv = Environment("uv")
    uv.build()
    say(f"Locking {group.name} ...")
    with tempfile.TemporaryDirectory() as scratch:
        wanted, output = Path(scratch, "wanted.in"), Path(scratch, "pins.txt")
        wanted.write_text("\n".join(group.requirements), "utf-8")
        # uv keeps the versions that it finds in its output file, even above a lowered floor.
        if group.lock.exists() and not group.is_lowest:
            output.write_text(group.lock.read_text("utf-8"), "utf-8")
        run(
            *(uv.folder / "bin" / "uv", "pip", "compile", wanted, "--output-file", output),
            *("--quiet", "--universal", "--generate-hashes", "--no-header", "--no-annotate"),
            *("--python", uv.python, "--python-version", group.python_floor),
            *(f"--no-emit-package={name}" for name in group.omitted),
            *([f"--constraints={RUNTIME}.txt"] if group.follows_runtime else []),
            *(["--resolution=lowest-direct"] if group.is_lowest else []),
            *upgrades,
            cwd=LOCKS,
            env=_pip_settings_for_uv(uv.python) | os.environ,
        )
        lines = output.read_text("utf-8").splitlines()
    pins = "".join(f"{line}\n" for line in lines if line and not line.startswith("#"))
    group.lock.write_text(f"{group.header(pins)}\n{pins}", "utf-8")


def _pip_settings_for_uv(python: Path) -> dict[str, str]:
    """uv does not read pip's configuration, which is where most machines name their mirror."""
    try:
        listing = run(python, "-m", "pip", "config", "list")
    except SetupError:
        return {}
    pip = dict(line.split("=", 1) for line in listing.splitlines() if "=" in line)
    return {
        variable: ast.literal_eval(pip[f"{section}.{option}"])
        for option, variable in [("index-url", "UV_DEFAULT_INDEX"), ("cert", "SSL_CERT_FILE")]
        for section in ("global", "install", ":env:")
        if f"{section}.{option}" in pip
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/lock", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="fail if a lock is out of date")
    mode.add_argument("--upgrade", action="store_true", help="take the newest of everything")
    mode.add_argument("--upgrade-package", action="append", default=[], metavar="NAME")
    args = parser.parse_args()
    upgrades = ["--upgrade"] * args.upgrade
    upgrades += [f"--upgrade-package={name}" for name in args.upgrade_package]

    with exclusively(TOOLS / "requirements"):
        groups = read_groups()
        orphans = set(LOCKS.glob("*.txt")) - {group.lock for group in groups}
        if args.check:
            # The first is the runtime's lock, without which the others cannot be judged.
            checked = groups if groups[0].is_locked() else groups[:1]
            stale = orphans | {group.lock for group in checked if not group.is_locked()}
            if stale:
                names = ", ".join(sorted(f"requirements/{path.name}" for path in stale))
                raise SetupError(f"out of step with pyproject.toml: {names}. Run scripts/lock.")
            say(f"All {len(groups)} locks match pyproject.toml.")
            return 0
        for group in groups:
            if upgrades or not group.is_locked():
                resolve(group, upgrades)
        for path in orphans:
            path.unlink()
    return 0


if __name__ == "__main__":
    exit_with(main)
