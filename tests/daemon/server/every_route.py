"""A request for every route of every port.

SOURCE stands for the key that it reads, FOLDER for the prefix that it lists, TARGET for the key
that it changes, and BUCKET for a bucket that it asks about. UPLOAD is the id of no upload.
"""

import base64
import hashlib
from typing import NamedTuple
from urllib.parse import quote

_S3_COPY = {"x-amz-copy-source": "/data/SOURCE"}
_PARTS = "<Part><PartNumber>1</PartNumber><ETag>x</ETag></Part>"
_JSON = {"Content-Type": "application/json"}
_AS_A_PEER = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": base64.b64encode(bytes(16)).decode(),
    "Sec-WebSocket-Protocol": "cacheproxy-peer-1",
}
_RELATED = (
    '--b\r\nContent-Type: application/json\r\n\r\n{"name": "TARGET"}\r\n'
    "--b\r\nContent-Type: text/plain\r\n\r\nnew\r\n--b--\r\n"
)
_GCS = "/storage/v1/b/data/o"
_GCS_UPLOAD = f"/upload{_GCS}"


class Route(NamedTuple):
    port: str
    method: str
    target: str
    body: str | None = None
    headers: dict[str, str] | None = None

    def __str__(self) -> str:
        return f"{self.port}: {self.method} {self.target} {' '.join(self.headers or ())}"

    def names(self, *words: str) -> bool:
        return any(word in repr(self) for word in words)

    def filled(self, words: dict[str, str]) -> "Route":
        def fill(text: str, encode=str) -> str:
            for word, value in words.items():
                text = text.replace(word, encode(value))
            return text

        body = self.body and fill(self.body)
        headers = {name: fill(value) for name, value in (self.headers or {}).items()}
        if body and self.port == "s3":
            headers["Content-MD5"] = base64.b64encode(hashlib.md5(body.encode()).digest()).decode()
        target = fill(self.target, lambda value: quote(value, safe=""))
        return Route(self.port, self.method, target, body, headers)


def _get_and_head(port: str, *targets: str) -> list[Route]:
    return [Route(port, method, target) for target in targets for method in ("GET", "HEAD")]


def _native(store: str) -> list[Route]:
    source, target = f"{store}://data/SOURCE", f"{store}://data/TARGET"
    parts = '"parts": [{"size": 3, "tag": "x"}]'
    return [
        *_get_and_head("http", f"/{store}/data/SOURCE"),
        Route("http", "GET", f"/{store}/data/SOURCE", None, {"Range": "bytes=0-"}),
        Route("http", "PUT", f"/{store}/data/TARGET", "new"),
        Route("http", "DELETE", f"/{store}/data/TARGET"),
        Route("http", "POST", "/v1/read", f'{{"urls": ["{source}"]}}'),
        Route(
            "http", "POST", "/v1/locate/blocks", f'{{"url": "{source}", "etag": "", "block": 0}}'
        ),
        Route("http", "GET", f"/v1/list?url={store}://data/FOLDER"),
        Route("http", "GET", f"/v1/list?url={store}://data/FOLDER*"),
        Route("http", "GET", f"/v1/checksums?url={source}"),
        Route("http", "POST", "/v1/manifests", f'{{"urls": ["{source}"]}}'),
        Route("http", "POST", "/v1/manifests/m/urls", f'{{"urls": ["{source}"]}}'),
        Route("http", "POST", "/v1/paths/p", f'{{"url": "{source}"}}'),
        Route("http", "POST", "/v1/cached", f'{{"urls": ["{source}"]}}'),
        Route("http", "POST", "/v1/pins", f'{{"urls": ["{source}"], "name": "p"}}'),
        Route(
            "http", "POST", "/v1/pins", f'{{"patterns": ["{store}://data/FOLDER"], "name": "p"}}'
        ),
        Route("http", "GET", f"/v1/expected?url={source}"),
        Route("http", "GET", f"/v1/writable?url={target}"),
        Route("http", "POST", "/v1/uploads", f'{{"url": "{target}"}}'),
        Route("http", "PUT", f"/v1/uploads/UPLOAD?url={target}&part=1&offset=0", "new"),
        Route("http", "POST", "/v1/uploads/UPLOAD", f'{{"url": "{target}", {parts}}}'),
        Route("http", "DELETE", f"/v1/uploads/UPLOAD?url={target}"),
    ]


