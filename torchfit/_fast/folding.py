"""Convolutions whose weights stay fixed, each joined with the BatchNorm that follows it.

These are all convolutions in evaluation, and those of a frozen base in training.

In eval mode BatchNorm scales and shifts each channel, which the convolution's own weight and bias can do. The
new weight is also put in oneDNN's layout once. oneDNN would otherwise rearrange it at each call, which can be
half of a deep network's time.

Activations are not joined. oneDNN's ReLU would turn NaN into 0, and it gains nothing on slices this small.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchfit._base.torch_internals import write_count
from torchfit._fast.kernels import is_float32, keeps_channels_last
from torchfit._fast.program import Line, Program, values
from torchfit._fast.torch_internals import onednn_convolution

_COPIED_BYTES = 96 << 20  # of all weights together


class CopiedWeights:
    """The weights and statistics of which a program holds its own copy."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights, self.writes = weights, list(map(write_count, weights))
        # A write through `.data` is not counted, so one value for each channel is compared too.
        self.spots = [one.detach()[:, 0, 0, 0] if one.ndim == 4 else one.detach() for one in weights]
        self.values = torch.cat(self.spots) if weights else None

    def are_unchanged(self) -> bool:
        if self.values is None:
            return True
        return self.writes == list(map(write_count, self.weights)) and torch.cat(self.spots).equal(
            self.values
        )


def fold_convolutions(program: Program, changing: set[int]) -> CopiedWeights:
    """`changing` is the memory that training updates."""
    readers, room = program.readers(), _COPIED_BYTES
    changing = changing.union(*(line.writes for line in program.lines))

    def is_fixed(line: Line) -> bool:
        return all(one.bound is not None and one.memory not in changing for one in values(line.args[1:]))

    changes: dict[Line, list[Line]] = {}
    for line in filter(is_fixed, filter(_suits_onednn, program.lines)):
        images, weight, bias, stride, padding, dilation, _, _, groups = line.args
        if weight.bound.nbytes > room:
            continue
        result, fixed = line.results, (weight.bound, bias and bias.bound)
        norm = _norm_after(line, readers)
        norms = [norm] if norm and is_fixed(norm) else []
        for norm in norms:
            result, fixed = norm.results[0], _folded(*fixed, norm)
        pairs = [list(one) * (2 // len(one)) for one in (padding, stride, dilation)]
        if convolve := onednn_convolution(*fixed, (*pairs, groups), images.shape):
            room -= weight.bound.nbytes
            changes[line] = [Line(line.name, convolve, (images,), result)]
            changes.update({norm: [] for norm in norms})
    program.rewrite(changes)
    copied = (one.original for line in changes for one in values(line.args[1:]))
    return CopiedWeights([one for one in copied if one is not None])


def _suits_onednn(line: Line) -> bool:
    if line.name != "convolution" or line.kwargs or line.args[6]:  # which says that it is transposed
        return False
    return all(one.on_cpu for one in line.reads) and is_float32(line) and keeps_channels_last(line)


def _norm_after(convolution: Line, readers: dict[int, list[Line | None]]) -> Line | None:
    """The BatchNorm in eval mode that alone reads the convolution's result, if there is one."""
    result = convolution.results
    norm, *others = readers.get(result.memory, [None])
    if norm is None or others or norm.name != "native_batch_norm" or norm.kwargs:
        return None
    images, *_, is_training, _, _ = norm.args
    normalised, *saved = norm.results
    fits = not is_training and images is result and normalised.is_like(result) and is_float32(norm)
    return norm if fits and not any(one.memory in readers for one in values(saved)) else None


def _folded(weight: Tensor, bias: Tensor | None, norm: Line) -> tuple[Tensor, Tensor]:
    gain, shift, mean, variance = (one and one.bound.double() for one in norm.args[1:5])
    scale = (variance + norm.args[7]).rsqrt() * (1 if gain is None else gain)
    bias = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
    return weight * scale.float().view(-1, 1, 1, 1), bias.float()
