"""JSON requests of the form ``{..., "urls": [entry, ...], ...}``, parsed as they arrive. No I/O.

One decode of a million entries would hold the event loop for a tenth of a second, and a thread
would hold the GIL as long. So a pattern finds where whole entries end, and msgspec decodes one
short run of them at a time. The other fields are decoded as a document whose list is empty.
Entries and fields are flat, so nesting is refused where it starts.
"""

import codecs
import re
from contextlib import suppress
from typing import Annotated, ClassVar, Generic, NamedTuple, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from cacheproxy._protocol.errors import InvalidRequestError, LimitExceededError
from cacheproxy._protocol.limits import MAX_KEY_BYTES
from cacheproxy._protocol.ranges import ByteRange
from cacheproxy._protocol.urls import parse_url

T = TypeVar("T", bound="Fields")
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
# The type of ``urls`` among the fields, where the entries have been taken out.
Emptied = tuple[()]

# Of one entry, and of the fields on either side of the list. A key written as escapes fits.
MAX_PART_BYTES = 16 * 2**10

_WHITESPACE = b" \t\r\n"
_GAP = rb"[ \t\r\n]*+"
# Groups repeat as (?>(...)*), since Python 3.11.2 (Debian 12) ends (...)*+ at the wrong place.
_STRING = rb'"[^"\\]*+(?>(?:\\.[^"\\]*+)*)"'
_FLAT = rb'(?:%b|[^"{}\[\]]++)' % _STRING
_ENTRY = rb"(?:%b|\{(?>%b*)\})" % (_STRING, _FLAT)
_OPENING = re.compile(rb'%b\{%b*?"urls"%b:%b\[' % (_GAP, _FLAT, _GAP, _GAP), re.DOTALL)
_SECOND_LIST = re.compile(rb'%b*?"urls"%b:' % (_FLAT, _GAP), re.DOTALL)
_RUN = re.compile(rb"(?>(?:%b%b%b,)*)" % (_GAP, _ENTRY, _GAP), re.DOTALL)
_CLOSING = re.compile(rb"%b(%b)?%b\]" % (_GAP, _ENTRY, _GAP), re.DOTALL)
_ONE = re.compile(rb"%b(%b)%b," % (_GAP, _ENTRY, _GAP), re.DOTALL)


class RangedEntry(Struct, forbid_unknown_fields=True, gc=False):
    url: str
    start: Count = 0
    end: Count | None = None

    def byte_range(self) -> ByteRange:
        if self.end is not None and self.end <= self.start:
            raise InvalidRequestError(
                f"the range from {self.start} to {self.end} is empty: end is exclusive, and must "
                "be greater than start"
            )
        return ByteRange(self.start, self.end)


decode_entries = msgspec.json.Decoder(list[str | RangedEntry]).decode


class Run(NamedTuple):
    """Some consecutive entries."""

    first_index: int
    items: list[str | RangedEntry]
    # The same as a JSON list, which takes a third of the memory.
    text: bytes


class Fields(Struct, forbid_unknown_fields=True):
    """A JSON request, which is refused with its cause and an example."""

    example: ClassVar[str] = '{"urls": ["s3://bucket/key"]}'
    # For a body that is too long.
    cure: ClassVar[str] = "send only the route's own fields"

    @classmethod
    def decode(cls, text: bytes) -> Self:
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.ValidationError as error:
            raise cls.error(str(error)) from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise cls.error(f"the body is not valid JSON ({_cause(error)})") from None

    @classmethod
    def error(cls, cause: str) -> InvalidRequestError:
        cause = cause if len(cause) <= 200 else cause[:200] + "..."
        return InvalidRequestError(f"{cause}: send JSON such as {cls.example}")


