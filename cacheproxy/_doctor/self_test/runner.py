"""One run of the self-test: every check in turn, and the clean-up whatever happens."""

import asyncio
import platform
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from importlib.metadata import version
from typing import Literal

import uvloop
from msgspec import Struct

from cacheproxy._daemon.origin.identity import identity_of
from cacheproxy._daemon.origin.registry import endpoint_of
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._doctor.credentials import borrowed_origin
from cacheproxy._doctor.origin import opened_origin, prepare_process
from cacheproxy._doctor.self_test.access import AccessChecks
from cacheproxy._doctor.self_test.bucket import Bucket
from cacheproxy._doctor.self_test.listing import ListingChecks
from cacheproxy._doctor.self_test.reads import ReadChecks
from cacheproxy._doctor.self_test.redaction import kind_of_identity, without_names
from cacheproxy._doctor.self_test.scratch import Scratch
from cacheproxy._doctor.self_test.verdicts import FailedError, UncheckedError
from cacheproxy._doctor.self_test.writes import WriteChecks
from cacheproxy._launch.requested import RequestedSettings
from cacheproxy._protocol.access import ANONYMOUS, DEFAULT_ENDPOINTS
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import ObjectUrl

Check = Callable[[], Awaitable[str]]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Outcome(Struct, frozen=True):
    check: str
    result: Literal["passed", "failed", "unchecked"]
    # What was seen, or why nothing was.
    detail: str
    # Empty if the detail is an error of the origin's, which names its own.
    cure: str = ""


class SelfTest(Struct, kw_only=True):
    version: str
    python: str
    store: str
    # "default", or the scheme of the user's own.
    endpoint: str
    identity: str
    checks: list[Outcome] = []
    # The number of the signal, if one ended the test.
    stopped_by: int | None = None


def self_test(
    prefix: ObjectUrl,
    write_prefix: ObjectUrl | None,
    requested: RequestedSettings,
    say: Callable[[str], None],
) -> SelfTest:
    """Both prefixes are in one bucket."""
    prepare_process(requested)
    settings = borrowed_origin(requested, requested.find_daemon(), prefix)
    endpoint = endpoint_of(settings, prefix.store)
    is_default = endpoint == DEFAULT_ENDPOINTS[prefix.store]
    test = SelfTest(
        version=version("cacheproxy"),
        python=platform.python_version(),
        store=prefix.store,
        endpoint="default" if is_default else endpoint.partition(":")[0],
        identity=kind_of_identity(identity_of(settings, prefix.store)),
    )
    timeout_s = requested.settings.service.first_byte_timeout_s
    uvloop.run(_Run(test, prefix, say).run(settings, write_prefix, timeout_s))
    return test


class _Run:
    def __init__(self, test: SelfTest, prefix: ObjectUrl, say: Callable[[str], None]) -> None:
        self._test = test
        self._prefix = prefix
        self._say = say
        # The check that a signal may cancel.
        self._current: asyncio.Task[Outcome] | None = None

    async def run(
        self, settings: OriginSettings, write_prefix: ObjectUrl | None, timeout_s: float
    ) -> None:
        loop = asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            for number in _STOP_SIGNALS:
                loop.add_signal_handler(number, self._stop, number)
                stack.callback(loop.remove_signal_handler, number)
            origin = await stack.enter_async_context(opened_origin(settings, self._prefix))
            bucket = Bucket(origin, self._prefix, timeout_s)
            access = AccessChecks(bucket, is_anonymous=self._test.identity == ANONYMOUS)
            for check in _read_checks(bucket, access):
                await self._record(check)

            scratch = Scratch(Bucket(origin, write_prefix or self._prefix, timeout_s))
            writes = _write_checks(WriteChecks(scratch))
            if write_prefix is None or not access.has_answered:
                why = (
                    "The bucket could not be read." if write_prefix else "It needs --write-prefix."
                )
                for check in (*writes, scratch.clean_up):
                    self._test.checks.append(Outcome(check.__name__, "unchecked", why))
                return
            self._say(f"writing in {scratch.name} under the write prefix")
            try:
                for check in writes:
                    await self._record(check)
            finally:
                self._test.checks.append(await self._outcome(scratch.clean_up))

    def _stop(self, number: int) -> None:
        self._test.stopped_by = number
        self._say("stopping, once all that was written is removed")
        if self._current is not None:
            self._current.cancel()

    async def _record(self, check: Check) -> None:
        outcome = Outcome(check.__name__, "unchecked", "The test was stopped.")
        if self._test.stopped_by is None:
            self._current = task = asyncio.create_task(self._outcome(check))
            await asyncio.wait([task])
            if not task.cancelled():
                outcome = task.result()
        self._test.checks.append(outcome)

    async def _outcome(self, check: Check) -> Outcome:
        name = check.__name__
        try:
            return Outcome(name, "passed", await check())
        except UncheckedError as reason:
            return Outcome(name, "unchecked", str(reason))
        except FailedError as failure:
            return Outcome(name, "failed", str(failure), failure.cure)
        except CacheProxyError as error:
            return Outcome(name, "failed", without_names(error, self._prefix))
        except Exception as error:
            # Only the type, since a message or a traceback may quote a key.
            detail = f"The check broke with {type(error).__name__}."
            return Outcome(name, "failed", detail, "Report this as a bug of cacheproxy.")


def _read_checks(bucket: Bucket, access: AccessChecks) -> list[Check]:
    listing, reads = ListingChecks(bucket, access), ReadChecks(bucket, access)
    return [
        access.connection,
        access.region,
        access.credentials,
        listing.listing,
        listing.listing_order,
        listing.paging,
        listing.start_after,
        listing.folders,
        reads.versions,
        reads.ranges,
        reads.version_pinning,
        reads.checksums,
        reads.missing_key,
        access.renewal,
    ]


def _write_checks(writes: WriteChecks) -> list[Check]:
    return [
        writes.put,
        writes.read_after_write,
        writes.overwrite,
        writes.conditional_put,
        writes.upload_checksum,
        writes.parts,
        writes.conditional_parts,
        writes.key_names,
        writes.stored_gzip,
        writes.delete,
    ]
