"""The file systems that take the place of s3fs and gcsfs, whose paths are ``bucket/key``."""

from typing import Any

from fsspec import AbstractFileSystem, register_implementation

from cacheproxy.fsspec._filesystem import CacheProxyFileSystem
from cacheproxy.fsspec._options import version_suffix


class _OneStore(CacheProxyFileSystem):
    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        return AbstractFileSystem._strip_protocol.__func__(cls, path)

    def _object_url(self, path: str) -> str:
        return f"{self.protocol[0]}://{self._strip_protocol(path)}"


class _S3(_OneStore):
    protocol = ("s3", "s3a")
    # s3fs never takes "?versionId=" for a part of the key.
    _defaults = (("version_aware", True),)


class _Gcs(_OneStore):
    protocol = ("gs", "gcs")

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, bool]:
        """As in gcsfs, a URL's generation needs no option."""
        return {"version_aware": True} if version_suffix("gs", path) else {}


def register() -> None:
    """Make fsspec send ``s3://`` and ``gs://`` URLs through the daemon, in this process."""
    for kind in (_S3, _Gcs):
        for protocol in kind.protocol:
            register_implementation(protocol, kind, clobber=True)
