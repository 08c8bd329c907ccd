"""S3's writes. Each goes to the origin as the same operation, and is answered only after it."""

from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Mapping
from functools import partial
from urllib.parse import quote
from xml.etree.ElementTree import SubElement

from aiohttp import web

from cacheproxy._daemon.fill.checksums import Digest
from cacheproxy._daemon.origin.refusals import copying, no_such_upload
from cacheproxy._daemon.origin.s3.origin import as_s3
from cacheproxy._daemon.origin.s3.trailers import with_trailer
from cacheproxy._daemon.origin.s3.writes import Acknowledgement, Headers, Result
from cacheproxy._daemon.origin.streams import RequestBody
from cacheproxy._daemon.server.bodies import invite_body
from cacheproxy._daemon.server.headers import INERT_LINES, header_lines
from cacheproxy._daemon.server.reply import Reply
from cacheproxy._daemon.server.requests import StoreRequest, part_number
from cacheproxy._daemon.server.s3 import requests
from cacheproxy._daemon.server.s3.documents import (
    DECLARATION,
    REQUEST_ID,
    document,
    elements,
    inner_xml,
    new_request_id,
    xml_response,
)
from cacheproxy._daemon.server.s3.lists import DELETIONS, PARTS, entries_xml, read_list
from cacheproxy._daemon.server.s3.payload import CHECKSUM_HEADERS, SHA256, Payload
from cacheproxy._daemon.server.s3.requests import CUSTOMER_KEY, object_url
from cacheproxy._daemon.server.statuses import s3_status_of
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import ObjectUrl

OnWait = Callable[[Headers], Awaitable[None]]

_OF_PART = ("uploadId", "partNumber")


class _Write:
    """One object's write on its way to the origin."""

    def __init__(self, request: StoreRequest, names: Collection[str], *parameters: str) -> None:
        """Make every refusal that needs no body."""
        self.headers = requests.passed_headers(request, names, parameters)
        self.may_cache = CUSTOMER_KEY.isdisjoint(self.headers)
        self._request, self._url = request, request.url
        self._writes = request.service.writes
        self._writer = as_s3(request.service.origin(request.url)).writer
        self._writes.check(request.url)
        if request.query.get("uploadId") == "":
            # Some servers take an empty id for none, and would write or delete the object itself.
            raise no_such_upload(request.url)

    async def put(self, payload: Payload, pieces: AsyncIterable[bytes]) -> Acknowledgement:
        """The origin tests every checksum that is in a header, and keeps nothing if one fails."""

        async def send(body: RequestBody) -> Acknowledgement:
            headers: Mapping[str, str] = self.headers
            if payload.trailer is not None:
                headers, body = with_trailer(headers, body, payload.trailer)
            elif payload.sha256 is not None:
                headers = {**headers, SHA256: payload.sha256}
            return await self._writer.send("PUT", self._url, headers, self._request.query, body)

        return await self._writes.send_body(self._url, send, pieces, payload.size)

    async def ask(
        self, root_name: str, body: bytes | None = None, on_wait: OnWait | None = None
    ) -> Result:
        method, query = self._request.http.method, self._request.query
        ask = partial(self._writer.ask, method, self._url, self.headers, query, root_name, body)
        return await self._writes.send(self._url, partial(ask, on_wait=on_wait), slow=bool(on_wait))

    def allow_source(self) -> list[ObjectUrl]:
        """The objects whose absence would fail this copy."""
        self._request.service.allow_copy(source := requests.take_source(self.headers), self._url)
        return [source, self._url] if "if-match" in self.headers else [source]

    async def copy(self, root_name: str, sources: list[ObjectUrl], on_wait: OnWait) -> Result:
        with copying(sources, self._url):
            return await self.ask(root_name, None, on_wait)

    async def delete(self) -> web.Response:
        invite_body(self._request.http)
        send = partial(self._writer.send, "DELETE", self._url, self.headers, self._request.query)
        return _acknowledged(await self._writes.send(self._url, send), 204)


async def put(request: StoreRequest) -> web.Response:
    write, writes = _Write(request, requests.PUT), request.service.writes
    payload = Payload(request)
    async with writes.changing(request.url) as change:
        done = await write.put(payload, change.tee(payload) if write.may_cache else payload)
        if write.may_cache:
            change.keep(done.etag)
    return _acknowledged(done)


async def copy(request: StoreRequest) -> web.StreamResponse:
    write = _Write(request, requests.COPY)
    sources = write.allow_source()
    invite_body(request.http)

    async def work(on_wait: OnWait) -> Result:
        async with request.service.writes.changing(request.url):
            return await write.copy("CopyObjectResult", sources, on_wait)

    return await _answer_slowly(request.http, work)


async def delete(request: StoreRequest) -> web.Response:
    write = _Write(request, requests.DELETE, "versionId")
    async with request.service.writes.changing(request.url):
        return await write.delete()


