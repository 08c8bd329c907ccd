"""S3's writes. Each goes to the origin as the same operation, and is answered only after it."""

import hashlib
from base64 import b64encode
from collections.abc import AsyncIterable, Collection, Mapping
from functools import partial
from urllib.parse import quote
from xml.etree.ElementTree import SubElement

from aiohttp import web

from cacheproxy._daemon.origin.refusals import no_such_upload
from cacheproxy._daemon.origin.s3.origin import as_s3
from cacheproxy._daemon.origin.s3.trailers import with_trailer
from cacheproxy._daemon.origin.s3.writes import Acknowledgement, Result
from cacheproxy._daemon.origin.streams import RequestBody
from cacheproxy._daemon.server.bodies import invite_body
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.s3 import arguments
from cacheproxy._daemon.server.s3.arguments import passed_headers
from cacheproxy._daemon.server.s3.documents import code_of, document, elements
from cacheproxy._daemon.server.s3.lists import Shape, entries_xml, read_list
from cacheproxy._daemon.server.s3.payload import CHECKSUM_HEADERS, SHA256, Payload
from cacheproxy._daemon.server.s3.requests import CUSTOMER_KEY, S3Request, object_url
from cacheproxy._daemon.server.s3.results import OnWait, answer_slowly, answer_with
from cacheproxy._protocol.errors import CacheProxyError

_PARTS = Shape("CompleteMultipartUpload", "Part", 10_000, ("PartNumber", "ETag"))
_DELETIONS = Shape("Delete", "Object", 1000, ("Key",))
_OF_PART = ("uploadId", "partNumber")


