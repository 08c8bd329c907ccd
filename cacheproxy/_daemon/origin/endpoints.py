"""Which server is an origin: a bucket's table, a flag, then what the store's own clients obey.

A daemon often inherits the variables that point the trainer at it. Those are passed over.
Everything here may block.
"""

import ipaddress
import os
import re
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace
from yarl import URL

from cacheproxy._daemon.settings import BucketTable, Location, OriginSettings
from cacheproxy._protocol.access import DEFAULT_ENDPOINTS
from cacheproxy._protocol.aws_profiles import ENDPOINT_VARIABLES, AwsProfiles, config_path
from cacheproxy._protocol.errors import StartupError

_PARTITION = re.compile(r"(?:aws-)?(cn|eusc|[a-z]+-(?:gov|iso[a-z]?))-")


class Endpoint(NamedTuple):
    scheme: str
    # With the port, unless that is the scheme's own. This is the value of ``Host``.
    authority: str
    # Percent-encoded, with no slash at the end.
    path: str = ""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"

    @property
    def is_loopback(self) -> bool:
        host = URL(str(self)).host or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"


def locate(settings: OriginSettings, store: str) -> Location:
    """Raises ``StartupError`` if the endpoint is malformed or is the daemon."""
    if settings.location is not None:
        return settings.location
    if store == "gs":
        return Location(_gcs_endpoint(settings), is_emulator=bool(_gcs_emulator(settings)))
    endpoint = _s3_endpoint(settings)
    region = _s3_region(settings, is_on_aws=endpoint is None)
    return Location(endpoint, region, "" if endpoint else partition_of(region))


def endpoint_at(location: Location) -> Endpoint | None:
    return None if location.endpoint is None else Endpoint(*location.endpoint)


def partition_of(region: str) -> str:
    found = _PARTITION.match(region)
    return found[1] if found else ""


def _table_profiles(table: BucketTable) -> AwsProfiles:
    """A table's credentials file stands in for the usual one."""
    environment = dict(os.environ)
    if table.credentials_file:
        environment["AWS_SHARED_CREDENTIALS_FILE"] = str(table.credentials_file)
        if not table.profile:
            # The config's default profile belongs to the buckets with no table.
            environment["AWS_CONFIG_FILE"] = os.devnull
    return AwsProfiles(environment)


def _s3_region(settings: OriginSettings, *, is_on_aws: bool) -> str:
    table = settings.table
    named = table.names_credentials and _table_profiles(table).region(table.profile or "default")
    if own := table.region or named:
        return own
    if is_on_aws and table.bucket and _s3_endpoint(replace(settings, table=BucketTable())):
        return ""  # The flags and the variables describe another store.
    if given := settings.s3_region or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION"):
        return given
    profiles = AwsProfiles(os.environ)
    return "" if table.profile else profiles.region(profiles.chosen)


def _s3_endpoint(settings: OriginSettings) -> Endpoint | None:
    table = settings.table
    if table.endpoint:
        endpoint = _given(table.endpoint, table.source("endpoint"), settings)
        return None if str(endpoint) == DEFAULT_ENDPOINTS["s3"] else endpoint
    if table.names_credentials:
        for text in _table_profiles(table).s3_endpoints(table.profile or "default"):
            if not is_own(text, settings):
                return _parse(text, f"endpoint_url of the {table.source('profile')}")
    if settings.s3_endpoint:
        return _given(settings.s3_endpoint, "--s3-endpoint", settings)
    for text, source in _inherited_s3_endpoints(table):
        if not is_own(text, settings):
            return _parse(text, source)
    return None


def _gcs_endpoint(settings: OriginSettings) -> Endpoint:
    if settings.table.endpoint:
        endpoint = _given(settings.table.endpoint, settings.table.source("endpoint"), settings)
    elif settings.gcs_endpoint:
        endpoint = _given(settings.gcs_endpoint, "--gcs-endpoint", settings)
    else:
        endpoint = _gcs_emulator(settings) or Endpoint("https", "storage.googleapis.com")
    # Google's clients disagree on whether an endpoint includes this.
    return endpoint._replace(path=endpoint.path.removesuffix("/storage/v1"))


