"""Google's credentials and billing, against loopback stand-ins."""

import asyncio
import json
import logging
from urllib.parse import parse_qs

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from cacheproxy._daemon.origin.base import WriteOptions
from cacheproxy._daemon.origin.gcs.credentials import find_token
from cacheproxy._protocol.errors import AccessDeniedError, CredentialsError, OriginUnavailableError
from cacheproxy._protocol.urls import ObjectUrl
from tests.daemon.origin.scripted import answer, fetch, json_answer, object_answer

USER = {
    "type": "authorized_user",
    "client_id": "id",
    "client_secret": "s",
    "refresh_token": "hunter2",
}
FEDERATED = {"type": "external_account", "audience": "a", "subject_token_type": "jwt"}
UNAUTHORIZED = json_answer({"error": {"message": "Invalid Credentials"}}, 401)


def accepting(token):
    return lambda request: (
        object_answer()
        if request.headers.get("authorization") == f"Bearer {token}"
        else UNAUTHORIZED
    )


@pytest.fixture
async def issuer(serve, monkeypatch):
    """Both the token service and the metadata server. It gives access-token-1, then -2."""

    def issue(request):
        token = f"access-token-{len(server.requests)}"
        return json_answer({"access_token": token, "accessToken": token, "expires_in": 1800})

    server = await serve(issue)
    monkeypatch.setenv("GCE_METADATA_HOST", f"127.0.0.1:{server.port}")
    monkeypatch.delenv("NO_GCE_CHECK")
    return server


@pytest.fixture
def key_file(issuer, tmp_path, monkeypatch):
    path = tmp_path / "key.json"
    path.write_text(json.dumps({**USER, "token_uri": issuer.url}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    return path


def rewrite(path, issuer, fields):
    path.write_text(json.dumps({**fields, "token_uri": issuer.url, "token_url": issuer.url}))


async def test_a_service_account_signs_for_its_token(key_file, issuer, serve, connect):
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "a@b.test", "private_key": pem.decode()}
    rewrite(key_file, issuer, account)
    await fetch(connect("gs", (await serve(accepting("access-token-1"))).url))

    (assertion,) = parse_qs(issuer.requests[0].body.decode())["assertion"]
    claims = jwt.decode(assertion, key.public_key(), ["RS256"], audience=issuer.url)
    assert claims["iss"] == "a@b.test"
    assert "devstorage" in claims["scope"]


async def test_a_federated_identity_is_exchanged_and_impersonates(key_file, issuer, tmp_path):
    (tmp_path / "subject").write_text("subject-token")
    source = {"credential_source": {"file": str(tmp_path / "subject")}}
    rewrite(
        key_file, issuer, FEDERATED | source | {"service_account_impersonation_url": issuer.url}
    )
    found = await asyncio.to_thread(find_token)

    assert b"subject-token" in issuer.requests[0].body
    assert issuer.requests[1].headers["authorization"] == "Bearer access-token-1"
    assert found.value.value == "access-token-2"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_gclouds_login_is_found_however_saved(issuer, tmp_path, monkeypatch, encoding):
    text = json.dumps({**USER, "token_uri": issuer.url}, indent=1).replace("\n", "\r\n")
    (tmp_path / "application_default_credentials.json").write_bytes(text.encode(encoding))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    assert (await asyncio.to_thread(find_token)).lifetime_s == 1800
    assert b"refresh_token=hunter2" in issuer.requests[0].body


async def test_the_metadata_server_is_asked_directly(issuer, serve, monkeypatch):
    proxy = await serve(answer(500))
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert (await asyncio.to_thread(find_token)).value.value == "access-token-1"
    assert issuer.requests[0].headers["metadata-flavor"] == "Google"
    assert proxy.requests == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        ('{"private_key": "hunter2', "is not JSON"),
        ("{}", "has no type"),
        ("[]", "has no type"),
        ({"type": "service_account", "private_key": "hunter2"}, "lacks client_email"),
        ({"type": "service_account", "client_email": "a", "private_key": "hunter2"}, "no token"),
        (FEDERATED | {"credential_source": {"executable": {}}}, "not supported"),
        (FEDERATED | {"credential_source": {"environment_id": "aws1", "url": ""}}, "not supported"),
    ],
)
async def test_a_bad_file_is_refused_not_passed_over(key_file, issuer, connect, content, cause):
    if content is None:
        key_file.unlink()
    elif isinstance(content, str):
        key_file.write_text(content)
    else:
        rewrite(key_file, issuer, content)
    with pytest.raises(CredentialsError, match=rf"key\.json.*{cause}.*gcloud auth") as caught:
        await fetch(connect("gs", issuer.url))
    assert "hunter2" not in str(caught.value)
    assert issuer.requests == []


