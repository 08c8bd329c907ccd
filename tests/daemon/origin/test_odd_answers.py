"""Servers that ignore, garble or refuse a request give the right bytes or a clear error."""

import json
import sys
from subprocess import run

import msgspec
import pytest

from cacheproxy._protocol import errors
from tests.daemon.origin.scripted import (
    VERSIONS,
    ThenClose,
    answer,
    fetch,
    json_answer,
    object_answer,
    s3_error,
    s3_page,
)

DIGITS = b"0123456789"


@pytest.fixture
def answering(serve, connect):
    async def start(store, script):
        return connect(store, (await serve(script)).url, anonymous=True)

    return start


def with_stat(script, size=10, generation=1):
    """Answers a stat on either store, and anything else with ``script``."""

    def reply(request):
        if request.method == "HEAD":
            return answer(200, b"", {"ETag": f'"v{generation}"', "Content-Length": size})
        if request.target.startswith("/storage"):
            return json_answer({"name": "key", "size": str(size), "generation": str(generation)})
        return script

    return reply


async def test_a_server_that_ignores_ranges_still_gives_the_range(store, answering):
    body = bytes(range(256)) * 4000
    origin = await answering(store, object_answer(body))
    for start, end in [(3, 7), (900_000, None), (0, 1), (500_000, 10**9)]:
        assert await fetch(origin, start=start, end=end) == body[start:end]
    with pytest.raises(errors.RangeNotSatisfiableError) as caught:
        await fetch(origin, start=len(body))
    assert caught.value.size == len(body)


async def test_a_wider_range_than_asked_is_trimmed(store, answering):
    wide = object_answer(DIGITS[2:9], 206, {"Content-Range": "bytes 2-8/10"})
    assert await fetch(await answering(store, wide), start=4, end=6) == b"45"


@pytest.mark.parametrize(
    "content_range", [None, "bytes 5-8/10", "bytes 4-9/10", "bytes 4-7/6", "rows 4-7/10", "bytes"]
)
async def test_a_range_that_is_not_the_one_asked_is_refused(store, answering, content_range):
    origin = await answering(store, object_answer(b"4567", 206, {"Content-Range": content_range}))
    with pytest.raises(errors.IntegrityError):
        await fetch(origin, start=4, end=8)


@pytest.mark.parametrize(
    "reply",
    [
        object_answer(b"01234", 206, {"Content-Range": "bytes 0-4/10"}),
        ThenClose(object_answer(b"01234", 200, {"Content-Length": 10})),
        ThenClose(object_answer(b"01234", 200, {"Content-Length": None})),
    ],
    ids=["shorter range", "cut", "cut with no length"],
)
async def test_a_short_body_never_passes_for_a_whole_one(store, answering, reply):
    with pytest.raises(errors.OriginUnavailableError, match="broke off"):
        await fetch(await answering(store, with_stat(reply)), end=10)


async def test_a_body_with_no_length_is_measured_by_a_stat(store, answering):
    headers = {"Content-Length": None, "Transfer-Encoding": "chunked"}
    chunked = object_answer(b"a\r\n0123456789\r\n0\r\n\r\n", 200, headers)
    assert await fetch(await answering(store, with_stat(chunked))) == DIGITS
    with pytest.raises(errors.IntegrityError):
        await fetch(await answering(store, with_stat(chunked, size=9)))
    with pytest.raises(errors.ObjectChangedError):
        await fetch(await answering(store, with_stat(chunked, generation=2)))


async def test_a_pinned_range_past_a_shorter_version_is_a_change(store, answering):
    origin = await answering(store, with_stat(answer(416), size=2, generation=2))
    with pytest.raises(errors.ObjectChangedError):
        await fetch(origin, start=5, version=VERSIONS[store])


