"""What a caller asks of a daemon, and how a running one differs from it."""

import argparse
import difflib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from cacheproxy._client.address import URL_VARIABLE, find_address
from cacheproxy._daemon.config import values
from cacheproxy._daemon.config.sources import load_settings
from cacheproxy._daemon.config.table import SETTINGS, Settings
from cacheproxy._daemon.origin.endpoints import locate
from cacheproxy._daemon.origin.identity import identity_of
from cacheproxy._daemon.origin.registry import endpoint_of
from cacheproxy._daemon.settings import OriginSettings
from cacheproxy._launch.environment import marked_urls, without_ours
from cacheproxy._launch.running import Running
from cacheproxy._protocol.access import ANONYMOUS, DEFAULT_ENDPOINTS, DEFAULT_IDENTITY, access_of
from cacheproxy._protocol.errors import InvalidRequestError

_STORE_NAMES = {"s3": "S3", "gs": "GCS"}
_COMPARED = {"listen", "s3-endpoint", "gcs-endpoint", "anonymous", "allow", "allow-write"}
# The other keys of a table are compared as its origin and identity.
_COMPARED_KEYS = ("region", "addressing", "requester_pays", "billing_project")


class Difference(NamedTuple):
    subject: str
    running: str
    asked: str

    def __str__(self) -> str:
        return f"its {self.subject} is {self.running}, not {self.asked}"


class RequestedSettings:
    """The flags of ``cacheproxy serve``, with the variables and the file behind them."""

    def __init__(
        self, url: str | None, flags: argparse.Namespace, environment: Mapping[str, str]
    ) -> None:
        self._flags = flags
        self.environment = without_ours(environment)
        self._marked_urls = marked_urls(environment)
        self.settings: Settings = load_settings(flags, self.environment)
        self._usual = Settings(service=self.settings.service)
        if url is not None and flags.listen is not None:
            raise InvalidRequestError("the daemon's address is given twice: leave out --listen")
        self._is_named = url is not None or (
            flags.listen is None and bool(environment.get(URL_VARIABLE, "").strip())
        )
        own = url if self._is_named else _url_of(self.settings)
        # None if the system is to pick the port, so that no running daemon can be meant.
        self.url = (
            None if own and not self._is_named and own.endswith(":0") else str(find_address(own))
        )

    @property
    def wants_signing(self) -> bool:
        return self._flags.anonymous is False

    def find_daemon(self) -> Running | None:
        return None if self.url is None else Running.find(self.url, self.settings.token)

    def serve_arguments(self) -> list[str]:
        """The flags of a daemon that has these settings."""
        arguments = [] if self._flags.config is None else [f"--config={self._flags.config}"]
        for name, setting in SETTINGS.items():
            value = getattr(self._flags, name)
            if isinstance(value, bool):
                arguments.append(setting.flag if value else f"--no-{name}")
            elif value is not None:
                items = value if isinstance(value, list) else [value]
                arguments += [f"{setting.flag}={item}" for item in items]
        if self._is_named and self.url != _url_of(self.settings):
            arguments.append(f"--listen={str(self.url).replace('https://', '', 1)}")
        if self.url != _url_of(self._usual) and not str(self.url).startswith("unix:"):
            # The usual ports belong to the daemon at the usual address.
            for name, field in (("s3-listen", "s3_listen"), ("gcs-listen", "gcs_listen")):
                is_usual = getattr(self.settings, field) == getattr(self._usual, field)
                if is_usual and getattr(self._flags, name) is None:
                    arguments.append(f"--{name}=127.0.0.1:0")
        return arguments

    def origin(self, daemon: Running | None, name: str = "s3") -> OriginSettings:
        """Those of a store or a bucket's URL, which pass over variables that point at a daemon."""
        service = self.settings.service
        ports = [urlsplit(url).port or 0 for url in self._fronts(daemon)]
        origins = service.with_own_ports((*service.origin.own_ports, *ports)).origins()
        return origins.get(name) or origins[name[:2]]

    def endpoint(self, name: str, daemon: Running | None) -> str | None:
        """The origin that was asked for, if any was."""
        origin, store = self.origin(daemon, name), name[:2]
        if origin.table.endpoint or (origin.s3_endpoint if store == "s3" else origin.gcs_endpoint):
            return endpoint_of(origin, store)
        inherited = endpoint_of(origin, store)
        return None if inherited in (DEFAULT_ENDPOINTS[store], *self._fronts(daemon)) else inherited

    def _fronts(self, daemon: Running | None) -> list[str]:
        current = [] if daemon is None else [daemon.front("s3"), daemon.front("gcs")]
        return [url for url in (*current, *self._marked_urls) if url]

    def differences(self, daemon: Running, *, strict: bool) -> list[Difference]:
        """Unless ``strict``, whatever is left unsaid is the daemon's to choose."""
        found = [*self._origin_differences(daemon, strict=strict)]
        for subject, running, asked, nothing in (
            ("--allow-write", daemon.writable, self.settings.service.allow_write, "nothing"),
            ("--allow", daemon.readable, self.settings.service.allow, "everything"),
        ):
            if (asked or strict) and _widest(asked) != _widest(running):
                shown = (", ".join(map(repr, rules)) or nothing for rules in (running, asked))
                found.append(Difference(subject, *shown))
        return found

    def _origin_differences(self, daemon: Running, *, strict: bool) -> Iterator[Difference]:
        buckets = {*self.settings.service.buckets, *(daemon.buckets if strict else ())}
        for name in (*_STORE_NAMES, *sorted(buckets)):
            origin, store = self.origin(daemon, name), name[:2]
            title = _STORE_NAMES.get(name, name)
            said, running = self.endpoint(name, daemon), daemon.origin(name)
            asked = said or DEFAULT_ENDPOINTS[store]
            if asked != running and (strict or said):
                yield Difference(f"{title} origin", running, asked)

            asked, running = identity_of(origin, store, self.environment), daemon.identity(name)
            # Credentials that lie about in the environment do not ask a daemon to stop being
            # anonymous: it can do nothing that they could not.
            is_said = self.wants_signing if running == ANONYMOUS else asked != DEFAULT_IDENTITY
            if asked != running and (strict or is_said or origin.table.names_credentials):
                yield Difference(f"{title} identity", running, asked)

            access = access_of(daemon.status, name)
            ours = {key: getattr(origin.table, key) for key in _COMPARED_KEYS}
            if access["endpoint"] == DEFAULT_ENDPOINTS["s3"]:
                ours["partition"] = locate(origin, store).partition or None
            its = {**access.get("table", {}), "partition": access.get("partition")}
            for key, value in ours.items():
                if value != its.get(key) and (strict or value is not None):
                    shown = (
                        "unset" if it is None else json.dumps(it) for it in (its.get(key), value)
                    )
                    yield Difference(f"{title} {key.replace('_', '-')}", *shown)

    def unchecked_flags(self) -> list[str]:
        """The flags given that only a new daemon would obey."""
        given = (name for name in SETTINGS if getattr(self._flags, name) is not None)
        return [f"--{name}" for name in given if name not in _COMPARED]


