"""The picture of the first and second epochs, from results that runs have saved."""

import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness.figures import machine
from benchmarks.peers.contestants import CONTESTANTS, DIRECT, LOCAL, NGINX, WIDE_NGINX
from benchmarks.peers.results import Result
from benchmarks.peers.tables import number

_PANELS = {
    "cold": "First epoch",
    "page-cache": "Second epoch, from disk",
    "warm": "Second epoch, from memory",
}
_OURS, _PEER, _LIMIT = "#0b6bcb", "#a3adb8", "#2b2f33"


def save(result: Result, scale: float, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    summaries = {who.name: summary._asdict() for who, summary in result.summaries().items()}
    saved = {"machine": machine(), "scale": scale, "summaries": summaries}
    (folder / f"{result.workload.name}.json").write_text(json.dumps(saved, indent=2))


def draw(folder: Path, picture: Path) -> None:
    saved = {name: json.loads((folder / f"{name}.json").read_text()) for name in _PANELS}
    rates = {
        name: {who: summary["reads_per_s"] for who, summary in one["summaries"].items()}
        for name, one in saved.items()
    }
    # Local files come from the disk in a first epoch, and nginx has the reader that suits it.
    first = rates["cold"]
    if LOCAL.name in rates["page-cache"]:
        first[LOCAL.name] = rates["page-cache"][LOCAL.name]
    if WIDE_NGINX.name in first:
        first[NGINX.name] = max(first.pop(WIDE_NGINX.name), first.get(NGINX.name, 0))

    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, (name, title) in zip(
        figure.subplots(1, 3, sharey=True), _PANELS.items(), strict=True
    ):
        _panel(axes, rates[name], shown=set(first))
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.invert_yaxis()
    scale = min(one["scale"] for one in saved.values())
    caption = (
        "Objects of 110 KB a second; each panel has its own scale. "
        f"Simulated bucket with TLS at 100 ms; {saved['cold']['machine']}."
    )
    figure.supxlabel(caption + (f" At {scale:g} of the size." if scale < 1 else ""), fontsize=8)
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=110)


def _panel(axes: Axes, rates: dict[str, float], shown: set[str]) -> None:
    for who in CONTESTANTS:
        if who.name in shown and (who.is_peer or who in (LOCAL, DIRECT)):
            colour = _OURS if who is DIRECT else _LIMIT if who is LOCAL else _PEER
            rate = rates.get(who.name, 0)
            absent = "no cache" if who.cache == "none" else "not measured"
            bar = axes.barh(who.label, rate, color=colour)
            axes.bar_label(bar, [number(rate) if rate else absent], padding=3, fontsize=9)
    axes.margins(x=0.2)
    axes.set_xticks([])
    axes.tick_params(length=0, labelsize=10)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
