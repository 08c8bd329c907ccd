"""The simulated bucket and the real daemon as child processes, on free loopback ports."""

import contextlib
import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from cacheproxy._demo.bucket import LONG_AGO, Behaviour, Counts, Fault, Synthetic, control
from cacheproxy._demo.bucket.simulated import DEFAULT_BUCKET
from cacheproxy._demo.child import Child
from cacheproxy._protocol.errors import InvalidRequestError, OriginUnavailableError

_USER_SETTING = re.compile(
    r"(CACHEPROXY|AWS|BOTO|S3|GOOGLE|GCLOUD|GCE|CLOUDSDK|WATCHDOG)_.*|.*_EMULATOR_(HOST|ENDPOINT)"
    r"|(HTTP|HTTPS|ALL|NO)_PROXY|NOTIFY_SOCKET|JOURNAL_STREAM|CACHE_DIRECTORY|REQUESTS_CA_BUNDLE",
    re.IGNORECASE,
)


class BucketProcess(Child):
    name = DEFAULT_BUCKET
    endpoint: str
    control_url: str

    def url(self, key: str = "", store: str = "s3") -> str:
        return f"{store}://{self.name}/{key}"

    def put_synthetic(
        self, objects: Mapping[str, Synthetic], *, modified_at: float = LONG_AGO
    ) -> None:
        recipes = {key: (content.size, content.seed) for key, content in objects.items()}
        self._send(control.PutSynthetic(recipes, modified_at))

    def put_files(self, paths: Mapping[str, Path]) -> None:
        self._send(control.PutFiles({k: os.fsencode(p.absolute()) for k, p in paths.items()}))

    def delete(self, key: str) -> None:
        self._send(control.Delete(key))

    def behave(self, behaviour: Behaviour) -> None:
        self._send(control.Behave(behaviour))

    def set_faults(self, *faults: Fault) -> None:
        """Replace the faults. With none, the bucket is healthy again."""
        self._send(control.SetFaults(list(faults)))

    def down(self) -> None:
        self._send(control.SetDown(True))

    def up(self) -> None:
        self._send(control.SetDown(False))

    def counts(self) -> Counts:
        return self._send(control.Count())

    def reset_counts(self) -> None:
        self._send(control.ResetCounts())

    def _send(self, command: control.Command) -> Counts:
        try:
            answer = _request(self.control_url, msgspec.json.encode(command))
        except urllib.error.HTTPError as refusal:
            with refusal:
                reason = refusal.read().decode()
            raise InvalidRequestError(f"the simulated bucket refused: {reason}") from None
        except OSError as error:
            raise OriginUnavailableError(f"the simulated bucket has stopped: {error}") from None
        return msgspec.json.decode(answer, type=Counts)


class Metrics:
    """One scrape of ``/metrics``."""

    def __init__(self, text: str) -> None:
        families = text_string_to_metric_families(text)
        self._samples = [sample for family in families for sample in family.samples]

    def total(self, name: str, **labels: str) -> float:
        """The sum of the samples that have this name and these labels. There must be some."""
        values = [
            sample.value
            for sample in self._samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        if not values:
            raise KeyError(f"/metrics has no {name} with the labels {labels}")
        return sum(values)

    def reads(self) -> dict[str, int]:
        """The number of reads with each result."""
        return {
            result: int(self.total("cacheproxy_reads_total", result=result))
            for result in ("hit", "prefetched", "waited", "miss")
        }


class DaemonProcess(Child):
    url: str

    def metrics(self) -> Metrics:
        return Metrics(_request(f"{self.url}/metrics").decode())

    def status(self) -> Any:
        return json.loads(_request(f"{self.url}/v1/status"))


@contextlib.contextmanager
def bucket_process(
    behaviour: Behaviour | None = None, *, seed: int = 0, tls_pem: Path | None = None
) -> Iterator[BucketProcess]:
    """Run an empty simulated bucket. ``tls_pem`` holds a certificate and its key."""
    settings = msgspec.json.encode(behaviour or Behaviour()).decode()
    arguments = ["cacheproxy._demo.bucket", f"--behaviour={settings}", f"--seed={seed}"]
    if tls_pem is not None:
        arguments.append(f"--tls-pem={tls_pem}")
    bucket = BucketProcess("simulated bucket", arguments, os.environ)
    try:
        started = bucket.wait_for_line(r"serving (\S+) control (\S+)")
        bucket.endpoint, bucket.control_url = started.groups()
        yield bucket
    finally:
        bucket.kill()


@contextlib.contextmanager
def daemon_process(
    cache_dir: Path,
    endpoint: str,
    *flags: str,
    signed: bool = False,
    env: Mapping[str, str] | None = None,
) -> Iterator[DaemonProcess]:
    """Run ``cacheproxy serve`` with ``endpoint`` as the origin of both stores.

    It sees none of the user's settings or credentials, only ``flags`` and ``env``, which win
    over the choices made here. It is anonymous, unless ``signed`` gives it dummy keys for S3.
    """
    arguments = [
        *("cacheproxy", "serve", f"--cache-dir={cache_dir}", "--listen=127.0.0.1:0"),
        *("--s3-listen=off", "--gcs-listen=off"),
        *(f"--s3-endpoint={endpoint}", f"--gcs-endpoint={endpoint}"),
        *(() if signed else ("--anonymous",)),
        *flags,
    ]
    daemon = DaemonProcess("daemon", arguments, {**sealed_environment(endpoint), **(env or {})})
    try:
        daemon.url = daemon.wait_for_line(r"listening on (http://\S+:\d+)")[1]
        yield daemon
    finally:
        daemon.stop()


def sealed_environment(endpoint: str) -> dict[str, str]:
    """This process's environment, with dummy credentials and no way to look for real ones."""
    return {
        **{name: value for name, value in os.environ.items() if not _USER_SETTING.fullmatch(name)},
        "AWS_ACCESS_KEY_ID": "simulated",
        "AWS_SECRET_ACCESS_KEY": "simulated",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "BOTO_CONFIG": os.devnull,
        "CLOUDSDK_CONFIG": os.devnull,
        "GCE_METADATA_HOST": endpoint.partition("://")[2],
        "NO_GCE_CHECK": "true",
        "NO_PROXY": "*",
    }


def _request(url: str, body: bytes | None = None) -> bytes:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url, body, timeout=120) as response:
        answer: bytes = response.read()
    return answer
