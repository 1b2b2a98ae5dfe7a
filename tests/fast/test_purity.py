import collections
import copy
import functools
import itertools
import math
import random
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchfit._fast.purity import impurity

Pair = collections.namedtuple("Pair", ["first", "second"])


def double(x, factor=2):
    return x * factor


def remember(x, seen=[]):  # noqa: B006
    seen.append(x)
    return x


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class Scaler:
    factor = 2

    def __call__(self, x):
        return x * self.factor


class Ramp(float):
    def __rmul__(self, x):
        return x * random.random()


class Schedule:
    def __init__(self):
        self.reads = 0

    def __repr__(self):
        return str(self.reads)

    def __getitem__(self, key):
        self.reads += 1

    def __bool__(self):
        return self[0] is None


class Growing(list):
    def __len__(self):
        self.append(None)
        return 1


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.relu, self.absent = nn.Linear(4, 4), nn.ReLU(inplace=True), None
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Tanh()])
        self.chain = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 4)})
        self.register_buffer("total", torch.zeros(4))
        self.flag, self.seen, self.cache = True, [], {}
        self.counts, self.ticks = collections.defaultdict(int), itertools.count()
        self.config = types.SimpleNamespace(scale=np.sqrt(2), activation=F.gelu)
        self.softmax, self.hidden = functools.partial(F.softmax, dim=1), [Counting()]
        self.scaler, self.halves, self.ramp, self.schedule = Scaler(), (self.halve,), Ramp(), Schedule()
        self.generator, self.growing = torch.Generator(), Growing()

    def forward(self, x):
        return self.fc(x)

    @property
    def width(self):
        return self.fc.out_features

    @property
    def tick(self):
        return next(self.ticks)

    @classmethod
    def third(cls, x):
        return cls.halve(x) / 1.5

    @staticmethod
    def halve(x):
        return x / 2


def module_with(body):
    lines = "".join(f"        {line}\n" for line in body.split(" | "))
    names = {**globals(), "SEEN": [], "math": math, "random": random, "time": time}
    exec(f"class Net(Base):\n    def forward(self, x, mask=None):\n{lines}", names)
    return names["Net"]()


ORDINARY = """
return F.relu(self.fc(x.view(x.size(0), -1)))
for layer in self.layers: x = layer(x) | return x
for i, layer in enumerate(self.layers): x = layer(x) if i < len(self.layers) - 1 else x | return x
for a, b in zip(self.layers, reversed(self.chain)): x = a(b(x)) | return x
for i in range(len(self.layers)): x = self.layers[i](x) | return self.chain[:1](x)
out = self.fc(x) | out += x | out += self.total | out[:, 0] = 1 | return self.relu(out).mul_(2)
outs = [] | for layer in self.layers: outs.append(layer(x)) | outs += [x] | return torch.cat(outs, dim=1)
return torch.stack([layer(x) for layer in self.layers]).mean(0)
return sum(layer(x) for layer in self.layers) / len(self.layers)
return {name: head(x) for name, head in self.heads.items()}
out = {"x": x} | out["y"] = self.heads["a"](x) | return dict(out, z=x)
if self.flag and not self.training and mask is None: x = -x | return x
if self.absent is not None: x = self.absent(x) | return x
return super().forward(x) + super(Net, self).forward(x) + Base.forward(self, x)
return self.config.activation(x) * self.config.scale / math.sqrt(self.width)
return double(self.halve(self.softmax(x)), factor=3)
n, *rest = x.shape | return x.reshape(n, *rest).view(x.shape[:-1] + (2, 2))
a, b = x.chunk(2, dim=1) | a, b = b, a | return Pair(a, b.max(1).values)
with torch.no_grad(): y = self.fc(x) | return x + y
assert x.dim() == 2, f"got {x.shape!r:>9}" | if 0 < x.ndim > 2: raise ValueError("no") | return x
def twice(y): return self.fc(self.fc(y)) | return twice(x) + (lambda y: y + x)(x)
return x.to(next(self.parameters()).device) + torch.zeros(4, device=x.device, dtype=self.total.dtype)
y = self.total.clone() | y += 1 | return F.dropout(x * y, 0.5, self.training)
i = 0 | while i < 2: x, i = getattr(self, "fc")(x), i + 1 | return x
if not self.flag: print(x) | return x
if torch.jit.is_scripting() or (self.absent is None and not self.flag): self.seen.append(x) | return x
return nn.Softmax(dim=1)(x) + nn.MSELoss()(x, x) / np.sqrt(x.size(-1))
return x + torch.tensor([1.0, 2, x.size(1), 4])[:, None].T + x[:, [0, 1, 2, 3]][torch.arange(3), 0].sum()
skips = [] | for layer in self.layers: skips.append(layer(x)) | x += skips.pop() | return x
for y, layer in zip([x, x], self.layers): y = layer(y.float()); y += 1 | return y
return sum([[layer] for layer in self.layers], [])[0](x)
return self.scaler(x) + self.halves[0](x) + self.third(x)
"""


