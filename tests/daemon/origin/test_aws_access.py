"""S3's credentials, regions and requester pays, against loopback stand-ins."""

import asyncio
import json
import logging
import re
import sys

import botocore.session
import pytest

from cacheproxy._daemon.origin.s3 import requests as s3_requests
from cacheproxy._daemon.origin.s3.credentials import find_keys, find_profile
from cacheproxy._daemon.origin.s3.sigv4 import AwsKeys
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    CredentialsError,
    OriginRefusedError,
    OriginUnavailableError,
    StartupError,
)
from tests.daemon.origin.scripted import (
    answer,
    fetch,
    in_an_hour,
    object_answer,
    s3_error,
    s3_page,
)


def signed_for(request):
    """The access key and the region."""
    return re.search(r"Credential=(.+?)/\d+/(.+?)/", request.headers["authorization"]).groups()


def success(request):
    return s3_page() if "list-type" in request.query else object_answer()


async def test_absent_credentials_name_the_cure_and_send_nothing(no_keys, serve, connect):
    server = await serve(success)
    with pytest.raises(CredentialsError, match=r"AWS_ACCESS_KEY_ID.*--anonymous"):
        await fetch(connect("s3", server.url))
    assert server.requests == []


async def test_anonymous_looks_for_nothing_and_signs_nothing(role, serve, connect):
    server = await serve(success)
    await fetch(connect("s3", server.url, anonymous=True))
    assert "authorization" not in server.requests[0].headers
    assert role.requests == []


async def test_a_roles_expiry_is_known(role):
    found = await asyncio.to_thread(find_keys, OriginSettings())
    assert 3000 < found.lifetime_s <= 3600


@pytest.mark.parametrize("call", ["get", "stat"])
async def test_an_expired_token_is_renewed_once_for_all(role, serve, connect, call):
    server = await serve(success)
    origin = connect("s3", server.url)
    await asyncio.gather(*(fetch(origin) for _ in range(50)))
    assert len(role.requests) == 1

    server.script = lambda r: (
        s3_error(400, "ExpiredToken") if signed_for(r)[0] == "KEY1" else success(r)
    )
    await asyncio.gather(*(getattr(origin, call)("data", "key") for _ in range(50)))
    assert len(role.requests) == 2
    assert server.requests[-1].headers["x-amz-security-token"] == "session-token-2"


async def test_a_denial_renews_nothing(role, serve, connect):
    origin = connect("s3", (await serve(s3_error(403, "AccessDenied"))).url)
    with pytest.raises(AccessDeniedError, match=r"s3:GetObject.*--requester-pays"):
        await fetch(origin)
    assert len(role.requests) == 1


async def test_a_token_is_kept_out_of_errors_and_logs(role, serve, connect, caplog):
    caplog.set_level(logging.DEBUG)
    server = await serve(lambda r: s3_error(400, "InvalidToken", r.headers["x-amz-security-token"]))
    with pytest.raises(CredentialsError, match="InvalidToken") as caught:
        await fetch(connect("s3", server.url))
    assert "session-token" not in str(caught.value) + caplog.text
    assert len(server.requests) == 2


async def test_a_rewritten_profile_is_noticed(config, serve, connect):
    profile = "[default]\naws_access_key_id = {}\naws_secret_access_key = secret\n"
    config.write_text(profile.format("OLD"))
    server = await serve(success)
    origin = connect("s3", server.url)
    await fetch(origin)

    config.write_text(profile.format("NEW"))
    server.script = lambda r: (
        success(r) if signed_for(r)[0] == "NEW" else s3_error(403, "InvalidAccessKeyId")
    )
    assert await fetch(origin) == b"hello"


async def test_a_credential_process_is_run(config, tmp_path, serve, connect):
    keys = json.dumps({"Version": 1, "AccessKeyId": "PROCESS", "SecretAccessKey": "secret"})
    (tmp_path / "keys.py").write_text(f"print({keys!r})")
    config.write_text(f"[default]\ncredential_process = '{sys.executable}' '{tmp_path}/keys.py'\n")
    server = await serve(success)
    await fetch(connect("s3", server.url))
    assert signed_for(server.requests[0])[0] == "PROCESS"


@pytest.fixture
async def sts(no_keys, serve, monkeypatch, tmp_path):
    server = await serve(
        answer(
            200,
            "<R><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>POD</AccessKeyId>"
            "<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
            f"<Expiration>{in_an_hour()}</Expiration>"
            "</Credentials></AssumeRoleWithWebIdentityResult></R>",
        )
    )
    (tmp_path / "token").write_text("identity-token")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/trainer")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", server.url)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    return server


async def test_a_web_identity_is_exchanged(sts, serve, connect):
    server = await serve(success)
    await fetch(connect("s3", server.url))
    assert b"identity-token" in sts.requests[0].body
    assert signed_for(server.requests[0])[0] == "POD"


@pytest.mark.parametrize(
    ("status", "expected"), [(403, CredentialsError), (503, OriginUnavailableError)]
)
async def test_only_an_outage_of_sts_is_worth_a_retry(sts, connect, status, expected):
    sts.script = answer(status, "<R><Error><Code>Nope</Code></Error></R>")
    with pytest.raises(expected, match="AssumeRoleWithWebIdentity answers 'Nope'"):
        await fetch(connect("s3", sts.url))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[default]\naws_access_key_id = KEY\n", "aws_secret_access_key"),
        ("[default]\ncredential_process = sh -c 'echo hunter2 >&2; exit 1'\n", "custom-process"),
        (
            "[default]\nrole_arn = arn\nmfa_serial = 1\nsource_profile = a\n"
            "[profile a]\naws_access_key_id = KEY\naws_secret_access_key = hunter2\n",
            "MFA",
        ),
    ],
)
async def test_a_broken_profile_is_explained(config, serve, connect, monkeypatch, text, cause):
    config.write_text(text)
    server = await serve(success)
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", server.url)
    with pytest.raises(CredentialsError, match=cause) as caught:
        await fetch(connect("s3", server.url))
    assert "hunter2" not in str(caught.value)
    assert server.requests == []


