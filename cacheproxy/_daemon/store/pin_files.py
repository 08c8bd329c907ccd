"""The pins, in one file outside the catalogue. Each disk has all, and the newest counts.

Every call blocks.
"""

import logging
import os
import zlib
from array import array
from collections.abc import Iterable
from pathlib import Path

from msgspec import DecodeError, msgpack

from cacheproxy._daemon.policy.keeping import Pin
from cacheproxy._protocol.blockfile import FORMAT

log = logging.getLogger(__name__)

_NAME = f"pins-v{FORMAT}"
_decode = msgpack.Decoder(tuple[int, list[tuple[str, float, int, bytes, bytes]]]).decode


def read_pins(folder: Path) -> tuple[int, list[Pin]]:
    """When they last changed, or 0, and the pins."""
    try:
        content = memoryview((folder / _NAME).read_bytes())
        if zlib.crc32(content[4:]).to_bytes(4) != content[:4]:
            raise ValueError("it fails its checksum")
        changed_ns, rows = _decode(content[4:])
        return changed_ns, [Pin(*it[:3], array("Q", it[3]), array("Q", it[4])) for it in rows]
    except FileNotFoundError:
        pass
    except (OSError, ValueError, DecodeError) as error:
        log.warning("%s is lost, so check `cacheproxy pin`: %s", folder / _NAME, error)
    return 0, []


def write_pins(folder: Path, changed_ns: int, pins: Iterable[Pin]) -> None:
    rows = [
        (it.name, it.pinned_at, it.size, memoryview(it.fingerprints), memoryview(it.charges))
        for it in pins
    ]
    body, unfinished = msgpack.encode((changed_ns, rows)), folder / f"{_NAME}.part"
    try:
        with open(unfinished, "wb") as file:
            os.fchmod(file.fileno(), 0o600)
            file.writelines((zlib.crc32(body).to_bytes(4), body))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(folder / _NAME)
    finally:
        unfinished.unlink(missing_ok=True)
