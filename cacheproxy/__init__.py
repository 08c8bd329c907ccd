"""An SSD cache for S3 and GCS that prefetches what a trainer will read next.

Importing this package loads only the standard library.
"""

from cacheproxy._client.bucket_path import Path
from cacheproxy._client.client import Client, Evicted
from cacheproxy._client.contents import Pin
from cacheproxy._client.files import ObjectFile
from cacheproxy._client.jobs import Job
from cacheproxy._client.listing import Folder
from cacheproxy._client.objects import ObjectInfo
from cacheproxy._client.progress import Failure, ManifestStatus
from cacheproxy._client.stream import Stream
from cacheproxy._client.transfer import Transferred
from cacheproxy._client.writing import ObjectWriter
from cacheproxy._launch import start
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    BucketNotFoundError,
    CacheProxyError,
    ConflictError,
    CredentialsError,
    DaemonUnavailableError,
    DoesNotFitError,
    IntegrityError,
    InvalidRequestError,
    LimitExceededError,
    ManifestNotFoundError,
    NotFoundError,
    ObjectChangedError,
    OriginRefusedError,
    OriginThrottledError,
    OriginTimeoutError,
    OriginUnavailableError,
    PreconditionFailedError,
    StartupError,
    UploadNotFoundError,
    WaitTimeoutError,
)

__version__ = "0.1.0"

__all__ = [
    "AccessDeniedError",
    "BucketNotFoundError",
    "CacheProxyError",
    "Client",
    "ConflictError",
    "CredentialsError",
    "DaemonUnavailableError",
    "DoesNotFitError",
    "Evicted",
    "Failure",
    "Folder",
    "IntegrityError",
    "InvalidRequestError",
    "Job",
    "LimitExceededError",
    "ManifestNotFoundError",
    "ManifestStatus",
    "NotFoundError",
    "ObjectChangedError",
    "ObjectFile",
    "ObjectInfo",
    "ObjectWriter",
    "OriginRefusedError",
    "OriginThrottledError",
    "OriginTimeoutError",
    "OriginUnavailableError",
    "Path",
    "Pin",
    "PreconditionFailedError",
    "StartupError",
    "Stream",
    "Transferred",
    "UploadNotFoundError",
    "WaitTimeoutError",
    "__version__",
    "start",
]
