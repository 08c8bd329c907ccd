"""One predicted order: how much of it to take, and whether the loader keeps to it."""

import time
from array import array
from collections import deque
from typing import Any

from cacheproxy._client.arguments import Entry
from cacheproxy._client.manifest import PART_ENTRIES
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy.torch._order import Part, Source, fingerprint

# How long the loader waits for the first part, and how long it may later run ahead of the parts.
PATIENCE_S = 5.0

_CURE = "lookahead= on cacheproxy.torch.PrefetchSampler draws ahead from the sampler itself"


class MismatchError(CacheProxyError):
    """The sampler gave another batch than its copy did."""


class LateError(CacheProxyError):
    """The copy hangs, or is slower than the training."""


class Prediction:
    def __init__(self, source: Source, low_lead: int, *, waits: bool) -> None:
        # Batches that were drawn as predicted.
        self.confirmed = 0
        # Entries of the parts that the loader has drawn in full.
        self.passed_entries = 0
        self._source = source
        self._low_lead = low_lead
        self._wait_s = PATIENCE_S if waits else 0.0
        # Samples that are predicted, and that the loader has not yet drawn.
        self._lead = 0
        # Of each part that it has not: the batches up to its end, and its entries.
        self._parts: deque[tuple[int, int]] = deque()
        self._last: Part | None = None
        # Fingerprints that have not yet been compared. The predicted ones begin at _position.
        self._drawn: deque[int] = deque()
        self._predicted = array("I")
        self._position = 0
        self._behind_since: float | None = None

    def advance(self, indices: list[Any]) -> list[Entry]:
        """Check what the loader has drawn, and give the entries that are now due to be posted."""
        self._drawn.append(fingerprint(indices))
        self._lead -= len(indices)
        entries = self._take_parts()
        while self._drawn and self._position < len(self._predicted):
            if self._drawn.popleft() != self._predicted[self._position]:
                raise _mismatch()
            self._position += 1
            self.confirmed += 1
        while self._parts and self._parts[0][0] <= self.confirmed:
            self.passed_entries += self._parts.popleft()[1]
        if not self._drawn:
            self._behind_since = None
        elif self._last is not None:
            failure = self._last.failure
            raise _mismatch() if failure is None else CacheProxyError(f"{failure}; {_CURE}")
        elif self._behind_since is None:
            self._behind_since = time.monotonic()
        elif time.monotonic() - self._behind_since > PATIENCE_S:
            raise _late()
        return entries

    def close(self) -> None:
        self._source.close()

    def _take_parts(self) -> list[Entry]:
        """At most about one request's worth, so that a long epoch starts at once."""
        entries: list[Entry] = []
        goal = max(0, self._lead) + PART_ENTRIES
        while self._last is None and self._lead <= self._low_lead and self._lead < goal:
            wait_s, self._wait_s = self._wait_s, 0.0
            if (part := self._source.take(wait_s)) is None:
                if wait_s:
                    raise _late()
                break
            entries += part.entries
            self._lead += part.samples
            if 2 * self._position > len(self._predicted):
                del self._predicted[: self._position]
                self._position = 0
            self._predicted += part.fingerprints
            batches = self.confirmed + len(self._predicted) - self._position
            self._parts.append((batches, len(part.entries)))
            if part.is_last:
                self._last = Part(failure=part.failure)
                self.close()
        return entries


def _mismatch() -> MismatchError:
    return MismatchError(
        "the sampler's order depends on something that changes during the epoch, such as a "
        f"global random generator. Give it a generator of its own; or {_CURE}"
    )


def _late() -> LateError:
    return LateError(
        f"a copy of the sampler, with sample_urls or the dry run, fell {PATIENCE_S:g} s behind; "
        + _CURE
    )
