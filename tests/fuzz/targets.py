"""What must hold for any bytes. A target raises if it does not.

Samples seed the fuzzer, and CI runs them all. Add each input that the fuzzer finds.
"""

import asyncio
import gzip
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import google_crc32c
from msgspec import msgpack
from multidict import CIMultiDict, CIMultiDictProxy

from cacheproxy._daemon.blocks import StoredFile
from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._daemon.origin.answer import Answer
from cacheproxy._daemon.origin.sweep import Sweep
from cacheproxy._daemon.peers.members import slurm_hosts
from cacheproxy._daemon.peers.messages import (
    FROM_OWNER,
    TO_OWNER,
    Ask,
    Beat,
    Decline,
    GarbledError,
    Hello,
    More,
    Piece,
    Share,
    Withdraw,
    is_sound,
)
from cacheproxy._daemon.server.conditions import Conditions
from cacheproxy._daemon.server.headers import version_lines
from cacheproxy._daemon.server.native.documents import Document, check_entries
from cacheproxy._daemon.server.native.manifests import Post
from cacheproxy._daemon.server.s3.chunks import ChunkDecoder
from cacheproxy._daemon.server.statuses import NotModifiedError, S3Error
from cacheproxy._daemon.store.files import BlockFiles, DamagedBlockError
from cacheproxy._manifests import parse_manifest
from cacheproxy._protocol import blockfile, globs
from cacheproxy._protocol.errors import (
    InvalidRequestError,
    PreconditionFailedError,
    RangeNotSatisfiableError,
    StartupError,
)
from cacheproxy._protocol.limits import MAX_KEY_BYTES, MAX_PEERS
from cacheproxy._protocol.ranges import parse_range
from cacheproxy._protocol.urls import parse_url, path_of, url_from_path


class Target(NamedTuple):
    check: Callable[[bytes], None]
    samples: tuple[bytes, ...]


TARGETS: dict[str, Target] = {}


def target(*samples: bytes):
    def register(check):
        TARGETS[check.__name__] = Target(check, samples)

    return register


def _text(data: bytes) -> str:
    """As aiohttp decodes a request's head."""
    return data.decode("utf-8", "surrogateescape")


def _slices(data: bytes) -> list[bytes]:
    """All but the first byte, which sets their length."""
    step = data[0] + 1 if data else 1
    return [data[at : at + step] for at in range(1, len(data), step)]


@target(b"s3://data/a b+c%20", b"/gs/data/%E7%8C%AB/./x?y", b"/s3/da%2Fta//\xff\n")
def urls(data: bytes) -> None:
    """A URL is refused in one printable line, or survives both of its written forms."""
    for parse in (parse_url, url_from_path):
        try:
            url = parse(_text(data))
        except InvalidRequestError as error:
            refusal = str(error)
        else:
            refusal = ""
            assert parse_url(str(url)) == url_from_path(path_of(url)) == url
            assert 0 < len(url.key.encode()) <= MAX_KEY_BYTES
            assert url.bucket.isascii()
            assert not set(url.bucket) & set("/:@?#% \n")
        assert refusal.isprintable()


@target(b"bytes=0-99", b"bytes=-5", b"BYTES= 7-", b"bytes=-0", b"bytes=0-1,5-6")
def ranges(data: bytes) -> None:
    """A range lies within the object or is refused, and survives being written."""
    if (byte_range := parse_range(_text(data))) is not None:
        assert parse_range(byte_range.header()) == byte_range
        for size in (0, 1, 100, 2**63):
            with suppress(RangeNotSatisfiableError):
                start, end = byte_range.within(size)
                assert 0 <= start < end <= size


@target(b'W/"a", "b"', b"Sun, 06 Nov 1994 08:49:37 GMT", b"Sunday, 06-Nov-94 08:49 +0100", b"*")
def conditions(data: bytes) -> None:
    """No header does more than fail its condition."""
    info = ObjectInfo(10, '"a"', '"a"', 1e9)
    for name in ("Match", "None-Match", "Modified-Since", "Unmodified-Since", "Range"):
        parsed = Conditions.of(CIMultiDictProxy(CIMultiDict({f"If-{name}": _text(data)})))
        with suppress(PreconditionFailedError, NotModifiedError):
            parsed.check(info)
        parsed.allow_range(info)


@target(b"a/**/*.{jpg,png}\0a/b/c.jpg", b"[!a-c]?[]]/\0d1]/", b"{a,{b,c}}[\0b[")
def patterns(data: bytes) -> None:
    """A glob is refused or decides, and an escaped key matches itself."""
    pattern, _, key = data.decode("utf-8", "replace").partition("\0")
    with suppress(InvalidRequestError):
        globs.Glob(pattern).matches(key)
    if key:
        assert globs.Glob(globs.escape(key)).matches(key)


@target(
    b'\x05{"job": "j", "urls": ["s3://data/\\u732b", {"url": "gs://b/k", "start": 1, "end": 2}]}',
    b'\xff{"urls": [], "warm": true, "id": "x"}',
    b"\x00" + '{"urls": ["s3://data/a"]}'.encode("utf-16"),
)
def manifest_requests(data: bytes) -> None:
    """However it is sliced, a body is refused or means what the standard library reads."""
    document, entries = Document(Post), []
    try:
        for piece in _slices(data):
            if run := document.feed(piece):
                check_entries(run)
                entries += json.loads(run.text)
        fields = document.finish()
    except InvalidRequestError:
        return
    whole = json.loads(data[1:])
    assert (entries, fields.job) == (whole["urls"], whole.get("job"))


