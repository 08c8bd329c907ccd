"""Which of several failures a reader is told of."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from cacheproxy._daemon.origin.transfer import Transfer
from cacheproxy._protocol.errors import (
    OriginThrottledError,
    OriginTimeoutError,
    OriginUnavailableError,
)
from cacheproxy._protocol.urls import parse_url

URL = parse_url("s3://data/k")


def in_turn(*errors):
    """A call that raises each of these at once, and after them hangs."""
    left = list(errors)

    async def call(*_, **__):
        if left:
            raise left.pop(0)
        await asyncio.Event().wait()

    return call


@pytest.mark.parametrize("kind", [OriginUnavailableError, OriginThrottledError])
def test_an_attempt_that_the_deadline_cuts_short_does_not_hide_the_cause(daemon, kind):
    with daemon.impatient(), pytest.raises(kind, match="the cause"):
        daemon.call(daemon.service.forward, URL, "read", in_turn(kind("the cause")))


def test_a_later_failure_replaces_an_earlier_one(daemon, no_retries):
    call = in_turn(OriginUnavailableError("earlier"), OriginTimeoutError("later"))
    with pytest.raises(OriginTimeoutError, match="later"):
        daemon.call(daemon.service.forward, URL, "read", call)


def test_a_resume_that_the_deadline_cuts_short_does_not_hide_the_cause(bucket, daemon):
    bucket.put("k", b"body")

    async def read():
        with closing(await Transfer.begin(daemon.service.origins.client(URL), URL)) as transfer:
            download = transfer._download
            transfer._download = SimpleNamespace(
                is_at_hand=True,
                read=in_turn(OriginUnavailableError("the cause")),
                close=download.close,
            )
            bucket.inject("hang")
            with daemon.impatient():
                await transfer.read(4)

    with pytest.raises(OriginUnavailableError, match="the cause"):
        daemon.call(read)
