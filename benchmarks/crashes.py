"""Rounds of kill -9 under load. Between them, files are damaged and objects are replaced."""

import itertools
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.harness import (
    Figure,
    Rig,
    argument_parser,
    at_least,
    at_most,
    report,
    simulated_rig,
)
from benchmarks.harness.damage import DAMAGES, block_files, catalogue_files, damage
from cacheproxy import CacheProxyError, Client
from cacheproxy._demo.bucket import Behaviour, Synthetic
from cacheproxy._demo.processes import DaemonProcess
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from cacheproxy._protocol.urls import STORES

READERS = 4
SIZES = (*[30_000] * 120, *[1_500_000] * 4, *[2 * BLOCK_BYTES + 1] * 2)
# With a TTL of zero, only the current version is right. The cache holds about half of the data.
FLAGS = ("--cache-size=50MB", "--ttl=0", "--immutable=s3://data/fixed/")
DAMAGED_SHARE = 0.15
ROUNDS_TO_DAMAGE_THE_CATALOGUE = 5


@dataclass
class Counts:
    reads: int = 0
    wrong: int = 0
    # Reads that raised before the kill.
    failed: int = 0
    damaged_files: int = 0
    # As the daemons counted them.
    damaged_blocks: int = 0
    reads_from_disk: int = 0


class Trial:
    def __init__(self, rig: Rig, seed: int) -> None:
        self.counts = Counts()
        self._rig = rig
        self._chance = random.Random(seed)
        self._seeds = itertools.count()
        self._counting = threading.Lock()
        self._contents: dict[str, Synthetic] = {}
        sizes = {f"{('fixed', 'live')[n % 2]}/{n}": size for n, size in enumerate(SIZES)}
        self._live = {key: size for key, size in sizes.items() if key.startswith("live/")}
        self._put(sizes)

    def read_everything(self) -> None:
        """With a clean stop."""
        with self._rig.daemon(*FLAGS) as daemon, Client(daemon.url) as client:
            # The small objects come last, so that they are what stays.
            for url in reversed(self._contents):
                self._check(url, 0, client.read(url))
            self._note_metrics(daemon)

    def crash(self, after_s: float) -> None:
        killed = threading.Event()
        with self._rig.daemon(*FLAGS) as daemon, ThreadPoolExecutor(READERS) as pool:
            readers = [
                pool.submit(self._read_until, daemon.url, killed, self._chance.random())
                for _ in range(READERS)
            ]
            try:
                time.sleep(after_s)
                self._note_metrics(daemon)
            finally:
                killed.set()
                daemon.kill()
            for reader in readers:
                reader.result()

    def do_harm(self, *, to_catalogue: bool) -> None:
        chance, folder = self._chance, self._rig.cache_dir
        harmed = [path for path in block_files(folder) if chance.random() < DAMAGED_SHARE]
        if to_catalogue:
            harmed.append(chance.choice(catalogue_files(folder)))
        for path in harmed:
            damage(path, chance.choice(list(DAMAGES)))
        self.counts.damaged_files += len(harmed)
        self._put(dict(chance.sample(list(self._live.items()), 6)))

    def _put(self, sizes: dict[str, int]) -> None:
        contents = {key: Synthetic(size, next(self._seeds)) for key, size in sizes.items()}
        self._rig.bucket.put_synthetic(contents)
        for (key, content), store in itertools.product(contents.items(), STORES):
            self._contents[self._rig.bucket.url(key, store)] = content

    def _read_until(self, address: str, killed: threading.Event, seed: float) -> None:
        with Client(address, reconnect_timeout=0) as client:
            chance = random.Random(seed)
            while not killed.is_set():
                try:
                    self._read_some(client, chance)
                except CacheProxyError as error:
                    if not killed.is_set():
                        print(f"a read failed: {error!r}", file=sys.stderr)
                        with self._counting:
                            self.counts.failed += 1

    def _read_some(self, client: Client, chance: random.Random) -> None:
        urls = chance.sample(list(self._contents), 8)
        if chance.random() < 0.3:
            for url, body in client.stream(urls):
                self._check(url, 0, body)
        else:
            for url in urls:
                start = chance.choice([0, chance.randrange(self._contents[url].size)])
                self._check(url, start, client.read(url, start or None))

    def _check(self, url: str, start: int, body: bytes) -> None:
        content = self._contents[url]
        is_right = start + len(body) == content.size and content.matches(body, start)
        with self._counting:
            self.counts.reads += 1
            self.counts.wrong += not is_right

    def _note_metrics(self, daemon: DaemonProcess) -> None:
        metrics = daemon.metrics()
        self.counts.damaged_blocks += int(metrics.total("cacheproxy_damaged_blocks_total"))
        self.counts.reads_from_disk += metrics.reads()["hit"]


def run(rounds: int, longest_round_s: float = 1.2, seed: int = 0) -> Counts:
    chance = random.Random(seed)
    with simulated_rig("s3", Behaviour(latency_s=0.002)) as rig:
        trial = Trial(rig, seed)
        trial.read_everything()
        for number in range(1, rounds + 1):
            trial.do_harm(to_catalogue=number % ROUNDS_TO_DAMAGE_THE_CATALOGUE == 0)
            trial.crash(longest_round_s * chance.uniform(0.1, 1))
        trial.read_everything()
        return trial.counts


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    counts = run(args.rounds, seed=args.seed)
    figures = [
        Figure("reads checked", counts.reads),
        Figure("reads served from the disk", counts.reads_from_disk, "", at_least(1)),
        Figure("files damaged", counts.damaged_files),
        Figure("damaged blocks that the daemon caught", counts.damaged_blocks, "", at_least(1)),
        Figure("reads with a wrong byte", counts.wrong, "", at_most(0)),
        Figure("reads that failed before a kill", counts.failed, "", at_most(0)),
    ]
    return report(f"{args.rounds} rounds of kill -9 under load", figures, as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
