"""What every read works with, whether the daemon serves it or grants it."""

from dataclasses import dataclass

from cacheproxy._daemon.cache.blockstore import BlockStore
from cacheproxy._daemon.cache.index import CacheIndex
from cacheproxy._daemon.fill.fetcher import Fetcher
from cacheproxy._daemon.fill.revalidator import Revalidator
from cacheproxy._daemon.policy.readahead import Runs
from cacheproxy._daemon.read.accounting import Accounting


@dataclass(eq=False)
class Sources:
    cache: CacheIndex
    revalidator: Revalidator
    fetcher: Fetcher
    accounting: Accounting
    runs: Runs
    store: BlockStore
