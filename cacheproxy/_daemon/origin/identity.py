"""Whose credentials a daemon uses, in words that can be shown and compared and hold no secret.

This tells what the environment selects, and asks no server. Everything here may block.
"""

import hashlib
import os
from collections.abc import Mapping

from cacheproxy._daemon.settings import BucketTable, OriginSettings
from cacheproxy._protocol.access import ANONYMOUS, DEFAULT_IDENTITY
from cacheproxy._protocol.aws_profiles import AwsProfiles
from cacheproxy._protocol.errors import StartupError
from cacheproxy._protocol.urls import shown

_MAX_FILE_BYTES = 2**20


def identity_of(
    settings: OriginSettings, store: str, environment: Mapping[str, str] = os.environ
) -> str:
    if settings.anonymous:
        return ANONYMOUS
    if settings.table.names_credentials:
        environment = _selecting(settings.table, environment)
    return _aws_identity(environment) if store == "s3" else _google_identity(environment)


def check_named_credentials(table: BucketTable) -> None:
    """Raises ``StartupError``. A mistyped profile would also lose its endpoint."""
    if table.credentials_file and not os.path.isfile(table.credentials_file):
        raise StartupError(
            f"{table.source('credentials-file')} is {shown(str(table.credentials_file))}, which "
            "is not a file: check the path"
        )
    if table.credentials_file and table.bucket.startswith("s3:"):
        name = table.profile or "default"
        alone = _selecting(table, {"AWS_CONFIG_FILE": os.devnull})
        if not AwsProfiles(alone).is_defined(name):
            raise StartupError(
                f"{table.source('credentials-file')} has no profile {shown(name)}: add it, or "
                "set profile to one that the file has"
            )
    elif table.profile and not AwsProfiles(os.environ).is_defined(table.profile):
        raise StartupError(
            f"{table.source('profile')} is {shown(table.profile)}, which the daemon's AWS config "
            "and credentials files do not have: check it with `aws configure list-profiles`"
        )


def _selecting(table: BucketTable, environment: Mapping[str, str]) -> dict[str, str]:
    """The environment in which the store's own clients would use the table's credentials."""
    own = {"AWS_ACCESS_KEY_ID": "", "AWS_ROLE_ARN": ""}
    if file := table.credentials_file:
        own["AWS_SHARED_CREDENTIALS_FILE"] = own["GOOGLE_APPLICATION_CREDENTIALS"] = str(file)
    return {**environment, **own, "AWS_DEFAULT_PROFILE": table.profile or "default"}


def _aws_identity(environment: Mapping[str, str]) -> str:
    """In the order of the credential chain."""
    if key := environment.get("AWS_ACCESS_KEY_ID", "").strip():
        return f"access key #{_fingerprint(os.fsencode(key))}"
    profile = environment.get("AWS_DEFAULT_PROFILE") or environment.get("AWS_PROFILE") or "default"
    if profile == "default" and (role := environment.get("AWS_ROLE_ARN")):
        return f"role #{_fingerprint(os.fsencode(role))}"
    file = os.path.expanduser(environment.get("AWS_SHARED_CREDENTIALS_FILE", ""))
    if os.path.isfile(file):
        return f"profile {profile!a} of {os.path.realpath(file)!a}"
    return DEFAULT_IDENTITY if profile == "default" else f"profile {profile!a}"


def _google_identity(environment: Mapping[str, str]) -> str:
    path = environment.get("GOOGLE_APPLICATION_CREDENTIALS")
    if not path:
        return DEFAULT_IDENTITY
    # By content: containers mount one key at different paths, and a path can be given a new key.
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return f"key file #{_fingerprint(file.read(_MAX_FILE_BYTES))}"
    except OSError:
        return "an unreadable key file"


def _fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]
