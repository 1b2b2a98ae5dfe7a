"""`model.export`: the module as a file that runs without its Python code, and a check that it does."""

from __future__ import annotations

import inspect
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from torchfit._base.contracts import Columns
from torchfit._base.modes import eval_mode
from torchfit._base.replicas import replicas
from torchfit._base.shards import is_sharded
from torchfit._base.tree import children_of, describe, leaves, map_tensors, tensors, to_numpy
from torchfit._base.undo import preserved, saved_random_state
from torchfit._checkpoint.atomic import FilePath, as_path, check_writable
from torchfit._engine.setup import Setup
from torchfit._steps.batches import Batch
from torchfit._steps.predicting import Predicting
from torchfit.errors import ignored_warnings, require

_ROWS = 3  # of the example. torch takes an axis of length 1 to be fixed.
Run = Callable[[list[Tensor]], list[np.ndarray]]


class _Exported(nn.Module):
    """What `predict` computes, as a function of one tensor for each name."""

    def __init__(self, predicting: Predicting, example: Batch, names: list[str]) -> None:
        super().__init__()
        self.module, self.takes_keywords, x = (
            predicting.forward.module,
            example.passing == "keywords",
            example.x,
        )
        signature = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        )

        def forward(*args: Tensor, **kwargs: Tensor) -> Any:
            given = iter(signature.bind(*args, **kwargs).args)
            return _plain(predicting(Columns(map_tensors(lambda _: next(given), x))).output)

        vars(forward)["__signature__"], self.forward = signature, forward


def _plain(output: Any) -> Any:
    """The tensors of `output` in dicts and tuples, which need no class of the user's to be read."""
    if (children := children_of(output)) is None:
        return output
    parts = {key: _plain(child) for key, child in children.items() if tensors(child)}
    return tuple(parts.values()) if isinstance(output, (tuple, list)) else parts


def _names(tree: Any, name: str, *, is_root: bool = False) -> Iterator[str]:
    if isinstance(tree, Tensor):
        yield re.sub(r"\W|^(?=\d)", "_", name)
    for key, child in (children_of(tree) or {}).items():
        yield from _names(child, key if is_root and isinstance(key, str) else f"{name}_{key}")


def _input_names(batch: Batch, parameters: list[str]) -> list[str]:
    if batch.passing == "positional" and len(parameters) >= len(batch.x):
        return list(_names(dict(zip(parameters, batch.x, strict=False)), "", is_root=True))
    return list(_names(batch.x, next(iter(parameters), "input"), is_root=True))


def _free_axes(tensor: Tensor) -> dict[int, Any]:
    """The rows, and the length of what looks like a sequence, unless the module fixes it."""
    is_sequence = tensor.ndim == 3 or (tensor.ndim == 2 and not tensor.is_floating_point())
    return ({0: Dim.DYNAMIC} if tensor.ndim else {}) | ({1: Dim.AUTO} if is_sequence else {})


def _with_rows(inputs: list[Tensor], rows: int) -> list[Tensor]:
    return [one[torch.arange(rows) % len(one)] if one.ndim else one for one in inputs]


def _write_pt2(
    module: nn.Module, inputs: list[Tensor], names: list[str], path: Path
) -> tuple[Run, list[Any]]:
    def arguments(given: list[Tensor]) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """The file must be called in one way, which is the way that the module was."""
        return ((), dict(zip(names, given, strict=True))) if module.takes_keywords else (tuple(given), {})

    def run(given: list[Tensor]) -> list[np.ndarray]:
        args, kwargs = arguments(given)
        return list(map(to_numpy, tensors(loaded(*args, **kwargs))))

    program = torch.export.export(module, *arguments(inputs), dynamic_shapes=list(map(_free_axes, inputs)))
    program.example_inputs = None  # rows of the user's data must not travel with the file
    torch.export.save(program, path)
    loaded = torch.export.load(path).module()
    shapes = [node.meta["val"].shape for node in program.graph.find_nodes(op="placeholder")[-len(names) :]]
    return run, shapes


