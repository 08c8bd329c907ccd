"""What every read of an object works with."""

from dataclasses import dataclass

from cacheproxy._daemon.engine.cache import Cache
from cacheproxy._daemon.engine.fills import Fills
from cacheproxy._daemon.engine.tally import Tally
from cacheproxy._daemon.engine.vouching import BlockVerifier
from cacheproxy._daemon.policy.readahead import Runs


@dataclass(frozen=True, slots=True)
class Sources:
    cache: Cache
    fills: Fills
    tally: Tally
    runs: Runs
    verifier: BlockVerifier
