"""What an origin's failures mean, in words that name the cause and the cure."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cacheproxy._daemon.origin.answer import Response
from cacheproxy._protocol.errors import (
    AccessDeniedError,
    BucketNotFoundError,
    CacheProxyError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    ObjectChangedError,
    OriginRefusedError,
    OriginThrottledError,
    OriginUnavailableError,
    PreconditionFailedError,
    RangeNotSatisfiableError,
    UploadNotFoundError,
)
from cacheproxy._protocol.urls import ObjectUrl, shown

MAX_ERROR_BODY_BYTES = 2**20


class Refusal(NamedTuple):
    """An answer that is not a success, read whole."""

    status: int
    # The store's own, such as ``NoSuchKey``. Empty if it gave none.
    code: str = ""
    message: str = ""
    # Told by some servers when they refuse a range.
    object_size: int | None = None
    version: str = ""
    headers: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        words = ": ".join(filter(None, (self.code, self.message)))
        return f"{self.status} {shown(words, 300)}" if words else str(self.status)

    def without(self, secrets: Iterable[str | None]) -> "Refusal":
        """Some servers repeat the request's credentials in their message."""
        message = self.message
        for secret in secrets:
            # Replacing a dummy as short as "a" would only garble the message.
            if secret and len(secret) >= 8:
                message = message.replace(secret, "[hidden]")
        return self._replace(message=message)


def size_in_refusal(response: Response, stated: str = "") -> int | None:
    """The object's size, as ``stated`` in the body or else in ``Content-Range``."""
    text = stated or response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(text) if text.isdecimal() and len(text) <= 20 else None


def explain(refusal: Refusal, url: ObjectUrl, access_cure: str) -> CacheProxyError:
    """The error for a refusal whose status means the same on every store."""
    status, name = refusal.status, shown(str(url))
    if status == 404:
        return NotFoundError(f"{name} does not exist: check the bucket and the key")
    if status in (401, 403):
        return AccessDeniedError(f"the origin denies access to {name} ({refusal}): {access_cure}")
    if status == 412:
        return changed(url)
    if status == 416:
        return RangeNotSatisfiableError(f"the range starts at or past the end of {name}")
    if status in (429, 503):
        return OriginThrottledError(
            f"the origin is too busy for {name} ({refusal}): try again, with fewer requests"
        )
    if status == 408 or (status >= 500 and status not in (501, 505, 508)):
        return OriginUnavailableError(f"the origin failed on {name} ({refusal}): try again")
    if status == 405 and ("x-amz-delete-marker", "true") in refusal.headers:
        cure = "that version is a delete marker, so name another"
    elif status == 407:
        cure = "put the proxy's user and password in HTTP_PROXY and HTTPS_PROXY"
    elif 300 <= status < 400:
        cure = "the daemon follows no redirect, so give it the endpoint that holds the bucket"
    else:
        cure = "check the URL and the endpoint"
    return OriginRefusedError(f"the origin refuses the request for {name} ({refusal}): {cure}")


def explain_write(refusal: Refusal, url: ObjectUrl, as_read: CacheProxyError) -> CacheProxyError:
    """The error for a refused write. ``as_read`` is what the same refusal of a read would mean."""
    error = _write_error(refusal, url, as_read)
    error.origin_answer, error.origin_headers = (refusal.status, refusal.code), refusal.headers
    return error


def _write_error(refusal: Refusal, url: ObjectUrl, as_read: CacheProxyError) -> CacheProxyError:
    status, name = refusal.status, shown(str(url))
    if refusal.code == "NoSuchUpload" or status == 410:
        return no_such_upload(url)
    if status in (304, 412):
        return condition_failed(url)
    if status == 409:
        return ConflictError(f"another write to {name} came between ({refusal}): write it again")
    if status == 403 and type(as_read) is AccessDeniedError:
        right = "s3:PutObject and s3:DeleteObject" if url.store == "s3" else "Storage Object User"
        return AccessDeniedError(
            f"the origin denies the write to {name} ({refusal}): give the daemon credentials "
            f"that have {right}"
        )
    if status == 400 and type(as_read) is OriginRefusedError:
        return InvalidRequestError(
            f"the origin refuses the write to {name} ({refusal}): correct it, and send it again"
        )
    return as_read


@contextmanager
def copying(sources: Sequence[ObjectUrl], url: ObjectUrl) -> Iterator[None]:
    """The origin's refusal is worded for ``url``, but may be about what was to be read."""
    try:
        yield
    except CacheProxyError as error:
        if sources and error.origin_answer is not None:
            error.args = (_copy_refusal(error, sources, url),)
        raise


def _copy_refusal(error: CacheProxyError, sources: Sequence[ObjectUrl], url: ObjectUrl) -> str:
    source, target = " or ".join(shown(str(each)) for each in sources), shown(str(url))
    is_across = any(each.bucket != url.bucket for each in sources)
    if isinstance(error, BucketNotFoundError) and is_across:
        return f"the bucket of {source} or of {target} does not exist: check their names"
    if type(error) is NotFoundError:
        # Not every server says so if it is the target's bucket that is absent.
        more = ", and the target's bucket" if is_across else ""
        return f"{source} does not exist: check the source's key and version{more}"
    if isinstance(error, PreconditionFailedError):
        return (
            f"{source} or the target is not as the copy's conditions require, so nothing was "
            "written: look at their present versions"
        )
    status, code = error.origin_answer or (0, "")
    if status in (405, 416) or code == "InvalidObjectState":
        return str(error).replace(target, source, 1)
    if type(error) is AccessDeniedError:
        return f"{error}, and the right to read {source}"
    return str(error)


@contextmanager
def absence_ignored() -> Iterator[None]:
    """That of an object, not of its bucket."""
    try:
        yield
    except NotFoundError as error:
        if isinstance(error, BucketNotFoundError):
            raise


def condition_failed(url: ObjectUrl) -> PreconditionFailedError:
    return PreconditionFailedError(
        f"{shown(str(url))} is not as the write's condition requires, so nothing was written: "
        "look at its present version"
    )


def no_such_upload(url: ObjectUrl) -> UploadNotFoundError:
    return UploadNotFoundError(
        f"the upload to {shown(str(url))} was finished, aborted or left for too long: start again"
    )


def no_such_bucket(url: ObjectUrl) -> BucketNotFoundError:
    return BucketNotFoundError(
        f"the bucket {url.store}://{url.bucket} does not exist: check its name and the endpoint"
    )


def changed(url: ObjectUrl) -> ObjectChangedError:
    return ObjectChangedError(f"{shown(str(url))} was replaced while it was read: read it again")


def past_the_end(url: ObjectUrl, start: int, size: int | None) -> RangeNotSatisfiableError:
    has = "" if size is None else f", which has {size} bytes"
    error = RangeNotSatisfiableError(f"byte {start} lies past the end of {shown(str(url))}{has}")
    error.size = size
    return error


def unintelligible(url: ObjectUrl, what: str) -> OriginRefusedError:
    protocol = "S3" if url.store == "s3" else "the JSON API of GCS"
    return OriginRefusedError(
        f"for {shown(str(url))} the origin sent {what}: check that the endpoint speaks {protocol}"
    )