class Document(Generic[T]):
    """Call ``feed`` with each slice of the body, and then ``finish``."""

    def __init__(self, fields: type[T]) -> None:
        self.count = 0
        self._fields = fields
        self._text = Utf8()
        self._opening: bytes | None = None
        self._closed = False
        self._unparsed = b""

    def feed(self, data: bytes) -> Run | None:
        """The entries that ``data`` completes."""
        self._unparsed += self._text.convert(data)
        if self._opening is None and (opening := _OPENING.match(self._unparsed)):
            self._opening, self._unparsed = opening[0], self._unparsed[opening.end() :]
            self._fields.decode(self._opening + b"]}")
        run = self._take_run() if self._in_list else None
        if len(self._unparsed) > MAX_PART_BYTES:
            self._refuse_long_part()
        return run

    def finish(self) -> T:
        """The fields other than the entries."""
        self._text.convert(b"", final=True)
        if self._closed and _SECOND_LIST.match(self._unparsed):
            raise self._fields.error("the body has urls twice")
        return self._decode_rest()

    @property
    def _in_list(self) -> bool:
        return self._opening is not None and not self._closed

    def _decode_rest(self) -> T:
        if self._in_list:
            self._decode_items(b"[" + self._unparsed)
            raise self._fields.error(f"urls[{self.count}] is malformed")
        opening = b"" if self._opening is None else self._opening + b"]"
        return self._fields.decode(opening + self._unparsed)

    def _take_run(self) -> Run | None:
        found = _RUN.match(self._unparsed)
        end = found.end() if found else 0
        if closing := _CLOSING.match(self._unparsed, end):
            if closing[1] is None and (end or self.count):
                raise self._fields.error("the list of urls ends with a comma")
            self._closed = True
            end = closing.end()
        entries, self._unparsed = self._unparsed[:end], self._unparsed[end:].lstrip(_WHITESPACE)
        if not entries:
            return None
        text = b"[%b]" % entries[:-1]
        run = Run(self.count, self._decode_items(text), text)
        self.count += len(run.items)
        return run

    def _refuse_long_part(self) -> None:
        """Name what is wrong with the unparsed text, and failing that, its length."""
        try:
            self._decode_rest()
        except InvalidRequestError as error:
            if "truncated" not in str(error):
                raise
        part = f"urls[{self.count}] takes" if self._in_list else "the fields beside urls take"
        raise LimitExceededError(f"{part} more than {MAX_PART_BYTES:,} bytes: shorten the request")

    def _decode_items(self, text: bytes) -> list[str | RangedEntry]:
        try:
            return decode_entries(text)
        except msgspec.ValidationError as error:
            cause, _, field = str(error).rpartition(" - at `$[")
            fault = f"{field.partition(']')[2].removesuffix('`')}: {cause or error}"
        except (msgspec.DecodeError, UnicodeError) as error:
            fault = f" is not valid JSON ({_cause(error)})"
        raise self._fields.error(f"urls[{self.count + _count_sound(text)}]{fault}")


def _count_sound(text: bytes) -> int:
    """How many entries of a list come before its first bad one."""
    count, position = 0, 1
    with suppress(msgspec.DecodeError, UnicodeError):
        while found := _ONE.match(text, position):
            decode_entries(b"[%b]" % found[1])
            count, position = count + 1, found.end()
    return count


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "not UTF-8"
    # The offset is within a run, which would mislead.
    return re.sub(r"^JSON is malformed: | \(byte \d+\)$", "", str(error)).lower()


class Utf8:
    """Turns a stream that may start with a byte order mark into plain UTF-8."""

    def __init__(self) -> None:
        self._start: bytes | None = b""
        self._utf16: codecs.IncrementalDecoder | None = None

    def convert(self, data: bytes, *, final: bool = False) -> bytes:
        if self._start is not None:
            data = self._start = self._start + data
            if codecs.BOM_UTF8.startswith(data) or data in (b"\xff", b"\xfe"):
                return b""
            self._start = None
            if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                self._utf16 = codecs.getincrementaldecoder("utf-16")()
            data = data.removeprefix(codecs.BOM_UTF8)
        if self._utf16 is None:
            return data
        try:
            return self._utf16.decode(data, final).encode()
        except UnicodeError:
            raise InvalidRequestError("the body is not valid UTF-16: send it as UTF-8") from None


def check_entries(run: Run) -> None:
    """Refuse the first entry that is no object URL, or has an empty range."""
    # A full parse costs ten times the rest. A key this short fits the limit in any script.
    short_key = MAX_KEY_BYTES // 4
    buckets: set[str] = set()
    for index, entry in enumerate(run.items, run.first_index):
        try:
            if isinstance(entry, str):
                url = entry
            else:
                url = entry.url
                entry.byte_range()
            key_start = url.find("/", len("s3://")) + 1
            if url[:key_start] not in buckets or not 0 < len(url) - key_start <= short_key:
                parse_url(url)
                buckets.add(url[:key_start])
        except InvalidRequestError as error:
            raise InvalidRequestError(f"urls[{index}]: {error}") from None
