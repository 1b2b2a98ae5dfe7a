"""Quicker ways to do single operations on the CPU, chosen by shapes and the kind of processor."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchfit._fast.program import Line, Program, is_channels_last, values
from torchfit._fast.torch_internals import OneThread, onednn_product

# Below these sizes, handing work to a second core costs more than it saves.
_SMALL_TENSOR, _SMALL_PRODUCT, _SMALL_STEP = 1 << 16, 1 << 21, 1 << 24
LARGE_PRODUCT = 1 << 20  # multiplications that repay oneDNN's 10 µs for each call
_SHORT_SUM = 1 << 8
_VECTOR = 16  # floats in the widest register
_PRODUCTS = ("mm", "conv", "rnn", "attention")

Kernel = Callable[..., Any]


def threads_for(program: Program) -> AbstractContextManager[Any]:
    """What to replay the program in."""
    work = list(map(_multiplications, program.lines))
    used = [value for line in program.lines for value in (*line.reads, *values(line.results))]
    is_small = max(work, default=0) <= _SMALL_PRODUCT and sum(work) <= _SMALL_STEP
    is_small = is_small and all(value.on_cpu and value.size <= _SMALL_TENSOR for value in used)
    return OneThread() if is_small else nullcontext()


def _multiplications(line: Line) -> float:
    """Exact for a matrix product, and an estimate for its kin."""
    if not any(word in line.name for word in _PRODUCTS):
        return 0
    sizes = sorted(value.size for value in (*line.reads, *values(line.results)))
    return math.sqrt(math.prod(sizes[-3:]))


@cache
def prefers_onednn() -> bool:
    """On AMD's processors MKL leaves AVX-512 unused, and oneDNN multiplies twice as fast."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"


def choose_kernels(program: Program) -> None:
    readers = program.readers()
    for line in program.lines:
        if line.kwargs or not all(value.on_cpu for value in line.reads):
            continue
        kernel = None
        if line.name in ("mm", "addmm") and not line.writes:
            kernel = _product(line)
        elif line.name == "native_batch_norm" and line.args[5]:
            kernel = _batch_norm(line)
        elif line.name == "native_batch_norm_backward" and line.args[7]:
            kernel = _batch_norm_backward(line)
        elif line.name == "bernoulli":
            kernel = _bernoulli(line)
        elif line.name == "max_pool2d_with_indices" and line.results[1].memory not in readers:
            kernel = _max_pool(line)
        line.function = kernel or line.function


def is_float32(line: Line) -> bool:
    return all(value.dtype is torch.float32 for value in line.reads)


def _product(line: Line) -> Kernel | None:
    *bias, left, right = line.args
    (rows, inner), columns = left.shape, right.shape[1]
    # oneDNN copies a transposed left side, which a narrow result does not repay.
    gains = rows * inner * columns >= LARGE_PRODUCT and (left.is_contiguous or columns >= min(inner, 96))
    fits = right.stride in ((columns, 1), (1, inner)) and line.results.is_contiguous
    fits &= all(one.shape == (columns,) and one.is_contiguous for one in bias)
    product = onednn_product() if gains and fits and is_float32(line) and prefers_onednn() else None
    if product is None:
        return None
    return (lambda bias, left, right: product(left, right, bias)) if bias else product


def keeps_channels_last(line: Line) -> bool:
    return all(is_channels_last(one.shape, one.stride) for one in (line.args[0], values(line.results)[0]))


