"""The reads that the origin answers with its own document, and who may see what in them."""

import base64
from itertools import product

import pytest

from tests.daemon.origin import scripted
from tests.daemon.server.s3.wire import MIB, Port, crc32, outcome, texts

ALL_ATTRIBUTES = {"x-amz-object-attributes": "ETag,Checksum,ObjectParts,StorageClass,ObjectSize"}
DENIED = (403, "AccessDenied")


@pytest.fixture
def start_on_script(open_port, daemon):
    """In front of a server that gives one answer. Only ``in/`` may be read and written."""
    origin = scripted.Scripted(b"")
    daemon.call(origin.start)

    def start(root: str, inner: str):
        origin.script = scripted.answer(200, f"<{root}>{inner}</{root}>")
        prefixes = ("--allow=s3://data/in/", "--allow-write=s3://data/in/")
        return open_port(f"--s3-endpoint={origin.url}", *prefixes), origin

    yield start
    daemon.call(origin.close)


def test_each_document_is_the_origins_own(start_on_minio):
    _, proxied, direct = start_on_minio(versioned=True)
    tagged = {"x-amz-tagging": "split=a%20b", "x-amz-checksum-crc32": crc32(b"old")}
    old = direct.put("d/a +", b"old", tagged).headers["x-amz-version-id"]
    direct.upload("d/a +", bytes(5 * MIB), b"end")
    direct.put("d/e/gone", b"x")
    direct.send("DELETE", "d/e/gone")
    direct.start_upload("d/open +")
    one_part = ALL_ATTRIBUTES | {"x-amz-max-parts": "1", "x-amz-part-number-marker": "1"}
    cases = [
        ("d/a +", None, {"tagging": ""}, b"<TagSet></TagSet>"),
        ("d/a +", None, {"tagging": "", "versionId": old}, b"<Value>a b<"),
        ("d/a +", ALL_ATTRIBUTES, {"attributes": ""}, b"<PartsCount>2<"),
        ("d/a +", one_part, {"attributes": ""}, b"<Size>3<"),
        ("d/a +", ALL_ATTRIBUTES, {"attributes": "", "versionId": old}, crc32(b"old").encode()),
        ("", None, {"versioning": ""}, b"Enabled"),
        ("", None, {"location": ""}, b"LocationConstraint"),
        ("", None, {"versions": "", "encoding_type": "url"}, b"<DeleteMarker>"),
        ("", None, {"versions": "", "prefix": "d/", "delimiter": "/"}, b"<Prefix>d/e/<"),
        ("", None, {"versions": "", "max_keys": 1}, b"<IsTruncated>true<"),
        ("", None, {"uploads": "", "prefix": "d/open +"}, b"<Key>d/open +<"),
    ]
    for key, headers, query, sign in cases:
        ours, theirs = (port.get(key, headers, **query) for port in (proxied, direct))
        assert (ours.status, ours.body) == (200, theirs.body), query
        assert sign in ours.body, query
        for name in ("Last-Modified", "x-amz-version-id"):
            assert ours.headers[name] == theirs.headers[name]


@pytest.mark.parametrize(
    ("query", "has_owner"),
    [({}, True), ({"list_type": 2, "fetch_owner": "true"}, True), ({"list_type": 2}, False)],
)
def test_a_listing_has_the_owners_that_the_origin_shows(real, query, has_owner):
    real.direct.put("a", b"x")
    for field in ("ID", "DisplayName"):
        ours, theirs = (texts(port.get(**query), "Contents", "Owner", field) for port in real[1:])
        assert (ours, any(ours)) == (theirs, has_owner)


def test_a_listing_of_versions_invalidates_by_the_latest_alone(start_on_minio):
    # Or a new object would be rechecked within moments.
    daemon, proxied, direct = start_on_minio(versioned=True, immutable="")
    direct.put("a b", b"old")
    proxied.get("a b")
    daemon.settle()
    direct.put("a b", b"newer")
    assert proxied.get("a b").body == b"old"
    proxied.get(versions="", encoding_type="url")
    assert proxied.get("a b").body == b"newer"
    daemon.settle()
    proxied.get(versions="")
    assert proxied.get("a b").headers["X-Cache"] == "hit"


