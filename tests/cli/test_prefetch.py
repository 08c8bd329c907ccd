import gzip
import io
import json
import sys

import pytest

from cacheproxy import ManifestStatus
from cacheproxy._cli import main
from cacheproxy._cli.prefetch_progress import Progress

KEYS = ["set/a/1.jpg", "set/a/2.png", "set/b/3.jpg"]


@pytest.fixture
def prefetch(bucket, daemon, capsys):
    for key in [*KEYS, "other/4.jpg"]:
        bucket.put(key, bytes(1000))
    bucket.put("set/a/", b"")

    def run(*arguments):
        code = main(["prefetch", *map(str, arguments), "--proxy", daemon.url])
        return code, *capsys.readouterr()

    return run


def test_a_prefix_is_fetched_once_and_then_served_from_the_cache(prefetch, bucket, daemon, store):
    code, out, err = prefetch(f"{store}://data/set/", f"{store}://data/set/a/*")
    assert (code, err) == (0, "")
    assert out.startswith("3 of 3 objects cached (3kB); fetched 3 (3kB)")
    for key in KEYS:
        assert daemon.get(f"/{store}/data/{key}").headers["X-Cache"] == "prefetched"

    report = json.loads(prefetch(f"{store}://data/set/", "--json")[1])
    assert (report["complete"], report["ready"], report["fetched_bytes"]) == (True, 3, 0)
    assert bucket.sent_bytes() == 3000
    assert daemon.status()["jobs"] == []


def test_a_dry_run_prints_only_the_urls_in_order(prefetch, bucket):
    rows = "My list\nlabel,img_path\n1,/b/3.jpg\n0,/a/1.jpg\n1,/b/3.jpg\n"
    bucket.put("set/index.csv.gz", gzip.compress(rows.encode("utf-16")))
    code, out, err = prefetch(
        "gs://data/**/*.png", "--manifest", "gs://data/set/index.csv.gz", "--dry-run"
    )
    assert code == 0
    assert out.splitlines() == [f"gs://data/{KEYS[n]}" for n in (1, 2, 0, 2)]
    assert "skipped as a title" in err
    assert not any(bucket.count("get", key) for key in KEYS)


def test_a_dry_run_of_a_local_manifest_needs_no_daemon(capsys, monkeypatch):
    content = b'[{"a": "x.jpg", "b": "two\\nlines.png"}]'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    options = ["--base=s3://b/d", "--column=a", "--column=b", "--dry-run"]
    assert main(["prefetch", "--manifest=-", *options, "--proxy=unix:///absent"]) == 0
    assert capsys.readouterr().out == 's3://b/d/x.jpg\n"s3://b/d/two\\nlines.png"\n'


@pytest.mark.parametrize(
    ("content", "options", "told"),
    [
        (b"id,kind\n1,a\n", ["--column=id"], "--template"),
        (b"a%2F1.jpg\n", [], "--url-decode"),
    ],
)
def test_standard_input_is_checked_and_the_option_that_a_refusal_names_works(
    prefetch, monkeypatch, content, options, told
):
    def run(*options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        return prefetch("--manifest=-", "--base=s3://data/set", "--dry-run", *options)

    code, out, err = run(*options)
    assert (code, out, told in err) == (2, "", True)
    cure = [told, "{kind}/{id}.jpg"] if told == "--template" else [told]
    assert run(*cure) == (0, "s3://data/set/a/1.jpg\n", "")


@pytest.mark.parametrize("option", ["--base", "--separator"])
def test_an_option_that_selects_data_cannot_be_repeated(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["prefetch", "--manifest=absent.csv", option, "a", f"{option}=b"])
    assert f"{option} is given twice" in capsys.readouterr().err


def test_failures_are_named_and_the_rest_is_fetched(prefetch, bucket, tmp_path):
    bucket.inject(403, key=KEYS[1])
    (tmp_path / "list.txt").write_text("\n".join(["gone\x1b[2J.jpg", *KEYS]))
    code, out, err = prefetch("--manifest", tmp_path / "list.txt", "--base", "s3://data")
    assert code == 1
    assert out.startswith("2 of 4 objects cached")
    assert "2 objects failed" in err
    assert "s3://data/gone\\x1b[2J.jpg" in err
    assert f"s3://data/{KEYS[1]}" in err


def test_a_prefix_that_matches_nothing_fails(prefetch):
    code, out, err = prefetch("s3://data/sett/", "s3://data/other/")
    assert (code, out.startswith("1 of 1 object cached")) == (1, True)
    assert "no object matches 's3://data/sett/'" in err


@pytest.mark.parametrize(("count", "size"), [(40, 1_000_000), (1, 40_000_000)])
def test_what_does_not_fit_is_reported(bucket, start_daemon, capsys, count, size):
    for number in range(count):
        bucket.put(f"big/{number}", bytes(size))
    daemon = start_daemon("--cache-size=20MB")
    assert main(["prefetch", "s3://data/big/", "--proxy", daemon.url, "--json"]) == 3
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert report["ready"] + report["does_not_fit"] == count
    assert (report["ready"] < 20, report["failed"], report["complete"]) == (True, 0, False)
    assert "--cache-size" in err


@pytest.mark.parametrize(
    ("arguments", "code", "told"),
    [
        ([], 2, "nothing to prefetch"),
        (["list.csv"], 2, "--manifest"),
        (["s3://data/", "--column=a"], 2, "need --manifest"),
        (["--manifest=absent.csv"], 1, "does not exist"),
        (["--manifest=/"], 2, "directory"),
        (["s3://data/", "--proxy=unix:///absent"], 1, "cacheproxy serve"),
    ],
)
def test_bad_usage_names_the_cure(capsys, arguments, code, told):
    assert main(["prefetch", *arguments]) == code
    assert told in capsys.readouterr().err


@pytest.mark.parametrize("on_terminal", [True, False])
def test_progress_shows_objects_bytes_rate_and_time_left(capsys, monkeypatch, on_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    fields = dict.fromkeys(ManifestStatus.__dataclass_fields__, 0)
    now = 0.0
    progress = Progress(lambda: now)
    for ready in (0, 25):
        counts = {"total": 100, "ready": ready, "ready_bytes": ready * 10**6}
        progress.fetching(ManifestStatus(**fields | counts), 10**8)
        now += 10
    err = capsys.readouterr().err
    assert "25/100 objects  25MB/100MB  2.5MB/s  0:00:30 left" in err
    assert ("[#####  " in err) == ("\x1b" in err) == on_terminal
