"""The profiles in the user's AWS config and credentials files, by botocore's rules.

The client's side has no botocore. The files are read when an ``AwsProfiles`` is made.
"""

import configparser
import io
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from itertools import count

from cacheproxy._protocol.errors import StartupError

# They outrank every profile, the first before the second.
ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
IGNORE_VARIABLE = "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"
CONFIG_VARIABLE = "AWS_CONFIG_FILE"
# Holds the user's own path while the variable above names a copy that points at a daemon.
ORIGINAL_CONFIG_VARIABLE = "CACHEPROXY_AWS_CONFIG_FILE"
COPY_PREFIX = "cacheproxy-aws-config-"


def names_a_copy(environment: Mapping[str, str]) -> bool:
    return os.path.basename(environment.get(CONFIG_VARIABLE, "")).startswith(COPY_PREFIX)


def config_path(environment: Mapping[str, str]) -> str:
    """The user's own file, and never a copy of ours."""
    variable = ORIGINAL_CONFIG_VARIABLE if names_a_copy(environment) else CONFIG_VARIABLE
    return _expanded(environment.get(variable, "~/.aws/config"))


class AwsProfiles:
    def __init__(self, environment: Mapping[str, str]) -> None:
        credentials = environment.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
        self._config = _parse(config_path(environment))
        self._credentials = _parse(_expanded(credentials))
        self._profiles = self._sections("profile")
        self._services = self._sections("services")
        self._ignore = environment.get(IGNORE_VARIABLE)
        self.chosen = (
            environment.get("AWS_DEFAULT_PROFILE") or environment.get("AWS_PROFILE") or "default"
        )

    @property
    def names(self) -> list[str]:
        """The default profile works even if no file has it."""
        return [*dict.fromkeys(("default", *self._profiles, *self._credentials.sections()))]

    def is_defined(self, name: str) -> bool:
        return name in self._profiles or self._credentials.has_section(name)

    def region(self, name: str) -> str:
        return self._settings(name).get("region", "")

    def ignores_endpoints(self, name: str) -> bool:
        """Whether the profile's clients go to AWS, whatever the files and the variables name."""
        ignore = self._ignore or self._settings(name).get("ignore_configured_endpoint_urls", "")
        return ignore.lower() == "true"

    def s3_endpoints(self, name: str) -> list[str]:
        """Those that the files give the profile, with the one that counts first."""
        if self.ignores_endpoints(name):
            return []
        found = (
            self._s3_service(name).get("endpoint_url"),
            self._settings(name).get("endpoint_url"),
        )
        return [endpoint for endpoint in found if endpoint]

    def redirect_s3(self, name: str, endpoint: str) -> None:
        """Change the config in memory, through a services section: other services stay as they are.

        It has no effect if the credentials file, which wins, names the profile's services section.
        """
        section = self._services.get(self._settings(name).get("services", ""))
        s3 = self._s3_service(name)
        if section is None or not s3.get("endpoint_url"):
            # Profiles of other stores may share the old section.
            section = self._add_services(name, section or {})
        lines = (f"\n{key} = {value}" for key, value in {**s3, "endpoint_url": endpoint}.items())
        section["s3"] = "".join(lines)

    def config_bytes(self) -> bytes:
        text = io.StringIO()
        self._config.write(text)
        return text.getvalue().encode("utf-8", "surrogateescape")

    def _add_services(self, name: str, settings: Mapping[str, str]) -> configparser.SectionProxy:
        labels = (f"cacheproxy-{number}" for number in count(len(self._services)))
        label = next(label for label in labels if label not in self._services)
        self._config[f"services {label}"] = dict(settings)
        self._services[label] = self._config[f"services {label}"]
        if name not in self._profiles:
            title = name if name == "default" else f"profile {shlex.quote(name)}"
            self._config.add_section(title)
            self._profiles[name] = self._config[title]
        self._profiles[name]["services"] = label
        return self._services[label]

    def _settings(self, name: str) -> dict[str, str]:
        overrides = self._credentials[name] if self._credentials.has_section(name) else {}
        return {**self._profiles.get(name, {}), **overrides}

    def _s3_service(self, name: str) -> dict[str, str]:
        section = self._services.get(self._settings(name).get("services", ""))
        lines = ("" if section is None else section.get("s3", "")).splitlines()
        pairs = (line.partition("=") for line in lines)
        return {key.strip(): value.strip() for key, equals, value in pairs if equals}

    def _sections(self, kind: str) -> dict[str, configparser.SectionProxy]:
        """The config's ``[kind name]`` sections, by name."""
        sections = {}
        for title in self._config.sections():
            with suppress(ValueError):
                first, name = shlex.split("profile default" if title == "default" else title)
                if first.startswith(kind):
                    sections[name] = self._config[title]
        return sections


def _expanded(path: str) -> str:
    return os.path.expanduser(os.path.expandvars(path))


def _parse(path: str) -> configparser.RawConfigParser:
    """A file that is absent, or is broken and names no endpoint, counts as empty."""
    text = ""
    if os.path.isfile(path):
        with suppress(OSError), open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read()
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(text)
    except configparser.Error:
        if "endpoint_url" not in text.lower():
            return configparser.RawConfigParser()
        # The parser's own message quotes a line, which may hold a key.
        raise StartupError(f"the AWS file {path} cannot be parsed: repair it") from None
    return parser