@target(
    b'label,img_path\r\n1,/a.jpg\r\n2.0,"b, c.jpg"\r\n',
    b"sep=;\npath;y\ns3://data/a;0,5\n",
    b"# list\na.jpg 1\nb.jpg 2\n",
    b'{"url": "gs://b/k", "label": [1]}\n{"url": "gs://b/l", "label": [2]}\n',
    b'[{"prefix": "s3://data/"}, "a", "b"]',
    b'{"urls": ["s3://data/a"]}',
    "a\tb\nx.png\tcat\n".encode("utf-16"),
    gzip.compress(b"s3://data/a\n", mtime=0),
)
def manifest_files(data: bytes) -> None:
    """A file is refused, or gives well-formed URLs with one label a row."""
    try:
        manifest = parse_manifest(data, "s3://data/lists/train")
        labels = manifest.labels()
    except InvalidRequestError:
        return
    assert len(list(map(parse_url, manifest.urls))) == len(manifest) * manifest.width
    assert labels is None or len(labels.targets) == len(manifest)


@target(b"\x025;chunk-signature=0\r\nhello\r\n0\r\nx-amz-checksum-crc32:AAAA\r\n\r\n")
def aws_chunks(data: bytes) -> None:
    """How a body is sliced changes neither its payload nor its refusal."""

    def decode(pieces):
        decoder = ChunkDecoder()
        with suppress(S3Error):
            return b"".join(map(decoder.feed, pieces)), decoder.finish()

    assert decode(_slices(data)) == decode([data[1:]])


@target(
    b"\x06HTTP/1.1 200 OK\r\nETag: a\r\nContent-Length: 5\r\n\r\nhello",
    b"\x00HTTP/1.1 206 X\r\nTransfer-Encoding: chunked\r\n\r\n2;a\r\nhi\r\n0\r\nT: t\r\n\r\n",
    b"\x10HTTP/1.1 103 X\r\nLink: a\r\n\r\nHTTP/1.0 200\nA: b\n c\n\nto the end",
    b"\x02HTTP/1.1 304 X\r\nContent-Length: 2\r\n\r\nHTTP/1.1 101 X\r\nUpgrade: a\r\n\r\n",
)
def origin_answers(data: bytes) -> None:
    """How an answer is sliced changes nothing, and a body that ends well has its stated length."""

    async def parse(method, pieces):
        source = SimpleNamespace(resume_reading=list, abort=list)
        answer, body = Answer(method, "http://origin", source, Sweep()), b""
        for piece in pieces:
            if not answer.has_ended:
                answer.feed(piece)
        if not answer.has_ended:
            answer.feed_end(None)
        try:
            await answer.begun()
            while piece := await answer.read():
                body += piece
        except OSError:
            assert not answer.leaves_it_clean
            return None
        assert answer.status >= 200
        if method == "HEAD" or answer.status in (204, 304):
            assert not body
        else:
            assert answer.content_length in (None, len(body))
        return answer.status, list(answer.headers.items()), body

    async def compare():
        for method in ("GET", "HEAD"):
            assert await parse(method, _slices(data)) == await parse(method, [data[1:]])

    asyncio.run(compare())


def _packed(*batch) -> bytes:
    return msgpack.encode(batch)


@target(
    _packed(Hello("a", None, {"s3": "x"}), Ask(1, "s3://data/k", 0, None, ("v", 9), 1.5), More(1)),
    _packed(Share(1, 0.5, [(0, "s3://data/k"), (1, ("s3://data/k", 0, 9))], True), Withdraw(1)),
    _packed(Piece(1, b"body", True, ObjectInfo(4, "v", '"v"', 1e9)), Decline(2), Beat([3])),
)
def peer_messages(data: bytes) -> None:
    """A batch is refused, or holds what the index and a front can take. Its checksum is made."""
    for parser in (TO_OWNER, FROM_OWNER):
        with suppress(GarbledError):
            for message in parser.parse(data + google_crc32c.value(data).to_bytes(4)):
                if (info := getattr(message, "info", None)) and is_sound(info):
                    assert version_lines(info).count("\n") <= 5


@target(b"gpu[08-11,20],login", b"r[1-2]n[3-4]")
def slurm_lists(data: bytes) -> None:
    with suppress(StartupError):
        assert len(slurm_hosts({"SLURM_NODELIST": _text(data)})) <= MAX_PEERS


SOUND_BLOCK = b"123456789"
_FILE = StoredFile(0x1200, "s3://data/k", 9, 0xCBF43926)


@target(SOUND_BLOCK, SOUND_BLOCK[:-1], bytes(len(SOUND_BLOCK)))
def block_files(data: bytes) -> None:
    """Of all files, only the one that was written passes for the block."""
    with tempfile.TemporaryDirectory() as root:
        path = Path(root, blockfile.relative_path(_FILE.file_id))
        path.parent.mkdir()
        path.write_bytes(data)
        try:
            body = BlockFiles(Path(root), 0o700, 0o600).read_whole(_FILE, wait=True)
        except DamagedBlockError:
            body = None
    assert body == (SOUND_BLOCK if data.startswith(SOUND_BLOCK) else None)
