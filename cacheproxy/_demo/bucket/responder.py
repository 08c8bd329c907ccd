"""The life of one request: faults and gates are picked, it waits, is answered, and is sent."""

import asyncio
import random
import time
from collections.abc import Mapping, Sequence

from aiohttp import web

from cacheproxy._demo.bucket.answers import Answer, Dialect, RefusalError
from cacheproxy._demo.bucket.connections import Connection
from cacheproxy._demo.bucket.contents import NOTHING, Content, InMemory, Spooled
from cacheproxy._demo.bucket.faults import Behaviour, Fault, FaultName, Gate
from cacheproxy._demo.bucket.gcs import GCS, GCS_PATHS
from cacheproxy._demo.bucket.objects import Objects
from cacheproxy._demo.bucket.s3 import S3
from cacheproxy._demo.bucket.signatures import check_signature
from cacheproxy._demo.bucket.traffic import Call, Traffic

_PIECE_BYTES = 256 * 1024
# Under a bandwidth limit, a piece is about this long on the wire.
_PIECE_S = 0.01
_SPOOL_ABOVE_BYTES = 2**20
_ENDS_EARLY: tuple[FaultName, ...] = ("cut", "stall")

_Faults = Mapping[FaultName | int, Fault]


class _Pace:
    """A link that carries one piece at a time."""

    def __init__(self) -> None:
        self._free_at = 0.0

    def delay_s(self, byte_count: int, bytes_per_s: float | None) -> float:
        """Book the link, and say how long it is until these bytes have passed."""
        if bytes_per_s is None:
            return 0.0
        now = time.monotonic()
        # A sender that woke late may catch up, or every timer's slack would lower the rate.
        self._free_at = max(self._free_at, now - _PIECE_S) + byte_count / bytes_per_s
        return self._free_at - now


