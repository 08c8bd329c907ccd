"""Checks of the way to the bucket: its endpoint, its region and the credentials."""

import math
import os
import re
import time
from contextlib import suppress
from typing import Any

from cacheproxy._daemon.model import ListedObject, ListPage, ListQuery
from cacheproxy._daemon.origin.gcs.origin import GcsOrigin
from cacheproxy._daemon.origin.lookup import Lookup
from cacheproxy._daemon.origin.s3.origin import as_s3
from cacheproxy._doctor.region import region_of
from cacheproxy._doctor.self_test.bucket import PAGE_KEYS, Bucket
from cacheproxy._doctor.self_test.verdicts import FailedError, UncheckedError, require
from cacheproxy._launch.words import duration
from cacheproxy._protocol.errors import AccessDeniedError, CacheProxyError, CredentialsError

_REGION = re.compile(r"[a-z0-9+_-]{1,63}")
_WRONG_REGION = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException"}


class AccessChecks:
    """One listing answers for the first three checks, and finds the objects for the others."""

    def __init__(self, bucket: Bucket, is_anonymous: bool) -> None:
        self._bucket = bucket
        self._is_anonymous = is_anonymous
        self._error: CacheProxyError | None = None
        # Why the objects were not listed, if the prefix is one object that may be read.
        self.denial: AccessDeniedError | None = None
        self._page = ListPage([], [], None)

    @property
    def has_answered(self) -> bool:
        return self._error is None

    def page(self) -> ListPage:
        """The first objects under the prefix."""
        self._require_access()
        return self._page

    async def connection(self) -> str:
        try:
            await self._find_objects()
        except CacheProxyError as error:
            self._error = error
        self._require_access("connection")
        return "The endpoint answers, and has the bucket."

    async def region(self) -> str:
        if self._error is not None and _check_at_fault(self._error) == "region":
            raise FailedError(
                "The server wants another region, and the daemon could not follow it there.",
                "Give the bucket's region with --s3-region, and check the endpoint.",
            )
        self._require_access()
        bucket = self._bucket
        if (region := await region_of(bucket.origin, bucket.prefix, bucket.timeout_s)) is None:
            raise UncheckedError("The bucket answers, but does not say where it is.")
        require(
            _REGION.fullmatch(region),
            "The bucket names something other than a region.",
            "Check that the endpoint is an object store.",
        )
        return f"The bucket is in {region}, and the daemon finds it there."

    async def credentials(self) -> str:
        self._require_access("credentials")
        self._lookup()
        return "They were found, and the bucket accepts them."

    async def renewal(self) -> str:
        self._require_access()
        lookup = self._lookup()
        before = await self._bucket.ask(lookup.get)
        token = getattr(before, "token", None)
        variables = [os.getenv(f"AWS_{name}_TOKEN", "").strip() for name in ("SESSION", "SECURITY")]
        require(
            token not in variables,
            "The credentials are temporary and come from variables, so reads fail when they end.",
            "Use a role, or a profile with SSO or credential_process, which the daemon can renew.",
        )
        # As the daemon does when the origin refuses them.
        lookup.note_accepted()
        await self._bucket.ask(lambda: lookup.replace(before))
        await self._ask_again()
        found = "the same" if await lookup.get() == before else "new"
        life_s = lookup.expires_at - time.time()
        if math.isfinite(life_s):
            return f"A second search gave {found} credentials, good for {duration(max(life_s, 0))}."
        if token:
            raise UncheckedError(
                "The credentials are temporary, and their source names no end. The daemon reads "
                "it again when they are refused, so something must keep it fresh."
            )
        return f"A second search gave {found} credentials, which do not expire."

    async def _find_objects(self) -> None:
        bucket, key = self._bucket, self._bucket.prefix.key
        try:
            self._page = await bucket.first_page(ListQuery(bucket.prefix, limit=PAGE_KEYS))
        except AccessDeniedError as denial:
            if key and not isinstance(denial, CredentialsError):
                with suppress(CacheProxyError):
                    self._page = ListPage([ListedObject(key, await bucket.stat(key))], [], None)
                    self.denial = denial
                    return
            raise

    async def _ask_again(self) -> None:
        bucket = self._bucket
        if self.denial is None:
            await bucket.page(ListQuery(bucket.prefix, limit=1))
        else:
            await bucket.stat(bucket.prefix.key)

    def _require_access(self, check: str = "") -> None:
        """Only the check that is at fault fails."""
        if self._error is not None:
            at_fault = _check_at_fault(self._error)
            raise self._error if check == at_fault else UncheckedError(f"`{at_fault}` failed.")

    def _lookup(self) -> Lookup[Any]:
        origin = self._bucket.origin
        if self._is_anonymous:
            raise UncheckedError("With --anonymous, the daemon uses no credentials.")
        if not isinstance(origin, GcsOrigin):
            return as_s3(origin).requests.keys
        if not origin.requests.sends_token:
            raise UncheckedError("The daemon sends no token to this endpoint.")
        return origin.requests.token


def _check_at_fault(error: CacheProxyError) -> str:
    status, code = error.origin_answer or (0, "")
    if status in (301, 307) or code in _WRONG_REGION:
        return "region"
    return "credentials" if isinstance(error, AccessDeniedError) else "connection"