async def test_an_answer_with_no_version_is_refused(store, answering):
    origin = await answering(store, answer(200, "<html>a login page</html>"))
    for call in (origin.get, origin.stat, origin.list_page):
        with pytest.raises(errors.OriginRefusedError, match="check that the endpoint speaks"):
            await call("data", "key")


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (400, errors.OriginRefusedError),
        (403, errors.AccessDeniedError),
        (404, errors.NotFoundError),
        (407, errors.OriginRefusedError),
        (408, errors.OriginUnavailableError),
        (412, errors.ObjectChangedError),
        (429, errors.OriginThrottledError),
        (500, errors.OriginUnavailableError),
        (501, errors.OriginRefusedError),
        (502, errors.OriginUnavailableError),
        (503, errors.OriginThrottledError),
    ],
)
async def test_each_status_is_one_error_after_one_request(store, serve, connect, status, expected):
    server = await serve(answer(status, b"\xff<garbage"))
    with pytest.raises(expected) as caught:
        await fetch(connect(store, server.url, anonymous=True))
    assert type(caught.value) is expected
    assert f"{store}://data/key" in str(caught.value)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("status", "code", "expected", "cure"),
    [
        (403, "RequestTimeTooSkewed", errors.OriginRefusedError, "clock"),
        (403, "InvalidObjectState", errors.OriginRefusedError, "restore"),
        (400, "RequestTimeout", errors.OriginUnavailableError, "try again"),
        (400, "KMS.ThrottlingException", errors.OriginThrottledError, "fewer"),
        (404, "NoSuchBucket", errors.BucketNotFoundError, "its name"),
        (403, "AccessDenied", errors.AccessDeniedError, "--anonymous"),
    ],
)
async def test_s3_codes_name_their_cure(answering, status, code, expected, cure):
    with pytest.raises(expected, match=cure):
        await fetch(await answering("s3", s3_error(status, code)))


async def test_the_origins_words_cannot_reach_a_terminal_as_codes(answering):
    origin = await answering("gs", json_answer({"error": {"message": "a\x1b[2J\n" * 999}}, 400))
    with pytest.raises(errors.OriginRefusedError) as caught:
        await fetch(origin)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize(("stored", "sent"), [("gzip", None), ("identity", "gzip")])
async def test_transcoded_bytes_are_refused(answering, stored, sent):
    headers = {"x-goog-stored-content-encoding": stored, "Content-Encoding": sent}
    with pytest.raises(errors.OriginRefusedError, match="not its stored bytes"):
        await fetch(await answering("gs", object_answer(headers=headers)))


async def test_a_server_that_zips_whatever_it_may_is_asked_not_to(answering):
    def zipping(request):
        encoding = request.headers["accept-encoding"]
        headers = {"x-goog-stored-content-encoding": "identity", "Content-Encoding": encoding}
        return object_answer(b"zipped" if encoding == "gzip" else b"stored", 200, headers)

    assert await fetch(await answering("gs", zipping)) == b"stored"


async def test_an_object_that_gcs_unzips_regardless_is_refused_with_the_cure(answering):
    headers = {"x-goog-stored-content-encoding": "gzip", "Content-Type": "application/gzip"}
    with pytest.raises(errors.OriginRefusedError, match="Cache-Control: no-transform"):
        await fetch(await answering("gs", object_answer(headers=headers)))


async def test_the_checksum_on_a_part_is_left_out(answering):
    headers = {"Content-Range": "bytes 0-4/10", "x-amz-checksum-crc32": "AAAAAA=="}
    origin = await answering("s3", object_answer(b"01234", 206, headers))
    download = await origin.get("data", "key", end=5)
    download.close()
    assert download.info.checksums == ()


@pytest.mark.parametrize("etag", ["v1", '"v1"', 'W/"v1"'])
async def test_an_etag_is_one_version_however_it_is_written(answering, etag):
    origin = await answering("s3", object_answer(headers={"ETag": etag, "Last-Modified": "soon"}))
    info = await origin.stat("data", "key")
    assert (info.version, info.modified_at) == ('"v1"', 0)


