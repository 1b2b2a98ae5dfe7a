"""Short trial runs that find a learning rate and a batch size, and leave the model as it was."""

from __future__ import annotations

import copy
import gc
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from torchfit._base.contracts import Logs
from torchfit._base.devices import is_host, is_out_of_memory
from torchfit._base.shards import is_sharded
from torchfit._base.tree import tensors
from torchfit._base.undo import Undo, preserved, saved_items, saved_random_state
from torchfit._data import Source, open_source
from torchfit.callbacks import Callback
from torchfit.callbacks._history import new_figure
from torchfit.errors import NonFiniteError, check_count, warn
from torchfit.model import Model, setup_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The system kills a process that runs out of main memory, so there the search stops at this many bytes of
# layer outputs per batch.
CPU_MEMORY_LIMIT = 2 << 30
_SMOOTHED_BATCHES = 9


@dataclass(frozen=True)
class LearningRateSearch:
    """`losses[i]` is the loss of the batch that was trained at `learning_rates[i]`."""

    suggestion: float | None
    learning_rates: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)

    def plot(self) -> Figure:
        """Draw the loss against the learning rate, with the suggestion marked."""
        figure = new_figure(5.5, 3.6)
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="loss")
        axes.plot(self.learning_rates, self.losses, color="C0", alpha=0.3, label="each batch")
        axes.plot(self.learning_rates, _smoothed(self.losses), color="C0", label="smoothed")
        if self.suggestion is not None:
            axes.axvline(self.suggestion, color="C3", ls="--", label=f"suggestion: {self.suggestion:.2g}")
        # The losses of a run that has diverged would flatten the rest.
        low, start = min(self.losses), max(self.losses[:_SMOOTHED_BATCHES])
        if low < start:
            axes.set_ylim(low - (start - low) / 20, start + (start - low) / 2)
        axes.grid(alpha=0.3)
        axes.legend()
        return figure


def find_learning_rate(
    model: Model,
    x: Any,
    y: Any = None,
    batch_size: int | None = None,
    min_rate: float = 1e-6,
    max_rate: float = 10.0,
    steps: int = 100,
    class_weight: Any = None,
    sample_weight: Any = None,
) -> LearningRateSearch:
    """Train for `steps` batches at a rising rate, and suggest a tenth of the rate with the lowest loss.

    The search ends early once the loss has diverged. The model and the random state stay as they were.
    """
    check_count("steps", steps or 0, 2 * _SMOOTHED_BATCHES)
    if not 0 < min_rate < max_rate < math.inf:
        raise ValueError(
            f"`min_rate` must be above 0 and below `max_rate`, but they are {min_rate!r} and {max_rate!r}."
        )
    sweep = _Sweep(np.geomspace(min_rate, max_rate, steps).tolist())
    source = _open(model, x, y, batch_size)
    with _stand_in(model, source) as trial:
        data = {"x": x, "y": y, "batch_size": batch_size} | source.trial_arguments(None)
        weights = {"class_weight": class_weight, "sample_weight": sample_weight}
        trial.fit(**data, epochs=steps, verbose=0, callbacks=[sweep], **weights)
    rates, smoothed = sweep.rates[: len(sweep.losses)], _smoothed(sweep.losses)
    lowest = int(np.argmin(smoothed))
    if lowest >= _SMOOTHED_BATCHES and rates[lowest] / 10 >= min_rate:
        return LearningRateSearch(rates[lowest] / 10, rates, sweep.losses)
    warn(f"The loss did not fall beyond the first rates, so none is suggested. Lower min_rate={min_rate}.")
    return LearningRateSearch(None, rates, sweep.losses)


def _smoothed(losses: Sequence[float]) -> list[float]:
    reach = _SMOOTHED_BATCHES // 2
    return [fmean(losses[max(at - reach, 0) : at + reach + 1]) for at in range(len(losses))]


class _Sweep(Callback):
    def __init__(self, rates: list[float]) -> None:
        self.rates = rates
        self.losses: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        running = setup_of(self.model).state.running
        assert running is not None
        running.tracker.reset()  # so that the logs are of this batch alone
        self.model.optimizer.learning_rate = self.rates[len(self.losses)]

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if not logs or "loss" not in logs:
            raise ValueError(
                f"The search needs `train_step` to return 'loss', but it logs {[*(logs or ())]}."
            )
        if not math.isfinite(logs["loss"]):  # a batch of padding alone, or divergence, which `fit` ends
            return
        self.losses.append(logs["loss"])
        start, latest = fmean(self.losses[:_SMOOTHED_BATCHES]), fmean(self.losses[-_SMOOTHED_BATCHES:])
        self.model.stop_training = len(self.losses) == len(self.rates) or latest > start + 3 * abs(start)

    def on_non_finite(self, error: NonFiniteError) -> bool:
        return bool(self.losses)  # before any update, the rate is not the cause