@pytest.mark.parametrize("body", ORDINARY.strip().splitlines())
def test_ordinary_code_passes(body):
    module = module_with(body)
    assert module(torch.ones(3, 4)) is not None
    assert impurity(module) is None


EFFECTS = """
self.last = x -> sets the attribute last
self.config.scale += 1 -> sets the attribute scale
global LAST | LAST = x -> sets the global LAST
SEEN.append(x) -> list.append
self.seen.append(x) -> list.append
seen = self.seen | seen += [x] -> changes a stored list
self.cache["x"] = x -> changes a stored dict
self.counts[len(self.counts)] -> defaultdict
remember(x) -> remember uses list.append
self.total.add_(1) -> changes a stored tensor
total = self.total[:2].view(-1) | total += 1 -> changes a stored tensor
self.total[0] = 1 -> changes a stored tensor
self.fc.bias.data.zero_() -> changes a stored tensor
box = [] | box.append(self.total) | box[0].add_(1) -> changes a stored tensor
y = x | for _ in range(2): y.add_(1); y = self.total -> changes a stored tensor
for weight in self.parameters(): weight.detach().mul_(2) -> changes a stored tensor
torch.add(self.total, 1, out=self.total) -> changes a stored tensor
self.relu(self.fc.weight.data.T) -> changes a stored tensor
F.relu(self.fc.weight.data, True) -> may change a stored tensor
F.batch_norm(x, self.total, self.total, training=True) -> may change a stored tensor
[self.seen.append(y) for y in (x, x)] -> list.append
with torch.no_grad(): self.total.add_(1) -> changes a stored tensor
try: int("x") | except ValueError: self.seen.append(x) -> try statement
self.hidden[0](x) -> Counting.forward sets the attribute calls
self.tick -> Base.tick computes with a count
for _ in zip(self.ticks, "ab"): pass -> computes with a count
self.fc.eval() -> calls Linear.eval
setattr(self, "last", x) -> calls setattr
torch.manual_seed(5) -> manual_seed
print(x) -> calls print
if self.flag: print(x) -> calls print
if not self.training or x.sum() > 0: print(x) -> calls print
flag = False | for _ in range(2): flag and print(x); flag = True -> calls print
for layer in (self.fc, self.relu): getattr(layer, "inplace", False) and print(x) -> calls print
for layer in sum([self.hidden], []): layer(x) -> sets the attribute calls
for layer in {self.hidden[0]: 1}: layer(x) -> sets the attribute calls
(self.fc, self.hidden[0])[1:][0](x) -> sets the attribute calls
max([x], key=remember) -> hands a function
len(self.growing) -> computes with a Growing
self.schedule[0] -> computes with a Schedule
if self.schedule: pass -> computes with a Schedule
x = x * (2.0 * self.ramp) -> computes with a Ramp
x = x * torch.rand(4, generator=self.generator) -> Generator
nn.ReLU(True)(self.fc.weight.data) -> known only at run time
nn.Identity.forward(self, self.total).add_(1) -> calls forward
self.chain[1].eval()(self.total).add_(1) -> .eval
Pair(x, self.total).second.add_(1) -> changes a stored tensor
x = x * random.random() -> calls random
x = x * random.uniform(0, 1) -> calls uniform
x = x * np.random.rand() -> calls
x = x * (time.perf_counter_ns() % 999983) -> calls perf_counter_ns
"""


@pytest.mark.parametrize(("body", "reason"), [line.split(" -> ") for line in EFFECTS.strip().splitlines()])
def test_code_with_an_effect_or_a_hidden_input_is_refused(body, reason, capsys):
    def state():
        scope = module.forward.__globals__
        names = repr(
            (vars(module), module.hidden[0].calls, scope["SEEN"], "LAST" in scope, module.fc.training)
        )
        return names, repr(module.state_dict()), repr(remember.__defaults__), torch.initial_seed()

    torch.manual_seed(0)
    module = module_with(f"{body} | return x")
    assert reason in impurity(module)
    before, output = state(), module(torch.ones(3, 4))
    assert state() != before or capsys.readouterr().out or not torch.equal(output, module(torch.ones(3, 4)))


