"""One pass over the files that differ, and the repetition of passes."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from cacheproxy._protocol.errors import CacheProxyError, DaemonUnavailableError
from cacheproxy._protocol.urls import shown

_FILES_AT_ONCE = 8
# These tell a reader that the files beside them are whole.
_MARKERS = ("checkpoint", "saved_model.pb")


class Change(NamedTuple):
    name: str
    action: Literal["downloaded", "appended", "uploaded"]
    bytes: int


@dataclass
class Report:
    changes: list[Change] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # How many the source has, changed or not.
    files: int = 0

    @classmethod
    def of(cls, run: Callable[[], "Report"]) -> "Report":
        """The report of a pass, also of one that fails as a whole."""
        try:
            return run()
        except (CacheProxyError, OSError) as error:
            return cls(problems=[str(error)])


def copy_each(names: Iterable[str], copy: Callable[[str], Change | None]) -> Report:
    """Copy in parallel. A file that fails stops no other, but for a marker that covers it."""
    report = Report()
    failed: list[str] = []

    def attempt(name: str) -> None:
        try:
            if change := copy(name):
                report.changes.append(change)
        except DaemonUnavailableError:
            raise
        except (CacheProxyError, OSError) as error:
            failed.append(name)
            reason = error.strerror if isinstance(error, OSError) and error.strerror else error
            report.problems.append(f"{shown(name)} was not copied: {reason}")

    names = sorted(names)
    markers = [name for name in names if name.rpartition("/")[2] in _MARKERS]
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(attempt, sorted(set(names) - set(markers))))
        held = {name for name in markers if any(_covers(name, other) for other in failed)}
        list(pool.map(attempt, [name for name in markers if name not in held]))
    report.problems += [f"{shown(name)} waits for the files beside it" for name in held]
    report.changes.sort()
    report.problems.sort()
    return report


def _covers(marker: str, name: str) -> bool:
    return name.startswith(marker[: marker.rfind("/") + 1])


def follow(
    run: Callable[[], Report], interval_s: float, stop: threading.Event, known: Iterable[str] = ()
) -> Iterator[Report]:
    """A pass after each interval, until ``stop``. A problem is reported once while it lasts."""
    known = set(known)
    while not stop.wait(interval_s):
        report = Report.of(run)
        yield replace(report, problems=[text for text in report.problems if text not in known])
        known = set(report.problems)
