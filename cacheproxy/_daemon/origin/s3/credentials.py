"""The AWS profile, and aiobotocore's credential chain. It all blocks, and is for a ``Lookup``."""

import asyncio
import os
import re
import ssl
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from cacheproxy._daemon.origin.endpoints import Endpoint, aws_config, is_own, s3_endpoint
from cacheproxy._daemon.origin.lookup import Found
from cacheproxy._daemon.origin.s3.sdk import aws_endpoint, new_session
from cacheproxy._daemon.origin.s3.sigv4 import AwsKeys
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.errors import (
    CacheProxyError,
    CredentialsError,
    OriginRefusedError,
    OriginUnavailableError,
    StartupError,
)
from cacheproxy._protocol.urls import shown

REGION = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")

_LONGEST_LIFE_S = 365 * 86_400
_CURE = "check them with `aws sts get-caller-identity`, or pass --anonymous for a public bucket"


@dataclass(frozen=True, slots=True)
class AwsProfile:
    # None means AWS.
    endpoint: Endpoint | None
    # The first guess for every bucket.
    region: str
    tls: ssl.SSLContext | None
    fips: bool
    dualstack: bool

    def find_endpoint(self, bucket: str, region: str) -> Found[Endpoint]:
        """Where the bucket's keys start."""
        if self.endpoint is not None:
            return Found(self.endpoint._replace(path=f"{self.endpoint.path}/{bucket}"))
        if bucket.endswith("--x-s3"):
            raise OriginRefusedError(
                f"{bucket} is a directory bucket (S3 Express), which the daemon cannot read: "
                "use a general purpose bucket"
            )
        return Found(aws_endpoint(bucket, region, self.fips, self.dualstack))


def find_profile(settings: OriginSettings) -> Found[AwsProfile]:
    endpoint, config = s3_endpoint(settings), aws_config()

    def setting(name: str) -> str:
        return os.getenv(f"AWS_{name.upper()}") or str(config.get(name, ""))

    region = settings.s3_region or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    region = region or setting("region") or "us-east-1"
    ca_bundle = setting("ca_bundle")
    fips = setting("use_fips_endpoint").lower() == "true"
    dualstack = setting("use_dualstack_endpoint").lower() == "true"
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
    return Found(AwsProfile(endpoint, region, tls, fips, dualstack))


def find_keys(settings: OriginSettings) -> Found[AwsKeys]:
    """Walk the whole chain anew, so that a rewritten file or a new login is noticed."""
    access_key, secret_key = os.getenv("AWS_ACCESS_KEY_ID"), os.getenv("AWS_SECRET_ACCESS_KEY")
    if access_key and secret_key and not os.getenv("AWS_CREDENTIAL_EXPIRATION"):
        # The chain's first link, without the time and memory that loading the rest would take.
        token = os.getenv("AWS_SECURITY_TOKEN") or os.getenv("AWS_SESSION_TOKEN")
        return Found(_checked_keys(access_key, secret_key, token))
    try:
        session = new_session()
        if is_own(os.getenv("AWS_ENDPOINT_URL", ""), settings):
            # That variable would send the calls to STS and SSO to this daemon.
            session.set_config_variable("ignore_configured_endpoint_urls", True)
        return asyncio.run(_walk_chain(session))
    except CacheProxyError:
        raise
    except Exception as error:
        raise _explain(error) from None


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
    if not hasattr(credentials, "refresh_needed"):
        return Found(keys)
    # botocore does not tell when they expire, only whether that is within a given time.
    return Found(
        keys, bisect_left(range(_LONGEST_LIFE_S), True, key=credentials.refresh_needed) - 1
    )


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
