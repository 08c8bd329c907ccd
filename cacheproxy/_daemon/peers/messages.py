"""What daemons say to each other. A node opens one WebSocket to each owner.

A WebSocket message is a batch: a MessagePack array, and its CRC32C. No clock is shared, so times
go as ages, which count back from a request's sending at one end and from its arrival at the other.
"""

from typing import Annotated, Generic, TypeVar

import google_crc32c as crc32c
from msgspec import DecodeError, Meta, Struct, msgpack

from cacheproxy._daemon.model import ObjectInfo

ROUTE = "/v1/peers/link"
# A change that an earlier release would misread needs a new number.
PROTOCOL = "cacheproxy-peer-1"
MAX_BATCH_BYTES = 4 * 2**20
MAX_USES_A_MESSAGE = 1024
# Both ends look at their open requests this often.
TICK_S = 0.25
# A connection on which nothing comes is probed after this long, and then dropped.
KEEP_ALIVE_S = 10.0

_ARRAY_32 = b"\xdd"
_CRC_BYTES = 4
_YEAR_1900, _YEAR_9999 = -2.2e9, 253e9
_LARGEST_BYTES = 2**46

Number = Annotated[int, Meta(ge=0, le=2**62)]
Age = Annotated[float, Meta(ge=0, le=_YEAR_9999)]
Text = Annotated[str, Meta(max_length=2048)]
T = TypeVar("T")


class GarbledError(ValueError):
    """The other end does not keep to the protocol, so the connection is dropped."""


class _Message(Struct, array_like=True, gc=False):
    pass


class Hello(_Message, tag=0):
    """The first message of both ends. A node repeats it once it knows its name."""

    instance: Text
    # The sender's entry among the members.
    name: Text | None
    # By ``origin_name``. Buckets with equal values are the same.
    stores: dict[str, str]


class Ask(_Message, tag=1):
    """For bytes from ``start`` on, as far as they lie in one block. An ``end`` of 0 is for none."""

    id: Number
    url: Text
    start: Number
    end: Number | None
    # A version and its size. None asks for the current, by a check no older than ``max_age_s``.
    known: tuple[Text, Number] | None
    max_age_s: Age


class More(_Message, tag=2):
    """The first piece has been taken, and there is memory for the others."""

    id: Number


class Cancel(_Message, tag=3):
    id: Number


class Ping(_Message, tag=4):
    """Answered by a ``Beat``."""


class Spoiled(_Message, tag=5):
    """The object's blocks failed its checksum when they were put together."""

    url: Text


class Share(_Message, tag=6):
    """Coming requests of one job. Several messages with one id add up."""

    id: Number
    job_age_s: Age
    # msgspec 0.23 crashes on a bounded str in a union with a tuple.
    uses: list[tuple[Number, str | tuple[Text, Number, Number | None]]]
    is_last: bool


class Withdraw(_Message, tag=7):
    """A share has been read, or will not be."""

    id: Number


class Piece(_Message, tag=8):
    id: Number
    body: bytes
    is_last: bool
    # In the first piece.
    info: ObjectInfo | None = None
    age_s: Age = 0.0


class Decline(_Message, tag=9):
    """For whatever cause. The node asks the origin, and so gets its own errors."""

    id: Number


class Beat(_Message, tag=10):
    # The requests that wait for an origin which is delivering. To ask it again would not help.
    waiting: list[Number]


ToOwner = Hello | Ask | More | Cancel | Ping | Spoiled | Share | Withdraw
FromOwner = Hello | Piece | Decline | Beat

_encode_into = msgpack.Encoder().encode_into


class Batch:
    """Messages are encoded as they come, so their bodies' memory is free again at once."""

    def __init__(self) -> None:
        self.count = 0
        self.packed = bytearray(_ARRAY_32 + bytes(4))

    def add(self, message: ToOwner | FromOwner) -> None:
        _encode_into(message, self.packed, -1)
        self.count += 1

    def seal(self) -> bytearray:
        self.packed[1:5] = self.count.to_bytes(4)
        self.packed += crc32c.value(self.packed).to_bytes(_CRC_BYTES)
        return self.packed


class Parser(Generic[T]):
    def __init__(self, decoder: msgpack.Decoder[list[T]]) -> None:
        self._decode = decoder.decode

    def parse(self, batch: bytes) -> list[T]:
        """Raises ``GarbledError``."""
        packed = memoryview(batch)[:-_CRC_BYTES]
        if crc32c.value(packed).to_bytes(_CRC_BYTES) != batch[-_CRC_BYTES:]:
            raise GarbledError("a message fails its checksum")
        try:
            return self._decode(packed)
        except (DecodeError, UnicodeError, RecursionError):
            raise GarbledError("a message is malformed") from None


TO_OWNER: Parser[ToOwner] = Parser(msgpack.Decoder(list[ToOwner]))
FROM_OWNER: Parser[FromOwner] = Parser(msgpack.Decoder(list[FromOwner]))


def is_sound(info: ObjectInfo) -> bool:
    """Its text is trusted no more than an origin's."""
    return 0 <= info.size <= _LARGEST_BYTES and _YEAR_1900 <= info.modified_at <= _YEAR_9999
