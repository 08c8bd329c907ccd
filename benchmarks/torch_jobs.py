"""Three training jobs on real JPEGs: through the daemon, on local files and on the bucket directly.

Run it in the ``torch`` environment. The models and loaders are those of ``examples/``.
"""

import contextlib
import functools
import io
import os
import ssl
import statistics
import sys
import time
import urllib.request
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch
import torchvision
from PIL import Image
from torch.utils import data

from benchmarks.harness import (
    Figure,
    Rig,
    WrongBytesError,
    argument_parser,
    at_least,
    at_most,
    realistic_rig,
    report,
)
from cacheproxy import Client
from cacheproxy._demo.bucket import Fault
from cacheproxy.torch import DataLoader, ImageFolder, ObjectDataset
from examples import image_folder, random_pairs, reused_buffers
from tests.support.photos import PHOTOS, make_photo_dataset

SIDE_PX = 256
PAIRS, PAIR_BATCH, PAIR_STEPS = 3000, 32, 200
RESNET_IMAGES, LOADER_IMAGES, STEP_S = 96, 4000, 0.02
LONG_RUN_IMAGES, LONG_RUN_EPOCHS = 768, 30


class Photos:
    """The same files in a folder and in the bucket."""

    def __init__(self, rig: Rig, count: int) -> None:
        self.rig = rig
        self.folder = rig.scratch / "set"
        self.url = rig.bucket.url("set", rig.store)
        per_class = max(1, count // len(PHOTOS))
        images = make_photo_dataset(self.folder / "images", per_class=per_class, side_px=SIDE_PX)
        self.paths = list(images.values())
        self.publish(self.paths)

    def publish(self, paths: list[Path]) -> None:
        self.rig.bucket.put_files({str(it.relative_to(self.rig.scratch)): it for it in paths})

    def url_of(self, path: str | Path) -> str:
        return f"{self.url}/{Path(path).relative_to(self.folder)}"

    def read_directly(self, path: str | Path) -> bytes:
        address = self.url_of(path).replace("s3:/", self.rig.bucket.endpoint, 1)
        with _opener(self.rig.tls_pem).open(address, timeout=120) as response:
            return response.read()


@functools.cache
def _opener(tls_pem: Path) -> urllib.request.OpenerDirector:
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=tls_pem))
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)


class _FilePairs(data.Dataset):
    def __init__(self, pairs: list[tuple[Path, Path]], read: Callable[[Path], bytes]) -> None:
        self._pairs, self._read = pairs, read

    def __getitem__(self, index: int):
        return random_pairs.decode(*map(self._read, self._pairs[index]))


def _timed(batches: Iterable, waits_s: list[float]) -> Iterator:
    """Note how long each batch was waited for."""
    asked = time.perf_counter()
    for batch in batches:
        waits_s.append(time.perf_counter() - asked)
        yield batch
        asked = time.perf_counter()


def pairs(rig: Rig, scale: float) -> Iterator[Figure]:
    photos = Photos(rig, round(PAIRS * scale))
    files = [(path, Path(random_pairs.mask_of(str(path)))) for path in photos.paths]
    for image, mask in files:
        mask.parent.mkdir(parents=True, exist_ok=True)
        Image.open(image).convert("L").point(lambda value: 255 * (value > 100)).save(mask)
    photos.publish([mask for _, mask in files])
    steps = max(2, round(PAIR_STEPS * scale))

    def run(loader_class, dataset, steps: int) -> tuple[list[float], list[float]]:
        loader = loader_class(dataset, PAIR_BATCH, sampler=random_pairs.forever(len(files)))
        waits_s: list[float] = []
        return list(random_pairs.train(_timed(islice(loader, steps), waits_s))), waits_s

    expected, local_s = run(data.DataLoader, _FilePairs(files, Path.read_bytes), steps)
    _, direct_s = run(data.DataLoader, _FilePairs(files, photos.read_directly), 1)
    rig.bucket.set_faults(Fault(kind="hang", rate=0.01))
    with rig.daemon() as daemon:
        urls = [tuple(map(photos.url_of, pair)) for pair in files]
        dataset = ObjectDataset(urls, random_pairs.decode, client=Client(daemon.url))
        losses, waits_s = run(DataLoader, dataset, steps)
    if losses != expected:
        raise WrongBytesError("the losses differ from those on local files")

    name = f"{len(files):,} random pairs, {steps} batches of {PAIR_BATCH}"
    yield Figure(f"{name}: requests that hung", rig.bucket.counts().faults.get("hang", 0))
    yield Figure("pairs: first batch", waits_s[0], "s")
    yield Figure("pairs: longest wait for a later batch", max(waits_s[1:]), "s", at_most(2))
    yield Figure("pairs: median batch", statistics.median(waits_s) * 1000, "ms")
    yield Figure("pairs: median batch, local files", statistics.median(local_s) * 1000, "ms")
    yield Figure("pairs: one batch, directly and with no hang", direct_s[0], "s")


