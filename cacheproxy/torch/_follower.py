"""Follows one iterator of a loader: starts a prediction for each epoch, posts it, and checks it.

Nothing here changes what the loader draws, and no failure here stops the training.
"""

from collections.abc import Iterator, Sized
from functools import partial
from itertools import chain
from typing import Any, Self

from torch.utils.data import IterableDataset

from cacheproxy._client.manifest import PART_ENTRIES
from cacheproxy._client.unplanned import is_switched_off, watch
from cacheproxy._protocol.errors import CacheProxyError, DaemonUnavailableError
from cacheproxy.torch._fork import Forked
from cacheproxy.torch._loader_job import LoaderJob, samplers_of
from cacheproxy.torch._lookahead import DrawnAhead, InProcess
from cacheproxy.torch._nesting import may_read_bucket, names_urls, readers_in
from cacheproxy.torch._order import Source, indices_of, parts_of
from cacheproxy.torch._prediction import LateError, MismatchError, Prediction

# An epoch's whole order lets the daemon evict what is needed latest.
_EPOCH_LEAD = 2_000_000
_ENDLESS_LEAD = 8192
# A prediction that held for this many batches was worth its fork, so another is made.
_USEFUL_BATCHES = 16


class Follower:
    def __init__(self, loader: Any, job: LoaderJob, dataset: Any) -> None:
        # The sampler's iterator for the present epoch.
        self.items: Iterator[Any] | None = None
        self._job = job
        self._dataset = dataset
        self._readers = [reader for reader in readers_in(dataset) if reader.reads_bucket]
        self._indices_of = partial(indices_of, is_batch=loader.batch_sampler is not None)
        # Its reads will miss after a failure here, and one warning is enough.
        self._silence_reads = partial(
            watch.claim_warning, loader.dataset, has_workers=loader.num_workers > 0
        )
        self._job_name: str | None = None
        self._lookahead = job.lookahead or getattr(loader, "lookahead", None)
        # A loader that saves its sampler's position would resume past what was drawn ahead.
        if hasattr(loader, "load_state_dict"):
            self._lookahead = None
        # len() is not called, since a sampler may draw random numbers to answer it.
        is_sized = all(isinstance(it, Sized) for it in samplers_of(loader))
        self._lead = self._lookahead or (_EPOCH_LEAD if is_sized else _ENDLESS_LEAD)
        self._prediction: Prediction | None = None
        self._number = 0
        self._is_due = False

    @classmethod
    def of(cls, loader: Any) -> Self | None:
        """None for a loader that reads nothing through us."""
        job, dataset = LoaderJob.find(loader), loader.dataset
        if job is not None and job.dataset is not None and not names_urls(dataset):
            dataset = job.dataset
        if (
            is_switched_off()
            or isinstance(dataset, IterableDataset)
            or not may_read_bucket(dataset)
        ):
            return None
        job = job or LoaderJob().attach_to(loader)
        job.use_for(dataset)
        follower = cls(loader, job, dataset)
        try:
            follower._name_reads()
        except DaemonUnavailableError:
            raise  # As each read of our dataset would, but from within a worker.
        except CacheProxyError as error:
            follower._warn(str(error))
        return follower

    def begin_epoch(self, items: Iterator[Any]) -> Iterator[Any]:
        """The iterator to draw from. It is ``items``, unless the user set ``lookahead``."""
        self.end_epoch()
        self.items = DrawnAhead(items) if self._lookahead else items
        return self.items

    def end_epoch(self) -> None:
        self._stop()
        self._is_due = True

    def note_drawn(self, item: Any) -> None:
        try:
            self._follow(item)
        except Exception as error:
            self._stop()
            # A wrong manifest would go on costing fetches.
            self._job.cancel()
            if isinstance(error, LateError):
                self._job.is_worth_waiting = False
            self._warn(str(error) if isinstance(error, CacheProxyError) else repr(error))

    def _follow(self, item: Any) -> None:
        if self._is_due:
            self._predict_from(item)
        elif self._number != self._job.newest:
            self._stop()
        if (prediction := self._prediction) is None:
            return
        try:
            self._job.post(
                prediction.advance(self._indices_of(item)), passed=prediction.passed_entries
            )
        except MismatchError as error:
            if prediction.confirmed < _USEFUL_BATCHES:
                raise
            self.end_epoch()
            self._warn(str(error))
        self._job.keep_alive()
        # Two loaders may take turns on one dataset, as with two subsets of it.
        for reader in self._readers:
            reader.job = self._job_name

    def _predict_from(self, first: Any) -> None:
        assert self.items is not None
        self._is_due = False
        self._name_reads()
        self._number = self._job.newest = self._job.newest + 1
        part_samples = min(PART_ENTRIES, -(-self._lead // 4))
        coming = self.items.coming() if isinstance(self.items, DrawnAhead) else self.items
        parts = parts_of(map(self._indices_of, chain([first], coming)), self._dataset, part_samples)
        source: Source = InProcess(parts) if self._lookahead else Forked(parts)
        self._prediction = Prediction(
            source, self._lead - part_samples, waits=self._job.is_worth_waiting
        )

    def _name_reads(self) -> None:
        """Our own datasets name the job in their reads. The daemon works out any other's."""
        if self._readers:
            self._job_name = self._job.open().name
        for reader in self._readers:
            reader.job = self._job_name

    def _warn(self, problem: str) -> None:
        self._silence_reads()
        self._job.warn(problem)

    def _stop(self) -> None:
        if self._prediction is not None:
            self._prediction.close()
            self._prediction = None
