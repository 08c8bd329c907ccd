"""Settings from flags, then ``CACHEPROXY_*`` variables, then a TOML file."""

import argparse
import difflib
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from cacheproxy._daemon.config import machine, values
from cacheproxy._daemon.config.buckets import BUCKET_KEYS, bucket_name, bucket_settings
from cacheproxy._daemon.config.table import SECTIONS, SETTINGS, VARIABLE_PREFIX, Setting, Settings
from cacheproxy._daemon.settings import OriginSettings, ServiceSettings
from cacheproxy._protocol.errors import InvalidRequestError
from cacheproxy._protocol.urls import shown

CONFIG_VARIABLE = "CACHEPROXY_CONFIG"

_PASSWORD = re.compile(r"[^/]*@")
# Clients and Kubernetes set CACHEPROXY_* variables too, so only a near miss is taken for a typo.
_TYPO_LIKENESS = 0.85
# The index has a byte for a block's disk.
_MOST_CACHE_DIRS = 256
_FOR_PEERS = values.Address("0.0.0.0", 8470)
_EXAMPLE_TABLE = '[buckets."s3://bucket"]'


class _Given(NamedTuple):
    """A value as the user wrote it."""

    source: str
    texts: list[str]
    # What a relative path starts from.
    base: Path = Path()


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each flag is also a variable (--cache-size is CACHEPROXY_CACHE_SIZE) and a key of the "
        "--config file. Flags win, then variables."
    )
    parser.usage = "%(prog)s [options]"
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    for title, section in SECTIONS.items():
        group = parser.add_argument_group(title.lower())
        for setting in section:
            options: dict[str, Any] = {"metavar": setting.kind.placeholder}
            if setting.kind is values.SWITCH:
                options = {"action": argparse.BooleanOptionalAction}
            elif setting.kind.separator:
                options["action"] = "append"
            text = f"{setting.help} (default: {setting.default})".replace("%", "%%")
            group.add_argument(setting.flag, dest=setting.name, help=text, **options)


def load_settings(flags: argparse.Namespace, environment: Mapping[str, str]) -> Settings:
    """Raises ``InvalidRequestError``, naming where the bad value came from."""
    path, in_file = _read_file(flags.config, environment)
    tables = in_file.pop("buckets", {})
    given = _from_table(in_file, SETTINGS, path) | _from_variables(environment) | _from_flags(flags)
    fields: defaultdict[type, dict[str, Any]] = defaultdict(dict)
    for name, written in given.items():
        setting = SETTINGS[name]
        value = _parse(setting, written)
        field = "cache_share" if isinstance(value, values.Share) else setting.field
        fields[setting.owner][field] = value
    chosen, cores = fields[ServiceSettings], machine.cores()
    folders = chosen.get("cache_dirs") or [_default_cache_dir(environment)]
    chosen["cache_dirs"] = tuple(dict.fromkeys(folders))
    if len(chosen["cache_dirs"]) > _MOST_CACHE_DIRS:
        source = given["cache-dir"].source
        raise InvalidRequestError(f"{source} has too many folders: give {_MOST_CACHE_DIRS} at most")
    workers = chosen.setdefault("fill_workers", machine.default_fill_workers(cores))
    memory_bytes = machine.memory_bytes()
    if "fill_memory_bytes" not in chosen:
        chosen["fill_memory_bytes"] = machine.first_fill_memory_bytes(cores, workers, memory_bytes)
        chosen["most_fill_memory_bytes"] = machine.most_fill_memory_bytes(memory_bytes)
    chosen.setdefault("prefetch_requests", machine.default_prefetch_requests(memory_bytes))
    chosen.setdefault("max_cached_blocks", machine.default_max_blocks(memory_bytes))
    origin = OriginSettings(**fields[OriginSettings])
    service = ServiceSettings(origin=origin, buckets=_buckets(tables, origin, path), **chosen)
    if isinstance(fields[Settings].get("listen"), Path):
        # A port that every user can reach would undo the socket's mode.
        fields[Settings] = {"s3_listen": None, "gcs_listen": None, **fields[Settings]}
    if "peers" in given and "token-file" in given:
        fields[Settings].setdefault("listen", _FOR_PEERS)
    settings = Settings(service=service, **fields[Settings])
    _check_exposure(settings, given)
    return settings


