"""The simulated bucket as Python sees it. Every method is safe from any thread but its own."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from cacheproxy._demo.bucket.contents import Algorithm, Content, InMemory, OnDisk
from cacheproxy._demo.bucket.faults import Behaviour, Fault, FaultName, Gate, Rule
from cacheproxy._demo.bucket.listener import Listener
from cacheproxy._demo.bucket.objects import LONG_AGO, Objects, StoredObject
from cacheproxy._demo.bucket.responder import Responder
from cacheproxy._demo.bucket.traffic import Call, Counts, Operation, Traffic

DEFAULT_BUCKET = "data"


class SimulatedBucket:
    """Serves from a thread of its own, from construction until ``close``."""

    name = DEFAULT_BUCKET

    def __init__(
        self,
        behaviour: Behaviour | None = None,
        *,
        seed: int = 0,
        port: int = 0,
        tls: ssl.SSLContext | None = None,
        keep_log: bool = True,
    ) -> None:
        self._objects = Objects()
        self._objects.create_bucket(self.name)
        self._traffic = Traffic(keep_log=keep_log)
        self._responder = Responder(self._objects, behaviour or Behaviour(), self._traffic, seed)
        self._listener = Listener(self._responder.handle, port, tls, self._responder.watch)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.port}"

    def close(self) -> None:
        self._listener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    # Objects

    def url(self, key: str = "", store: str = "s3") -> str:
        return f"{store}://{self.name}/{key}"

    def put(
        self,
        key: str,
        body: bytes | Path | Content,
        *,
        bucket: str = DEFAULT_BUCKET,
        modified_at: float = LONG_AGO,
        headers: Mapping[str, str] | None = None,
        checksum: Algorithm | None = "crc64nvme",
        etag: str | None = None,
    ) -> StoredObject:
        """Store a new version, and create its bucket if need be.

        ``checksum`` and ``etag`` are S3's. By default the ETag of bytes is their MD5, and that of
        anything else is opaque. A file is read at each request, and must not change.
        """
        if isinstance(body, Path):
            body = OnDisk(body)
        stored = StoredObject(
            key=key,
            content=body if isinstance(body, Content) else InMemory(bytes(body)),
            generation=self._objects.next_generation(),
            modified_at=modified_at,
            headers={name.lower(): value for name, value in (headers or {}).items()},
            algorithm=checksum,
            chosen_etag=etag,
        )
        self._objects.put(bucket, stored)
        return stored

    def put_folder(self, folder: Path, prefix: str = "") -> list[str]:
        """Serve every file under ``folder``, and return their keys in order."""
        return sorted(
            self.put(prefix + path.relative_to(folder).as_posix(), path).key
            for path in folder.rglob("*")
            if path.is_file()
        )

    def get(self, key: str, *, bucket: str = DEFAULT_BUCKET) -> StoredObject | None:
        return self._objects.get(bucket, key)

    def delete(self, key: str, *, bucket: str = DEFAULT_BUCKET) -> None:
        self._objects.delete(bucket, key)

    # Behaviour

    @property
    def behaviour(self) -> Behaviour:
        return self._responder.behaviour

    @behaviour.setter
    def behaviour(self, behaviour: Behaviour) -> None:
        self._responder.behaviour = behaviour

    def inject(
        self,
        kind: FaultName | int,
        *,
        op: Operation | None = None,
        key: str | None = None,
        nth: int = 1,
        times: int | None = None,
        rate: float = 1.0,
        code: str | None = None,
        after_bytes: int | None = None,
        delay_s: float = 1.0,
    ) -> Fault:
        """Give a fault to every request that matches, or to as many as ``times`` and ``rate`` say.

        The result's ``fired`` counts them.
        """
        fault = Fault(
            kind=kind,
            op=op,
            key=key,
            nth=nth,
            times=times,
            rate=rate,
            code=code,
            after_bytes=after_bytes,
            delay_s=delay_s,
        )
        self.add_fault(fault)
        return fault

    def add_fault(self, fault: Fault) -> None:
        self._responder.faults.append(fault)

    def clear_faults(self) -> None:
        """Spare later requests. One that already hangs goes on hanging."""
        self._responder.faults = []

    def hold(
        self,
        *,
        op: Operation | None = None,
        key: str | None = None,
        nth: int = 1,
        times: int | None = None,
        after_bytes: int | None = None,
        decided: bool = False,
    ) -> Gate:
        """Hold the requests that match before their headers, or ``after_bytes`` into their body.

        One that is held before its headers sees the objects as they are on release. With
        ``decided`` it sees them as they were on arrival, like an answer delayed on its way back.
        """
        rule = Rule(op=op, key=key, nth=nth, times=times)
        gate = Gate(rule, after_bytes=after_bytes, decided=decided)
        self._responder.gates.append(gate)
        return gate

    def down(self) -> None:
        """Drop every connection and refuse new ones, until ``up``."""
        self._listener.down()

    def up(self) -> None:
        self._listener.up()

    # Traffic

    @property
    def log(self) -> list[Call]:
        """The requests since the last reset, in order of arrival."""
        return list(self._traffic.log)

    @property
    def in_flight(self) -> int:
        return self._traffic.in_flight

    def count(self, op: Operation | None = None, key: str | None = None) -> int:
        return self._traffic.count(op, key)

    def sent_bytes(self, key: str | None = None) -> int:
        """How many bytes of objects' bodies were handed to connections."""
        return self._traffic.sent_bytes(key)

    def counts(self) -> Counts:
        return self._traffic.counts()

    def reset_counts(self) -> None:
        """Empty the log too."""
        self._traffic.reset()
