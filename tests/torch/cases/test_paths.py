"""A hand-written dataset over paths, in which only the root changes."""

import os

import cv2
import h5py
import numpy
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file
from torch.utils import data

from cacheproxy import Client, Path
from cacheproxy.torch import DataLoader, ImageFolder, ObjectDataset, prefetched

pytestmark = pytest.mark.filterwarnings("error::cacheproxy.torch.NoManifestWarning")

LOADERS = {
    "Pillow": lambda path: numpy.array(Image.open(path)),
    "OpenCV": lambda path: cv2.cvtColor(cv2.imread(os.fspath(path)), cv2.COLOR_BGR2RGB),
    "open": lambda path: numpy.array(Image.open(path.open("rb"))),
    "read_bytes": lambda path: cv2.imdecode(numpy.frombuffer(path.read_bytes(), "u1"), 1),
}


class Photos(data.Dataset):
    def __init__(self, root, load):
        self.paths = sorted(root.glob("*/*.jpg"))
        self.load = load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return int(self.load(path).sum()), path.parent.name, path.stat().st_size


def epoch(dataset, workers=0):
    torch.manual_seed(0)
    loader = DataLoader(dataset, 4, shuffle=True, num_workers=workers, collate_fn=list)
    return list(loader), loader


@pytest.mark.parametrize(("way", "workers"), [*((way, 0) for way in LOADERS), ("Pillow", 2)])
def test_it_gives_the_local_samples_and_is_prefetched(root, photos, bucket, way, workers):
    batches, loader = epoch(prefetched(Photos(Path(root), LOADERS[way])), workers)
    assert batches == epoch(Photos(Path(photos), LOADERS[way]))[0]
    status = loader.job.wait()
    assert (status.total, status.ready, status.read + status.skipped) == (24, 24, 24)
    assert bucket.counts().most_gets_of_one_object == 1


def test_the_job_goes_to_the_paths_own_daemon(root, start_daemon, daemon):
    other = start_daemon()
    _, loader = epoch(prefetched(Photos(Path(root, client=Client(other.url)), LOADERS["Pillow"])))
    assert loader.job.wait().total == 24
    assert (len(other.status()["jobs"]), daemon.status()["jobs"]) == (1, [])


def test_our_datasets_take_paths_as_urls(root, bucket):
    paths = sorted(Path(root).glob("*/*.jpg"))
    datasets = ImageFolder(Path(root)), ObjectDataset(paths)
    assert [it.sample_urls(0) for it in datasets] == [(str(paths[0]),)] * 2
    assert bucket.count("get") == 0


def save_h5(array, path):
    with h5py.File(path, "w") as file:
        file["x"] = array


def video(array, path):
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"FFV1"), 1, array.shape[::-1], False)
    for frame in (255 - array, array):
        writer.write(frame)
    writer.release()


def second_frame(path):
    capture = cv2.VideoCapture(path)
    return lambda: [capture.read()[1] for _ in range(2)][1][:, :, 0]


def lazily(opened, read):
    return lambda: read(opened)


# By suffix: how an array is saved, and how the file is opened to be read later.
FORMATS = {
    "bin": (numpy.ndarray.tofile, lambda path: numpy.memmap(path, mode="r").copy),
    "pt": (
        lambda array, path: torch.save(torch.from_numpy(array), path),
        lambda path: torch.load(path, mmap=True).numpy,
    ),
    "safetensors": (
        lambda array, path: save_file({"x": torch.from_numpy(array)}, path),
        lambda path: lazily(safe_open(path, "pt"), lambda it: it.get_tensor("x").numpy()),
    ),
    "h5": (save_h5, lambda path: lazily(h5py.File(path), lambda it: it["x"][:])),
    "tiff": (
        lambda array, path: Image.fromarray(array).save(path),
        lambda path: lazily(Image.open(path), numpy.array),
    ),
    "bmp": (lambda array, path: cv2.imwrite(path, array), lambda path: cv2.imread(path, 0).copy),
    "avi": (video, second_frame),
}


@pytest.mark.parametrize("side", [64, 2200], ids=["small", "large"])
@pytest.mark.parametrize("suffix", FORMATS)
def test_libraries_read_the_cached_file_while_it_is_replaced_and_evicted(
    bucket, client, daemon, tmp_path, suffix, side
):
    (save, open_file), url = FORMATS[suffix], f"s3://data/k.{suffix}"
    arrays = numpy.random.default_rng(0).integers(0, 256, (2, side, side), "u1")
    readers = []
    for array in arrays:
        save(array.copy(), str(local := tmp_path / f"k.{suffix}"))
        bucket.put(local.name, local.read_bytes())
        with client.local_path(url, shared=True, fresh=True) as path:
            assert any(it.samefile(path) for it in daemon.cache_dir.glob("blocks-v2/??/*"))
            readers.append(open_file(path))
    readers.append(open_file(os.fspath(Path(url))))
    assert client.evict(url).objects == 1
    for array, read in zip([*arrays, arrays[1]], readers, strict=True):
        assert numpy.array_equal(read().reshape(side, side), array)
    assert daemon.metrics().total("cacheproxy_damaged_blocks_total") == 0