def test_no_marker_or_delimiter_shows_what_is_outside_the_prefixes(start_on_minio):
    _, proxied, direct = start_on_minio("in/", "in/w/", versioned=True)
    secrets = []
    for key in ("a-secret", "in-secret", "in0secret", "out/secret", "z-secret"):
        secrets += [direct.put(key, b"x").headers["x-amz-version-id"], direct.start_upload(key)]
    secrets += ["secret", direct.start_upload("in/readable")]
    for key in ("in/a", "in/w/a", "in/w/d/b"):
        direct.put(key, b"x")
        direct.start_upload(key)
    token = texts(direct.get(list_type=2, max_keys=1), "NextContinuationToken")[0]
    kinds = [
        lambda marker: {"versions": "", "key_marker": marker, "max_keys": 2},
        lambda marker: {"uploads": "", "key_marker": marker, "max_uploads": 1},
        lambda marker: {"marker": marker, "max_keys": 2},
        lambda _: {"list_type": 2, "fetch_owner": "true", "continuation_token": token},
    ]
    prefixes = ["", "in", "in/", "in/w/", "in/w/a", "in/../out/"]
    served = set()
    for kind, prefix, marker, delimiter in product(kinds, prefixes, ["", "a", "in/w/z"], ["", "t"]):
        answer = proxied.get(prefix=prefix, delimiter=delimiter, **kind(marker))
        shown = answer.body.decode()
        if answer.status == 200:
            served.add((kinds.index(kind), prefix))
            shown += repr([base64.b64decode(t) for t in texts(answer, "NextContinuationToken")])
        assert not [secret for secret in secrets if secret in shown], (kind(marker), prefix)
    inside = ("in/", "in/w/", "in/w/a")
    # MinIO refuses a token from outside the prefix.
    assert served == {*product((0, 2), inside), *product((1,), ("", *inside[1:]))}


def test_a_crashed_jobs_uploads_are_found_and_aborted(start_on_minio, minio):
    _, proxied, direct = start_on_minio(None, "runs/")
    for key in ("runs/a +", "runs/elsewhere"):
        Port(minio.endpoint, minio.new_bucket()).start_upload(key)
    for key in ("other", "runs/a +", "runs/d/b", "runs2"):
        direct.start_upload(key)
    with proxied.botocore() as client:
        uploads = client.list_multipart_uploads(Bucket=proxied.bucket)["Uploads"]
        assert [upload["Key"] for upload in uploads] == ["runs/a +", "runs/d/b"]
        for upload in uploads:
            named = {name: upload[name] for name in ("Key", "UploadId")}
            client.abort_multipart_upload(Bucket=proxied.bucket, **named)
    assert texts(proxied.get(uploads=""), "Upload") == []
    assert texts(direct.get(uploads="", prefix="runs2"), "Upload", "Key") == ["runs2"]


@pytest.mark.parametrize("flags", [(), ("--allow-write=s3://data-2/",)])
def test_no_uploads_are_listed_in_a_bucket_with_nothing_writable(open_port, bucket, flags):
    assert (outcome(open_port(*flags).get(uploads="")), bucket.count()) == (DENIED, 0)


def test_the_end_of_a_page_tells_nothing_of_the_uploads_that_are_hidden(start_on_script):
    page = "<Upload><Key>in/a</Key><UploadId>1</UploadId></Upload>"
    page += "<Upload><Key>secret</Key><UploadId>2</UploadId></Upload>"
    page += "<NextKeyMarker>secret</NextKeyMarker><NextUploadIdMarker>secret</NextUploadIdMarker>"
    s3, origin = start_on_script("ListMultipartUploadsResult", page)
    answer = s3.get(uploads="", max_uploads=2)
    assert (texts(answer, "Upload", "Key"), b"secret" in answer.body) == (["in/a"], False)
    for name in ("key_marker", "upload_id_marker", "delimiter"):
        assert outcome(s3.get(uploads="", **{name: "m"})) == DENIED
    assert origin.requests[0].query == {"uploads": ""}


@pytest.mark.parametrize(
    "stray",
    [
        "<Version><Key>secret</Key></Version>",
        "<DeleteMarker><Key>secret</Key></DeleteMarker>",
        "<CommonPrefixes><Prefix>secret/</Prefix></CommonPrefixes>",
        "<NextKeyMarker>secret</NextKeyMarker>",
    ],
)
@pytest.mark.parametrize("goes_on", ["true", "false"])
def test_a_server_that_ignores_the_prefix_shows_no_more(start_on_script, stray, goes_on):
    page = f"<IsTruncated>{goes_on}</IsTruncated><EncodingType>url</EncodingType>{stray}"
    s3, _ = start_on_script("ListVersionsResult", f"{page}<Version><Key>in%2Fa</Key></Version>")
    answer = s3.get(versions="", prefix="in/", encoding_type="url")
    assert b"secret" not in answer.body
    expected = (403, []) if goes_on == "true" else (200, ["in%2Fa"])
    assert (answer.status, texts(answer, "Version", "Key")) == expected


@pytest.mark.parametrize("root", ["ListBucketResult", "Error"])
def test_an_answer_to_another_question_is_not_passed_on(start_on_script, root):
    s3, _ = start_on_script(root, "<Contents><Key>secret</Key></Contents>")
    for mark in ("versioning", "location", "uploads"):
        answer = s3.get(**{mark: ""})
        assert (answer.status, b"secret" in answer.body) == (400, False)


def test_a_denial_names_the_right_that_the_request_needs(s3, bucket):
    bucket.inject(403)
    answer = s3.get("a", tagging="")
    assert outcome(answer) == DENIED
    assert "s3:GetObjectTagging" in texts(answer, "Message")[0]