class Responder:
    def __init__(self, objects: Objects, behaviour: Behaviour, traffic: Traffic, seed: int) -> None:
        self.behaviour = behaviour
        self.faults: list[Fault] = []
        self.gates: list[Gate] = []
        self._objects = objects
        self._traffic = traffic
        self._chance = random.Random(seed)
        self._shared_link = _Pace()
        self._connections: dict[object, Connection] = {}

    def watch(self, protocol: object, transport: asyncio.Transport | None) -> None:
        if transport is not None:
            self._traffic.connections += 1
            self._connections[protocol] = Connection(transport)
            self._connections[protocol].await_request(self.behaviour)
        elif connection := self._connections.pop(protocol, None):
            connection.stop_timer()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer a request. The server cancels this when the client leaves."""
        connection = self._connections.get(request.protocol)
        if connection is None:
            return _drop(request)
        is_last = connection.begin_request(self.behaviour)
        response = await self._respond(request, is_last)
        if is_last:
            response.force_close()
        connection.await_request(self.behaviour)
        return response

    async def _respond(self, request: web.BaseRequest, is_last: bool) -> web.StreamResponse:
        dialect = GCS if request.raw_path.startswith(GCS_PATHS) else S3
        call = dialect.parse(request)
        call.method = request.method
        faults = {fault.kind: fault for fault in self.faults if fault.picks(call, self._chance)}
        limit = self.behaviour.throttle_above
        if limit is not None and self._traffic.in_flight >= limit:
            faults = {dialect.throttled_status: Fault(kind=dialect.throttled_status)}
        call.faults = tuple(faults)
        gates = [g for g in self.gates if not g.released and g.rule.picks(call, self._chance)]
        self._traffic.begin(call)
        try:
            if call.op == "write":
                call.body = await self._receive(request)
            await self._travel(faults)
            for gate in gates:
                if gate.after_bytes is None and not gate.decided:
                    await gate.hold(call)
            if "reset" in faults:
                return _drop(request)
            answer = self._decide(request, dialect, call, faults)
            if is_last:
                answer.headers["Connection"] = "close"
            for gate in gates:
                if gate.after_bytes is None and gate.decided:
                    await gate.hold(call)
            return await self._send(request, call, answer, faults, gates)
        except ConnectionError:
            return _drop(request)
        finally:
            call.body = NOTHING
            self._traffic.end()

    async def _receive(self, request: web.BaseRequest) -> Content:
        """The whole body of a write, taken within the limits on bandwidth."""
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        held, spooled, own_link = b"", None, _Pace()
        while piece := await request.content.readany():
            if spooled is None and len(held) + len(piece) > _SPOOL_ABOVE_BYTES:
                spooled = Spooled()
                spooled.append(held)
            if spooled is None:
                held += piece
            else:
                spooled.append(piece)
            await self._pass(own_link, len(piece))
        return spooled or InMemory(held)

    async def _pass(self, own_link: _Pace, byte_count: int) -> None:
        # Even a wait of zero lets the other connections have a turn.
        await asyncio.sleep(
            max(
                own_link.delay_s(byte_count, self.behaviour.connection_bytes_per_s),
                self._shared_link.delay_s(byte_count, self.behaviour.total_bytes_per_s),
            )
        )

    async def _travel(self, faults: _Faults) -> None:
        if "hang" in faults:
            await asyncio.Future()
        delay_s = self.behaviour.latency_s
        if self.behaviour.jitter_s:
            delay_s += self._chance.uniform(0, self.behaviour.jitter_s)
        if "slow" in faults:
            delay_s += faults["slow"].delay_s
        if delay_s:
            await asyncio.sleep(delay_s)

    def _decide(
        self, request: web.BaseRequest, dialect: Dialect, call: Call, faults: _Faults
    ) -> Answer:
        secret_key = self.behaviour.secret_key
        try:
            if secret_key is not None and dialect is S3 and "Authorization" in call.headers:
                check_signature(request, secret_key)
                self._traffic.signed += 1
            for kind, fault in faults.items():
                if isinstance(kind, int):
                    raise RefusalError(kind, fault.code)
            return dialect.answer(call, self._objects, self.behaviour)
        except RefusalError as refusal:
            return dialect.refuse(call, refusal)

    async def _send(
        self,
        request: web.BaseRequest,
        call: Call,
        answer: Answer,
        faults: _Faults,
        gates: Sequence[Gate],
    ) -> web.StreamResponse:
        call.status = answer.status
        length = answer.end - answer.start
        if not answer.chunked:
            answer.headers["Content-Length"] = str(length)
        if request.method == "HEAD":
            return web.Response(status=answer.status, headers=answer.headers)
        is_plain = not (faults or gates or answer.chunked or self._slowest_bytes_per_s())
        if is_plain and length <= _PIECE_BYTES:
            self._traffic.sent(call, length)
            body = answer.content.read(answer.start, answer.end)
            return web.Response(status=answer.status, headers=answer.headers, body=body)

        def place(kind: FaultName) -> int:
            chosen = faults[kind].after_bytes
            return length // 2 if chosen is None else max(0, min(chosen, length - 1))

        response = web.StreamResponse(status=answer.status, headers=answer.headers)
        await response.prepare(request)
        stop = min((place(kind) for kind in _ENDS_EARLY if kind in faults), default=length)
        wrong_at = place("corrupt") if "corrupt" in faults else -1
        holds = [(min(g.after_bytes, stop), g) for g in gates if g.after_bytes is not None]
        sent = 0
        for until, gate in sorted(holds, key=lambda hold: hold[0]):
            await self._write(response, call, answer, range(sent, until), wrong_at)
            await gate.hold(call)
            sent = until
        await self._write(response, call, answer, range(sent, stop), wrong_at)
        if "stall" in faults:
            await asyncio.Future()
        if "cut" in faults and request.transport is not None:
            request.transport.close()
        return response

    async def _write(
        self, response: web.StreamResponse, call: Call, answer: Answer, part: range, wrong_at: int
    ) -> None:
        """Send a part of the answer's body, within the limits on bandwidth."""
        bytes_per_s = self._slowest_bytes_per_s()
        step = min(_PIECE_BYTES, int(bytes_per_s * _PIECE_S) + 1) if bytes_per_s else _PIECE_BYTES
        own_link = _Pace()
        for at in part[::step]:
            piece = answer.content.read(answer.start + at, answer.start + min(at + step, part.stop))
            if at <= wrong_at < at + len(piece):
                damaged = bytearray(piece)
                damaged[wrong_at - at] ^= 1
                piece = bytes(damaged)
            await self._pass(own_link, len(piece))
            # Counted first, so that a client never holds bytes that the counts lack.
            self._traffic.sent(call, len(piece))
            await response.write(piece)

    def _slowest_bytes_per_s(self) -> float | None:
        own, shared = self.behaviour.connection_bytes_per_s, self.behaviour.total_bytes_per_s
        return min(own, shared) if own and shared else own or shared


def _drop(request: web.BaseRequest) -> web.StreamResponse:
    if request.transport is not None:
        request.transport.abort()
    return web.Response()
