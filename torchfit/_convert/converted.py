"""`from_keras`, and the Model that it returns."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchfit._base.output_format import is_counted, spread_weight
from torchfit._checkpoint import as_path
from torchfit._convert.building import built, run_source
from torchfit._convert.files import ConversionError, SavedKeras, failing_as, opened
from torchfit._convert.graph import is_keras
from torchfit._convert.source import source_of
from torchfit._convert.training import compile_as_saved
from torchfit._convert.translation import Translation, translate
from torchfit._convert.verify import verify as compare_with_keras
from torchfit._engine.objectives import name_positionals
from torchfit._reading.outputs import pick_target
from torchfit.errors import checks_keywords, ignored_warnings, warn
from torchfit.losses._criterion import Criterion
from torchfit.model import FilePath, Model, setup_of

_FILES = ("model.py", "weights.pt")


def keras_penalty(module: Any) -> Tensor:
    return module.penalty()


class ConvertedModel(Model):
    """A Model whose module came from Keras. Its regularizers, constraints and masks outlast a new `compile`.

    Attributes:
        source: The Python code that defines the module.
    """

    def __init__(self, module: nn.Module, source: str, translation: Translation, device: Any) -> None:
        super().__init__(module, device)
        self.source, self._output_names = source, translation.outputs
        # An override turns fast paths off, so only a model that needs one gets it.
        if hasattr(module, "constrain"):
            self.train_step = self._constrained_step  # type: ignore[method-assign]
        self._is_masked = any(translation.masked_outputs)
        if self._is_masked:
            self.compute_loss = self._masked_loss  # type: ignore[method-assign]

    def compile(self, *positional: Any, **settings: Any) -> None:
        """As Model's. The `penalty` is that of Keras's regularizers, unless you give another or None."""
        own: dict[str, Any] = {"penalty": keras_penalty} if hasattr(self.module, "penalty") else {}
        keywords = {key: settings.get(key) for key in ("optimizer", "loss", "metrics")}
        settings = own | settings | name_positionals(self.module, positional, **keywords)
        names, loss = self._output_names, settings["loss"]
        losses = [loss] * len(names) if isinstance(loss, str) else loss
        if names[1:] and isinstance(losses, (list, tuple)) and len(losses) == len(names):
            settings["loss"] = dict(zip(names, losses, strict=True))  # so the logs keep Keras's names
        if self._is_masked and settings.get("weighted_metrics") is None:  # a mask reaches metrics as weights
            settings["weighted_metrics"] = settings.pop("metrics")
        super().compile(**settings)

    def encode(self, x: Any) -> Any:
        """`x` with its text turned into ids, as the lookup and text layers of the Keras model did."""
        encode = getattr(run_source(self.source), "encode", None)
        if encode is None:
            return x
        names = encode.__code__.co_varnames[: encode.__code__.co_argcount]
        encoded = encode(**x) if isinstance(x, Mapping) else encode(*x) if names[1:] else encode(x)
        return list(encoded) if names[1:] else encoded

    def save_code(self, folder: FilePath) -> None:
        """Write the code as model.py and the present weights as weights.pt. No file is overwritten."""
        folder = Path(as_path(folder, "folder"))
        check_free(folder)
        with ExitStack() as undo:
            for missing in reversed([one for one in (folder, *folder.parents) if not one.exists()]):
                missing.mkdir()
                undo.callback(missing.rmdir)
            for name in _FILES:
                file = (folder / name).open("xb")
                undo.callback((folder / name).unlink)
                with file:
                    if name == "model.py":
                        file.write(self.source.encode())
                    else:
                        torch.save({key: one.cpu() for key, one in self.module.state_dict().items()}, file)
            undo.pop_all()

    def _constrained_step(self, data: Any) -> Mapping[str, Any]:
        logs = super().train_step(data)
        self.module.constrain()  # type: ignore[operator]
        return logs

    def _masked_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """As in Keras, the mean is over the steps that the output's mask keeps."""
        names, kept, scaled = self._output_names, [], []
        state = setup_of(self).state
        criteria = state.require_compiled().objectives.criteria
        for place, mask in enumerate(self.module.output_masks):  # type: ignore[arg-type]
            name = names[place]
            weight = pick_target(sample_weight, name, names)
            if mask is not None:
                weight = mask.float() if weight is None else mask * spread_weight(weight, mask.shape)
            kept.append(weight)
            criterion = criteria.get(name) or criteria.get(f"output_{place + 1}") or criteria.get("")
            if mask is not None and criterion is not None:
                weight = weight * _mean_factor(criterion, mask, pick_target(y, name, names))
            scaled.append(weight)
        loss = super().compute_loss(x, y, y_pred, scaled if names[1:] else scaled[0], training)
        # For the metrics a step counts the same in every batch, however much of that batch is padding.
        if (running := state.running) is not None:
            running.task.record(x, y, y_pred, kept if names[1:] else kept[0])
        return loss


