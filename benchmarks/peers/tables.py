"""Results as Markdown, which reads in a terminal and can be pasted into a page."""

from benchmarks.peers.results import Result

# By the field of ``Summary``.
_RATES = {"reads_per_s": "Reads/s", "mb_per_s": "MB/s"}
_COLD = {
    "first_batch_s": "First batch s",
    "steady_per_s": "Steady/s",
    "peak_in_flight": "In flight",
}
_ROUNDS = {"slowest_per_s": "Slowest", "fastest_per_s": "Fastest"}
_COSTS = {
    "p99_ms": "p99 ms",
    "cpu_us": "CPU µs",
    "server_cpu_us": "Of it, server",
    "bucket_cpu_us": "Bucket µs",
    "peak_mb": "Peak MB",
    "fetched_share": "Fetched / read",
}


def table(result: Result) -> str:
    has_rounds = any(len(outcome.samples) > 1 for outcome in result.outcomes)
    heads = _RATES | (_ROUNDS if has_rounds else {})
    heads |= (_COLD if result.workload.is_cold else {}) | _COSTS
    rows = [("", *heads.values())]
    for contestant, summary in result.summaries().items():
        rows.append((contestant.label, *(number(getattr(summary, field)) for field in heads)))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows]
    lines.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
    parts = (
        f"### {result.workload.title}",
        "\n".join(f"| {' | '.join(line)} |" for line in lines),
        "\n".join(f"- {note}" for note in result.notes()),
    )
    return "\n\n".join(filter(None, parts)) + "\n"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{round(value, 4):.3g}"
