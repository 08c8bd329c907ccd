"""The one job of all a loader's epochs."""

import warnings
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from cacheproxy._client.arguments import Entry
from cacheproxy._client.client import Client
from cacheproxy._client.jobs import Job
from cacheproxy._client.unplanned import NoManifestWarning
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy.torch._nesting import client_of


class LoaderJob:
    """It lives as long as the loader or sampler that it is attached to, and their iterators.

    Args:
        dataset: What the indices stand for, where a ``PrefetchSampler`` was told.
    """

    # By the id of the owner, whose attributes are not ours to add to: they may be saved or copied.
    _attached: ClassVar[dict[int, "LoaderJob"]] = {}

    def __init__(
        self, dataset: Any = None, lookahead: int | None = None, client: Client | None = None
    ) -> None:
        self.dataset = dataset
        self.lookahead = lookahead
        # Counts the predictions. One that is overtaken must not add to the newest manifest.
        self.newest = 0
        # False once a prediction was late, so that not every epoch waits for one.
        self.is_worth_waiting = True
        self._client = client
        self._is_in_use = False
        self._job: Job | None = None
        self._is_open = False
        self._has_entries = False
        self._posted: int | None = None
        self._has_warned = False

    @classmethod
    def attached_to(cls, owner: object) -> "LoaderJob | None":
        return cls._attached.get(id(owner))

    @classmethod
    def find(cls, loader: Any) -> "LoaderJob | None":
        samplers = list(samplers_of(loader))
        held = [it for sampler in samplers for it in getattr(sampler, "__dict__", {}).values()]
        owners = [*samplers, *held, loader]
        return next(filter(None, map(cls.attached_to, owners)), None)

    def attach_to(self, owner: object) -> Self:
        self._attached[id(owner)] = self
        weakref.finalize(owner, self._attached.pop, id(owner), None)
        return self

    @property
    def job(self) -> Job | None:
        return self.open() if self._job is None and self._is_in_use else self._job

    def use_for(self, dataset: Any) -> None:
        self._client = self._client or client_of(dataset)
        self._is_in_use = True

    def open(self) -> Job:
        if self._job is None or not self._is_open:
            client = self._client or Client()
            self._job = client.prefetch([], paced=True, label="torch")
            self._is_open, self._has_entries = True, False
            weakref.finalize(self, self._job.cancel)
        return self._job

    def post(self, entries: list[Entry], *, passed: int) -> None:
        """Add to the newest prediction's manifest. A loader with no entry needs no daemon.

        The first ``passed`` entries need not be kept for a daemon that restarts.
        """
        if entries:
            job = self.open()
            is_next_epoch = self._has_entries and self._posted != self.newest
            self._has_entries, self._posted = True, self.newest
            (job.next_epoch if is_next_epoch else job.extend)(entries)
            job._own_lease().mark_read(passed)

    def keep_alive(self) -> None:
        if self._job is not None:
            self._job.keep_alive()

    def cancel(self) -> None:
        """End the job. Another epoch would start a new one."""
        self.newest += 1
        self._is_open = False
        if self._job is not None:
            self._job.cancel()

    def close(self) -> None:
        self.cancel()
        self._job, self._is_in_use = None, False

    def warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"cacheproxy cannot predict this loader's reads: {problem}. The samples are "
                "unchanged, but cold reads wait for the bucket",
                NoManifestWarning,
                stacklevel=2,
            )


def samplers_of(loader: Any) -> Iterator[Any]:
    """The sampler that a loader draws from, the one that it wraps, and so on."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    seen: set[int] = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        held = getattr(sampler, "__dict__", {})
        sampler = held.get("batch_sampler", held.get("sampler"))


def checked_lookahead(lookahead: int | None) -> int | None:
    if lookahead is not None and not (isinstance(lookahead, int) and lookahead > 0):
        raise InvalidRequestError(f"lookahead is a count above 0, not {lookahead!r}")
    return lookahead
