"""What Keras has and torch lacks. Generated code gets a copy of each definition that it uses."""

import re
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def hard_sigmoid(x: Tensor) -> Tensor:
    """Keras 2's, which is steeper than torch's."""
    return (0.2 * x + 0.5).clamp(0, 1)


def identity(x: Tensor) -> Tensor:
    return x


def pad_same(x: Tensor, window: Sequence[int], strides: Sequence[int], value: float = 0.0) -> Tensor:
    """Keras's padding="same" for an input of any size. An odd cell goes at the end."""
    padding: list[int] = []
    for size, span, stride in zip(x.shape[2:], window, strides, strict=True):
        total = max(span - (size % stride or stride), 0)
        padding = [total // 2, total - total // 2, *padding]
    return F.pad(x, padding, value=value)


def depth_to_space(x: Tensor, size: int) -> Tensor:
    """Like pixel_shuffle, but TensorFlow orders the channels by row, column and then colour."""
    return F.pixel_shuffle(x.unflatten(1, (size * size, -1)).transpose(1, 2).flatten(1, 2), size)


class PReLU(nn.Module):
    """Its slopes may differ along any axis."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, x, self.weight * x)


class Scale(nn.Module):
    """A learnt factor for each feature."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class EinsumDense(nn.Module):
    def __init__(self, equation: str, shape: Sequence[int], bias_shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.equation, self.weight = equation, nn.Parameter(0.05 * torch.randn(shape))
        self.bias = None if bias_shape is None else nn.Parameter(torch.zeros(bias_shape))

    def forward(self, x: Tensor) -> Tensor:
        x = torch.einsum(self.equation, x, self.weight)
        return x if self.bias is None else x + self.bias


class SharedDropout(nn.Module):
    """Dropout that makes the same choice all along `dims`."""

    def __init__(self, p: float, dims: Sequence[int]) -> None:
        super().__init__()
        self.p, self.dims = p, dims

    def forward(self, x: Tensor) -> Tensor:
        shape = [1 if dim in self.dims else size for dim, size in enumerate(x.shape)]
        return x * F.dropout(x.new_ones(shape), self.p) if self.training else x


class GaussianNoise(nn.Module):
    def __init__(self, std: float, multiplies: bool = False) -> None:
        super().__init__()
        self.std, self.multiplies = std, multiplies

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        noise = self.std * torch.randn_like(x)
        return x * (1 + noise) if self.multiplies else x + noise


class MaskedBatchNorm(nn.BatchNorm1d):
    """For (rows, steps, features). Masked steps stay out of the statistics."""

    running_mean: Tensor
    running_var: Tensor

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        if not self.training:
            return super().forward(x.flatten(0, -2)).view_as(x)
        variance, mean = torch.var_mean(x[mask], 0, correction=0)
        self.running_mean.lerp_(mean.detach(), self.momentum or 0)
        self.running_var.lerp_(variance.detach(), self.momentum or 0)
        x = (x - mean) * (variance + self.eps).rsqrt()
        return x * self.weight + self.bias if self.affine else x


def hold_frozen_norms(module: nn.Module) -> None:
    """As in Keras, a frozen BatchNorm keeps its statistics."""
    for norm in module.modules():
        is_norm = isinstance(norm, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)) and norm.affine
        if is_norm and not any(parameter.requires_grad for parameter in norm.parameters()):
            norm.eval()


def merge_unmasked(merge: Callable[..., Tensor], *pairs: tuple[Tensor, Tensor | None]) -> Tensor:
    """Merges (tensor, mask) pairs. Where one side is masked, the other takes its place."""
    merged, seen = pairs[0]
    for x, mask in pairs[1:]:
        x = x if mask is None else torch.where(mask[..., None], x, merged)
        merged = merge(merged if seen is None else torch.where(seen[..., None], merged, x), x)
        seen = None if seen is None or mask is None else seen | mask
    return merged


def skip_masked(rnn: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    """Runs `rnn` over the unmasked steps alone. A masked step repeats the output before it."""
    unmasked_first = (~mask).byte().argsort(dim=1, stable=True)
    rows = torch.arange(len(x), device=x.device)[:, None]
    steps, _ = rnn(x[rows, unmasked_first])
    return torch.cat([torch.zeros_like(steps[:, :1]), steps], 1)[rows, mask.cumsum(1)]


def scan(step: Callable[..., Any], x: Tensor, state: Any, mask: Tensor | None) -> tuple[Tensor, Any]:
    """Applies `step` along axis 1. States come and go as in nn.LSTM, and a masked step leaves them alone."""
    states = [one[0] for one in (state if isinstance(state, tuple) else [state])]
    outputs = [torch.zeros_like(states[0])]
    for time, inputs in enumerate(x.unbind(1)):
        new = step(inputs, *states)
        output = new[0]
        if mask is not None:
            counts = mask[:, time].view(-1, *[1] * (inputs.ndim - 1))
            new = [torch.where(counts, *pair) for pair in zip(new, states, strict=True)]
            output = torch.where(counts, output, outputs[-1])
        states = new
        outputs.append(output)
    return torch.stack(outputs[1:], 1), tuple(one[None] for one in states) if states[1:] else states[0][None]


def project(x: Tensor, weight: Tensor, bias: Tensor | None, dropped: Sequence[Tensor]) -> Tensor:
    """F.linear for all gates, each under its own dropout mask if there are any."""
    if not dropped:
        return F.linear(x, weight, bias)
    x = torch.cat([F.linear(x * a, b) for a, b in zip(dropped, weight.chunk(len(dropped)), strict=True)], -1)
    return x if bias is None else x + bias


class Stepwise(nn.Module):
    """Gives a recurrent layer of torch Keras's activations, masks and dropout, which is fixed over time."""

    def __init__(
        self: Any,
        inputs: int,
        units: int,
        bias: bool = True,
        activation: Callable[..., Tensor] = torch.tanh,
        gate: Callable[..., Tensor] = torch.sigmoid,
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        reset_after: bool = True,
    ) -> None:
        super().__init__(inputs, units, bias=bias, batch_first=True)
        self.activation, self.gate, self.reset_after = activation, gate, reset_after
        self.rates = input_dropout, recurrent_dropout

    def forward(self: Any, x: Tensor, state: Any = None, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        rates = self.rates if self.training else (0, 0)
        is_stock = self.activation is torch.tanh and self.gate is torch.sigmoid and self.reset_after
        if is_stock and mask is None and not any(rates):
            return super().forward(x, state)
        zeros = x.new_zeros(1, len(x), self.hidden_size)
        if state is None:
            state = (zeros, zeros) if isinstance(self, nn.LSTM) else zeros
        gates = range(len(self.weight_hh_l0) // self.hidden_size)
        on_inputs = [F.dropout(torch.ones_like(x[:, :1]), rates[0]) for _ in gates if rates[0]]
        on_state = [F.dropout(torch.ones_like(zeros[0]), rates[1]) for _ in gates if rates[1]]
        input_bias, bias = (self.bias_ih_l0, self.bias_hh_l0) if self.bias else (None, None)
        x = project(x, self.weight_ih_l0, input_bias, on_inputs)
        return scan(lambda *now: self.step(self.weight_hh_l0, bias, on_state, *now), x, state, mask)


class StepwiseRNN(Stepwise, nn.RNN):  # type: ignore[misc]
    def step(self: Any, weight: Tensor, bias: Any, dropped: Any, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.activation(x + project(h, weight, bias, dropped))]


class StepwiseGRU(Stepwise, nn.GRU):  # type: ignore[misc]
    def step(self: Any, weight: Tensor, bias: Any, dropped: Any, x: Tensor, h: Tensor) -> list[Tensor]:
        cut = 2 * self.hidden_size
        if self.reset_after:
            recurrent = project(h, weight, bias, dropped)
            reset, update = self.gate(x[:, :cut] + recurrent[:, :cut]).chunk(2, 1)
            recalled = reset * recurrent[:, cut:]
        else:
            reset, update = self.gate(x[:, :cut] + project(h, weight[:cut], None, dropped[:2])).chunk(2, 1)
            recalled = project(reset * h, weight[cut:], None, dropped[2:])
        return [update * h + (1 - update) * self.activation(x[:, cut:] + recalled)]


def lstm_update(layer: Any, gates: Tensor, c: Tensor) -> list[Tensor]:
    admit, forget, new, output = gates.chunk(4, -1)
    c = layer.gate(forget) * c + layer.gate(admit) * layer.activation(new)
    return [layer.gate(output) * layer.activation(c), c]


class StepwiseLSTM(Stepwise, nn.LSTM):  # type: ignore[misc]
    def step(self, weight: Tensor, bias: Any, dropped: Any, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        return lstm_update(self, x + project(h, weight, bias, dropped), c)


class ConvLSTM(nn.Module):
    """An LSTM over (rows, steps, *positions, channels), whose gates are the convolution `input`."""

    def __init__(
        self,
        input: Any,
        same: bool = False,
        activation: Callable[..., Tensor] = torch.tanh,
        gate: Callable[..., Tensor] = torch.sigmoid,
        recurrent_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.input, self.same, self.activation, self.gate = input, same, activation, gate
        gates = input.out_channels
        self.recurrent = type(input)(gates // 4, gates, input.kernel_size, bias=False)
        self.rate = recurrent_dropout

    def convolve(self, conv: Any, x: Tensor, same: bool) -> Tensor:
        window = [gap * (size - 1) + 1 for size, gap in zip(conv.kernel_size, conv.dilation, strict=True)]
        x = x.movedim(-1, 1)
        return conv(pad_same(x, window, conv.stride) if same else x).movedim(1, -1)

    def forward(self, x: Tensor, state: Any = None, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        x = self.convolve(self.input, x.flatten(0, 1), self.same).unflatten(0, x.shape[:2])
        zeros = torch.zeros_like(x[None, :, 0, ..., : x.shape[-1] // 4])
        kept = F.dropout(torch.ones_like(zeros[0]), self.rate, self.training)

        def step(inputs: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
            return lstm_update(self, inputs + self.convolve(self.recurrent, h * kept, True), c)

        return scan(step, x, state or (zeros, zeros), mask)


class StatefulRNN(nn.Module):
    """Starts each batch from the state in which the last one ended, until `state` is set to None."""

    def __init__(self, rnn: nn.Module) -> None:
        super().__init__()
        self.rnn = rnn
        self.state: Any = None

    def forward(self, x: Tensor, state: Any = None, **mask: Tensor) -> tuple[Tensor, Any]:
        x, state = self.rnn(x, self.state if state is None else state, **mask)
        self.state = tuple(one.detach() for one in state) if isinstance(state, tuple) else state.detach()
        return x, state


def visible(mask: Tensor | None, causal: bool, query: Tensor, key: Tensor) -> Tensor | None:
    """`mask`, which says what each query may see, and with `causal` no later key."""
    if not causal:
        return mask
    earlier = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    return earlier if mask is None else mask & earlier


class MultiHeadAttention(nn.Module):
    """Unlike nn.MultiheadAttention, its heads have a size of their own.

    `features` are those of the query, key, value and output. A query that may see nothing gets the mean of
    the values, or zeros with `zero_blind`.
    """

    def __init__(
        self,
        features: Sequence[int],
        heads: int,
        key_size: int,
        value_size: int | None = None,
        key_heads: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        zero_blind: bool = False,
    ) -> None:
        super().__init__()
        self.heads, self.key_heads, self.dropout, self.zero_blind = (
            heads,
            key_heads or heads,
            dropout,
            zero_blind,
        )
        self.query = nn.Linear(features[0], heads * key_size, bias)
        self.key = nn.Linear(features[1], self.key_heads * key_size, bias)
        self.value = nn.Linear(features[2], self.key_heads * (value_size or key_size), bias)
        self.output = nn.Linear(heads * (value_size or key_size), features[3], bias)

    def forward(
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        mask: Tensor | None = None,
        causal: bool = False,
        with_scores: bool = False,
    ) -> Any:
        q = self.query(query).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k = self.key(value if key is None else key).unflatten(-1, (self.key_heads, -1)).transpose(1, 2)
        v = self.value(value).unflatten(-1, (self.key_heads, -1)).transpose(1, 2)
        if self.key_heads != self.heads:
            k, v = (one.repeat_interleave(self.heads // self.key_heads, 1) for one in (k, v))
        mask = visible(mask[:, None] if mask is not None and mask.ndim == 3 else mask, causal, q, k)
        if mask is not None:
            blind = ~mask.any(-1, keepdim=True)
            q, mask = q.masked_fill(blind, 0), mask | blind
        if with_scores:
            scores = q @ k.mT / q.shape[-1] ** 0.5
            scores = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
            x = F.dropout(scores, self.dropout, self.training) @ v
        else:
            x = F.scaled_dot_product_attention(q, k, v, mask, self.dropout if self.training else 0.0)
        if mask is not None and self.zero_blind:
            x, scores = x * ~blind, scores * ~blind if with_scores else x
        x = self.output(x.transpose(1, 2).flatten(2))
        return (x, scores) if with_scores else x


class Attention(nn.Module):
    """One head without projections, with Luong's "dot" or "concat" scores or Bahdanau's "additive" ones."""

    def __init__(
        self,
        mode: str,
        scale_shape: Sequence[int] | None = None,
        dropout: float = 0.0,
        zero_blind: bool = False,
    ) -> None:
        super().__init__()
        self.mode, self.dropout, self.zero_blind = mode, nn.Dropout(dropout), zero_blind
        self.scale = 1.0 if scale_shape is None else nn.Parameter(torch.ones(scale_shape))
        self.weight = nn.Parameter(torch.ones(())) if mode == "concat" else 1.0

    def forward(
        self, query: Tensor, value: Tensor, key: Tensor, mask: Tensor | None = None, causal: bool = False
    ) -> tuple[Tensor, Tensor]:
        if self.mode == "dot":
            scores = query @ key.mT * self.scale
        elif self.mode == "concat":
            scores = self.weight * (self.scale * (query.unsqueeze(-2) + key.unsqueeze(-3))).tanh().sum(-1)
        else:
            scores = (self.scale * (query.unsqueeze(-2) + key.unsqueeze(-3)).tanh()).sum(-1)
        mask = visible(mask, causal, query, key)
        scores = (scores if mask is None else scores.masked_fill(~mask, -1e9)).softmax(-1)
        scores = self.dropout(scores * mask if mask is not None and self.zero_blind else scores)
        return scores @ value, scores


class Normalization(nn.Module):
    """Standardises with a fixed mean and variance."""

    def __init__(self, *shape: int, invert: bool = False) -> None:
        super().__init__()
        self.mean, self.variance = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.invert = invert

    def forward(self, x: Tensor) -> Tensor:
        std = self.variance.sqrt().clamp(min=1e-7)
        return x * std + self.mean if self.invert else (x - self.mean) / std


def crop_centre(x: Tensor, height: int, width: int) -> Tensor:
    top, left = (x.shape[2] - height) // 2, (x.shape[3] - width) // 2
    return x[:, :, top : top + height, left : left + width]


def crop_to_ratio(x: Tensor, height: int, width: int) -> Tensor:
    """The largest centre of the images that has the proportions of `height` and `width`."""
    rows, columns = x.shape[2:]
    rows, columns = min(rows, columns * height // width), min(columns, rows * width // height)
    return crop_centre(x, max(rows, 1), max(columns, 1))


def crop_or_resize(x: Tensor, height: int, width: int) -> Tensor:
    """The centre of the images, which is enlarged if they are too small."""
    if x.shape[2] >= height and x.shape[3] >= width:
        return crop_centre(x, height, width)
    return F.interpolate(crop_to_ratio(x, height, width), (height, width), mode="bilinear")


def draw(x: Tensor, low: float, high: float) -> Tensor:
    """A uniform random number for each image."""
    return x.new_empty(len(x), 1, 1, 1).uniform_(low, high)


class RandomCrop(nn.Module):
    """Crops a batch at one random place. Outside training it resizes the images, or leaves them alone."""

    def __init__(self, height: int, width: int, resizes: bool) -> None:
        super().__init__()
        self.size, self.resizes = (height, width), resizes

    def forward(self, x: Tensor) -> Tensor:
        height, width = self.size
        if self.training and x.shape[2] >= height and x.shape[3] >= width:
            top, left = (
                int(torch.randint(room + 1, ())) for room in (x.shape[2] - height, x.shape[3] - width)
            )
            return x[:, :, top : top + height, left : left + width]
        if self.training or self.resizes:
            return F.interpolate(crop_to_ratio(x, height, width), self.size, mode="bilinear")
        return x


class RandomFlip(nn.Module):
    """Flips half of the images along each of `dims`."""

    def __init__(self, *dims: int) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        for dim in self.dims if self.training else ():
            x = torch.where(draw(x, 0, 1) < 0.5, x.flip(dim), x)
        return x


class RandomColour(nn.Module):
    """Multiplies each image's contrast and adds to its brightness, by amounts from the given ranges."""

    def __init__(
        self,
        limits: Sequence[float],
        contrast: Sequence[float] = (1, 1),
        brightness: Sequence[float] = (0, 0),
    ) -> None:
        super().__init__()
        self.limits, self.contrast, self.brightness = limits, contrast, brightness

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        mean = x.mean((2, 3), keepdim=True)
        return ((x - mean) * draw(x, *self.contrast) + mean + draw(x, *self.brightness)).clamp(*self.limits)


class RandomAffine(nn.Module):
    """Turns, zooms and shifts each image by amounts from the given ranges, in turns and in image sizes."""

    def __init__(
        self,
        turns: Sequence[float] = (0, 0),
        zoom: Sequence[float] = (0, 0),
        zoom_across: Sequence[float] | None = None,
        down: Sequence[float] = (0, 0),
        right: Sequence[float] = (0, 0),
        mode: str = "bilinear",
        outside: str = "reflection",
        fill: float = 0.0,
    ) -> None:
        super().__init__()
        self.turns, self.zoom, self.zoom_across, self.down, self.right = turns, zoom, zoom_across, down, right
        self.mode, self.outside, self.fill = mode, outside, fill

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        angle, tall = 2 * torch.pi * draw(x, *self.turns), 1 + draw(x, *self.zoom)
        wide = tall if self.zoom_across is None else 1 + draw(x, *self.zoom_across)
        cos, sin, ratio = angle.cos(), angle.sin(), x.shape[2] / x.shape[3]
        across = [wide * cos, -sin * ratio, -2 * draw(x, *self.right)]
        along = [sin / ratio, tall * cos, -2 * draw(x, *self.down)]
        grid = F.affine_grid(torch.cat(across + along, 1).view(-1, 2, 3), list(x.shape), align_corners=False)
        grid, outside = ((grid + 1) % 2 - 1, "border") if self.outside == "wrap" else (grid, self.outside)
        return F.grid_sample(x - self.fill, grid, self.mode, outside, align_corners=False) + self.fill


def count_ids(ids: Tensor, size: int) -> Tensor:
    """How often each of `size` ids occurs along the last axis. Other ids count nowhere."""
    is_known = (ids >= 0) & (ids < size)
    counts = torch.zeros(*ids.shape[:-1], size, device=ids.device)
    return counts.scatter_add(-1, ids * is_known, is_known.to(counts.dtype))


class IntegerLookup(nn.Module):
    """Gives each of the sorted `keys` its id. Other numbers share `spare` ids from `first_spare` on."""

    def __init__(self, size: int, first_spare: int, spare: int) -> None:
        super().__init__()
        self.keys, self.ids = nn.Buffer(torch.arange(size)), nn.Buffer(torch.arange(size))
        self.first_spare, self.spare = first_spare, spare

    def forward(self, x: Tensor) -> Tensor:
        x = x.long().contiguous()
        places = torch.searchsorted(self.keys, x).clamp(max=len(self.keys) - 1)
        is_known = self.keys[places] == x
        if not self.spare and not is_known.all():
            raise ValueError(f"{x[~is_known][0]} is not in the vocabulary.")
        return torch.where(is_known, self.ids[places], self.first_spare + x % max(self.spare, 1))


class StringLookup:
    """Turns an array of strings into their ids. Those of the `vocabulary` count from `first`."""

    def __init__(
        self, first: int, unknown: int | None, special: dict[str, int], vocabulary: list[str]
    ) -> None:
        self.ids = {token: number for number, token in enumerate(vocabulary, first)} | special
        self.unknown = unknown

    def find(self, token: str) -> int:
        return self.ids[token] if self.unknown is None else self.ids.get(token, self.unknown)

    def strings(self, array: Any) -> list[str]:
        return [one.decode() if isinstance(one, bytes) else one for one in np.asarray(array, object).flat]

    def __call__(self, array: Any) -> Tensor:
        return torch.tensor(list(map(self.find, self.strings(array)))).view(np.shape(array))


class TextVectorization:
    """Turns texts into padded rows of ids. As in Keras, case, punctuation and spaces are ASCII's alone."""

    def __init__(
        self,
        lookup: StringLookup,
        lower: bool = True,
        strip: bool = True,
        split: str | None = "whitespace",
        ngrams: Sequence[int] = (1,),
        length: int | None = None,
        padding: int = 0,
    ) -> None:
        self.lookup, self.split, self.ngrams, self.length, self.padding = (
            lookup,
            split,
            ngrams,
            length,
            padding,
        )
        capitals = string.ascii_uppercase if lower else ""
        self.table = str.maketrans(capitals, capitals.lower(), string.punctuation if strip else "")

    def tokens(self, text: str) -> list[str]:
        pattern = {"whitespace": r"\S+", "character": ".", None: "^.*$"}[self.split]
        words = re.findall(pattern, text.translate(self.table), re.ASCII | re.DOTALL)
        return [" ".join(words[at : at + n]) for n in self.ngrams for at in range(len(words) - n + 1)]

    def __call__(self, texts: Any) -> Tensor:
        rows = [list(map(self.lookup.find, self.tokens(text))) for text in self.lookup.strings(texts)]
        length = self.length or max(map(len, rows))
        return torch.tensor([row[:length] + [self.padding] * (length - len(row)) for row in rows]).long()


def orthogonality(rows: Tensor) -> Tensor:
    """The mean size of the cosines between two different rows."""
    rows = F.normalize(rows, dim=1)
    return (rows @ rows.T).triu(1).abs().sum() / (len(rows) * (len(rows) - 1) / 2)


def limit_norm(weight: Tensor, dims: Sequence[int], low: float, high: float, rate: float = 1.0) -> None:
    """Moves the norms along `dims` towards the range from `low` to `high`."""
    if weight.requires_grad:
        norms = weight.square().sum(tuple(dims), keepdim=True).sqrt()
        weight.mul_(norms.lerp(norms.clamp(low, high), rate) / (norms + 1e-7))


def clamp_if_trainable(weight: Tensor) -> None:
    if weight.requires_grad:
        weight.clamp_(min=0)
