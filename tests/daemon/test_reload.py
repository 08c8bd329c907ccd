"""SIGHUP, against the real process."""

import http.client
import json
import os
import signal
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from benchmarks.harness.certificate import write_loopback_pem
from cacheproxy import AccessDeniedError, Client, NotFoundError
from cacheproxy._demo.bucket import SimulatedBucket, Synthetic
from cacheproxy._demo.child import Child
from cacheproxy._demo.processes import sealed_environment
from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.support.daemons import HOST, PATIENCE_S, eventually, exchange
from tests.support.tokens import BEARER, TOKEN

NEW_TOKEN = "another-0123456789abcdef"


class Served:
    """A daemon that has all its settings from a file."""

    def __init__(self, folder, endpoint):
        self.file = folder / "cacheproxy.toml"
        self.arguments = ["cacheproxy", "serve", f"--config={self.file}"]
        self.environment = sealed_environment(endpoint)
        self.usual = {
            "cache_dir": str(folder / "cache"),
            "min_free": 0,
            "fill_workers": 0,
            "listen": f"{HOST}:0",
            "s3_listen": "off",
            "gcs_listen": "off",
            "s3_endpoint": endpoint,
            "gcs_endpoint": endpoint,
            "anonymous": True,
        }
        self.cleanup = ExitStack()

    def write(self, tables="", **keys):
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in (self.usual | keys).items()]
        self.file.write_text("".join(lines) + tables)

    def spawn(self):
        self.process = Child("daemon", self.arguments, self.environment)
        self.cleanup.callback(self.process.stop)

    def start(self, tables="", token=None, **keys):
        self.write(tables, **keys)
        self.spawn()
        self.attach(token)
        return self.client

    def attach(self, token=None):
        found = self.process.wait_for_line(r"listening on (https?)://\S+:(\d+)")
        self.port = int(found[2])
        self.url = f"{found[1]}://{HOST}:{self.port}"
        self.client = self.cleanup.enter_context(Client(self.url, token=token))

    def hang_up(self):
        """The outcome, from the status."""
        count = self.client.status()["reload"]["count"]
        os.kill(self.process.pid, signal.SIGHUP)
        return eventually(lambda: (it := self.client.status()["reload"])["count"] > count and it)

    def reload(self, tables="", **keys):
        """The names of what was not applied."""
        self.write(tables, **keys)
        outcome = self.hang_up()
        assert outcome["error"] is None
        return outcome["not_applied"]

    def connect(self):
        return closing(http.client.HTTPConnection(HOST, self.port, timeout=PATIENCE_S))


@pytest.fixture
def served(tmp_path, bucket):
    served = Served(tmp_path, bucket.endpoint)
    with served.cleanup:
        yield served
    assert "Traceback" not in served.process.output()


@pytest.fixture
def other():
    with SimulatedBucket() as other:
        yield other


def table(name, endpoint):
    return f'[buckets."s3://{name}"]\nendpoint = "{endpoint}"\n'


def test_no_read_is_dropped_while_settings_and_origins_change(served, bucket):
    bodies = {f"k{n}": os.urandom(20_000) for n in range(8)} | {"held": os.urandom(3 * BLOCK_BYTES)}
    for key, body in bodies.items():
        bucket.put(key, body)
    served.start()
    done = threading.Event()

    def read_on():
        # With no retries and one connection, so that any hitch shows.
        with served.connect() as connection:
            count = 0
            while not done.is_set():
                key, count = f"k{count % 8}", count + 1
                assert exchange(connection, "GET", f"/s3/data/{key}").body == bodies[key]
        return count

    def read_held():
        with served.connect() as connection:
            return exchange(connection, "GET", "/s3/data/held").body

    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback(done.set)
        gate = stack.enter_context(bucket.hold(key="held", after_bytes=1000))
        readers, held = [pool.submit(read_on) for _ in range(2)], pool.submit(read_held)
        gate.wait()
        for turn in range(1, 7):
            changes = {"ttl": turn % 2, "connect_timeout": turn, "prefetch_requests": turn}
            assert served.reload(allow=["s3://data/"], **changes) == []
    assert held.result() == bodies["held"]
    assert all(reader.result() for reader in readers)
    assert served.client.status()["origins"]["s3"]["concurrency_limit"] == 6


