"""Clients that die, as the daemon sees them: a connection that closes without a word."""

import socket
from contextlib import suppress


def send(daemon, method: str, path: str, body: bytes = b"", length: int = 0) -> socket.socket:
    """A request whose answer nobody has read. ``length`` is what its head promises."""
    connection = daemon.socket()
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def hold(daemon, job: str) -> socket.socket:
    holder = send(daemon, "POST", f"/v1/jobs/{job}")
    assert holder.recv(4096).startswith(b"HTTP/1.1 200")
    return holder


def hang_up(daemon, connection: socket.socket) -> None:
    """It returns once the daemon has noticed."""
    with connection, suppress(ConnectionError):
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(4096):
            pass
    daemon.status()
