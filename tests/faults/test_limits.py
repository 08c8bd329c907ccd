"""Input past a stated limit is refused quickly and in little memory, and nothing else is lost."""

import json
import tracemalloc
from contextlib import contextmanager, suppress
from http.client import HTTPResponse

import pytest

from cacheproxy._protocol import limits
from tests.faults.readers import outcome, post, put_many, wrong_among

LITTLE_BYTES = 8 * 2**20


@contextmanager
def in_little_memory():
    """The daemon runs in this process, so its allocations are traced too."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < LITTLE_BYTES
    finally:
        tracemalloc.stop()


def refusal_of_unfinished(daemon, path, length, beginning=b""):
    """The error for a body of which only the beginning is ever sent."""
    with daemon.socket() as client, in_little_memory():
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        with suppress(ConnectionError):
            client.sendall(head.encode() + beginning)
        with HTTPResponse(client) as response:
            response.begin()
            return response.status, json.loads(response.read())["error"]["message"]


@pytest.mark.parametrize(
    ("path", "limit"),
    [
        ("/v1/manifests", limits.MAX_MANIFEST_REQUEST_BYTES),
        ("/v1/read", limits.MAX_BATCH_REQUEST_BYTES),
        ("/v1/evict", limits.MAX_BATCH_REQUEST_BYTES),
    ],
)
def test_a_request_past_its_size_is_refused_unread(daemon, path, limit):
    assert refusal_of_unfinished(daemon, path, limit + 1)[0] == 413


def test_a_batch_is_refused_at_its_first_urls_too_many(daemon):
    beginning = b'{"urls": [' + b'"s3://data/k",' * (limits.MAX_BATCH_URLS + 1)
    status, message = refusal_of_unfinished(daemon, "/v1/read", 2**23, beginning)
    assert (status, f"{limits.MAX_BATCH_URLS:,}" in message) == (413, True)


@pytest.mark.parametrize("path", ["/v1/manifests", "/v1/read"])
@pytest.mark.parametrize(
    "beginning",
    [
        b"[" * 50_000,
        b'{"urls": ' + b"[" * 50_000,
        b'{"job":' * 9000,
        b'{"urls": ["' + b"k" * 50_000,
    ],
    ids=["lists", "lists in urls", "objects", "an endless key"],
)
def test_deep_or_endless_json_is_refused_at_its_beginning(daemon, path, beginning):
    status, message = refusal_of_unfinished(daemon, path, 2**23, beginning)
    assert status in (400, 413)
    assert "no more of the body came" not in message


def test_a_job_too_many_is_refused_until_another_ends(bucket, daemon):
    with bucket.hold():
        for number in range(limits.MAX_JOBS):
            post(daemon, ["s3://data/slow"], job=f"job-{number}")
        refused = daemon.request("POST", "/v1/manifests", {"urls": [], "job": "late"})
    assert (refused.status, str(limits.MAX_JOBS) in refused.error["message"]) == (413, True)
    daemon.request("DELETE", "/v1/jobs/job-0")
    assert outcome(daemon, post(daemon, put_many(bucket, 1), job="late"))["ready"] == 1


def test_a_manifest_too_many_is_refused(bucket, daemon, monkeypatch):
    monkeypatch.setattr("cacheproxy._daemon.prefetch.jobs.MAX_MANIFESTS_PER_JOB", 5)
    bodies = put_many(bucket, 1)
    for _ in range(5):
        post(daemon, bodies, job="eager")
    refused = daemon.request("POST", "/v1/manifests", {"urls": list(bodies), "job": "eager"})
    assert refused.error["code"] == "limit_exceeded"
    assert not wrong_among(daemon, bodies)


def test_entries_past_the_limit_are_refused_until_some_are_read(bucket, daemon, monkeypatch):
    monkeypatch.setattr("cacheproxy._daemon.prefetch.jobs.MAX_PENDING_ENTRIES", 30)
    bodies = put_many(bucket, 20)
    manifest, part = post(daemon, bodies), {"urls": list(bodies), "at": 20}
    for path, body in [("", {"urls": list(bodies)}), (f"/{manifest}/urls", part)]:
        assert daemon.request("POST", f"/v1/manifests{path}", body).status == 413
    assert outcome(daemon, manifest)["total"] == 20
    assert len(daemon.status()["jobs"]) == 1
    assert not wrong_among(daemon, bodies)
    assert daemon.request("POST", f"/v1/manifests/{manifest}/urls", part).json()["total"] == 40


def test_a_manifest_that_lies_on_the_disk_is_followed_to_its_end(bucket, daemon, monkeypatch):
    monkeypatch.setattr("cacheproxy._daemon.store.pages._RESIDENT_BYTES", 0)
    urls = list(put_many(bucket, 60, 10))
    manifest = post(daemon, urls[:1], warm=True)
    for url in urls[1:]:
        daemon.request("POST", f"/v1/manifests/{manifest}/urls", {"urls": [url]})
    assert outcome(daemon, manifest)["ready"] == len(urls)


def test_failures_past_those_reported_are_still_counted(daemon):
    count = limits.MAX_REPORTED_FAILURES + 5
    status = outcome(daemon, post(daemon, (f"s3://data/{n}" for n in range(count)), warm=True))
    assert (status["failed"], len(status["failures"])) == (count, limits.MAX_REPORTED_FAILURES)
