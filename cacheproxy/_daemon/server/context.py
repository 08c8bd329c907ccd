"""What the fronts of one daemon share."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from cacheproxy._daemon.server.bodies import BodyBudget
from cacheproxy._daemon.server.connections import Connections
from cacheproxy._daemon.server.guards import Guards
from cacheproxy._daemon.server.history import History
from cacheproxy._daemon.service import CacheService
from cacheproxy._daemon.status import LastReload
from cacheproxy._daemon.tls import Certificate


@dataclass(frozen=True, kw_only=True)
class Context:
    service: CacheService
    connections: Connections
    guards: Guards
    history: History
    version: str
    # The URL of each front, by its name.
    addresses: dict[str, str]
    # By store, and under "buckets" by bucket: the endpoint, and whose credentials are used there,
    # in words that hold no secret.
    origin_access: dict[str, Any]
    certificate: Certificate | None
    last_reload: LastReload = field(default_factory=LastReload)
    bodies: BodyBudget = field(default_factory=BodyBudget)
    # New at each start, so that a client notices a restart.
    instance: str = field(default_factory=lambda: secrets.token_hex(8))
