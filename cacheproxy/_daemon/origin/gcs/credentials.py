"""Google's application default credentials. Everything here blocks, and is meant for a ``Lookup``.

The file is read here, since gcloud-aio takes one that it cannot parse for no file, and would go
on as the VM's identity.
"""

import asyncio
import io
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from cacheproxy._daemon.origin.instance import MetadataServer, is_outage
from cacheproxy._daemon.origin.lookup import Found
from cacheproxy._protocol.errors import CredentialsError, OriginUnavailableError
from cacheproxy._protocol.urls import shown

_REQUIRED_FIELDS = {
    "service_account": ("client_email", "private_key"),
    "authorized_user": ("client_id", "client_secret", "refresh_token"),
    "impersonated_service_account": ("service_account_impersonation_url", "source_credentials"),
    "external_account": ("audience", "credential_source", "subject_token_type", "token_url"),
}
_MAX_FILE_BYTES = 2**20
_TIMEOUT_S = 10
_METADATA_HOST = "metadata.google.internal"
_METADATA_TIMEOUT_S = 5
# gcloud-aio asks for an impersonated token of an hour, but reports the life of the source's.
_MAX_LIFETIME_S = 3600
_CURE = (
    "run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS to a key "
    "file, or pass --anonymous for a public bucket"
)


@dataclass(frozen=True, slots=True)
class GoogleToken:
    value: str = field(repr=False)


def named_file(own_file: Path | None) -> str | None:
    """``own_file`` is that of a bucket's table."""
    return str(own_file) if own_file else os.getenv("GOOGLE_APPLICATION_CREDENTIALS")


def find_token(own_file: Path | None = None) -> Found[GoogleToken]:
    """Look anew each time, so that a rewritten file or a new login is noticed."""
    folder = os.getenv("CLOUDSDK_CONFIG") or "~/.config/gcloud"
    named = named_file(own_file)
    path = os.path.expanduser(named or f"{folder}/application_default_credentials.json")
    if named or os.path.exists(path):
        value, lifetime_s = asyncio.run(_exchange(_read_file(path), path))
    else:
        value, lifetime_s = _ask_metadata_server()
    if not (value and value.isascii() and value.isprintable()):
        raise CredentialsError(f"the daemon was given a malformed Google token: {_CURE}")
    return Found(GoogleToken(value), min(lifetime_s, _MAX_LIFETIME_S))


def _unusable(path: str, cause: str) -> CredentialsError:
    return CredentialsError(f"the Google credentials file {shown(path)} {cause}: {_CURE}")


def _read_file(path: str) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            # From bytes, json copes with a byte order mark and with UTF-16.
            fields = json.loads(file.read(_MAX_FILE_BYTES))
    except OSError as error:
        raise _unusable(path, f"cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError):
        raise _unusable(path, "is not JSON") from None
    if not isinstance(fields, dict) or str(fields.get("type")) not in _REQUIRED_FIELDS:
        raise _unusable(path, f"has no type among {', '.join(_REQUIRED_FIELDS)}")
    if missing := [name for name in _REQUIRED_FIELDS[fields["type"]] if not fields.get(name)]:
        raise _unusable(path, f"lacks {', '.join(missing)}")
    if feature := _unsupported_feature(fields):
        raise _unusable(path, f"uses {feature}, which is not supported")
    return fields


def _unsupported_feature(fields: dict[str, Any]) -> str | None:
    if fields["type"] == "impersonated_service_account":
        source = fields["source_credentials"]
        if not isinstance(source, dict) or source.get("type") != "authorized_user":
            return "impersonation by anything but a user's login"
        if fields.get("delegates"):
            return "a chain of delegates"
    if fields["type"] == "external_account":
        source = fields["credential_source"]
        is_plain = isinstance(source, dict) and ("file" in source or "url" in source)
        if not is_plain or str(source.get("environment_id")).startswith("aws"):
            return "federation with AWS, an executable or a certificate"
        form = source.get("format")
        if "file" in source and isinstance(form, dict) and form.get("type") == "json":
            return "a subject token in a JSON file"
    return None


async def _exchange(fields: dict[str, Any], path: str) -> tuple[str, float]:
    from gcloud.aio.auth import Token
    from gcloud.aio.storage import SCOPES

    async with aiohttp.ClientSession(trust_env=True, middlewares=[_stop_at_redirect]) as session:
        try:
            source = Token(io.StringIO(json.dumps(fields)), session, SCOPES)
            # One try: its get() would retry a revoked key for a minute.
            token = await source.refresh(timeout=_TIMEOUT_S)
            return token.value, float(token.expires_in)
        except aiohttp.ClientResponseError as error:
            if 300 <= error.status < 400:
                raise _unusable(path, "names a token service that redirects") from None
            if is_outage(error.status):
                raise _outage(f"answers {error.status}") from None
            raise _unusable(path, f"is refused by the token service ({error.status})") from None
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, TimeoutError):
            raise _outage("cannot be reached") from None
        except Exception as error:
            raise _unusable(path, f"gives no token ({type(error).__name__})") from None


async def _stop_at_redirect(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A secret goes only to the address that the file names."""
    response = await send(request)
    if 300 <= response.status < 400:
        response.close()
        raise aiohttp.ClientResponseError(response.request_info, (), status=response.status)
    return response


def _ask_metadata_server() -> tuple[str, float]:
    """Without loading gcloud-aio's cryptography."""
    none_found = CredentialsError(f"the daemon found no Google credentials: {_CURE}")
    if os.getenv("NO_GCE_CHECK", "").lower() == "true":
        raise none_found
    host = os.getenv("GCE_METADATA_HOST")
    url, vendor = f"http://{host or _METADATA_HOST}", None if host else "Google"
    text = MetadataServer(url, vendor, _METADATA_TIMEOUT_S).ask(
        "GET",
        "/computeMetadata/v1/instance/service-accounts/default/token",
        {"Metadata-Flavor": "Google"},
    )
    try:
        token = json.loads(text or "")
        return str(token["access_token"]), float(token["expires_in"])
    except (ValueError, KeyError, TypeError):
        raise none_found from None


def _outage(cause: str) -> OriginUnavailableError:
    return OriginUnavailableError(
        f"the daemon has no Google token, since the token service {cause}: check the network, "
        "and try again"
    )
