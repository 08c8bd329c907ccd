"""How far the daemon has got with a manifest."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from cacheproxy._protocol.urls import shown


@dataclass(frozen=True, slots=True)
class Failure:
    """An entry that could not be fetched."""

    url: str
    code: str
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ManifestStatus:
    """A manifest's progress. The counts are of entries.

    The state ``ahead`` means that a paced job waits for its reader, and ``full`` that the rest does
    not fit. ``skipped`` entries were passed over by the reader, and ``changed`` objects were
    replaced during the job. ``failures`` has the first 1,000. ``fetched_*`` is what the origin
    sent. Fetches and failures are counted from zero again after a restart of the daemon.
    """

    id: str
    job: str
    state: Literal["running", "done", "ahead", "full", "cancelled"]
    total: int
    ready: int
    failed: int
    read: int
    skipped: int
    fetched_objects: int
    fetched_bytes: int
    ready_bytes: int
    changed: int
    failures: tuple[Failure, ...] = field(repr=False)
    changed_urls: tuple[str, ...] = field(repr=False)

    @property
    def complete(self) -> bool:
        """Whether the daemon got to the manifest's end, and no entry failed."""
        return self.state == "done" and not self.failed

    def __str__(self) -> str:
        text = f"{self.ready} of {self.total} entries are ready"
        if self.state == "full":
            text += ", and the rest does not fit the cache or the limit on prefetched bytes"
        elif self.state == "cancelled":
            text += ", and the job was cancelled"
        if self.failed:
            text += f"; {self.failed} failed"
        if self.failures:
            text += f", first {shown(self.failures[0].url)}: {self.failures[0].message}"
        return text

    @classmethod
    def from_json(cls, fields: dict[str, Any], omitted: int = 0) -> Self:
        """``omitted`` entries were read before the manifest was posted again without them."""
        known = {name: fields[name] for name in cls.__dataclass_fields__}
        for count in ("total", "ready", "read"):
            known[count] += omitted
        known["failures"] = tuple(
            Failure(it["url"], it["code"], it["message"]) for it in fields["failures"]
        )
        known["changed_urls"] = tuple(fields["changed_urls"])
        return cls(**known)
