"""Read shards with WebDataset, or with Hugging Face datasets in streaming mode.

    cacheproxy serve &
    python examples/shards.py 's3://bucket/train-{000..099}.tar'
    python examples/shards.py 's3://bucket/train-*.parquet'

Either way the daemon fetches the next shards while one is being read.
"""

import argparse
import io

import datasets
import webdataset
from webdataset.tariterators import group_by_keys, tar_file_expander

import cacheproxy


def open_ahead(shards):
    """A WebDataset stage. It comes after the splits and the shuffle, so it sees the final order."""
    for url, body in cacheproxy.Client().stream(shard["url"] for shard in shards):
        yield {"url": url, "stream": io.BytesIO(body)}


def tar_samples(urls: list[str], epoch: int):
    return webdataset.DataPipeline(
        webdataset.SimpleShardList(urls, seed=epoch),
        webdataset.split_by_node,
        webdataset.split_by_worker,
        open_ahead,
        tar_file_expander,
        group_by_keys,
    )


def arranged(dataset, epoch: int, buffer_size: int):
    """All that decides the order of shards. With several ranks, add split_dataset_by_node."""
    dataset = dataset.shuffle(seed=0, buffer_size=buffer_size)
    dataset.set_epoch(epoch)
    return dataset


def parquet_rows(urls: list[str], epoch: int):
    files = [f"cacheproxy://{url.replace('://', '/')}" for url in urls]
    rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    # datasets does not tell its order. One row for each shard, arranged alike, gives it.
    names = datasets.IterableDataset.from_generator(
        lambda urls: ({"url": url} for url in urls), gen_kwargs={"urls": urls}
    )
    order = [row["url"] for row in arranged(names, epoch, buffer_size=1)]
    with cacheproxy.Client().prefetch(order, paced=True):
        yield from arranged(rows, epoch, buffer_size=1000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    urls = cacheproxy.Client().list(args.shards, strict=True)
    read = parquet_rows if urls[0].endswith(".parquet") else tar_samples
    for epoch in range(args.epochs):
        print(f"epoch {epoch}: {sum(1 for _ in read(urls, epoch))} samples")


if __name__ == "__main__":
    main()
