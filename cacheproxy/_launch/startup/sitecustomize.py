"""What ``cacheproxy run`` can do only from inside its command's processes.

It makes ``AWS_ENDPOINT_URL_S3`` the default endpoint of s3torchconnector. By itself that reads
only ``AWS_ENDPOINT_URL``, which would send STS, SSO and every other service to the daemon too. It
has no public setting for a default, so this file names its private client.

And for ``--peers auto`` it finds the other nodes, which only torchrun's workers can reach.

Python imports this as it starts. That may be another Python than ours, so it imports nothing of
cacheproxy's, and keeps to Python 3.8.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType

FOLDER = os.path.dirname(os.path.abspath(__file__))
FINDS_PEERS = "CACHEPROXY_AWAITS_TORCHRUN"
_CLIENT_MODULE = "s3torchconnector._s3client"


def redirect_s3torchconnector() -> None:
    """Now or when it is imported: importing it here would load torch in every process."""
    if _CLIENT_MODULE in sys.modules:
        _give_default_endpoint(sys.modules[_CLIENT_MODULE])
    elif _ImportHook not in sys.meta_path:
        sys.meta_path.insert(0, _ImportHook)


class _ImportHook:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _CLIENT_MODULE else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _give_default_endpoint(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _give_default_endpoint(module: ModuleType) -> None:
    client = getattr(module, "S3Client", None)
    if client is None or hasattr(client, "cacheproxy_patched"):
        return
    construct = client.__init__

    def construct_with_endpoint(*arguments: object, **options: object) -> None:
        endpoint = options.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL_S3") or None
        construct(*arguments, **{**options, "endpoint": endpoint})

    client.__init__ = construct_with_endpoint
    client.cacheproxy_patched = True


def _find_peers() -> None:
    # Taken out, so that this worker's own children do not do it again.
    is_due = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.pop(FINDS_PEERS, "") == "1"
    if is_due and os.environ.get("LOCAL_RANK") == "0":
        import subprocess

        # In a process of its own, since the script may have things to set before torch loads.
        if subprocess.call([sys.executable, "-m", "cacheproxy._launch.members"]):
            print("cacheproxy: this node shares nothing with the others", file=sys.stderr)


def _import_hidden_sitecustomize() -> None:
    """Python imports only the first one on its path, and the command may have its own."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != FOLDER]
    spec = PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = hidden = module_from_spec(spec)
        spec.loader.exec_module(hidden)


if __name__ == "sitecustomize":
    redirect_s3torchconnector()
    _find_peers()
    _import_hidden_sitecustomize()
