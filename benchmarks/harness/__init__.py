"""What the benchmarks share: a workload, a rig to run it on, and a table of figures."""

from benchmarks.harness.figures import (
    Figure,
    Target,
    argument_parser,
    at_least,
    at_most,
    report,
    under,
)
from benchmarks.harness.rig import Measured, Rig, like_s3, realistic_rig, simulated_rig
from benchmarks.harness.workload import Workload, WrongBytesError

__all__ = [
    "Figure",
    "Measured",
    "Rig",
    "Target",
    "Workload",
    "WrongBytesError",
    "argument_parser",
    "at_least",
    "at_most",
    "like_s3",
    "realistic_rig",
    "report",
    "simulated_rig",
    "under",
]