def _batch_norm(line: Line) -> Kernel | None:
    """With channels last, torch's one long sum for each channel loses three digits. Short sums keep them."""
    channels = line.args[0].shape[1]
    count = line.args[0].size // channels
    if count <= 8 * _SHORT_SUM or not keeps_channels_last(line):
        return None
    rows = next(size for size in range(_SHORT_SUM, 0, -1) if count % size == 0)
    # Its values are never read. Its dtype tells the kernel the precision of the result.
    unused = torch.zeros(count // rows * channels, dtype=line.results[1].dtype, device="cpu")

    def normalise(images: Tensor, weight: Any, bias: Any, *settings: Any) -> tuple[Tensor, Tensor, Tensor]:
        running_mean, running_var, _, momentum, eps = settings
        parts = torch.batch_norm_update_stats(images.permute(0, 2, 3, 1).view(rows, -1), unused, None, 0)
        means, variances = (part.view(-1, channels) for part in parts)
        mean = means.mean(0)
        variance = variances.add_(means.sub_(mean).square_()).mean(0)
        if running_mean is not None:
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * (count / (count - 1)), momentum)
        result = torch.native_batch_norm(images, weight, bias, mean, variance, False, 0, eps)[0]
        return result, mean, variance.add_(eps).rsqrt_()

    return normalise


def _batch_norm_backward(line: Line) -> Kernel | None:
    """torch's kernel is slow unless a pixel's channels fill whole vectors. Those of several pixels do."""
    of_result, images, weight = line.args[:3]
    channels = images.shape[1]
    count = images.size // channels
    pixels = math.gcd(count, _VECTOR * 2)
    if channels % _VECTOR == 0 or channels * pixels % _VECTOR or images.size <= _SMALL_TENSOR or not weight:
        return None
    if not (
        all(line.args[-1]) and of_result.is_like(images) and keeps_channels_last(line) and is_float32(line)
    ):
        return None
    result = line.results[0]

    def differentiate(of_result: Tensor, images: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        mean, inverse_deviation, _, eps, _ = rest[2:]
        of_result, images = (
            one.permute(0, 2, 3, 1).view(-1, pixels * channels) for one in (of_result, images)
        )
        weight, mean, inverse = torch.stack([weight, mean, inverse_deviation]).repeat(1, pixels)
        _, *parts = torch.ops.aten.native_batch_norm_backward(
            of_result, images, weight, None, None, mean, inverse, True, eps, [False, True, True]
        )
        sums = torch.stack(parts).view(2, pixels, channels).sum(1)
        gain = weight * inverse
        slope, shift = sums.repeat(1, pixels).mul_(gain).div_(-count)
        centred = images - mean
        of_images = torch.addcmul(shift, centred, slope * inverse, out=centred).addcmul_(of_result, gain)
        return of_images.as_strided(result.shape, result.stride), sums[0].clone(), sums[1].clone()

    return differentiate


def _max_pool(line: Line) -> Kernel | None:
    """torch's kernel also writes the indices, which take twice the memory of the result."""
    if line.args[1:] not in (([2, 2],), ([2, 2], [2, 2])) or not keeps_channels_last(line):
        return None
    pooled = line.results[0]
    height, width = (2 * size for size in pooled.shape[2:])

    def pool(images: Tensor, *_: Any) -> tuple[Tensor, None]:
        rows = torch.maximum(images[:, :, 0:height:2, :width], images[:, :, 1:height:2, :width])
        result = images.new_empty_strided(pooled.shape, pooled.stride)
        return torch.maximum(rows[..., 0::2], rows[..., 1::2], out=result), None

    return pool


def _bernoulli(line: Line) -> Kernel | None:
    """Dropout's kernel branches on each number that it draws. Drawing first takes a third of the time."""
    fits = line.writes and len(line.reads) == 1 and line.args[0].is_contiguous and line.args[0].size >= 2048
    return _fill_mask if fits and _draws_as_torch_does() else None


def _fill_mask(mask: Tensor, keep: float = 0.5, generator: torch.Generator | None = None) -> Tensor:
    for part in mask.view(-1).chunk(1 + (mask.numel() >> 15)):  # each stays in the cache
        torch.lt(
            torch.rand(part.shape, dtype=torch.float64, device="cpu", generator=generator), keep, out=part
        )
    return mask


@cache
def _draws_as_torch_does() -> bool:
    """Some builds draw a mask in another way."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    mask = torch.empty(4096, device="cpu")
    same = torch.equal(_fill_mask(mask.clone(), 0.7, ours), mask.bernoulli_(0.7, generator=theirs))
    return same and torch.equal(ours.get_state(), theirs.get_state())
