"""Settings for the prefetch of whichever loader draws from a sampler.

Frameworks shard, seed and save a sampler by its class and its attributes. So the sampler is
handed back as it is, and the settings are kept beside it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import Sampler

from cacheproxy._client.client import Client
from cacheproxy._client.jobs import Job
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy.torch._loader_job import LoaderJob, checked_lookahead
from cacheproxy.torch._nesting import names_urls


class _Attribute:
    """A computed attribute for a class that is not ours. An instance's own value wins."""

    def __init__(self, get: Callable[[Any], Any]) -> None:
        self._get = get

    def __get__(self, sampler: object, kind: type) -> Any:
        return self._get(sampler)


def _job_of(sampler: object) -> Job | None:
    found = LoaderJob.attached_to(sampler)
    return None if found is None else found.job


def _close_of(sampler: object) -> Callable[[], None]:
    if (found := LoaderJob.attached_to(sampler)) is None:
        raise AttributeError("close")
    return found.close


def _inner_of(sampler: Any) -> Any:
    """Shares all its state but has no ``sampler``, so that a loop that unwraps samplers ends."""
    if LoaderJob.attached_to(sampler) is None or hasattr(sampler, "__del__"):
        raise AttributeError("sampler")
    inner = object.__new__(type(sampler))
    inner.__dict__ = sampler.__dict__
    return inner


class PrefetchSampler(Sampler[Any]):
    """Gives ``sampler`` itself, which now has ``job`` and ``close()``. No loader needs this.

    All the sampler's epochs are one job, which ends when it is closed or dropped. A list or a
    generator can take no attributes, so it comes back inside an instance of this class.

    Args:
        sampler: A sampler or a batch sampler.
        dataset: What its indices stand for: a dataset that would be prefetched in a loader.
        lookahead: Draw this many samples ahead from the sampler itself, in place of predicting it.
        client: By default the dataset's.
    """

    def __new__(cls, sampler: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls is not PrefetchSampler or not _takes_attributes(sampler):
            return super().__new__(cls)
        if not isinstance(sampler, cls):  # Python calls __init__ on an instance.
            _attach(sampler, *args, **kwargs)
        return sampler

    def __init__(
        self,
        sampler: Iterable[Any],
        dataset: Any,
        *,
        lookahead: int | None = None,
        client: Client | None = None,
    ) -> None:
        _attach(self, dataset, lookahead=lookahead, client=client)
        if sampler is not self:
            self.sampler = sampler

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "sampler":
            raise AttributeError(name)
        return getattr(self.sampler, name)

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.sampler)

    @property
    def job(self) -> Job | None:
        """The job, from a loader's first epoch on. Its ``status()`` is that of the present one."""
        return _job_of(self)

    def close(self) -> None:
        """End the job. Another epoch would start a new one."""
        if found := LoaderJob.attached_to(self):
            found.close()


def _takes_attributes(sampler: object) -> bool:
    # No framework looks for a list, a tensor or an array by its class.
    if isinstance(sampler, list | tuple) or hasattr(sampler, "tolist"):
        return False
    if not (hasattr(sampler, "__weakref__") and hasattr(sampler, "__dict__")):
        return False
    with suppress(TypeError):
        for name, get in (("job", _job_of), ("close", _close_of), ("sampler", _inner_of)):
            if not hasattr(sampler, name):
                setattr(type(sampler), name, _Attribute(get))
        return True
    return False


def _attach(
    sampler: object, dataset: Any, *, lookahead: int | None = None, client: Client | None = None
) -> None:
    if not names_urls(dataset):
        raise InvalidRequestError(
            f"cannot tell which objects a {type(dataset).__name__} reads: pass the sampler "
            "and then the dataset, and give that a method sample_urls(index)"
        )
    LoaderJob(dataset, checked_lookahead(lookahead), client).attach_to(sampler)
