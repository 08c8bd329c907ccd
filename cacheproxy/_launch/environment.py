"""The variables that point S3 and GCS clients at a daemon."""

import os
import re
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from urllib.parse import urlsplit

from cacheproxy._client.address import URL_VARIABLE
from cacheproxy._client.tokens import find_token
from cacheproxy._launch.profiles import ProfileStores
from cacheproxy._launch.running import Running
from cacheproxy._launch.startup import sitecustomize
from cacheproxy._protocol.access import DEFAULT_IDENTITY
from cacheproxy._protocol.aws_profiles import (
    CONFIG_VARIABLE,
    ENDPOINT_VARIABLES,
    IGNORE_VARIABLE,
    ORIGINAL_CONFIG_VARIABLE,
    config_path,
    names_a_copy,
)
from cacheproxy._protocol.endpoints import is_same_store, shown_endpoint
from cacheproxy._protocol.errors import ConflictError
from cacheproxy._protocol.urls import shown

# None removes the variable.
Variables = dict[str, str | None]

# Says which daemon the variables are for, so that they are never taken for the name of an origin.
_MARK = "CACHEPROXY_POINTED_AT"
# Says that the user's own variables, which ours have replaced, outranked the AWS profiles.
_OUTRANKED = "CACHEPROXY_AWS_PROFILES_OUTRANKED"
_ORIGINS = (*ENDPOINT_VARIABLES, "STORAGE_EMULATOR_HOST")
# S3 clients will not send a request unsigned, though the daemon signs with its own credentials.
_PLACEHOLDER = "cacheproxy"
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_CREDENTIAL_SOURCES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_PROFILE",
    "AWS_DEFAULT_PROFILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


@dataclass
class Redirection:
    """What to change in an environment. Doing so twice changes nothing more."""

    variables: Variables = field(default_factory=dict)
    # About the clients that the variables do not bring to the daemon.
    warnings: list[str] = field(default_factory=list)
    # The copy of the AWS config, if one was needed.
    config_copy: Path | None = None


