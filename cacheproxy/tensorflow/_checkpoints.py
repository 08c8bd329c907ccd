"""Checkpoints in a bucket, in TensorFlow's own layout.

A save uploads the new files, then replaces the ``checkpoint`` file that lists them, and only then
deletes old ones. It never writes over a listed checkpoint. So wherever it stops, all that the
list names is whole.
"""

import itertools
import logging
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from google.protobuf import text_format

from cacheproxy._client.client import Client
from cacheproxy._mirror.remote import folder_url
from cacheproxy._protocol.errors import (
    BucketNotFoundError,
    CacheProxyError,
    InvalidRequestError,
    NotFoundError,
)
from cacheproxy._protocol.urls import shown
from cacheproxy.tensorflow._staging import in_parallel, load_from_copy, upload_all

_LIST_NAME = "checkpoint"
_FILE_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)")

_log = logging.getLogger("cacheproxy")


class _Saved(NamedTuple):
    url: str
    saved_at: float


def latest_checkpoint(directory: str, *, client: Client | None = None) -> str | None:
    """The URL of the newest checkpoint. None only if the origin says that none is listed."""
    listed = _read_list(client or Client(), folder_url(directory))
    return listed[-1].url if listed else None


def restore(checkpoint: Any, url: str, *, client: Client | None = None, options: Any = None) -> Any:
    """``checkpoint.restore`` for a URL such as ``s3://bucket/run/ckpt-3``. Returns its status."""
    client = client or Client()
    urls = {f"ckpt{found.removeprefix(url)}": found for found in _files_of(client, url)}
    if "ckpt.index" not in urls:
        raise NotFoundError(
            f"there is no checkpoint {shown(url)}: name one as in s3://bucket/run/ckpt-3, or find "
            "it with latest_checkpoint"
        )
    return load_from_copy(
        client,
        urls,
        lambda folder: checkpoint.restore(str(folder / "ckpt"), options=options),
        # This is what variables that are still to be made refer to. It can outlive both of ours.
        lambda status: getattr(status, "_checkpoint", checkpoint),
    )


class CheckpointManager:
    """``tf.train.CheckpointManager`` for a folder in a bucket, with one writer at a time.

    The arguments mean what they do there, and the folder has the same layout. There is no
    ``keep_checkpoint_every_n_hours``. A crash leaves every listed checkpoint whole, but can leave
    unlisted files, which nothing removes. A listed one is never written over: saving number 5 again
    gives ``ckpt.1-5``. ``$TMPDIR`` needs room for a checkpoint.
    """

    def __init__(
        self,
        checkpoint: Any,
        directory: str,
        max_to_keep: int | None,
        *,
        checkpoint_name: str = "ckpt",
        step_counter: Any = None,
        checkpoint_interval: int | None = None,
        init_fn: Callable[[], object] | None = None,
        client: Client | None = None,
    ) -> None:
        if max_to_keep is not None and max_to_keep < 1:
            raise InvalidRequestError(f"max_to_keep is {max_to_keep}: use 1 or more, or None")
        if checkpoint_interval is not None and step_counter is None:
            raise InvalidRequestError("checkpoint_interval counts steps: pass step_counter too")
        if not checkpoint_name or "/" in checkpoint_name:
            raise InvalidRequestError("checkpoint_name is a file's name: put folders in directory")
        self.checkpoint = checkpoint
        self.directory = folder_url(directory)
        self._max_to_keep = max_to_keep
        self._name = checkpoint_name
        self._step_counter = step_counter
        self._interval = checkpoint_interval
        self._init_fn = init_fn
        self._client = client or Client()
        self._last_step: int | None = None
        self._listed = _read_list(self._client, self.directory)

    @property
    def checkpoints(self) -> list[str]:
        """The URLs of the checkpoints that are kept, oldest first."""
        return [saved.url for saved in self._listed]

    @property
    def latest_checkpoint(self) -> str | None:
        return self._listed[-1].url if self._listed else None

    def restore_or_initialize(self) -> str | None:
        """Restore the newest checkpoint and return its URL, or else call ``init_fn``."""
        if url := self.latest_checkpoint:
            restore(self.checkpoint, url, client=self._client)
            self._last_step = self._step()
        elif self._init_fn is not None:
            self._init_fn()
        return url

    def save(
        self, checkpoint_number: Any = None, check_interval: bool = True, options: Any = None
    ) -> str | None:
        """Returns the URL once the checkpoint is in the bucket, or None if none is due."""
        step = self._step()
        if step is not None and self._last_step is not None:
            due = self._last_step + (self._interval or 0)
            if step == self._last_step or (check_interval and step < due):
                return None
        counter = self.checkpoint.save_counter.assign_add(1)
        number = int(counter if checkpoint_number is None else checkpoint_number)
        # A save that raised may have replaced the list all the same.
        before = _read_list(self._client, self.directory)
        name = self._unlisted_name(number, before)
        with tempfile.TemporaryDirectory(prefix="cacheproxy-") as scratch:
            self.checkpoint.write(str(Path(scratch, name)), options=options)
            self.checkpoint.sync()
            upload_all(self._client, Path(scratch), self.directory)
        same_number = re.compile(rf"{re.escape(self.directory + self._name)}(\.\d+)?-{number}")
        kept = [saved for saved in before if not same_number.fullmatch(saved.url)]
        kept = [*kept, _Saved(self.directory + name, time.time())][-(self._max_to_keep or 0) :]
        _write_list(self._client, self.directory, kept)
        self._listed, self._last_step = kept, step
        in_parallel(self._delete, {saved.url for saved in before} - set(self.checkpoints))
        return self.latest_checkpoint

    def _step(self) -> int | None:
        return None if self._interval is None else int(self._step_counter)

    def _unlisted_name(self, number: int, listed: list[_Saved]) -> str:
        """The number stays last in the name, where scripts look for it."""
        taken = {saved.url for saved in listed}
        names = (f"{self._name}{f'.{n}' if n else ''}-{number}" for n in itertools.count())
        return next(name for name in names if self.directory + name not in taken)

    def _delete(self, url: str) -> None:
        # The list may name a checkpoint of another run, from which this one started.
        if url.rpartition("/")[0] + "/" == self.directory:
            try:
                in_parallel(self._client.delete, _files_of(self._client, url))
            except CacheProxyError as error:
                _log.warning("the old checkpoint %r could not be deleted: %s", url, error)