def _write_onnx(
    module: nn.Module, inputs: list[Tensor], names: list[str], path: Path
) -> tuple[Run, list[Any]]:
    outputs = [
        f"{one}_output" if one in names else one for one in _names(module(*inputs), "output", is_root=True)
    ]
    axes = [_free_axes(one) | ({0: "batch"} if one.ndim else {}) for one in inputs]
    program: Any = torch.onnx.export(
        module, tuple(inputs), input_names=names, output_names=outputs, dynamic_shapes=axes, verbose=False
    )
    program.save(path)
    session = require("onnxruntime", "ONNX").InferenceSession(path, providers=["CPUExecutionProvider"])
    shapes = {one.name: one.shape for one in session.get_inputs()}

    def run(given: list[Tensor]) -> list[np.ndarray]:
        feed = {name: to_numpy(one) for name, one in zip(names, given, strict=True) if name in shapes}
        return session.run(None, feed)

    return run, [shapes.get(name, ()) for name in names]


_WRITERS = {".onnx": _write_onnx, ".pt2": _write_pt2}


def _trials(inputs: list[Tensor], shapes: list[Any]) -> Iterator[list[Tensor]]:
    """Inputs of other sizes than the example's, on each axis that the file leaves free."""
    yield _with_rows(inputs, 1)
    yield _with_rows(inputs, _ROWS + 2)
    is_free = [len(shape) > 1 and not isinstance(shape[1], int) for shape in shapes]
    if any(is_free):
        yield [
            one[:, : max(2, (one.shape[1] + 1) // 2)].contiguous() if free else one
            for one, free in zip(inputs, is_free, strict=True)
        ]


def _compare(found: list[np.ndarray], expected: list[Tensor], given: list[Tensor]) -> None:
    for value, tensor in zip(found, expected, strict=True):
        wanted = to_numpy(tensor).astype(np.float64)
        share = (
            2e-2 if tensor.is_floating_point() and tensor.itemsize < 4 else 1e-3 * tensor.is_floating_point()
        )
        tolerance = share * np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
        if value.shape != wanted.shape or not np.allclose(value, wanted, 0, tolerance, equal_nan=True):
            raise ValueError(
                f"For the input {describe(given)}, the file gives other results than `predict`. Look for "
                "random numbers in eval mode, and for Python code that depends on sizes or on earlier calls"
            )


def export(setup: Setup, path: FilePath, example: Batch | None) -> None:
    target = Path(as_path(path)).resolve()
    if (write := _WRITERS.get(target.suffix.lower())) is None:
        raise ValueError(f"`export` writes .onnx or .pt2 files, but the path is {os.fspath(path)!r}.")
    for package in ("onnx", "onnxscript", "onnxruntime") if write is _write_onnx else ():
        require(package, "Exporting to ONNX", "onnx onnxscript onnxruntime")
    if is_sharded(setup.module):
        raise ValueError("A sharded module cannot be exported. Call `save_weights`, and export a whole one.")
    if example is None:
        raise ValueError("`export` needs an example of the input. Pass a few rows as `x`.")
    if not all(isinstance(leaf, Tensor) or leaf is None for leaf in leaves(example.x)):
        raise ValueError(f"An exported file takes tensors alone, but the input is {describe(example.x)}.")
    check_writable(target)
    with eval_mode(setup.modules()), preserved(saved_random_state(setup.device)):
        replicas().from_first("the export", lambda: _write_checked(setup, target, example, write))


def _write_checked(setup: Setup, target: Path, example: Batch, write: Callable[..., Any]) -> None:
    predicting, names = setup.predicting(), _input_names(example, setup.state.reader.names)
    predicting.forward.call, predicting.forward.autocast_dtype = setup.module, None
    module = _Exported(predicting, example, names).train(False)
    inputs = _with_rows([one.to(setup.device) for one in tensors(example.x)], _ROWS)
    module(*inputs)  # the first call settles how the module is called, which must not be exported
    # A large ONNX model has its weights in a second file, so a whole folder is written.
    with tempfile.TemporaryDirectory(prefix=".torchfit-", dir=target.parent) as folder:
        try:
            with ignored_warnings():
                run, shapes = write(module, inputs, names, Path(folder, target.name))
            for given in _trials(inputs, shapes):
                _compare(run(given), tensors(module(*given)), given)
        except Exception as error:
            reason = str(error.__cause__ or error).strip()
            raise RuntimeError(f"{target.name} was not written. {reason}") from error
        del run  # Windows renames no file that is open
        for written in sorted(Path(folder).iterdir(), key=lambda one: one.name == target.name):
            written.replace(target.with_name(written.name))
