"""What the simulated bucket was asked, and what it sent."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from cacheproxy._demo.bucket.contents import NOTHING, Content

# "stat" is a HEAD on S3 and a metadata request on GCS. "bucket" asks about the bucket itself.
# "write" is any request that changes an object or belongs to an upload.
Operation = Literal["get", "stat", "list", "bucket", "write", "other"]


class Call(Struct, gc=False):
    """One request. It is logged on arrival, and its last fields are filled in later."""

    store: Literal["s3", "gs"]
    op: Operation
    bucket: str
    # For a listing, its prefix.
    key: str
    query: Mapping[str, str]
    headers: Mapping[str, str]
    is_tls: bool = False
    method: str = "GET"
    # As it was sent.
    path: str = ""
    # Of a write, from its arrival until it is answered.
    body: Content = NOTHING
    faults: tuple[str | int, ...] = ()
    # Zero until an answer begins.
    status: int = 0
    # Of the object's body, handed to the connection. Errors and listings do not count.
    sent_bytes: int = 0


class Counts(Struct):
    """The totals since the last reset."""

    requests: dict[str, int]
    faults: dict[str, int]
    sent_bytes: int
    peak_in_flight: int
    connections: int
    # Requests whose signature was checked and is right.
    signed: int
    # How many objects were asked for by GET, and the most that any one of them was.
    objects_got: int
    most_gets_of_one_object: int


class Traffic:
    def __init__(self, *, keep_log: bool) -> None:
        self._keep_log = keep_log
        self.in_flight = 0
        self.reset()

    def reset(self) -> None:
        self.log: list[Call] = []
        self.peak_in_flight = self.in_flight
        self.connections = self.signed = 0
        self._requests: Counter[tuple[str, str]] = Counter()
        self._faults: Counter[str] = Counter()
        self._sent_bytes: Counter[str] = Counter()

    def begin(self, call: Call) -> None:
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        self._requests[call.op, call.key] += 1
        for fault in call.faults:
            self._faults[str(fault)] += 1
        if self._keep_log:
            self.log.append(call)

    def end(self) -> None:
        self.in_flight -= 1

    def sent(self, call: Call, byte_count: int) -> None:
        if call.op == "get" and call.status < 300:
            call.sent_bytes += byte_count
            self._sent_bytes[call.key] += byte_count

    # Other threads call what follows, so each works on a copy, which is made atomically.

    def count(self, op: Operation | None, key: str | None) -> int:
        return sum(
            number
            for (its_op, its_key), number in dict(self._requests).items()
            if op in (None, its_op) and key in (None, its_key)
        )

    def sent_bytes(self, key: str | None) -> int:
        return sum(dict(self._sent_bytes).values()) if key is None else self._sent_bytes[key]

    def counts(self) -> Counts:
        by_op: Counter[str] = Counter()
        gets = []
        for (op, _), number in dict(self._requests).items():
            by_op[op] += number
            if op == "get":
                gets.append(number)
        return Counts(
            requests=dict(by_op),
            faults=dict(self._faults),
            sent_bytes=self.sent_bytes(None),
            peak_in_flight=self.peak_in_flight,
            connections=self.connections,
            signed=self.signed,
            objects_got=len(gets),
            most_gets_of_one_object=max(gets, default=0),
        )