def redirect_clients(
    daemon: Running,
    environment: Mapping[str, str],
    *,
    all_of_aws: bool | None = None,
    is_temporary: bool = False,
) -> Redirection:
    """If it ``is_temporary``, the caller removes the copy of the AWS config.

    ``all_of_aws`` also sets ``AWS_ENDPOINT_URL``, which sends STS, SQS and the rest here too. If
    it is None, s3torchconnector, which reads nothing else, is redirected through ``PYTHONPATH``.
    """
    s3, gcs = daemon.front("s3"), daemon.front("gcs")
    redirection = Redirection()
    if s3 is not None:
        redirection = _redirect_s3(daemon, s3, environment, all_of_aws, is_temporary)
    redirection.warnings += _gaps(daemon)
    variables = redirection.variables = {
        URL_VARIABLE: daemon.url,
        _MARK: _mark_of(daemon),
        **redirection.variables,
    }
    if daemon.token is not None:
        variables["CACHEPROXY_TOKEN"] = daemon.token
    if gcs is not None:
        for name in ("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT", "GOOGLE_BASE_URL"):
            variables[name] = gcs
        # Without a token of some kind, obstore asks Google for one before each write.
        variables["GOOGLE_BEARER_TOKEN"] = _secret(daemon)
        variables["GOOGLE_SKIP_SIGNATURE"] = "false" if daemon.needs_token else "true"
        if gcs.startswith("http://"):
            variables["GOOGLE_ALLOW_HTTP"] = "true"
        else:
            # With it on, gcsfs asks an https endpoint over gRPC, which the daemon does not speak.
            variables["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
        if daemon.origin("gs") in _endpoints(environment, "STORAGE_EMULATOR_HOST"):
            variables["CACHEPROXY_GCS_ENDPOINT"] = daemon.origin("gs")
    hosts = [urlsplit(url).hostname for url in (daemon.url, s3, gcs) if url and url[:4] == "http"]
    if hosts:
        # Some clients read one spelling, and some the other.
        variables["NO_PROXY"] = variables["no_proxy"] = _no_proxy(environment, hosts)
    return redirection


def for_torchrun(environment: Mapping[str, str]) -> Variables:
    """Those that have a torchrun worker tell the daemon of the other nodes."""
    return {"PYTHONPATH": _python_path(environment), sitecustomize.FINDS_PEERS: "1"}


def _redirect_s3(
    daemon: Running,
    front: str,
    environment: Mapping[str, str],
    all_of_aws: bool | None,
    is_temporary: bool,
) -> Redirection:
    """By the variable, unless that would also take a profile of another store to the daemon."""
    # We turn a "true" off, after which the profiles' endpoints would count.
    is_ignored = environment.get(IGNORE_VARIABLE, "").lower() == "true"
    heeding = {IGNORE_VARIABLE: "false"} if is_ignored else {}
    stores = ProfileStores({**environment, **heeding}, daemon.origin("s3"), front)
    is_outranked = is_ignored or _outranks_profiles(environment)
    if is_outranked or not stores.elsewhere:
        redirection = _by_variable(daemon, front, environment, all_of_aws)
        if stores.elsewhere:
            redirection.variables[_OUTRANKED] = "true"
    elif all_of_aws:
        raise ConflictError(
            f"--all-of-aws would send the AWS profile {shown(stores.elsewhere[0])}, "
            f"which names another store, to {daemon.origin('s3')}: leave the flag out, or set "
            f"{CONFIG_VARIABLE} to a config without that profile"
        )
    else:
        redirection = _by_config(daemon, stores, environment, is_temporary)
    redirection.variables |= {"S3_ENDPOINT": front, **heeding}
    if front.startswith("http://"):
        redirection.variables["AWS_ALLOW_HTTP"] = "true"
    return redirection


def _by_variable(
    daemon: Running, front: str, environment: Mapping[str, str], all_of_aws: bool | None
) -> Redirection:
    origin, own = daemon.origin("s3"), without_ours(environment)
    variables: Variables = {"AWS_ENDPOINT_URL_S3": front, **_s3_keys(daemon, environment)}
    if all_of_aws:
        variables["AWS_ENDPOINT_URL"] = front
    elif all_of_aws is None and PathFinder.find_spec("s3torchconnector"):
        variables["PYTHONPATH"] = _python_path(environment)
    if origin in _endpoints(environment, *ENDPOINT_VARIABLES):
        # We overwrite the name of the origin, which the next daemon must still know.
        variables["CACHEPROXY_S3_ENDPOINT"] = origin
    if names_a_copy(environment):
        variables[CONFIG_VARIABLE] = own[CONFIG_VARIABLE]
    name = next(filter(own.get, ENDPOINT_VARIABLES), None)
    if name is None or any(is_same_store(own[name], url) for url in (origin, front)):
        return Redirection(variables)
    warning = f"{name} is {shown_endpoint(own[name])}, but S3 clients will now reach {origin}"
    return Redirection(variables, [warning])


def _by_config(
    daemon: Running, stores: ProfileStores, environment: Mapping[str, str], is_temporary: bool
) -> Redirection:
    copy = stores.redirect(is_temporary=is_temporary)
    stale = (*ENDPOINT_VARIABLES, _OUTRANKED)
    variables: Variables = {name: None for name in stale if name in environment}
    variables[CONFIG_VARIABLE] = str(copy)
    variables[ORIGINAL_CONFIG_VARIABLE] = os.path.abspath(config_path(environment))
    if stores.redirects_chosen:
        variables |= _s3_keys(daemon, environment)
    warning = (
        f"these AWS profiles go to their own store, uncached: {stores.uncached()}. "
        "AWS_ENDPOINT_URL_S3 would outrank them and is not set, so clients that take no endpoint "
        "from a profile, such as obstore, go past the daemon too unless they are given $S3_ENDPOINT"
    )
    return Redirection(variables, [warning], copy)


def _outranks_profiles(environment: Mapping[str, str]) -> bool:
    """Whether the profiles' endpoints would count for nothing without us as well."""
    was_noted = _OUTRANKED in environment and "AWS_ENDPOINT_URL_S3" in environment
    return was_noted or any(map(without_ours(environment).get, ENDPOINT_VARIABLES))


def _gaps(daemon: Running) -> list[str]:
    warnings = [
        f"the daemon has no {name} port within reach (--{front}-listen), so {name} clients will "
        "go past it"
        for front, name in (("s3", "S3"), ("gcs", "GCS"))
        if daemon.front(front) is None
    ]
    if daemon.needs_token and daemon.front("gcs"):
        warnings.append("GCS clients other than obstore must be given the daemon's token in code")
    return warnings


def apply(variables: Variables, environment: MutableMapping[str, str]) -> None:
    for name, value in variables.items():
        if value is None:
            environment.pop(name, None)
        else:
            environment[name] = value


def is_applied(daemon: Running, environment: Mapping[str, str]) -> bool:
    """Whether ``environment`` comes from ``run``, ``env`` or ``start`` with this daemon."""
    return environment.get(_MARK) == _mark_of(daemon)


def marked_urls(environment: Mapping[str, str]) -> list[str]:
    """The ports of the daemon, perhaps long gone, at which ``environment`` was pointed."""
    return re.findall(r",(https?://[\w.:\[\]-]+:[0-9]{1,5})(?=,|$)", environment.get(_MARK, ""))


def without_ours(environment: Mapping[str, str]) -> dict[str, str]:
    """Without the endpoints, keys and config that we set, which no daemon may take for its own."""
    has_placeholders = environment.get("AWS_ACCESS_KEY_ID") == _PLACEHOLDER
    urls = marked_urls(environment)
    own = {
        name: value
        for name, value in environment.items()
        if not (has_placeholders and name in _KEYS) and not (name in _ORIGINS and value in urls)
    }
    if names_a_copy(environment):
        own[CONFIG_VARIABLE] = config_path(environment)
    return own


def _mark_of(daemon: Running) -> str:
    return ",".join(filter(None, (daemon.instance, daemon.front("s3"), daemon.front("gcs"))))


def _s3_keys(daemon: Running, environment: Mapping[str, str]) -> Variables:
    """Real credentials are left alone if they can be: the command may need them elsewhere."""
    finds_some = daemon.identity("s3") == DEFAULT_IDENTITY or _has_credentials(environment)
    if finds_some and not daemon.needs_token:
        return {}
    stale = {
        name: None for name in ("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN") if name in environment
    }
    return {"AWS_ACCESS_KEY_ID": _PLACEHOLDER, "AWS_SECRET_ACCESS_KEY": _secret(daemon), **stale}


def _secret(daemon: Running) -> str | None:
    return find_token(daemon.token) if daemon.needs_token else _PLACEHOLDER


def _has_credentials(environment: Mapping[str, str]) -> bool:
    file = environment.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    own = without_ours(environment)
    return any(map(own.get, _CREDENTIAL_SOURCES)) or os.path.isfile(os.path.expanduser(file))


def _endpoints(environment: Mapping[str, str], *names: str) -> list[str]:
    texts = (environment.get(name, "").strip().rstrip("/") for name in names)
    return [text if "://" in text else f"http://{text}" for text in texts]


def _python_path(environment: Mapping[str, str]) -> str:
    # An empty entry means the current folder, so none may be added.
    own = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    return os.pathsep.join(dict.fromkeys([sitecustomize.FOLDER, *own]))


def _no_proxy(environment: Mapping[str, str], hosts: list[str | None]) -> str:
    listed = f"{environment.get('NO_PROXY', '')},{environment.get('no_proxy', '')}"
    entries = dict.fromkeys(filter(None, [*re.split(r"[,\s]+", listed), *hosts]))
    # A star means every host only when it stands alone.
    return "*" if "*" in entries else ",".join(entries)
