"""torchvision's folder datasets, over a bucket. A local root is left to torchvision."""

import io
import logging
import re
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from PIL import Image
from torchvision import datasets
from torchvision.datasets.folder import (
    IMG_EXTENSIONS,
    default_loader,
    has_file_allowed_extension,
    pil_loader,
)

from cacheproxy._client.arguments import url_or_path
from cacheproxy._client.client import Client
from cacheproxy._manifests import Location, read_manifest, write_manifest
from cacheproxy._manifests.paths import as_folder, as_url
from cacheproxy._protocol.errors import InvalidRequestError, NotFoundError
from cacheproxy._protocol.urls import shown
from cacheproxy.torch._dataset import BucketDataset, Transform
from cacheproxy.torch._entries import location_text
from cacheproxy.torch._ranks import shared_listing
from cacheproxy.torch._reader import Reader

PathLoader: TypeAlias = Callable[[str], Any]

_GETS_A_URL = (
    "is_valid_file gets a URL, which open(), os.path and Image.open() cannot read: judge by the "
    "name, or open it with cacheproxy.Client().open(url)"
)


class DatasetFolder(BucketDataset, datasets.DatasetFolder):
    """torchvision's ``DatasetFolder`` on ``s3://`` or ``gs://``. Its paths are URLs.

    Args:
        loader: Takes the path of a temporary copy, which is deleted when it returns.
        is_valid_file: Takes a URL.
        decode: Takes the bytes, and is used in place of ``loader``.
        manifest: A manifest file that stands in for the listing. See ``save_manifest``.
        client: By default ``Client()``.
        skip_missing: Leave a sample out of its batch if its object is gone, and count it.
    """

    def __init__(
        self,
        root: Location,
        loader: PathLoader | None = None,
        extensions: tuple[str, ...] | None = None,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        decode: Callable[[bytes], Any] | None = None,
        manifest: Location | None = None,
        client: Client | None = None,
        skip_missing: bool = False,
    ) -> None:
        if loader is None and decode is None:
            raise InvalidRequestError("give loader=, which takes a path, or decode=, for bytes")
        url = as_url(location_text(root))
        self._reader = Reader(client, skip_missing=skip_missing, reads_bucket=bool(url))
        self._folder = url and as_folder(url)
        if self._folder:
            self._keys = self._list(self._folder, manifest)
            loader = _UrlLoader(self._reader, loader, decode)
        elif manifest is not None or "://" in url_or_path(root):
            raise InvalidRequestError(
                f"{shown(url_or_path(root))} is not in a bucket: write s3://bucket/folder or "
                "gs://bucket/folder"
            )
        elif decode is not None:
            loader = _FileDecoder(decode)
        datasets.DatasetFolder.__init__(
            self,
            url or root,
            loader,
            extensions,
            transform,
            target_transform,
            is_valid_file,
            allow_empty,
        )
        if self._folder:
            # `samples` has the rest. These few keep a class with no sample in a saved manifest.
            self._keys = list({_class_of(key): key for key in self._keys}.values())

    __getitem__ = datasets.DatasetFolder.__getitem__

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return super().__getitems__(indices) if self._folder else [self[i] for i in indices]

    def sample_urls(self, index: int) -> Sequence[str]:
        return (self.samples[index][0],) if self._folder else ()

    def find_classes(self, directory: Any) -> Any:
        if not self._folder:
            return super().find_classes(directory)
        classes = sorted(set(map(_class_of, self._keys)))
        if not classes:
            raise NotFoundError(
                f"{shown(self._folder)} has no class folders: it should hold objects such as "
                "cat/1.jpg. `cacheproxy ls` shows what is there"
            )
        return classes, {name: index for index, name in enumerate(classes)}

    def make_dataset(
        self,
        directory: Any,
        class_to_idx: dict[str, int],
        extensions: tuple[str, ...] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> Any:
        if not self._folder:
            return super().make_dataset(
                directory, class_to_idx, extensions, is_valid_file, allow_empty
            )
        if (extensions is None) == (is_valid_file is None):
            raise InvalidRequestError("give either extensions or is_valid_file")
        is_valid = is_valid_file or (lambda url: has_file_allowed_extension(url, extensions))
        # As in a walk of sorted folders: a folder's own files come before its subfolders'.
        keys = sorted(self._keys, key=lambda key: (_class_of(key), key.rpartition("/")))
        files = [key for key in keys if _class_of(key) in class_to_idx and key[-1] != "/"]
        try:
            keys = [key for key in files if is_valid(self._folder + key)]
        except OSError as error:
            error.add_note(_GETS_A_URL)
            raise
        if files and not keys and is_valid_file and allow_empty:
            logging.getLogger("cacheproxy").warning("no file is valid. %s", _GETS_A_URL)
        empty = sorted(class_to_idx.keys() - set(map(_class_of, keys)))
        if empty and not allow_empty:
            raise NotFoundError(
                f"{shown(self._folder)} has no valid file for the classes "
                f"{', '.join(map(shown, empty[:20]))}: pass allow_empty=True to keep them"
                + (f". The valid extensions are {extensions}" if extensions else f". {_GETS_A_URL}")
            )
        return [(self._folder + key, class_to_idx[_class_of(key)]) for key in keys]

    def save_manifest(self, destination: Location) -> None:
        """Save the listing, locally or in a bucket, for ``manifest=`` and ``cacheproxy prefetch``.

        The suffix chooses the format: ``.csv``, ``.tsv``, ``.txt``, ``.json`` or ``.jsonl``, with
        ``.gz`` or without.
        """
        if not self._folder:
            raise InvalidRequestError("a manifest lists objects, and this dataset is local")
        start = len(self._folder)
        urls = [url for url, _ in self.samples]
        empty = set(self.classes) - {_class_of(url[start:]) for url in urls}
        urls += [self._folder + key for key in self._keys if _class_of(key) in empty]
        labels = [_class_of(url[start:]) for url in urls]
        write_manifest(destination, urls, labels, client=self._reader.client)

    def _list(self, folder: str, manifest: Location | None) -> list[str]:
        """The keys under ``folder`` that lie in a class's folder, without that prefix."""
        client, start = self._reader.client, len(folder)
        if manifest is None:
            keys = shared_listing(
                folder, lambda: [entry.url[start:] for entry in client.scan(folder, glob=False)]
            )
            return [key for key in keys if _class_of(key)]
        base = None if as_url(url_or_path(manifest)) else folder
        file = read_manifest(manifest, client=client, base=base)
        file.log_notes()
        for url in file.urls:
            if not url.startswith(folder) or not _class_of(url[start:]):
                raise InvalidRequestError(
                    f"the manifest lists {shown(url)}, which is in no class folder under "
                    f"{shown(folder)}: correct the root, or use ObjectDataset.from_manifest"
                )
        return [url[start:] for url in file.urls]


class ImageFolder(DatasetFolder, datasets.ImageFolder):
    """torchvision's ``ImageFolder`` on ``s3://`` or ``gs://``. See ``DatasetFolder``."""

    def __init__(
        self,
        root: Location,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        loader: PathLoader = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        decode: Callable[[bytes], Any] | None = None,
        manifest: Location | None = None,
        client: Client | None = None,
        skip_missing: bool = False,
    ) -> None:
        super().__init__(
            root,
            loader,
            IMG_EXTENSIONS if is_valid_file is None else None,
            transform,
            target_transform,
            is_valid_file,
            allow_empty,
            decode=decode,
            manifest=manifest,
            client=client,
            skip_missing=skip_missing,
        )
        self.imgs = self.samples


class _UrlLoader:
    """The dataset's ``loader``. It takes a URL, so ``self.loader(path)`` works in a subclass."""

    def __init__(
        self, reader: Reader, loader: PathLoader | None, decode: Callable[[bytes], Any] | None
    ) -> None:
        self._reader = reader
        self._loader = loader
        self._decode = decode or (_decode_image if loader in (default_loader, pil_loader) else None)

    def __call__(self, url: str) -> Any:
        body = self._reader.read(url)
        try:
            return self._decode(body) if self._decode else self._load_copy(url, body)
        except Exception as error:
            error.add_note(f"while decoding {shown(url, 1300)}")
            raise

    def _load_copy(self, url: str, body: bytes) -> Any:
        assert self._loader is not None
        suffix = re.search(r"(\.[A-Za-z0-9]{1,10}){0,2}\Z", url[-30:])
        with tempfile.NamedTemporaryFile(suffix=suffix[0] if suffix else "") as file:
            file.write(body)
            file.flush()
            return self._loader(file.name)


class _FileDecoder:
    def __init__(self, decode: Callable[[bytes], Any]) -> None:
        self._decode = decode

    def __call__(self, path: str) -> Any:
        with open(path, "rb") as file:
            return self._decode(file.read())


def _decode_image(body: bytes) -> Image.Image:
    return Image.open(io.BytesIO(body)).convert("RGB")


def _class_of(key: str) -> str:
    """Empty for a key that lies in no folder."""
    name, slash, _ = key.partition("/")
    return name if slash else ""
