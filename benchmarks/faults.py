"""A cold epoch while requests hang, are cut short and are refused, against a clean one.

Also one manifest of 20 million keys, sent in parts.
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection

from benchmarks.harness import (
    Figure,
    Measured,
    argument_parser,
    at_least,
    at_most,
    report,
    simulated_rig,
)
from cacheproxy import Client
from cacheproxy._demo import plain_http
from cacheproxy._demo.bucket import Behaviour, Fault
from cacheproxy._protocol.errors import error_from_json
from cacheproxy._protocol.urls import STORES

OBJECTS = 8000
OBJECT_BYTES = 110_000
ORIGIN = Behaviour(latency_s=0.1)
FAULTS = (Fault(kind="hang", rate=0.01), Fault(kind="cut", rate=0.01), Fault(kind=503, rate=0.02))
MANIFEST_KEYS = 20_000_000
PART_KEYS = 500_000


def epochs(store: str) -> Iterator[Figure]:
    clean, faulty = _cold_epoch(store, ()), _cold_epoch(store, FAULTS)
    yield Figure(f"{store}: clean epoch", clean.elapsed_s, "s")
    yield Figure(f"{store}: epoch with faults", faulty.elapsed_s, "s")
    yield Figure(f"{store}: the ratio", faulty.elapsed_s / clean.elapsed_s, "x", at_most(1.5))
    yield Figure(f"{store}: clean, requests an object", _requests_each(clean), "", at_most(1.05))
    yield Figure(f"{store}: with faults, requests an object", _requests_each(faulty))
    for fault in FAULTS:
        yield Figure(f"{store}: {fault.kind} faults", faulty.origin.faults[str(fault.kind)])


def _cold_epoch(store: str, faults: tuple[Fault, ...]) -> Measured:
    """Plain GETs never retry, so one error or wrong byte ends the benchmark."""
    with simulated_rig(store, ORIGIN) as rig, rig.daemon("--cache-size=3GB") as daemon:
        workload = rig.workload(OBJECTS, OBJECT_BYTES)
        urls = workload.shuffled(1)
        rig.bucket.set_faults(*faults)

        def read() -> None:
            with Client(daemon.url) as client, client.prefetch(urls, paced=True):
                workload.check_all(urls, plain_http.from_daemon(daemon.url, urls))

        return rig.measure(daemon, read)


def _requests_each(epoch: Measured) -> float:
    return sum(epoch.origin.requests.values()) / OBJECTS


def long_manifest() -> Iterator[Figure]:
    with simulated_rig("s3") as rig, rig.daemon("--cache-size=3GB") as daemon:
        # Only the start exists, which is more than the scheduler's first lead.
        workload = rig.workload(6000, 100, prefix="0/")
        part = json.dumps([rig.bucket.url(f"@/{n:07}.bin") for n in range(PART_KEYS)])
        started = time.perf_counter()
        with closing(HTTPConnection(daemon.url.removeprefix("http://"), timeout=120)) as connection:
            _post(connection, "/v1/manifests", '{"id": "long", "urls": []}')
            for number in range(MANIFEST_KEYS // PART_KEYS):
                body = f'{{"urls": {part.replace("@", str(number))}}}'
                total = _post(connection, "/v1/manifests/long/urls", body)
        posted_s = time.perf_counter() - started
        first = workload.urls[:1000]
        workload.check_all(first, plain_http.from_daemon(daemon.url, first))
        yield Figure("keys in one manifest", total, "", at_least(MANIFEST_KEYS))
        yield Figure("time to post them", posted_s, "s")
        yield Figure("daemon's peak memory with them", daemon.peak_rss_bytes() / 1e6, "MB")


def _post(connection: HTTPConnection, path: str, body: str) -> int:
    """The manifest's length afterwards."""
    connection.request("POST", path, body)
    answer = json.load(connection.getresponse())
    if "error" in answer:
        raise error_from_json(answer["error"])
    return answer["total"]


def main() -> int:
    parts = {store: epochs(store) for store in STORES} | {"manifest": long_manifest()}
    parser = argument_parser(__doc__)
    parser.add_argument("--part", choices=parts, help="only this part")
    args = parser.parse_args()
    figures = (f for name, part in parts.items() if args.part in (None, name) for f in part)
    title = (
        f"{OBJECTS:,} objects of {OBJECT_BYTES // 1000} KB behind {ORIGIN.latency_s * 1000:g} ms; "
        "1% of requests hang, 1% are cut, 2% get a 503"
    )
    return report(title, figures, as_json=args.json)


if __name__ == "__main__":
    sys.exit(main())