def flags_from_keywords(keywords: Mapping[str, object]) -> argparse.Namespace:
    """What the parser would make of the flags that these keyword arguments stand for."""
    flags: dict[str, object] = dict.fromkeys(("config", *SETTINGS))
    for keyword, value in keywords.items():
        name = keyword.replace("_", "-")
        if name not in flags:
            near = difflib.get_close_matches(name, flags, 1)
            cure = f"did you mean {near[0].replace('-', '_')}?" if near else "see `serve --help`"
            raise InvalidRequestError(f"{keyword} is not a setting of cacheproxy: {cure}")
        if value is not None:
            flags[name] = _flag_value(name, value)
    return argparse.Namespace(**flags)


def _flag_value(name: str, value: object) -> object:
    kind = SETTINGS[name].kind if name in SETTINGS else values.FILE
    is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    if kind.separator is not None:
        items = [*map(_text, value if is_many and isinstance(value, Iterable) else [value])]
        if not items and name == "allow":
            raise InvalidRequestError("allow is empty: list some prefixes, or leave it out")
        return items or None
    if kind is values.PEERS and is_many and isinstance(value, Iterable):
        return ",".join(map(str, value))
    if is_many:
        raise InvalidRequestError(f"{name.replace('-', '_')} is a list: give one value")
    if kind is values.SWITCH:
        if not isinstance(value, bool):
            raise InvalidRequestError(f"{name.replace('-', '_')} is a switch: give True or False")
        return value
    return _text(value)


def _text(value: object) -> str:
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def _url_of(settings: Settings) -> str:
    """Where a client on this machine finds a daemon with these settings."""
    listen = settings.listen
    if isinstance(listen, Path):
        return f"unix://{listen}"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host)
    return f"{'https' if settings.tls_cert else 'http'}://{listen._replace(host=host)}"


def _widest(prefixes: Iterable[str]) -> set[str]:
    """The same rules without those that another covers."""
    rules = set(prefixes)
    return {rule for rule in rules if not any(map(rule.startswith, rules - {rule}))}