async def delete_many(request: StoreRequest) -> web.Response:
    headers = requests.passed_headers(request, CHECKSUM_HEADERS, ("delete",))
    checksums = {name: headers.pop(name) for name in CHECKSUM_HEADERS & headers.keys()}
    listed, writes = await read_list(request, checksums, DELETIONS), request.service.writes
    urls, allowed, refused = [], [], []
    for entry in listed.entries:
        try:
            writes.check(url := object_url(request.url.bucket, entry["Key"]))
        except CacheProxyError as error:
            refused.append((entry["Key"], error))
        else:
            urls.append(url)
            allowed.append(entry)
    if not urls:
        # Some clients never look at the errors of single keys.
        raise refused[0][1]
    quiet = elements(Quiet=listed.options.get("Quiet"))
    body = document(DELETIONS.root, entries_xml(DELETIONS, allowed) + quiet)
    digest = Digest(["md5"])
    digest.update(body)
    headers["content-md5"] = digest.in_base64()["md5"]
    writer = as_s3(request.service.origin(request.url)).writer
    ask = partial(writer.ask, "POST", request.url, headers, request.query, "DeleteResult", body)
    async with writes.changing(*urls):
        result = await writes.send(urls[0], ask, slow=True)
    for key, refusal in refused:
        failure = SubElement(result.document, "Error")
        SubElement(failure, "Key").text = key
        SubElement(failure, "Code").text = s3_status_of(refusal)[1]
        SubElement(failure, "Message").text = str(refusal)
    return _answer_with(result)


async def start_upload(request: StoreRequest) -> web.Response:
    write = _Write(request, requests.START_UPLOAD, "uploads")
    invite_body(request.http)
    return _answer_with(await write.ask("InitiateMultipartUploadResult"))


async def put_part(request: StoreRequest) -> web.Response:
    write = _Write(request, requests.PUT_PART, *_OF_PART)
    upload_id, number = request.query["uploadId"], part_number(request.query.get("partNumber", ""))
    payload, uploads = Payload(request), request.service.writes.uploads
    if not write.may_cache:
        return _acknowledged(await write.put(payload, payload))
    with uploads.new_part(request.url, upload_id, number, payload.size) as spool:
        done = await write.put(payload, spool.tee(payload))
        uploads.keep_part(request.url, upload_id, number, done.etag, spool)
    return _acknowledged(done)


async def copy_part(request: StoreRequest) -> web.StreamResponse:
    write = _Write(request, requests.COPY_PART, *_OF_PART)
    part_number(request.query.get("partNumber", ""))
    sources = write.allow_source()
    invite_body(request.http)
    return await _answer_slowly(request.http, partial(write.copy, "CopyPartResult", sources))


async def list_parts(request: StoreRequest) -> web.Response:
    write = _Write(request, CUSTOMER_KEY, "uploadId", "max-parts", "part-number-marker")
    return _answer_with(await write.ask("ListPartsResult"))


async def complete_upload(request: StoreRequest) -> web.StreamResponse:
    write, writes = _Write(request, requests.COMPLETE, "uploadId"), request.service.writes
    entries = (await read_list(request, request.headers(("content-md5",)), PARTS)).entries
    parts = [(part_number(part["PartNumber"]), part["ETag"]) for part in entries]
    body = document(PARTS.root, entries_xml(PARTS, entries))

    async def work(on_wait: OnWait) -> Result:
        async with writes.changing(request.url) as change:
            result = await write.ask("CompleteMultipartUploadResult", body, on_wait)
            change.take_from(writes.uploads.join(request.url, request.query["uploadId"], parts))
            if write.may_cache:
                change.keep(result.etag)
        if (location := result.document.find("Location")) is not None:
            location.text = request.root + quote(request.http.raw_path.partition("?")[0], "/%")
        return result

    return await _answer_slowly(request.http, work)


async def abort_upload(request: StoreRequest) -> web.Response:
    write = _Write(request, (), "uploadId")
    request.service.writes.uploads.drop(request.url, request.query["uploadId"])
    return await write.delete()


async def _answer_slowly(
    request: web.BaseRequest, work: Callable[[OnWait], Awaitable[Result]]
) -> web.StreamResponse:
    """Pass on the origin's signs of life, so that the client's own timeout does not fire.

    The first one commits us to a 200. As on S3, a failure after it is told in the body.
    """
    reply: Reply | None = None
    request_id = new_request_id()

    async def on_wait(headers: Headers) -> None:
        nonlocal reply
        if reply is None:
            lines = header_lines([*_own(headers), (REQUEST_ID, request_id)])
            lines += "Content-Type: application/xml\r\n" + INERT_LINES
            reply = Reply(request, 200, lines, None)
            reply.add(DECLARATION)
        reply.add(b" ")
        await reply.flush()

    try:
        result = await work(on_wait)
    except CacheProxyError as error:
        if reply is None:
            raise
        code = s3_status_of(error)[1]
        body = document("Error", elements(Code=code, Message=str(error), RequestId=request_id))
    else:
        if reply is None:
            return _answer_with(result)
        body = document(result.document.tag, inner_xml(result.document))
    reply.add(body.removeprefix(DECLARATION))
    return await reply.finish()


def _answer_with(result: Result) -> web.Response:
    return xml_response(result.document.tag, inner_xml(result.document), _own(result.headers))


def _acknowledged(done: Acknowledgement, status: int = 200) -> web.Response:
    etag = [("ETag", done.etag)] if done.etag else []
    return web.Response(status=status, headers=_own(done.headers) + etag)


def _own(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name.startswith("x-amz-")]
