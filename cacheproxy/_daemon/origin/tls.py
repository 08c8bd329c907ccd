"""A client's TLS, with no I/O.

The event loop's own TLS keeps a third of a megabyte for each connection, and resumes no session.
"""

import functools
import ssl
from math import inf

RECORD_BYTES = 16 * 1024
# A ``MemoryBIO`` stays as large as the most that it ever held.
_SLICE_BYTES = 32 * 1024
# Taking a session costs part of a handshake, which is lost on a server that resumes none.
_TAKE_SESSION_EVERY_S = 10.0


@functools.cache
def default_context() -> ssl.SSLContext:
    """This blocks while it loads the system's authorities."""
    return ssl.create_default_context()


class Sessions:
    """The session that new connections to one server resume, which spares them its certificates."""

    def __init__(self) -> None:
        self.latest: ssl.SSLSession | None = None
        self.taken_at = -inf


class TlsClient:
    def __init__(self, context: ssl.SSLContext, host: str, sessions: Sessions) -> None:
        self._sessions = sessions
        self._has_offered = sessions.latest is not None
        self._incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(
            self._incoming, self.outgoing, server_hostname=host, session=sessions.latest
        )
        self.is_ready = self.has_ended = False
        self._shake_hands()

    def encrypt(self, plain: bytes) -> bytes:
        self._ssl.write(plain)
        return self.outgoing.read()

    def decrypt(self, received: memoryview, room: memoryview) -> memoryview:
        """``room`` is two records longer than ``received``. Raises ``ssl.SSLError``."""
        incoming, read, size = self._incoming, self._ssl.read, 0
        for start in range(0, len(received), _SLICE_BYTES):
            incoming.write(received[start : start + _SLICE_BYTES])
            if not (self.is_ready or self._shake_hands()):
                continue
            try:
                while incoming.pending:
                    count: int = read(RECORD_BYTES, room[size:])  # type: ignore[assignment]
                    if not count:
                        raise ssl.SSLZeroReturnError
                    size += count
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                self.has_ended = True
                break
        return room[:size]

    def share_session(self, now: float) -> None:
        """Call it after an answer: in TLS 1.3 the tickets follow the handshake."""
        sessions = self._sessions
        # Only from a whole handshake, so that the certificate is checked again when it lapses.
        if now - sessions.taken_at >= _TAKE_SESSION_EVERY_S and not self._ssl.session_reused:
            sessions.latest, sessions.taken_at = self._ssl.session, now

    def _shake_hands(self) -> bool:
        try:
            self._ssl.do_handshake()
        except ssl.SSLWantReadError:
            return False
        except ssl.SSLError:
            self._sessions.latest = None
            raise
        self.is_ready = True
        if self._has_offered and not self._ssl.session_reused:
            self._sessions.latest = None
        return True
