"""Pages of listings under immutable prefixes. Past a limit, the oldest go."""

from sortedcontainers import SortedDict

from cacheproxy._daemon.model import ListPage, ListQuery

_MOST_ENTRIES = 200_000


class ListingCache:
    def __init__(self) -> None:
        self._pages: dict[ListQuery, ListPage] = {}
        self.get = self._pages.get
        # So that a write finds its pages without a look at every other.
        self._by_prefix: SortedDict[str, set[ListQuery]] = SortedDict()
        self._entries = 0

    def keep(self, key: ListQuery, page: ListPage) -> None:
        if key in self._pages:
            return
        self._pages[key] = page
        self._by_prefix.setdefault(str(key.prefix), set()).add(key)
        self._entries += _entries(page)
        while self._entries > _MOST_ENTRIES:
            self._drop(next(iter(self._pages)))

    def forget(self, prefix: str) -> None:
        """Drop the pages that could show a key with this prefix."""
        if not self._pages:
            return
        affected = [prefix[:length] for length in range(len(prefix))]
        for longer in self._by_prefix.irange(prefix):
            if not longer.startswith(prefix):
                break
            affected.append(longer)
        for key in [key for listed in affected for key in self._by_prefix.get(listed, ())]:
            self._drop(key)

    def _drop(self, key: ListQuery) -> None:
        self._entries -= _entries(self._pages.pop(key))
        keys = self._by_prefix[str(key.prefix)]
        keys.remove(key)
        if not keys:
            del self._by_prefix[str(key.prefix)]


def _entries(page: ListPage) -> int:
    return len(page.objects) + len(page.prefixes)