def _mean_factor(criterion: Criterion, mask: Tensor, target: Any) -> Tensor | float:
    """What turns the loss's own mean into that over the steps that `mask` keeps."""
    if criterion.reduction in ("sum", "mean_with_sample_weight"):
        return 1.0
    counted = torch.ones_like(mask)
    # The loss's mean leaves out the labels that it ignores already.
    if criterion.format.encoding in ("sparse", "classes") and target.numel() == mask.numel():
        counted = is_counted(criterion.format, target).reshape(mask.shape)
    return counted.sum() / (counted & mask).sum().clamp(min=1)


def check_free(folder: Path) -> None:
    for name in _FILES:
        if os.path.lexists(folder / name):
            raise FileExistsError(
                f"{str(folder / name)!r} exists, and is not overwritten. Give another folder."
            )


@contextmanager
def _opened_live(model: Any) -> Iterator[SavedKeras]:
    """Keras saves it to a temporary file, so that it is read as any other."""
    with tempfile.TemporaryDirectory(prefix="torchfit-") as folder, ignored_warnings():
        path = Path(folder, "model.keras")
        with failing_as("Keras cannot save it, which a layer of your own may need `get_config` for"):
            try:
                model.save(str(path))
            except TypeError:  # tf.keras can write some of its operations only in the older format
                model.save(str(path := path.with_suffix(".h5")))
        with opened(path, is_trusted=True) as saved:
            yield saved


def _is_live(model: Any) -> bool:
    return hasattr(model, "layers") and any(is_keras(base.__module__) for base in type(model).__mro__)


def convert(
    model: Any,
    weights: FilePath | None,
    custom_layers: Mapping[Any, Callable[..., nn.Module]],
    reference: Callable[[SavedKeras], Any] | None,
    device: Any,
    compiles: bool = True,
) -> tuple[ConvertedModel, list[str]]:
    """The model, and what has not carried over. `reference` gives the Keras model to compare it with."""
    factories = {getattr(key, "__name__", key): factory for key, factory in custom_layers.items()}
    for name, factory in factories.items():
        if isinstance(factory, nn.Module) or not callable(factory):
            raise TypeError(
                f"`custom_layers` needs a function that makes the module for {name!r}, or its class."
            )
    if _is_live(model):
        if weights is not None:
            raise ValueError("`weights` is for a file. A live model has its own.")
        label, reading = f"the Keras model {model.name!r}", _opened_live(model)
    elif not isinstance(model, (str, os.PathLike)):
        raise TypeError(f"`model` must be a path or a Keras model, but is a {type(model).__name__}.")
    else:
        label = repr(path := as_path(model, "model"))
        reading = opened(Path(path), None if weights is None else Path(as_path(weights, "weights")))
    try:
        with reading as saved:
            translation = translate(saved, factories)
            with failing_as("its settings do not make a torch module"):
                source = source_of(translation)
                net = built(source, translation, saved.weights)
            if reference is not None:
                compare_with_keras(translation, net, reference(saved))
            result = ConvertedModel(net, source, translation, device)
            if saved.compiled and compiles:
                compile_as_saved(result, saved, translation)
    except ConversionError as error:
        raise ConversionError(f"Cannot convert {label}: {error}") from error.__cause__
    if translation.model.saved_class not in ("Model", "Functional", "Sequential"):
        translation.found.note(f"The methods of {translation.model}, such as a `train_step`, are left out.")
    return result, list(translation.found.notes)


@checks_keywords
def from_keras(
    model: Any,
    *,
    weights: FilePath | None = None,
    custom_layers: Mapping[Any, Callable[..., nn.Module]] | None = None,
    verify: bool = True,
    device: str | int | torch.device | None = None,
) -> ConvertedModel:
    """A trained Keras model as a torch module in a Model, compiled as it was. No code in a file runs.

    Args:
        model: The path of a `.keras` or `.h5` file or of a JSON architecture, or a live Keras model.
        weights: The file of weights for a JSON architecture.
        custom_layers: For a class, a layer's name or an activation's name, a function that returns the module
            to use. It may take the layer's `config`, and then its `weights` as a dict of tensors.
        verify: Compare the predictions of a live model with the module's, and refuse a mismatch.
        device: As for `Model`.
    """
    reference = (lambda _: model) if verify and _is_live(model) else None
    result, notes = convert(model, weights, custom_layers or {}, reference, device)
    if notes:
        warn("\n- ".join(["Not all of the Keras model carries over:", *notes]))
    return result
