"""Drawing ahead from the real sampler, for a user who asks for that with ``lookahead``."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

from cacheproxy.torch._order import Part


class DrawnAhead(Iterator[Any]):
    """Gives what ``items`` gives, and raises what it raises, each in its turn."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items
        self._drawn: deque[Any] = deque()
        self._ending: Exception | None = None

    def __next__(self) -> Any:
        if self._drawn or self._draw():
            return self._drawn.popleft()
        ending, self._ending = self._ending, None
        raise ending or StopIteration

    def coming(self) -> Iterator[Any]:
        """The items after those that the loader has. It must stay ahead of the loader."""
        yield from list(self._drawn)
        while self._draw():
            yield self._drawn[-1]

    def _draw(self) -> bool:
        if self._ending is None:
            try:
                item = next(self._items)
                # A batch sampler may yield the same list again, refilled.
                self._drawn.append(copy.copy(item) if not isinstance(item, Iterator) else item)
            except Exception as error:
                self._ending = error
        return self._ending is None


class InProcess:
    """A source whose parts are made as they are taken."""

    def __init__(self, parts: Iterator[Part]) -> None:
        self._parts = parts

    def take(self, wait_s: float) -> Part:
        return next(self._parts)

    def close(self) -> None:
        pass
