"""Runs the convolutions of a recording with channels last, which the CPU's kernels prefer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchfit._base.torch_internals import Operator
from torchfit._base.tree import tensors
from torchfit._fast.program import Refusal, is_channels_last
from torchfit._fast.recorder import Recorder

# With channels last, BatchNorm's gradients are summed one float32 at a time, which loses digits past this.
_LONGEST_SUM = 1 << 18
# A trained weight is rearranged at each call. That does not pay if it is this many times the input's size.
_HEAVY_WEIGHT = 4
_CHANNELS_OF_A_BLOCK = 16


def _has_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.stride(1) == 1 and tensor.stride(3) == tensor.shape[1]


def _has_one_layout(tensor: Tensor) -> bool:
    """Whether both layouts are the same, as for the result of global average pooling."""
    return tensor.is_contiguous() and (tensor.ndim == 1 or tensor.shape[2:] == (1, 1))


def _corrupts_memory(weight: Tensor, given: dict[str, Any]) -> bool:
    """oneDNN's gradient of a strided 1 x 1 convolution overruns its buffer if few channels lie last."""
    channels = min(len(weight) // given["groups"], weight.shape[1])
    return weight.shape[2:] == (1, 1) and max(given["stride"]) > 1 and channels < _CHANNELS_OF_A_BLOCK


def _suits_channels_last(norm: str, given: dict[str, Any]) -> bool:
    images = given["input"]
    if "group" in norm or not is_channels_last(images.shape, images.stride()):
        return False  # GroupNorm would take the variance as a difference of squares
    return given.get("training") is False or images.numel() <= _LONGEST_SUM * images.shape[1]


class ChannelsLast:
    """An observer that changes memory layouts alone, and only in the recording: the module keeps its own."""

    def __init__(self, recorder: Recorder, *, trained: set[int]) -> None:
        self.recorder, self.trained = recorder, trained  # the memory of the weights that training changes
        self.converted = False
        self.detached: set[int] = set()  # memory that was copied in place of a view, so a write would be lost

    def __call__(
        self, operator: Operator, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        name, memory_of = operator.name, self.recorder.memory_of
        given = operator.bind(args, kwargs)
        written = tensors([given[key] for key in operator.writes])
        if any(memory_of(tensor) in self.detached for tensor in written):
            raise Refusal("it writes through a view")
        if name in ("convolution", "convolution_backward") and args[0].ndim == 4:
            count, self.converted = 1 + (name != "convolution"), True
            images, weight = args[count - 1 : count + 1]
            is_heavy = weight.shape[2:] != (1, 1) and weight.numel() > _HEAVY_WEIGHT * images.numel()
            gains = not is_heavy or memory_of(weight) not in self.trained
            args = self._laid_out(args, count, gains and not _corrupts_memory(weight, given))
        elif name == "max_pool2d_with_indices_backward" and _has_channels_last(args[1]):
            args = self._laid_out(args, 1, True)
        elif not self.converted:
            pass
        elif name in ("view", "unsafe_view") and not args[0].is_contiguous():
            try:
                function(*args, **kwargs)
            except RuntimeError:
                copy = self.recorder.copy(args[0], torch.contiguous_format)
                self.detached |= {memory_of(one) for one in (args[0], copy)}
                args = (copy, *args[1:])
        elif name.startswith(("native_batch_norm", "native_group_norm")):
            # Given a gradient in another layout than the input's, BatchNorm's kernel can mix them up.
            args = self._laid_out(args, 1 + name.endswith("backward"), _suits_channels_last(name, given))
        elif name == "empty_like" and _has_channels_last(args[0]):
            # Dropout fills its mask in memory order, and must draw the plain loop's.
            kwargs = kwargs | {"memory_format": torch.contiguous_format}
        elif "nondeterministic_seeded" in operator.tags and not all(map(Tensor.is_contiguous, tensors(args))):
            raise Refusal("its random numbers depend on the memory layout")
        elif name == "as_strided" and not _has_one_layout(args[0]):
            raise Refusal("it depends on the memory layout")
        return self.recorder(operator, function, args, kwargs)

    def _laid_out(self, args: tuple[Any, ...], count: int, channels_last: bool) -> tuple[Any, ...]:
        """`args`, with the first `count` of them in one layout."""

        def converted(tensor: Tensor) -> Tensor:
            fits = (
                is_channels_last(tensor.shape, tensor.stride()) if channels_last else tensor.is_contiguous()
            )
            layout = torch.channels_last if channels_last else torch.contiguous_format
            return tensor if fits else self.recorder.copy(tensor, layout)

        return (*map(converted, args[:count]), *args[count:])
