"""pyproject.toml declares what the package imports, and a plain install harms no trainer."""

import ast
import re
import sys
import tomllib

from tests.support.programs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Where a module's name is not its distribution's.
DISTRIBUTIONS = {"PIL": "pillow", "google.protobuf": "protobuf"}
NAMESPACE_DEPTHS = {"gcloud": 3, "google": 2}
# The code that may import each extra.
EXTRAS = {
    "fsspec": "fsspec/",
    "parquet": "_manifests/parquet.py",
    "tensorflow": "tensorflow/",
    "torch": ("torch/", "_launch/members.py"),
}


def names(requirements):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports():
    """Each file of the package, with each distribution that it imports."""
    for path in (ROOT / "cacheproxy").rglob("*.py"):
        for parts in (module.split(".") for module in imported_modules(path)):
            if parts[0] not in {*sys.stdlib_module_names, "cacheproxy"}:
                module = ".".join(parts[: NAMESPACE_DEPTHS.get(parts[0], 1)])
                name = DISTRIBUTIONS.get(module, re.sub(r"[._]", "-", module))
                yield str(path.relative_to(ROOT / "cacheproxy")), name


def test_the_dependencies_are_exactly_what_is_imported_outside_the_extras():
    optional = {
        (place, name)
        for extra, place in EXTRAS.items()
        for name in names(PROJECT["optional-dependencies"][extra])
    }
    needed = {
        name
        for file, name in imports()
        if not any(name == extra and file.startswith(place) for place, extra in optional)
    }
    # chardet is there only for its upper bound.
    assert needed == names(PROJECT["dependencies"]) - {"chardet"}


def test_a_plain_install_brings_nothing_that_changes_boto3_or_requests():
    pins = dict(
        re.findall(r"(?m)^([\w-]+)==(\d+)", (ROOT / "requirements/runtime.txt").read_text())
    )
    assert "awscrt" not in pins
    assert int(pins["chardet"]) < 6
