"""The GCS protocol by plain HTTP, to the daemon or to an origin."""

import base64
import hashlib
import http.client
import json
from contextlib import closing
from urllib.parse import quote, urlencode, urlsplit

import google_crc32c

from tests.support.daemons import PATIENCE_S, Answer, exchange

QUANTUM = 256 * 2**10
ZIPPED = {"Accept-Encoding": "gzip"}
CUSTOMER_KEY = {
    "X-Goog-Encryption-Algorithm": "AES256",
    "X-Goog-Encryption-Key": base64.b64encode(bytes(32)).decode(),
    "X-Goog-Encryption-Key-Sha256": base64.b64encode(hashlib.sha256(bytes(32)).digest()).decode(),
}


def crc32c(body: bytes) -> str:
    return base64.b64encode(google_crc32c.value(body).to_bytes(4)).decode()


def md5(body: bytes) -> str:
    return base64.b64encode(hashlib.md5(body).digest()).decode()


def related(fields: dict, body: bytes, newline: bytes = b"\r\n") -> bytes:
    """A multipart upload whose boundary is ``edge``."""
    lines = [b"--edge", b"Content-Type: application/json", b"", json.dumps(fields).encode()]
    lines += [b"--edge", b"Content-Type: application/x-test", b"", body, b"--edge--"]
    return newline.join(lines)


class Api:
    def __init__(self, root: str, bucket: str = "data") -> None:
        self.root = root
        self.bucket = bucket

    def connect(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection(urlsplit(self.root).netloc, timeout=PATIENCE_S))

    def send(self, method, path, body=None, headers=None, **query) -> Answer:
        path = path.removeprefix(self.root) + (f"?{urlencode(query)}" if query else "")
        with self.connect() as connection:
            return exchange(connection, method, path, body, headers)

    def path(self, key: str) -> str:
        return f"/storage/v1/b/{self.bucket}/o/{quote(key, safe='')}"

    @property
    def upload_path(self) -> str:
        return f"/upload/storage/v1/b/{self.bucket}/o"

    def stat(self, key, headers=None, **query) -> Answer:
        return self.send("GET", self.path(key), None, headers, **query)

    def get(self, key, headers=None, **query) -> Answer:
        return self.send("GET", f"/download{self.path(key)}", None, headers, alt="media", **query)

    def xml(self, method, key, body=None, headers=None, **query) -> Answer:
        return self.send(method, f"/{self.bucket}/{quote(key, safe='')}", body, headers, **query)

    def list(self, **query) -> Answer:
        return self.send("GET", f"/storage/v1/b/{self.bucket}/o", **query)

    def names(self, **query) -> "tuple[str, ...]":
        """The keys and folders of all pages."""
        names = []
        while True:
            page = self.list(**query).json()
            names += [item["name"] for item in page.get("items", ())] + page.get("prefixes", [])
            if not page.get("nextPageToken"):
                return tuple(sorted(names))
            query["pageToken"] = page["nextPageToken"]

    def simple(self, key, body, headers=None, **query) -> Answer:
        headers = {"Content-Type": "application/x-test", **(headers or {})}
        return self.send(
            "POST", self.upload_path, body, headers, uploadType="media", name=key, **query
        )

    def multipart(self, key, body, headers=None, fields=None, **query) -> Answer:
        headers = {"Content-Type": "multipart/related; boundary=edge", **(headers or {})}
        whole = related({"name": key, **(fields or {})}, body)
        return self.send("POST", self.upload_path, whole, headers, uploadType="multipart", **query)

    def start(self, key, headers=None, fields=None, **query) -> Answer:
        fields = {"name": key, "contentType": "application/x-test", **(fields or {})}
        headers = {"Content-Type": "application/json", **(headers or {})}
        return self.send("POST", self.upload_path, fields, headers, uploadType="resumable", **query)

    def chunk(self, location, body, offset, total="*", headers=None) -> Answer:
        span = f"{offset}-{offset + len(body) - 1}" if body else "*"
        headers = {"Content-Range": f"bytes {span}/{total}", **(headers or {})}
        return self.send("PUT", location, body, {"Content-Type": "application/x-test", **headers})

    def resumable(self, key, body, headers=None, fields=None, **query) -> Answer:
        answer = self.start(key, headers, fields, **query)
        if answer.status != 200:
            return answer
        location, step = answer.headers["Location"], 5 * QUANTUM
        for at in range(0, len(body) or 1, step):
            answer = self.chunk(location, body[at : at + step], at, len(body))
        return answer

    def compose(self, key, *sources, **query) -> Answer:
        fields = {
            "sourceObjects": [{"name": source} for source in sources],
            "destination": {"contentType": "application/x-test"},
        }
        return self.send("POST", f"{self.path(key)}/compose", fields, **query)

    def rewrite(self, source, key, verb="rewriteTo", **query) -> Answer:
        target = self.path(key).removeprefix("/storage/v1")
        if verb == "moveTo":
            target = target.removeprefix(f"/b/{self.bucket}")
        return self.send("POST", f"{self.path(source)}/{verb}{target}", {}, **query)

    def delete(self, key, **query) -> Answer:
        return self.send("DELETE", self.path(key), **query)
