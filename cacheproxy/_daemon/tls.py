"""The daemon's certificate. It is read again when its files change, so a renewal needs no
restart."""

import asyncio
import logging
import ssl
from pathlib import Path

from cacheproxy._protocol.errors import StartupError

log = logging.getLogger(__name__)

CHECK_EVERY_S = 30.0


class Certificate:
    def __init__(self, chain: Path, key: Path | None) -> None:
        self._chain = chain
        self._key = key or chain
        self._versions = self._file_versions()
        self.context = self._current = self._load()
        # A port keeps the context that it began with, so each handshake moves to the newest.
        self.context.sni_callback = self._use_current

    async def follow_renewals(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            await self._renew()

    def replace_by(self, other: "Certificate") -> None:
        self._chain, self._key, self._versions = other._chain, other._key, other._versions
        self._current = other._current

    async def _renew(self) -> None:
        current = self._current
        if (versions := await asyncio.to_thread(self._file_versions)) == self._versions:
            return
        self._versions = versions
        try:
            renewed = await asyncio.to_thread(self._load)
        except StartupError as error:
            log.warning("keeping the old certificate: %s", error)
            return
        if self._current is current:  # Or a reload has overtaken this.
            self._current = renewed
            log.info("loaded a new certificate from %s", self._chain)

    def _use_current(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._current

    def _file_versions(self) -> list[tuple[int, int, int]] | None:
        try:
            files = [self._chain.stat(), self._key.stat()]
        except OSError:
            return None
        return [(file.st_ino, file.st_mtime_ns, file.st_size) for file in files]

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            # Without a password, OpenSSL would wait for one on the terminal.
            context.load_cert_chain(self._chain, self._key, password="")
        except OSError as error:
            cause = "they do not fit" if isinstance(error, ssl.SSLError) else error.strerror
            raise StartupError(
                f"cannot use the certificate {str(self._chain)!r} with the key {str(self._key)!r} "
                f"({cause}): give --tls-cert a PEM certificate, and --tls-key its PEM key, "
                "with no passphrase"
            ) from None
        return context
