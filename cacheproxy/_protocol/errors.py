"""Every failure that can cross the wire. A message names the cause and the cure."""

from typing import Any, ClassVar


class CacheProxyError(Exception):
    """The base of every error that cacheproxy raises."""

    code: ClassVar[str] = "internal"
    retryable: ClassVar[bool] = False
    # In the daemon, for a refused write: the origin's own status and error code.
    origin_answer: tuple[int, str] | None = None
    # And those of the refusal's headers that the S3 port passes on.
    origin_headers: tuple[tuple[str, str], ...] = ()


class InvalidRequestError(CacheProxyError, ValueError):
    """A malformed URL, range, manifest or argument."""

    code = "invalid_request"


class LimitExceededError(InvalidRequestError):
    """The input is past a stated limit."""

    code = "limit_exceeded"


class DoesNotFitError(LimitExceededError):
    """The cache has no room for the pin."""

    code = "does_not_fit"


class UnsupportedError(InvalidRequestError):
    """The protocol has this operation, and the daemon does not implement it."""

    code = "not_implemented"


class NotFoundError(CacheProxyError, FileNotFoundError):
    """The origin says that the object is absent."""

    code = "not_found"


class BucketNotFoundError(NotFoundError):
    """The origin says that the bucket is absent."""

    code = "bucket_not_found"


class ManifestNotFoundError(CacheProxyError, LookupError):
    """The manifest was cancelled, expired, or posted before the daemon's last start."""

    code = "manifest_not_found"


class UploadNotFoundError(CacheProxyError, LookupError):
    """The upload was finished, aborted or left for too long."""

    code = "upload_not_found"


class AccessDeniedError(CacheProxyError, PermissionError):
    """The origin, or one of the daemon's own rules, refuses the request."""

    code = "access_denied"


class CredentialsError(AccessDeniedError):
    """The daemon has no usable credentials for the store."""

    code = "no_credentials"


class ConflictError(CacheProxyError):
    """The request does not fit the present state of what it names."""

    code = "conflict"


class PreconditionFailedError(CacheProxyError):
    """A condition that the caller set does not hold."""

    code = "precondition_failed"


class RangeNotSatisfiableError(CacheProxyError, ValueError):
    """The range starts at or past the object's end."""

    code = "range_not_satisfiable"
    size: int | None = None


class ObjectChangedError(CacheProxyError, OSError):
    """The object was replaced in the middle of a read. A new read gets the new version."""

    code = "object_changed"
    retryable = True


class OriginRefusedError(CacheProxyError, OSError):
    """The origin rejects the request, for a reason that a retry will not cure."""

    code = "origin_refused"


class OriginUnavailableError(CacheProxyError, ConnectionError):
    """The origin cannot be reached, or fails."""

    code = "origin_unavailable"
    retryable = True


class OriginThrottledError(OriginUnavailableError):
    """The origin asks for fewer requests."""

    code = "origin_throttled"


class OriginTimeoutError(OriginUnavailableError, TimeoutError):
    """The origin made no progress within the deadline."""

    code = "origin_timeout"


class IntegrityError(OriginUnavailableError):
    """The origin's bytes do not match its own length or checksum."""

    code = "integrity"


class DaemonUnavailableError(CacheProxyError, ConnectionError):
    """The daemon is not running, is stopping, or has no capacity left."""

    code = "daemon_unavailable"
    retryable = True


class WaitTimeoutError(CacheProxyError, TimeoutError):
    """The caller's own time limit ran out."""

    code = "timeout"
    retryable = True


class StartupError(CacheProxyError):
    """The daemon cannot start with these settings, on this folder or on this port."""

    code = "startup"


def error_to_json(error: CacheProxyError) -> dict[str, Any]:
    """The value of ``error`` in an error answer."""
    return {"code": error.code, "message": str(error), "retryable": error.retryable}


def error_from_json(fields: dict[str, Any]) -> CacheProxyError:
    """The error that ``fields`` describes. A code from a later release gives the base class."""
    return _BY_CODE.get(fields.get("code", ""), CacheProxyError)(fields.get("message", ""))


def _family(root: type[CacheProxyError]) -> list[type[CacheProxyError]]:
    return [root, *(member for child in root.__subclasses__() for member in _family(child))]


_BY_CODE = {kind.code: kind for kind in _family(CacheProxyError)}
