"""Datasets that read through the client or fsspec themselves."""

import contextlib
import copy
import random
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import datasets
import fsspec
import pytest
import torch
from torch.utils import data

from cacheproxy.torch import DataLoader, NoManifestWarning, ObjectDataset, prefetched

pytestmark = pytest.mark.filterwarnings("error::cacheproxy.torch.NoManifestWarning")


class Own(data.Dataset):
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.load(index)


def shuffled(dataset, **options) -> list[int]:
    return torch.cat(list(data.DataLoader(dataset, 4, shuffle=True, **options))).tolist()


def read_into(client, url):
    buffer = bytearray(8)
    return buffer[: client.readinto(url, buffer)]


def read_copy(client, url):
    with client.local_path(url) as path:
        return Path(path).read_bytes()


def read_by_fsspec(client, url):
    with fsspec.open(url.replace("s3://", "cacheproxy://s3/")) as file:
        return file.read()


WAYS = {
    "read": lambda client, url: client.read(url),
    "readinto": read_into,
    "read_many": lambda client, url: client.read_many([url])[0],
    "open": lambda client, url: client.open(url, "r").read(),
    "after a check": lambda client, url: client.exists(url) and client.read(url),
    "local_path": read_copy,
    "fsspec": read_by_fsspec,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_dry_run_finds_each_way_of_reading(urls, client, bucket, posted, way):
    dataset = Own(lambda index: int(WAYS[way](client, urls[index])))
    assert prefetched(dataset) is dataset
    assert posted == [shuffled(dataset)]
    assert sorted(posted[0]) == list(range(40))


def test_sample_urls_may_use_fsspec_s_spelling_and_the_dataset_s_own_daemon(
    urls, start_daemon, daemon, posted
):
    class Named(Own):
        def __init__(self, proxy):
            self.files = fsspec.filesystem("cacheproxy", proxy=proxy)

        def __getitem__(self, index):
            return int(self.files.cat_file(self.sample_urls(index)))

        def sample_urls(self, index):
            return f"{'cacheproxy://' * (index % 2)}s3/data/n/{index}"

    other = start_daemon()
    loader = DataLoader(Named(other.url), 4, shuffle=True, num_workers=1)
    assert posted == [torch.cat(list(loader)).tolist()]
    assert (len(other.status()["jobs"]), daemon.status()["jobs"]) == (1, [])


def test_a_dry_run_sees_through_wrappers_and_finds_pairs_and_ranges(urls, client):
    ours, read = ObjectDataset(urls), client.read
    pairs = Own(lambda index: int(ours[index] + read(urls[39], 0, 1)))
    loader = DataLoader(prefetched(data.Subset(pairs, [7, 2])), 2)
    assert next(iter(loader)).tolist() == [73, 23]
    assert loader.job.wait().total == 4


@pytest.mark.parametrize("retry", ["bounded", "endless", "bare", "recursive"])
def test_the_retries_that_empty_bodies_cause_are_not_posted(urls, client, posted, retry):
    caught = BaseException if retry == "bare" else ValueError

    def load(index):
        for _ in range(50) if retry == "bounded" else iter(int, 1):
            try:
                return int(client.read(urls[index]))
            except caught:
                time.sleep(60)
                index = random.randrange(40)
                if retry == "recursive":
                    return load(index)
        raise RuntimeError("no good sample")

    assert posted == [shuffled(prefetched(Own(load)))]


def test_a_dry_run_has_no_effects(urls, client, bucket, posted, tmp_path):
    (folder := tmp_path / "effects").mkdir()
    (folder / "kept").write_text("kept")
    sqlite3.connect(folder / "bad.db").execute("create table bad (n)").connection.close()
    log = (folder / "log").open("ab", buffering=0)
    effects = [
        lambda: (folder / "bad").write_text("bad"),
        lambda: log.write(b"bad"),
        (folder / "kept").unlink,
        lambda: sqlite3.connect(folder / "bad.db", isolation_level=None).execute(
            "insert into bad values (1)"
        ),
        lambda: subprocess.run(["rm", folder / "kept"], check=True),
        lambda: client.evict("s3://data/"),
    ]

    def load(index):
        try:
            return int(client.read(urls[index]))
        except ValueError:
            with contextlib.suppress(Exception):
                effects[index % len(effects)]()

    client.read(urls[0])
    before = {name: (folder / name).read_bytes() for name in ("kept", "log", "bad.db")}
    with log:
        assert posted == [shuffled(prefetched(Own(load)))]
    assert {name: (folder / name).read_bytes() for name in before} == before
    assert not (folder / "bad").exists()
    assert bucket.counts().most_gets_of_one_object == 1


def test_a_dry_run_on_local_files_needs_no_daemon_but_finds_a_bucket_among_them(
    urls, client, posted, monkeypatch
):
    mixed = Own(lambda index: index if index < 35 else int(client.read(urls[index])))
    assert torch.cat(list(DataLoader(prefetched(mixed), 4))).tolist() == list(range(40))
    monkeypatch.setenv("CACHEPROXY_URL", "unix:///absent")
    assert sorted(shuffled(prefetched(list(range(40))))) == list(range(40))
    assert posted == [[35, 36, 37, 38, 39]]


def test_a_dry_run_that_cannot_be_made_says_why(urls, client, tmp_path):
    def load(index):
        (tmp_path / "last").write_text(str(index))
        return int(client.read(urls[index]))

    for options, cause in [({}, "fails before any read.*open"), ({"lookahead": 8}, "lookahead=")]:
        with pytest.warns(NoManifestWarning, match=cause):
            read = torch.cat(list(DataLoader(prefetched(Own(load)), 4, **options)))
        assert read.tolist() == list(range(40))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_image_column_of_hugging_face_datasets_is_prefetched(root, photos, daemon, workers):
    def pixels(paths):
        table = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
        table = table.with_transform(lambda rows: {"pixels": [i.tobytes() for i in rows["image"]]})
        torch.manual_seed(0)
        loader = DataLoader(prefetched(table), 4, shuffle=True, num_workers=workers)
        return list(loader), loader

    paths = sorted(map(str, photos.rglob("*.jpg")))
    batches, loader = pixels(
        [it.replace(str(photos), "cacheproxy://gs/data/train") for it in paths]
    )
    assert batches == pixels(paths)[0]
    status = loader.job.wait()
    assert (status.total, status.ready) == (24, 24)


def test_indexing_with_no_loader_warns_once_but_not_for_a_few_looks(urls):
    dataset = ObjectDataset(urls, int)
    assert [dataset[index] for index in range(8)] == list(range(8))
    with pytest.warns(NoManifestWarning, match="DataLoader") as caught:
        assert [dataset[index % 40] for index in range(80)] == 2 * list(range(40))
    assert len(caught) == 1


@pytest.mark.parametrize("cause", ["hidden", "half known", "wrong names", "no names", "copied"])
def test_reads_that_no_manifest_names_get_one_warning_whatever_the_cause(urls, client, cause):
    class Named(Own):
        def sample_urls(self, index):
            return urls[0] if cause == "wrong names" else {}[index]

    def load(index):
        return int(client.read(urls[1 + index % 39]))

    ours = ObjectDataset(urls, int)
    earlier = DataLoader(data.Subset(ours, [0]))
    assert list(earlier) == [0]
    if cause == "copied":
        dataset = copy.copy(prefetched(Own(lambda index: int(client.read(urls[0])))))
        dataset.load = load
    else:
        dataset = {
            "hidden": Own(lambda index: ours[1 + index % 39]),
            "half known": data.Subset(ours, [0]) + Own(load),
        }.get(cause, Named(load))
    with pytest.warns(NoManifestWarning, match="no manifest names") as caught:
        assert all(len(shuffled(dataset)) == len(dataset) for _ in range(3))
    assert len(caught) == 1


def test_each_split_of_a_dictionary_is_marked(urls, client, posted):
    table = datasets.Dataset.from_dict({"url": urls[:3]})
    splits = datasets.DatasetDict(train=table).with_transform(
        lambda rows: {"n": [int(client.read(url)) for url in rows["url"]]}
    )
    assert next(iter(DataLoader(prefetched(splits)["train"], 3)))["n"].tolist() == posted[0]


def test_a_dataset_with_a_manifest_of_the_user_s_own_gets_no_warning(urls, client):
    with client.prefetch(urls, paced=True):
        assert len(shuffled(Own(lambda index: int(client.read(urls[index]))))) == 40


def test_a_dataset_with_no_cure_gets_one_warning_from_all_its_workers(urls, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, torch, cacheproxy\n"
        "class Mine(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 100\n"
        "    def __getitem__(self, n): return cacheproxy.Client().read(sys.argv[1 + n % 40])\n"
        "loader = torch.utils.data.DataLoader(Mine(), 10, num_workers=2)\n"
        "print([len(list(loader)) for _ in range(3)])\n"
    )
    ran = subprocess.run([sys.executable, script, *urls], capture_output=True, text=True)
    assert ran.stdout == "[10, 10, 10]\n", ran.stderr
    (warning,) = [line for line in ran.stderr.splitlines() if "NoManifestWarning" in line]
    assert all(word in warning for word in ("Mine", "sample_urls", "cacheproxy.torch.prefetched"))
