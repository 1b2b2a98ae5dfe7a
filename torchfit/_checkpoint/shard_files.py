"""The sharded tensors of a backup, which each process writes and reads with torch.distributed.checkpoint.

They go to a new folder first. The backup's one file then names that folder, so it is replaced in one step.
"""

from __future__ import annotations

import io
import os
import pickle
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchfit._base.checksums import checksums
from torchfit._base.replicas import replicas
from torchfit._base.shards import is_shard
from torchfit._base.tree import leaves, map_leaves
from torchfit._checkpoint.archive import unreadable
from torchfit._checkpoint.atomic import FilePath
from torchfit.errors import ignored_warnings

_FOLDER = "torchfit-shards-"
_MARK = "torchfit:shard "  # with a number, it stands for a tensor in the backup's file
# All that the index of a folder may name. torch would unpickle it without any limit.
_INDEX_CLASSES = {
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, one in vars(torch).items() if isinstance(one, torch.dtype))},
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):  # where it was written
            return lambda *parts: None
        if name not in _INDEX_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it would run code ({module}.{name})")
        return super().find_class(module, name)


@contextmanager
def _checkpointing() -> Iterator[Any]:
    import torch.distributed.checkpoint as checkpoint

    replicas().anyone("the shards of a backup", False)  # a process that has failed says so here
    try:
        with ignored_warnings():
            yield checkpoint
    except checkpoint.api.CheckpointException as error:  # which `except Exception` would miss
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OSError(f"Process {rank} failed with {type(cause).__name__}: {cause}") from None


def write_shards(backup_dir: FilePath, state: Any) -> tuple[Any, dict[str, Any] | None]:
    """Write the shards in `state`. Return it with marks in their places, and what `read_shards` needs."""
    shards: dict[str, Tensor] = {}

    def marked(value: Any) -> Any:
        if not is_shard(value):
            return value
        shards[mark := f"{_MARK}{len(shards)}"] = value.detach()
        return mark

    state = map_leaves(marked, state)
    if not shards:
        return state, None
    name = replicas().from_first("the folder of the shards", lambda: _FOLDER + uuid.uuid4().hex)
    with _checkpointing() as checkpoint:
        checkpoint.save(shards, checkpoint_id=os.path.join(backup_dir, name))
    return state, {"folder": name, "checksums": dict(zip(shards, checksums(shards.values()), strict=True))}


def read_shards(
    backup_dir: FilePath, written: dict[str, Any] | None, state: Any, weights: Sequence[Tensor]
) -> Any:
    """`state` with its tensors back. Each is divided as one of `weights` is, or else read whole."""
    if written is None:
        return state
    folder, alike = Path(backup_dir, Path(written["folder"]).name), {one.shape: one for one in weights}
    marks = [one for one in leaves(state) if isinstance(one, str) and one in written["checksums"]]

    def empty(saved: Any) -> Tensor:
        if is_shard(weight := alike.get(saved.size)):
            return torch.empty_like(weight, dtype=saved.properties.dtype)  # type: ignore[arg-type]
        return torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")

    try:
        encoded = replicas().from_first("the index of the shards", (folder / ".metadata").read_bytes)
        index = _IndexUnpickler(io.BytesIO(encoded)).load()
        shards = {mark: empty(index.state_dict_metadata[mark]) for mark in marks}
        with _checkpointing() as checkpoint:
            reader = checkpoint.FileSystemReader(folder)
            reader.read_metadata = lambda **_: index
            checkpoint.load(shards, storage_reader=reader, no_dist=replicas().count == 1)
    except (OSError, EOFError, LookupError, pickle.UnpicklingError) as error:
        raise unreadable(folder, f"its shards are damaged, or a machine cannot reach them. {error}") from None
    if checksums(shards.values()) != [written["checksums"][mark] for mark in shards]:
        raise unreadable(folder, "the checksum of a shard is wrong.")
    return map_leaves(lambda leaf: shards.get(leaf, leaf) if isinstance(leaf, str) else leaf, state)


def remove_shards(backup_dir: FilePath, keep: Sequence[str | None]) -> None:
    """Every process calls it, since machines may each have a folder of their own."""
    for folder in Path(backup_dir).glob(_FOLDER + "[0-9a-f]" * 32):
        if folder.name not in keep:
            shutil.rmtree(folder, ignore_errors=True)  # another process may be deleting it too
    replicas().anyone("the end of deleting shards", False)  # or a slow one would delete the next folder
