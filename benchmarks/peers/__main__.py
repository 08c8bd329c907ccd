"""cacheproxy beside its peers, on the same data and in turns within one run."""

import argparse
import math
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure, argument_parser, report
from benchmarks.peers import accelerators, arena, plot, tables, verdicts, warm_gets
from benchmarks.peers.contestants import CONTESTANTS, DIRECT, Contestant
from benchmarks.peers.workloads import WORKLOADS, Workload

_COLD_ROUNDS, _WARM_ROUNDS = 1, 5


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.plot:
        try:
            plot.draw(*args.plot)
        except FileNotFoundError as error:
            parser.error(f"{error.filename} is missing: run that workload with --save")
        return 0
    if (args.rounds is not None and args.rounds < 1) or not 0 < args.scale < math.inf:
        parser.error("--rounds and --scale must be above 0")
    chosen = [one.scaled(args.scale) for one in WORKLOADS if one.name in args.workload]
    fields = {workload.name: _field(workload, args) for workload in chosen}
    if empty := [name for name, field in fields.items() if not field]:
        parser.error(f"none of those contestants takes part in: {', '.join(empty)}")
    programs = {one.program for field in fields.values() for one in field if one.program}
    programs.update(warm_gets.PROGRAMS if "warm-gets" in args.workload else ())
    if missing := sorted(name for name in programs if shutil.which(name) is None):
        parser.error(f"not on PATH: {', '.join(missing)}. Run this as: scripts/benchmark peers")

    def figures() -> Iterator[Figure]:
        if "warm-gets" in args.workload:
            yield from warm_gets.figures(args.rounds or _WARM_ROUNDS, args.scale)
        for workload in chosen:
            rounds = args.rounds or (_COLD_ROUNDS if workload.is_cold else _WARM_ROUNDS)
            result = arena.contest(workload, fields[workload.name], rounds)
            print(tables.table(result), file=sys.stderr if args.json else sys.stdout, flush=True)
            if args.save:
                plot.save(result, args.scale, args.save)
            yield from verdicts.figures(result)
        if "accelerators" in args.workload:
            yield from accelerators.figures(args.scale)

    title = "Beside the peers" + ("" if args.scale == 1 else f", at {args.scale:g} of the size")
    if "accelerators" in args.workload:
        title += "; simulated H100s at MLPerf Storage's rates"
    return report(title, figures(), as_json=args.json)


def _field(workload: Workload, args: argparse.Namespace) -> list[Contestant]:
    names = args.contestant or [DIRECT.name, *workload.rivals.split()]
    return [one for one in CONTESTANTS if workload.admits(one) and (args.all or one.name in names)]


def _parser() -> argparse.ArgumentParser:
    parser = argument_parser(__doc__)
    parser.prog = "scripts/benchmark peers"
    workloads = ["warm-gets", *(one.name for one in WORKLOADS), "accelerators"]
    parser.add_argument("--workload", default=workloads, **_some_of(workloads))
    who = parser.add_mutually_exclusive_group()
    who.add_argument("--contestant", **_some_of([one.name for one in CONTESTANTS]))
    who.add_argument("--all", action="store_true", help="every contestant, not only the strongest")
    parser.add_argument(
        "--rounds", type=int, help=f"default: {_COLD_ROUNDS} if cold, else {_WARM_ROUNDS}"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies data and time limits")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep each table, as JSON")
    parser.add_argument(
        "--plot",
        nargs=2,
        type=Path,
        metavar=("FOLDER", "PICTURE"),
        help="run nothing: draw the saved tables of cold, page-cache and warm",
    )
    return parser


def _some_of(names: list[str]) -> dict:
    described = f"only these, of: {', '.join(names)}"
    return {"nargs": "+", "choices": names, "metavar": "NAME", "help": described}


if __name__ == "__main__":
    sys.exit(main())
