"""Objects and ranges over HTTP, many to a round trip."""

import json
from collections.abc import Generator, Mapping, Sequence
from typing import TypeAlias

from cacheproxy._client.arguments import Entry, WireEntry, to_wire
from cacheproxy._client.connections import Answer, AnswerCutError
from cacheproxy._client.transport import MAX_CUTS, Transport, cut_too_often, encode_json
from cacheproxy._protocol import frames
from cacheproxy._protocol.errors import CacheProxyError, error_from_json
from cacheproxy._protocol.limits import MAX_BATCH_REQUEST_BYTES, MAX_BATCH_URLS
from cacheproxy._protocol.urls import shown

Outcome: TypeAlias = bytes | CacheProxyError


def read_batch(
    transport: Transport, entries: Sequence[Entry], *, fresh: bool = False, job: str | None = None
) -> Generator[Outcome, None, None]:
    """Each entry's body or error, in order, as it arrives. Only one body is held at a time."""
    options: dict[str, object] = {}
    if fresh:
        options["fresh"] = True
    if job is not None:
        options["job"] = job
    done = cuts = 0
    while done < len(entries):
        # Cuts with no progress may be one object's fault. Asked for alone, it fails alone.
        wanted = list(map(to_wire, entries[done : done + (1 if cuts > 1 else MAX_BATCH_URLS)]))
        count, request = request_for(wanted, options, MAX_BATCH_REQUEST_BYTES)
        try:
            with transport.send("POST", "/v1/read", body=request) as answer:
                for left in reversed(range(count)):
                    outcome = _read_frame(answer)
                    if not left:
                        answer.read_rest()
                    done, cuts = done + 1, 0
                    yield outcome
        except AnswerCutError:
            cuts += 1
            if cuts == MAX_CUTS:
                entry = entries[done]
                url = entry if isinstance(entry, str) else entry[0]
                yield cut_too_often(f"the read of {shown(url)}")
                done, cuts = done + 1, 0


def request_for(
    urls: Sequence[WireEntry], options: Mapping[str, object], most_bytes: int
) -> tuple[int, bytes]:
    """A request for as many of the first ``urls`` as the limit on bytes allows."""
    while True:
        body = encode_json({"urls": urls, **options})
        if len(body) <= most_bytes or len(urls) == 1:
            return len(urls), body
        urls = urls[: len(urls) // 2]


def _read_frame(answer: Answer) -> Outcome:
    kind, length = frames.FRAME_HEADER.unpack(answer.read(frames.FRAME_HEADER.size))
    payload = answer.read(length) if length else b""
    return payload if kind == frames.BODY else error_from_json(json.loads(payload))
