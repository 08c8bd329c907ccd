"""Which S3 operation a request is, by its method, its target and what marks it."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from cacheproxy._daemon.origin.s3.origin import as_s3
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.s3 import listing
from cacheproxy._daemon.server.s3.arguments import COPY_SOURCE
from cacheproxy._daemon.server.s3.documents import (
    as_text,
    error_response,
    not_implemented,
    xml_response,
)
from cacheproxy._daemon.server.s3.reads import Reads
from cacheproxy._daemon.server.s3.requests import EXPECTED_OWNER, S3Request
from cacheproxy._daemon.server.s3.writes import Writes
from cacheproxy._protocol.errors import CacheProxyError

Handler = Callable[[S3Request], Awaitable[web.StreamResponse]]


class S3Front:
    probes: frozenset[str] = frozenset()

    def __init__(self, context: Context) -> None:
        self._service = context.service
        reads, writes = Reads(context.service), Writes(context)
        # The first operation whose marks, parameters or headers, are all in the request is taken.
        # It then refuses any argument that it does not know, so ?acl is never a plain PUT.
        self.routes: dict[tuple[str, str], dict[tuple[str, ...], Handler]] = {
            ("GET", "object"): {("uploadId",): writes.list_parts, (): reads.answer},
            ("HEAD", "object"): {(): reads.answer},
            ("PUT", "object"): {
                ("uploadId", COPY_SOURCE): writes.copy_part,
                ("uploadId",): writes.put_part,
                (COPY_SOURCE,): writes.copy,
                (): writes.put,
            },
            ("POST", "object"): {
                ("uploads",): writes.start_upload,
                ("uploadId",): writes.complete_upload,
            },
            ("DELETE", "object"): {("uploadId",): writes.abort_upload, (): writes.delete},
            ("GET", "bucket"): {("location",): self._location, (): self._list},
            ("HEAD", "bucket"): {(): self._head_bucket},
            ("POST", "bucket"): {("delete",): writes.delete_many},
        }

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        parsed = S3Request.of(request)
        target = "object" if parsed.url.key else "bucket"
        for marks, handler in self.routes.get((request.method, target), {}).items():
            if all(mark in parsed.query or mark in parsed.amz for mark in marks):
                return await handler(parsed)
        raise not_implemented(f"this {request.method} request for the {target}")

    def refuse(self, request: web.BaseRequest, error: CacheProxyError) -> web.StreamResponse:
        return error_response(request, error)

    async def _list(self, request: S3Request) -> web.StreamResponse:
        # A listing may leave the optional attributes out. s3torchconnector always asks for them.
        request.allow(listing.PARAMETERS, (EXPECTED_OWNER, "x-amz-optional-object-attributes"))
        if owner := request.headers((EXPECTED_OWNER,)):
            # Only the origin knows who owns the bucket.
            await self._head_bucket(request._replace(query={}, amz=owner))
        return await listing.answer_listing(self._service, request.url, request.query)

    async def _head_bucket(self, request: S3Request) -> web.StreamResponse:
        url, headers = request.url, self._admit_to_bucket(request)
        region = await self._service.forward(
            url, "bucket", lambda origin: as_s3(origin).head_bucket(url, headers)
        )
        return web.Response(headers={"x-amz-bucket-region": region} if region else None)

    async def _location(self, request: S3Request) -> web.StreamResponse:
        url, headers = request.url, self._admit_to_bucket(request, "location")
        region = await self._service.forward(
            url, "bucket", lambda origin: as_s3(origin).bucket_location(url, headers)
        )
        return xml_response("LocationConstraint", as_text(region))

    def _admit_to_bucket(self, request: S3Request, *parameters: str) -> dict[str, str]:
        request.allow(parameters, (EXPECTED_OWNER,))
        return request.headers((EXPECTED_OWNER,))
