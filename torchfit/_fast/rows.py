"""A proof, from the operations of two small batches, that a module treats each row on its own.

The two traces are read side by side: a tensor's rows lie on the one axis whose length differs.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from itertools import count
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfit._base.torch_internals import SPATIAL, Operator, observe_operators, words
from torchfit._base.tree import leaves
from torchfit._fast.program import Refusal

# Besides those that torch tags as pointwise.
_ELEMENTWISE = words(
    """to_copy clone copy detach alias lift_fresh fill zero where masked_fill zeros_like ones_like full_like
    empty_like relu gelu silu mish elu celu leaky_relu hardtanh hardswish hardsigmoid threshold softplus
    prelu_kernel rrelu_with_noise log_sigmoid_forward floor_divide eq ne lt le gt ge abs and or ior iand"""
)
_MOVES_AXES = words("t transpose permute unsqueeze squeeze")
_RESHAPES = words("view unsafe_view")
_FILLS = words("zeros ones full empty new_zeros new_ones new_full new_empty")
_ALONG_DIM = words(
    """softmax safe_softmax log_softmax sum mean prod amax amin max min argmax argmin any all var std var_mean
    std_mean logsumexp linalg_vector_norm cumsum cumprod sort topk flip roll glu cat stack slice select unbind
    split split_with_sizes unsafe_split index_select gather unfold"""
)
# These work on each item of axis 0, and name the inputs that may have rows.
_PER_ITEM = {
    **dict.fromkeys(["convolution", "native_group_norm"], ("input",)),
    **dict.fromkeys(["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"], ("input",)),
    **dict.fromkeys(["pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col"], ("self",)),
    **dict.fromkeys(
        ["thnn_fused_lstm_cell", "thnn_fused_gru_cell"], ("input_gates", "hidden_gates", "hx", "cx")
    ),
    "transformer_encoder_layer_fwd": ("src", "mask"),
    "native_multi_head_attention": ("query", "key", "value", "mask"),
}
_LEFT_FACTORS = {"mm": "self", "bmm": "self", "mv": "self", "addmm": "mat1", "baddbmm": "batch1"}
_SHAPE_ARGUMENTS = ("size", "repeats", "N")


class TracedTensor(NamedTuple):
    """A tensor in a trace."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class TracedStep(NamedTuple):
    operator: Operator
    arguments: dict[str, Any]
    results: list[TracedTensor]


class RowAxis(NamedTuple):
    """Index i of `axis` belongs to row i // run % rows. Flattening (N, T, C) to (N * T, C) makes run T."""

    axis: int
    run: int
    per_row: int  # the length of the axis, divided by the rows


