"""The self-test on real servers, and on a simulated bucket that breaks one assumption at a time."""

import gzip
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cacheproxy._cli import main
from cacheproxy._demo.bucket import Behaviour, Synthetic
from cacheproxy._demo.bucket.answers import RefusalError, document
from cacheproxy._demo.bucket.contents import InMemory
from cacheproxy._demo.bucket.responder import Responder
from cacheproxy._doctor.self_test.reads import ReadChecks

KEYS = [f"train/patients-{n % 2}/{n}" for n in range(8)]
DOCS = Path(__file__).parents[2] / "docs" / "clouds.md"


@pytest.fixture
def filled(bucket):
    for key in KEYS:
        bucket.put(key, key.encode() * 500)
    return bucket


@pytest.fixture
def self_test(doctor):
    """Gives each check's outcome by its name, once the exit code is seen to agree with them."""

    def run(store, *flags, writes=False, bucket="data", prefix="train/"):
        flags += (f"--write-prefix={store}://{bucket}/tmp",) if writes else ()
        code, report = doctor(f"--self-test={store}://{bucket}/{prefix}", *flags)
        checks = {outcome["check"]: outcome for outcome in report["checks"]}
        assert code == (1 if named(checks, "failed") else 0)
        assert "patients" not in json.dumps(report)
        return checks

    return run


@pytest.fixture
def tamper(monkeypatch):
    """``tamper(change)`` has ``change(call, answer)`` answer, where ``answer()`` is the truth."""
    decide = Responder._decide

    def install(change):
        def changed(responder, request, dialect, call, faults):
            try:
                return change(call, lambda: decide(responder, request, dialect, call, faults))
            except RefusalError as refusal:
                return dialect.refuse(call, refusal)

        monkeypatch.setattr(Responder, "_decide", changed)

    return install


def named(checks, result):
    return {name for name, outcome in checks.items() if outcome["result"] == result}


def left_in(bucket):
    """The keys and the unfinished uploads."""
    objects = bucket._objects
    return [*objects._buckets["data"], *objects.uploads]


def on_real_server(server, self_test, name):
    for key in KEYS:
        server.put(name, key, key.encode() * 500)
    flag = f"--{'s3' if server.store == 's3' else 'gcs'}-endpoint={server.endpoint}"
    return self_test(server.store, flag, writes=True, bucket=name)


@pytest.mark.parametrize("has_versions", [False, True])
def test_it_passes_on_minio_and_leaves_nothing(minio, self_test, has_versions):
    name, client = minio.new_bucket(), minio.client
    if has_versions:
        client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    checks = on_real_server(minio, self_test, name)
    assert checks.keys() - named(checks, "passed") == named(checks, "unchecked") == {"region"}
    left = client.list_object_versions(Bucket=name)
    assert [version["Key"] for version in left["Versions"]] == sorted(KEYS)
    assert "DeleteMarkers" not in left
    assert "Uploads" not in client.list_multipart_uploads(Bucket=name)


def test_on_fake_gcs_server_only_its_own_two_gaps_fail(fake_gcs, self_test):
    checks = on_real_server(fake_gcs, self_test, fake_gcs.new_bucket())
    assert named(checks, "failed") == {"upload_checksum", "conditional_parts"}
    assert named(checks, "unchecked") == {"credentials", "renewal"}


# Ways to break an assumption


def ignoring(*names):
    def change(call, answer):
        call.query = {name: value for name, value in call.query.items() if name not in names}
        call.headers = call.headers.copy()
        for name in names:
            call.headers.popall(name, None)
        return answer()

    return change


def refusing(status, code=None, message=None):
    def change(call, answer):
        raise RefusalError(status, code, message)

    return change


def when(applies, change):
    return lambda call, answer: change(call, answer) if applies(call) else answer()


def rewriting(edit):
    def change(call, answer):
        true = answer()
        body = edit(true.content.read(true.start, true.end))
        return true._replace(content=InMemory(body), start=0, end=len(body))

    return change