def find_batch_size(model: Model, x: Any, y: Any = None, max_batch_size: int | None = None) -> int:
    """The largest power of two that trains within memory, up to the rows of `x` and `max_batch_size`.

    On the CPU, memory means 2 GiB of layer outputs. The model and the random state stay as they were.
    """
    check_count("max_batch_size", max_batch_size)
    source = _open(model, x, y, None)
    if source.batch_size is None:
        raise ValueError(
            "`x` holds ready batches, whose size cannot be changed. Pass arrays, a Dataset, or a DataLoader "
            "that has a `batch_size`."
        )
    rows = source.dataset_rows
    if rows is None and max_batch_size is None:
        raise ValueError("`x` has no length, so the search has no end. Pass `max_batch_size`.")
    limit = min(rows or math.inf, max_batch_size or math.inf)
    size = 1

    def batches_of(rows: int) -> dict[str, Any]:
        return {"x": x, "y": y, "batch_size": rows} | source.trial_arguments(rows)

    with _stand_in(model, source) as trial:
        try:
            while 2 * size <= limit:
                # A second step holds the optimizer's state and accumulated gradients as well.
                steps = 2 if 4 * size <= (rows or 0) else 1
                used = _bytes_per_step(trial, batches_of(2 * size), steps)
                size *= 2
                if is_host(model.device) and 2 * used > CPU_MEMORY_LIMIT:
                    break
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        gc.collect()  # the failed step's tensors, which its traceback held
        if size == 1:  # tried last, since BatchNorm refuses it
            _bytes_per_step(trial, batches_of(1), 1)
    return size


def _bytes_per_step(trial: Model, data: dict[str, Any], steps: int) -> int:
    """Train for some steps, and add up what the module and its layers put out in each."""
    outputs: list[int] = []

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        outputs.extend(one.numel() * one.element_size() for one in tensors(output))

    with ExitStack() as hooks:
        if is_host(trial.device):
            hooks.enter_context(nn.modules.module.register_module_forward_hook(note))
        trial.fit(**data, steps_per_epoch=steps, verbose=0)
    return sum(outputs) // steps


def _open(model: Model, x: Any, y: Any, batch_size: int | None) -> Source:
    source = open_source(
        x, y, training=True, batch_size=batch_size, columns=dict(setup_of(model).state.columns)
    )
    if source.one_shot:
        raise ValueError(
            "`x` is a one-shot iterator, and the search would use up its batches. Pass a list, a DataLoader "
            "or another object that can be iterated again."
        )
    return source


@contextmanager
def _stand_in(model: Model, source: Source) -> Iterator[Model]:
    """A copy of `model` without its schedule. It borrows the module, so the device holds no second one."""
    setup = setup_of(model)
    setup.state.require_compiled()
    if is_sharded(setup.module):
        raise ValueError("A sharded module cannot be tried out and put back. Search without `shard=True`.")
    setup.place()
    owners = nn.ModuleList(setup.modules())
    parts, weights = list(owners.modules()), [*owners.parameters(), *owners.buffers()]
    if any(map(nn.parameter.is_lazy, weights)):  # their first call cannot be undone, so they are copied
        parts, weights = [], []
    attributes = [held for part in parts for held in (vars(part), *vars(part).values())]
    undos = [undo for held in (*attributes, *weights) for undo in _set_aside(held)]
    with preserved(*reversed(undos), saved_random_state(model.device, source.generators)):
        trial = copy.deepcopy(model, {id(one): one for one in (*parts, *weights)})
        state = setup_of(trial).state
        state.require_compiled().optimization.drop_schedule()
        if state.module_hooks:
            state.module_hooks.drop_schedule()
        yield trial


def _set_aside(held: object) -> Iterator[Undo]:
    """What restores a weight or an attribute that `forward` may change. A gradient is taken off meanwhile."""
    if isinstance(held, (dict, list, deque)):
        yield saved_items(held)
    elif isinstance(held, torch.Generator):
        yield partial(held.set_state, held.get_state())
    elif isinstance(held, Tensor):
        yield partial(_put_back, held, held.detach().to("cpu", copy=True))
        if held.is_leaf:
            yield partial(setattr, held, "grad", held.grad)
            held.grad = None


def _put_back(weight: Tensor, saved: Tensor) -> None:
    # A constant buffer may be an expanded view, which cannot be written to.
    if weight.layout is not torch.strided or not torch.equal(weight.cpu(), saved):
        weight.detach().copy_(saved)
