"""What the daemon has cached, and the pins that keep it there."""

import hashlib
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlencode

from cacheproxy._client.arguments import Entry, InBucket, each_of, url_text, wire_entry
from cacheproxy._client.connections import AnswerCutError
from cacheproxy._client.jobs import Job
from cacheproxy._client.listing import json_lines
from cacheproxy._client.transport import Transport
from cacheproxy._protocol.errors import DaemonUnavailableError, InvalidRequestError
from cacheproxy._protocol.urls import parse_prefix

Source = str | InBucket | Iterable[Entry]


@dataclass(frozen=True, slots=True, kw_only=True)
class Pin:
    """Objects that eviction skips. ``objects`` and ``bytes`` are as they were at ``pinned_at``."""

    name: str
    pinned_at: float
    objects: int
    bytes: int
    cached_objects: int
    cached_bytes: int

    @property
    def complete(self) -> bool:
        """Whether all its objects are in the cache."""
        return self.cached_objects == self.objects

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**{name: fields[name] for name in cls.__dataclass_fields__})


def named(source: Source) -> tuple[str, list[str], list[str]]:
    """A pin's default name, its patterns and its URLs."""
    if isinstance(source, str | InBucket):
        return url_text(source), [url_text(source)], []
    entries = map(wire_entry, each_of(source))
    urls = [entry if isinstance(entry, str) else entry["url"] for entry in entries]
    if not urls:
        raise InvalidRequestError("there are no URLs: give a prefix, a glob or some objects")
    digest = hashlib.sha256("\0".join(sorted(set(urls))).encode()).hexdigest()
    return f"urls-{digest[:12]}", [], urls


def start_pin(
    transport: Transport, name: str, patterns: list[str], urls: list[str], *, glob: bool
) -> Job:
    """Make the pin, and give its warm-up."""
    for pattern in patterns:
        parse_prefix(pattern)
    request = {"urls": urls, "name": name, "patterns": patterns, "glob": glob}
    status = transport.call_slow("POST", "/v1/pins", request)
    return Job(transport, status["job"], status["id"], False, None)


def end_warm_up(transport: Transport, job: Job) -> None:
    transport.call("DELETE", f"/v1/jobs/{job.name}")


def pins(transport: Transport) -> list[Pin]:
    return list(map(Pin.from_json, transport.call_slow("GET", "/v1/pins")["pins"]))


def unpin(transport: Transport, name: str) -> Pin:
    return Pin.from_json(transport.call_slow("DELETE", f"/v1/pins?{urlencode({'name': name})}"))


def usage(transport: Transport, prefix: str | None) -> dict[str, Any]:
    fields: dict[str, Any] = transport.call_slow("GET", f"/v1/usage?{_query(prefix)}")
    return fields


def cached(transport: Transport, text: str | None) -> Generator[dict[str, Any], None, None]:
    """In no order, so an answer that is cut cannot be taken up again."""
    try:
        with transport.with_timeout(600).send("GET", f"/v1/cached?{_query(text)}") as answer:
            for line in json_lines(answer):
                if "end" in line:
                    return
                yield line
    except AnswerCutError:
        raise DaemonUnavailableError("the daemon broke off its list: try again") from None


def missing(transport: Transport, urls: list[str]) -> tuple[list[str], int]:
    """Those that are not wholly cached, and the bytes of the others."""
    answer = transport.call_slow("POST", "/v1/cached", {"urls": urls})
    return answer["missing"], answer["cached_bytes"]


def evict_all(transport: Transport) -> dict[str, int]:
    fields: dict[str, int] = transport.call_slow("POST", "/v1/evict", {"all": True})
    return fields


def _query(text: str | None) -> str:
    if text is None:
        return ""
    parse_prefix(text)
    return urlencode({"url": text})