def test_withdrawn_access_ends_hits_writes_and_listings_and_new_access_begins(served, bucket):
    urls = [bucket.url(bucket.put(f"a/{n}", b"a").key) for n in range(10)]
    bucket.put("b/0", b"b")
    client = served.start(allow=["s3://data/a/"], allow_write=["s3://data/a/"])
    assert client.prefetch(urls).wait().complete
    with served.connect() as connection:
        assert [exchange(connection, "GET", "/s3/data/a/0").status for _ in "123"] == [200] * 3
        served.reload(allow=["s3://data/b/"], allow_write=["s3://data/b/"])
        assert exchange(connection, "GET", "/s3/data/a/0").status == 403
    for refused in (
        lambda: client.read_many(urls),
        lambda: list(client.stream(urls)),
        lambda: client.list("s3://data/a/"),
        lambda: client.write("s3://data/a/new", b""),
    ):
        with pytest.raises(AccessDeniedError):
            refused()
    client.write("s3://data/b/new", client.read("s3://data/b/0"))
    assert client.status()["access"]["allow"] == ["s3://data/b/"]


@pytest.mark.parametrize(("count", "size"), [(200, 1000), (1, 40 * BLOCK_BYTES)])
def test_withdrawn_access_ends_a_running_prefetch(served, bucket, count, size):
    urls = [bucket.url(bucket.put(f"a/{n}", Synthetic(size, n)).key) for n in range(count)]
    client = served.start(prefetch_requests=2)
    with bucket.hold(op="get", nth=3) as gate:
        job = client.prefetch(urls)
        gate.wait()
        served.reload(prefetch_requests=2, allow=["s3://data/b/"])
    status = job.wait(PATIENCE_S)
    assert {failure.code for failure in status.failures} == {"access_denied"}
    assert status.ready + status.failed == count
    assert bucket.count("get") <= 6


def test_a_new_token_and_new_hosts_hold_on_open_connections_too(
    served, bucket, tmp_path, monkeypatch
):
    bucket.put("k", b"body")
    (token := tmp_path / "token").write_text(TOKEN)
    monkeypatch.setenv("CACHEPROXY_TOKEN_FILE", str(token))
    keys = {"token_file": str(token), "allow_write": ["s3://data/"]}
    served.start(**keys, allow_host=["old.example"])
    writer = Client(served.url)
    old_host, new_token = (
        {**BEARER, "Host": "old.example"},
        {"Authorization": f"Bearer {NEW_TOKEN}"},
    )
    with served.connect() as connection:

        def status(headers):
            return exchange(connection, "GET", "/s3/data/k", None, headers).status

        assert [status(old_host) for _ in range(5)] == [200] * 5
        served.reload(**keys, allow_host=["new.example"])
        assert (status(old_host), status({**BEARER, "Host": "new.example"})) == (403, 200)
        assert [status(BEARER) for _ in range(5)] == [200] * 5
        token.write_text(NEW_TOKEN)
        served.hang_up()
        assert (status(BEARER), status(new_token)) == (401, 200)
    # A client whose token came from the file follows it.
    assert served.client.read("s3://data/k") == b"body"
    assert writer.write("s3://data/long", bytes(8 * 2**20)).size == 8 * 2**20
    with pytest.raises(AccessDeniedError):
        Client(served.url, token=TOKEN).read("s3://data/k")


def test_a_certificate_at_another_path_is_served_and_tls_stays_on(served, tmp_path, monkeypatch):
    old, new = (write_loopback_pem(tmp_path / name) for name in ("old.pem", "new.pem"))
    monkeypatch.setenv("CACHEPROXY_CA_FILE", str(old))
    served.start(tls_cert=str(old))
    # Its client's connection outlasts each reload.
    assert served.reload(tls_cert=str(new)) == []
    assert served.reload() == ["tls-cert"]
    assert ssl.get_server_certificate((HOST, served.port)) in new.read_text()


def test_a_bad_file_changes_nothing_and_the_check_finds_it(served, bucket, tmp_path):
    bucket.put("k", b"body")
    client = served.start(allow=["s3://data/"])
    narrower = {"allow": ["s3://elsewhere/"]}
    for spoil, cause in [
        (lambda: served.write("[[", **narrower), "not valid TOML"),
        (lambda: served.write(**narrower, tll=1), "did you mean ttl"),
        (lambda: served.write(**narrower, token_file="absent"), "token_file"),
        (lambda: served.write(**narrower, tls_cert="absent"), "cannot use the certificate"),
        (lambda: served.write('[buckets."s3://x"]\nprofile = "absent"', **narrower), "profile"),
        (served.file.unlink, "cannot read it"),
        (lambda: served.file.symlink_to(os.devnull), "not a file"),
    ]:
        spoil()
        assert cause in served.hang_up()["error"]
        served.process.wait_for_line(f"ERROR keeping the old settings: .*{cause}")
        assert client.read("s3://data/k") == b"body"
        assert client.status()["access"]["allow"] == ["s3://data/"]
    served.file.unlink()
    for keys, code in [({}, 0), ({"tls_cert": "absent"}, 1)]:
        served.write(**keys)
        command = [sys.executable, "-m", *served.arguments, "--check"]
        assert subprocess.run(command, capture_output=True, timeout=PATIENCE_S).returncode == code
    assert served.reload() == []


