import collections
import copy
import dataclasses
import functools
import gc
import itertools
import math
import random
import signal
import sys
import time
import types
import weakref

import numpy as np
import numpy.random
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

from tests.fast.support import impurity
from torchfit._fast.watch import Watch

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


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


@functools.cache
def tally():
    return {"calls": 0}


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
        self.slotted, self.array, self.letters = Slotted(), np.zeros(1), "skcit"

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
    assert impurity(module) is None
    assert module(torch.ones(3, 4)) is not None


EFFECTS = """
self.last = x -> changes `last`
self.config.scale += 1 -> changes `scale`
global LAST | LAST = x -> changes `LAST`
SEEN.append(x) -> changes `SEEN`
self.seen.append(x) -> changes `seen`
seen = self.seen | seen += [x] -> changes `seen`
self.cache["x"] = x -> changes `x`
self.counts[len(self.counts)] -> changes `counts`
remember(x) -> changes `a default argument`
self.total.add_(1) -> changes a stored tensor
total = self.total[:2].view(-1) | total += 1 -> changes a stored tensor
self.total[0] = 1 -> changes a stored tensor
self.fc.bias.data.zero_() -> changes a stored tensor
self.fc.bias.data = self.fc.bias + 1 -> __set__
self.total.unsqueeze_(0) -> changes a stored tensor
box = [] | box.append(self.total) | box[0].add_(1) -> changes a stored tensor
y = x * 1 | for _ in range(2): y.add_(1); y = self.total -> changes a stored tensor
for weight in self.parameters(): weight.detach().mul_(2) -> changes a stored tensor
torch.add(self.total, 1, out=self.total) -> changes a stored tensor
self.relu(self.fc.weight.data.T) -> changes a stored tensor
F.relu(self.fc.weight.data, True) -> changes a stored tensor
F.batch_norm(x, self.total, self.total, training=True) -> changes a stored tensor
[self.seen.append(y) for y in (x, x)] -> changes `seen`
with torch.no_grad(): self.total.add_(1) -> changes a stored tensor
try: int("x") | except ValueError: self.seen.append(x) -> changes `seen`
try: self.total.add_(1) | except Exception: pass -> changes a stored tensor
self.hidden[0](x) -> changes `calls`
self.tick -> `ticks`, a count
for _ in zip(self.ticks, "ab"): pass -> `ticks`, a count
next(getattr(self, f"tic{'ks'[:2]}")) -> `ticks`, a count
next(vars(self)[self.letters[::-1]]) -> whose state cannot be seen
self.fc.eval() -> changes `training`
setattr(self, "last", x) -> changes `last`
torch.manual_seed(5) -> calls torch.
print(x) -> calls print
if self.flag: print(x) -> calls print
if not self.training or x.sum() > 0: print(x) -> calls print
flag = False | for _ in range(2): flag and print(x); flag = True -> calls print
for layer in (self.fc, self.relu): getattr(layer, "inplace", False) and print(x) -> calls print
list(map(print, "a")) -> may call print
functools.partial(print, "a")() -> may call print
for layer in sum([self.hidden], []): layer(x) -> changes `calls`
for layer in {self.hidden[0]: 1}: layer(x) -> changes `calls`
(self.fc, self.hidden[0])[1:][0](x) -> changes `calls`
max([x], key=remember) -> changes `a default argument`
len(self.growing) -> changes `growing`
self.schedule[0] -> changes `reads`
if self.schedule: pass -> changes `reads`
self.slotted.count += 1 -> changes `count`
type(self).uses = 1 -> changes `uses`
tally()["calls"] += 1 -> changes `calls`
self.array[0] += 1 -> `array`, a ndarray
self.total.uses = 1 -> changes `uses`
x = x * (2.0 * self.ramp) -> calls random
x = x * torch.rand(4, generator=self.generator) -> Generator
nn.ReLU(True)(self.fc.weight.data) -> changes a stored tensor
nn.Identity.forward(self, self.total).add_(1) -> changes a stored tensor
self.chain[1].eval()(self.total).add_(1) -> changes a stored tensor
Pair(x, self.total).second.add_(1) -> changes a stored tensor
x = x * random.random() -> calls random
x = x * random.uniform(0, 1) -> `uniform`, a Random
x = x * np.random.rand() -> whose state cannot be seen
x = x * np.random.default_rng().random() -> whose state cannot be seen
import numpy.random | x = x * numpy.random.rand() -> whose state cannot be seen
x = x * (time.perf_counter_ns() % 999983) -> calls perf_counter_ns
"""
EFFECT_CASES = [line.split(" -> ") for line in EFFECTS.strip().splitlines()]