def with_header(name, value_for):
    def change(call, answer):
        true = answer()
        return true._replace(headers={**true.headers, name: value_for(call)})

    return change


def reversed_items(body):
    page = json.loads(body)
    return json.dumps({**page, "items": page.get("items", [])[::-1]}).encode()


def one_etag(call, answer):
    return with_header("ETag", lambda _: '"same"')(call, lambda: ignoring("If-Match")(call, answer))


def pinned_version_echoed(call, answer):
    asked = call.headers["If-Match"]
    return with_header("ETag", lambda _: asked)(call, lambda: ignoring("If-Match")(call, answer))


def parts_swapped(call, answer):
    request = json.loads(call.body.read())
    request["sourceObjects"].reverse()
    call.body = InMemory(json.dumps(request).encode())
    return answer()


def unzipped(call, answer):
    return rewriting(gzip.decompress)(call, answer)


def pretending(call, answer):
    return document(b"", "text/plain", 204)


def is_op(op, suffix=""):
    return lambda call: call.op == op and call.key.endswith(suffix)


def is_deletion(call):
    return call.method == "DELETE"


def is_pinned(call):
    return "If-Match" in call.headers or "ifGenerationMatch" in call.query


def is_inner_range(call):
    return call.headers.get("Range") == "bytes=2048-4094"


def is_whole_range(call):
    return call.headers.get("Range") == f"bytes=0-{len(KEYS[0]) * 500 - 1}"


def is_absent(call):
    return "cacheproxy-absent" in call.key


def is_compose(call):
    return call.path.endswith("/compose")


GARBLED = rewriting(bytes.swapcase)
WITHOUT_FOLDERS = rewriting(lambda body: body.replace(b"CommonPrefixes", b"Other"))
BROKEN_READS = [
    ("connection", "s3", refusing(404, "NoSuchBucket")),
    ("connection", "s3", refusing(403, "RequestTimeTooSkewed")),
    ("region", "s3", refusing(301, "PermanentRedirect")),
    ("credentials", "s3", refusing(403, "SignatureDoesNotMatch")),
    ("credentials", "gs", refusing(403)),
    ("listing", "s3", rewriting(lambda body: body.replace(b"Contents", b"Other"))),
    ("listing_order", "gs", when(is_op("list"), rewriting(reversed_items))),
    ("paging", "s3", rewriting(lambda body: body.replace(b">true<", b">false<"))),
    ("paging", "gs", ignoring("pageToken")),
    ("start_after", "s3", ignoring("start-after")),
    ("start_after", "gs", ignoring("startOffset")),
    ("folders", "s3", WITHOUT_FOLDERS),
    ("folders", "gs", ignoring("delimiter")),
    ("versions", "s3", rewriting(lambda body: body.replace(b"<ETag>", b"<ETag>x"))),
    ("ranges", "s3", ignoring("Range")),
    ("ranges", "gs", ignoring("Range")),
    ("ranges", "gs", when(is_inner_range, GARBLED)),
    ("version_pinning", "gs", when(is_pinned, refusing(412))),
    ("version_pinning", "s3", when(is_pinned, pinned_version_echoed)),
    ("checksums", "s3", when(is_whole_range, GARBLED)),
    ("checksums", "gs", when(is_whole_range, GARBLED)),
    ("missing_key", "s3", when(is_absent, refusing(403))),
]
BROKEN_WRITES = [
    ("put", "s3", when(lambda call: call.method == "PUT", refusing(403))),
    ("read_after_write", "gs", when(is_op("stat", "/object"), refusing(404))),
    ("read_after_write", "s3", ignoring("x-amz-meta-n")),
    ("overwrite", "s3", when(lambda call: call.key.endswith("/object"), one_etag)),
    ("conditional_put", "s3", ignoring("If-None-Match")),
    ("conditional_put", "s3", when(is_op("write"), ignoring("If-Match"))),
    ("conditional_put", "gs", when(is_op("write"), ignoring("ifGenerationMatch"))),
    ("upload_checksum", "s3", ignoring("Content-MD5")),
    ("parts", "gs", when(is_compose, parts_swapped)),
    ("parts", "s3", when(lambda call: call.query.get("partNumber") == "2", refusing(500))),
    ("conditional_parts", "gs", when(is_compose, ignoring("ifGenerationMatch"))),
    ("key_names", "s3", when(is_op("list"), rewriting(lambda body: body.replace(b"%2B", b"+")))),
    ("stored_gzip", "s3", when(is_op("get", "/zipped"), unzipped)),
]
# What the same fault breaks as well.
ALSO = {
    "listing_order": {"paging", "start_after"},
    "overwrite": {"read_after_write", "conditional_parts"},
    "conditional_put": {"conditional_parts"},
    "version_pinning": {"checksums"},
}


