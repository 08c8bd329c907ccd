import builtins
import importlib.metadata
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import cacheproxy

ERRORS = [getattr(cacheproxy, name) for name in cacheproxy.__all__ if name.endswith("Error")]


def test_importing_the_package_loads_only_the_standard_library():
    script = (
        "import sys; before = set(sys.modules); import cacheproxy; cacheproxy.Client();"
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    # Python 3.15 generates a module of its own that it does not list.
    standard = {*sys.stdlib_module_names, "_missing_stdlib_info"}
    assert {name.partition(".")[0] for name in loaded} - standard == {"cacheproxy"}
    assert not [name for name in loaded if name.startswith("cacheproxy._daemon")]


def test_the_version_is_that_of_the_distribution():
    assert cacheproxy.__version__ == importlib.metadata.version("cacheproxy")


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_survives_pickling(kind):
    copy = pickle.loads(pickle.dumps(kind("the cause: the cure")))
    assert (type(copy), str(copy)) == (kind, "the cause: the cure")


def test_the_manual_names_each_error_with_the_built_ins_that_it_is():
    manual = (Path(__file__).parents[2] / "docs" / "client.md").read_text()
    rows = [line.split("|") for line in manual.partition("## Errors")[2].splitlines()]
    documented = {cacheproxy.CacheProxyError}
    for row in (row for row in rows if len(row) > 2):
        for name in row[1].split("`")[1::2]:
            kind = getattr(cacheproxy, name)
            assert all(issubclass(kind, getattr(builtins, it)) for it in row[2].split("`")[1::2])
            documented.add(kind)
    assert documented == set(ERRORS)
