"""aiobotocore's S3 client, which names AWS's hosts and spells and parses the rare requests.

It sends nothing itself: its own session follows redirects, repeats a dropped request, and reads
an answer of any length. Its model of the service is large, so no client is made until it is used.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from multidict import CIMultiDict

from cacheproxy._daemon.origin.answer import Response
from cacheproxy._daemon.origin.endpoints import Endpoint
from cacheproxy._daemon.origin.lookup import Found
from cacheproxy._daemon.origin.refusals import Refusal, unintelligible
from cacheproxy._daemon.origin.s3.answers import with_late_status
from cacheproxy._protocol.errors import OriginRefusedError
from cacheproxy._protocol.urls import ObjectUrl, shown

# Takes a request's method, query and body. Gives a success and its body, or raises.
Send = Callable[[str, dict[str, str], bytes | None], Awaitable[tuple[Response, bytes]]]

_send: ContextVar[Send] = ContextVar("send")
# A session is for one thread at a time.
_session_lock = threading.Lock()


class HostForm(NamedTuple):
    """All that a bucket's host depends on, but its name and region."""

    # None means AWS.
    endpoint: str | None = None
    addressing: str = "virtual"
    fips: bool = False
    dualstack: bool = False
    accelerate: bool = False


def new_session(**options: Any) -> Any:
    """This blocks."""
    from aiobotocore.session import AioSession

    # They log tracebacks as warnings, and whole answers, keys included, for debugging.
    for library in ("botocore", "aiobotocore"):
        logging.getLogger(library).setLevel(logging.ERROR)
    return AioSession(**options)


def bucket_endpoint(bucket: str, region: str, form: HostForm) -> Endpoint:
    """Where the bucket's keys start. This blocks."""
    from botocore.exceptions import BotoCoreError

    try:
        client = _client(region, form)
        url = asyncio.run(client.generate_presigned_url("head_bucket", {"Bucket": bucket}))
    except BotoCoreError as error:
        raise OriginRefusedError(
            f"there is no host for {bucket} in {region} ({shown(str(error))}): check the region, "
            "AWS_USE_FIPS_ENDPOINT, AWS_USE_DUALSTACK_ENDPOINT and use_accelerate_endpoint"
        ) from None
    scheme, authority, path, _, _ = urlsplit(url)
    return Endpoint(scheme, authority, path.rstrip("/"))


def find_client() -> Found[Any]:
    """One for ``call``. It serves every region and endpoint, since only ``send`` knows those."""
    return Found(_client("us-east-1", HostForm()))


async def call(
    client: Any, operation: str, url: ObjectUrl, send: Send, **parameters: Any
) -> dict[str, Any] | Refusal:
    """The result, or the error that came inside a 200."""
    from botocore.exceptions import ClientError
    from botocore.parsers import ResponseParserError

    # The client takes some names for other kinds of bucket, and ``send`` has the real one.
    names = {"Bucket": "bucket"} | ({"Key": url.key} if url.key else {})
    _send.set(send)
    try:
        return dict(await getattr(client, operation)(**names, **parameters))
    except ClientError as error:
        fields = error.response.get("Error", {})
        # That code is botocore's own, for a body that it cannot parse.
        if (code := fields.get("Code") or "") != "500":
            return with_late_status(code, fields.get("Message") or "")
    except ResponseParserError:
        pass
    raise unintelligible(url, "something other than XML")


async def _before_send(request: Any, **_: object) -> Any:
    from aiobotocore.awsrequest import AioAWSResponse

    query = dict(parse_qsl(urlsplit(request.url).query, keep_blank_values=True))
    response, text = await _send.get()(request.method, query, request.body or None)
    body = asyncio.StreamReader()
    body.feed_data(text)
    body.feed_eof()
    return AioAWSResponse(request.url, response.status, CIMultiDict(response.headers), body)


@cache
def _plain_session() -> Any:
    """It reads no profile, since one that is missing or broken must not stop --anonymous."""
    nowhere = (None, None, os.devnull, None)
    files = {"config_file": nowhere, "credentials_file": nowhere}
    session = new_session(session_vars={"profile": (None, None, None, None), **files})
    session.register("before-send.s3", _before_send)
    return session


@lru_cache(maxsize=64)
def _client(region: str, form: HostForm) -> Any:
    from aiobotocore.config import AioConfig
    from botocore import UNSIGNED

    config = AioConfig(
        signature_version=UNSIGNED,
        use_fips_endpoint=form.fips,
        use_dualstack_endpoint=form.dualstack,
        s3={
            "addressing_style": form.addressing,
            "use_accelerate_endpoint": form.accelerate,
            "us_east_1_regional_endpoint": "regional",
        },
        ignore_configured_endpoint_urls=True,
        # Any other mode may ask the instance's metadata server.
        defaults_mode="legacy",
        retries={"mode": "standard", "total_max_attempts": 1},
        parameter_validation=False,
    )

    async def create() -> Any:
        # Leaving the block closes only the client's own connections.
        options = {"endpoint_url": form.endpoint, "config": config}
        async with _plain_session().create_client("s3", region, **options) as client:
            return client

    with _session_lock:
        return asyncio.run(create())