async def test_any_user_metadata_is_fit_for_a_header_and_the_catalogue(answering):
    many = {f"x-amz-meta-{n}": "v" for n in range(300)} | {"x-amz-meta-latin": "caf\udce9"}
    on_s3 = await (await answering("s3", object_answer(headers=many))).stat("data", "key")
    resource = {"name": "key", "generation": "1", "metadata": {"A: b": "x\r\ny", "é": "é"}}
    on_gcs = await (await answering("gs", json_answer(resource))).stat("data", "key")

    assert len(on_s3.headers) == 301
    assert ("x-amz-meta-latin", "=?UTF-8?B?Y2Fm6Q==?=") in on_s3.headers
    assert msgspec.msgpack.encode(on_s3)
    assert dict(on_gcs.headers) == {
        "x-goog-meta-A%3A%20b": "=?UTF-8?B?eA0KeQ==?=",
        "x-goog-meta-%C3%A9": "é",
    }


@pytest.mark.parametrize(
    ("declared", "expected"), [("<EncodingType>url</EncodingType>", "a b+c"), ("", "a+b%2Bc")]
)
async def test_listed_keys_are_decoded_only_if_the_server_encoded_them(
    answering, declared, expected
):
    entries = "<Contents><Key>a+b%2Bc</Key><Size>1</Size><ETag>e</ETag></Contents>"
    entries += "<CommonPrefixes><Prefix>a+b%2Bc/</Prefix></CommonPrefixes>"
    page = await (await answering("s3", s3_page(entries + declared))).list_page("data", "")
    assert ([listed.key for listed in page.objects], page.prefixes) == (
        [expected],
        [f"{expected}/"],
    )


async def test_a_token_goes_back_as_it_came_and_a_stuck_one_is_refused(store, serve, connect):
    token = "a+b/c=%20 &"
    xml = "<IsTruncated>true</IsTruncated><EncodingType>url</EncodingType>"
    xml += f"<NextContinuationToken>{token}amp;</NextContinuationToken>"
    server = await serve(s3_page(xml) if store == "s3" else json_answer({"nextPageToken": token}))
    origin = connect(store, server.url, anonymous=True)

    page = await origin.list_page("data", "")
    assert (page.objects, page.next_token) == ([], token)
    with pytest.raises(errors.OriginRefusedError, match="same page"):
        await origin.list_page("data", "", token=token)
    assert token in server.requests[1].query.values()


@pytest.mark.parametrize(
    ("store", "reply"),
    [
        ("s3", s3_page("<IsTruncated>true</IsTruncated>")),
        ("s3", s3_page("<Contents><Key>a</Key></Contents>")),
        ("s3", s3_error(200, "InternalError")),
        ("gs", json_answer({"error": {"code": 500}})),
        ("gs", json_answer({"items": [{"name": "a"}]})),
        ("gs", answer(200, json.dumps({"items": []})[:-1])),
        ("gs", answer(200, "")),
        ("gs", json_answer([])),
        ("gs", json_answer({"items": [{"name": 1, "generation": "1"}]})),
        ("gs", json_answer({"items": [{"name": None, "generation": "1"}]})),
        ("gs", json_answer({"prefixes": "a/"})),
    ],
    ids=range(11),
)
async def test_a_broken_page_is_not_the_end_of_a_listing(answering, store, reply):
    with pytest.raises(errors.OriginRefusedError):
        await (await answering(store, reply)).list_page("data", "")


async def test_endless_metadata_is_refused(answering):
    origin = await answering("gs", json_answer({"generation": "1", "id": "a" * 2**20}))
    with pytest.raises(errors.OriginRefusedError, match="where a short answer was due"):
        await origin.stat("data", "key")


async def test_a_foreign_page_token_is_refused(answering):
    origin = await answering("gs", json_answer({}))
    with pytest.raises(errors.InvalidRequestError, match="page token"):
        await origin.list_page("data", "", delimiter="/", token="foreign")


def test_opening_loads_no_cloud_library():
    program = """
import sys
from cacheproxy._daemon.origin.registry import OriginSettings, endpoint_of, open_origin
for store in ("s3", "gs"):
    open_origin(OriginSettings(), store)
    endpoint_of(OriginSettings(), store)
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert not {"botocore", "aiobotocore", "gcloud", "cryptography"} & set(loaded.stdout.split())
