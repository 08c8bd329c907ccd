"""PyTorch datasets over a bucket, prefetched in whichever loader reads them.

    from cacheproxy.torch import ImageFolder

    loader = DataLoader(ImageFolder("gs://bucket/train", transform), batch_size=64, shuffle=True)

Importing this package makes torch's loaders tell the daemon what they will read next. Only
``ImageFolder`` and ``DatasetFolder`` need torchvision, which is imported when they are.
"""

from typing import TYPE_CHECKING, Any

from cacheproxy._client.unplanned import NoManifestWarning
from cacheproxy.torch import _hook, _nesting
from cacheproxy.torch._dataset import ObjectDataset
from cacheproxy.torch._loader import DataLoader
from cacheproxy.torch._nesting import prefetched
from cacheproxy.torch._sampler import PrefetchSampler

if TYPE_CHECKING:
    from cacheproxy.torch._folders import DatasetFolder, ImageFolder

__all__ = [
    "DataLoader",
    "DatasetFolder",
    "ImageFolder",
    "NoManifestWarning",
    "ObjectDataset",
    "PrefetchSampler",
    "prefetched",
]

_hook.install()
_nesting.extend_torch_wrappers()


def __getattr__(name: str) -> Any:
    if name in ("DatasetFolder", "ImageFolder"):
        from cacheproxy.torch import _folders

        return getattr(_folders, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
