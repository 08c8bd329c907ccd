"""One daemon under several jobs, killed clients and a faulty bucket, with every byte checked."""

import itertools
import math
import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing

from benchmarks.harness import (
    Figure,
    Rig,
    argument_parser,
    at_least,
    at_most,
    report,
    simulated_rig,
)
from benchmarks.soak import clients, dataset, usage
from benchmarks.soak.dataset import content_of, key_of
from cacheproxy._demo.bucket import Behaviour, Fault
from cacheproxy._demo.processes import DaemonProcess

CAP_BYTES = 300 * 10**6
WORKERS = 2
TTL_S = 2
JOB_IDLE_S = 60
FLAGS = (
    *(f"--cache-size={CAP_BYTES}", f"--ttl={TTL_S}", f"--job-idle={JOB_IDLE_S}"),
    *("--allow-write=s3://data/written/", "--allow-write=gs://data/written/"),
    f"--fill-workers={WORKERS}",
)
ORIGIN = Behaviour(latency_s=0.02, jitter_s=0.02)
FAULTS = (
    Fault(kind=503, rate=0.02),
    Fault(kind="reset", rate=0.002),
    Fault(kind="cut", op="get", rate=0.01),
    Fault(kind="hang", op="get", rate=0.002),
    Fault(kind="hang", op="stat", rate=0.002),
    Fault(kind="stall", op="get", rate=0.0005),
    *(Fault(kind="corrupt", op="get", key=key_of(n), rate=0.2) for n in dataset.CORRUPTED),
)
SURVIVOR = "one long job"
KILL_EVERY_S = 7.0
REPLACE_EVERY_S = 0.25
SAMPLE_EVERY_S = 4.0
TICK_S = 0.2
BURST_CPU_S = 1.0


class Clients:
    """A process for each role."""

    def __init__(self, address: str, versions: dataset.Versions, seed: int) -> None:
        self.counters = {role: clients.Counters() for role in clients.ROLES}
        self.pause = multiprocessing.RawValue("b")
        self.killed = self.crashed = 0
        self._address = address
        self._versions = versions
        self._seeds = itertools.count(seed * 10**6)
        self._victims = itertools.cycle(role for role in clients.ROLES if role != SURVIVOR)
        self._processes = {role: self._start(role) for role in clients.ROLES}

    def total(self, name: str) -> int:
        return sum(counters[name] for counters in self.counters.values())

    def replace_one(self) -> None:
        role = next(self._victims)
        self._kill(role)
        self._processes[role] = self._start(role)

    def close(self) -> None:
        for role in list(self._processes):
            self._kill(role)

    def _start(self, role: str) -> multiprocessing.process.BaseProcess:
        shared = self._versions, self.counters[role], self.pause
        process = multiprocessing.get_context("spawn").Process(
            target=clients.run, args=(role, self._address, *shared, next(self._seeds)), name=role
        )
        process.start()
        return process

    def _kill(self, role: str) -> None:
        with closing(self._processes.pop(role)) as process:
            process.kill()
            process.join()
            self.killed += process.exitcode == -signal.SIGKILL
            self.crashed += process.exitcode != -signal.SIGKILL


class Replacer:
    """Replaces objects at the bucket, and says when their old versions may no longer be read."""

    def __init__(self, rig: Rig, versions: dataset.Versions, seed: int) -> None:
        self.count = 0
        self._bucket = rig.bucket
        self._versions = versions
        self._chance = random.Random(seed)
        self._pending: list[tuple[float, int, int]] = []
        # For each live job, a time before it began.
        self._jobs: dict[str, float] = {}
        self._looked_at = time.monotonic()

    def replace_one(self) -> None:
        number = self._chance.choice(dataset.REPLACED if self.count % 4 else dataset.POLLED)
        version = self._versions.announce(number)
        self._bucket.put_synthetic({key_of(number): content_of(number, version)})
        self._pending.append((time.monotonic(), number, version))
        self.count += 1

    def expire(self, daemon: DaemonProcess) -> int:
        """A version lasts for the TTL, or as long as a job from its time. Counts the jobs."""
        now = time.monotonic()
        names = [job["job"] for job in daemon.status()["jobs"]]
        self._jobs = {name: self._jobs.get(name, self._looked_at) for name in names}
        self._looked_at = now
        began = [at for name, at in self._jobs.items() if not name.startswith("train")]
        pending, self._pending = self._pending, []
        for replaced_at, number, version in pending:
            if replaced_at < min([now - TTL_S, *([] if number in dataset.POLLED else began)]):
                self._versions.require(number, version)
            else:
                self._pending.append((replaced_at, number, version))
        return len(names)