def fresh_module_with(body):
    remember.__defaults__[0].clear()
    tally.cache_clear()
    torch.manual_seed(0)
    return module_with(f"{body} | return x")


def state_of(module):
    scope = module.forward.__globals__
    held = {name: one for name, one in vars(module).items() if name not in ("generator", "scaler", "halves")}
    others = module.hidden[0].calls, scope["SEEN"], "LAST" in scope, module.fc.training, vars(module.total)
    shared = remember.__defaults__, tally(), hasattr(module, "uses"), torch.initial_seed()
    return repr((held, others, shared, module.state_dict()))


@pytest.mark.parametrize(("body", "reason"), EFFECT_CASES)
def test_a_trial_refuses_an_effect_or_a_hidden_input_and_leaves_no_trace(body, reason, capsys):
    module = fresh_module_with(body)
    before = state_of(module)
    assert reason in impurity(module)
    assert (state_of(module), capsys.readouterr().out) == (before, "")
    output = module(torch.ones(3, 4))
    has_effect = state_of(module) != before or capsys.readouterr().out
    assert has_effect or not torch.equal(output, module(torch.ones(3, 4)))


@pytest.mark.parametrize(("body", "reason"), EFFECT_CASES)
def test_a_real_call_finds_the_same_and_has_its_effect_once(body, reason, capsys):
    module = fresh_module_with(body)
    module(torch.ones(3, 4))
    expected = state_of(module), capsys.readouterr().out
    module = fresh_module_with(body)
    watch = Watch(module)
    with watch.real_call():
        module(torch.ones(3, 4))
    assert reason in watch.obstacle
    assert (state_of(module), capsys.readouterr().out) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "x.numpy()",
        "x.tolist()",
        "self.fc(x).register_hook(double)",
        "x.grad",
        "f'{t}'",
        "torch.tensor([t, t])",
        "x.new_tensor([[t]])",
        "x.cumsum(1)[:1, [0, t]]",
        "x[0].tensor_split(t[None])[0]",
        "torch.utils.checkpoint.checkpoint(self.fc, x, use_reentrant=False)",
    ],
)
def test_what_no_operator_shows_is_refused(expression):
    """A recording would hold the first batch's values as constants, or miss code of the backward pass."""
    module = module_with(f"t = x[0].argmax() | return {expression}")
    module(torch.eye(4))
    assert impurity(module, torch.eye(4))


CHANGES = """
module.flag = False
module.config.scale = 3
module.scaler.factor = 3
Scaler.factor = 3
module.slotted.count = 3
module.layers.append(nn.ReLU())
module.chain[1].p = 0.1
module.chain.eval()
module.fc.requires_grad_(False)
module.fc.weight.data = module.fc.weight.data * 2
module.fc.weight.data = module.fc.weight.data.t()
module.fc.bias.register_hook(double)
module.fc.register_forward_hook(double)
module.total = torch.ones(4)
module.forward.__globals__["double"] = abs
module.forward.__globals__["SEEN"].append(1)
tally()["calls"] = 3
"""
NO_CHANGES = """
module.fc.weight.data.mul_(2)
module.total.add_(1)
module.eval().train()
module.seen.append(1)
module.array[0] = 2
module.forward.__globals__["time"] = None
"""


