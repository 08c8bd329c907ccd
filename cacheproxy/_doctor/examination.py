"""One run of the doctor: measure this machine and each URL in turn, then draw the conclusions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import uvloop
from msgspec import Struct

from cacheproxy._daemon.origin.identity import identity_of
from cacheproxy._daemon.origin.registry import endpoint_of
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._doctor.credentials import borrowed_origin, daemon_access, failure_finding
from cacheproxy._doctor.estimates import Estimates, estimate
from cacheproxy._doctor.findings import (
    Finding,
    bottleneck_among,
    bucket_findings,
    dataset_findings,
    machine_findings,
)
from cacheproxy._doctor.machine import Machine, examine_machine
from cacheproxy._doctor.origin import opened_origin, prepare_process
from cacheproxy._doctor.probe import Prober, Speeds
from cacheproxy._doctor.region import region_of
from cacheproxy._doctor.survey import Dataset, Survey, survey
from cacheproxy._launch.requested import RequestedSettings
from cacheproxy._launch.running import Running
from cacheproxy._protocol.errors import CacheProxyError
from cacheproxy._protocol.urls import ObjectUrl, bucket_of


class Options(NamedTuple):
    read_s: float
    list_s: float
    readers: int
    objects: int | None


class Diagnosis(Struct, kw_only=True):
    """Of one URL. One that could not be read has only a finding that says why."""

    url: str
    endpoint: str
    identity: str
    region: str | None = None
    dataset: Dataset | None = None
    speeds: Speeds | None = None
    estimates: Estimates | None = None
    # The kind of the finding that matters most.
    bottleneck: str | None = None
    findings: list[Finding] = []
    settings: list[str] = []


class Examination(Struct, kw_only=True):
    machine: Machine
    # Those of the machine alone. Each diagnosis has them too.
    findings: list[Finding]
    urls: list[Diagnosis]


def examine(
    urls: Sequence[ObjectUrl],
    requested: RequestedSettings,
    options: Options,
    say: Callable[[str], None],
) -> Examination:
    prepare_process(requested)
    daemon = requested.find_daemon()
    say("measuring this machine")
    machine = examine_machine(
        requested.settings.service,
        daemon,
        its_cache=not {"--cache-dir", "--cache-size"} & {*requested.unchecked_flags()},
        watch_s=min(1.0, options.read_s / 2),
    )
    diagnoses = []
    for url in urls:
        say(f"measuring {url}")
        diagnoses.append(_diagnose(url, requested, daemon, machine, options))
    return Examination(machine=machine, findings=[*machine_findings(machine)], urls=diagnoses)


def _diagnose(
    url: ObjectUrl,
    requested: RequestedSettings,
    daemon: Running | None,
    machine: Machine,
    options: Options,
) -> Diagnosis:
    origin = borrowed_origin(requested, daemon, url)
    found = Diagnosis(
        url=str(url),
        endpoint=endpoint_of(origin, url.store),
        identity=identity_of(origin, url.store),
    )
    timeout_s = requested.settings.service.first_byte_timeout_s
    try:
        listed, found.region, found.speeds = uvloop.run(_measure(url, origin, options, timeout_s))
    except CacheProxyError as error:
        found.findings = [failure_finding(error, bucket_of(url), found.identity, daemon)]
        found.bottleneck = found.findings[0].kind
        return found

    found.dataset = listed.dataset
    found.estimates = estimate(
        url.store, listed.dataset, found.speeds, machine, options.readers, found.region
    )
    found.findings = [
        *bucket_findings(found.speeds, found.estimates, found.region),
        *dataset_findings(listed.dataset, found.estimates, machine),
        *machine_findings(machine),
    ]
    if daemon is not None and daemon.origin(bucket_of(url)) == found.endpoint:
        found.findings += daemon_access(daemon, url._replace(key=listed.sample[0].key))
    if worst := bottleneck_among(found.findings, found.estimates):
        found.bottleneck = worst.kind
        found.findings.sort(key=lambda finding: finding is not worst)
    found.settings = [flag for finding in found.findings for flag in finding.flags]
    return found


async def _measure(
    url: ObjectUrl, settings: OriginSettings, options: Options, timeout_s: float
) -> tuple[Survey, str | None, Speeds]:
    async with opened_origin(settings, url) as origin:
        # First, so that the search for credentials is not counted as listing.
        region = await region_of(origin, url, timeout_s)
        listed = await survey(
            origin, url, budget_s=options.list_s, timeout_s=timeout_s, objects=options.objects
        )
        speeds = await Prober(origin, url, listed.sample, timeout_s).measure(options.read_s)
    return listed, region, speeds
