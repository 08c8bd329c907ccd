import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from cacheproxy._protocol.blockfile import BLOCK_BYTES
from tests.daemon.server.gcs.api import QUANTUM, Api, crc32c, md5, related
from tests.support.daemons import eventually

LARGE = random.Random(1).randbytes(BLOCK_BYTES + QUANTUM + 7)


def xml_put(api, key, body, headers=None, **query):
    generation = query.get("ifGenerationMatch")
    conditions = {"x-goog-if-generation-match": str(generation)} if generation else {}
    return api.xml("PUT", key, body, {**(headers or {}), **conditions})


UPLOADS = [Api.simple, Api.multipart, Api.resumable, xml_put]
# Each makes "a" hold b"new", which "source" holds, or deletes it.
CHANGES = {
    "simple": lambda api, **query: api.simple("a", b"new", **query),
    "multipart": lambda api, **query: api.multipart("a", b"new", **query),
    "resumable": lambda api, **query: api.resumable("a", b"new", **query),
    "xml put": lambda api, **query: xml_put(api, "a", b"new", **query),
    "xml copy": lambda api, **query: xml_put(
        api, "a", b"", {"x-goog-copy-source": "/data/source"}, **query
    ),
    "compose": lambda api, **query: api.compose("a", "source", **query),
    "rewrite": lambda api, **query: api.rewrite("source", "a", **query),
    "copy": lambda api, **query: api.rewrite("source", "a", "copyTo", **query),
    "move": lambda api, **query: api.rewrite("source", "a", "moveTo", **query),
    "delete": lambda api, **query: api.delete("a", **query),
}


def seen(api, key):
    """What the GCS endpoint and the daemon's own route agree on."""
    answers = api.get(key), api.daemon.get(f"/gs/data/{key}")
    (body,) = {answer.body if answer.status == 200 else answer.status for answer in answers}
    return body


@pytest.mark.parametrize("upload", UPLOADS)
def test_an_upload_reaches_the_origin_and_stays_cached(api, bucket, upload):
    for body in (b"", b"\r\n--edg\r", LARGE):
        key = f"d/a+b {len(body)}"
        assert upload(api, key, body).status == 200
        assert bucket.get(key).content.read() == body
        assert api.get(key).body == body
    assert bucket.sent_bytes() == 0


@pytest.mark.parametrize("upload", [Api.multipart, Api.resumable])
def test_an_upload_keeps_its_metadata(api, upload):
    fields = {"contentType": "text/csv", "cacheControl": "no-cache", "metadata": {"Step": "7"}}
    resource = upload(api, "a", b"x", fields=fields).json()
    assert resource.items() >= fields.items()
    assert resource["mediaLink"].startswith(api.root)
    assert api.stat("a").json().items() >= fields.items()


def test_the_xml_api_keeps_metadata_and_refuses_headers_that_it_would_lose(api):
    assert xml_put(api, "a", b"x", {"Content-Type": "a/b", "x-goog-meta-step": "7"}).status == 200
    assert api.stat("a").json().items() >= {"contentType": "a/b", "metadata": {"step": "7"}}.items()
    for header in ("x-goog-acl", "x-goog-metadata-directive", "If-Match"):
        assert xml_put(api, "a", b"", {header: "other"}).status == 501
    assert seen(api, "a") == b"x"
    assert (api.xml("DELETE", "a").status, seen(api, "a")) == (204, 404)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_keeps_its_condition_and_shows_at_once(api, bucket, name):
    bucket.put("source", b"new")
    generation = bucket.put("a", b"old").generation
    assert seen(api, "a") == b"old"
    assert CHANGES[name](api, ifGenerationMatch=generation + 1).status == 412
    assert seen(api, "a") == seen(api, "a") == b"old"
    assert seen(api, "source") == b"new"
    assert CHANGES[name](api, ifGenerationMatch=generation).status in (200, 204)
    assert seen(api, "a") == (404 if name == "delete" else b"new")
    assert seen(api, "source") == (404 if name == "move" else b"new")