def _files_of(client: Client, url: str) -> list[str]:
    found = client.list(f"{url}.", glob=False)
    return [file for file in found if _FILE_SUFFIX.fullmatch(file.removeprefix(url))]


def _read_list(client: Client, directory: str) -> list[_Saved]:
    try:
        text = client.read(directory + _LIST_NAME, fresh=True).decode("utf-8-sig", "replace")
    except BucketNotFoundError:
        raise
    except NotFoundError:
        return []
    state = tf.compat.v1.train.generate_checkpoint_state_proto("/", "/")
    state.Clear()
    try:
        text_format.Merge(text, state)
    except text_format.ParseError:
        state.Clear()
    if not state.model_checkpoint_path:
        raise InvalidRequestError(
            f"{shown(directory + _LIST_NAME)} is not TensorFlow's list of checkpoints: use "
            "another directory, or delete that object"
        )
    times = itertools.chain(state.all_model_checkpoint_timestamps, itertools.repeat(0.0))
    urls = (_resolve(directory, path) for path in state.all_model_checkpoint_paths)
    saved_at = dict(zip(urls, times, strict=False))
    newest = _resolve(directory, state.model_checkpoint_path)
    saved_at[newest] = saved_at.pop(newest, 0.0)
    return list(itertools.starmap(_Saved, saved_at.items()))


def _resolve(directory: str, path: str) -> str:
    if "://" in path:
        return path
    # A folder that was uploaded from a disk still names its checkpoints by their paths there.
    return directory + (path.rpartition("/")[2] if path.startswith("/") else path)


def _write_list(client: Client, directory: str, listed: list[_Saved]) -> None:
    """Names are relative, so that the folder can be copied or mirrored."""
    names = [saved.url.removeprefix(directory) for saved in listed]
    state = tf.compat.v1.train.generate_checkpoint_state_proto("/", names[-1], names)
    state.all_model_checkpoint_timestamps.extend(saved.saved_at for saved in listed)
    # TensorFlow's own manager never deletes a checkpoint that is older than this.
    state.last_preserved_timestamp = listed[0].saved_at - 1
    client.write(directory + _LIST_NAME, text_format.MessageToString(state).encode())
