import pytest

from tests.cluster.nodes import all_up, flags_of, free_urls
from tests.faults.conftest import clock, disk  # noqa: F401


@pytest.fixture
def patience(monkeypatch):
    """``patience(seconds)`` sets how long a peer may be silent."""

    def choose(seconds: float) -> None:
        monkeypatch.setattr("cacheproxy._daemon.peers.link.PATIENCE_S", seconds)
        for name in ("_SHORTEST_HEDGE_DELAY_S", "_UNINFORMED_HEDGE_DELAY_S"):
            monkeypatch.setattr(f"cacheproxy._daemon.policy.timing.{name}", seconds)

    return choose


@pytest.fixture
def start_cluster(start_daemon, patience):
    """``start_cluster(count, *flags, own={node: flags}, clock=)``, with all nodes connected."""
    # Many tests count requests, and a busy machine would send some to the origin.
    patience(8.0)

    def start(count, *flags, own=None, scheme="http", **options):
        members = free_urls(count, scheme)
        nodes = [
            start_daemon(*flags_of(url, members), *flags, *(own or {}).get(at, ()), **options)
            for at, url in enumerate(members)
        ]
        all_up(nodes)
        return nodes

    return start