@pytest.mark.parametrize("name", CHANGES)
def test_an_older_fill_does_not_undo_a_change(api, bucket, name):
    bucket.put("source", b"new")
    bucket.put("a", b"old")
    gate = bucket.hold(op="get", key="a", times=1, decided=True)
    expected = 404 if name == "delete" else b"new"
    with ThreadPoolExecutor() as pool:
        older = pool.submit(api.get, "a")
        eventually(lambda: bucket.count("get"))
        CHANGES[name](api)
        assert seen(api, "a") == expected
        gate.release()
        older.result()
    api.daemon.settle()
    assert seen(api, "a") == expected


def test_a_refusal_names_the_flag_and_reaches_no_origin(start_api, bucket):
    api = start_api("--allow-write=gs://data/out/")
    answers = [change(api) for change in CHANGES.values()]
    answers += [
        api.send("PATCH", api.path("a"), {}),
        api.xml("DELETE", "a"),
        api.xml("POST", "a", uploads=""),
        api.xml("PUT", "a", b"x", uploadId="1", partNumber=1),
        api.rewrite("source", "out/a", "moveTo"),
        api.multipart("out/a", b"x", name="a"),
        api.chunk(f"{api.upload_path}?name=a&upload_id=1", b"x", 0),
        api.send(
            "POST",
            f"{api.path('out/a')}/compose",
            {"sourceObjects": [{"name": "source"}], "deleteSourceObjects": True},
        ),
    ]
    for answer in answers:
        assert (answer.status, b"--allow-write" in answer.body) == (403, True)
    assert bucket.count() == 0


def test_the_name_that_was_checked_is_the_only_one_sent(start_on_fake, fake_gcs):
    api = start_on_fake()
    api.multipart("in the body", b"x", name="in the query")
    api.resumable("in the body", b"x", name="in the query")
    assert Api(fake_gcs.endpoint, api.bucket).names() == ("in the query",)


@pytest.mark.parametrize("upload", UPLOADS)
@pytest.mark.parametrize("body", [b"new", LARGE[: 6 * QUANTUM]], ids=["short", "streamed"])
def test_a_wrong_checksum_stores_nothing_even_on_an_origin_that_checks_none(
    start_on_fake, fake_gcs, upload, body
):
    api = start_on_fake()
    direct = Api(fake_gcs.endpoint, api.bucket)
    direct.multipart("a", b"old")
    for name, checksum in (("crc32c", crc32c), ("md5", md5)):
        answer = upload(api, "a", body, {"X-Goog-Hash": f"{name}={checksum(b'other')}"})
        assert (answer.status, name.encode() in answer.body) == (400, True)
        assert direct.get("a").body == api.get("a").body == b"old"
    right = {"X-Goog-Hash": f"crc32c={crc32c(body)}, md5={md5(body)}"}
    assert upload(api, "a", body, right).status == 200
    assert direct.get("a").body == body


@pytest.mark.parametrize("kind", ["media", "multipart"])
def test_a_client_that_leaves_in_the_middle_leaves_the_old_object(api, bucket, kind):
    bucket.put("a", b"old")
    body = related({}, LARGE)
    with api.connect() as connection:
        connection.putrequest("POST", f"{api.upload_path}?uploadType={kind}&name=a")
        connection.putheader("Content-Type", "multipart/related; boundary=edge")
        connection.putheader("Content-Length", str(len(body)))
        connection.endheaders(body[:-1000])
        eventually(lambda: bucket.count("write"))
    api.daemon.settle()
    eventually(lambda: not bucket.in_flight)
    assert bucket.get("a").content.read() == seen(api, "a") == b"old"


@pytest.mark.parametrize(
    ("fault", "statuses"), [(500, {503}), (429, {429, 503}), (403, {403}), ("reset", {503})]
)
def test_a_write_that_the_origin_lacks_is_not_acknowledged(api, bucket, fault, statuses):
    bucket.put("source", b"new")
    bucket.put("a", b"old")
    bucket.inject(fault, op="write")
    assert {change(api).status for change in CHANGES.values()} == statuses
    assert seen(api, "a") == b"old"


