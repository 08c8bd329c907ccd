"""Requests to the daemon, repeated through a restart. Each is safe to send twice.

The daemon's error answers are final here. Only its own absence, and an answer that breaks off,
are tried again.
"""

import json
import os
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from http.client import BadStatusLine, HTTPException, RemoteDisconnected
from typing import Any, TypeVar

from cacheproxy._client.address import URL_VARIABLE, Address
from cacheproxy._client.connections import Answer, AnswerCutError, Connection, Pool, stalled
from cacheproxy._client.tokens import renewed
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    CacheProxyError,
    DaemonUnavailableError,
    OriginUnavailableError,
    error_from_json,
)

T = TypeVar("T")

MAX_CUTS = 5

# Enough for a daemon that was started a moment ago, and short for one that never was.
_FIRST_CONTACT_S = 1.5
_CONNECT_TIMEOUT_S = 5.0
_BRIEF_TIMEOUT_S = 5.0
_JSON_HEADERS = {"Content-Type": "application/json"}


class _AbsentError(Exception):
    """No daemon took the request."""


class Transport:
    """The way to one daemon."""

    def __init__(
        self,
        address: Address,
        timeout_s: float,
        reconnect_s: float,
        instance: str | None = None,
        token: str | None = None,
    ) -> None:
        self.address = address
        self.timeout_s = timeout_s
        self.reconnect_s = reconnect_s
        # The start of the daemon that answered last. None until one has.
        self.instance = instance
        # Gets the daemon's status before a new connection is used, and may raise to refuse it.
        self.check_status: Callable[[Any], None] | None = None
        self._token = token
        self._pool = Pool()
        weakref.finalize(self, self._pool.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return Transport, (
            self.address,
            self.timeout_s,
            self.reconnect_s,
            self.instance,
            self._token,
        )

    def with_timeout(self, least_s: float) -> "Transport":
        """For a request that the daemon may take long to answer."""
        timeout_s = max(self.timeout_s, least_s)
        other = Transport(self.address, timeout_s, self.reconnect_s, self.instance, self._token)
        other.check_status = self.check_status
        return other

    def close(self) -> None:
        self._pool.close()

    def call(self, method: str, path: str, payload: object = None, *, patient: bool = True) -> Any:
        """Send JSON, and return the JSON that answers it."""
        body = None if payload is None else encode_json(payload)
        text = self.fetch(method, path, Answer.read_rest, body=body, patient=patient)
        return json.loads(text) if text else None

    def call_slow(self, method: str, path: str, payload: object = None) -> Any:
        """For a route whose answer may begin before its outcome is known."""
        fields = self.call(method, path, payload)
        if "error" in fields:
            raise error_from_json(fields["error"])
        return fields

    def tell(self, path: str, payload: object) -> None:
        """Post JSON whose loss does no harm. The next request takes the answer, and drops it."""
        if (connection := self._post_once(path, encode_json(payload))) is not None:
            connection.owes_an_answer = True
            self._pool.give_back(connection, os.getpid())

    def ask_ahead(self, path: str, body: bytes) -> Callable[[], bytes | None]:
        """Post now. Call the result once for the answer's body, which is None after any failure."""
        connection, pid = self._post_once(path, body), os.getpid()

        def collect() -> bytes | None:
            if connection is None:
                return None
            text = answer = None
            try:
                if pid == os.getpid():
                    answer = Answer(connection.getresponse(), connection, self._pool)
                    with self._accept(answer):
                        text = answer.read_rest()
            except (OSError, HTTPException, AnswerCutError, _AbsentError, CacheProxyError):
                pass
            finally:
                if answer is None:
                    connection.close()
            return text

        return collect

    def post_and_stay(self, path: str) -> Connection | None:
        """A connection that does not block, whose answer has begun. None after any failure."""
        if (connection := self._post_once(path, b"")) is None:
            return None
        is_accepted = False
        try:
            with suppress(OSError, HTTPException), connection.getresponse() as response:
                is_accepted = response.status == 200 and not response.will_close
        finally:
            if not is_accepted:
                connection.close()
        if not is_accepted:
            return None
        connection.sock.setblocking(False)
        return connection

    def fetch(
        self,
        method: str,
        path: str,
        consume: Callable[[Answer], T],
        *,
        headers: Mapping[str, str] | None = None,
        body: bytes | bytearray | None = None,
        patient: bool = True,
    ) -> T:
        """What ``consume`` makes of a whole answer. After a cut it is called again, on a new one.

        A cut answer is repeated from its first byte and never resumed: the daemon also breaks one
        off when the bytes that it has already sent fail the origin's checksum.
        """
        for _ in range(MAX_CUTS):
            try:
                with self.send(method, path, headers=headers, body=body, patient=patient) as answer:
                    return consume(answer)
            except AnswerCutError:
                continue
        raise cut_too_often(f"{method} {path}")

    def send(
        self,
        method: str,
        path: str,
        *,
        headers: Mapping[str, str] | None = None,
        body: bytes | bytearray | None = None,
        patient: bool = True,
    ) -> Answer:
        """The head of a successful answer. Unless ``patient``, an absent daemon fails at once."""
        absent_since: float | None = None
        pause_s = 0.01
        while True:
            sent_token = self._token
            try:
                return self._attempt(method, path, headers or {}, body, patient)
            except (AccessDeniedError, _AbsentError) as error:
                # The daemon may have a new token. It hangs up on a long body that it refuses.
                self._token = renewed(sent_token)
                if self._token != sent_token:
                    continue
                if isinstance(error, AccessDeniedError):
                    raise
                cause = str(error)
            now = time.monotonic()
            absent_since = now if absent_since is None else absent_since
            left_s = absent_since + self._patience_s() - now
            if left_s <= 0 or not patient:
                raise self._unavailable(cause)
            time.sleep(min(pause_s, left_s))
            pause_s = min(2 * pause_s, 0.25)

    def _post_once(self, path: str, body: bytes) -> Connection | None:
        """The connection that the answer will come on, unless the request could not be sent."""
        connection = None
        try:
            connection = self._pool.take() or self._connect()
            self._write(connection, "POST", path, {}, body, min(self.timeout_s, _BRIEF_TIMEOUT_S))
        except BaseException as error:
            if connection is not None:
                connection.close()
            if not isinstance(error, OSError | _AbsentError | CacheProxyError):
                raise
            return None
        return connection

    def _attempt(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | bytearray | None,
        patient: bool,
    ) -> Answer:
        timeout_s = self.timeout_s if patient else min(self.timeout_s, _BRIEF_TIMEOUT_S)
        while True:
            idle = self._pool.take()
            connection = idle or self._connect()
            try:
                self._write(connection, method, path, headers, body, timeout_s)
                answer = Answer(connection.getresponse(), connection, self._pool)
            except BaseException as error:
                connection.close()
                if isinstance(error, TimeoutError):
                    raise stalled(timeout_s) from None
                if isinstance(error, BadStatusLine) and not isinstance(error, RemoteDisconnected):
                    raise self._not_a_daemon("does not speak HTTP") from None
                if not isinstance(error, OSError | HTTPException):
                    raise
                if idle is None:
                    raise _AbsentError(str(error)) from None
                # The daemon may close an idle connection at any time, so this says nothing yet.
            else:
                return self._accept(answer)

    def _write(
        self,
        connection: Connection,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | bytearray | None,
        timeout_s: float,
    ) -> None:
        if connection.sock.gettimeout() != timeout_s:
            connection.sock.settimeout(timeout_s)
        if body is not None:
            headers = {**_JSON_HEADERS, **headers, "Content-Length": str(len(body))}
        connection.putrequest(method, path, skip_accept_encoding=True)
        if self._token is not None:
            connection.putheader("Authorization", f"Bearer {self._token}")
        for name, value in headers.items():
            connection.putheader(name, value)
        connection.endheaders(body)

    def _connect(self) -> Connection:
        timeout_s = _CONNECT_TIMEOUT_S if self.instance else _FIRST_CONTACT_S / 2
        try:
            connection = self.address.connect(min(timeout_s, self.timeout_s), self.timeout_s)
        except DaemonUnavailableError:
            raise
        except OSError as error:
            raise _AbsentError(error.strerror or str(error)) from None
        try:
            self._check_daemon()
        except BaseException:
            connection.close()
            raise
        return connection

    def _check_daemon(self) -> None:
        """After connecting, so that no daemon that starts after the check gets the request."""
        if self.check_status is None:
            return
        with closing(
            Transport(self.address, self.timeout_s, 0, self.instance, self._token)
        ) as once:
            try:
                self.check_status(once.call("GET", "/v1/status"))
            except DaemonUnavailableError:
                raise _AbsentError("it gave no status") from None

    def _accept(self, answer: Answer) -> Answer:
        instance = answer.header("X-Cacheproxy-Instance")
        if instance:
            self.instance = instance
            if answer.status < 300:
                return answer
        with answer:
            if not instance:
                raise self._not_a_daemon(f"answers HTTP {answer.status} without cacheproxy's mark")
            try:
                error = _error_in(answer)
            except AnswerCutError:
                raise _AbsentError("its answer broke off") from None
        if isinstance(error, DaemonUnavailableError):
            raise _AbsentError(str(error) or "it is stopping")
        raise error

    def _patience_s(self) -> float:
        return self.reconnect_s if self.instance else min(_FIRST_CONTACT_S, self.reconnect_s)

    def _unavailable(self, cause: str) -> DaemonUnavailableError:
        if self.instance is None:
            return DaemonUnavailableError(
                f"no cacheproxy daemon answers at {self.address} ({cause}): start one with "
                f"`cacheproxy serve`, or set {URL_VARIABLE} to the address of one that runs"
            )
        return DaemonUnavailableError(
            f"the daemon at {self.address} has been unavailable for {self.reconnect_s:g} s "
            f"({cause}): see its log and start it again with `cacheproxy serve`, or wait longer "
            "with Client(reconnect_timeout=...)"
        )

    def _not_a_daemon(self, symptom: str) -> DaemonUnavailableError:
        return DaemonUnavailableError(
            f"the server at {self.address} is not a cacheproxy daemon's --listen port (it "
            f"{symptom}): use the first address that `cacheproxy serve` prints"
        )


def encode_json(payload: object) -> bytes:
    return json.dumps(payload, separators=(",", ":")).encode()


def cut_too_often(what: str) -> OriginUnavailableError:
    """The daemon is there, yet cannot finish the answer, as when the origin's bytes are bad."""
    return OriginUnavailableError(
        f"the daemon broke off its answer to {what} {MAX_CUTS} times: its log has the cause"
    )


def _error_in(answer: Answer) -> CacheProxyError:
    """The error that an answer holds. The answer to a HEAD has a code, and no message."""
    text = answer.read_rest()
    try:
        return error_from_json(json.loads(text)["error"])
    except (ValueError, LookupError, TypeError):
        message = f"the daemon answered HTTP {answer.status}"
        return error_from_json({"code": answer.header("X-Error-Code"), "message": message})
