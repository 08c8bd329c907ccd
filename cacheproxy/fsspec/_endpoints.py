"""Whether the store that a program names is the one from which the daemon serves the bucket."""

import os
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cacheproxy._client.client import Client
from cacheproxy._protocol.access import access_of
from cacheproxy._protocol.aws_profiles import ENDPOINT_VARIABLES, AwsProfiles
from cacheproxy._protocol.endpoints import is_same_store, shown_endpoint
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown
from cacheproxy.fsspec._options import Options


class _Claim(NamedTuple):
    bucket: str
    endpoint: str
    source: str


class EndpointCheck:
    """It asks the daemon only if an endpoint is named: for each bucket, and each new connection.

    A restart ends every connection, so the check also covers open files and repeated requests.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._claims: list[_Claim] = []
        self._accepted: set[tuple[str, str | None, str | None]] = set()

    def check(self, bucket: str, options: Options) -> None:
        """``bucket`` is a URL such as ``s3://bucket``."""
        endpoint = options.get("endpoint_url") or options.get("endpoint_override")
        profile = options.get("profile") or getattr(options.get("session"), "profile", None)
        if (bucket, endpoint, profile) in self._accepted:
            return
        if endpoint:
            self._compare(bucket, str(endpoint), "endpoint_url")
        elif profile and bucket.startswith("s3:") and (of_profile := _endpoint_of(profile)):
            self._compare(bucket, of_profile, f"the endpoint of the AWS profile {shown(profile)}")
        self._accepted.add((bucket, endpoint, profile))

    def _compare(self, bucket: str, endpoint: str, source: str) -> None:
        claim, url = _Claim(bucket, endpoint, source), self._client.url
        status = self._client.status()
        _check_claims(url, [claim], status)
        # The daemon's own ports name no store, and may be others after a restart.
        if is_same_store(endpoint, access_of(status, bucket)["endpoint"]):
            self._claims.append(claim)
            self._client._transport.check_status = partial(_check_claims, url, self._claims)


def _check_claims(daemon_url: str, claims: list[_Claim], status: dict[str, Any]) -> None:
    for bucket, endpoint, source in claims:
        origin = access_of(status, bucket)["endpoint"]
        accepted = (origin, *_own_urls(daemon_url, status["addresses"]))
        if not any(is_same_store(endpoint, url) for url in accepted):
            raise InvalidRequestError(
                f"{source} is {shown_endpoint(endpoint)}, but the daemon at {daemon_url} "
                f"serves {bucket} from {shown_endpoint(origin)}: give the bucket that endpoint in "
                "the daemon's --config, give proxy= a daemon of that store, or use s3fs or gcsfs "
                "itself"
            )


def _endpoint_of(profile: str) -> str | None:
    """Where s3fs would go with it. A profile with no endpoint is only credentials."""
    profiles = AwsProfiles(os.environ)
    if not (in_files := profiles.s3_endpoints(profile)):
        return None
    return next(filter(None, map(os.environ.get, ENDPOINT_VARIABLES)), in_files[0])


def _own_urls(daemon_url: str, addresses: dict[str, Any]) -> list[str]:
    """The daemon's ports, by the host name that reaches it from here."""
    host = daemon_url.rpartition(":")[0] if daemon_url.startswith("http") else "http://localhost"
    main_host = urlsplit(addresses["http"]).hostname
    urls = [daemon_url]
    for address in addresses.values():
        parts = urlsplit(address)
        is_beside_main = parts.port and parts.hostname in (main_host, "0.0.0.0", "::")
        urls.append(f"{host}:{parts.port}" if is_beside_main else address)
    return urls
