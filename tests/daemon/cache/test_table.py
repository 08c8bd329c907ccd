"""The index's columns, against a dict."""

import random

import pytest

from cacheproxy._daemon.blocks import StoredFile
from cacheproxy._daemon.cache import table as table_module
from cacheproxy._daemon.cache.names import Names
from cacheproxy._daemon.cache.table import Table
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.store.rows import SHARDS, digest_of

NAMES = Names({"s3": "https://here", "gs": "https://there"})


def info(number, padding=0):
    return ObjectInfo(number, f"v{number}", '"e"', 1e9, (), (("x-amz-meta-a", "x" * padding),))


def contents(table):
    names = [name for slots in table.turns() for name in table.names_under("", slots)]
    return {name: table.info(table.find(name).slot) for name in names}


@pytest.mark.parametrize("digest", [digest_of, lambda url: digest_of(url) & 0x0100_0003])
def test_it_holds_what_a_dict_would_also_when_digests_collide(digest, monkeypatch):
    monkeypatch.setattr(table_module, "digest_of", digest)
    monkeypatch.setattr(table_module, "_LEAST_GARBAGE_BYTES", 0)
    monkeypatch.setattr(table_module, "_MOST_FOUND", 16)
    draw, table, model = random.Random(0), Table(NAMES.affixes_in, 1), {}
    urls = [
        f"s3://data/{folder}{n}é{end}"
        for folder in ("", "a/", "a/b/", "ab/")
        for n in range(10)
        for end in ("", ".jpg", ".", ".7z")
    ]
    urls += [
        "s3://data/a/",
        "s3://data/.jpg",
        "s3://data/a.jpg/b",
        NAMES.name_of("0" * 16, urls[0]),
    ]
    for number in range(1, 2000):
        url, new = draw.choice(urls), info(number, draw.choice([0, 0, 300]))
        if not (block := table.find(url)):
            table.add_small(StoredFile(number, url, number), 1.0, NAMES.pack(url, new))
            model[url] = new
        elif number % 3:
            table.remove(table.block(block.slot))
            del model[url]
        else:
            model[url] = info(model[url].size, number % 7)
            table.describe(block.slot, NAMES.pack(url, model[url]))
    assert contents(table) == model
    under = [name for slots in table.turns() for name in table.names_under("s3://data/a/1", slots)]
    assert sorted(under) == sorted(url for url in model if url.startswith("s3://data/a/1"))

    loaded = Table(NAMES.affixes_in, 1)
    for shard in range(SHARDS):
        rows = list(map(table.row, table.slots(shard, 0)))
        for some in filter(None, (rows[:1], rows[1:])):
            loaded.load(shard, 0, some)
    assert contents(loaded) == model


def test_more_folders_than_two_bytes_can_number():
    table, urls = Table(NAMES.affixes_in, 1), [f"s3://data/{n}/k" for n in range(66_000)]
    for number, url in enumerate(urls, 1):
        table.add_small(StoredFile(number, url, 1), 1.0, NAMES.pack(url, info(1)))
    assert [table.name(table.find(url).slot) for url in urls[::5000] + urls[-1:]] == urls[
        ::5000
    ] + urls[-1:]
