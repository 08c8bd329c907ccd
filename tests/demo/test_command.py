"""``cacheproxy demo``, as a newcomer runs it."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from cacheproxy._cli import main

COMMAND = [sys.executable, "-m", "cacheproxy", "demo"]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The demo's temporary folder, which it must leave empty."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert not list(folder.iterdir())


def demo(*arguments, **env):
    done = subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, env={**os.environ, **env}
    )
    assert done.returncode == 0, done.stderr
    return done


def test_generated_images_are_fetched_once_whatever_the_users_settings(scratch, bucket):
    done = demo(
        *("--json", "--objects=60", "--image-size=5KB", "--latency=2ms"),
        CACHEPROXY_URL=bucket.endpoint,
        CACHEPROXY_ALLOW="s3://another/",
        CACHEPROXY_CONFIG="absent.toml",
        AWS_PROFILE="absent",
        AWS_ENDPOINT_URL=bucket.endpoint,
        HTTP_PROXY=bucket.endpoint,
    )
    report = json.loads(done.stdout)
    assert (report["simulated"], report["objects"], report["latency_s"]) == (True, 60, 0.002)
    direct, cold, warm = (report["epochs"][name] for name in ("direct", "cold", "warm"))
    assert direct["measured_s"] > 60 * 0.001
    assert (sum(cold["reads"].values()), cold["reads"]["hit"]) == (60, 0)
    assert cold["bucket_bytes"] >= report["size_bytes"]
    assert (warm["reads"]["hit"], warm["bucket_requests"], warm["bucket_bytes"]) == (60, 0, 0)
    assert bucket.count() == 0


def test_a_folder_is_served_and_the_report_is_plain_text_in_a_pipe(scratch, tmp_path):
    folder = tmp_path / "[red]photos\x1b[0m"
    (folder / "sub dir").mkdir(parents=True)
    for name in ["a+b.jpg", "100%.jpg", "sub dir/猫#?.jpg", "new\nline", "*"]:
        (folder / name).write_text(name)
    (folder / "empty").touch()
    done = demo(str(folder), "--store=gs", "--latency=1ms", PYTHONIOENCODING="ascii")
    assert "Serving 6 files from" in done.stderr
    assert "[red]photos" in done.stderr
    assert "The GCS bucket is simulated, at 1 ms" in done.stdout
    assert "100.0%" in done.stdout
    assert "All 18 bodies were equal to their originals." in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_leaves_no_process_or_file_behind(scratch, number):
    arguments = ["--objects=20", "--image-size=5KB", "--latency=5s"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        assert any("Start the bucket and daemon" in line for line in process.stderr)
        children = psutil.Process(process.pid).children()
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert (process.returncode, len(children)) == (128 + number, 2)
    assert not any(child.is_running() for child in children)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("absent", "No such file"),
        ("empty", "has no file to serve"),
        ("file", "Not a directory"),
        ("", "write a path"),
        ("s3://bucket/prefix", "cacheproxy serve"),
        ("--objects=0", "--objects"),
        ("--objects=many", "--objects"),
        ("--latency=1h", "--latency"),
        ("--image-size=1GB", "--image-size"),
        ("--image-size=big", "--image-size"),
        ("--objects=100000", "lower --objects"),
    ],
)
def test_bad_input_gets_one_line(argument, cause, tmp_path, monkeypatch, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    assert main(["demo", argument]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
