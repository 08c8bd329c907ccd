"""Every route of every port against every guard."""

import re
import stat
from contextlib import closing
from http.client import HTTPConnection

import pytest

from cacheproxy._daemon.app import PORTS
from tests.daemon.server.every_route import ROUTES, Route
from tests.support.daemons import PATIENCE_S, exchange
from tests.support.tokens import BEARER, TOKEN, signed

ALL_PORTS = ("--s3-listen=0", "--gcs-listen=0", "--metrics-listen=0")
READ_IN = ("--allow=s3://data/in/", "--allow=gs://data/in/")
WRITE_IN = ("--allow-write=s3://data/in/", "--allow-write=gs://data/in/")
WRITE_ALL = ("--allow-write=s3://data/", "--allow-write=gs://data/")
INSIDE = {"SOURCE": "in/k", "FOLDER": "in/", "TARGET": "in/t", "BUCKET": "data", "VERSION": "7"}
PRIVATE = b"the bytes outside the prefix"
NO_TOKEN_NEEDED = ("/", "/healthz", "/readyz")


class Rig:
    """A daemon with every port, and a bucket with objects inside and outside ``in/``."""

    def __init__(self, bucket, daemon):
        self.bucket, self.daemon = bucket, daemon
        bucket.put("out/k", PRIVATE)
        bucket.put("k", PRIVATE, bucket="data-private")

    def send(self, route, headers=None, *, secret=None, **words):
        """The answer to one request. Afterwards the bucket's log holds what it caused."""
        for key in ("in/k", "in/t", "out/t"):
            self.bucket.put(key, b"inside")
        if route.target.startswith("/v1/manifests/m"):
            self.daemon.request("DELETE", "/v1/manifests/m", None, BEARER)
            self.daemon.request("POST", "/v1/manifests", {"urls": [], "id": "m"}, BEARER)
        self.daemon.settle()
        self.bucket.reset_counts()

        port, method, target, body, own = route.filled(INSIDE | words)
        root = self.daemon.context.addresses[port]
        headers = own | (headers or {})
        if secret is not None and port == "s3":
            content = body and body.encode()
            target, headers = signed(method, root + target, content, headers, secret=secret)
        elif secret is not None:
            headers["Authorization"] = f"Bearer {secret}"
        with closing(
            HTTPConnection(root.removeprefix("http://"), timeout=PATIENCE_S)
        ) as connection:
            answer = exchange(connection, method, target, body, headers)
        if "/v1/manifests" in target and "urls" in (body or "") and answer.status < 400:
            # Each entry's fate is in the manifest's status.
            answer = self.daemon.get(f"/v1/manifests/{answer.json()['id']}?wait=30", BEARER)
        return answer

    def not_stopped(self, routes, flag, **words):
        """The routes that do not refuse for this flag, or that let the request reach the bucket."""
        faults = []
        for route in routes:
            answer = self.send(route, **words)
            # A batch, a manifest and a batch delete refuse each entry within a 200.
            blamed = re.search(rb"%s(?!-)" % flag.encode(), answer.body)
            refused = answer.status == 403 if route.method == "HEAD" else blamed
            if not refused or PRIVATE in answer.body or self.bucket.log:
                faults.append(f"{route}: {answer.status} {answer.body[:200]} {self.bucket.log}")
        return faults


@pytest.fixture
def rig(bucket, start_daemon):
    return lambda *flags: Rig(bucket, start_daemon(*ALL_PORTS, *flags))


def routes_with(*words):
    return [route for route in ROUTES if route.names(*words)]


def needs_token(route):
    return route.port != "metrics" and route.target not in NO_TOKEN_NEEDED


def test_the_table_has_every_route_of_every_port(daemon):
    fronts = {port.name: daemon.call(port.front, daemon.context) for port in PORTS}
    assert {route.port for route in ROUTES} == set(fronts)

    for port in ("http", "gcs"):
        tried = [(r.method, r.target.partition("?")[0]) for r in ROUTES if r.port == port]
        for template, methods in fronts[port].routes.items():
            pattern = re.compile(re.sub("<[a-z]+>", "[^/]+", template))
            assert set(methods) == {method for method, path in tried if pattern.fullmatch(path)}

    def operation(route):
        kind = "object" if route.target.partition("?")[0].count("/") > 1 else "bucket"
        choices = fronts["s3"].routes[route.method, kind]
        return route.method, kind, next(m for m in choices if all(map(route.names, m)))

    assert {operation(route) for route in ROUTES if route.port == "s3"} == {
        (*key, marks) for key, choices in fronts["s3"].routes.items() for marks in choices
    }