ROUTES = [
    *_native("s3"),
    *_native("gs"),
    *_get_and_head("http", "/", "/v1/status", "/metrics", "/healthz", "/readyz"),
    Route("http", "GET", "/v1/history"),
    Route("http", "PUT", "/v1/peers", '{"members": []}'),
    Route("http", "GET", "/v1/peers/link", None, _AS_A_PEER),
    Route("http", "POST", "/v1/locate", '{"urls": []}'),
    Route("http", "GET", "/v1/manifests/m"),
    Route("http", "PATCH", "/v1/manifests/m", '{"warm": true}'),
    Route("http", "DELETE", "/v1/manifests/m"),
    # No job has this name. For one that does, the answer would not end.
    Route("http", "POST", "/v1/jobs/UPLOAD"),
    Route("http", "DELETE", "/v1/jobs/j"),
    # No holder has this name. For one that does, the answer would not end.
    Route("http", "POST", "/v1/paths/UPLOAD/hold"),
    *(Route("http", "GET", f"/v1/{name}") for name in ("cached", "usage", "pins")),
    Route("http", "DELETE", "/v1/pins?name=p"),
    Route("http", "POST", "/v1/evict", '{"prefix": "s3://data/"}'),
    *_get_and_head("s3", "/data/SOURCE", "/data/SOURCE?versionId=VERSION"),
    Route("s3", "GET", "/data?prefix=FOLDER"),
    Route("s3", "GET", "/data?list-type=2&prefix=FOLDER"),
    Route("s3", "GET", "/data?list-type=2&fetch-owner=true&prefix=FOLDER"),
    Route("s3", "GET", "/data?versions&prefix=FOLDER"),
    Route("s3", "GET", "/data?versions&prefix=FOLDER&delimiter=k&key-marker=in%2F"),
    Route("s3", "GET", "/data/SOURCE?tagging"),
    Route("s3", "GET", "/data/SOURCE?attributes", None, {"x-amz-object-attributes": "ETag"}),
    Route("s3", "GET", "/BUCKET?location"),
    Route("s3", "GET", "/BUCKET?versioning"),
    Route("s3", "PUT", "/BUCKET"),
    Route("s3", "HEAD", "/BUCKET"),
    Route("s3", "PUT", "/data/TARGET", "new"),
    Route("s3", "PUT", "/data/TARGET", None, _S3_COPY),
    Route("s3", "DELETE", "/data/TARGET"),
    Route("s3", "POST", "/data?delete", "<Delete><Object><Key>TARGET</Key></Object></Delete>"),
    Route("s3", "POST", "/data/TARGET?uploads"),
    Route("s3", "GET", "/data?uploads&prefix=TARGET"),
    Route("s3", "GET", "/data/TARGET?uploadId=UPLOAD"),
    Route("s3", "PUT", "/data/TARGET?partNumber=1&uploadId=UPLOAD", "new"),
    Route("s3", "PUT", "/data/TARGET?partNumber=1&uploadId=UPLOAD", None, _S3_COPY),
    Route(
        "s3",
        "POST",
        "/data/TARGET?uploadId=UPLOAD",
        f"<CompleteMultipartUpload>{_PARTS}</CompleteMultipartUpload>",
    ),
    Route("s3", "DELETE", "/data/TARGET?uploadId=UPLOAD"),
    *_get_and_head("gcs", f"/download{_GCS}/SOURCE?alt=media", f"{_GCS}/SOURCE"),
    Route("gcs", "GET", f"{_GCS}/SOURCE?alt=media"),
    Route("gcs", "GET", f"{_GCS}/SOURCE?alt=media&generation=VERSION"),
    Route("gcs", "GET", f"{_GCS}?prefix=FOLDER"),
    Route("gcs", "GET", "/storage/v1/b/BUCKET"),
    Route("gcs", "PATCH", f"{_GCS}/TARGET", '{"contentType": "a/b"}', _JSON),
    Route("gcs", "PUT", f"{_GCS}/TARGET", '{"contentType": "a/b"}', _JSON),
    Route("gcs", "DELETE", f"{_GCS}/TARGET"),
    Route("gcs", "POST", f"{_GCS_UPLOAD}?uploadType=media&name=TARGET", "new"),
    Route("gcs", "POST", f"{_GCS_UPLOAD}?uploadType=resumable&name=TARGET", "{}", _JSON),
    Route(
        "gcs",
        "POST",
        f"{_GCS_UPLOAD}?uploadType=multipart",
        _RELATED,
        {"Content-Type": "multipart/related; boundary=b"},
    ),
    Route("gcs", "PUT", f"{_GCS_UPLOAD}?uploadType=resumable&upload_id=UPLOAD", "new"),
    Route("gcs", "DELETE", f"{_GCS_UPLOAD}?uploadType=resumable&upload_id=UPLOAD"),
    Route(
        "gcs", "POST", f"{_GCS}/TARGET/compose", '{"sourceObjects": [{"name": "SOURCE"}]}', _JSON
    ),
    Route("gcs", "POST", f"{_GCS}/SOURCE/rewriteTo/b/data/o/TARGET", "{}", _JSON),
    Route("gcs", "POST", f"{_GCS}/SOURCE/copyTo/b/data/o/TARGET", "{}", _JSON),
    # A move reads its source and deletes it.
    Route("gcs", "POST", f"{_GCS}/SOURCE/moveTo/o/TARGET"),
    Route("gcs", "POST", f"{_GCS}/TARGET/moveTo/o/in%2Fmoved"),
    *_get_and_head("gcs", "/data/SOURCE"),
    Route("gcs", "GET", "/data?list-type=2&prefix=FOLDER"),
    Route("gcs", "HEAD", "/BUCKET"),
    Route("gcs", "PUT", "/data/TARGET", "new"),
    Route("gcs", "DELETE", "/data/TARGET"),
    *_get_and_head("metrics", "/metrics", "/healthz", "/readyz"),
]
