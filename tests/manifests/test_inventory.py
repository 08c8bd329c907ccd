import gzip
import json
from urllib.parse import quote_plus

import pytest

from cacheproxy import InvalidRequestError, NotFoundError
from cacheproxy._manifests import parse_manifest, read_manifest
from tests.manifests.test_parquet import parquet_of

# A key, whether this is its latest version, and whether that is a delete marker.
VERSIONS = [
    ("set/images", True, False),
    ("set/a/", True, False),
    ("set/a/é 1+1.jpg", True, False),
    ("set/a/é 1+1.jpg", False, False),
    ("set/gone.jpg", True, True),
    ("set/gone.jpg", False, False),
    ("set/100%25.jpg", True, False),
]
KEYS = ["images", "a/é 1+1.jpg", "100%25.jpg"]
URLS = [f"s3://data/set/{key}" for key in KEYS]
TIME = "2025-01-02T03:04:05.000Z"


def as_csv(versions) -> bytes:
    rows = (
        ["data", quote_plus(key, "/"), "v", str(latest).lower(), str(gone).lower(), "", TIME]
        for key, latest, gone in versions
    )
    return gzip.compress("".join('"' + '","'.join(row) + '"\n' for row in rows).encode())


def as_parquet(versions) -> bytes:
    keys, latest, gone = map(list, zip(*versions, strict=True))
    buckets = ["data"] * len(keys)
    return parquet_of(
        {"bucket": buckets, "key": keys, "is_latest": latest, "is_delete_marker": gone}
    )


def manifest_of(kind, keys) -> bytes:
    fields = {
        "sourceBucket": "data",
        "destinationBucket": "arn:aws:s3:::data",
        "fileFormat": kind,
        "fileSchema": "Bucket, Key, VersionId, IsLatest, IsDeleteMarker, Size, LastModifiedDate",
        "files": [{"key": key} for key in keys],
    }
    return json.dumps(fields).encode()


@pytest.mark.parametrize("write", [as_csv, as_parquet])
@pytest.mark.parametrize("name", ["list", "s3://reports/data/daily/data/list"])
def test_a_list_gives_the_current_objects_and_notes_the_other_rows(write, name):
    file = parse_manifest(write(VERSIONS), name)
    assert file.urls == URLS
    notes = " ".join(file.notes)
    assert all(kind in notes for kind in ("delete markers", "not the latest", "folder markers"))


@pytest.mark.parametrize(
    ("rest", "base", "url"),
    [
        (f',"12","{TIME}"', None, "s3://data//a b"),
        ("", "s3://data/", "s3://data//a b"),
        (f',"12","{TIME}"', "gs://copy/x", "gs://copy/x/a b"),
    ],
)
def test_a_list_of_current_versions(rest, base, url):
    assert parse_manifest(f'"data","%2Fa+b"{rest}\n'.encode(), "list", base=base).urls == [url]


def test_a_table_that_only_looks_like_one_is_read_as_a_table(checked):
    assert checked('"data","a+b.jpg"\n', ["a+b.jpg"]).urls == ["s3://data/set/a+b.jpg"]


@pytest.mark.parametrize(("kind", "write"), [("CSV", as_csv), ("Parquet", as_parquet)])
def test_a_manifest_json_gives_the_rows_of_all_its_lists(checked, bucket, kind, write):
    bucket.put("daily/data/0", write(VERSIONS[:3]))
    bucket.put("daily/data/1", write(VERSIONS[3:]))
    file = checked(manifest_of(kind, ["daily/data/0", "daily/data/1"]), KEYS, base=None)
    assert file.urls == URLS
    assert "unchecked" not in " ".join(file.notes)
    with pytest.raises(NotFoundError, match="daily/data/2"):
        checked(manifest_of(kind, ["daily/data/0", "daily/data/2"]))


def test_a_copy_of_an_inventory_on_disk_needs_no_daemon(tmp_path):
    for folder in ("data", "today"):
        (tmp_path / folder).mkdir()
    (tmp_path / "data/0.csv.gz").write_bytes(as_csv(VERSIONS))
    (tmp_path / "today/manifest.json").write_bytes(manifest_of("CSV", ["daily/data/0.csv.gz"]))
    assert read_manifest(tmp_path / "today/manifest.json").urls == URLS


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (manifest_of("ORC", ["0.orc"]), "'ORC'.*CSV or Parquet"),
        (manifest_of("CSV", []), "lists no objects"),
        (as_csv(VERSIONS[4:6]), "lists no objects.*delete markers"),
    ],
    ids=["orc", "no lists", "all deleted"],
)
def test_an_inventory_that_gives_nothing_is_refused(content, told):
    with pytest.raises(InvalidRequestError, match=told):
        parse_manifest(content, "list")
