"""The self-test as text."""

import textwrap
from collections import Counter

from cacheproxy._doctor.self_test.runner import SelfTest
from cacheproxy._protocol.urls import printable

_WIDTH = 100
_LABELS = {"passed": "pass", "failed": "FAIL", "unchecked": "not checked"}


def self_test_report(test: SelfTest) -> str:
    endpoint = "the default" if test.endpoint == "default" else f"a custom {test.endpoint}"
    lines = [
        f"Self-test of cacheproxy {test.version}, on Python {test.python}",
        f"{test.store}:// at {endpoint} endpoint; identity: {test.identity}",
        "",
    ]
    for outcome in test.checks:
        head = f"  {outcome.check:<18} {_LABELS[outcome.result]:<12} "
        lines += textwrap.wrap(
            printable(f"{outcome.detail} {outcome.cure}"),
            _WIDTH,
            initial_indent=head,
            subsequent_indent=" " * len(head),
            break_long_words=False,
            break_on_hyphens=False,
        )
    counts: Counter[str] = Counter(outcome.result for outcome in test.checks)
    summary = "{} passed, {} failed, {} not checked.".format(*(counts[kind] for kind in _LABELS))
    return "\n".join([*lines, "", f"{summary} This report names no bucket, key or account."])