@pytest.mark.parametrize(
    ("change", "holds"),
    [(line, text is NO_CHANGES) for text in (CHANGES, NO_CHANGES) for line in text.strip().splitlines()],
)
def test_the_guard_sees_each_change_of_what_the_call_can_reach(change, holds, monkeypatch):
    monkeypatch.setattr(Scaler, "factor", 2)
    module = fresh_module_with(
        "x = self.scaler(self.chain(self.fc(x))) * self.flag * self.config.scale + self.total | "
        "x = double(x) + self.slotted.count + len(SEEN) + tally()['calls']"
    )
    watch = Watch(module)
    with watch.trial():
        module(torch.ones(3, 4))
    assert watch.guard.holds()
    exec(change)
    assert watch.guard.holds() == holds == (not watch.guard.changed_names())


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
        images = torch.ones(2, 3, 224, 224)
    assert impurity(module, images) is None
    if library == "timm":
        module.set_grad_checkpointing()
        assert impurity(module, images)


def test_a_closure_that_counts_is_refused():
    calls = 0

    class Net(nn.Module):
        def forward(self, x):
            nonlocal calls
            calls += 1
            return x

    assert impurity(Net()) == "it changes `calls`"
    assert calls == 0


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
        (hooked, "print"),
        (nn.Embedding(2, 2, max_norm=1), "changes a stored tensor"),
        (patched, "print"),
        (parametrized, "changes `calls`"),
        (Loud(1, 1), "calls print"),
        (LoudConvolution(1, 1, 1), "calls print"),
    ]:
        assert reason in impurity(
            nn.Sequential(layer), torch.ones(1, 1, dtype=torch.int64 if hasattr(layer, "max_norm") else None)
        )


def test_user_code_inside_a_stock_layer_is_inspected():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2)
    assert impurity(encoder) is None
    with_layer, with_function = copy.deepcopy(encoder), copy.deepcopy(encoder)
    with_layer.layers[1].norm1 = Counting()
    with_function.layers[1].activation = remember
    assert impurity(with_layer) == "it changes `calls`"
    assert impurity(with_function) == "it changes `a default argument`"


def test_functions_are_judged_like_modules():
    def focal(prediction, target, gamma=2):
        loss = F.cross_entropy(prediction, target, reduction="none")
        return ((1 - torch.exp(-loss)) ** gamma * loss).mean()

    pair = torch.ones(3, 4), torch.ones(3, 4)
    for function in (focal, functools.partial(focal, gamma=3), F.l1_loss, nn.MSELoss(), Base().forward):
        assert impurity(function, *pair[: 1 if hasattr(function, "__self__") else 2]) is None
    assert "default argument" in impurity(lambda prediction, target: remember(prediction) - target, *pair)
    assert impurity(torch.no_grad()(Counting().forward)) == "it changes `calls`"
    assert impurity(print) == "it may call print"


def test_a_collection_is_no_part_of_the_call():
    class Finalized:
        def __init__(self):
            self.cycle = self
            weakref.finalize(self, lambda: events.append("finalizer"))

    events, module, thresholds = [], module_with("return [self.fc(x) for _ in range(9)]"), gc.get_threshold()
    gc.callbacks.append(lambda phase, details: events.append(phase))
    try:
        Finalized()
        gc.set_threshold(20)
        assert impurity(module) is None
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert {"start", "stop"} <= set(events)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no timer signals")
def test_a_signal_is_handled_during_a_trial():
    received = []
    before = signal.signal(signal.SIGVTALRM, lambda number, frame: received.append(time.time()))
    try:
        module = module_with("for _ in range(3000000): x.__class__ | return x")
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.004, 0.004)
        assert impurity(module) is None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert received


@pytest.mark.parametrize("kind", ["Bert", "DistilBert", "GPT2", "Llama", "ViT", "ResNet"])
def test_reading_a_config_is_no_obstacle(kind):
    transformers = pytest.importorskip("transformers")
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    settings = {"hidden_sizes": [8], "depths": [1]} if kind == "ResNet" else small
    module = transformers.AutoModel.from_config(getattr(transformers, f"{kind}Config")(**settings))
    x = torch.rand(2, 3, 224, 224) if kind in ("ViT", "ResNet") else torch.ones(2, 5, dtype=torch.int64)
    module(x)
    watch = Watch(module)
    with watch.trial():
        module(x)
    assert watch.guard.holds()
    module.config.output_hidden_states = True
    assert not watch.guard.holds()