@contextlib.contextmanager
def _one_core(rig: Rig) -> Iterator[None]:
    """Pin this process and its later children to one core. The bucket is far away, on the rest."""
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    ours = {min(cores)}
    for thread in psutil.Process(rig.bucket.pid).threads():
        os.sched_setaffinity(thread.id, cores - ours or cores)
    os.sched_setaffinity(0, ours)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(threads)


def _first_epochs(
    rig: Rig, count: int, epoch: Callable[[Iterable], object], direct_share: float
) -> tuple[float, float, float, bool]:
    """Seconds on local files, through a cold daemon and directly; and whether results agree.

    Each includes the listing, but for the direct one, which reads ``direct_share`` of the epoch.
    Local files are timed before and after, since the machine's speed drifts.
    """
    photos = Photos(rig, count)
    folder, transform = photos.folder / "images", image_folder.augmentation(224)

    def run(loader_class, make_dataset, share: float = 1.0) -> tuple[float, object]:
        torch.manual_seed(0)
        started = time.perf_counter()
        loader = loader_class(make_dataset(), batch_size=4, shuffle=True, num_workers=4)
        steps = max(1, round(len(loader) * share))
        result = epoch(loader if share == 1 else islice(loader, steps))
        return (time.perf_counter() - started) * len(loader) / steps, result

    def local():
        return torchvision.datasets.ImageFolder(folder, transform)

    def direct():
        def load(path: str) -> Image.Image:
            return Image.open(io.BytesIO(photos.read_directly(path))).convert("RGB")

        return torchvision.datasets.ImageFolder(folder, transform, loader=load)

    with _one_core(rig), rig.daemon() as daemon:
        run(data.DataLoader, local, 0.02)
        before_s, expected = run(data.DataLoader, local)
        client = Client(daemon.url)
        cached_s, result = run(
            DataLoader, lambda: ImageFolder(f"{photos.url}/images", transform, client=client)
        )
        after_s, _ = run(data.DataLoader, local)
        direct_s, _ = run(data.DataLoader, direct, direct_share)
    return (before_s + after_s) / 2, cached_s, direct_s, result == expected


def resnet(rig: Rig, scale: float) -> Iterator[Figure]:
    def epoch(loader: Iterable) -> list[float]:
        model = torchvision.models.resnet18(num_classes=len(PHOTOS))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
        return image_folder.train_epoch(model, optimizer, loader)

    count = round(RESNET_IMAGES * scale)
    local_s, cached_s, direct_s, same = _first_epochs(rig, count, epoch, 0.25)
    yield Figure(f"ResNet-18, {count:,} images, one core: epoch on local files", local_s, "s")
    yield Figure("ResNet-18: first epoch, to local files", cached_s / local_s, "x", at_most(1.1))
    yield Figure("ResNet-18: the losses are those on local files", int(same), "", at_least(1))
    yield Figure("ResNet-18: directly, from a quarter", direct_s / local_s, "x")


