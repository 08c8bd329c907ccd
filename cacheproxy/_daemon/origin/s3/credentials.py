"""The AWS profile, and aiobotocore's credential chain. It all blocks, and is for a ``Lookup``."""

import asyncio
import os
import re
import ssl
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from cacheproxy._daemon.origin.endpoints import (
    AwsConfig,
    Endpoint,
    endpoint_at,
    is_own,
    locate,
    partition_of,
)
from cacheproxy._daemon.origin.lookup import Found, MetadataOutageError
from cacheproxy._daemon.origin.s3.instance import check_role_is_absent, instance_region
from cacheproxy._daemon.origin.s3.sdk import HostForm, bucket_endpoint, new_session
from cacheproxy._daemon.origin.s3.sigv4 import AwsKeys
from cacheproxy._daemon.settings import BucketTable, OriginSettings
from cacheproxy._protocol.endpoints import is_same_store
from cacheproxy._protocol.errors import (
    CacheProxyError,
    CredentialsError,
    OriginRefusedError,
    OriginUnavailableError,
    StartupError,
)
from cacheproxy._protocol.urls import shown

REGION = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
DEFAULT_REGION = "us-east-1"

_LINKS_AFTER_THE_PROFILE = ("ec2-credentials-file", "boto-config", "container-role", "iam-role")
_LONGEST_LIFE_S = 365 * 86_400
_CURE = "check them with `aws sts get-caller-identity`, or pass --anonymous for a public bucket"


@dataclass(frozen=True, slots=True)
class AwsProfile:
    # None means AWS.
    endpoint: Endpoint | None
    # The first guess for every bucket. Empty if it is for the instance to say.
    region: str
    tls: ssl.SSLContext | None
    form: HostForm

    def find_endpoint(self, bucket: str, region: str) -> Found[Endpoint]:
        """Where the bucket's keys start."""
        if self.endpoint is not None and self.form.addressing != "virtual":
            return Found(self.endpoint._replace(path=f"{self.endpoint.path}/{bucket}"))
        if bucket.endswith("--x-s3"):
            raise OriginRefusedError(
                f"{bucket} is a directory bucket (S3 Express), which the daemon cannot read: "
                "use a general purpose bucket"
            )
        return Found(bucket_endpoint(bucket, region, self.form))


def find_profile(settings: OriginSettings) -> Found[AwsProfile]:
    table, location = settings.table, locate(settings, "s3")
    endpoint, region, config = endpoint_at(location), location.region, AwsConfig(table.profile)
    if region and not REGION.fullmatch(region):
        raise StartupError(
            f"{shown(region)} is not a region: set --s3-region or AWS_REGION to one like eu-west-1"
        )
    style = table.addressing or config.get("addressing_style", settings.s3_addressing)
    if endpoint is None:
        switches = (
            config.is_on(f"use_{it}_endpoint") for it in ("fips", "dualstack", "accelerate")
        )
        form = HostForm(None, "path" if style == "path" else "virtual", *switches)
    else:
        form = HostForm(str(endpoint), "virtual" if style == "virtual" else "path")
        region = region or DEFAULT_REGION
    is_plain = endpoint is not None and endpoint.scheme == "http"
    return Found(AwsProfile(endpoint, region, None if is_plain else _tls(config), form))


def find_instance_region(settings: OriginSettings) -> Found[str]:
    """Empty if nothing says. A private subnet may reach S3 in no other region."""
    region = instance_region(AwsConfig(settings.table.profile)) or ""
    if partition_of(region):
        # The cache was tagged for the usual partition before the instance could be asked.
        raise StartupError(
            f"this instance is in {shown(region)}, outside AWS's usual partition: name the "
            f"buckets' region with {settings.table.source('region', '--s3-region or AWS_REGION')}"
        )
    return Found(region if REGION.fullmatch(region) else "")


def _tls(config: AwsConfig) -> ssl.SSLContext | None:
    if not (bundle := config.get("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE")):
        return None
    try:
        if os.path.isdir(bundle):
            return ssl.create_default_context(capath=bundle)
        return ssl.create_default_context(cafile=bundle)
    except OSError:
        raise StartupError(
            f"no certificate can be read from {shown(bundle)}: correct AWS_CA_BUNDLE, "
            "ca_bundle in the AWS config file, or REQUESTS_CA_BUNDLE"
        ) from None


def find_keys(settings: OriginSettings) -> Found[AwsKeys]:
    """Walk the whole chain anew, so that a rewritten file or a new login is noticed."""
    table = settings.table
    access_key, secret_key = os.getenv("AWS_ACCESS_KEY_ID"), os.getenv("AWS_SECRET_ACCESS_KEY")
    needs_chain = table.names_credentials or os.getenv("AWS_CREDENTIAL_EXPIRATION")
    if access_key and secret_key and not needs_chain:
        # The chain's first link, without the time and memory that loading the rest would take.
        token = os.getenv("AWS_SECURITY_TOKEN") or os.getenv("AWS_SESSION_TOKEN")
        return Found(_checked_keys(access_key, secret_key, token))
    try:
        return asyncio.run(_walk_chain(_session_of(settings), table))
    except CacheProxyError:
        raise
    except Exception as error:
        raise _explain(error, table) from None


