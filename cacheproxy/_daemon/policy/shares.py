"""Cuts a manifest into its owners' shares, and merges the shares of all nodes at an owner."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter

from cacheproxy._daemon.model import Entry
from cacheproxy._daemon.policy.placement import STRIPE_BYTES, Placement

# An entry, and how many others its node will fetch before it.
Use = tuple[int, Entry]

_MOST_STRIPES = 4096


def split(uses: Iterable[Use], placement: Placement, likely_bytes: int) -> dict[str, list[Use]]:
    """By owner. Objects that are likely to have several owners are cut into ranges."""
    shares: dict[str, list[Use]] = defaultdict(list)
    for distance, entry in uses:
        if isinstance(entry, str) and likely_bytes <= STRIPE_BYTES:
            shares[placement.owner(entry)].append((distance, entry))
            continue
        for url, start, end in _stripes(entry, likely_bytes):
            shares[placement.owner(url, start)].append((distance, (url, start, end)))
    return shares


def merge(shares: Iterable[list[Use]]) -> list[Entry]:
    """In the order in which they will be asked for, if the nodes keep in step."""
    uses = sorted((use for share in shares for use in share), key=itemgetter(0))
    return [entry for _, entry in uses]


def _stripes(entry: Entry, likely_bytes: int) -> Iterator[tuple[str, int, int]]:
    url, start, end = (entry, 0, None) if isinstance(entry, str) else entry
    end = max(likely_bytes, start + 1) if end is None else end
    for first in range(start - start % STRIPE_BYTES, end, STRIPE_BYTES)[:_MOST_STRIPES]:
        yield url, max(start, first), min(end, first + STRIPE_BYTES)
