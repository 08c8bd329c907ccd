"""A reader's process. Standard input is its connection to the benchmark."""

import contextlib
import gc
import importlib
import os
import sys
import traceback
from multiprocessing.connection import Connection

from benchmarks.peers.readers.messages import Dataset, Failed, Pass


def main() -> None:
    connection = Connection(os.dup(0))
    module = importlib.import_module(f"{__package__}.{sys.argv[1]}")
    reader = module.Reader(connection.recv())
    with contextlib.suppress(EOFError):
        while True:
            order, answer = connection.recv(), None
            try:
                if isinstance(order, Dataset):
                    reader.open(order)
                elif isinstance(order, Pass):
                    work = order
                    reader.prepare(work)
                    # Or each full collection would walk the benchmark's own list of items.
                    gc.freeze()
                else:
                    answer = reader.deliver(work)
            except Exception as error:
                traceback.print_exc()
                # A DataLoader's error begins with its worker's traceback.
                message = " ".join(str(error).split())[-400:]
                answer = Failed(f"{type(error).__name__}: {message}")
            connection.send(answer)


if __name__ == "__main__":
    main()
