"""The examination as text: what was measured, then what it means."""

import shlex
import textwrap
from collections.abc import Iterator

from cacheproxy._doctor.comparison import Comparison
from cacheproxy._doctor.estimates import Epoch, Estimates
from cacheproxy._doctor.examination import Diagnosis, Examination
from cacheproxy._doctor.findings import Finding
from cacheproxy._doctor.machine import Machine
from cacheproxy._doctor.probe import Speeds
from cacheproxy._doctor.survey import Dataset
from cacheproxy._launch.peers import census
from cacheproxy._launch.words import count, duration, rate, size, table
from cacheproxy._protocol.urls import printable

_WIDTH = 96
_COUNTED = {"all": "", "part": "at least ", "scaled": "about "}


def report(examination: Examination, comparison: Comparison | None) -> str:
    lines = [*_machine(examination.machine)]
    if not any(diagnosis.speeds for diagnosis in examination.urls):
        for finding in examination.findings:
            lines += _finding("Problem", finding)
    for diagnosis in examination.urls:
        lines += ["", *_diagnosis(diagnosis)]
    if comparison is not None:
        lines += ["", "Compared", *_comparison(comparison)]
    return "\n".join(map(printable, lines))


def _field(name: str, text: str) -> str:
    return f"  {name:<10} {text}"


def _machine(machine: Machine) -> Iterator[str]:
    yield "This machine"
    yield _field("cache", f"{machine.cache_dir}, up to {size(machine.cache_bytes)}")
    if (disk := machine.disk) is None:
        yield _field("disk", "not measured: the doctor cannot write to it")
    else:
        yield _field(
            "disk",
            f"reads {rate(disk.read_bytes_per_s)}, writes {rate(disk.write_bytes_per_s)}, "
            f"{duration(disk.seek_s)} a small read",
        )
    if machine.daemon is None:
        yield _field("daemon", "not running")
    else:
        yield _field("daemon", f"{machine.daemon_url}, {machine.daemon.cpu_share:.0%} of a core")
    if (cluster := machine.cluster) is not None:
        yield _field("peers", f"{census(cluster)}; {size(cluster['fetched_bytes'])} fetched there")


def _diagnosis(diagnosis: Diagnosis) -> Iterator[str]:
    yield diagnosis.url
    yield _field("origin", f"{diagnosis.endpoint}, as {diagnosis.identity}")
    dataset, speeds, estimates = diagnosis.dataset, diagnosis.speeds, diagnosis.estimates
    if dataset and speeds and estimates:
        yield _field("region", diagnosis.region or "the bucket does not say")
        yield from _dataset(dataset, estimates)
        yield from _speeds(speeds)
        yield from _epochs(estimates)
        if diagnosis.bottleneck is None:
            yield from _finding(
                "Bottleneck",
                Finding(
                    "none",
                    "None in the bucket, the link or the disk.",
                    "If training is slow, `cacheproxy status` shows whether it waits for data.",
                ),
            )
    for place, finding in enumerate(diagnosis.findings):
        is_worst = speeds and not place and finding.kind == diagnosis.bottleneck
        yield from _finding("Bottleneck" if is_worst else "Also" if speeds else "Problem", finding)
    if speeds:
        yield ""
        flags = shlex.join(diagnosis.settings)
        yield _field(
            "Settings", f"add {flags} to `cacheproxy run` or `serve`" if flags else "none to change"
        )


def _dataset(dataset: Dataset, estimates: Estimates) -> Iterator[str]:
    yield _field(
        "objects",
        f"{_COUNTED[dataset.counted]}{dataset.objects:,}, {size(dataset.bytes)} in all; median "
        f"{size(dataset.median_bytes)}, largest {size(dataset.largest_bytes)}",
    )
    classes = dataset.storage_classes
    shares = (f"{name} {objects / dataset.objects:.0%}" for name, objects in classes.items())
    yield _field("class", ", ".join(shares if len(classes) > 1 else classes))
    requests = count(dataset.listing_requests, "request")
    unfinished = "" if dataset.counted == "all" else ", unfinished"
    yield _field("listing", f"{duration(dataset.listing_s)} in {requests}{unfinished}")
    fits = "yes" if estimates.cached_share == 1 else f"{int(100 * estimates.cached_share)}% of it"
    yield _field("fits", f"{fits}; it needs {size(estimates.needed_bytes)}")


def _speeds(speeds: Speeds) -> Iterator[str]:
    yield _field("latency", f"{duration(speeds.latency_s)} to the first byte")
    yield _field("sample", f"{count(speeds.requests, 'read')}, {size(speeds.bytes)}")
    yield ""
    rows = [
        (
            str(step.in_flight),
            f"{step.reads_per_s:,.{1 if step.reads_per_s < 10 else 0}f}",
            rate(step.bytes_per_s),
            "-" if step.first_byte_s is None else duration(step.first_byte_s),
            f"{step.throttled_share:.0%}",
        )
        for step in speeds.steps
    ]
    yield from table(("in flight", "reads/s", "speed", "first byte", "throttled"), rows)


def _epochs(estimates: Estimates) -> Iterator[str]:
    def row(name: str, epoch: Epoch) -> tuple[str, ...]:
        # Only a disk that could not be measured takes no time.
        time = duration(epoch.seconds) if epoch.seconds else "unknown"
        nearby = "-" if estimates.is_multi_region else _dollars(epoch.usd)
        farther = (
            _dollars(epoch.usd + usd) for usd in (epoch.cross_region_usd, epoch.transfer_usd)
        )
        return name, time, nearby, *farther

    yield ""
    yield from table(
        ("an epoch's reads, estimated", "time", "in its region", "in another", "outside the cloud"),
        [
            row(f"no cache, {estimates.readers} in flight", estimates.without_cache),
            row("cache, first epoch", estimates.first_epoch),
            row("cache, later epochs", estimates.later_epochs),
        ],
    )


def _dollars(usd: float) -> str:
    return "$0" if not usd else "<$0.01" if usd < 0.005 else f"${usd:,.2f}"


def _finding(label: str, finding: Finding) -> Iterator[str]:
    yield ""
    yield from _paragraph(label, f"{finding.problem} {finding.cure}")


def _paragraph(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=_field(label, ""),
        subsequent_indent=_field("", ""),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _comparison(comparison: Comparison) -> Iterator[str]:
    if comparison.slower is None:
        yield "  Without the cache, an epoch takes about as long on both."
        return
    yield (
        f"  Without the cache, an epoch of {comparison.slower} takes "
        f"{comparison.ratio:.1f}x as long:"
    )
    for reason in comparison.reasons or ["its bytes arrive more slowly"]:
        yield f"  - {reason}"
