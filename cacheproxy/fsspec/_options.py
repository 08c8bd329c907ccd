"""The options of s3fs and gcsfs: which are honoured, and which are refused. No I/O.

Any other is a credential or tuning, and is ignored.
"""

import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, Self

from cacheproxy._protocol.errors import InvalidRequestError, UnsupportedError
from cacheproxy._protocol.urls import shown
from cacheproxy._protocol.writes import CONTENT_HEADERS


def _folded(name: str) -> str:
    """``ContentType``, ``content_type`` and ``content-type`` are one option."""
    return name.lower().replace("_", "").replace("-", "")


def _names(text: str) -> frozenset[str]:
    return frozenset(map(_folded, text.split()))


_GROUPS = ("client_kwargs", "s3_additional_kwargs", "fixed_key_metadata")
_HEADERS = {_folded(name): name for name in CONTENT_HEADERS}

_VERSIONS = _names("VersionId generation versions")
_NEVER = _names("SSECustomerAlgorithm SSECustomerKey SSECustomerKeyMD5 ExpectedBucketOwner")
_GCS_CONDITIONS = _names(
    "if_generation_match if_generation_not_match if_metageneration_match "
    "if_metageneration_not_match"
)
_CONDITIONS = _GCS_CONDITIONS | _names(
    "IfMatch IfNoneMatch IfModifiedSince IfUnmodifiedSince Range PartNumber headers"
)
_NOT_FOR_WRITES = _GCS_CONDITIONS | _names("acl kms_key_name custom_time preserve_etag")
# Of S3's own parameters, which begin with a capital, a write refuses all but these.
_FOR_WRITES = _HEADERS.keys() | _names(
    "Metadata MetadataDirective IfMatch RequestPayer ChecksumMode"
)
_IF_ABSENT = {_folded("IfNoneMatch"): "*", _folded("if_generation_match"): "0"}

_VERSION_SUFFIXES = {
    "s3": re.compile(r"\?versionId=.+", re.DOTALL),
    "gs": re.compile(r"#[0-9]+\Z|\?(?:[^?#]*&)?generation=[0-9]+"),
}
_GO_AROUND = "leave it out, or use s3fs or gcsfs itself under `cacheproxy run`"


def version_suffix(store: str, path: str) -> str | None:
    """The part of a path that names a version, for a file system that is ``version_aware``."""
    found = _VERSION_SUFFIXES[store].search(path)
    return found[0] if found else None


class WriteOptions(NamedTuple):
    # By their names in ``CONTENT_HEADERS``.
    content: Mapping[str, str]
    metadata: Mapping[str, str]
    overwrite: bool
    if_match: str | None
    # Whether a copy leaves its source's headers and metadata behind.
    replaces_metadata: bool


class Options:
    """Those of a file system, or of one call on it. Each is kept with its name as written."""

    def __init__(self, given: Mapping[str, tuple[str, Any]] | None = None) -> None:
        self._given = given or {}

    def adding(self, options: Mapping[str, Any]) -> Self:
        if not options:
            return self
        given = dict(self._given)
        groups = [options.get(group) or {} for group in _GROUPS]
        for name, value in (item for group in (*groups, options) for item in group.items()):
            # These are how s3fs and gcsfs write "not given". A generation of 0 is a value.
            if value is not None and value is not False and value not in ("", {}):
                given[_folded(name)] = (name, value)
        return type(self)(given)

    def get(self, name: str, default: Any = None) -> Any:
        return self._given.get(_folded(name), (name, default))[1]

    def check(self, url: str) -> None:
        """Refuse what no call can honour."""
        if not self._given:
            return
        versions = self._among(_VERSIONS)
        if self.get("version_aware") and (suffix := version_suffix(url[:2], url)):
            versions.append(suffix)
        _refuse(versions, url, "reaches only an object's current version")
        _refuse(self._among(_NEVER), url, "cannot pass that to the store")

    def check_unconditional(self, url: str) -> None:
        _refuse(self._among(_CONDITIONS), url, "cannot pass that on with a read or a delete")

    def for_write(self, url: str, *, overwrite: bool = True) -> WriteOptions:
        if_absent = {key for key, value in _IF_ABSENT.items() if str(self.get(key)) == value}
        refused = [
            name
            for key, (name, _) in self._given.items()
            if key not in if_absent
            and (key in _NOT_FOR_WRITES or (name[:1].isupper() and key not in _FOR_WRITES))
        ]
        _refuse(refused, url, "cannot pass that on with a write")
        return WriteOptions(
            {header: self.get(key) for key, header in _HEADERS.items() if key in self._given},
            _checked_metadata(url, self.get("metadata", {})),
            overwrite and not if_absent,
            self.get("IfMatch"),
            self.get("MetadataDirective") == "REPLACE",
        )

    def _among(self, keys: Container[str]) -> list[str]:
        return [name for key, (name, _) in self._given.items() if key in keys]


def _refuse(names: list[str], url: str, reason: str) -> None:
    if names:
        raise UnsupportedError(
            f"{shown(url)} is asked for with {', '.join(map(shown, names))}, and cacheproxy's file "
            f"system {reason}: {_GO_AROUND}"
        )


def _checked_metadata(url: str, metadata: object) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(isinstance(name, str) for name in metadata):
        raise InvalidRequestError("metadata is a dict of names and values, all of them str")
    # S3 folds the case itself. GCS would keep it, but the names travel as headers.
    if url.startswith("gs:"):
        capitalised = [name for name in metadata if name != name.lower()]
        _refuse(capitalised, url, "stores the names of metadata in lower case only")
    return {name.lower(): value for name, value in metadata.items()}
