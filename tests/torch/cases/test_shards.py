"""The recipes for WebDataset and for datasets in streaming mode."""

import io
import itertools

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import webdataset
from torch.utils import data

from cacheproxy import Client
from examples import shards
from tests.support.daemons import eventually

SHARDS, ROWS = 30, 200


def tar_shard(number: int) -> bytes:
    with webdataset.TarWriter(file := io.BytesIO()) as writer:
        for row in range(10):
            writer.write({"__key__": f"{number}-{row}", "cls": number})
    return file.getvalue()


@pytest.mark.parametrize("workers", [0, 2])
def test_webdataset_gets_its_usual_samples_with_the_next_shards_fetched(
    bucket, client, tmp_path, workers
):
    for number in range(SHARDS):
        (tmp_path / f"{number:02}.tar").write_bytes(tar_shard(number))
        bucket.put(f"{number:02}.tar", tar_shard(number))
    usual = webdataset.DataPipeline(
        webdataset.SimpleShardList(f"{tmp_path}/{{00..29}}.tar", seed=1),
        webdataset.split_by_worker,
        webdataset.tarfile_to_samples(),
    )
    ours = shards.tar_samples(client.list("s3://data/{00..29}.tar"), epoch=1)
    expected = [
        (it["__key__"], it["cls"]) for it in data.DataLoader(usual, None, num_workers=workers)
    ]

    samples = iter(data.DataLoader(ours, None, num_workers=workers))
    first = next(samples)
    eventually(lambda: bucket.counts().objects_got == SHARDS)
    assert [(it["__key__"], it["cls"]) for it in [first, *samples]] == expected
    assert (len(expected), bucket.counts().most_gets_of_one_object) == (10 * SHARDS, 1)


def test_streamed_rows_are_the_usual_ones_and_the_shards_are_posted_in_their_order(
    bucket, client, tmp_path, monkeypatch
):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)
    paths = [tmp_path / f"{number:02}.parquet" for number in range(SHARDS)]
    for number, path in enumerate(paths):
        pyarrow.parquet.write_table(pyarrow.table({"n": [number] * ROWS}), path)
        bucket.put(path.name, path)
    files = list(map(str, paths))
    usual = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    posted, opened = [], []
    prefetch, open_url = Client.prefetch, Client.open
    monkeypatch.setattr(
        Client,
        "prefetch",
        lambda self, urls, **options: (
            posted.extend(urls) or opened.clear() or prefetch(self, urls, **options)
        ),
    )
    monkeypatch.setattr(Client, "open", lambda self, url: opened.append(url) or open_url(self, url))

    rows = shards.parquet_rows(client.list("s3://data/*.parquet"), epoch=3)
    first = next(rows)
    assert len(set(opened)) < SHARDS
    eventually(lambda: bucket.counts().objects_got == SHARDS)
    assert list(itertools.chain([first], rows)) == list(shards.arranged(usual, 3, 1000))
    # Ten shards are read at a time, and opened by threads.
    opened = list(dict.fromkeys(opened))
    assert max(abs(opened.index(url) - place) for place, url in enumerate(posted)) < 10
    assert bucket.counts().most_gets_of_one_object == 1
