"""Metadata servers that are late, or absent. Each is a loopback stand-in, on a virtual clock."""

import asyncio
import os
import time
from types import SimpleNamespace

import pytest

from cacheproxy._daemon.origin import instance, lookup
from cacheproxy._daemon.origin.gcs import credentials as google
from cacheproxy._daemon.origin.s3 import instance as ec2
from cacheproxy._protocol.errors import CredentialsError, OriginUnavailableError, StartupError
from tests.daemon.origin.scripted import (
    ThenClose,
    answer,
    fetch,
    in_an_hour,
    json_answer,
    object_answer,
)
from tests.daemon.origin.test_aws_access import signed_for
from tests.daemon.origin.test_google_access import UNAUTHORIZED

TROUBLES = {"dropped": ThenClose(b""), "throttled": answer(429), "failing": answer(503)}


def healthy(request):
    name = request.target.rstrip("/").rpartition("/")[2]
    if "computeMetadata" in request.target:
        return json_answer({"access_token": "of-the-vm", "expires_in": 1800})
    if name == "role":
        keys = {"AccessKeyId": "ROLE", "SecretAccessKey": "s", "Token": "t"}
        return json_answer({**keys, "Expiration": in_an_hour()})
    if name != "token" and request.headers.get("x-aws-ec2-metadata-token") != "leave":
        return answer(401)
    return answer(
        200, {"token": "leave", "security-credentials": "role", "region": "eu-west-1"}[name]
    )


@pytest.fixture
def clock(monkeypatch):
    """Each pause of a search takes two of its seconds, and no real time."""
    clock = SimpleNamespace(now=0.0)

    async def sleep(_):
        clock.now += 2

    monkeypatch.setattr(
        lookup, "time", SimpleNamespace(monotonic=lambda: clock.now, time=time.time)
    )
    monkeypatch.setattr(lookup, "asyncio", SimpleNamespace(**{**vars(asyncio), "sleep": sleep}))
    return clock


@pytest.fixture
async def metadata(serve, monkeypatch):
    server = await serve(healthy)
    monkeypatch.setenv("GCE_METADATA_HOST", f"127.0.0.1:{server.port}")
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
    for name in ("NO_GCE_CHECK", "AWS_EC2_METADATA_DISABLED", "AWS_ACCESS_KEY_ID"):
        monkeypatch.delenv(name)
    return server


@pytest.fixture
async def private(serve):
    return await serve(lambda r: object_answer() if "authorization" in r.headers else UNAUTHORIZED)


@pytest.mark.parametrize("trouble", TROUBLES)
async def test_an_outage_of_eight_seconds_fails_no_first_read(
    store, metadata, private, connect, clock, trouble
):
    metadata.script = lambda request: TROUBLES[trouble] if clock.now < 8 else healthy(request)
    assert await fetch(connect(store, private.url)) == b"hello"
    assert clock.now == 8


async def test_a_role_that_is_assumed_from_the_instances_waits_too(
    metadata, private, connect, clock, monkeypatch, tmp_path
):
    (tmp_path / "config").write_text(
        "[default]\nrole_arn = a\ncredential_source = Ec2InstanceMetadata\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", private.url)
    metadata.script = answer(429)
    with pytest.raises(OriginUnavailableError, match="answers 429"):
        await fetch(connect("s3", private.url))
    assert clock.now > 8


async def test_an_outage_that_lasts_is_named_and_may_be_retried(
    store, metadata, private, connect, clock
):
    metadata.script = answer(503)
    with pytest.raises(OriginUnavailableError, match=r"metadata server at .* answers 503"):
        await fetch(connect(store, private.url))
    assert clock.now == 16


async def test_a_machine_with_no_role_fails_at_once(store, metadata, private, connect, clock):
    metadata.script = lambda request: healthy(request) if request.method == "PUT" else answer(404)
    with pytest.raises(CredentialsError, match="--anonymous"):
        await fetch(connect(store, private.url))
    assert clock.now == 0


@pytest.mark.parametrize("vendor", ["LENOVO", "Amazon EC2", "Google"])
async def test_only_a_clouds_own_machine_waits_for_a_server_that_is_absent(
    store, private, connect, clock, monkeypatch, tmp_path, vendor
):
    # The usual addresses become a closed loopback port.
    closed = os.environ["GCE_METADATA_HOST"]
    monkeypatch.setattr(google, "_METADATA_HOST", closed)
    monkeypatch.setattr(ec2, "_ADDRESSES", {"ipv4": f"http://{closed}"})
    # botocore's variable stays as it is, and only our own question goes without it.
    monkeypatch.setattr(
        "cacheproxy._daemon.origin.s3.credentials.check_role_is_absent",
        lambda _: ec2.check_role_is_absent(SimpleNamespace(get=lambda name: "")),
    )
    for name in ("NO_GCE_CHECK", "GCE_METADATA_HOST", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    (tmp_path / "vendor").write_text(vendor)
    monkeypatch.setattr(instance, "_FIRMWARE_VENDOR", tmp_path / "vendor")
    waits = vendor == {"s3": "Amazon EC2", "gs": "Google"}[store]
    with pytest.raises(OriginUnavailableError if waits else CredentialsError):
        await fetch(connect(store, private.url))
    assert (clock.now > 8) == waits


async def test_a_container_beyond_the_hop_limit_fails_at_once(metadata, monkeypatch):
    async def only_the_token_is_lost(request):
        return await asyncio.Event().wait() if request.method == "PUT" else healthy(request)

    metadata.script = only_the_token_is_lost
    monkeypatch.setattr(ec2, "_TIMEOUT_S", 0.5)
    await asyncio.to_thread(ec2.check_role_is_absent, ec2.AwsConfig(None))
    assert [request.method for request in metadata.requests] == ["PUT", "GET"]


@pytest.fixture
async def tunnel(serve, monkeypatch):
    """A proxy that opens none, so that nothing leaves this machine."""
    proxy = await serve(answer(502))
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    return proxy


@pytest.mark.parametrize("outage_s", [0, 8])
async def test_with_no_region_the_instances_own_is_tried(
    metadata, tunnel, connect, clock, outage_s
):
    metadata.script = lambda request: answer(429) if clock.now < outage_s else healthy(request)
    with pytest.raises(OriginUnavailableError):
        await fetch(connect("s3", None))
    assert [request.target for request in tunnel.requests] == [
        "data.s3.eu-west-1.amazonaws.com:443"
    ]


async def test_a_guess_that_fails_names_the_flag_and_asks_again(
    metadata, tunnel, connect, monkeypatch
):
    monkeypatch.setattr(lookup, "FAILURE_REMEMBERED_S", 0)
    metadata.script = lambda request: healthy(request) if tunnel.requests else answer(503)
    origin = connect("s3", None, anonymous=True)
    with pytest.raises(OriginUnavailableError, match=r"us-east-1.*--s3-region"):
        await fetch(origin)
    with pytest.raises(OriginUnavailableError, match="eu-west-1"):
        await fetch(origin)


async def test_another_partition_is_never_guessed(metadata, tunnel, connect):
    metadata.script = lambda it: answer(200, "cn-north-1") if "region" in it.target else healthy(it)
    with pytest.raises(StartupError, match=r"cn-north-1.*--s3-region"):
        await fetch(connect("s3", None))
    assert tunnel.requests == []


async def test_another_store_is_not_signed_for_the_instances_region(
    metadata, tunnel, private, connect
):
    await fetch(connect("s3", private.url))
    assert signed_for(private.requests[0]) == ("ROLE", "us-east-1")
