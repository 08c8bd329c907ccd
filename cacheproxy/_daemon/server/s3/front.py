"""Which S3 operation a request is, by its method, its target and what marks it."""

from aiohttp import web
from msgspec.structs import replace

from cacheproxy._daemon.origin.s3.origin import as_s3
from cacheproxy._daemon.server.context import Context
from cacheproxy._daemon.server.requests import Operations, StoreRequest, dispatch
from cacheproxy._daemon.server.s3 import forwarded, listing, writes
from cacheproxy._daemon.server.s3.documents import error_response
from cacheproxy._daemon.server.s3.reads import read
from cacheproxy._daemon.server.s3.requests import COPY_SOURCE, EXPECTED_OWNER, parse_request
from cacheproxy._daemon.server.statuses import S3Error, not_implemented
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    BucketNotFoundError,
    CacheProxyError,
    CredentialsError,
)


class S3Front:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.routes: Operations[StoreRequest] = {
            ("GET", "object"): {
                ("uploadId",): writes.list_parts,
                **{(row.mark,): row for row in forwarded.OF_OBJECT},
                (): read,
            },
            ("HEAD", "object"): {(): read},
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
            ("GET", "bucket"): {**{(row.mark,): row for row in forwarded.OF_BUCKET}, (): _list},
            ("PUT", "bucket"): {(): _create_bucket},
            ("HEAD", "bucket"): {(): _head_bucket},
            ("POST", "bucket"): {("delete",): writes.delete_many},
        }

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        return await dispatch(self.routes, parse_request(self._context, request))

    def refuse(self, request: web.BaseRequest, error: CacheProxyError) -> web.StreamResponse:
        return error_response(request, error)


async def _list(request: StoreRequest) -> web.Response:
    # A listing may leave the optional attributes out. s3torchconnector always asks for them.
    request.allow(listing.PARAMETERS, (EXPECTED_OWNER, "x-amz-optional-object-attributes"))
    if owner := request.headers((EXPECTED_OWNER,)):
        # Only the origin knows who owns the bucket.
        await _head_bucket(replace(request, query={}, amz=owner))
    return await listing.answer_listing(request)


async def _head_bucket(request: StoreRequest) -> web.Response:
    request.allow((), (EXPECTED_OWNER,))
    url, headers = request.url, request.headers((EXPECTED_OWNER,))
    region = await request.service.forward(
        url, "bucket", lambda origin: as_s3(origin).head_bucket(url, headers)
    )
    return web.Response(headers={"x-amz-bucket-region": region} if region else None)


async def _create_bucket(request: StoreRequest) -> web.Response:
    """Some clients make sure of a bucket before they write to it. Nothing is ever created."""
    request.allow((), request.amz)
    name = request.service.allow(request.url, "bucket").bucket
    try:
        await _head_bucket(replace(request, amz={}))
    except BucketNotFoundError:
        raise not_implemented(f"CreateBucket, and {name} does not exist") from None
    except AccessDeniedError as error:
        # Only a bucket that exists denies access. A role may write a prefix and not list it all.
        if isinstance(error, CredentialsError):
            raise
    raise S3Error(409, "BucketAlreadyOwnedByYou", f"the bucket {name} exists: use it as it is")
