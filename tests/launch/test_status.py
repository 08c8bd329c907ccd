import copy
import json
import signal
from dataclasses import replace

import pytest

from cacheproxy import Client
from cacheproxy._cli import main
from cacheproxy._launch.overview import overview
from cacheproxy._launch.running import Running
from tests.support.sites import CACHEPROXY


def test_it_shows_the_cache_the_reads_and_each_job_as_text(bucket, daemon, capsys):
    urls = [bucket.url(bucket.put(str(n), bytes(1000)).key) for n in range(4)]
    with Client(daemon.url) as client:
        client.read(urls[0])
        daemon.settle()
        client.read(urls[0])
        posted = daemon.request("POST", "/v1/manifests", {"urls": urls[1:], "job": "é\u202eb"})
        assert posted.status == 201, posted.body
    assert main(["status", f"--proxy={daemon.url}", "--interval=0.01"]) == 0
    out = capsys.readouterr().out
    assert "2, hit rate 50.0%, 1 kB saved" in out
    assert "none: read-only" in out
    assert "s3       healthy" in out
    assert out.splitlines()[-1].split()[::2][:2] == ["é\\u202eb", "0/3"]

    assert main(["status", f"--proxy={daemon.url}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["reads"]["hit"] == 1


@pytest.mark.parametrize(
    ("waited_s", "errors", "expected"),
    [
        (0.01, {"not_found": 9}, ["trainer  not waiting for data", "s3       healthy"]),
        (1.5, {}, ["trainer  waiting for data 75% of the time"]),
        (0, {"origin_timeout": 3}, ["s3       failing now (3 origin_timeout)"]),
    ],
)
def test_rates_and_verdicts_come_from_the_last_interval(bucket, daemon, waited_s, errors, expected):
    bucket.put("a", b"body")
    daemon.get("/s3/data/a")
    running = Running.at(daemon.url)
    later = copy.deepcopy(running.status)
    later["uptime_s"] += 2
    later["reads"]["prefetched"] += 100
    later["waited_s"] += waited_s
    later["origins"]["s3"]["errors"] = errors
    text = "\n".join(overview(replace(running, status=later), running.status))
    for words in [*expected, "50 reads/s, hit rate 100.0%"]:
        assert words in text


def test_watching_goes_on_through_a_restart_until_ctrl_c(site, served):
    daemon = served()
    with site.popen(*CACHEPROXY, "status", "--watch", "--json", "--interval=0.02") as watch:
        readings = map(json.loads, watch.stdout)
        first = next(readings)["instance"]
        daemon.stop()
        next(reading for reading in readings if "error" in reading)
        daemon.start()
        next(reading for reading in readings if reading.get("instance", first) != first)
        watch.send_signal(signal.SIGINT)
        _, told = watch.communicate()
    assert (watch.returncode, told) == (130, "")


@pytest.mark.parametrize("interval", ["0", "nan", "inf", "soon"])
def test_a_bad_interval_is_bad_usage(interval, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["status", "--watch", f"--interval={interval}"])
    assert "a number of seconds above zero" in capsys.readouterr().err