async def test_an_unreadable_config_is_named(config, serve, connect):
    config.write_text("no section, hunter2")
    with pytest.raises(StartupError, match="config cannot be parsed") as caught:
        await fetch(connect("s3", (await serve(success)).url))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "tokens", [[], ["AWS_SESSION_TOKEN"], ["AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"]]
)
def test_keys_in_variables_are_those_that_the_chain_finds(monkeypatch, tokens):
    for variable in tokens:
        monkeypatch.setenv(variable, variable.lower())
    chain = botocore.session.get_session().get_credentials()
    expected = AwsKeys(chain.access_key, chain.secret_key, chain.token)
    assert find_keys(OriginSettings()).value == expected


def test_a_line_break_after_a_secret_is_ignored(monkeypatch):
    clean = find_keys(OriginSettings())
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{clean.value.secret_key}\r\n")
    assert find_keys(OriginSettings()) == clean


def test_the_first_region_is_the_flags_then_a_variables_then_the_profiles(config, monkeypatch):
    config.write_text("[default]\nregion = from-profile\n")
    assert find_profile(OriginSettings(s3_region="from-flag")).value.region == "from-flag"
    monkeypatch.setenv("AWS_REGION", "from-variable")
    assert find_profile(OriginSettings()).value.region == "from-variable"
    monkeypatch.delenv("AWS_REGION")
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert find_profile(OriginSettings()).value.region == "from-profile"


def in_region(region, refusal):
    return lambda request: success(request) if signed_for(request)[1] == region else refusal


MOVED = s3_error(301, "PermanentRedirect", headers={"x-amz-bucket-region": "eu-west-1"})
MALFORMED = s3_error(400, "AuthorizationHeaderMalformed", extra="<Region>eu-west-1</Region>")


@pytest.mark.parametrize("refusal", [MOVED, MALFORMED], ids=["header", "body"])
async def test_one_request_finds_the_region_for_all(serve, connect, monkeypatch, refusal):
    monkeypatch.setattr(s3_requests, "_DISCOVERY_WAIT_S", 600)
    server = await serve(in_region("eu-west-1", refusal))
    origin = connect("s3", server.url)
    assert await asyncio.gather(*(fetch(origin) for _ in range(50))) == [b"hello"] * 50
    assert len(server.requests) == 51


@pytest.mark.parametrize("refusal", [MOVED, MALFORMED], ids=["header", "body"])
@pytest.mark.parametrize("call", ["stat", "list_page"])
async def test_any_call_finds_the_region(serve, connect, refusal, call):
    server = await serve(in_region("eu-west-1", refusal))
    assert await getattr(connect("s3", server.url), call)("data", "key")
    assert signed_for(server.requests[-1])[1] == "eu-west-1"


async def test_each_bucket_keeps_its_own_region(serve, connect):
    far, near = in_region("eu-west-1", MOVED), in_region("us-east-1", answer(400))
    server = await serve(lambda r: far(r) if r.target.startswith("/far/") else near(r))
    origin = connect("s3", server.url)
    for bucket in ["far", "near"] * 2:
        await fetch(origin, bucket=bucket)
    assert len(server.requests) == 5


async def test_a_first_request_that_hangs_does_not_hold_the_rest(bucket, connect, monkeypatch):
    monkeypatch.setattr(s3_requests, "_DISCOVERY_WAIT_S", 0)
    bucket.put("key", b"hello")
    origin = connect("s3", bucket.endpoint)
    with bucket.hold(times=1) as gate:
        first = asyncio.create_task(fetch(origin))
        await gate.arrived(1)
        assert await fetch(origin) == b"hello"
    assert await first == b"hello"


@pytest.mark.parametrize(("region", "requests"), [("eu-west-1", 2), ("host.test/x", 1)])
async def test_a_region_that_is_no_help_ends_in_an_error(serve, connect, region, requests):
    server = await serve(answer(301, "", {"x-amz-bucket-region": region}))
    with pytest.raises(OriginRefusedError):
        await fetch(connect("s3", server.url))
    assert len(server.requests) == requests


@pytest.mark.parametrize("pays", [True, False])
async def test_requester_pays_is_signed_on_every_call_if_set(serve, connect, pays):
    server = await serve(success)
    origin = connect("s3", server.url, requester_pays=pays)
    for call in (origin.get, origin.stat, origin.list_page):
        await call("data", "key")
    for request in server.requests:
        assert request.headers.get("x-amz-request-payer") == ("requester" if pays else None)
        assert ("x-amz-request-payer" in request.headers["authorization"]) == pays


def test_a_profile_of_aws_login_names_the_library_that_a_plain_install_lacks(config, monkeypatch):
    monkeypatch.setattr("aiobotocore.credentials.EC", None)
    config.write_text("[default]\nlogin_session = arn:aws:iam::123456789012:user/me\n")
    with pytest.raises(CredentialsError, match=r"pip install .botocore\[crt\]"):
        find_keys(OriginSettings())
