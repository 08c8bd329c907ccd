"""The manual names real tests, and each promise has a mechanism to remove."""

import re

import pytest

from tests.faults.mechanisms import MECHANISMS, ROOT

PROMISES = dict(
    re.findall(r"^## (\d+)\. (.*?)(?=^## )", (ROOT / "docs/guarantees.md").read_text(), re.M | re.S)
)


def named_in(text: str) -> set[str]:
    return set(re.findall(r"`(test_\w+)`", text))


@pytest.mark.parametrize("page", ["guarantees.md", "clouds.md"])
def test_each_test_that_a_page_names_exists(page):
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = named_in((ROOT / "docs" / page).read_text())
    assert named
    assert named - set(re.findall(r"^(?:async )?def (test_\w+)\(", sources, re.M)) == set()


def test_each_promise_has_a_mechanism_whose_test_is_on_the_page():
    numbers = {name.split()[0] for name in MECHANISMS}
    assert numbers == set(PROMISES) == set(map(str, range(1, 12)))
    assert {m["test"] for m in MECHANISMS.values()} <= named_in("".join(PROMISES.values()))


def test_each_mechanism_quotes_the_source_as_it_is():
    def is_quoted(mechanism):
        return mechanism["from"] in (ROOT / "cacheproxy" / mechanism["file"]).read_text()

    assert [name for name, mechanism in MECHANISMS.items() if not is_quoted(mechanism)] == []
