"""Whose credentials a daemon uses, in words that can be shown and compared and hold no secret.

This tells what the environment selects, and asks no server. Everything here may block.
"""

import hashlib
import os
from collections.abc import Mapping

from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._protocol.access import ANONYMOUS, DEFAULT_IDENTITY

_MAX_FILE_BYTES = 2**20


def identity_of(
    settings: OriginSettings, store: str, environment: Mapping[str, str] = os.environ
) -> str:
    if settings.anonymous:
        return ANONYMOUS
    return _aws_identity(environment) if store == "s3" else _google_identity(environment)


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