def test_an_xml_upload_in_parts_shows_only_at_its_end(api, bucket):
    def start():
        answer = api.xml("POST", "a", None, {"x-goog-meta-step": "7"}, uploads="")
        return {"uploadId": re.search("<UploadId>(.*)</UploadId>", answer.body.decode())[1]}

    def finish(upload, *parts):
        listed = "".join(
            f"<Part><PartNumber>{n}</PartNumber><ETag>{t}</ETag></Part>" for n, t in parts
        )
        body = f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>".encode()
        return api.xml("POST", "a", body, **upload).status

    upload, aborted = start(), start()
    second, first = (
        (number, api.xml("PUT", "a", body, partNumber=number, **upload).headers["ETag"])
        for number, body in ((2, b"end"), (1, LARGE))
    )
    assert api.xml("PUT", "a", b"x", partNumber=1, **aborted).status == 200
    assert (
        api.xml("PUT", "a", b"x", {"Content-MD5": md5(b"y")}, partNumber=3, **upload).status == 400
    )
    assert api.xml("DELETE", "a", **aborted).status == 204
    assert (finish(upload, second, first), finish(aborted, first), seen(api, "a")) == (
        400,
        404,
        404,
    )
    assert (finish(upload, first, second), seen(api, "a")) == (200, LARGE + b"end")
    assert api.stat("a").json()["metadata"] == {"step": "7"}
    assert (api.names(), bucket.sent_bytes()) == (("a",), 0)


def test_a_refused_copy_names_its_source(api, bucket, start_on_fake):
    for port in (api, start_on_fake()):
        port.simple("present", b"x")
        named = {"x-goog-copy-source": f"{port.bucket}/absent"}
        answers = [port.rewrite("absent", "target", verb) for verb in ("rewriteTo", "copyTo")]
        answers.append(port.xml("PUT", "target", b"", named))
        if port is api:  # fake-gcs-server has no move, and fails on such a compose.
            answers.append(api.rewrite("absent", "target", "moveTo"))
            answers.append(api.compose("target", "present", "absent"))
        for answer in answers:
            assert answer.status == 404
            assert f"gs://{port.bucket}/absent' does not exist".encode() in answer.body
            assert b"/target'" not in answer.body
    bucket.inject(412)
    assert "gs://data/present" in api.rewrite("present", "target").error["message"]


def test_a_rewrite_may_take_several_calls(api, bucket):
    bucket.put("source", b"12345")
    first = api.rewrite("source", "a", maxBytesRewrittenPerCall=3).json()
    assert (first["done"], seen(api, "a")) == (False, 404)
    last = api.rewrite("source", "a", rewriteToken=first["rewriteToken"]).json()
    assert api.send("GET", last["resource"]["mediaLink"]).body == b"12345"
    assert "absent" in api.rewrite("absent", "a").error["message"]


def test_new_metadata_shows_at_once(api, bucket):
    bucket.put("a", b"x")
    api.stat("a")
    assert api.send("PATCH", api.path("a"), {"metadata": {"k": "v"}}).status == 200
    assert api.stat("a", ifMetagenerationMatch=2).json()["metadata"] == {"k": "v"}


def test_malformed_writes_are_refused_before_the_origin(api, bucket):
    compose = f"{api.path('a')}/compose"
    for answer in (
        api.simple("", b"x"),
        api.multipart(None, b"x"),
        api.multipart("a", b"x", {"X-Goog-Hash": f"md5={md5(b'x')}"}, {"md5Hash": md5(b"y")}),
        api.send("POST", api.upload_path, b"[", uploadType="resumable", name="a"),
        api.send("POST", api.upload_path, b"x", uploadType="other", name="a"),
        api.send("POST", compose, {"source_objects": [{"name": "b"}]}),
        api.compose("a"),
        api.compose("a", *["b"] * 33),
    ):
        assert answer.status == 400, answer.body
    assert api.multipart("a", b"x", fields={"acl": [{"entity": "allUsers"}]}).status == 501
    assert api.delete("..").status in (400, 403)
    assert api.simple("a", b"x", {"Content-Encoding": "gzip"}).status == 501
    assert bucket.count() == 0
