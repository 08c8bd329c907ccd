"""The token as a SigV4 secret, against botocore's signer."""

import subprocess
import time
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest
from aiohttp.test_utils import make_mocked_request
from hypothesis import given
from hypothesis import strategies as st

from cacheproxy._daemon.server.signatures import check_signature
from cacheproxy._daemon.server.statuses import SignatureError
from tests.support.programs import require_environment
from tests.support.tokens import TOKEN, signed

HOST = "127.0.0.1:8471"
URL = f"http://{HOST}/data/a%20b?partNumber=1&uploadId=x%2By"
both_forms = pytest.mark.parametrize("expires_s", [None, 3600], ids=["header", "presigned"])


def verdict(method, target, headers):
    request = make_mocked_request(method, target, {"Host": HOST, **headers})
    try:
        check_signature(request, TOKEN.encode())
    except SignatureError as error:
        return error.s3_code
    return "accepted"


@both_forms
@given(key=st.text(), query=st.dictionaries(st.sampled_from(["a", "a-b", "B", "é"]), st.text()))
def test_any_key_and_query_verify(expires_s, key, query):
    url = f"http://{HOST}/data/{quote(key)}?{urlencode(query, quote_via=quote)}"
    headers = {"x-amz-meta-note": "two  spaces"}
    assert verdict("GET", *signed("GET", url, None, headers, expires_s=expires_s)) == "accepted"


def test_a_path_may_be_sent_less_encoded_than_it_was_signed():
    _, headers = signed("GET", f"http://{HOST}/data/year%3D2025")
    assert verdict("GET", "/data/year=2025", headers) == "accepted"


@both_forms
def test_a_signature_holds_for_one_request_only(expires_s):
    target, headers = signed("PUT", URL, None, {"x-amz-meta-a": "1"}, expires_s=expires_s)
    assert verdict("PUT", target, headers) == "accepted"
    for altered in [
        ("DELETE", target, headers),
        ("PUT", target.replace("a%20b", "a+b"), headers),
        ("PUT", target.replace("partNumber=1", "partNumber=2"), headers),
        ("PUT", target + "&acl", headers),
        ("PUT", target, headers | {"x-amz-meta-a": "2"}),
        ("PUT", target, headers | {"Host": "localhost:8471"}),
        ("PUT", *signed("PUT", URL, secret="another secret", expires_s=expires_s)),
    ]:
        assert verdict(*altered) == "SignatureDoesNotMatch", altered
    assert verdict("PUT", target, headers | {"x-amz-copy-source": "data/k"}) == "AccessDenied"


@pytest.mark.parametrize(
    ("expires_s", "later_s", "valid"),
    [
        (None, 800, True),
        (None, 1000, False),
        (None, -1000, False),
        (3600, 3500, True),
        (5, 60, False),
    ],
)
def test_a_signature_expires(monkeypatch, expires_s, later_s, valid):
    request, then = signed("GET", URL, expires_s=expires_s), time.time() + later_s
    monkeypatch.setattr(time, "time", lambda: then)
    assert verdict("GET", *request) == ("accepted" if valid else "RequestTimeTooSkewed")


def test_no_url_is_signed_for_over_a_week():
    assert verdict("GET", *signed("GET", URL, expires_s=8 * 86_400)) == "AccessDenied"


@given(data=st.data(), junk=st.text("0/,;=Zé ", max_size=3))
def test_a_damaged_signature_is_a_refusal_and_never_a_fault(data, junk):
    target, headers = signed("GET", URL)
    name = data.draw(st.sampled_from(["Authorization", "X-Amz-Date"]))
    text = headers[name]
    # The access key id is not signed, so the damage goes after it.
    at = data.draw(st.integers(text.find("/") + 1, len(text) - 1))
    headers[name] = f"{text[:at]}{junk}!{text[at + 1 :]}"
    assert verdict("GET", target, headers) != "accepted"


def test_real_clients_write_list_and_read_with_the_token(start_daemon, token_flag):
    python = require_environment("clients")
    writable = ("--allow-write=s3://data/", "--allow-write=gs://data/")
    daemon = start_daemon("--s3-listen=0", "--gcs-listen=0", token_flag, *writable)
    urls = daemon.context.addresses
    script = Path(__file__).with_name("clients_with_a_token.py")
    ran = subprocess.run(
        [python, "-P", script, urls["s3"], urls["gcs"], TOKEN], capture_output=True, text=True
    )
    assert ran.stdout.split() == ["boto3", "s3fs", "pyarrow", "obstore", "google"], ran.stderr
    assert not any(daemon.context.guards.refusals.values())
