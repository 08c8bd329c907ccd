"""The files of a cache folder, and what a power cut or a bad disk can make of them."""

from pathlib import Path


def block_files(cache_dir: Path) -> list[Path]:
    """From the oldest to the newest."""
    return sorted(cache_dir.glob("blocks-v*/*/*.blk"), key=lambda path: path.name)


def catalogue_files(cache_dir: Path) -> list[Path]:
    return sorted(cache_dir.glob("catalogue-v*/*"))


def flip(data: bytes, at: int) -> bytes:
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGES = {
    "emptied": lambda data: b"",
    "torn": lambda data: data[: len(data) // 2],
    "one byte short": lambda data: data[:-1],
    "zeroed": lambda data: bytes(len(data)),
    "zeroed after its start": lambda data: data[:32].ljust(len(data), b"\0"),
    "an early bit": lambda data: flip(data, min(9, len(data) - 1)),
    "the last bit": lambda data: flip(data, len(data) - 1),
}


def damage(path: Path, kind: str) -> None:
    if data := path.read_bytes():
        path.write_bytes(DAMAGES[kind](data))