def test_a_request_that_passes_every_guard_is_served_and_cannot_run_as_a_page(rig, token_flag):
    """So the other tests' refusals are the guards' doing."""
    rig = rig(token_flag, *READ_IN, *WRITE_IN, "--peers=auto")
    faults = []
    for route in ROUTES:
        answer = rig.send(route, secret=TOKEN)
        # The bucket knows no such upload, version or operation, and was let say so.
        absent = route.names("UPLOAD", "VERSION") and answer.status in (400, 404)
        absent |= answer.status == 501 and bool(rig.bucket.log)
        is_served = answer.status < 300 or b"BucketAlreadyOwnedByYou" in answer.body
        policy = answer.headers.get("Content-Security-Policy", "")
        if not (is_served or absent) or b"--allow" in answer.body:
            faults.append(f"{route}: {answer.status} {answer.body[:200]}")
        if answer.headers["X-Content-Type-Options"] != "nosniff" or not (
            policy.startswith("default-src 'none'") if route.target == "/" else policy == "sandbox"
        ):
            faults.append(f"{route} could run as a page")
        sent_on = repr([(call.headers, call.query) for call in rig.bucket.log])
        if TOKEN in f"{answer.headers}{answer.body}{sent_on}" or "any-key-id" in sent_on:
            faults.append(f"{route} gives the client's credentials away")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("guard", "headers"),
    [
        ("host", {"Host": "rebound.test:8470"}),
        ("cross_site", {"Origin": "https://other.test"}),
        ("cross_site", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}),
    ],
)
def test_a_foreign_host_or_site_is_refused(rig, guard, headers):
    rig = rig(*WRITE_ALL)
    preflights = [Route(port.name, "OPTIONS", "/data/SOURCE") for port in PORTS]
    for route in ROUTES + preflights:
        answer = rig.send(route, headers)
        assert (answer.status, rig.bucket.log) == (403, []), route
        assert "access-control" not in str(answer.headers).lower()
    refused = rig.daemon.metrics().total("cacheproxy_refused_requests_total", guard=guard)
    assert refused == len(ROUTES + preflights)


def test_each_refusal_on_the_s3_port_has_a_request_id_of_its_own(rig, token_flag):
    rig = rig(token_flag)
    ids = []
    for route in (route for route in ROUTES if route.port == "s3"):
        answer = rig.send(route)
        ids.append(answer.headers["x-amz-request-id"])
        assert route.method == "HEAD" or f"<RequestId>{ids[-1]}<".encode() in answer.body, route
    assert all(ids)
    assert len(set(ids)) == len(ids) > 20


@pytest.mark.parametrize("secret", [None, TOKEN[:-1], TOKEN + "0"])
def test_without_the_token_only_the_probes_the_page_and_the_metrics_port_answer(
    rig, token_flag, secret, caplog
):
    rig = rig(token_flag, *WRITE_ALL)
    for route in ROUTES:
        answer = rig.send(route, secret=secret)
        expected = 200 if not needs_token(route) else 403 if route.port == "s3" else 401
        assert (answer.status, rig.bucket.log) == (expected, []), route
        assert TOKEN[:-1] not in f"{answer.headers}{answer.body}{caplog.text}"


def test_the_metrics_port_serves_no_other_route(rig, token_flag):
    rig = rig(token_flag, *WRITE_ALL)
    own = {route.target for route in ROUTES if route.port == "metrics"}
    for route in ROUTES:
        if route.target not in own:
            answer = rig.send(route._replace(port="metrics"), BEARER)
            assert (answer.status, rig.bucket.log) == (404, []), route


@pytest.mark.parametrize("folder", ["out/", "in/../out/", "in"])
def test_nothing_outside_allow_is_read_listed_or_copied_even_from_the_cache(rig, folder):
    rig = rig(*WRITE_ALL)
    for store in ("s3", "gs"):
        assert rig.daemon.get(f"/{store}/data/out/k").body == PRIVATE
    rig.daemon.settle()
    rig.daemon.restart(*READ_IN)
    routes = routes_with("SOURCE", "FOLDER", "BUCKET")
    words = {"SOURCE": f"{folder}k", "FOLDER": folder, "BUCKET": "data-private"}
    assert rig.not_stopped(routes, "--allow", **words) == []


@pytest.mark.parametrize(
    ("flags", "target"), [((), "in/t"), (WRITE_IN, "out/t"), (WRITE_IN, "in/../out/t")]
)
def test_nothing_outside_allow_write_is_changed(rig, flags, target):
    assert rig(*flags).not_stopped(routes_with("TARGET"), "--allow-write", TARGET=target) == []


def test_beyond_loopback_any_address_and_each_allowed_name_is_served(start_daemon, token_flag):
    daemon = start_daemon("--listen=0.0.0.0:0", "--allow-host=cache.test", token_flag)
    hosts = {"192.0.2.7:8470": 200, "Cache.Test": 200, "rebound.test": 403}
    assert {h: daemon.get("/v1/status", BEARER | {"Host": h}).status for h in hosts} == hosts
    assert daemon.get("/v1/status").status == 401


def test_a_malformed_request_is_not_quoted_back(daemon):
    for line in (f"Authorization: Bearer {TOKEN * 1000}", f"Authorization Bearer {TOKEN}"):
        with daemon.socket() as client:
            client.sendall(f"GET /v1/status HTTP/1.1\r\nHost: localhost\r\n{line}\r\n\r\n".encode())
            answer = client.makefile("rb").read().decode()
        assert " 400 " in answer
        assert TOKEN not in answer


@pytest.mark.parametrize(("flags", "shut_out"), [((), 0o077), (("--group-access",), 0o027)])
def test_cached_files_are_private(bucket, start_daemon, flags, shut_out):
    daemon = start_daemon(*flags)
    bucket.put("k", PRIVATE)
    daemon.get("/s3/data/k")
    daemon.settle()
    [block] = [p for p in daemon.cache_dir.rglob("*") if p.is_file() and PRIVATE in p.read_bytes()]
    for path in (block, daemon.cache_dir, *daemon.cache_dir.iterdir()):
        assert not stat.S_IMODE(path.stat().st_mode) & shut_out, path
