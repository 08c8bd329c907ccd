import contextlib
import copy
import io
import os
import pickle
import shutil
from pathlib import Path

import numpy
import pytest
import torch
import torchvision
from torch.utils import data
from torchvision.transforms import ToTensor

from cacheproxy import BucketNotFoundError, Client, DaemonUnavailableError, InvalidRequestError
from cacheproxy.torch import (
    DataLoader,
    DatasetFolder,
    ImageFolder,
    ObjectDataset,
)


def test_classes_order_and_attributes_are_torchvision_s(bucket, client, photos, tmp_path):
    # Key order differs from that of a walk: "-" and "." sort before "/", and files before folders.
    names = ["a/z.jpg", "a/b/1.JPG", "a/b-c/1.png", "a/b/c/1.jpg", "a-b/1.jpg", "a.b/é [1].jpg"]
    for name in [*names, "B/1.jpg", "a/notes.txt", "loose.jpg", "empty/notes.txt"]:
        (tmp_path / "t[1]" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photos / "cat/00000.jpg", tmp_path / "t[1]" / name)
    bucket.put_folder(tmp_path / "t[1]", "t[1]/")
    (tmp_path / "t[1]/bare").mkdir()
    for key in ("t[1]/", "t[1]/a/", "t[1]/bare/", "t[1]2/x/1.jpg"):
        bucket.put(key, b"")

    theirs = torchvision.datasets.ImageFolder(tmp_path / "t[1]", allow_empty=True)
    ours = ImageFolder(Path("s3://data") / "t[1]", allow_empty=True)
    assert isinstance(ours, torchvision.datasets.ImageFolder)
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    expected = [(path.replace(str(tmp_path), "s3://data"), y) for path, y in theirs.samples]
    assert ours.imgs == ours.samples == expected
    assert (ours.targets, ours.extensions) == (theirs.targets, theirs.extensions)
    assert ours[-1][0].tobytes() == theirs[-1][0].tobytes()
    assert "Number of datapoints: 7" in repr(ours)

    ours.save_manifest(tmp_path / "listing.csv")
    bucket.reset_counts()
    again = ImageFolder("s3://data/t[1]/", allow_empty=True, manifest=tmp_path / "listing.csv")
    assert (again.samples, again.classes, bucket.count()) == (ours.samples, ours.classes, 0)

    with pytest.raises(FileNotFoundError, match="'bare', 'empty'"):
        ImageFolder("s3://data/t[1]")
    with pytest.raises(FileNotFoundError, match="no class folders"):
        ImageFolder("s3://data/absent")
    with pytest.raises(InvalidRequestError, match="no class folder under"):
        ImageFolder("s3://data/other", manifest=tmp_path / "listing.csv")


def test_a_loader_gets_a_path_and_decode_gets_bytes(root, photos):
    first = (photos / "astronaut/00000.jpg").read_bytes()
    by_path = ImageFolder(root, loader=torchvision.io.decode_image, target_transform=str)
    assert (by_path[0][0].shape, by_path[0][1]) == ((3, 24, 24), "0")
    for where in (root, photos):
        assert DatasetFolder(where, decode=bytes, extensions=(".jpg",))[0] == (first, 0)
    assert len(ImageFolder(root, is_valid_file=lambda url: url.endswith("1.jpg"))) == 6


def test_a_subclass_keeps_its_own_items_and_a_batch_is_one_request(root, monkeypatch):
    class WithPaths(ImageFolder):
        def __getitem__(self, index):
            return *super().__getitem__(index), self.imgs[index][0]

    batches = []
    read_many = Client.read_many
    monkeypatch.setattr(
        Client,
        "read_many",
        lambda self, urls, **options: batches.append(urls) or read_many(self, urls, **options),
    )
    _, _, paths = next(iter(DataLoader(WithPaths(root, ToTensor()), batch_size=3)))
    assert [list(paths)] == batches == [[f"{root}/astronaut/0000{n}.jpg" for n in range(3)]]


def test_a_local_root_needs_no_daemon(photos):
    dataset = ImageFolder(photos, ToTensor(), client=Client("unix:///absent"))
    assert sum(len(labels) for _, labels in DataLoader(dataset, batch_size=5)) == 24


def test_without_a_daemon_the_error_says_how_to_start_one():
    client = Client("unix:///absent", reconnect_timeout=0)
    with pytest.raises(DaemonUnavailableError, match="cacheproxy serve"):
        ImageFolder("s3://data/train", client=client)
    with pytest.raises(DaemonUnavailableError, match="cacheproxy serve"):
        iter(DataLoader(ObjectDataset(["s3://data/a"], client=client), num_workers=1))


def test_a_manifest_gives_several_objects_and_a_label_for_a_sample(bucket, urls):
    bucket.put("n/index.csv", b"kind;left;right\nodd;/1;/3\neven;/2;/4\n")
    dataset = ObjectDataset.from_manifest(
        "s3://data/n/index.csv", lambda a, b: int(a + b), column=["left", "right"], label="kind"
    )
    assert [part.tolist() for part in next(iter(DataLoader(dataset, 2)))] == [[13, 24], [1, 0]]
    assert dataset.classes == ["even", "odd"]
    assert ObjectDataset([urls[5], urls[6:8]])[1] == (b"6", b"7")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_missing_sample_raises_with_its_url(bucket, urls, workers):
    bucket.delete("n/7")
    batches = iter(DataLoader(ObjectDataset(urls, int), batch_size=4, num_workers=workers))
    with pytest.raises(FileNotFoundError, match="s3://data/n/7"):
        list(batches)
    # To its end, so that no worker lives on with a copy of the bucket's socket.
    assert len(list(batches)) == 8