@pytest.mark.parametrize(
    ("check", "store", "change"),
    BROKEN_READS + BROKEN_WRITES,
    ids=[f"{check}-{store}" for check, store, _ in BROKEN_READS + BROKEN_WRITES],
)
def test_each_check_fails_where_its_assumption_is_broken(
    filled, self_test, tamper, check, store, change
):
    tamper(change)
    checks = self_test(store, writes=(check, store, change) in BROKEN_WRITES)
    assert named(checks, "failed") - ALSO.get(check, set()) == {check}, checks
    assert "broke with" not in checks[check]["detail"]
    # An origin's error has its cure after a colon.
    assert checks[check]["cure"] or ": " in checks[check]["detail"]
    assert left_in(filled) == sorted(KEYS)


def test_objects_that_stay_fail_delete_and_clean_up_which_names_their_folder(
    filled, self_test, tamper
):
    tamper(when(is_deletion, pretending))
    checks = self_test("gs", writes=True)
    assert named(checks, "failed") == {"delete", "clean_up"}
    (folder,) = {key.split("/")[1] for key in left_in(filled) if key.startswith("tmp/")}
    assert f"Delete {folder}/ under" in checks["clean_up"]["cure"]


def test_every_check_is_documented_and_has_a_fault(filled, self_test):
    checks = self_test("gs")
    elsewhere = {"renewal", "delete", "clean_up"}
    assert checks.keys() == {check for check, *_ in BROKEN_READS + BROKEN_WRITES} | elsewhere
    assert [check for check in checks if f"`{check}`" not in DOCS.read_text()] == []


# Credentials


def credential_process(tmp_path, monkeypatch, second):
    """Its first answer is good for ever, and its second is the output of ``second``."""
    keys = '{"Version": 1, "AccessKeyId": "id%s", "SecretAccessKey": "s", "SessionToken": "t"%s}'
    lasting = ', "Expiration": "2200-01-01T00:00:00Z"'
    later = {"new": f"echo '{keys % (2, lasting)}'", "endless": f"echo '{keys % (1, '')}'"}
    script = tmp_path / "keys.sh"
    script.write_text(
        f"if mkdir {tmp_path}/asked; then echo '{keys % (1, lasting)}'\n"
        f"else {later.get(second, 'exit 1')}; fi"
    )
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {script}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.mark.parametrize(
    ("second", "result"), [("new", "passed"), ("endless", "unchecked"), ("fails", "failed")]
)
def test_renewal_asks_the_source_of_aws_credentials_again(
    filled, self_test, tmp_path, monkeypatch, second, result
):
    credential_process(tmp_path, monkeypatch, second)
    checks = self_test("s3")
    assert (checks["credentials"]["result"], checks["renewal"]["result"]) == ("passed", result)
    assert ("Credential=id2/" in filled.log[-1].headers["Authorization"]) == (second == "new")


