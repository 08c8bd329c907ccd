"""torch's loader, with a handle on its job."""

from typing import Any

from torch.utils import data

from cacheproxy._client.jobs import Job
from cacheproxy.torch._loader_job import LoaderJob, checked_lookahead


class DataLoader(data.DataLoader[Any]):
    """``torch.utils.data.DataLoader``, with ``job`` and ``PrefetchSampler``'s ``lookahead``.

    torch's own loader is prefetched just as well.
    """

    def __init__(
        self, dataset: Any, *args: Any, lookahead: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(dataset, *args, **kwargs)
        self.lookahead = checked_lookahead(lookahead)

    @property
    def job(self) -> Job | None:
        """The job that prefetches for this loader, from its first epoch on."""
        found = LoaderJob.find(self)
        return None if found is None else found.job
