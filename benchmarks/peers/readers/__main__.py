"""A reader's process. Standard input is its connection to the benchmark."""

import contextlib
import importlib
import os
import sys
import time
import traceback
from multiprocessing.connection import Connection

import google_crc32c

from benchmarks.peers.readers.base import BaseReader
from benchmarks.peers.readers.messages import Dataset, Delivered, Failed, Pass


def consume(reader: BaseReader, work: Pass) -> Delivered | Failed:
    """Take the objects in order, as a trainer would, and check every byte."""
    waits_s, read_bytes = [], 0
    started = asked = time.perf_counter()
    with contextlib.closing(reader.read(work)) as bodies:
        for item, pieces in zip(work.items, bodies, strict=True):
            crc = length = 0
            waited_s = 0.0
            for piece in pieces:
                waited_s += time.perf_counter() - asked
                crc, length = google_crc32c.extend(crc, piece), length + len(piece)
                asked = time.perf_counter()
            if (crc, length) != (item.crc32c, item.end - item.start):
                return Failed(f"wrong bytes for {reader.dataset.key(item.number)}")
            waits_s.append(waited_s)
            read_bytes += length
            if asked - started > work.limit_s:
                break
    return Delivered(asked - started, read_bytes, waits_s)


def main() -> None:
    connection = Connection(os.dup(0))
    module = importlib.import_module(f"{__package__}.{sys.argv[1]}")
    reader = module.Reader(connection.recv())
    with contextlib.suppress(EOFError):
        while True:
            order = connection.recv()
            try:
                is_dataset = isinstance(order, Dataset)
                answer = reader.open(order) if is_dataset else consume(reader, order)
            except Exception as error:
                traceback.print_exc()
                # A DataLoader's error begins with its worker's traceback.
                message = " ".join(str(error).split())[-400:]
                answer = Failed(f"{type(error).__name__}: {message}")
            connection.send(answer)


if __name__ == "__main__":
    main()