def test_what_needs_a_restart_is_named_and_the_rest_applies(served, tmp_path):
    client = served.start()
    keys = {"listen": f"{HOST}:1", "cache_dir": str(tmp_path / "new"), "eviction": "lru"}
    for _ in range(2):
        assert served.reload(**keys, cache_size="50MB") == ["cache-dir", "eviction", "listen"]
    served.process.wait_for_line("INFO reloaded, and changed cache-size\n")
    served.process.wait_for_line("WARNING only a restart can change cache-dir, eviction, listen")
    assert client.status()["cache"]["capacity_bytes"] == 50_000_000
    assert not (tmp_path / "new").exists()

    served.reload(log_level="warning", log_format="json", eviction="lru")
    served.process.wait_for_line('"message": "only a restart can change eviction"')
    assert served.process.output().count("reloaded, and changed") == 2


def test_limits_and_freshness_apply_to_what_is_cached(served, bucket):
    urls = [bucket.url(bucket.put(f"k{n}", Synthetic(10**6, n)).key) for n in range(20)]
    client = served.start(immutable=["s3://data/"])
    assert client.prefetch(urls).wait().complete
    bucket.put("k0", b"replaced")
    assert len(client.read(urls[0])) == 10**6
    served.reload(ttl=0)
    assert client.read(urls[0]) == b"replaced"
    served.reload(max_blocks=10)
    eventually(lambda: client.status()["cache"]["blocks"] == 10)


def test_only_an_unused_bucket_gets_another_endpoint(served, bucket, other):
    bucket.put("k", b"first")
    for name in ("data", "lab"):
        other.put("k", b"second", bucket=name)
    keys = {"immutable": ["s3://data/", "s3://lab/"]}
    client = served.start(**keys)
    assert client.prefetch(["s3://data/k"]).wait().complete
    with pytest.raises(NotFoundError):
        client.read("s3://lab/k")
    tables = table("data", other.endpoint) + table("lab", other.endpoint)
    assert served.reload(tables, **keys) == ["the endpoint of s3://data"]
    assert client.prefetch(["s3://lab/k"]).wait().complete
    assert client.read("s3://lab/k") == b"second"
    assert client.read("s3://data/k", fresh=True) == b"first"
    assert list(client.status()["access"]["buckets"]) == ["s3://lab"]

    # The store cannot move, so the bucket would come from the first server without its table.
    bucket.put("k", b"first", bucket="lab")
    assert "the endpoint of s3://lab" in served.reload(s3_endpoint=other.endpoint, **keys)
    assert client.read("s3://lab/k", fresh=True) == b"second"

    # What was cached after the reload is known by its own endpoint, and counts as a use.
    served.process.stop()
    other.reset_counts()
    client = served.start(table("lab", other.endpoint), **keys)
    assert served.reload(**keys) == ["the endpoint of s3://lab"]
    assert (client.read("s3://lab/k"), other.count()) == (b"second", 0)


def test_fill_workers_outlive_the_signal_and_get_the_new_settings(served, bucket, other):
    def agents_of_a_prefetch(server, name, folder):
        keys = [server.put(f"{folder}/{n}", bytes(5000), bucket=name).key for n in range(60)]
        job.extend(f"s3://{name}/{key}" for key in keys)
        assert job.wait(PATIENCE_S).complete
        return {call.headers["User-Agent"] for call in server.log if call.key in keys}

    served.usual["fill_workers"] = 1
    client = served.start()
    job = client.prefetch([bucket.url(bucket.put("first", bytes(5000)).key)])
    job.wait()
    own, folders = {bucket.log[0].headers["User-Agent"]}, map(str, range(10**6))
    of_the_worker = eventually(lambda: agents_of_a_prefetch(bucket, "data", next(folders)) - own)
    [worker] = psutil.Process(served.process.pid).children()
    worker.send_signal(signal.SIGHUP)
    assert served.reload(table("lab", other.endpoint)) == []
    assert of_the_worker <= agents_of_a_prefetch(other, "lab", "new")
    assert psutil.Process(served.process.pid).children() == [worker]


def test_a_signal_during_the_start_is_a_reload_after_it(served, tmp_path):
    # The start waits for its token, long before the daemon has a loop.
    os.mkfifo(token := tmp_path / "token")
    served.write(token_file=str(token))
    served.spawn()
    with token.open("w") as pipe:
        served.write(allow=["s3://data/late/"])
        os.kill(served.process.pid, signal.SIGHUP)
        pipe.write(TOKEN)
    served.attach(TOKEN)
    eventually(lambda: served.client.status()["access"]["allow"] == ["s3://data/late/"])
