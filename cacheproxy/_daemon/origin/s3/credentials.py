"""The AWS profile, the host names of regions, and aiobotocore's credential chain.

Everything here but ``AwsProfile.endpoint_for`` blocks, and is meant for a ``Lookup``. No S3 client
is made, since its model of the service would stay in memory for nothing.
"""

import asyncio
import logging
import os
import re
import ssl
import time
from dataclasses import dataclass
from typing import Any

from cacheproxy._daemon.origin.endpoints import Endpoint, aws_config, is_own, s3_endpoint
from cacheproxy._daemon.origin.lookup import Found
from cacheproxy._daemon.origin.s3.sigv4 import AwsKeys
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.errors import (
    CacheProxyError,
    CredentialsError,
    OriginUnavailableError,
    StartupError,
)
from cacheproxy._protocol.urls import shown

REGION = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")

# A name with a dot would not match the certificate of *.s3.REGION.amazonaws.com.
_HOST_LABEL = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_CURE = "check them with `aws sts get-caller-identity`, or pass --anonymous for a public bucket"


@dataclass(frozen=True, slots=True)
class AwsProfile:
    # None means AWS.
    endpoint: Endpoint | None
    # The first guess for every bucket.
    region: str
    tls: ssl.SSLContext | None
    # "s3", or its FIPS or dual-stack form.
    service_label: str
    domain: str

    def endpoint_for(self, bucket: str, region: str) -> Endpoint:
        """Where the bucket's keys start."""
        if self.endpoint is not None:
            return self.endpoint._replace(path=f"{self.endpoint.path}/{bucket}")
        host = f"{self.service_label}.{region}.{self.domain}"
        if _HOST_LABEL.fullmatch(bucket):
            return Endpoint("https", f"{bucket}.{host}")
        return Endpoint("https", host, f"/{bucket}")


def find_profile(settings: OriginSettings) -> Found[AwsProfile]:
    endpoint = s3_endpoint(settings)
    config, _ = aws_config()

    def setting(name: str) -> str:
        return os.getenv(f"AWS_{name.upper()}") or str(config.get(name, ""))

    region = settings.s3_region or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    region = region or setting("region") or "us-east-1"
    ca_bundle = setting("ca_bundle")
    label = "s3-fips" if setting("use_fips_endpoint").lower() == "true" else "s3"
    label += ".dualstack" if setting("use_dualstack_endpoint").lower() == "true" else ""
    if not REGION.fullmatch(region):
        raise StartupError(
            f"{shown(region)} is not a region: set --s3-region or AWS_REGION to one like eu-west-1"
        )
    try:
        tls = ssl.create_default_context(cafile=ca_bundle) if ca_bundle else None
    except OSError:
        raise StartupError(
            f"no certificate can be read from {shown(ca_bundle)}: correct AWS_CA_BUNDLE, "
            "or ca_bundle in the AWS config file"
        ) from None
    return Found(AwsProfile(endpoint, region, tls, label, "" if endpoint else _domain_of(region)))


def find_keys(settings: OriginSettings) -> Found[AwsKeys]:
    """Walk the whole chain anew, so that a rewritten file or a new login is noticed."""
    access_key, secret_key = os.getenv("AWS_ACCESS_KEY_ID"), os.getenv("AWS_SECRET_ACCESS_KEY")
    if access_key and secret_key and not os.getenv("AWS_CREDENTIAL_EXPIRATION"):
        # The chain's first link, without the time and memory that loading the rest would take.
        token = os.getenv("AWS_SECURITY_TOKEN") or os.getenv("AWS_SESSION_TOKEN")
        return Found(_checked_keys(access_key, secret_key, token))

    from aiobotocore.session import AioSession

    # They log tracebacks as warnings, and whole answers, keys included, for debugging.
    for library in ("botocore", "aiobotocore"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        session = AioSession()
        if is_own(os.getenv("AWS_ENDPOINT_URL", ""), settings):
            # That variable would send the calls to STS and SSO to this daemon.
            session.set_config_variable("ignore_configured_endpoint_urls", True)
        return asyncio.run(_walk_chain(session))
    except CacheProxyError:
        raise
    except Exception as error:
        raise _explain(error) from None


def _domain_of(region: str) -> str:
    """Credentials hold in one partition, so a bucket's own region never changes this."""
    from botocore.loaders import Loader

    partitions = Loader().load_data("partitions")["partitions"]
    domains = (p["outputs"]["dnsSuffix"] for p in partitions if re.match(p["regionRegex"], region))
    return str(next(domains, "amazonaws.com"))


def _checked_keys(access_key: str, secret_key: str, token: str | None) -> AwsKeys:
    # A secret that was put in a file often ends in a line break.
    keys = AwsKeys(access_key.strip(), secret_key.strip(), (token or "").strip() or None)
    if not f"{keys.access_key}{keys.secret_key}{keys.token}".isprintable():
        raise CredentialsError(f"the AWS credentials hold a control character: {_CURE}")
    return keys


async def _walk_chain(session: Any) -> Found[AwsKeys]:
    credentials = await session.get_credentials()
    if credentials is None:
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
    # botocore has no public way to tell when credentials expire.
    expiry = getattr(credentials, "_expiry_time", None)
    return Found(keys) if expiry is None else Found(keys, expiry.timestamp() - time.time())


def _explain(error: Exception) -> CacheProxyError:
    """Repeat only the messages that cannot quote a secret."""
    from botocore import exceptions as known

    harmless = (
        known.ProfileNotFound,
        known.ConfigParseError,
        known.PartialCredentialsError,
        known.InvalidConfigError,
    )
    is_outage = isinstance(error, known.ConnectionError | known.HTTPClientError)
    if isinstance(error, harmless):
        cause = shown(str(error))
    elif isinstance(error, known.SSOError | known.TokenRetrievalError):
        cause = "the SSO session has ended; run `aws sso login`"
    elif isinstance(error, known.CredentialRetrievalError):
        cause = f"their source, {error.kwargs['provider']}, failed"
        is_outage = error.kwargs["provider"] == "container-role"
    elif isinstance(error, known.ClientError):
        code = error.response.get("Error", {}).get("Code") or ""
        cause = f"{error.operation_name} answers {shown(code)}"
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        is_outage = status >= 500 or "Throttl" in code
    elif isinstance(error, OSError) and error.filename:
        cause = f"{shown(str(error.filename))}: {error.strerror}"
    else:
        cause = type(error).__name__
    kind = OriginUnavailableError if is_outage else CredentialsError
    return kind(f"the daemon cannot load its AWS credentials ({cause}): {_CURE}")
