"""What the demo shows: progress on standard error, and the report on standard output."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

from rich import box, filesize, progress
from rich.console import Console
from rich.table import Column, Table

from cacheproxy._demo.dataset import MAX_DATASET_BYTES, Dataset
from cacheproxy._demo.epochs import TITLES, Epoch, Options, Report
from cacheproxy._protocol.urls import shown

_STORE_NAMES = {"s3": "S3", "gs": "GCS"}
_TITLE_WIDTH = 28


def _console(*, stderr: bool) -> Console:
    # A folder's name is shown as it is, never read as markup or an emoji code.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class ProgressDisplay:
    """A bar for each step on a terminal, and a plain line anywhere else."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)

    def introduce(self, options: Options, dataset: Dataset) -> None:
        source = f"files from {shown(str(options.folder))}" if options.folder else "JPEG files"
        lines = [
            f"Serving {len(dataset.paths):,} {source} ({filesize.decimal(dataset.size_bytes)}) "
            f"from a simulated {_STORE_NAMES[options.store]} bucket."
        ]
        if dataset.is_partial:
            lines.append(
                f"The folder has more: the demo stops at {options.objects:,} files (--objects) "
                f"or {filesize.decimal(MAX_DATASET_BYTES)}."
            )
        if dataset.unusable:
            lines.append(
                f"Left out: {dataset.unusable:,} unreadable, too large or with no valid key."
            )
        self._console.print("\n".join(lines), soft_wrap=True)

    @contextlib.contextmanager
    def step(self, title: str, total: int | None) -> Iterator[Callable[[], None]]:
        started = time.perf_counter()
        bar = progress.Progress(
            progress.TextColumn(f"  {title:{_TITLE_WIDTH}}"),
            progress.BarColumn(30),
            progress.TextColumn("{task.completed:,} of {task.total:,}" if total else ""),
            console=self._console,
            transient=True,
        )
        with bar if self._console.is_interactive else contextlib.nullcontext():
            yield functools.partial(bar.advance, bar.add_task(title, total=total))
        count = f"{total:,}" if total else ""
        elapsed = _duration(time.perf_counter() - started)
        self._console.print(f"  {title:{_TITLE_WIDTH}}{count:>7}{elapsed:>10}", style="dim")


def print_report(report: Report) -> None:
    console = _console(stderr=False)
    direct = report.epochs["direct"]
    size = filesize.decimal(report.size_bytes)
    console.print(
        f"\nOne shuffled epoch of {report.objects:,} objects ({size})"
        f"\nThe {_STORE_NAMES[report.store]} bucket is simulated, at {report.latency_s * 1000:g} ms"
        " a request. The daemon is the real one.",
        style="bold",
    )
    console.print(_times(report))
    if direct.objects_read < report.objects:
        console.print(
            f"* Estimated from a sample: {direct.objects_read:,} objects took "
            f"{_duration(direct.measured_s)}."
        )
    console.print(
        "The daemon has --immutable. Without it, a job's first epoch also asks the bucket\n"
        "whether each cached object has changed, and its later epochs are as warm as here."
    )
    console.print(_hit_rates(report))
    console.print(
        "hit: already on disk; prefetched: fetched ahead of the reader;\n"
        "waited: still on its way; miss: not asked for until it was read.\n",
        style="dim",
    )
    compared = sum(report.epochs[name].objects_read for name in ("direct", "cold", "warm"))
    console.print(f"All {compared:,} bodies were equal to their originals.", style="green")
    console.print("The times include that comparison.\n")
    console.print("To read a real bucket, run `cacheproxy serve`, and in Python:")
    console.print("  for url, body in cacheproxy.Client().stream(urls): ...", style="cyan")


def _times(report: Report) -> Table:
    table = _table("Read from", "Epoch", "Objects/s", "Speed-up", "Downloaded")
    for name, epoch in report.epochs.items():
        mark = "*" if epoch.objects_read < report.objects else ""
        speed_up = report.epochs["direct"].epoch_s / epoch.epoch_s
        downloaded = report.size_bytes if mark else epoch.bucket_bytes
        table.add_row(
            TITLES[name],
            mark + _duration(epoch.epoch_s),
            f"{report.objects / epoch.epoch_s:,.0f}",
            f"{speed_up:,.0f}x" if speed_up >= 10 else f"{speed_up:.1f}x",
            mark + filesize.decimal(downloaded) if downloaded else "nothing",
            style="bold green" if _went_through_daemon(epoch) else None,
        )
    return table


def _hit_rates(report: Report) -> Table:
    table = _table("Reads, from /metrics", *report.epochs["cold"].reads)
    for name, epoch in report.epochs.items():
        if _went_through_daemon(epoch):
            total = sum(epoch.reads.values())
            table.add_row(TITLES[name], *(f"{n / total:.1%}" for n in epoch.reads.values()))
    return table


def _went_through_daemon(epoch: Epoch) -> bool:
    return any(epoch.reads.values())


def _table(first: str, *figures: str) -> Table:
    columns = (Column(header, justify="right") for header in figures)
    return Table(Column(first, min_width=21), *columns, box=box.SIMPLE_HEAD)


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s"
