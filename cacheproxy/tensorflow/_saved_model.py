"""SavedModels in a bucket. ``saved_model.pb`` marks a whole one, so it is written last."""

import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from cacheproxy._client.client import Client
from cacheproxy._mirror.remote import folder_url
from cacheproxy._protocol.errors import ConflictError, NotFoundError
from cacheproxy._protocol.urls import shown
from cacheproxy.tensorflow._staging import load_from_copy, upload_all

_MARKER = "saved_model.pb"


def export_saved_model(
    model: Any, url: str, *, overwrite: bool = False, client: Client | None = None, **options: Any
) -> None:
    """Export a Keras model by its ``export``, or anything else by ``tf.saved_model.save``.

    ``options`` go to that call. An existing export raises ``ConflictError``. A bucket cannot swap a
    folder in one step, so with ``overwrite`` there is no model at ``url`` until the new one is
    whole.
    """
    client, prefix = client or Client(), folder_url(url)
    client.check_write(prefix + _MARKER)
    is_taken = client.exists(prefix + _MARKER, fresh=True)
    if is_taken and not overwrite:
        raise ConflictError(
            f"there is already a SavedModel at {shown(prefix)}: export to a new folder, or pass "
            "overwrite=True"
        )
    with tempfile.TemporaryDirectory(prefix="cacheproxy-") as scratch:
        if isinstance(model, tf.keras.Model):
            model.export(scratch, **{"verbose": False, **options})
        else:
            tf.saved_model.save(model, scratch, **options)
        if is_taken:
            client.delete(prefix + _MARKER)
        upload_all(client, Path(scratch), prefix, but=_MARKER)
        client.upload_file(Path(scratch, _MARKER), prefix + _MARKER)


def load_saved_model(url: str, *, client: Client | None = None, **options: Any) -> Any:
    """``tf.saved_model.load`` for a folder in a bucket."""
    client, prefix = client or Client(), folder_url(url)
    urls = {found.removeprefix(prefix): found for found in client.list(prefix, glob=False)}
    if not urls.keys() & {_MARKER, f"{_MARKER}txt"}:
        raise NotFoundError(
            f"there is no {_MARKER} in {shown(prefix)}: check the folder, and that its export ended"
        )
    return load_from_copy(
        client, urls, lambda folder: tf.saved_model.load(str(folder), **options), lambda it: it
    )