def test_a_sample_that_cannot_be_decoded_is_named(bucket, root):
    bucket.put("train/astronaut/0.jpg", b"no image")
    with pytest.raises(OSError, match="train/astronaut/0\\.jpg"):
        ImageFolder(root)[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_missing_samples_are_skipped_and_counted_on_request(bucket, urls, workers):
    gone = {1, 4, 5, 6, 7}
    for number in gone:
        bucket.delete(f"n/{number}")
    dataset = copy.deepcopy(ObjectDataset(urls, int, skip_missing=True))
    loader = DataLoader(data.Subset(dataset, range(12)), batch_size=4, num_workers=workers)
    for epoch in (1, 2):
        assert [batch.tolist() for batch in loader] == [[0, 2, 3], [8, 9, 10, 11]]
        assert dataset.skipped == epoch * len(gone)
    assert pickle.loads(pickle.dumps(dataset)).skipped == 10


def test_a_missing_bucket_is_never_skipped(client):
    with pytest.raises(BucketNotFoundError):
        list(DataLoader(ObjectDataset(["s3://absent/a"], skip_missing=True)))


@pytest.mark.parametrize("collate", [None, len])
def test_torch_s_loader_drops_an_empty_batch_unless_its_collate_takes_one(bucket, urls, collate):
    for number in (2, 3):
        bucket.delete(f"n/{number}")
    dataset = ObjectDataset(urls[:6], int, skip_missing=True)
    batches = list(data.DataLoader(dataset, batch_size=2, collate_fn=collate))
    if collate:
        assert batches == [2, 0, 2]
    else:
        assert [batch.tolist() for batch in batches] == [[0, 1], [4, 5]]


@pytest.mark.filterwarnings("error::cacheproxy.torch.NoManifestWarning")
def test_ranges_and_local_paths_are_samples_as_urls_are(bucket, client, tmp_path):
    for name, body in {"shard": b"0123456789", "note": b"abc"}.items():
        bucket.put(name, body)
        (tmp_path / name).write_bytes(body)

    def samples(shard, note):
        ranges = [(shard, 2, 5), [shard, numpy.int64(8), None], (shard, 9, 2**62), (shard, 20, 30)]
        return [*ranges, note, ((shard, 0, 1), note)]

    expected = [b"234", b"89", b"9", b"", b"abc", (b"0", b"abc")]
    remote = ObjectDataset(samples("s3://data/shard", Path("s3://data/note")))
    loader = DataLoader(remote, batch_size=6, collate_fn=list)
    assert (list(loader), loader.job.status().total) == ([expected], 7)

    nowhere = Client("unix:///absent")
    local = ObjectDataset(samples(tmp_path / "shard", str(tmp_path / "note")), client=nowhere)
    loader = DataLoader(local, batch_size=6, collate_fn=list)
    assert (list(loader), loader.job) == ([expected], None)
    mixed = ObjectDataset(samples(tmp_path / "shard", "s3://data/note"))
    assert list(DataLoader(mixed, batch_size=6, collate_fn=list)) == [expected]


def test_a_missing_local_file_raises_or_is_skipped(tmp_path):
    (tmp_path / "1").write_text("1")
    paths = [tmp_path / "0", tmp_path / "1"]
    with pytest.raises(FileNotFoundError, match=str(paths[0])):
        ObjectDataset(paths)[0]
    dataset = ObjectDataset(paths, int, skip_missing=True)
    assert ([it.tolist() for it in DataLoader(dataset, 2)], dataset.skipped) == ([[1]], 1)


def test_an_is_valid_file_that_opens_its_argument_is_told_why_it_fails(root, client, caplog):
    def opens(open_file):
        def is_valid(path):
            with contextlib.suppress(OSError), open_file(path, "rb") as file:
                return file.read(2) == b"\xff\xd8"

        return is_valid

    for is_valid in (opens(open), os.path.getsize):
        with pytest.raises(FileNotFoundError, match="is_valid_file gets a URL"):
            ImageFolder(root, is_valid_file=is_valid)
    assert len(ImageFolder(root, is_valid_file=opens(open), allow_empty=True)) == 0
    assert "is_valid_file gets a URL" in caplog.text
    assert len(ImageFolder(root, is_valid_file=opens(client.open))) == 24


@pytest.mark.parametrize(
    ("samples", "options", "told"),
    [
        ("s3://data/train/", {}, "client.list"),
        (["a.jpg"], {}, "not an object URL"),
        ([("s3://data/a", 3)], {}, "not int"),
        ([("s3://data/a", 5, 5)], {}, "start < end"),
        ([(__file__, -1, None)], {}, "start < end"),
        (["https://example.org/a.jpg"], {}, "not an object URL"),
        (["s3://data/a"], {"targets": [1, 2]}, "2 targets for 1 samples"),
    ],
)
def test_bad_samples_are_refused_at_once(samples, options, told):
    with pytest.raises(InvalidRequestError, match=told):
        ObjectDataset(samples, **options)


def test_a_checkpoint_and_a_listing_are_saved_to_the_bucket(bucket, start_daemon, root):
    client = Client(start_daemon("--allow-write=gs://data/run/").url)
    weights = torch.nn.Linear(600, 600).state_dict()
    with client.open("gs://data/run/model.pt", "wb") as file:
        torch.save(weights, file)
    with client.open("gs://data/run/model.pt") as file:
        assert torch.equal(torch.load(file)["weight"], weights["weight"])
    stored = Client().read("gs://data/run/model.pt")
    assert torch.equal(torch.load(io.BytesIO(stored))["bias"], weights["bias"])

    dataset = ImageFolder(root, client=client)
    dataset.save_manifest("gs://data/run/train.jsonl.gz")
    assert ImageFolder(root, manifest="gs://data/run/train.jsonl.gz").samples == dataset.samples