class Soak:
    def __init__(self, rig: Rig, daemon: DaemonProcess, seed: int) -> None:
        self._rig = rig
        self._daemon = daemon
        versions = dataset.Versions()
        self._replacer = Replacer(rig, versions, seed)
        self._clients = Clients(daemon.url, versions, seed)
        self._samples: list[usage.Usage] = []
        self._most_jobs = self._tracebacks = 0
        self._started = time.monotonic()

    def run(self, minutes: float, cores: float) -> Iterator[Figure]:
        with closing(self._clients):
            cores_used = self._load(minutes * 60, cores)
        yield Figure("CPU, with the clients and the bucket", cores_used, "cores")
        yield from self._reads()
        yield from self._trouble()
        yield from usage.growth(self._samples, CAP_BYTES)
        processes = self._samples[-1].processes
        yield Figure("the daemon's processes at the end", processes, "", at_least(1 + WORKERS))
        yield Figure("jobs at their most", self._most_jobs, "", at_most(2 * len(clients.ROLES)))
        yield from self._at_rest()

    def _load(self, duration_s: float, cores: float) -> float:
        """The clients pause whenever all the processes together are ahead of ``cores``."""
        periods = {
            self._clients.replace_one: KILL_EVERY_S,
            self._replacer.replace_one: REPLACE_EVERY_S,
            self._sample: min(SAMPLE_EVERY_S, duration_s / 8),
        }
        due = dict(periods)
        first_cpu_s, allowed_s, ticked_s = usage.cpu_s(os.getpid()), 0.0, 0.0
        while True:
            time.sleep(TICK_S)
            elapsed_s = time.monotonic() - self._started
            used_s = usage.cpu_s(os.getpid()) - first_cpu_s
            if elapsed_s > duration_s:
                return used_s / elapsed_s
            # What a busy machine did not give is not made up for later.
            allowed_s = min(allowed_s + cores * (elapsed_s - ticked_s), used_s + BURST_CPU_S)
            ticked_s = elapsed_s
            self._clients.pause.value = used_s > allowed_s
            for action, period_s in periods.items():
                if elapsed_s >= due[action]:
                    action()
                    due[action] = elapsed_s + period_s

    def _sample(self) -> None:
        # Only the end of the log is kept, so it is looked at as the run goes.
        before, found, after = self._daemon.output().partition("Traceback")
        if found and not self._tracebacks:
            print(before[-300:], found, after[:5000], sep="", file=sys.stderr)
        self._tracebacks = max(self._tracebacks, (found + after).count("Traceback"))
        origin_port = int(self._rig.bucket.endpoint.rpartition(":")[2])
        sample = usage.measure(self._daemon.pid, self._rig.cache_dir, origin_port)
        self._samples.append(sample)
        jobs = self._replacer.expire(self._daemon)
        self._most_jobs = max(self._most_jobs, jobs)
        print(
            f"{time.monotonic() - self._started:5.0f} s: {self._clients.total('reads'):,} reads, "
            f"{jobs} jobs, {sample.memory_bytes / 1e6:.0f} MB of memory, "
            f"{sample.connections} + {sample.descriptors} descriptors, {sample.threads} threads, "
            f"{sample.disk_bytes / 1e6:.0f} MB of disk",
            file=sys.stderr,
        )

    def _reads(self) -> Iterator[Figure]:
        total = self._clients.total
        for role, counters in self._clients.counters.items():
            yield Figure(f"reads checked: {role}", counters["reads"], "", at_least(1))
        yield Figure("bytes checked", total("bytes") / 1e9, "GB")
        yield Figure("reads with a wrong or stale byte", total("wrong"), "", at_most(0))
        yield Figure("retryable failures of changed or corrupt objects", total("excused"))
        yield Figure("other failed reads", total("failed"), "", at_most(0))
        yield Figure("clients that ended by an error", self._clients.crashed, "", at_most(0))
        yield Figure("tracebacks in the daemon's log", self._tracebacks, "", at_most(0))

    def _trouble(self) -> Iterator[Figure]:
        yield Figure("clients killed", self._clients.killed)
        yield Figure("objects replaced", self._replacer.count)
        fired = self._rig.bucket.counts().faults
        for kind in dict.fromkeys(str(fault.kind) for fault in FAULTS):
            yield Figure(f"{kind} faults", fired.get(kind, 0), "", at_least(1))
        evicted = self._daemon.metrics().total("cacheproxy_evicted_bytes_total")
        yield Figure("evicted, against the cap", evicted / CAP_BYTES, "x", at_least(1))

    def _at_rest(self) -> Iterator[Figure]:
        """A client that was killed between posting a job and holding it leaves that to expire."""
        gauges = {
            "jobs": "cacheproxy_jobs",
            "fills": "cacheproxy_fills",
            "bytes of fill memory": "cacheproxy_fill_memory_bytes",
        }
        deadline = time.monotonic() + 2 * JOB_IDLE_S
        while True:
            metrics = self._daemon.metrics()
            left = {name: metrics.total(gauge) for name, gauge in gauges.items()}
            if not any(left.values()) or time.monotonic() > deadline:
                break
            time.sleep(TICK_S)
        for name, value in left.items():
            yield Figure(f"{name} left without clients", value, "", at_most(0))


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument(
        "--cores", type=float, default=math.inf, help="pace the clients to this much CPU in all"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    contents = {key_of(number): content_of(number, 0) for number in dataset.EVERY}
    size_bytes = sum(content.size for content in contents.values())
    title = (
        f"{args.minutes:g} minutes over {len(contents):,} objects, {size_bytes / 1e6:.0f} MB in "
        f"all, through a cache of {CAP_BYTES / 1e6:.0f} MB"
    )
    with simulated_rig("s3", ORIGIN, seed=args.seed) as rig, rig.daemon(*FLAGS) as daemon:
        rig.bucket.put_synthetic(contents)
        rig.bucket.set_faults(*FAULTS)
        figures = Soak(rig, daemon, args.seed).run(args.minutes, args.cores)
        return report(title, figures, as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
