"""Logs, histograms and embeddings as TensorBoard event files."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torchfit._base.contracts import Logs, Phase
from torchfit._base.replicas import replicas
from torchfit._base.shards import whole
from torchfit._checkpoint import as_path
from torchfit.callbacks._tracking import Axis, Outcome, TrackingCallback, numbers_in
from torchfit.errors import check_count, require, unknown_name

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


def _as_image(weight: Tensor) -> Tensor:
    """A grey image with one row per output unit, spanning the weight's range."""
    image = weight.flatten(1) if weight.ndim > 1 else weight.reshape(1, -1)
    return ((image - image.min()) / (image.max() - image.min())).nan_to_num()


class TensorBoard(TrackingCallback):
    """Write the runs `train` and `validation` under `log_dir`, with Keras's tags.

    `update_freq` is "epoch", "batch" or a number of batches. The last two add the `batch_` tags, which are
    means since the epoch began, and the `step/` tags, which are of that batch alone. `histogram_freq` and
    `embeddings_freq` count epochs, and 0 turns them off. `embeddings_metadata` is a file with one label per
    row of an embedding, or a dict of such files by layer name.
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
        super().__init__(update_freq)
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
        self.embeddings_freq = embeddings_freq
        self.embeddings_metadata = embeddings_metadata
        self._writers: dict[str, SummaryWriter] = {}
        self._labels: dict[str, list[str] | None] = {}
        self._purge_step: int | None = None
        self._epoch_start = (0, 0.0)  # the count of batches and the time, as the epoch began

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_writers": {}}

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        if self.embeddings_freq:  # the files may be on the first process's machine alone
            self._labels = replicas().from_first("the labels of the embeddings", self._read_labels)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._epoch_start = self._steps.batches, perf_counter()

    def on_step(self, phase: Phase, batch: int, read_logs: Callable[[], Logs]) -> None:
        super().on_step(phase, batch, read_logs)
        if phase == "train" and self._steps.is_due(self._steps.batches):
            self._attempt(self._add_scalars, "train", "batch_{}", read_logs() | self._speed())

    def on_test_end(self, logs: Logs | None = None) -> None:
        if self.params is not self._fit_params:  # only the epoch's logs tell several validation sets apart
            self._add_evaluation(logs or {})

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        super().on_epoch_end(epoch, self._speed() | (logs or {}))
        self._add_evaluation({key[4:]: one for key, one in (logs or {}).items() if key.startswith("val_")})
        # Every process must help to join a sharded weight, also while writing fails.
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            for name, weight in self.model.module.state_dict().items():
                self._attempt(self._add_weight, name, whole(weight), epoch)
        if self.embeddings_freq and epoch % self.embeddings_freq == 0:
            for name in self._labels:
                weight = self.model.module.get_submodule(name).get_parameter("weight").detach().float()
                self._attempt(self._add_embedding, name, whole(weight), epoch)
        self._attempt(self._flush)

    def state_dict(self) -> dict[str, Any]:
        self._attempt(self._flush)  # a resumed run will not write these steps again
        return super().state_dict()

    def _open(self) -> None:
        # TensorBoard then hides what the broken run wrote after its backup.
        self._purge_step = self._steps.first_unlogged() if self._is_restored else None
        self._writer("validation" if self._began is None else "train")

    def _write_settings(self, settings: dict[str, Any]) -> None:
        lines = "\n".join(f"{name}: {value}" for name, value in settings.items())
        self._writer("train").add_text("settings", textwrap.indent(lines, "    "), 0)
        if self.write_graph:
            self._writer("train").add_text("module", textwrap.indent(repr(self.model.module), "    "), 0)

    def _write(self, axis: Axis, number: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            run = "validation" if key.startswith("val_") else "train"
            tag = f"epoch_{key.removeprefix('val_')}" if axis == "epoch" else key
            self._writer(run).add_scalar(tag, value, number)

    def _close(self, outcome: Outcome) -> None:
        with ExitStack() as closing:
            while self._writers:
                closing.callback(self._writers.popitem()[1].close)

    def _flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()

    def _writer(self, run: str) -> SummaryWriter:
        if run not in self._writers:
            library = require("torch.utils.tensorboard", "The TensorBoard callback", "tensorboard")
            folder = os.path.join(self.log_dir, run)
            self._writers[run] = library.SummaryWriter(folder, purge_step=self._purge_step)
        return self._writers[run]

    def _speed(self) -> Logs:
        batches, started = self._epoch_start
        speed = (self._steps.batches - batches) / (perf_counter() - started)
        return {"steps_per_second": speed} if self.write_steps_per_second else {}

    def _add_scalars(self, run: str, tag: str, logs: Logs) -> None:
        for key, number in numbers_in(logs).items():
            self._writer(run).add_scalar(tag.format(key), number, self._steps.batches)

    def _add_evaluation(self, logs: Logs) -> None:
        self._ensure_open()
        self._attempt(self._add_scalars, "validation", "evaluation_{}_vs_iterations", logs)

    def _add_weight(self, name: str, weight: Any, epoch: int) -> None:
        if isinstance(weight, Tensor) and weight.is_floating_point() and weight.isfinite().any():
            writer, weight = self._writer("train"), weight.float()
            writer.add_histogram(f"{name}/histogram", weight[weight.isfinite()], epoch)
            if self.write_images:
                writer.add_image(f"{name}/image", _as_image(weight), epoch, dataformats="HW")

    def _add_embedding(self, name: str, weight: Tensor, epoch: int) -> None:
        self._writer("train").add_embedding(
            weight, self._labels[name], global_step=epoch, tag=name or "module"
        )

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
