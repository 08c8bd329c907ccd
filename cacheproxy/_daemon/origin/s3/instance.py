"""What an EC2 instance tells of itself, where botocore takes any failure for "nothing"."""

import os
from contextlib import suppress

from cacheproxy._daemon.origin.endpoints import AwsConfig
from cacheproxy._daemon.origin.instance import MetadataServer
from cacheproxy._daemon.origin.lookup import MetadataOutageError

_ADDRESSES = {"ipv4": "http://169.254.169.254", "ipv6": "http://[fd00:ec2::254]"}
_TIMEOUT_S = 1.0


def instance_region(config: AwsConfig) -> str | None:
    with suppress(MetadataOutageError):
        return _ask(_server(config), "placement/region")
    return None


def check_role_is_absent(config: AwsConfig) -> None:
    """After botocore has found no role: raise if the server is only slow to give it."""
    server = _server(config)
    if _ask(server, "iam/security-credentials/"):
        raise server.outage("gives none for the instance's role")


def _server(config: AwsConfig) -> MetadataServer:
    if url := config.get("ec2_metadata_service_endpoint"):
        return MetadataServer(url, None, _TIMEOUT_S)
    is_ipv6 = config.get("ec2_metadata_service_endpoint_mode").lower() == "ipv6"
    return MetadataServer(_ADDRESSES["ipv6" if is_ipv6 else "ipv4"], "Amazon", _TIMEOUT_S)


def _ask(server: MetadataServer, name: str) -> str | None:
    if os.getenv("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return None
    lifetime = {"x-aws-ec2-metadata-token-ttl-seconds": "60"}
    try:
        token = server.ask("PUT", "/latest/api/token", lifetime)
    except MetadataOutageError as error:
        # With a hop limit of one, this answer alone never reaches a container.
        if not isinstance(error.__cause__, TimeoutError):
            raise
        token = ""
    if token is None:
        return None
    headers = {"x-aws-ec2-metadata-token": token} if token else {}
    return server.ask("GET", f"/latest/meta-data/{name}", headers)
