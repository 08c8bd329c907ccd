"""From a file, local or in a bucket, to its bytes and its text."""

import codecs
import gzip
import io
import os
import re
import zlib
from typing import BinaryIO, TypeAlias

from cacheproxy._client.client import Client
from cacheproxy._manifests.paths import as_url
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    InvalidRequestError,
    LimitExceededError,
    NotFoundError,
)
from cacheproxy._protocol.sizes import show_size
from cacheproxy._protocol.urls import shown

Location: TypeAlias = str | os.PathLike[str]

MAX_FILE_BYTES = 2**30

_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a ZIP archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CODE_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)
_SAVE_AS_TEXT = (
    "save it in UTF-8 as text, CSV, TSV, JSON or JSON Lines, gzipped or not, or as Parquet"
)


def load(location: str, client: Client | None) -> bytes:
    if url := as_url(location):
        if client is None:
            raise InvalidRequestError(f"reading {shown(location)} takes a client: pass client=")
        # A manifest is read once a run, and often just after it was edited.
        check_size(client.stat(url, fresh=True).size, location)
        return client.read(url)
    if "://" in location:
        raise InvalidRequestError(
            f"cannot read the manifest {shown(location)}: give a local path, or an s3:// or "
            "gs:// URL"
        )
    try:
        with open(os.path.expanduser(location), "rb") as file:
            check_size(os.fstat(file.fileno()).st_size, location)
            return read_limited(file, location)
    except FileNotFoundError:
        raise NotFoundError(f"the manifest file {shown(location)} does not exist") from None
    except OSError as error:
        kind = AccessDeniedError if isinstance(error, PermissionError) else InvalidRequestError
        raise kind(f"cannot read the manifest file {shown(location)}: {error.strerror}") from None


def read_limited(file: BinaryIO | io.BufferedIOBase, name: str) -> bytes:
    content = io.BytesIO()
    while piece := file.read(2**20):
        check_size(content.tell() + len(piece), name)
        content.write(piece)
    return content.getvalue()


def unpack(content: bytes, name: str) -> bytes:
    # A gzipped file may be stored with ``Content-Encoding: gzip`` on top.
    for _ in range(2):
        if content.startswith(_GZIP):
            content = _gunzip(content, name)
    return content


def decode(content: bytes, name: str, notes: list[str]) -> str:
    """The text, with ``\\n`` for every kind of line end."""
    for magic, kind in _OTHER_FORMATS.items():
        if content.startswith(magic) and not content[:64].decode("latin-1").isprintable():
            raise InvalidRequestError(f"{shown(name)} is {kind}: {_SAVE_AS_TEXT}")
    text = _as_text(content, name, notes).rstrip("\x1a\0")
    if "\0" in text:
        raise InvalidRequestError(f"{shown(name)} is not a text file: {_SAVE_AS_TEXT}")
    # Files that were joined with `cat` have a mark at the start of each part.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff")
    return _CODE_FENCE.sub("", text) if "```" in text[:100] else text


def _as_text(content: bytes, name: str, notes: list[str]) -> str:
    encoding = _declared_encoding(content)
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding is None:
            try:
                text = content.decode("cp1252")
            except UnicodeDecodeError:
                pass
            else:
                notes.append("it is not UTF-8, so it was read as Windows-1252")
                return text
        raise InvalidRequestError(
            f"{shown(name)} is not valid {error.encoding} at byte {error.start}: {_SAVE_AS_TEXT}"
        ) from None


def _declared_encoding(content: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    # Paths are mostly ASCII, which in UTF-16 makes every other byte zero.
    head = content[:4096]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _gunzip(content: bytes, name: str) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
            return read_limited(file, name)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidRequestError(
            f"{shown(name)} is a damaged or incomplete gzip file ({error}): copy it again"
        ) from None


def check_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise LimitExceededError(
            f"the manifest {shown(name)} holds more than {show_size(MAX_FILE_BYTES)}: "
            "split it into several files"
        )
