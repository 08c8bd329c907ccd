"""The sd_notify protocol: datagrams that tell systemd, or any other parent, how the daemon is."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import MutableMapping

log = logging.getLogger(__name__)

# So that one late beat is no reason for a restart.
_BEATS_PER_PERIOD = 3


class Supervisor:
    """Whoever listens on ``NOTIFY_SOCKET``. With nobody there, every method does nothing."""

    def __init__(self, environment: MutableMapping[str, str]) -> None:
        # The variables are taken away, so that no child process speaks for the daemon.
        address = environment.pop("NOTIFY_SOCKET", "")
        period_us = environment.pop("WATCHDOG_USEC", "")
        watched = environment.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._period_s = int(period_us) / 1e6 if watched and period_us.isdecimal() else 0

    def ready(self, status: str) -> None:
        self._send("READY=1", f"STATUS={status}")

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._send("STOPPING=1", "STATUS=finishing the answers under way")

    async def feed_watchdog(self) -> None:
        """It runs on the event loop, so a loop that is stuck gets the daemon restarted."""
        while self._address and self._period_s:
            self._send("WATCHDOG=1")
            await asyncio.sleep(self._period_s / _BEATS_PER_PERIOD)

    def _send(self, *lines: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(os.fsencode("\n".join(lines)), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            log.warning("cannot send %s to NOTIFY_SOCKET: %s", lines[0], error)
