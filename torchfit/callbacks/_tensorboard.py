"""Logs, histograms and embeddings as TensorBoard event files."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torchfit._base.contracts import Logs, Phase
from torchfit._base.replicas import replicas
from torchfit._base.shards import whole
from torchfit._checkpoint import as_path
from torchfit.callbacks._base import Callback, as_number, check_frequency, initial_epoch_of
from torchfit.callbacks._learning_rate import learning_rates
from torchfit.errors import check_count, require, unknown_name

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


def _as_image(weight: Tensor) -> Tensor:
    """A grey image with one row per output unit, spanning the weight's range."""
    image = weight.flatten(1) if weight.ndim > 1 else weight.reshape(1, -1)
    return ((image - image.min()) / (image.max() - image.min())).nan_to_num()


class TensorBoard(Callback):
    """Write the runs `train` and `validation` under `log_dir`, with Keras's tags.

    `update_freq` is "epoch", "batch" or a number of batches. `histogram_freq` and `embeddings_freq` count
    epochs, and 0 turns them off. `embeddings_metadata` is a file with one label per row of an embedding,
    or a dict of such files by layer name.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        histogram_freq: int = 0,
        write_graph: bool = True,
        write_images: bool = False,
        write_steps_per_second: bool = False,
        update_freq: str | int = "epoch",
        profile_batch: int = 0,
        embeddings_freq: int = 0,
        embeddings_metadata: str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        check_frequency("update_freq", update_freq, "epoch", "batch")
        check_count("histogram_freq", histogram_freq, minimum=0)
        check_count("embeddings_freq", embeddings_freq, minimum=0)
        if profile_batch:
            raise ValueError(
                f"`profile_batch` must be 0, but is {profile_batch!r}. Run fit under torch.profiler.profile."
            )
        self.log_dir = as_path(log_dir, "log_dir")
        self.histogram_freq = histogram_freq
        self.write_graph = write_graph
        self.write_images = write_images
        self.write_steps_per_second = write_steps_per_second
        self.update_freq = 1 if update_freq == "batch" else update_freq
        self.embeddings_freq = embeddings_freq
        self.embeddings_metadata = embeddings_metadata
        self._writers: dict[str, SummaryWriter] = {}
        self._labels: dict[str, list[str] | None] = {}
        self._batches = 0  # training batches, over every fit
        self._epoch_start = (0, 0.0)  # `_batches` and the time, as the epoch began

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writers": {}}

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if not self._batches:
            # A new callback that continues a run must not write over the steps of its earlier epochs.
            self._batches = initial_epoch_of(self.model) * (self.params["steps"] or 0)
        if not replicas().is_first:
            return
        if self.embeddings_freq:
            self._labels = self._read_labels()
        writer = self._writer("train")
        if self.write_graph:
            writer.add_text("module", textwrap.indent(repr(self.model.module), "    "), 0)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch_start = self._batches, perf_counter()

    def on_step(self, phase: Phase, batch: int, read_logs: Callable[[], Logs]) -> None:
        if phase == "train":
            self._batches += 1
            if not isinstance(self.update_freq, str) and self._batches % self.update_freq == 0:
                self._add_scalars("train", "batch_{}", {**read_logs(), **self._speed()}, self._batches)

    def on_test_end(self, logs: Logs | None = None) -> None:
        self._add_scalars("validation", "evaluation_{}_vs_iterations", logs or {}, self._batches)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        values = {"learning_rate": learning_rates(self.model)[0], **self._speed(), **(logs or {})}
        for key, value in values.items():
            run = "validation" if key.startswith("val_") else "train"
            self._add_scalars(run, "epoch_{}", {key.removeprefix("val_"): value}, epoch)
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            self._add_weights(epoch)
        if self.embeddings_freq and epoch % self.embeddings_freq == 0:
            for name, labels in self._labels.items():
                weight = self.model.module.get_submodule(name).get_parameter("weight").detach().float()
                weight = whole(weight)
                if not replicas().is_first:
                    continue
                self._writer("train").add_embedding(weight, labels, global_step=epoch, tag=name or "module")
        for writer in self._writers.values():
            writer.flush()

    def on_teardown(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches = state["batches"]

    def _writer(self, run: str) -> SummaryWriter:
        if run not in self._writers:
            library = require("torch.utils.tensorboard", "The TensorBoard callback", "tensorboard")
            self._writers[run] = library.SummaryWriter(os.path.join(self.log_dir, run))
        return self._writers[run]

    def _speed(self) -> Logs:
        batches, started = self._epoch_start
        speed = (self._batches - batches) / (perf_counter() - started)
        return {"steps_per_second": speed} if self.write_steps_per_second else {}

    def _add_scalars(self, run: str, tag: str, logs: Logs, step: int) -> None:
        if not replicas().is_first:
            return
        for key, value in logs.items():
            if (number := as_number(value)) is not None:
                self._writer(run).add_scalar(tag.format(key), number, step)

    def _add_weights(self, epoch: int) -> None:
        for name, weight in self.model.module.state_dict().items():
            weight = whole(weight)
            is_shown = replicas().is_first and isinstance(weight, Tensor) and weight.is_floating_point()
            if is_shown and weight.isfinite().any():
                writer, weight = self._writer("train"), weight.float()
                writer.add_histogram(f"{name}/histogram", weight[weight.isfinite()], epoch)
                if self.write_images:
                    writer.add_image(f"{name}/image", _as_image(weight), epoch, dataformats="HW")

    def _read_labels(self) -> dict[str, list[str] | None]:
        kinds = (nn.Embedding, nn.EmbeddingBag)
        layers = self.model.module.named_modules()
        sizes = {name: layer.num_embeddings for name, layer in layers if isinstance(layer, kinds)}
        files = self.embeddings_metadata or {}
        if not isinstance(files, Mapping):
            files = dict.fromkeys(sizes, files)
        labels: dict[str, list[str] | None] = dict.fromkeys(sizes)
        for name, file in files.items():
            if name not in sizes:
                raise unknown_name("embedding layer in `embeddings_metadata`", name, sizes)
            text = Path(as_path(file, "embeddings_metadata")).read_text(encoding="utf-8-sig")
            labels[name] = lines = text.removesuffix("\n").split("\n")
            if len(lines) != sizes[name]:
                raise ValueError(
                    f"`embeddings_metadata` needs one line for each of the {sizes[name]} rows of {name!r}, "
                    f"but {os.fspath(file)!r} has {len(lines)}."
                )
        return labels