class Trace:
    """The operations and shapes of one call. Random draws and batch statistics are refused."""

    def __init__(self, forward: Callable[[Any], Any], batch: Any, rows: int) -> None:
        self.rows = rows
        self.steps: list[TracedStep] = []
        self._numbers = count()
        self._nodes: dict[int, tuple[weakref.ref[Tensor], TracedTensor]] = {}
        with observe_operators(self._observe):
            output = forward(batch)
        outputs = [leaf for leaf in leaves(output) if leaf is not None]
        if not outputs or not all(isinstance(leaf, Tensor) for leaf in outputs):
            raise Refusal("it returns something other than tensors")
        self.returned = [self._describe(tensor) for tensor in outputs]

    def _describe(self, value: Any, is_new: bool = False) -> Any:
        if not isinstance(value, Tensor):
            return [self._describe(item) for item in value] if isinstance(value, (list, tuple)) else value
        entry = self._nodes.get(id(value))
        if is_new or entry is None or entry[0]() is not value:
            if value.is_nested or value.layout != torch.strided:
                raise Refusal("it uses sparse or nested tensors")
            entry = weakref.ref(value), TracedTensor(next(self._numbers), tuple(value.shape), value.dtype)
            self._nodes[id(value)] = entry
        return entry[1]

    def _observe(
        self, operator: Operator, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        name, given = operator.name, operator.bind(args, kwargs)
        training = given.get("training", given.get("train"))
        if (
            "nondeterministic_seeded" in operator.tags
            and training is not False
            and given.get("dropout_p") != 0
        ):
            raise Refusal(f"it draws random numbers ({name})")
        if "batch_norm" in name and training:
            raise Refusal("it normalises with the statistics of its input")
        arguments = {key: self._describe(value) for key, value in given.items()}
        if name == "lift_fresh":  # torch.tensor(len(x))
            arguments["values"] = given["self"].tolist()
        result = run(*args, **kwargs) if operator.writes else _blank(name, run, args, kwargs)
        results = [
            item for item in (result if isinstance(result, (tuple, list)) else [result]) if item is not None
        ]
        if results and not isinstance(results[0], Tensor):
            raise Refusal("it reads the values of a tensor in Python")
        nodes = [self._describe(item, is_new=True) for item in results if isinstance(item, Tensor)]
        self.steps.append(TracedStep(operator, arguments, nodes))
        return result


def _blank(name: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A result of the right shape. No value is read, so the costly operations give zeros."""
    if name == "convolution":
        empty = run(args[0][:0], *args[1:], **kwargs)
        return empty.new_zeros(len(args[0]), *empty.shape[1:])
    if name in ("mm", "addmm", "bmm") and args[-2].shape[-1] == args[-1].shape[-2]:
        return args[-2].new_zeros(*args[-2].shape[:-1], args[-1].shape[-1])
    return run(*args, **kwargs)


class Proof:
    """Checks one trace against another. Making it raises `Refusal` if rows may affect each other."""

    def __init__(self, first: Trace, second: Trace) -> None:
        self.rows, self._other_rows = first.rows, second.rows
        self.bytes_per_row = 1  # of the largest tensor
        self.steps_with_rows: list[TracedStep] = []
        self._layouts: dict[int, RowAxis | None] = {}
        # Further results of an operation that may mix rows. They are harmless unless they are used.
        self._mixed: dict[int, str] = {}
        for step, other in zip(first.steps, second.steps, strict=False):
            if step.operator is not other.operator:
                raise Refusal("it runs other operations for another batch size")
            self._check(step, other)
        if len(first.steps) != len(second.steps) or len(first.returned) != len(second.returned):
            raise Refusal("it runs other operations for another batch size")
        if any(
            self._layout(*pair) != (0, 1, 1) for pair in zip(first.returned, second.returned, strict=True)
        ):
            raise Refusal("it returns a tensor without one item per row on its first axis")

    def _row_axis(self, node: TracedTensor, other: TracedTensor) -> int | None:
        if node.shape == other.shape:
            return None
        axes = [axis for axis, (a, b) in enumerate(zip(node.shape, other.shape, strict=False)) if a != b]
        if len(axes) != 1 or len(node.shape) != len(other.shape):
            raise Refusal("it pairs rows with each other")
        per_row, left = divmod(node.shape[axes[0]], self.rows)
        if left or other.shape[axes[0]] != per_row * self._other_rows:
            raise Refusal("it makes a tensor whose length is no multiple of the batch size")
        self.bytes_per_row = max(self.bytes_per_row, prod(node.shape) * node.dtype.itemsize // self.rows)
        return axes[0]

    def _layout(self, node: TracedTensor, other: TracedTensor) -> RowAxis | None:
        if node.number != other.number:
            raise Refusal("it runs other operations for another batch size")
        if node.number in self._mixed:
            raise Refusal(f"it mixes rows ({self._mixed[node.number]})")
        if node.number not in self._layouts:  # an input, or a tensor that was there before
            axis = self._row_axis(node, other)
            if axis is not None and (axis or node.shape[0] != self.rows):
                raise Refusal("it gets an input without one item per row on its first axis")
            self._layouts[node.number] = None if axis is None else RowAxis(0, 1, 1)
        return self._layouts[node.number]

    def _inputs(self, step: TracedStep, other: TracedStep) -> list[tuple[str, TracedTensor, RowAxis]]:
        """The arguments that have rows. All other arguments, shapes aside, must agree."""
        found = []
        for key, value in step.arguments.items():
            twin = other.arguments[key]
            if isinstance(value, list) and len(value) != len(twin):
                raise Refusal("it runs other operations for another batch size")
            for a, b in zip(value, twin, strict=True) if isinstance(value, list) else [(value, twin)]:
                if isinstance(a, TracedTensor) and isinstance(b, TracedTensor):
                    if layout := self._layout(a, b):
                        found.append((key, a, layout))
                elif a != b and (key not in _SHAPE_ARGUMENTS or step.operator.name == "unfold"):
                    raise Refusal(f"it computes with the batch size ({step.operator.name})")
        return found

    def _check(self, step: TracedStep, other: TracedStep) -> None:
        name, inputs = step.operator.name, self._inputs(step, other)
        if name in _FILLS:  # new_zeros takes only the type from its tensor
            inputs = []
        if len(step.results) != len(other.results) or (inputs and not _keeps_rows_apart(step, inputs)):
            raise Refusal(f"it may mix rows ({name})")
        for node, twin in zip(step.results, other.results, strict=True):
            axis = self._row_axis(node, twin)
            layout = None if axis is None else self._place(step, inputs, node, axis)
            self._layouts[node.number] = layout
            if layout is None and (inputs or axis is not None):
                if node is step.results[0]:
                    raise Refusal(
                        f"it mixes rows ({name})" if inputs else f"it tells rows apart by position ({name})"
                    )
                self._mixed[node.number] = name
        if inputs:
            self.steps_with_rows.append(step)

    def _place(
        self, step: TracedStep, inputs: list[tuple[str, TracedTensor, RowAxis]], node: TracedTensor, axis: int
    ) -> RowAxis | None:
        """How the rows lie in the result `node`, or None if that is not known."""
        name, per_row = step.operator.name, node.shape[axis] // self.rows
        if not inputs:  # all rows must be alike
            source = step.arguments["self"].shape if name == "repeat" else ()
            tiled = (1,) * (len(node.shape) - len(source)) + source
            alike = name in _FILLS or (name in ("expand", "repeat") and tiled[axis] == 1)
            return RowAxis(axis, per_row, per_row) if alike else None
        _, source_node, layout = inputs[0]
        if name in _RESHAPES:
            stride = layout.run * prod(source_node.shape[layout.axis + 1 :])
            run, left = divmod(stride, prod(node.shape[axis + 1 :]))
            return None if left or per_row % run else RowAxis(axis, run, per_row)
        return layout._replace(axis=axis) if per_row == layout.per_row else None


def _keeps_rows_apart(step: TracedStep, inputs: list[tuple[str, TracedTensor, RowAxis]]) -> bool:
    """Whether the operation is known not to act along the rows. That it keeps them is checked apart."""
    name, arguments = step.operator.name, step.arguments
    key, node, (axis, run, per_row) = inputs[0]
    axes, rank = {key: layout.axis for key, _, layout in inputs}, len(node.shape)
    same_axis = all(layout.axis == axis for _, _, layout in inputs)
    if any(layout[1:] != (run, per_row) for _, _, layout in inputs):
        return False
    if name == "squeeze" and per_row == 1 and axis in _dims(arguments, rank):
        raise Refusal("it squeezes away the rows of a batch of one")
    if "pointwise" in step.operator.tags or name in _ELEMENTWISE | _MOVES_AXES | _RESHAPES:
        return True
    if name in ("expand", "repeat", "embedding", "native_layer_norm", "fused_rms_norm"):
        return axes.keys() <= {"self", "indices", "input"}
    if name == "gather" and key != "self":  # row i of a table would go to the batch's row i
        return axis in _dims(arguments, rank)
    if name in _ALONG_DIM:
        whole = name == "slice" and not arguments["start"] and (arguments["end"] or 0) >= 2**62
        lookup = name == "index_select" and key == "index"
        return whole or lookup or name == "stack" or (same_axis and axis not in _dims(arguments, rank))
    if name == "index":
        indices = arguments["indices"]
        if any(index and index.dtype in (torch.bool, torch.uint8) for index in indices):
            raise Refusal("it selects by a mask, so its shapes depend on the data")
        return key != "self" or axis >= len(indices) or indices[axis] is None
    if name in _PER_ITEM or name.startswith(SPATIAL):
        return same_axis and axis == 0 and axes.keys() <= set(_PER_ITEM.get(name, ("self",)))
    if name in _LEFT_FACTORS:
        return axes.get(_LEFT_FACTORS[name]) != len(arguments[_LEFT_FACTORS[name]].shape) - 1
    if name == "linear":  # one operator on MPS, where other devices show its matrix product
        return axes.keys() == {"input"} and axis < rank - 1
    if name.startswith("scaled_dot_product"):
        return same_axis and axis < rank - 2
    if name in ("tril", "triu"):
        return axis < rank - 2
    if name == "constant_pad_nd":
        return not any(arguments["pad"][2 * (rank - 1 - axis) :][:2])
    if name in ("mkldnn_rnn_layer", "cudnn_rnn"):
        return axes.get("input") == (0 if name == "cudnn_rnn" and arguments["batch_first"] else 1)
    if name == "as_strided":  # how global average pooling marks its result as channels-last
        channels = node.shape[1]
        return node.shape[2:] == (1, 1) and arguments["stride"] == [channels, 1, channels, channels]
    return False


def _dims(arguments: dict[str, Any], rank: int) -> list[int]:
    """The axes that an operation acts along; all of them if it names none."""
    dims = next((arguments[key] for key in ("dim", "dims", "dimension") if key in arguments), None)
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]