@pytest.mark.parametrize("body", ["x.numpy()", "x.tolist()", "mask(x)", "x.register_hook(double)", "x.grad"])
def test_unknown_calls_are_refused(body):
    assert impurity(module_with(f"return {body}"))


@pytest.mark.parametrize(
    "expression",
    [
        "torch.tensor([t, t])",
        "x.new_tensor([[t]])",
        "x.cumsum(1)[:1, [0, t]]",
        "x[0].tensor_split(t[None])[0]",
    ],
)
def test_values_that_torch_reads_unobserved_are_refused(expression):
    """A recording would hold the first batch's values as constants."""
    module = module_with(f"t = x[0].argmax() | return {expression}")
    assert module(torch.eye(4)).tolist() != module(torch.eye(4).flip(0)).tolist()
    assert impurity(module)


def test_a_dataset_can_be_asked_about():
    class Rows(torch.utils.data.Dataset):
        def __init__(self):
            self.x, self.labels = torch.ones(5000, 2), [0] * 5000

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            return self.x[index] * 2, self.labels[index]

    assert impurity(Rows().__getitem__) is None


@pytest.mark.parametrize(
    "name",
    [
        *(f"torchvision {name}" for name in ("efficientnet_b0", "vit_b_32", "convnext_tiny", "densenet121")),
        *(
            f"timm {name}"
            for name in ("resnet18", "mobilenetv3_small_050", "efficientnet_b0", "convnext_atto")
        ),
        "timm vit_tiny_patch16_224",
    ],
)
def test_common_classifiers_pass_unless_they_checkpoint(name):
    library, name = name.split()
    package = pytest.importorskip(library)
    with torch.device("meta"):
        module = package.create_model(name) if library == "timm" else package.models.get_model(name)
    assert impurity(module) is None
    if library == "timm":
        module.set_grad_checkpointing()
        assert impurity(module)


def test_a_closure_that_counts_is_refused():
    calls = 0

    class Net(nn.Module):
        def forward(self, x):
            nonlocal calls
            calls += 1
            return x

    assert impurity(Net()) == "Net.forward sets the outer variable calls"


def test_code_around_forward_is_refused():
    class Loud(nn.Linear):
        def __call__(self, x):
            print(x)

    class LoudConvolution(nn.Conv1d):
        def _conv_forward(self, x, weight, bias):
            print(x)

    hooked, patched, parametrized = (nn.Linear(1, 1) for _ in range(3))
    hooked.register_forward_hook(print)
    patched.forward = print
    nn.utils.parametrize.register_parametrization(parametrized, "weight", Counting())
    for layer, reason in [
        (hooked, "has hooks"),
        (nn.Embedding(2, 2, max_norm=1), "writes to a parameter"),
        (patched, "calls print"),
        (parametrized, "overrides weight"),
        (Loud(1, 1), "overrides __call__"),
        (LoudConvolution(1, 1, 1), "overrides _conv_forward"),
    ]:
        assert reason in impurity(nn.Sequential(layer))


def test_user_code_inside_a_stock_layer_is_inspected():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2)
    assert impurity(encoder) is None
    with_layer, with_function = copy.deepcopy(encoder), copy.deepcopy(encoder)
    with_layer.layers[1].norm1 = Counting()
    with_function.layers[1].activation = remember
    assert impurity(with_layer) == "Counting.forward sets the attribute calls"
    assert impurity(with_function) == "remember uses list.append"


def test_functions_are_judged_like_modules():
    def focal(prediction, target, gamma=2):
        loss = F.cross_entropy(prediction, target, reduction="none")
        return ((1 - torch.exp(-loss)) ** gamma * loss).mean()

    for function in (focal, functools.partial(focal, gamma=3), F.l1_loss, nn.MSELoss(), Base().forward):
        assert impurity(function) is None
    assert "list" in impurity(lambda prediction, target: remember(prediction) - target)
    assert impurity(Counting().forward) == "Counting.forward sets the attribute calls"
    assert impurity(print) == "the function calls print"