def load_settings_again(flags: argparse.Namespace, environment: Mapping[str, str]) -> Settings:
    """A pipe would now be empty, which reads as a file that allows everything."""
    if (text := _config_path(flags.config, environment)) is not None:
        path = values.FILE.parse(text)
        if path.exists() and not path.is_file():
            raise InvalidRequestError(f"{shown(text)} is not a file, so it cannot be read again")
    return load_settings(flags, environment)


def _config_path(flag: str | None, environment: Mapping[str, str]) -> str | None:
    return flag if flag is not None else environment.get(CONFIG_VARIABLE, "").strip() or None


def _check_exposure(settings: Settings, given: Mapping[str, _Given]) -> None:
    if settings.tls_key is not None and settings.tls_cert is None:
        raise InvalidRequestError(f"{given['tls-key'].source} needs a certificate: give --tls-cert")
    if settings.advertise is not None and not settings.peers:
        raise InvalidRequestError(f"{given['advertise'].source} is for a cluster: give --peers")
    if settings.peers and isinstance(settings.listen, Path):
        raise InvalidRequestError(f"{given['peers'].source} needs a port: give --listen HOST:PORT")
    for name, address in settings.beyond_loopback().items():
        if settings.token is None:
            with _blaming(given[name].source, given[name].texts[0]):
                raise ValueError(
                    "the daemon lends its credentials, so beyond loopback it needs a token: "
                    f"give --token-file, or use 127.0.0.1:{address.port}"
                )


def _parse(setting: Setting, given: _Given) -> Any:
    parsed = []
    for text in given.texts:
        with _blaming(given.source, text):
            value = setting.kind.parse(text)
            if isinstance(value, Path):
                value = (given.base / value).absolute()
        parsed.append(_read_token(given.source, value) if setting.field == "token" else value)
    return tuple(parsed) if setting.kind.separator else parsed[0]


def _read_token(source: str, path: Path) -> str:
    try:
        return values.read_token(path)
    except ValueError as error:
        # Someone who gave the token in place of its file must not find it in a log.
        name = shown(str(path)) if os.path.exists(path) else "that path"
        raise InvalidRequestError(f"{source} cannot be {name}: {error}") from None


