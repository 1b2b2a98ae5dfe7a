"""Small random modules. Each builder draws from a `random.Random` and returns a module and its inputs."""

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 3


class Residual(nn.Module):
    def __init__(self, *layers, in_place):
        super().__init__()
        self.body, self.in_place = nn.Sequential(*layers), in_place

    def forward(self, x):
        if not self.in_place:
            return x + self.body(x)
        out = self.body(x)
        out += x
        return out.relu_()


class ReadTwice(nn.Module):
    """What passes between two layers is also read elsewhere, so the two cannot be merged or swapped."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        between = self.first(x)
        return self.second(between) + between.mean((2, 3), keepdim=True)


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.both, self.scale = nn.Linear(width, 2 * width), nn.Parameter(torch.ones(width))

    def forward(self, x):
        value, gate = self.both(x).chunk(2, dim=-1)
        return F.dropout(value * gate.sigmoid(), 0.1, self.training) * self.scale


class Twice(nn.Module):
    """Uses its weights twice."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(torch.tanh(self.layer(x)))


class Branches(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.parts = nn.ModuleList([nn.Conv2d(channels, channels // 2, k, padding=k // 2) for k in (1, 3)])

    def forward(self, x):
        return torch.cat([F.relu(part(x)) for part in self.parts], 1)


class Excited(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.weigh = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x * self.weigh(F.adaptive_avg_pool2d(x, 1)).sigmoid()


class AcrossChannels(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.movedim(1, -1)).movedim(-1, 1)


class Viewed(nn.Module):
    def forward(self, x):
        return x.contiguous().view(x.size(0), -1)


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        if self.cell.batch_first:
            return self.cell(x)[0]
        return self.cell(x.transpose(0, 1))[0].transpose(0, 1)


class Attention(nn.Module):
    def __init__(self, width, kind):
        super().__init__()
        self.kind = kind
        self.stock = nn.MultiheadAttention(width, 2, batch_first=True)
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x):
        if self.kind == "stock":
            return self.stock(x, x, x)[0]
        rows, length, width = x.shape
        q, k, v = self.project(x).view(rows, length, 3, 2, width // 2).permute(2, 0, 3, 1, 4)
        if self.kind == "fused":
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = (q @ k.mT / width**0.5).softmax(-1) @ v
        return mixed.transpose(1, 2).reshape(rows, length, width)


def activation(pick):
    """One that may overwrite its input, so it must follow a layer whose backward does not read its output."""
    in_place = [nn.ReLU, nn.ReLU, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.Hardswish]
    kind = pick.choice([*in_place, nn.Tanh, nn.GELU, nn.PReLU])
    return kind(inplace=pick.random() < 0.5) if kind in in_place else kind()


def maybe(pick, *layers):
    """One of `layers` in a list, or half of the time none."""
    return [pick.choice(layers)] * (pick.random() < 0.5)


def dense(pick):
    width, features = pick.choice([6, 16]), pick.choice([1, 5])

    def block():
        linear = nn.Linear(width, width, bias=pick.random() < 0.7)
        norm = maybe(pick, nn.BatchNorm1d(width, eps=0.1), nn.LayerNorm(width), nn.GroupNorm(1, width))
        return pick.choice(
            [
                [linear, *norm, activation(pick), *maybe(pick, nn.Dropout(0.2), nn.AlphaDropout(0.1))],
                [Residual(linear, *norm, in_place=pick.random() < 0.5)],
                [pick.choice([Gated(width), Twice(linear)])],
            ]
        )

    layers = [layer for _ in range(pick.randint(1, 3)) for layer in block()]
    module = nn.Sequential(nn.Linear(features, width), *layers, nn.Linear(width, CLASSES))
    return module, lambda rows: torch.randn(rows, features)


def convolutional(pick):
    channels, colours = pick.choice([4, 8, 16]), pick.choice([1, 3])
    shape = (colours, pick.choice([8, 9]), pick.choice([8, 11]))

    def convolution():
        size, dilation = pick.choice([(1, 1), (3, 1), (3, 1), (3, 2)])
        return nn.Conv2d(
            channels,
            channels,
            size,
            padding=size // 2 * dilation,
            dilation=dilation,
            groups=pick.choice([1, 1, 2, channels]),
            bias=pick.random() < 0.6,
            padding_mode=pick.choice(["zeros"] * 4 + ["replicate"]),
        )

    def batch_norm():
        return nn.BatchNorm2d(channels, eps=pick.choice([1e-5, 0.1]), affine=pick.random() < 0.8)

    def norm():
        others = [nn.GroupNorm(2, channels), AcrossChannels(nn.LayerNorm(channels, eps=0.1))]
        return pick.choice([[], [batch_norm()], [batch_norm()], [pick.choice(others)]])

    def pool():
        maxima = [nn.MaxPool2d(2), nn.MaxPool2d(2, ceil_mode=True), nn.MaxPool2d(3, 2, 1)]
        return pick.choice([*maxima, nn.AvgPool2d(2)])

    def block():
        dropout = maybe(pick, nn.Dropout(0.2), nn.Dropout2d(0.2))
        return pick.choice(
            [
                [convolution(), *norm(), activation(pick), *dropout],
                [convolution(), activation(pick), batch_norm()],
                [Residual(convolution(), *norm(), in_place=pick.random() < 0.5)],
                [ReadTwice(convolution(), batch_norm())],
                [pick.choice([Branches(channels), Excited(channels), Twice(convolution())])],
                [nn.ConvTranspose2d(channels, channels, 2), batch_norm()],
            ]
        )

    def shrinking():
        return pick.choice(
            [
                [activation(pick), pool()],
                [nn.ReLU(inplace=pick.random() < 0.5), pool()],
                [pool(), activation(pick)],
                [ReadTwice(nn.ReLU(), pool())],
                [nn.Conv2d(channels, channels, 3, stride=2, padding=1)],
            ]
        )

    layers = [nn.Conv2d(colours, channels, 3, padding=pick.choice([0, 1, "same"])), *norm(), *shrinking()]
    layers += [layer for _ in range(pick.randint(1, 2)) for layer in block()]
    layers += maybe(pick, nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(2), pool())
    body = nn.Sequential(*layers, pick.choice([nn.Flatten(), Viewed()]), *maybe(pick, nn.Dropout(0.3)))
    width = body.eval()(torch.zeros(2, *shape)).shape[1]
    # Coarse pixels on a blank background give the pooling ties to break.
    return body.append(
        nn.Linear(width, CLASSES)
    ).train(), lambda rows: torch.randn(rows, *shape).round().relu()


def sequential(pick):
    width, length, embeds = 8, 4, pick.random() < 0.6
    cell = pick.choice([nn.LSTM, nn.GRU, nn.RNN])
    directions, depth = pick.choice([1, 2]), pick.choice([1, 2])
    options = {"batch_first": pick.random() < 0.7, "bidirectional": directions == 2}
    encoder = nn.TransformerEncoderLayer(width, 2, 8, batch_first=True, norm_first=pick.random() < 0.5)
    middle = pick.choice(
        [
            Recurrent(cell(width, width // directions, depth, dropout=0.2 * (depth - 1), **options)),
            Recurrent(cell(width, width // directions, **options)),
            Residual(Attention(width, pick.choice(["stock", "fused", "by hand"])), in_place=False),
            encoder,
            nn.Sequential(nn.Conv1d(length, length, 3, padding=1), nn.BatchNorm1d(length), activation(pick)),
        ]
    )
    first = nn.Embedding(9, width, padding_idx=pick.choice([None, 0])) if embeds else nn.Linear(2, width)
    module = nn.Sequential(first, middle, nn.Flatten(), nn.Linear(length * width, CLASSES))
    return module, lambda rows: torch.randint(9, (rows, length)) if embeds else torch.randn(rows, length, 2)


def unsettle(module, pick):
    """Give normalisation layers random values, negative scales too, and freeze a few weights."""
    for part in module.modules():
        if "Norm" in type(part).__name__:
            for name, tensor in part.state_dict().items():
                if tensor.is_floating_point():
                    tensor.uniform_(0.5 if name == "running_var" else -1, 1.5)
    for parameter in list(module.parameters())[:-2]:
        parameter.requires_grad_(pick.random() > 0.1)
    return module
