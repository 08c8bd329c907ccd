"""Each error's status in each protocol, and the errors that only a front has."""

from collections.abc import Iterable
from typing import NamedTuple

from cacheproxy._daemon.model import ObjectInfo
from cacheproxy._protocol import errors


class NoSuchRouteError(errors.InvalidRequestError):
    """Nothing is served at this path. It does not mean that an object is absent."""

    code = "no_such_route"


class MethodNotAllowedError(errors.InvalidRequestError):
    code = "method_not_allowed"

    def __init__(self, method: str, allowed: Iterable[str]) -> None:
        self.allowed = ", ".join(allowed)
        super().__init__(f"this route does not take {method}: use {self.allowed}")


class UnauthenticatedError(errors.AccessDeniedError):
    """The request lacks the daemon's token."""


class SilentBodyError(errors.InvalidRequestError):
    """The client stopped sending in the middle of a body."""


class LoopError(errors.InvalidRequestError):
    """The request is the daemon's own, meant for the origin."""


class NotModifiedError(errors.CacheProxyError):
    """The client has this version already."""

    def __init__(self, info: ObjectInfo) -> None:
        self.info = info


class OtherVersionError(errors.PreconditionFailedError):
    """The request names a version that is not the current one, which only the origin can have."""


class S3Error(errors.InvalidRequestError):
    """A refusal of the front's own, for which S3 has a particular code."""

    def __init__(self, status: int, s3_code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.s3_code = s3_code


class SignatureError(UnauthenticatedError):
    def __init__(self, message: str, s3_code: str = "AccessDenied") -> None:
        super().__init__(message)
        self.s3_code = s3_code


def not_implemented(what: str) -> errors.UnsupportedError:
    return errors.UnsupportedError(
        f"cacheproxy does not implement {what}: send the request to the store itself"
    )


class _Statuses(NamedTuple):
    native: int
    # Clients try again after a 500 or a 503, so only a failure that may pass gets one.
    s3: int = 500
    s3_code: str = "InternalError"
    # Of the JSON API, where it differs from S3.
    gcs: int | None = None


_STATUSES: dict[type, _Statuses] = {
    NotModifiedError: _Statuses(304, 304),
    errors.InvalidRequestError: _Statuses(400, 400, "InvalidArgument"),
    SilentBodyError: _Statuses(400, 400, "RequestTimeout", gcs=408),
    UnauthenticatedError: _Statuses(401, 403, "AccessDenied", gcs=401),
    errors.AccessDeniedError: _Statuses(403, 403, "AccessDenied"),
    errors.NotFoundError: _Statuses(404, 404, "NoSuchKey"),
    errors.BucketNotFoundError: _Statuses(404, 404, "NoSuchBucket"),
    errors.UploadNotFoundError: _Statuses(404, 404, "NoSuchUpload", gcs=404),
    errors.ManifestNotFoundError: _Statuses(404),
    NoSuchRouteError: _Statuses(404),
    MethodNotAllowedError: _Statuses(405),
    errors.ConflictError: _Statuses(409, 409, "ConditionalRequestConflict"),
    errors.PreconditionFailedError: _Statuses(412, 412, "PreconditionFailed"),
    errors.LimitExceededError: _Statuses(413, 400, "MaxMessageLengthExceeded"),
    errors.RangeNotSatisfiableError: _Statuses(416, 416, "InvalidRange"),
    errors.CacheProxyError: _Statuses(500),
    errors.UnsupportedError: _Statuses(501, 501, "NotImplemented"),
    errors.OriginRefusedError: _Statuses(502, 400, "InvalidRequest"),
    errors.OriginUnavailableError: _Statuses(502, 503, "ServiceUnavailable"),
    errors.OriginThrottledError: _Statuses(503, 503, "SlowDown", gcs=429),
    errors.ObjectChangedError: _Statuses(503, 503, "ServiceUnavailable"),
    errors.DaemonUnavailableError: _Statuses(503, 503, "ServiceUnavailable"),
    errors.OriginTimeoutError: _Statuses(504, 503, "ServiceUnavailable"),
    errors.WaitTimeoutError: _Statuses(504),
    LoopError: _Statuses(508, 508, "LoopDetected"),
}


def status_of(error: errors.CacheProxyError) -> int:
    return _statuses_of(error).native


def s3_status_of(error: errors.CacheProxyError) -> tuple[int, str]:
    """The status, and S3's code. The XML API of GCS has the same."""
    if isinstance(error, S3Error):
        return error.status, error.s3_code
    if isinstance(error, SignatureError):
        return 403, error.s3_code
    status, code = error.origin_answer or (0, "")
    # A client would answer these by renewing its own keys or by setting its own clock.
    is_the_daemons = isinstance(error, errors.CredentialsError) or code == "RequestTimeTooSkewed"
    if code and not is_the_daemons and (400 <= status < 500 or status == 501):
        return status, code
    own = _statuses_of(error)
    return own.s3, own.s3_code


def gcs_status_of(error: errors.CacheProxyError) -> int:
    if error.origin_answer is not None and error.origin_answer[0] in (304, 410, 413, 501):
        return error.origin_answer[0]
    return _statuses_of(error).gcs or s3_status_of(error)[0]


def _statuses_of(error: errors.CacheProxyError) -> _Statuses:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def error_headers(error: errors.CacheProxyError) -> dict[str, str]:
    """The headers that HTTP asks for beside the error's status."""
    if isinstance(error, errors.RangeNotSatisfiableError) and error.size is not None:
        return {"Content-Range": f"bytes */{error.size}"}
    if isinstance(error, MethodNotAllowedError):
        return {"Allow": error.allowed}
    if isinstance(error, UnauthenticatedError):
        return {"WWW-Authenticate": "Bearer"}
    if isinstance(error, errors.DaemonUnavailableError | errors.OriginThrottledError):
        return {"Retry-After": "1"}
    return {}
