"""Uploads in parts to GCS, which are made of temporary objects."""

import itertools
from functools import partial

import pytest

from cacheproxy._daemon.model import ListQuery
from cacheproxy._daemon.origin.base import ABSENT, Part, WriteOptions
from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.errors import (
    LimitExceededError,
    OriginRefusedError,
    OriginUnavailableError,
    PreconditionFailedError,
    UploadNotFoundError,
)
from cacheproxy._protocol.urls import ObjectUrl

URL = ObjectUrl("gs", "data", "out/model")


@pytest.fixture
async def origin(bucket):
    gcs = GcsOrigin(OriginSettings(gcs_endpoint=bucket.endpoint, anonymous=True))
    yield gcs
    await gcs.close()


async def send_parts(origin, count):
    upload, parts = await origin.writer.start_upload(URL, WriteOptions()), []
    for number in range(count, 0, -1):
        part = Part(number, 0, 0)
        tag = await origin.writer.put_part(URL, upload.id, part, b"%d," % number, None)
        parts.insert(0, part._replace(tag=tag))
    return upload.id, parts


async def keys(origin):
    return [
        listed.key for listed in (await origin.list_page(ListQuery(URL._replace(key="")))).objects
    ]


@pytest.mark.parametrize("count", [0, 1, 3, 4, 10])
async def test_any_number_of_parts_is_joined_in_order_and_none_is_left(
    origin, bucket, count, monkeypatch
):
    # So that ten parts need three levels.
    monkeypatch.setattr("cacheproxy._daemon.origin.gcs.writes.MAX_SOURCES", 3)
    upload_id, parts = await send_parts(origin, count)
    options = WriteOptions(headers=(("content-type", "a/b"),), metadata=(("step", "7"),))
    written = await origin.writer.finish_upload(URL, upload_id, parts, options)
    assert bucket.get(URL.key).content.read() == b"".join(b"%d," % (n + 1) for n in range(count))
    assert written.info == await origin.stat(URL)
    assert {("content-type", "a/b"), ("x-goog-meta-step", "7")} <= set(written.info.headers)
    assert await keys(origin) == [URL.key]
    # What a DELETE removes, soft delete would keep and charge for.
    assert "DELETE" not in {call.method for call in bucket.log}


@pytest.mark.parametrize("lost", range(1, 7))
@pytest.mark.parametrize("has_landed", [True, False])
async def test_a_finish_may_be_repeated_whichever_compose_failed(
    origin, bucket, monkeypatch, lost, has_landed
):
    monkeypatch.setattr("cacheproxy._daemon.origin.gcs.writes.MAX_SOURCES", 3)
    upload_id, parts = await send_parts(origin, 11)
    assert {key.count("/") for key in await keys(origin)} == {URL.key.count("/")}
    call, numbers = origin.changes.call, itertools.count(1)

    async def failing_once(*arguments):
        if next(numbers) != lost:
            return await call(*arguments)
        if has_landed:
            await call(*arguments)
        raise OriginUnavailableError("lost")

    monkeypatch.setattr(origin.changes, "call", failing_once)
    finish = partial(origin.writer.finish_upload, URL, upload_id, parts, WriteOptions())
    with pytest.raises(OriginUnavailableError):
        await finish()
    assert (await finish()).info == await origin.stat(URL)
    assert bucket.get(URL.key).content.read() == b"".join(b"%d," % (n + 1) for n in range(11))
    assert await keys(origin) == [URL.key]


@pytest.mark.parametrize(("before", "after"), [(b"1,2,", None), (None, b"2,1,")])
async def test_another_object_is_not_taken_for_the_finished_upload(origin, bucket, before, after):
    if before:
        bucket.put(URL.key, before)
    upload_id, parts = await send_parts(origin, 2)
    await origin.writer.abort_upload(URL, upload_id)
    if after:
        bucket.put(URL.key, after)
    with pytest.raises(UploadNotFoundError):
        await origin.writer.finish_upload(URL, upload_id, parts, WriteOptions())


async def test_an_upload_that_fails_leaves_only_the_old_object(origin, bucket):
    bucket.put(URL.key, b"old")
    upload_id, parts = await send_parts(origin, 40)
    with pytest.raises(PreconditionFailedError):
        await origin.writer.finish_upload(URL, upload_id, parts, WriteOptions(if_version=ABSENT))
    await origin.writer.abort_upload(URL, upload_id)
    with pytest.raises(UploadNotFoundError):
        await origin.writer.finish_upload(URL, upload_id, parts, WriteOptions())
    assert await keys(origin) == [URL.key]
    assert bucket.get(URL.key).content.read() == b"old"


async def test_an_id_names_nothing_but_its_own_parts(origin, bucket):
    for upload_id in ("", "../other", "0" * 17):
        with pytest.raises(UploadNotFoundError):
            await origin.writer.abort_upload(URL, upload_id)
    assert bucket.count() == 0


async def test_a_key_too_long_for_its_parts_is_refused_at_the_start(origin):
    await origin.writer.start_upload(URL._replace(key="k" * 982), WriteOptions())
    with pytest.raises(LimitExceededError, match="shorten it by 1 byte"):
        await origin.writer.start_upload(URL._replace(key="k" * 983), WriteOptions())


async def test_an_abort_deletes_nothing_of_a_listing_that_ignores_its_prefix(
    origin, bucket, monkeypatch
):
    bucket.put("other", b"mine")
    upload_id, _ = await send_parts(origin, 1)
    call = origin.requests.call

    def without_prefix(operation, url, terms, *arguments):
        terms = terms._replace(query={**terms.query, "prefix": ""})
        return call(operation, url, terms, *arguments)

    monkeypatch.setattr(origin.requests, "call", without_prefix)
    with pytest.raises(OriginRefusedError, match="outside the prefix"):
        await origin.writer.abort_upload(URL, upload_id)
    assert "other" in await keys(origin)
