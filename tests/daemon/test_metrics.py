import re
import subprocess
from pathlib import Path

import pytest

from cacheproxy._daemon.server.native.metrics import readings
from tests.support.programs import require_program

PAGE = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text(encoding="utf-8")


@pytest.fixture
def used(bucket, daemon):
    """A daemon that has seen a miss, a hit, a failure and a prefetch."""
    bucket.put("private-key", bytes(100))
    bucket.put("ahead", bytes(7))
    for key in ("private-key", "private-key", "private-absent"):
        daemon.get(f"/s3/data/{key}")
        daemon.settle()
    manifest = {"urls": ["gs://data/ahead"], "job": "private-job", "id": "m"}
    daemon.request("POST", "/v1/manifests", manifest)
    daemon.get("/v1/manifests/m?wait=30")
    return daemon


def test_the_figures_are_what_happened(used):
    metrics = used.metrics()
    assert metrics.reads() == {"hit": 1, "prefetched": 0, "waited": 0, "miss": 1}
    for name, labels, value in [
        ("read_bytes_total", {}, 200),
        ("read_errors_total", {"code": "not_found"}, 1),
        ("origin_requests_total", {"store": "s3", "operation": "get"}, 2),
        ("origin_fetched_bytes_total", {"store": "s3"}, 100),
        ("origin_latency_seconds_bucket", {"store": "gs", "le": "+Inf"}, 1),
        ("cache_objects", {}, 2),
        ("cache_capacity_bytes", {}, 10**9),
        ("disk_healthy", {}, 1),
        ("manifests", {"state": "done"}, 1),
        ("prefetch_lead_objects", {}, 1),
    ]:
        assert metrics.total(f"cacheproxy_{name}", **labels) == value, name
    assert metrics.total("cacheproxy_read_wait_seconds_sum") > 0
    assert metrics.total("cacheproxy_waiting_seconds_total") > 0
    assert 7 <= metrics.total("cacheproxy_prefetch_lead_bytes") < 2**16
    assert metrics.total("process_resident_memory_bytes") > 0


def test_the_status_agrees(used):
    status = used.status()
    assert status["reads"] == used.metrics().reads()
    assert status["addresses"] == {"http": used.url}
    assert status["origins"]["gs"]["fetched_bytes"] == 7
    assert [job["job"] for job in status["jobs"]] == ["private-job"]
    used.restart()
    assert used.status()["instance"] != status["instance"]


def test_promtool_finds_nothing_and_no_label_holds_a_name(used):
    promtool = require_program("promtool", "run scripts/programs promtool")
    text = used.get("/metrics").body
    checked = subprocess.run([promtool, "check", "metrics"], input=text, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")
    assert b"private" not in text


def test_the_page_lists_every_metric_and_no_other(daemon):
    metrics = daemon.call(readings, daemon.context)
    rows = re.findall(r"^\| `(cacheproxy_\w+)` \| (\w+) \| (.*?) \| (.*) \|$", PAGE, re.MULTILINE)
    assert rows == [(m.name, m.type, ", ".join(m.labels), m.help) for m in metrics]
    named = {name.removesuffix("_sum") for name in re.findall(r"cacheproxy_\w+", PAGE)}
    assert named == {metric.name for metric in metrics}
