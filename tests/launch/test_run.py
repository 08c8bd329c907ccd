import json
import os
import signal
import sys

import pytest

from cacheproxy._demo.bucket import SimulatedBucket
from tests.support.sites import CACHEPROXY

READ_TWICE = """
import os, sys, urllib.request
for _ in range(2):
    with urllib.request.urlopen(os.environ["AWS_ENDPOINT_URL_S3"] + "/data/a") as answer:
        print(len(answer.read()))
sys.exit(7)
"""

SAVE_ON_SIGTERM = """
import os, signal, sys, urllib.request
def save(*_):
    url = os.environ["AWS_ENDPOINT_URL_S3"] + "/data/ckpt/last"
    urllib.request.urlopen(urllib.request.Request(url, b"weights", method="PUT"))
    sys.exit(3)
signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
sys.stdin.read()
"""


NAME_SIGNALS = """
import signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGWINCH}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGWINCH:
    print(number.name, flush=True)
"""


def test_it_starts_a_daemon_that_serves_the_next_run_and_stays_until_stopped(site, bucket):
    bucket.put("a", bytes(5000))
    first = site.cacheproxy("run", "--", sys.executable, "-c", READ_TWICE)
    assert (first.returncode, first.stdout) == (7, "5000\n5000\n"), first.stderr
    arrival, rules, summary = first.stderr.splitlines()
    assert f"started a daemon at {site.url}" in arrival
    assert "read-only" in rules
    assert "--allow-write" in rules
    assert "2 reads" in summary
    assert "5 kB fetched, waited" in summary

    second = site.cacheproxy("run", "--json", "--ttl=1h", "--", sys.executable, "-c", READ_TWICE)
    arrival, ignored, _, summary = second.stderr.splitlines()
    assert "using the daemon" in arrival
    assert "keeps its own --ttl. Stop it with `cacheproxy stop" in ignored
    figures = json.loads(summary)
    assert (figures["reads"], figures["hit_rate"], figures["saved_bytes"]) == (2, 1, 10_000)
    assert (figures["fetched_bytes"], bucket.count("get")) == (0, 1)

    assert len(site.daemons()) == 1
    assert site.cacheproxy("stop").stdout.startswith("stopped")
    assert not site.daemons()
    assert site.cacheproxy("stop").stdout.startswith("no daemon runs")


def test_a_save_in_a_sigterm_handler_reaches_the_bucket_when_the_whole_group_is_ended(site, bucket):
    command = ["run", "--allow-write=s3://data/ckpt/", "--", sys.executable, "-c", SAVE_ON_SIGTERM]
    with site.popen(*CACHEPROXY, *command, start_new_session=True) as job:
        assert job.stdout.readline() == "ready\n"
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait() == 3, job.stderr.read()
        told = job.stderr.read()
    assert "writes are allowed under s3://data/ckpt/" in told
    assert "read-only" not in told
    assert bucket.get("ckpt/last").content.read(0, 7) == b"weights"

    # The next job did not ask to write, and must not inherit that right unawares.
    refused = site.cacheproxy("run", "--", "echo", "ran")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "its --allow-write is 's3://data/ckpt/', not nothing" in refused.stderr
    assert "cacheproxy stop" in refused.stderr

    # Within the job it is the job's own daemon.
    inner = site.cacheproxy(*command[:3], *CACHEPROXY, "run", "--", "echo", "ran")
    assert (inner.returncode, inner.stdout) == (0, "ran\n"), inner.stderr


def test_the_command_gets_each_signal_once_whether_sent_to_us_or_to_the_group(site, served):
    served()
    command = [*CACHEPROXY, "run", "--", sys.executable, "-c", NAME_SIGNALS]
    with site.popen(*command, start_new_session=True) as job:
        assert job.stdout.readline() == "ready\n"
        for send, number in [
            (os.kill, signal.SIGTERM),
            (os.killpg, signal.SIGINT),
            # Once this has come through us, we are done with the one before.
            (os.kill, signal.SIGUSR1),
            (os.kill, signal.SIGINT),
            (os.kill, signal.SIGHUP),
        ]:
            send(job.pid, number)
            assert job.stdout.readline() == f"{number.name}\n"
        job.send_signal(signal.SIGWINCH)
        assert (job.stdout.read(), job.wait()) == ("", 0)


def test_arguments_input_and_a_death_by_signal_pass_through(site, served):
    served()
    script = 'cat; printf "%s|" "$@"; yes | head -0; kill -9 $$'
    done = site.cacheproxy("run", "sh", "-c", script, "sh", "--", "--json", "a $b", input="in ")
    assert (done.returncode, done.stdout) == (128 + signal.SIGKILL, "in --|--json|a $b|")
    assert "Broken pipe" not in done.stderr
    assert "read nothing through the cache" in done.stderr


def test_the_summary_of_a_warm_up_tells_what_was_fetched(site, served, bucket):
    served()
    bucket.put("a", bytes(5000))
    done = site.cacheproxy("run", "--", *CACHEPROXY, "prefetch", bucket.url("a"))
    assert done.stderr.endswith("5 kB fetched into the cache, and nothing read\n")


def test_the_exit_code_outlasts_the_daemon(site, served):
    daemon = served()
    with site.popen(*CACHEPROXY, "run", "--", "sh", "-c", "echo ready; cat; exit 5") as job:
        assert job.stdout.readline() == "ready\n"
        daemon.stop()
        _, told = job.communicate("")
    assert (job.returncode, "no summary" in told) == (5, True)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--"], 2, "say what to run"),
        (["--", "no-such-program"], 127, "there is no command 'no-such-program'"),
        (["--allow-write=bucket", "--", "true"], 2, "--allow-write cannot be 'bucket'"),
        (["--cache-dir=/dev/null/cache", "--", "true"], 1, "cannot write to the cache folder"),
    ],
)
def test_a_run_that_cannot_begin_says_why_and_leaves_no_daemon(site, arguments, code, words):
    done = site.cacheproxy("run", *arguments)
    assert (done.returncode, words in done.stderr) == (code, True), done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not site.daemons()


def test_another_server_on_the_port_is_not_taken_for_a_daemon(site, bucket):
    done = site.cacheproxy("run", f"--proxy={bucket.endpoint}", "--", "true")
    assert (done.returncode, "is not a cacheproxy daemon" in done.stderr) == (1, True)


def test_stop_leaves_alone_a_daemon_that_it_did_not_start(site, spawn_daemon):
    daemon = spawn_daemon()
    done = site.cacheproxy("stop", f"--proxy={daemon.url}")
    assert (done.returncode, "the way it was started" in done.stderr) == (1, True)
    assert daemon.status()["pid"] == daemon.pid


def test_a_buckets_table_reaches_the_daemon_and_decides_whether_it_is_reused(site, bucket):
    with SimulatedBucket() as lab:
        lab.put("a", bytes(3))
        config = site.folder / "buckets.toml"
        config.write_text(f'[buckets."s3://data"]\nendpoint = "{lab.endpoint}"\n')
        for arrival in ("started a daemon", "using the daemon"):
            done = site.cacheproxy(
                "run", f"--config={config}", "--", sys.executable, "-c", READ_TWICE
            )
            assert (done.stdout, arrival in done.stderr) == ("3\n3\n", True), done.stderr
    refused = site.cacheproxy("run", "--", "true")
    assert refused.returncode == 1
    assert f"its s3://data origin is {lab.endpoint}, not {bucket.endpoint}" in refused.stderr
