"""How each kind of value is written. A parser raises ``ValueError`` with the cure."""

import codecs
import ipaddress
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.limits import MAX_PEERS
from cacheproxy._protocol.sizes import BYTES_PER, show_size
from cacheproxy._protocol.urls import parse_prefix

_QUANTITY = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20}) *([a-z%]*)", re.ASCII)
_COUNT = "0*[1-9][0-9]{0,11}"
_SECONDS_PER = {"": 1, "ms": Fraction(1, 1000), "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MIN_CACHE_BYTES = 10**6
_MIN_TOKEN_CHARS = 16
_MAX_FILE_BYTES = 2**20


class Kind(NamedTuple):
    placeholder: str
    parse: Callable[[str], Any]
    show: Callable[[Any], str] = str
    # For a list: what separates its values in a variable.
    separator: re.Pattern[str] | None = None


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Share(float):
    """A part of the disk, from 0 to 1."""


def _quantity(text: str, units: dict[str, Any], cure: str) -> Fraction:
    found = _QUANTITY.fullmatch(text.strip().lower())
    if found is None or found[2] not in units:
        raise ValueError(cure)
    return Fraction(Fraction(found[1]) * units[found[2]])


def _size(text: str) -> int:
    return int(_quantity(text, BYTES_PER, "write a size such as 420MB or 100GiB"))


def _above_zero(parse: Callable[[str], float], what: str, example: str) -> Callable[[str], float]:
    def checked(text: str) -> float:
        if not (value := parse(text)):
            raise ValueError(f"write {what} above zero, such as {example}")
        return value

    return checked


def _cache_size(text: str) -> int | Share:
    cure = "write a size of at least 1MB, such as 420MB or 100GiB, or a share up to 100%"
    if text.strip().endswith("%"):
        share = _quantity(text, {"%": Fraction(1, 100)}, cure)
        if 0 < share <= 1:
            return Share(share)
    elif (size := int(_quantity(text, BYTES_PER, cure))) >= _MIN_CACHE_BYTES:
        return size
    raise ValueError(cure)


def _duration(text: str) -> float:
    return float(_quantity(text, _SECONDS_PER, "write a time such as 500ms, 60s, 15m or 2h"))


def _show_duration(seconds: float) -> str:
    return f"{seconds / 60:g}m" if seconds > 60 and not seconds % 60 else f"{seconds:g}s"


def _matching(pattern: str, text: str, cure: str) -> str:
    if not re.fullmatch(pattern, text := text.strip()):
        raise ValueError(cure)
    return text


def _count(text: str) -> int:
    return int(_matching(_COUNT, text.replace("_", ""), "write a whole number above zero"))


def _count_or_zero(text: str) -> int:
    cure = "write a whole number, or 0 for none"
    return int(_matching(f"0|{_COUNT}", text.replace("_", ""), cure))


def _switch(text: str) -> bool:
    word = _matching("true|yes|on|1|false|no|off|0", text.lower(), "write true or false")
    return word in ("true", "yes", "on", "1")


def _address(text: str) -> Address | Path:
    if text.startswith("unix:"):
        return _path(text.removeprefix("unix:").removeprefix("//"))
    host, _, port = text.strip().removeprefix("http://").removesuffix("/").rpartition(":")
    host = "127.0.0.1" if host in ("", "localhost") else host.removeprefix("[").removesuffix("]")
    with suppress(ValueError):
        if re.fullmatch(r"[0-9]{1,5}", port) and int(port) <= 65_535:
            return Address(str(ipaddress.ip_address(host)), int(port))
    raise ValueError("write an IP address and a port, such as 127.0.0.1:8470, or unix:PATH")


def _address_or_off(text: str) -> Address | Path | None:
    return None if text.strip().lower() in ("off", "false") else _address(text)


def _mode(text: str) -> int:
    cure = 'write a file mode such as 600 or 660, and in a TOML file "660"'
    return int(_matching("(0o?)?[67][0-7]{2}", text, cure), 8)


def _host(text: str) -> str:
    cure = "write a name such as cache.example.com or *.example.com, with no port"
    return _matching(r"(\*\.)?[a-z0-9_][a-z0-9_.-]*", text.lower(), cure).removesuffix(".")


def _endpoint(text: str) -> str:
    text = text.strip().rstrip("/")
    with suppress(ValueError):
        parts = urlsplit(text)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if sound and text.isprintable() and not re.search(r"[@?# ]", text):
            return text
    raise ValueError("write a URL such as http://127.0.0.1:9000, with no user, password or query")


def _member(text: str) -> str:
    """One spelling for each, since all nodes must hash the same text."""
    cure = "write a daemon's URL, such as http://10.0.0.1:8470"
    text = _matching(
        r"https?://([a-z0-9_.-]{1,253}|\[[0-9a-f:.]+\]):[0-9]{1,5}/?", text.lower(), cure
    )
    with suppress(ValueError):
        if urlsplit(text).port:
            return text.removesuffix("/")
    raise ValueError(cure)


def member_urls(texts: list[str]) -> tuple[str, ...]:
    if len(texts) > MAX_PEERS:
        raise ValueError(f"list at most {MAX_PEERS:,} daemons")
    return tuple(map(_member, texts))


def _peers(text: str) -> tuple[str, ...]:
    text = text.strip().lower()
    by_name = re.fullmatch(r"dns:([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?:([0-9]{1,5})", text)
    if text == "auto" or (by_name and 0 < int(by_name[2]) <= 65_535):
        return (text,)
    if not text.startswith("http"):
        raise ValueError("write auto, dns:NAME:PORT, or all the daemons' URLs with commas")
    return member_urls(re.findall(r"[^,\s]+", text))


def _prefix(text: str) -> str:
    try:
        return str(parse_prefix(text))
    except InvalidRequestError:
        raise ValueError("write a prefix such as s3://bucket/folder/ or gs://bucket/") from None


def _name(text: str) -> str:
    return _matching("[A-Za-z0-9][A-Za-z0-9:._-]{0,99}", text, "use letters, digits and '-'")


def _region(text: str) -> str:
    return _matching("[A-Za-z0-9][A-Za-z0-9_-]{0,62}", text, "write a region such as eu-west-1")


def _profile(text: str) -> str:
    return _matching(r"[^\x00-\x1f]{1,200}", text, "write the name of an AWS profile")


def _path(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError("write a path")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError("there is no such home folder: write the full path") from None


def read_text(path: Path) -> str:
    """A small text file, whatever its byte order mark and line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read it ({error.strerror}): check the path") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"it is longer than {show_size(_MAX_FILE_BYTES)}: check the path")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeError:
        raise ValueError("it is not UTF-8 text: save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_token(path: Path) -> str:
    cure = (
        f"it must hold one word of at least {_MIN_TOKEN_CHARS} ASCII characters: "
        "make one with `openssl rand -hex 32`"
    )
    return _matching(f"[!-~]{{{_MIN_TOKEN_CHARS},1024}}", read_text(path), cure)


def choice(*words: str) -> Kind:
    pattern, cure = "|".join(words), f"use one of {', '.join(words)}"
    return Kind("{" + ",".join(words) + "}", lambda text: _matching(pattern, text.lower(), cure))


SIZE = Kind("SIZE", _size, show_size)
POSITIVE_SIZE = Kind("SIZE", _above_zero(_size, "a size", "420MB"), show_size)
CACHE_SIZE = Kind("SIZE", _cache_size)
RATE = Kind("RATE", lambda text: POSITIVE_SIZE.parse(text.strip().removesuffix("/s")))
DURATION = Kind("TIME", _duration, _show_duration)
POSITIVE_DURATION = Kind("TIME", _above_zero(_duration, "a time", "10s"), _show_duration)
COUNT = Kind("N", _count)
COUNT_OR_ZERO = Kind("N", _count_or_zero)
SWITCH = Kind("", _switch, lambda on: "on" if on else "off")
ADDRESS = Kind("ADDRESS", _address)
ADDRESS_OR_OFF = Kind("ADDRESS", _address_or_off, lambda address: str(address or "off"))
MODE = Kind("MODE", _mode, "{:o}".format)
HOSTS = Kind("NAME", _host, separator=re.compile(r"[,\s]+"))
MEMBER = Kind("URL", _member)
PEERS = Kind("LIST", _peers, ",".join)
ENDPOINT = Kind("URL", _endpoint)
# A key may hold commas and spaces, so only those before another URL separate.
PREFIXES = Kind("PREFIX", _prefix, separator=re.compile(r"[,\s]+(?=[A-Za-z0-9]+://)"))
NAME = Kind("NAME", _name)
REGION = Kind("NAME", _region)
PROFILE = Kind("NAME", _profile)
ADDRESSING = choice("auto", "path", "virtual")
FOLDER = Kind("FOLDER", _path)
# A name may hold a colon, so only one before a full path separates.
FOLDERS = Kind("FOLDER", _path, separator=re.compile(r":(?=[/~])"))
FILE = Kind("FILE", _path)