@pytest.mark.parametrize("check_is_off", [True, False])
async def test_absent_credentials_name_the_cure(serve, connect, monkeypatch, check_is_off):
    if not check_is_off:
        monkeypatch.delenv("NO_GCE_CHECK")  # The metadata host is a closed loopback port.
    server = await serve(lambda r: object_answer() if "public" in r.target else UNAUTHORIZED)
    origin = connect("gs", server.url)
    with pytest.raises(CredentialsError, match=r"no Google credentials.*--anonymous"):
        await fetch(origin)
    assert await fetch(origin, "public") == b"hello"


@pytest.mark.parametrize(
    ("status", "expected"), [(400, CredentialsError), (503, OriginUnavailableError)]
)
async def test_only_an_outage_of_the_issuer_is_retryable(
    key_file, issuer, connect, status, expected
):
    issuer.script = json_answer({"error": "hunter2"}, status)
    with pytest.raises(expected, match=str(status)) as caught:
        await fetch(connect("gs", issuer.url))
    assert "hunter2" not in str(caught.value)
    assert len(issuer.requests) == 1


async def test_a_secret_follows_no_redirect(key_file, issuer, serve, connect):
    elsewhere = await serve(answer(500))
    issuer.script = answer(307, "", {"Location": elsewhere.url})
    with pytest.raises(CredentialsError, match="redirects"):
        await fetch(connect("gs", elsewhere.url))
    assert elsewhere.requests == []


async def test_a_refused_token_is_renewed_once_for_all(key_file, issuer, serve, connect):
    server = await serve(None)
    origin = connect("gs", server.url)
    for count in (1, 2, 3):
        server.script = accepting(f"access-token-{count}")
        assert await asyncio.gather(*(fetch(origin) for _ in range(50))) == [b"hello"] * 50
        assert len(issuer.requests) == count


async def test_a_token_is_kept_out_of_errors_and_logs(key_file, serve, connect, caplog):
    caplog.set_level(logging.DEBUG)
    server = await serve(lambda request: answer(401, request.headers["authorization"]))
    with pytest.raises(CredentialsError, match="refuses") as caught:
        await fetch(connect("gs", server.url))
    assert "access-token" not in str(caught.value) + caplog.text
    assert len(server.requests) == 2


async def test_a_local_endpoint_gets_the_vms_token_only_by_asking(issuer, serve, connect):
    server = await serve(object_answer())
    origin = connect("gs", server.url)
    await fetch(origin)
    assert issuer.requests == []
    server.script = accepting("access-token-1")
    assert await fetch(origin) == b"hello"


@pytest.mark.parametrize("case", ["anonymous", "emulator", "clear text"])
async def test_some_endpoints_never_get_a_token(
    key_file, issuer, serve, connect, monkeypatch, case
):
    server = await serve(UNAUTHORIZED)
    if case == "anonymous":
        origin = connect("gs", server.url, anonymous=True)
    else:
        # The server is the proxy too, so that no name is looked up and nothing leaves loopback.
        monkeypatch.setenv("HTTP_PROXY", server.url)
        monkeypatch.setenv("HTTPS_PROXY", server.url)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        origin = connect("gs", None if case == "emulator" else "http://gcs.test")
    with pytest.raises(AccessDeniedError, match=r"--anonymous|sent no token"):
        await fetch(origin)
    assert ["authorization" in request.headers for request in server.requests] == [False]
    assert issuer.requests == []


async def test_the_billing_project_is_on_every_call(serve, connect):
    def requester_pays(request):
        if request.query.get("userProject") != "payer":
            message = "Bucket is a requester pays bucket but no user project provided."
            return json_answer({"error": {"message": message}}, 400)
        return object_answer(json.dumps({"name": "key", "generation": "1"}))

    server = await serve(requester_pays)
    paying, other = (
        connect("gs", server.url, gcs_billing_project="payer"),
        connect("gs", server.url),
    )
    for call in ("get", "stat", "list_page"):
        assert await getattr(paying, call)("data", "key")
        with pytest.raises(AccessDeniedError, match="--gcs-billing-project"):
            await getattr(other, call)("data", "key")


async def test_a_write_that_the_vms_scope_forbids_names_the_scope_and_no_role(serve, connect):
    denial = json_answer({"error": {"message": "Provided scope(s) are not authorized"}}, 403)
    writer = connect("gs", (await serve(denial)).url).writer
    with pytest.raises(AccessDeniedError, match="cloud-platform") as caught:
        await writer.put(ObjectUrl("gs", "data", "key"), b"", WriteOptions(), None)
    assert "Storage Object" not in str(caught.value)