def test_a_session_token_in_a_variable_fails_renewal(filled, self_test, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "temporary")
    assert named(self_test("s3"), "failed") == {"renewal"}


@pytest.mark.parametrize("accepts_later_tokens", [True, False])
def test_renewal_tries_a_new_google_token_on_the_bucket(
    filled, self_test, tamper, tmp_path, monkeypatch, accepts_later_tokens
):
    def issue_or_check(call, answer):
        if call.bucket == "token":
            token = {"access_token": f"token-{filled.count('write')}", "expires_in": 3600}
            return document(json.dumps(token).encode(), "application/json")
        if not accepts_later_tokens and call.headers["Authorization"] != "Bearer token-1":
            raise RefusalError(401)
        return answer()

    tamper(issue_or_check)
    login = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "x")
    login |= {"type": "authorized_user", "token_uri": f"{filled.endpoint}/token"}
    (tmp_path / "login.json").write_text(json.dumps(login))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))
    checks = self_test("gs")
    assert checks["credentials"]["result"] == "passed"
    assert checks["renewal"]["result"] == ("passed" if accepts_later_tokens else "failed")


# What is not checked does not pass


def test_too_little_to_check_with_is_not_a_pass(bucket, self_test):
    bucket.put("train/one", b"bytes", checksum=None)
    checks = self_test("s3", "--anonymous", "--allow-write=s3://data/")
    assert named(checks, "failed") == set()
    assert named(checks, "passed") == {
        *("connection", "region", "listing"),
        *("versions", "ranges", "version_pinning", "missing_key"),
    }
    assert bucket.count("write") == 0


def test_a_role_that_may_not_list_has_one_object_checked(filled, self_test):
    filled.behaviour = Behaviour(deny_listing=True)
    checks = self_test("s3", prefix=KEYS[0])
    assert named(checks, "failed") == {"listing", "missing_key"}
    assert {"ranges", "checksums", "renewal"} <= named(checks, "passed")


def test_a_bucket_that_does_not_answer_fails_once_and_is_not_written_to(filled, self_test):
    filled.inject("hang")
    checks = self_test("s3", "--first-byte-timeout=0.1", writes=True)
    assert (named(checks, "failed"), named(checks, "passed")) == ({"connection"}, set())
    assert filled.count("write") == 0


# Safety and cost


@pytest.mark.parametrize("store", ["s3", "gs"])
def test_it_stays_within_its_folder_and_its_stated_cost(bucket, self_test, store):
    for key in KEYS:
        bucket.put(key, Synthetic(8 * 2**20, 1))
    mine = {key: bucket.put(key, b"mine") for key in ("tmp", "tmp/object", "tmpobject")}
    bucket.behaviour = Behaviour(empty_pages=True)
    checks = self_test(store, writes=True)
    assert (named(checks, "failed"), checks["checksums"]["result"]) == (set(), "passed")

    writes = [call for call in bucket.log if call.op == "write"]
    (folder,) = {re.match("tmp/cacheproxy-self-test-[0-9a-f]{32}/", c.key)[0] for c in writes}
    assert all(bucket.get(key) is stored for key, stored in mine.items())
    assert left_in(bucket) == sorted([*KEYS, *mine])
    reads = next(place for place, call in enumerate(bucket.log) if call.key == folder)
    assert reads <= 50
    assert len(bucket.log) <= 160
    assert bucket.sent_bytes() <= 13.2 * 2**20
    assert sum(int(call.headers.get("Content-Length", 0)) for call in writes) <= 5.1 * 2**20


def test_it_writes_nothing_that_it_may_not_delete(filled, self_test, tamper):
    tamper(when(is_deletion, refusing(403)))
    checks = self_test("s3", writes=True)
    assert named(checks, "failed") == {"put"}
    assert [call.method for call in filled.log if call.op == "write"] == ["DELETE"]


