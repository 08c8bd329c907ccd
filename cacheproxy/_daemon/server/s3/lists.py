"""The XML that a client sends: the parts of an upload, or the objects to delete.

The origin gets a document that is written anew from what was read here. Were it given the
client's own bytes, its parser could find a key in them that no access check has seen.
"""

from collections.abc import Collection
from typing import NamedTuple
from xml.etree import ElementTree

from cacheproxy._daemon.server.requests import StoreRequest
from cacheproxy._daemon.server.s3.documents import elements
from cacheproxy._daemon.server.s3.payload import Payload
from cacheproxy._daemon.server.statuses import S3Error
from cacheproxy._protocol.errors import CacheProxyError, LimitExceededError
from cacheproxy._protocol.writes import MAX_PARTS

# 1,000 keys of 1,024 bytes, each byte written as an entity.
_MAX_BYTES = 8 * 2**20
_MAX_FIELDS = 16

Entry = dict[str, str]


class Shape(NamedTuple):
    """A root that holds entries, which hold fields of text."""

    root: str
    entry: str
    max_entries: int
    required: Collection[str]


PARTS = Shape("CompleteMultipartUpload", "Part", MAX_PARTS, ("PartNumber", "ETag"))
DELETIONS = Shape("Delete", "Object", 1000, ("Key",))


class Listed:
    """What the XML lists. As the parser's target, it refuses at once what lacks the shape."""

    def __init__(self, shape: Shape) -> None:
        self.entries: list[Entry] = []
        # The root's other children.
        self.options: Entry = {}
        self._shape = shape
        self._path: list[str] = []
        self._text: list[str] = []

    def doctype(self, *_: object) -> None:
        raise _malformed("it has a DOCTYPE")

    def start(self, tag: str, attributes: object) -> None:
        shape, entries = self._shape, self.entries
        self._path.append(tag.rpartition("}")[2])
        self._text.clear()
        depth = len(self._path)
        if self._path[0] != shape.root or depth > 3 or (depth == 3 and not self._in_entry()):
            raise _malformed(f"it is not a {shape.root} that holds {shape.entry} elements")
        if depth == 2 and self._in_entry():
            entries.append({})
            if len(entries) > shape.max_entries:
                raise _malformed(f"it lists more than {shape.max_entries:,} entries")

    def data(self, text: str) -> None:
        self._text.append(text)

    def end(self, tag: str) -> None:
        depth, entries = len(self._path), self.entries
        if depth == 2 and self._in_entry():
            for name in self._shape.required:
                if not entries[-1].get(name):
                    raise _malformed(f"one {self._shape.entry} has no {name}")
        elif depth > 1:
            fields = entries[-1] if depth == 3 else self.options
            if self._path[-1] in fields or len(fields) == _MAX_FIELDS:
                raise _malformed("it repeats a field, or has too many")
            fields[self._path[-1]] = "".join(self._text)
        self._path.pop()

    def _in_entry(self) -> bool:
        return self._path[1] == self._shape.entry


async def read_list(request: StoreRequest, checksums: dict[str, str], shape: Shape) -> Listed:
    payload, budget = Payload(request), request.context.bodies
    if payload.size > _MAX_BYTES:
        raise LimitExceededError(f"the XML is longer than {_MAX_BYTES:,} bytes: list fewer entries")
    listed = Listed(shape)
    parser = ElementTree.XMLParser(target=listed)
    try:
        with budget.claim(payload.size) as claim:
            async for piece in payload.checked(checksums):
                await budget.grow(claim, claim.held_bytes + len(piece))
                parser.feed(piece)
            parser.close()
    # LookupError and ValueError are for an encoding that the parser lacks.
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        if isinstance(error, CacheProxyError):
            raise
        raise _malformed("it is not well-formed") from None
    if not listed.entries:
        raise _malformed(f"it has no {shape.entry}")
    return listed


def entries_xml(shape: Shape, entries: list[Entry]) -> str:
    return "".join(f"<{shape.entry}>{elements(**entry)}</{shape.entry}>" for entry in entries)


def _malformed(fault: str) -> S3Error:
    return S3Error(400, "MalformedXML", f"the XML cannot be used, as {fault}: correct it")