class Writes:
    def __init__(self, context: Context) -> None:
        self._allow = context.service.allow
        self._writes = context.service.writes
        self._writer = as_s3(context.service.origin("s3")).writer
        self._bodies = context.bodies

    async def put(self, request: S3Request) -> web.StreamResponse:
        url, headers = request.url, self._admit(request, arguments.PUT)
        payload = Payload(request)
        with self._writes.spool(url) as spool:
            is_kept = CUSTOMER_KEY.isdisjoint(headers)
            async with self._writes.changing(url) as change:
                done = await self._send(
                    request, headers, payload, spool.tee(payload) if is_kept else payload
                )
                if is_kept:
                    change.keep(spool, done.etag)
        return _acknowledged(done)

    async def copy(self, request: S3Request) -> web.StreamResponse:
        headers = self._admit(request, arguments.COPY)
        self._allow(arguments.take_source(headers))
        invite_body(request.http)

        async def work(on_wait: OnWait) -> Result:
            async with self._writes.changing(request.url):
                return await self._ask(request, headers, "CopyObjectResult", on_wait=on_wait)

        return await answer_slowly(request.http, work)

    async def delete(self, request: S3Request) -> web.StreamResponse:
        headers = self._admit(request, arguments.DELETE, "versionId")
        async with self._writes.changing(request.url):
            done = await self._delete(request, headers)
        return _acknowledged(done, 204)

    async def delete_many(self, request: S3Request) -> web.StreamResponse:
        headers = passed_headers(request, CHECKSUM_HEADERS, ("delete",))
        checksums = {name: headers.pop(name) for name in CHECKSUM_HEADERS & headers.keys()}
        listed = await read_list(Payload(request), checksums, _DELETIONS, self._bodies)
        urls, allowed, refused = [], [], []
        for entry in listed.entries:
            try:
                self._writes.check(url := object_url(request.url.bucket, entry["Key"]))
            except CacheProxyError as error:
                refused.append((entry["Key"], error))
            else:
                urls.append(url)
                allowed.append(entry)
        if not urls:
            # Some clients never look at the errors of single keys.
            raise refused[0][1]
        quiet = elements(Quiet=listed.options.get("Quiet"))
        body = document(_DELETIONS.root, entries_xml(_DELETIONS, allowed) + quiet)
        headers["content-md5"] = b64encode(
            hashlib.md5(body, usedforsecurity=False).digest()
        ).decode()
        ask = partial(
            self._writer.ask, "POST", request.url, headers, request.query, "DeleteResult", body
        )
        async with self._writes.changing(*urls):
            result = await self._writes.send(urls[0], ask, slow=True)
        for key, refusal in refused:
            failure = SubElement(result.document, "Error")
            SubElement(failure, "Key").text = key
            SubElement(failure, "Code").text = code_of(refusal)[1]
            SubElement(failure, "Message").text = str(refusal)
        return await answer_with(request.http, result)

    async def start_upload(self, request: S3Request) -> web.StreamResponse:
        headers = self._admit(request, arguments.START_UPLOAD, "uploads")
        invite_body(request.http)
        result = await self._ask(request, headers, "InitiateMultipartUploadResult")
        return await answer_with(request.http, result)

    async def put_part(self, request: S3Request) -> web.StreamResponse:
        url, headers = request.url, self._admit(request, arguments.PUT_PART, *_OF_PART)
        upload_id = request.query["uploadId"]
        number = arguments.part_number(request.query.get("partNumber", ""))
        payload, uploads = Payload(request), self._writes.uploads
        if not CUSTOMER_KEY.isdisjoint(headers):
            return _acknowledged(await self._send(request, headers, payload, payload))
        with uploads.new_part(url, upload_id, number, payload.size) as spool:
            done = await self._send(request, headers, payload, spool.tee(payload))
            uploads.keep_part(url, upload_id, number, done.etag, spool)
        return _acknowledged(done)

    async def copy_part(self, request: S3Request) -> web.StreamResponse:
        headers = self._admit(request, arguments.COPY_PART, *_OF_PART)
        arguments.part_number(request.query.get("partNumber", ""))
        self._allow(arguments.take_source(headers))
        invite_body(request.http)
        return await answer_slowly(
            request.http, lambda wait: self._ask(request, headers, "CopyPartResult", on_wait=wait)
        )

    async def list_parts(self, request: S3Request) -> web.StreamResponse:
        headers = self._admit(request, CUSTOMER_KEY, "uploadId", "max-parts", "part-number-marker")
        return await answer_with(request.http, await self._ask(request, headers, "ListPartsResult"))

    async def complete_upload(self, request: S3Request) -> web.StreamResponse:
        url, headers = request.url, self._admit(request, arguments.COMPLETE, "uploadId")
        checksums = request.headers(("content-md5",))
        entries = (await read_list(Payload(request), checksums, _PARTS, self._bodies)).entries
        parts = [(arguments.part_number(part["PartNumber"]), part["ETag"]) for part in entries]
        body = document(_PARTS.root, entries_xml(_PARTS, entries))

        async def work(on_wait: OnWait) -> Result:
            async with self._writes.changing(url) as change:
                result = await self._ask(
                    request, headers, "CompleteMultipartUploadResult", body, on_wait=on_wait
                )
                with self._writes.uploads.join(url, request.query["uploadId"], parts) as spool:
                    if CUSTOMER_KEY.isdisjoint(headers):
                        change.keep(spool, result.etag)
            if (location := result.document.find("Location")) is not None:
                path = request.http.raw_path.partition("?")[0]
                location.text = f"{request.http.scheme}://{request.http.host}{quote(path, '/%')}"
            return result

        return await answer_slowly(request.http, work)

    async def abort_upload(self, request: S3Request) -> web.StreamResponse:
        headers = self._admit(request, (), "uploadId")
        self._writes.uploads.drop(request.url, request.query["uploadId"])
        return _acknowledged(await self._delete(request, headers), 204)

    def _admit(
        self, request: S3Request, names: Collection[str], *parameters: str
    ) -> dict[str, str]:
        """Make every refusal that needs no body, and give the headers to send on."""
        headers = passed_headers(request, names, parameters)
        self._writes.check(request.url)
        if request.query.get("uploadId") == "":
            # Some servers take an empty id for none, and would write or delete the object itself.
            raise no_such_upload(request.url)
        return headers

    async def _send(
        self,
        request: S3Request,
        headers: Mapping[str, str],
        payload: Payload,
        pieces: AsyncIterable[bytes],
    ) -> Acknowledgement:
        """The origin tests every checksum that is in a header, and keeps nothing if one fails."""

        async def put(body: RequestBody) -> Acknowledgement:
            sent = headers
            if payload.trailer is not None:
                sent, body = with_trailer(sent, body, payload.trailer)
            elif payload.sha256 is not None:
                sent = {**sent, SHA256: payload.sha256}
            return await self._writer.send("PUT", request.url, sent, request.query, body)

        return await self._writes.send_body(request.url, put, pieces, payload.size)

    async def _ask(
        self,
        request: S3Request,
        headers: Mapping[str, str],
        root_name: str,
        body: bytes | None = None,
        *,
        on_wait: OnWait | None = None,
    ) -> Result:
        method, url, query = request.http.method, request.url, request.query
        ask = partial(
            self._writer.ask, method, url, headers, query, root_name, body, on_wait=on_wait
        )
        return await self._writes.send(url, ask, slow=on_wait is not None)

    async def _delete(self, request: S3Request, headers: Mapping[str, str]) -> Acknowledgement:
        invite_body(request.http)
        send = partial(self._writer.send, "DELETE", request.url, headers, request.query)
        return await self._writes.send(request.url, send)


def _acknowledged(done: Acknowledgement, status: int = 200) -> web.Response:
    headers = [(name, value) for name, value in done.headers if name.startswith("x-amz-")]
    if done.etag:
        headers.append(("ETag", done.etag))
    return web.Response(status=status, headers=headers)
