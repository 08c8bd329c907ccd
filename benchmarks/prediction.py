"""What predicting an epoch's order costs the trainer, against the same loader with it switched off.

Run it in the ``torch`` environment. The daemon takes the whole manifest but fetches nothing, and
the loader reads only enough for the daemon to follow it, so that the prediction is all that counts.
"""

import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import psutil
import torch
from torch.utils import data

from benchmarks.harness import Figure, argument_parser, at_most, report, simulated_rig
from cacheproxy import Client
from cacheproxy.torch import DataLoader

SAMPLES, BATCH = 10_000_000, 256
BATCHES_PER_READ = 16


class Cost(NamedTuple):
    elapsed_s: float
    cpu_s: float
    resident_bytes: int
    copy_cpu_s: float
    machine_bytes: int
    posted: int


class Names(data.Dataset):
    def __init__(self, count: int, client: Client) -> None:
        self.count, self.client = count, client

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, indices: list[int]) -> int:
        return indices[0]

    def sample_urls(self, index: int) -> str:
        return f"s3://data/imagenet/train/n{index % 1000:08}/{index:08}.JPEG"


def epoch(daemon_url: str, count: int, predict: str) -> Cost:
    os.environ["CACHEPROXY_PREDICT"] = predict
    torch.manual_seed(0)
    trainer, dataset = psutil.Process(), Names(count, Client(daemon_url))
    loader = DataLoader(dataset, BATCH, shuffle=True, collate_fn=int)
    resident_bytes, machine_bytes, used_bytes = 0, 0, psutil.virtual_memory().used
    apart_s = apart_cpu_s = 0.0
    started, started_cpu = time.perf_counter(), time.process_time()
    for step, index in enumerate(loader):
        if step % BATCHES_PER_READ:
            continue
        paused, paused_cpu = time.perf_counter(), time.process_time()
        dataset.client.read_many([dataset.sample_urls(index)], return_exceptions=True)
        resident_bytes = max(resident_bytes, trainer.memory_info().rss)
        machine_bytes = max(machine_bytes, psutil.virtual_memory().used - used_bytes)
        apart_s += time.perf_counter() - paused
        apart_cpu_s += time.process_time() - paused_cpu
    return Cost(
        time.perf_counter() - started - apart_s,
        time.process_time() - started_cpu - apart_cpu_s,
        resident_bytes,
        sum(trainer.cpu_times()[2:4]),
        machine_bytes,
        loader.job.status().total if loader.job else 0,
    )


def figures(count: int) -> Iterator[Figure]:
    costs = []
    for predict in "01":
        with (
            simulated_rig("s3") as rig,
            rig.daemon("--prefetch-requests=1", "--prefetch-bandwidth=1KB") as daemon,
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            costs.append(pool.submit(epoch, daemon.url, count, predict).result())
    off, on = costs
    if on.posted != count:
        raise RuntimeError(f"the daemon learned {on.posted:,} of {count:,} samples")
    yield Figure("samples in the epoch, all posted", count)
    yield Figure("loader's time a sample, switched off", off.elapsed_s / count * 1e6, "µs")
    added_us = (on.elapsed_s - off.elapsed_s) / count * 1e6
    yield Figure("added time a sample", added_us, "µs", at_most(10))
    yield Figure("of which the trainer's CPU", (on.cpu_s - off.cpu_s) / count * 1e6, "µs")
    added_mb = (on.resident_bytes - off.resident_bytes) / 1e6
    yield Figure("added to the trainer's resident memory", added_mb, "MB", at_most(50))
    yield Figure("the copy's CPU a sample", (on.copy_cpu_s - off.copy_cpu_s) / count * 1e6, "µs")
    machine_mb = (on.machine_bytes - off.machine_bytes) / 1e6
    yield Figure("added to the machine's memory, with the copy and the daemon", machine_mb, "MB")


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--samples", type=int, default=SAMPLES)
    args = parser.parse_args()
    title = f"Predicting a shuffled epoch, in batches of {BATCH}"
    return report(title, figures(args.samples), as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