def loader(rig: Rig, scale: float) -> Iterator[Figure]:
    def epoch(batches: Iterable) -> list[object]:
        seen = []
        for images, labels in batches:
            seen.append((images[:, 0, 0, 0].tolist(), labels.tolist()))
            time.sleep(STEP_S)
        return seen

    count = round(LOADER_IMAGES * scale)
    local_s, cached_s, direct_s, same = _first_epochs(rig, count, epoch, 0.1)
    if not same:
        raise WrongBytesError("the batches differ from those on local files")
    yield Figure(f"20 ms step, {count:,} images, one core: epoch on local files", local_s, "s")
    yield Figure("20 ms step: first epoch, to local files", cached_s / local_s, "x", at_most(1.1))
    yield Figure("20 ms step: directly, from a tenth", direct_s / local_s, "x", at_least(1.1))


def _files_s(paths: list[Path], read: Callable[[Path], bytes] = Path.read_bytes) -> float:
    """The time for a batch of files such as these."""
    started = time.perf_counter()
    for path in paths:
        reused_buffers.decode_into(read(path), None)
    return (time.perf_counter() - started) / len(paths) * reused_buffers.BATCH_SIZE


def long_run(rig: Rig, scale: float) -> Iterator[Figure]:
    photos = Photos(rig, round(LONG_RUN_IMAGES * scale))
    times_s: list[list[float]] = [[] for _ in range(LONG_RUN_EPOCHS)]
    trainer_bytes, daemon_bytes = [0] * LONG_RUN_EPOCHS, [0] * LONG_RUN_EPOCHS
    waits_s: list[float] = []
    to_control: list[list[float]] = [[] for _ in range(LONG_RUN_EPOCHS)]
    # The machine's speed drifts, so each batch is followed by fixed work. That runs in another
    # process, where whatever ages the trainer cannot slow it too.
    with ProcessPoolExecutor(1, get_context("spawn")) as control, rig.daemon() as daemon:
        batches = reused_buffers.batches(Client(daemon.url), f"{photos.url}/", LONG_RUN_EPOCHS)
        for epoch, _ in _timed(batches, waits_s):
            times_s[epoch].append(waits_s[-1])
            control_s = control.submit(_files_s, photos.paths[:32]).result()
            to_control[epoch].append(waits_s[-1] / control_s)
            # Without mapped libraries, whose size would hide any growth.
            memory = psutil.Process().memory_info()
            trainer_bytes[epoch] = memory.rss - memory.shared
            daemon_bytes[epoch] = daemon.rss_bytes()

    def batch_s(epochs: list[list[float]]) -> float:
        return statistics.median(time_s for epoch in epochs for time_s in epoch)

    early_s, late_s, flat = batch_s(times_s[1:6]), batch_s(times_s[-5:]), at_most(1.1)
    name = f"{LONG_RUN_EPOCHS} epochs of {len(photos.paths):,} images"
    yield Figure(f"{name}: batch in epochs 2 to 6", early_s * 1000, "ms")
    yield Figure("long run: batch in the last five epochs, to that", late_s / early_s, "x")
    aged = batch_s(to_control[-5:]) / batch_s(to_control[1:6])
    yield Figure("long run: the same, without the machine's drift", aged, "x", flat)
    for who, sizes in (("trainer", trainer_bytes), ("daemon", daemon_bytes)):
        growth = max(sizes[1:]) - sizes[1]
        yield Figure(f"long run: {who}'s memory, peak to epoch 2", 1 + growth / sizes[1], "x", flat)
        yield Figure(f"long run: {who}'s memory, growth", growth / 1e6, "MB")
    yield Figure("long run: batch, local files", _files_s(photos.paths) * 1e3, "ms")
    direct_s = _files_s(photos.paths[:20], photos.read_directly)
    yield Figure("long run: batch, directly, from 20 images", direct_s, "s")


def main() -> int:
    parts = {"long-run": long_run, "pairs": pairs, "loader": loader, "resnet": resnet}
    parser = argument_parser(__doc__)
    parser.add_argument("--part", choices=parts, action="append", help="only these parts")
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of images")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")

    def figures() -> Iterator[Figure]:
        for name in args.part or parts:
            with realistic_rig() as rig:
                yield from parts[name](rig, args.scale)

    title = f"JPEGs of {SIDE_PX} pixels a side behind TLS at 100 ms"
    return report(title, figures(), as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