def _session_of(settings: OriginSettings) -> Any:
    table, everywhere = settings.table, os.getenv("AWS_ENDPOINT_URL", "")
    # With a profile given, botocore passes over the keys and the role in the variables.
    session = new_session(profile=(table.profile or "default") if table.names_credentials else None)
    if is_own(everywhere, settings):
        # That variable would send the calls to STS and SSO to this daemon.
        session.set_config_variable("ignore_configured_endpoint_urls", True)
    if not table.names_credentials:
        return session
    if table.credentials_file is not None:
        session.set_config_variable("credentials_file", str(table.credentials_file))
        # A role or a login of the same name in the config would outrank the file.
        session.set_config_variable("config_file", os.devnull)
    if everywhere and not is_same_store(everywhere, str(endpoint_at(locate(settings, "s3")))):
        _hide_endpoint_variable(session)
    for link in _LINKS_AFTER_THE_PROFILE:
        session.get_component("credential_provider").remove(link)
    return session


def _hide_endpoint_variable(session: Any) -> None:
    """Find STS and SSO as if AWS_ENDPOINT_URL were unset, so that its store gets no token."""
    from botocore.configprovider import ConfiguredEndpointProvider

    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return
    session.set_config_variable("ignore_configured_endpoint_urls", True)
    create, others = session.create_client, {**os.environ, "AWS_ENDPOINT_URL": ""}

    def create_client(service_name: str, **options: Any) -> Any:
        configs = session.full_config, session.get_scoped_config()
        endpoint = ConfiguredEndpointProvider(*configs, service_name, others).provide()
        return create(service_name, **{"endpoint_url": endpoint, **options})

    session.create_client = create_client


def _checked_keys(access_key: str, secret_key: str, token: str | None) -> AwsKeys:
    # A secret that was put in a file often ends in a line break.
    keys = AwsKeys(access_key.strip(), secret_key.strip(), (token or "").strip() or None)
    if not f"{keys.access_key}{keys.secret_key}{keys.token}".isprintable():
        raise CredentialsError(f"the AWS credentials hold a control character: {_CURE}")
    return keys


async def _walk_chain(session: Any, table: BucketTable) -> Found[AwsKeys]:
    credentials = await session.get_credentials()
    if credentials is None and table.names_credentials:
        raise CredentialsError(
            f"the AWS profile {shown(session.profile)}, for {table.bucket}, has no credentials: "
            "give it keys, a role or a login. The daemon uses no others for that bucket"
        )
    if credentials is None:
        check_role_is_absent(AwsConfig(None))
        raise CredentialsError(
            "the daemon found no AWS credentials: give it AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, AWS_PROFILE or a role, or pass --anonymous for a public bucket"
        )
    if credentials.method == "assume-role" and "mfa_serial" in session.get_scoped_config():
        raise CredentialsError(
            "the AWS profile asks for an MFA code, which a daemon cannot prompt for: start it "
            "with the variables from `aws configure export-credentials --format env`"
        )
    frozen = await credentials.get_frozen_credentials()
    keys = _checked_keys(frozen.access_key, frozen.secret_key, frozen.token)
    if not hasattr(credentials, "refresh_needed"):
        return Found(keys)
    # botocore does not tell when they expire, only whether that is within a given time.
    return Found(
        keys, bisect_left(range(_LONGEST_LIFE_S), True, key=credentials.refresh_needed) - 1
    )


def _explain(error: Exception, table: BucketTable) -> CacheProxyError:
    """Repeat only the messages that cannot quote a secret."""
    from botocore import exceptions as known

    harmless = (
        known.ProfileNotFound,
        known.ConfigParseError,
        known.PartialCredentialsError,
        known.InvalidConfigError,
        known.MissingDependencyException,
    )
    is_outage = isinstance(error, known.ConnectionError | known.HTTPClientError)
    outage = OriginUnavailableError
    if isinstance(error, harmless):
        cause = shown(str(error))
    elif isinstance(error, known.SSOError | known.TokenRetrievalError):
        cause = "the SSO session has ended; run `aws sso login`"
    elif isinstance(error, known.CredentialRetrievalError):
        cause = f"their source, {error.kwargs['provider']}, failed"
        if error.kwargs["provider"] == "Ec2InstanceMetadata":
            check_role_is_absent(AwsConfig(table.profile))
        is_outage, outage = error.kwargs["provider"] == "container-role", MetadataOutageError
    elif isinstance(error, known.ClientError):
        code = error.response.get("Error", {}).get("Code") or ""
        cause = f"{error.operation_name} answers {shown(code)}"
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        is_outage = status >= 500 or "Throttl" in code
    elif isinstance(error, OSError) and error.filename:
        cause = f"{shown(str(error.filename))}: {error.strerror}"
    else:
        cause = type(error).__name__
    kind = outage if is_outage else CredentialsError
    whose = f"the AWS credentials for {table.bucket}" if table.bucket else "its AWS credentials"
    return kind(f"the daemon cannot load {whose} ({cause}): {_CURE}")
