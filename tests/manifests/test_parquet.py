import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cacheproxy
from cacheproxy import InvalidRequestError, LimitExceededError
from cacheproxy._manifests import parse_manifest, source

HOME = "s3://data/set/index"


def parquet_of(columns) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "paths",
    [
        ["a.jpg", " b+c.jpg", "d.jpg"],
        pa.array(["a.jpg", " b+c.jpg", "d.jpg"]).dictionary_encode(),
        [{"bytes": b"\xff", "path": key} for key in ("a.jpg", " b+c.jpg", "d.jpg")],
        [["a.jpg"], [" b+c.jpg"], ["d.jpg"]],
    ],
)
def test_a_parquet_file_gives_its_paths_and_labels(paths):
    taken = pa.array([1, 2, 3], pa.timestamp("ns", "UTC"))
    file = parse_manifest(parquet_of({"taken": taken, "image": paths, "label": [2, 0, 1]}), HOME)
    assert file.urls == [f"s3://data/set/{key}" for key in ("a.jpg", " b+c.jpg", "d.jpg")]
    assert file.labels() == ([2, 0, 1], None)


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (parquet_of({"path": ["a.jpg", "b.jpg", None]}), "row 3.*not a path"),
        (parquet_of({"path": ["a.jpg"]})[:-9], "incomplete Parquet"),
        (parquet_of({"path": pa.array([], pa.string())}), "lists no objects"),
    ],
    ids=["null", "cut", "empty"],
)
def test_a_bad_parquet_file_is_refused(content, told):
    with pytest.raises(InvalidRequestError, match=told):
        parse_manifest(content, HOME)


def test_one_that_unpacks_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(source, "MAX_FILE_BYTES", 10_000)
    with pytest.raises(LimitExceededError, match="split it"):
        parse_manifest(parquet_of({"path": ["a" * 20_000]}), HOME)


def test_a_list_may_begin_with_parquet_s_mark():
    assert parse_manifest(b"PAR1\nPAR1.jpg\n", HOME).urls[1] == "s3://data/set/PAR1.jpg"


def test_only_parquet_needs_more_than_the_standard_library():
    def dry_run(content):
        # -S hides every installed package.
        command = [sys.executable, "-S", "-m", "cacheproxy", "prefetch", "--dry-run"]
        root = Path(cacheproxy.__file__).parents[1]
        return subprocess.run(
            [*command, "--manifest=-"], input=content, cwd=root, capture_output=True
        )

    assert dry_run(b"s3://data/a.jpg").stdout == b"s3://data/a.jpg\n"
    refused = dry_run(parquet_of({"path": ["s3://data/a.jpg"]}))
    assert (refused.returncode, b"cacheproxy[parquet]" in refused.stderr) == (2, True)
