"""Which AWS profiles mean the daemon's store, and a copy of the config that redirects them."""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path

from cacheproxy._launch.records import private_folder
from cacheproxy._protocol.aws_profiles import COPY_PREFIX, AwsProfiles
from cacheproxy._protocol.endpoints import is_same_store, shown_endpoint
from cacheproxy._protocol.errors import StartupError
from cacheproxy._protocol.urls import shown


class ProfileStores:
    """``origin`` is the daemon's S3 store, and ``front`` its S3 port."""

    def __init__(self, environment: Mapping[str, str], origin: str, front: str) -> None:
        self._profiles = profiles = AwsProfiles(environment)
        self._origin = origin
        self._front = front
        named = {name: self._endpoint(name) for name in profiles.names}
        # If the chosen profile names no store, the daemon's stands in for AWS, as with
        # --s3-endpoint. Otherwise a profile that names none means AWS.
        is_for_aws = not named.get(profiles.chosen) or is_same_store(origin, "s3.amazonaws.com")
        self._on_aws = [] if is_for_aws else [name for name in named if not named[name]]
        # The profiles of other stores. A default that no file has is no reason to leave clients
        # such as obstore uncached.
        self.elsewhere = [
            name
            for name, endpoint in named.items()
            if endpoint and not any(is_same_store(endpoint, url) for url in (origin, front))
        ] + list(filter(profiles.is_defined, self._on_aws))

    def redirect(self, *, is_temporary: bool) -> Path:
        """Write the copy. A lasting one is named for its content, so that they do not pile up."""
        for name in self._profiles.names:
            if name not in self.elsewhere and name not in self._on_aws:
                self._profiles.redirect_s3(name, self._front)
        content, folder = self._profiles.config_bytes(), private_folder()
        try:
            # Only its owner can read it, which matters since a config may hold keys.
            with tempfile.NamedTemporaryFile(dir=folder, prefix=COPY_PREFIX, delete=False) as file:
                file.write(content)
            if is_temporary:
                return Path(file.name)
            digest = hashlib.sha256(content).hexdigest()[:16]
            return Path(file.name).replace(folder / f"{COPY_PREFIX}{digest}")
        except OSError as error:
            raise StartupError(
                f"cannot write a copy of the AWS config in {folder} ({error.strerror}): "
                "set XDG_RUNTIME_DIR to a folder with room"
            ) from None

    @property
    def redirects_chosen(self) -> bool:
        return self._endpoint(self._profiles.chosen) == self._front

    def uncached(self) -> str:
        """After ``redirect``, the profiles that still go straight to their store."""
        stores = ((name, self._endpoint(name)) for name in self._profiles.names)
        return ", ".join(
            f"{shown(name)} ({shown_endpoint(endpoint) if endpoint else 'AWS'})"
            for name, endpoint in stores
            if endpoint != self._front
        )

    def _endpoint(self, name: str) -> str | None:
        return next(iter(self._profiles.s3_endpoints(name)), None)