@contextmanager
def _blaming(source: str, text: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        text = _PASSWORD.sub("...@", text) if "://" in text else text
        raise InvalidRequestError(f"{source} cannot be {shown(text)}: {error}") from None


def _from_flags(flags: argparse.Namespace) -> dict[str, _Given]:
    return {
        name: _Given(setting.flag, value if isinstance(value, list) else [str(value)])
        for name, setting in SETTINGS.items()
        if (value := getattr(flags, name)) is not None
    }


def _from_variables(environment: Mapping[str, str]) -> dict[str, _Given]:
    given = {}
    for variable, value in environment.items():
        text = value.strip()
        if not variable.startswith(VARIABLE_PREFIX) or not text:
            continue
        name = _name_of(variable.removeprefix(VARIABLE_PREFIX))
        if name in SETTINGS:
            separator = SETTINGS[name].kind.separator
            given[name] = _Given(variable, separator.split(text) if separator else [text])
        elif near := difflib.get_close_matches(name, SETTINGS, 1, _TYPO_LIKENESS):
            raise InvalidRequestError(
                f"{variable} is not a setting: did you mean {SETTINGS[near[0]].variable}?"
            )
    return given


def _read_file(flag: str | None, environment: Mapping[str, str]) -> tuple[Path, dict[str, Any]]:
    if (text := _config_path(flag, environment)) is None:
        return Path(), {}
    with _blaming(CONFIG_VARIABLE if flag is None else "--config", text):
        path: Path = values.FILE.parse(text)
        content = values.read_text(path)
    try:
        return path, tomllib.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(
            f'{path} is not valid TOML ({error}): write lines such as cache-size = "100GB", or '
            f"{_EXAMPLE_TABLE}"
        ) from None


def _from_table(
    table: dict[str, Any], known: Mapping[str, Setting], path: Path, title: str = ""
) -> dict[str, _Given]:
    """The file's top level, or the table of a bucket, which has a ``title``."""
    given = {}
    for key, value in table.items():
        name, source = _name_of(key), f"{shown(key)} in {title or path}"
        if isinstance(value, dict):
            cure = (
                "give one value"
                if title
                else f"write its keys at the top level, or under {_EXAMPLE_TABLE}"
            )
            raise InvalidRequestError(f"{source} is a table: {cure}")
        if name not in known:
            if title:
                cure = f"use {', '.join(known)}, and write other keys above the first table"
                raise InvalidRequestError(f"{source} is not a setting of that bucket: {cure}")
            near = difflib.get_close_matches(name, known, 1)
            cure = f"did you mean {near[0]}?" if near else "see cacheproxy serve --help"
            raise InvalidRequestError(f"{source} is not a setting: {cure}")
        if name in given:
            raise InvalidRequestError(f"{source} is set twice: keep one of its spellings")
        given[name] = _Given(source, _texts(known[name], value, source), path.parent)
    return given


def _buckets(tables: object, flags: OriginSettings, path: Path) -> dict[str, OriginSettings]:
    if not isinstance(tables, dict) or not all(isinstance(it, dict) for it in tables.values()):
        raise InvalidRequestError(
            f"'buckets' in {path} takes only tables: put a bucket's keys under {_EXAMPLE_TABLE}"
        )
    buckets = {}
    for text, table in tables.items():
        with _blaming(f"the name of a table of buckets in {path}", text):
            name = bucket_name(text)
        title, known = f'[buckets."{name}"] of {path}', BUCKET_KEYS[name[:2]]
        if name in buckets:
            raise InvalidRequestError(f"{title} is there twice: keep one of its spellings")
        given = _from_table(table, known, path, title)
        fields = {known[key].field: _parse(known[key], it) for key, it in given.items()}
        buckets[name] = bucket_settings(flags, name, fields, title)
    return buckets


def _texts(setting: Setting, value: object, source: str) -> list[str]:
    is_text = all(isinstance(it, str) for it in (value if isinstance(value, list) else [value]))
    if setting.kind in (values.FOLDERS, values.FILE) and not is_text:
        raise InvalidRequestError(f"{source} is not text: write a path in quotes")
    if not isinstance(value, list):
        return [str(value).lower() if isinstance(value, bool) else str(value)]
    if setting.kind is values.PEERS:
        return [",".join(map(str, value))]
    if not setting.kind.separator:
        raise InvalidRequestError(f"{source} is a list: give one value")
    if not value and setting.name == "allow":
        raise InvalidRequestError(
            f"{source} is empty: list some prefixes, or remove the key to allow every read"
        )
    return [str(item) for item in value]


def _name_of(key: str) -> str:
    return key.lower().replace("_", "-")


def _default_cache_dir(environment: Mapping[str, str]) -> Path:
    # What systemd makes for a unit with CacheDirectory=.
    if (own := Path(environment.get("CACHE_DIRECTORY", "").partition(":")[0])).is_absolute():
        return own
    caches = Path(environment.get("XDG_CACHE_HOME", ""))
    if caches.is_absolute():
        return caches / "cacheproxy"
    try:
        return Path.home() / ".cache" / "cacheproxy"
    except RuntimeError:
        raise InvalidRequestError("this user has no home folder: give --cache-dir") from None