def test_a_server_that_lists_other_keys_gets_none_of_them_deleted(filled, self_test, tamper):
    def whole_bucket(call, answer):
        call.key = ""
        return answer()

    filled.put("other", b"mine")
    tamper(when(is_op("list"), whole_bucket))
    assert named(self_test("gs", writes=True), "failed") == {"connection"}
    assert left_in(filled) == sorted([*KEYS, "other"])


@pytest.mark.parametrize(("store", "number"), [("s3", signal.SIGINT), ("gs", signal.SIGTERM)])
def test_a_signal_during_a_write_leaves_nothing(filled, store, number):
    # The start of an upload on S3, and its first part on GCS: done, but not yet answered.
    with filled.hold(op="write", nth=9, times=1, decided=True) as gate:
        command = [sys.executable, "-m", "cacheproxy", "doctor", "--json"]
        command += [f"--proxy=http://{os.environ['GCE_METADATA_HOST']}"]
        command += [f"--{name}-endpoint={filled.endpoint}" for name in ("s3", "gcs")]
        command += [f"--self-test={store}://data/train/", f"--write-prefix={store}://data/tmp/"]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
            gate.wait(timeout_s=60)
            assert "/parts" in gate.calls[0].key
            assert "writing in" in process.stderr.readline()
            for _ in range(2):
                process.send_signal(number)
                assert "stopping" in process.stderr.readline()
            gate.release()
            report = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 128 + number
    assert left_in(filled) == sorted(KEYS)
    results = {outcome["check"]: outcome["result"] for outcome in report["checks"]}
    assert [results[check] for check in ("put", "parts", "delete")] == [
        "passed",
        *2 * ["unchecked"],
    ]


@pytest.mark.parametrize("text", [True, False])
@pytest.mark.parametrize("store", ["s3", "gs"])
def test_the_report_holds_nothing_private(bucket, doctor, tamper, monkeypatch, store, text):
    def telling_all(call, answer):
        who = 'arn:aws:iam::123456789012:user/ada or ada@lab-project.test isn\'t "allowed"'
        raise RefusalError(403, None, f"{who}: {call.key} {call.headers.get('Authorization')}")

    for key in ('patients/it\'s a "name" (1)', "patients/\n2"):
        bucket.put(key, b"bytes", bucket="private-bucket")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "private-token")
    tamper(when(lambda call: call.op != "list", telling_all))
    url = f"{store}://private-bucket/patients/"
    code, report = doctor(f"--self-test={url}", f"--write-prefix={url}", text=text)
    shown = report if text else json.dumps(report)
    assert code == 1
    assert ("(403 AccessDenied)" if store == "s3" else "(403 [hidden])") in shown
    private = "patients|private|123456789012|ada@|user/|lab-project|testing|Signature|127.0|#"
    assert re.findall(private, shown) == []


def test_hosts_files_and_the_text_of_a_bug_are_hidden_too(filled, self_test, monkeypatch, tmp_path):
    async def checksums(self):
        raise KeyError(KEYS[0])

    monkeypatch.setattr(ReadChecks, "checksums", checksums)
    assert "KeyError" in self_test("s3")["checksums"]["detail"]
    assert "absent-name" not in str(self_test("s3", bucket="absent-name"))

    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "patients.json"))
    assert "cannot be read" in self_test("gs")["credentials"]["detail"]

    monkeypatch.setenv("HTTP_PROXY", f"http://ada:patients@{os.environ['GCE_METADATA_HOST']}")
    detail = self_test("s3")["connection"]["detail"]
    assert detail.startswith("Cannot reach [hidden] through the proxy [hidden] (")


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--self-test=data/train"],
        ["--self-test=s3://a/", "s3://b/"],
        ["--self-test=s3://a/", "--write-prefix=s3://b/tmp/"],
        ["--write-prefix=s3://a/tmp/", "s3://a/"],
    ],
)
def test_bad_usage_is_refused(arguments, capsys):
    assert main(["doctor", *arguments]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
