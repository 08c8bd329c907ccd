"""A hand-written dataset over paths, in which only the root changes."""

import os

import cv2
import numpy
import pytest
import torch
from PIL import Image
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


def test_torch_maps_a_checkpoint_that_is_then_replaced(start_daemon):
    client = Client(start_daemon("--allow-write=s3://data/").url)
    path, loaded = Path("s3://data/model.pt", client=client), []
    for value in (1, 2):
        with path.open("wb") as file:
            torch.save(torch.full([1000], value), file)
        loaded.append(torch.load(path, mmap=True))
    assert [int(it.sum()) for it in loaded] == [1000, 2000]
