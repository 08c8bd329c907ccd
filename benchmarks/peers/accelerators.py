"""How many simulated H100s cacheproxy keeps busy, at MLPerf Storage's rates.

Each sample is an object of its own, so these are not MLPerf results.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.harness import Figure, at_least, at_most
from benchmarks.peers import arena
from benchmarks.peers.contestants import DIRECT
from benchmarks.peers.readers.messages import Pass, Step
from benchmarks.peers.results import Sample
from benchmarks.peers.workloads import COLD_S, Workload, shuffled

# The accelerators ask for this share of the rate that a trial without them reached.
_LOAD = 0.8
_TRIAL_SHARE = 0.4


class Model(NamedTuple):
    name: str
    sample_bytes: int
    # On one H100, which counts as fed if it is busy for this share of the time.
    step: Step
    busy_share: float
    # More than a cold pass reads.
    count: int


MODELS = (
    Model("ResNet-50", 114_660, Step(400, 0.224), 0.9, 100_000),
    Model("CosmoFlow", 2_828_486, Step(1, 0.0035), 0.7, 10_000),
    Model("3D U-Net", 146_600_628, Step(7, 0.323), 0.9, 200),
)


def figures(scale: float) -> Iterator[Figure]:
    for full in MODELS:
        cold = Workload("samples", full.name, "nothing", full.count, full.sample_bytes, COLD_S)
        cold = cold.scaled(scale)
        # A smaller sample takes a shorter step, so that an H100 needs the same bytes a second.
        compute_s = full.step.compute_s * cold.object_bytes / full.sample_bytes
        model = full._replace(step=full.step._replace(compute_s=compute_s))
        work = Pass(shuffled(cold.items(), 0), cold.limit_s)
        with arena.stocked_rig(cold) as rig:
            with arena.prepared(DIRECT, cold, rig) as entrant:
                trial = arena.measure(entrant, cold, rig, _shortened(work))
            with arena.prepared(DIRECT, cold, rig) as entrant:
                first = _fed(
                    model, trial, work, functools.partial(arena.measure, entrant, cold, rig)
                )
                yield from _figures(f"{model.name}, cold", model, trial, first)
                load = 100 * first.cores.bucket
                yield Figure(f"{model.name}, cold: the bucket's use of its one core", load, "%")

                # A real dataset is larger than memory, so the second epoch comes from the disk.
                warm = cold._replace(cached="disk")
                measure = functools.partial(arena.measure, entrant, warm, rig)
                work = Pass(shuffled(work.items[: len(first.delivered.ends_s)], 1), COLD_S / 2)
                trial = measure(_shortened(work))
                second = _fed(model, trial, work, measure)
                yield from _figures(f"{model.name}, warm", model, trial, second)
                fetched = second.origin.sent_bytes
                yield Figure(f"{model.name}, warm: fetched", fetched, "B", at_most(0))


def _shortened(work: Pass) -> Pass:
    return work._replace(limit_s=work.limit_s * _TRIAL_SHARE)


def _h100s(model: Model, trial: Sample) -> float:
    return _LOAD * trial.delivered.steady_per_s / model.step.samples_per_s


def _fed(model: Model, trial: Sample, work: Pass, measure: Callable[[Pass], Sample]) -> Sample:
    """One accelerator with a shorter or longer step stands for several, or for part of one."""
    step = model.step._replace(compute_s=model.step.compute_s / _h100s(model, trial))
    return measure(work._replace(step=step))


def _figures(name: str, model: Model, trial: Sample, fed: Sample) -> Iterator[Figure]:
    busy, cpu = 100 * fed.delivered.busy_share, fed.cpu_s_each
    yield Figure(f"{name}: H100s simulated", _h100s(model, trial))
    yield Figure(f"{name}: they were busy", busy, "%", at_least(100 * model.busy_share))
    for whose, cpu_s in (("daemon and client", cpu.own), ("the daemon alone", cpu.server)):
        yield Figure(f"{name}: H100s a core, {whose}", 1 / (cpu_s * model.step.samples_per_s))
