"""What an error says beside its status."""

import pytest

from tests.daemon.server.s3.wire import Port, outcome, texts

EXISTS = (409, "BucketAlreadyOwnedByYou")


def test_create_bucket_answers_as_the_origin_does_and_creates_nothing(real, minio):
    where = b"<CreateBucketConfiguration></CreateBucketConfiguration>"
    for body, headers in ((b"", None), (where, {"x-amz-acl": "private"})):
        assert [outcome(port.put("", body, headers)) for port in real[1:]] == [EXISTS] * 2
    absent = f"{real.direct.bucket}-absent"
    assert outcome(Port(real.proxied.endpoint, absent).put("", b"")) == (501, "NotImplemented")
    assert Port(minio.endpoint, absent).send("HEAD").status == 404


def test_create_bucket_needs_no_right_to_list_the_bucket(s3, bucket):
    bucket.behaviour.deny_listing = True
    assert outcome(s3.put("", b"")) == EXISTS
    assert [call.op for call in bucket.log] == ["bucket"]


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_delete_marker_shows_as_at_the_origin(start_on_minio, method):
    _, proxied, direct = start_on_minio(versioned=True)
    proxied.put("a", b"x")
    marker = proxied.send("DELETE", "a").headers["x-amz-version-id"]

    def seen(port, key, query):
        answer = port.send(method, key, **query)
        return answer.status, *(
            answer.headers[f"x-amz-{n}"] for n in ("delete-marker", "version-id")
        )

    for key, query, expected in [
        ("a", {}, (404, "true", marker)),
        ("a", {"partNumber": 1}, (404, "true", marker)),
        ("a", {"versionId": marker}, (405, "true", marker)),
        ("never", {}, (404, None, None)),
    ]:
        assert seen(proxied, key, query) == seen(direct, key, query) == expected


def test_every_error_has_one_request_id_in_its_header_and_its_body(real):
    port = real.proxied
    port.put("a", b"x")
    answers = [
        *(port.get("absent"), port.get("absent"), port.get("a", {"Range": "bytes=5-"})),
        *(port.get("a", {"If-Match": '"x"'}), port.get(policy=""), port.get(max_keys="x")),
        *(port.put("a", b"y", {"If-None-Match": "*"}), port.get("k" * 9000)),
    ]
    assert [answer.status for answer in answers] == [404, 404, 416, 412, 501, 400, 412, 400]
    ids = [answer.headers["x-amz-request-id"] for answer in answers]
    assert [texts(answer, "RequestId")[0] for answer in answers] == ids
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_refused_copy_names_its_source(start_on_minio, in_parts):
    _, port, direct = start_on_minio(versioned=True)
    direct.put("present", b"x")
    marker = direct.send("DELETE", "deleted").headers["x-amz-version-id"]
    query = {"uploadId": port.start_upload("target"), "partNumber": 1} if in_parts else {}
    for source, headers, status in [
        (f"{port.bucket}/absent", {}, 404),
        (f"{port.bucket}/deleted", {}, 404),
        (f"{port.bucket}/present?versionId={marker}", {}, 404),
        (f"{port.bucket}/present", {"x-amz-copy-source-if-match": '"other"'}, 412),
        ("no-such-bucket/present", {}, 404),
    ]:
        answer = port.put("target", b"", {"x-amz-copy-source": source, **headers}, **query)
        [message] = texts(answer, "Message")
        assert (answer.status, f"s3://{source.partition('?')[0]}'" in message) == (status, True)
        assert ("/target'" in message) == source.startswith("no-such-bucket")


@pytest.mark.parametrize("status", [403, 416])
def test_a_copy_that_may_not_read_its_source_names_it(s3, bucket, status):
    bucket.inject(status)
    answer = s3.copy("source", "target")
    assert (answer.status, "'s3://data/source'" in texts(answer, "Message")[0]) == (status, True)
