"""Shows that the promises' tests can fail. It runs outside CI::

    python -m tests.faults.mechanisms [WORD...]

In a copy of the tree, it removes one mechanism at a time and expects its test to fail.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
MECHANISMS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
_TESTS_FAILED = 1
_PATIENCE_S = 15


def verdict(copy: Path, mechanism: dict) -> str:
    path = copy / "cacheproxy" / mechanism["file"]
    source = path.read_text()
    if mechanism["from"] not in source:
        return "OUT OF DATE"
    test = mechanism["test"]
    files = [p for p in (copy / "tests").rglob("test_*.py") if f"def {test}(" in p.read_text()]
    names = [f"{file}::{test}" for file in files]

    def run_test(*options: str) -> int:
        command = [sys.executable, "-m", "pytest", "-xq", *options, *names]
        # Children must import the copy too, and not the installed checkout.
        environment = {**os.environ, "PYTHONPATH": str(copy)}
        return subprocess.run(command, cwd=copy, env=environment, capture_output=True).returncode

    started = time.monotonic()
    if not files or run_test() != 0:
        return "FAILS ANYWAY"
    # A test that hangs has caught it. One that is only slow must not look so.
    timeout = f"--timeout={_PATIENCE_S + 2 * (time.monotonic() - started):.0f}"
    path.write_text(source.replace(mechanism["from"], mechanism["to"]))
    try:
        return "caught" if run_test(timeout) == _TESTS_FAILED else "NOT CAUGHT"
    finally:
        path.write_text(source)


def main(words: list[str]) -> int:
    verdicts = set()
    with tempfile.TemporaryDirectory(prefix="cacheproxy-mechanisms-") as scratch:
        copy = Path(scratch)
        for folder in ("cacheproxy", "tests", "benchmarks"):
            shutil.copytree(ROOT / folder, copy / folder)
        # Through a link, the scripts find the checkout's locks and environments.
        (copy / "scripts").symlink_to(ROOT / "scripts")
        shutil.copy(ROOT / "pyproject.toml", copy)
        for name, mechanism in MECHANISMS.items():
            if not words or any(word in name for word in words):
                verdicts.add(result := verdict(copy, mechanism))
                print(f"{result:13}{name}", flush=True)
    return 0 if verdicts == {"caught"} else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
