"""Convolutions whose weights stay fixed, each joined with the BatchNorm that follows it.

In eval mode BatchNorm scales and shifts each channel, which the convolution's own weight and bias can do. The
new weight is also put in oneDNN's layout once. oneDNN would otherwise rearrange it at each call, which can be
half of a deep network's time.

Activations are not joined. oneDNN's ReLU would turn NaN into 0, and it gains nothing on slices this small.
"""

from __future__ import annotations

from torch import Tensor

from torchfit._fast.kernels import is_float32, keeps_channels_last
from torchfit._fast.program import Line, Program, values
from torchfit._fast.torch_internals import onednn_convolution

_COPIED_BYTES = 96 << 20  # of all weights together


def fold_convolutions(program: Program) -> list[Tensor]:
    """Returns the tensors whose present values the program now relies on."""
    readers, room = program.readers(), _COPIED_BYTES
    changes: dict[Line, list[Line]] = {}
    for line in filter(_suits_onednn, program.lines):
        images, weight, bias, stride, padding, dilation, _, _, groups = line.args
        if weight.bound.nbytes > room:
            continue
        result, fixed = line.results, (weight.bound, bias and bias.bound)
        if norm := _norm_after(line, readers):
            result, fixed = norm.results[0], _folded(*fixed, norm)
        pairs = [list(one) * (2 // len(one)) for one in (padding, stride, dilation)]
        if convolve := onednn_convolution(*fixed, (*pairs, groups), images.shape):
            room -= weight.bound.nbytes
            changes[line] = [Line(line.name, convolve, (images,), result)]
            changes.update({norm: []} if norm else {})
    program.rewrite(changes)
    return [one.original for line in changes for one in line.reads if one.original is not None]


def _suits_onednn(line: Line) -> bool:
    if line.name != "convolution" or line.kwargs or line.args[6]:  # which says that it is transposed
        return False
    is_fixed = all(one.bound is not None and one.on_cpu for one in values(line.args[1:]))
    return is_fixed and is_float32(line) and keeps_channels_last(line)


def _norm_after(convolution: Line, readers: dict[int, list[Line | None]]) -> Line | None:
    """The BatchNorm with fixed statistics that alone reads the convolution's result, if there is one."""
    result = convolution.results
    norm, *others = readers.get(result.memory, [None])
    if norm is None or others or norm.name != "native_batch_norm" or norm.kwargs:
        return None
    images, *statistics, is_training, _, _ = norm.args
    normalised, *saved = norm.results
    is_fixed = not is_training and all(one.bound is not None for one in values(statistics))
    fits = images is result and normalised.is_like(result) and is_float32(norm)
    return norm if is_fixed and fits and not any(one.memory in readers for one in values(saved)) else None


def _folded(weight: Tensor, bias: Tensor | None, norm: Line) -> tuple[Tensor, Tensor]:
    gain, shift, mean, variance = (one and one.bound.double() for one in norm.args[1:5])
    scale = (variance + norm.args[7]).rsqrt() * (1 if gain is None else gain)
    bias = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
    return weight * scale.float().view(-1, 1, 1, 1), bias.float()
