"""Saving a listing as a manifest file."""

import csv
import gzip
import io
import json
import os
from collections.abc import Sequence
from contextlib import suppress

from cacheproxy._client.arguments import url_or_path
from cacheproxy._client.client import Client
from cacheproxy._manifests.paths import as_url
from cacheproxy._manifests.reader import parse_manifest
from cacheproxy._manifests.source import Location
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown


def write_manifest(
    destination: Location, urls: Sequence[str], labels: Sequence[str], *, client: Client
) -> None:
    """Write the format that the suffix names. The file appears whole, or not at all."""
    name = url_or_path(destination)
    suffix = os.path.splitext(name.lower().removesuffix(".gz"))[1]
    content = _text(suffix, urls, labels).encode()
    if not _reads_back(content, name, urls):
        raise InvalidRequestError(
            f"{shown(name)} cannot hold these keys, as some have line ends, separators, brace "
            "ranges or outer spaces: save the manifest as .jsonl"
        )
    if name.lower().endswith(".gz"):
        content = gzip.compress(content, 6, mtime=0)
    if url := as_url(name):
        with client.open(url, "wb") as upload:
            upload.write(content)
    else:
        _replace(os.path.expanduser(name), content)


def _text(suffix: str, urls: Sequence[str], labels: Sequence[str]) -> str:
    rows = zip(urls, labels, strict=True)
    if suffix == ".txt":
        return "".join(f"{url}\n" for url in urls)
    if suffix in (".csv", ".tsv"):
        text = io.StringIO()
        writer = csv.writer(text, delimiter="," if suffix == ".csv" else "\t", lineterminator="\n")
        writer.writerows([("url", "label"), *rows])
        return text.getvalue()
    lines = [json.dumps({"url": url, "label": label}) for url, label in rows]
    if suffix == ".json":
        return "[\n" + ",\n".join(lines) + "\n]\n"
    if suffix in (".jsonl", ".ndjson"):
        return "\n".join(lines) + "\n"
    raise InvalidRequestError(
        f"{shown(suffix)} is no manifest's suffix: use .csv, .tsv, .txt, .json or .jsonl, with "
        ".gz or without"
    )


def _reads_back(content: bytes, name: str, urls: Sequence[str]) -> bool:
    try:
        return parse_manifest(content, name).urls == list(urls)
    except InvalidRequestError:
        return False


def _replace(path: str, content: bytes) -> None:
    # Every rank may save the same file at once.
    partial = f"{path}.{os.urandom(6).hex()}.partial"
    try:
        with open(partial, "xb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