def _gcs_emulator(settings: OriginSettings) -> Endpoint | None:
    """The emulator that the environment names, if that is the origin."""
    text = os.environ.get("STORAGE_EMULATOR_HOST", "").strip()
    if settings.table.endpoint or settings.gcs_endpoint or not text:
        return None
    if "://" not in text:
        text = f"http://{text}"
    return None if is_own(text, settings) else _parse(text, "STORAGE_EMULATOR_HOST")


def is_own(text: str, settings: OriginSettings) -> bool:
    """Whether a URL names one of the daemon's ports on this machine."""
    try:
        url = URL(text.strip())
        if url.port not in settings.own_ports:
            return False
        addresses = socket.getaddrinfo(url.raw_host, 0, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return False
    for family, kind, _, _, address in addresses:
        try:
            with socket.socket(family, kind) as probe:
                # Only an address of this machine can be bound.
                probe.bind(address)
        except OSError:
            continue
        return True
    return False


def _given(text: str, flag: str, settings: OriginSettings) -> Endpoint:
    endpoint = _parse(text, flag)
    if is_own(text, settings):
        raise StartupError(
            f"{flag} is {endpoint}, where this daemon listens: name the server that holds the "
            "buckets, or leave the setting out for the real service"
        )
    return endpoint


def _parse(text: str, source: str) -> Endpoint:
    # The text is not repeated, since it may hold a password.
    refusal = StartupError(
        f"{source} is not an endpoint: write http://host:port or https://host, "
        "with no user, password or query"
    )
    try:
        url = URL(text.strip())
        authority = url.host_port_subcomponent
    except ValueError:
        raise refusal from None
    has_extras = url.user or url.password or url.query_string or url.fragment
    if url.scheme not in ("http", "https") or not authority or has_extras:
        raise refusal
    return Endpoint(url.scheme, authority, url.raw_path.rstrip("/"))


def _inherited_s3_endpoints(table: BucketTable) -> Iterator[tuple[str, str]]:
    """Each endpoint with its source, in the order of the AWS SDKs."""
    profiles = _table_profiles(table) if table.profile else AwsProfiles(os.environ)
    name = table.profile or profiles.chosen
    if profiles.ignores_endpoints(name):
        return
    for variable in ENDPOINT_VARIABLES:
        if text := os.environ.get(variable):
            yield text, variable
    for text in profiles.s3_endpoints(name):
        yield text, "endpoint_url in the AWS config or credentials file"


class AwsConfig:
    """A setting of the AWS SDKs, from the first source that has it."""

    def __init__(self, profile: str | None) -> None:
        chosen = os.getenv("AWS_DEFAULT_PROFILE") or os.getenv("AWS_PROFILE") or "default"
        own = _aws_profile(profile or chosen)
        # Those that only S3 has are in a section of the profile.
        self._values = own | own["s3"] if isinstance(own.get("s3"), dict) else own
        # A profile that a bucket's table names outranks the flags and the variables.
        self._named = self._values if profile else {}

    def get(self, name: str, flag: str | None = None) -> str:
        first = self._named.get(name) or flag or os.getenv(f"AWS_{name.upper()}")
        return str(first or self._values.get(name, ""))

    def is_on(self, name: str) -> bool:
        return self.get(name).lower() == "true"


def _aws_profile(name: str) -> dict[str, Any]:
    path = config_path(os.environ)
    if not os.path.isfile(path):
        return {}

    from botocore.configloader import load_config
    from botocore.exceptions import BotoCoreError

    try:
        config = load_config(path)
    except BotoCoreError:
        raise StartupError(
            f"the AWS config file {path} cannot be parsed: repair it, or set AWS_CONFIG_FILE"
        ) from None
    return dict(config["profiles"].get(name, {}))
