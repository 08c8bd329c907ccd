"""A daemon's peers in words, for ``status`` and ``doctor``."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

# The ``cluster`` of a status.
Cluster = dict[str, Any]

_MOST_NAMED = 8


def census(cluster: Cluster) -> str:
    states = Counter(peer["state"] for peer in cluster["peers"])
    counted = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
    own = f"; this one is {cluster['name']}" if cluster["name"] else ""
    return (counted or "none") + own


def troubles(cluster: Cluster) -> list[str]:
    found = [*_troubles(cluster)]
    if len(found) > _MOST_NAMED:
        found[_MOST_NAMED:] = [f"and {len(found) - _MOST_NAMED:,} more"]
    return found


def _troubles(cluster: Cluster) -> Iterator[str]:
    if cluster["peers"] and not cluster["name"]:
        yield "this daemon is not among its members, and owns nothing: list it, or give --advertise"
    for peer in cluster["peers"]:
        if peer["cause"]:
            yield f"{peer['url']} is {peer['state']}: {peer['cause']}"
        elif peer["other_origins"]:
            yield f"{peer['url']} has another origin for {', '.join(peer['other_origins'])}"
