"""How much of a block to fetch for a range, given the others that its manifest names there."""

from collections.abc import Collection
from operator import attrgetter

from cacheproxy._daemon.blocks import covers

# For each byte that is named.
_MOST_BYTES_FETCHED = 8
# To fetch and keep more than this costs more than a request.
_WIDEST_GAP_BYTES = 32 * 2**10
# So many requests cost more than the whole block.
MOST_RANGES = 128


def span_to_fetch(wanted: range, named: Collection[range], block: range) -> range:
    """All lie within ``block``. Ranges that are fetched together each get the same answer."""
    distinct = {wanted, *named}
    if len(named) >= MOST_RANGES or _MOST_BYTES_FETCHED * sum(map(len, distinct)) >= len(block):
        return block
    start, stop = wanted.start - _WIDEST_GAP_BYTES, wanted.stop + _WIDEST_GAP_BYTES
    if len([it for it in distinct if it.stop >= start and it.start <= stop]) == 1:
        return wanted
    ranges = sorted(distinct, key=attrgetter("start", "stop"))
    span, named_bytes = ranges[0], 0
    for each in ranges:
        joined = range(span.start, max(span.stop, each.stop))
        is_near = each.start - span.stop <= _WIDEST_GAP_BYTES
        if is_near and len(joined) <= _MOST_BYTES_FETCHED * (named_bytes + len(each)):
            span, named_bytes = joined, named_bytes + len(each)
        elif covers(span, wanted):
            break
        else:
            span, named_bytes = each, len(each)
    return span
