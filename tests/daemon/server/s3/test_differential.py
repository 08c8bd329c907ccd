"""The same random operations on two MinIO buckets, one of them through the daemon."""

import random
from collections import Counter
from collections.abc import Callable

import pytest

from tests.daemon.server.s3.wire import MIB, Port, aws_chunked, crc32, md5, outcome, texts
from tests.support.daemons import Answer

KEYS = ["a", "a b", "a+b", "d/#x", "d/q?x", "d/e/t%20f", "e/<&>", "e/漢字"]
SIZES = [0, 1, 100, 100, 3000, 300_000, 4 * MIB + 1]
HEADERS = (
    *("ETag", "Content-Length", "Content-Range", "Content-Type", "Content-Encoding"),
    *("Cache-Control", "x-amz-meta-label", "x-amz-checksum-crc32", "x-amz-tagging-count"),
)
BYTES = random.Random(0).randbytes(6 * MIB)

# It gives what must be the same on both ports.
Operation = Callable[[Port], object]


def seen(answer: Answer, *headers: str) -> tuple:
    if answer.status >= 400:
        return outcome(answer)
    return answer.status, {name: answer.headers[name] for name in headers}


class Operations:
    def __init__(self, seed: int, reference: Port) -> None:
        self._chance = random.Random(seed)
        self._reference = reference

    def pick(self) -> tuple[str, Operation]:
        kinds = [self.read] * 8 + [self.put] * 4 + [self.list] * 2
        kinds += [self.tags, self.attributes, self.versions, self.uploads]
        kind = self._chance.choice([*kinds, self.copy, self.upload, self.delete, self.delete_many])
        key = self._chance.choice(KEYS)
        return f"{kind.__name__} {key!r}", kind(key)

    def read(self, key):
        chance = self._chance
        method = chance.choice(["GET", "GET", "HEAD"])
        headers = self._maybe("If-Match", "If-None-Match", key=key)
        start, length = chance.choice([0, 1, 99, 100, 4 * MIB]), chance.choice([1, 50, MIB])
        if chance.random() < 0.5:
            ranges = [f"{start}-", f"{start}-{start + length}", f"-{length}"]
            size = self._reference.send("HEAD", key).headers["Content-Length"]
            # MinIO gives the last bytes of an empty object, where S3 refuses. And it refuses a
            # range before it looks at the conditions.
            if size != "0":
                headers = {"Range": f"bytes={chance.choice(ranges)}"}
        else:
            headers["x-amz-checksum-mode"] = "ENABLED"

        def operation(port):
            answer = port.send(method, key, None, headers)
            if answer.status >= 300:
                return *outcome(answer), answer.headers["x-amz-delete-marker"]
            return *seen(answer, *HEADERS), md5(answer.body)

        return operation

    def put(self, key):
        chance, body = self._chance, self._body()
        headers = {"x-amz-meta-label": str(chance.random()), "Cache-Control": "max-age=5"}
        headers["Content-Type"] = chance.choice(["text/plain", "image/png"])
        headers |= chance.choice([{}, {"x-amz-tagging": f"n={chance.randrange(9)}&a%20b=c"}])
        form = chance.choice(["plain", "chunked", "crc32", "wrong md5"])
        if form == "chunked":
            body, framing = aws_chunked(body)
            headers |= framing
        elif form == "crc32":
            headers["x-amz-checksum-crc32"] = crc32(body)
        elif form == "wrong md5":
            headers["Content-MD5"] = md5(body + b"!")
        elif len(body) < 10_000:  # MinIO would hang up on a direct client that is still sending.
            headers |= chance.choice([{"If-None-Match": "*"}, self._maybe("If-Match", key=key)])
        return lambda port: seen(port.put(key, body, headers), "ETag", "x-amz-checksum-crc32")

    def list(self, key):
        chance = self._chance
        query = {
            "prefix": key[: chance.randrange(3)],
            "delimiter": chance.choice(["", "/"]),
            "max_keys": chance.choice([1, 2, 1000]),
        }
        is_v2, fetch_owner = chance.random() < 0.5, chance.choice(["true", "false"])

        def operation(port):
            entries, more = [], {"list_type": 2, "fetch_owner": fetch_owner} if is_v2 else {}
            while True:
                page = port.get(**query, **more)
                fields = [texts(page, "Contents", name) for name in ("Key", "Size", "ETag")]
                entries += [*zip(*fields, strict=True), *texts(page, "CommonPrefixes", "Prefix")]
                entries += texts(page, "Contents", "Owner", "ID")
                if texts(page, "IsTruncated") == ["false"]:
                    return page.status, entries
                if is_v2:
                    more["continuation_token"] = texts(page, "NextContinuationToken")[0]
                else:
                    more["marker"] = texts(page, "NextMarker")[0]

        return operation

    def tags(self, key):
        return lambda port: self._result(port.get(key, tagging=""), "TagSet", "Tag", "*")

    def attributes(self, key):
        names = ["ETag", "Checksum", "ObjectParts", "StorageClass", "ObjectSize"]
        headers = {"x-amz-object-attributes": ",".join(self._chance.sample(names, 3))}
        headers |= self._maybe("If-Match", "If-None-Match", key=key)

        def operation(port):
            answer = port.get(key, headers, attributes="")
            return *outcome(answer), answer.status == 200 and answer.body

        return operation

    def versions(self, key):
        query = {"prefix": key[: self._chance.randrange(3)], "versions": ""}
        query["delimiter"] = self._chance.choice(["", "/"])
        query["max_keys"] = self._chance.choice([5, 1000])
        paths = [("Version", name) for name in ("Key", "ETag", "IsLatest")]
        paths += [("DeleteMarker", "Key"), ("CommonPrefixes", "Prefix"), ("Version", "Owner", "ID")]

        def operation(port):
            entries, more = [], {}
            while True:
                page = port.get(**query, **more)
                entries.append([texts(page, *path) for path in paths])
                if texts(page, "IsTruncated") == ["false"]:
                    return page.status, entries
                more["key_marker"] = texts(page, "NextKeyMarker")[0]
                more["version_id_marker"] = texts(page, "NextVersionIdMarker")[0]

        return operation

    def uploads(self, key):
        prefix = self._chance.choice(["", key])

        def operation(port):
            port.start_upload(key)
            # With no prefix, MinIO would add the uploads of its other buckets.
            asked = KEYS if port is self._reference and not prefix else [prefix]
            pages = [port.get(uploads="", prefix=each) for each in asked]
            keys = [key for page in pages for key in texts(page, "Upload", "Key")]
            return pages[0].status, sorted(keys)

        return operation

    def copy(self, key):
        source = self._chance.choice(KEYS)
        headers = self._maybe("x-amz-copy-source-if-match", key=source)
        if self._chance.random() < 0.5:
            headers |= {"x-amz-metadata-directive": "REPLACE", "x-amz-meta-label": "copied"}
        return lambda port: self._result(port.copy(source, key, headers), "ETag")

    def upload(self, key):
        first = self._chance.choice([[], [BYTES[: 5 * MIB + 1]], [b"too small"]])
        parts = [*first, self._body()]
        return lambda port: self._result(port.upload(key, *parts), "ETag")

    def delete(self, key):
        return lambda port: seen(port.send("DELETE", key))

    def delete_many(self, key):
        other = self._chance.choice([name for name in KEYS if name != key])
        return lambda port: self._result(port.delete_many(key, other), "Deleted", "Key")

    def _body(self) -> bytes:
        start = self._chance.randrange(MIB)
        return BYTES[start : start + self._chance.choice(SIZES)]

    def _maybe(self, *conditions: str, key: str) -> dict[str, str]:
        if self._chance.random() < 0.6:
            return {}
        etag = self._reference.send("HEAD", key).headers["ETag"] or '"absent"'
        return {self._chance.choice(conditions): self._chance.choice([etag, '"other"'])}

    @staticmethod
    def _result(answer: Answer, *path: str):
        return *outcome(answer), texts(answer, *path)


@pytest.mark.parametrize(("seed", "versioned"), [(0, False), (1, True)])
def test_the_daemon_answers_as_the_origin_does(start_on_minio, minio, seed, versioned):
    real = start_on_minio(versioned=versioned)
    reference = Port(minio.endpoint, minio.new_bucket(versioned=versioned))
    operations, statuses = Operations(seed, reference), Counter()
    for step in range(250):
        name, operation = operations.pick()
        expected = operation(reference)
        assert operation(real.proxied) == expected, f"step {step}: {name}"
        statuses[expected[0]] += 1
    assert statuses.keys() >= {200, 204, 206, 400, 404, 412}
    assert real.daemon.metrics().reads()["hit"] > 10
