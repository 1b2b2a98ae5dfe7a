import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from torchfit._fast.batch_size import _fitting_rows, choose_batch_size

CPU = torch.device("cpu")


class Layers(nn.Module):
    """Parts for inputs of shape (N, 4, 8)."""

    def __init__(self):
        super().__init__()
        self.fc, self.embedding = nn.Linear(8, 8), nn.Embedding(2, 8)
        self.table, self.token = nn.Parameter(torch.randn(256, 8)), nn.Parameter(torch.randn(1, 1, 8))
        self.norms = nn.Sequential(nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(8), nn.RMSNorm(8))
        self.batch_statistics = nn.BatchNorm1d(4, track_running_stats=False)
        self.lstm = nn.LSTM(8, 6, num_layers=2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 6, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        self.time_first_lstm = nn.LSTM(8, 6)
        self.time_first_gru = nn.GRU(8, 6)
        self.time_first_encoder = nn.TransformerEncoderLayer(8, 2, 16)


def module_with(expression):
    torch.manual_seed(0)
    names = {"torch": torch, "F": F, "math": math, "Layers": Layers}
    exec(f"class Net(Layers):\n    def forward(self, x):\n        return {expression}", names)
    return names["Net"]().eval()


@torch.no_grad()
def choose(module, x, current=10, device=CPU):
    return choose_batch_size(module.eval(), module, lambda rows: x[:rows].clone(), current, device, 121)


@torch.no_grad()
def batching_matters(module, x):
    try:
        whole = module(x.clone())
        parts = [torch.cat([module(part.clone()) for part in x.split(size)]) for size in (1, 10)]
    except (RuntimeError, IndexError, TypeError):
        return True
    return any(part.shape != whole.shape or not torch.allclose(part, whole, atol=1e-5) for part in parts)


@pytest.fixture
def x():
    return torch.randn(128, 4, 8, generator=torch.Generator().manual_seed(0))


INDEPENDENT = """
F.relu(self.fc(x)).view(x.size(0), -1).softmax(1)
self.fc(x.reshape(len(x) * 4, 8)).view(-1, 32)
self.fc(x.transpose(0, 1).reshape(-1, 8)).view(4, -1, 8).sum(0)
self.norms(x).mean((1, 2), keepdim=True).squeeze(-1)
self.lstm(self.embedding((x[:, :, 0] > 0).long()))[0][:, -1, :]
self.lstm(x, (x.new_zeros(4, x.size(0), 6), torch.zeros(4, x.shape[0], 6)))[1][0][-1]
self.gru(x)[1].squeeze(0)
self.encoder(torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.table[: x.size(1) + 1])[:, 0]
self.encoder(self.token.repeat(len(x), 4, 1) + x)
self.attention(x, x, x)[1]
self.attention(x[:, :2], x, x, key_padding_mask=x[:, :, 0] > 9)[0]
self.time_first_encoder(x.transpose(0, 1)).mean(0)
self.time_first_lstm(x.permute(1, 0, 2))[0][-1]
(x @ x.transpose(1, 2) / math.sqrt(x.size(-1))).tril().softmax(-1) @ x
F.normalize(F.pad(x, (1, 1)), dim=-1).cumsum(1).sort(2).values[:, [2, 0]]
x.gather(1, x.argmax(1, keepdim=True)) * torch.tensor(2.0)
F.adaptive_avg_pool2d(x.view(-1, 4, 2, 4).contiguous(memory_format=torch.channels_last), 1)
"""


@pytest.mark.parametrize("expression", INDEPENDENT.strip().splitlines())
def test_independent_rows_are_rebatched(expression, x):
    module = module_with(expression)
    assert not batching_matters(module, x)
    rows = choose(module, x)
    assert isinstance(rows, int), rows


DEPENDENT = """
x - x.mean(0) -> mix rows (mean)
x / x.abs().max() -> mix rows (max)
x + (x.sum() * 1e-4) -> mix rows (sum)
x.softmax(0) -> mix rows (softmax)
x.cumsum(0) -> mix rows (cumsum)
x.sort(0).values -> mix rows (sort)
x.roll(1, 0) -> mix rows (roll)
x.roll(1) -> mix rows (roll)
x.flip(0) -> mix rows (flip)
x - x[0] -> mix rows (select)
x - x[[0]] -> mix rows (index)
x[:100] -> mix rows (slice)
x[:100, 0] -> other operations
F.pad(x, (0, 0, 0, 0, 1, -1)) -> mix rows (constant_pad_nd)
x[:, 0].tril() -> mix rows (tril)
F.avg_pool1d(x.permute(1, 2, 0), 3, 1, 1).permute(2, 0, 1) -> mix rows (avg_pool2d)
x.view(32, -1).t() -> mixes rows (view)
x.view(4, -1, 8).sum(0) -> mixes rows (view)
x.view(-1, 8).add(x.transpose(0, 1).reshape(-1, 8)).view(-1, 32) -> mix rows (add)
(x[:, 0] @ x[:, 0].T).sum(1) -> pairs rows
x[:, 0] @ (x[:, 0].T @ x[:, 0]) -> mix rows (mm)
self.table.gather(1, x[:, 0].argmax(1, keepdim=True)) -> mix rows (gather)
self.batch_statistics(x) -> statistics
self.time_first_lstm(x)[0] -> mix rows
self.time_first_gru(x)[0] -> mix rows
self.time_first_encoder(x) -> mix rows
x + self.table[: len(x), None] -> the batch size
x[:, 0, 0] + torch.arange(len(x)) -> computes with the batch size (arange)
x * len(x) -> computes with the batch size (mul)
x * torch.tensor(len(x)) -> computes with the batch size (lift_fresh)
x / len(x) -> the batch size
x * 2 if len(x) > 100 else x -> other operations
x * 2 if x.shape[0] == 1 else x -> other operations
x * 2 if x.numel() > 3200 else x -> other operations
x * [1, 2][x.size(0) // 100] -> the batch size
x * max(100, *x.shape) -> the batch size
x * 2 if x.transpose(0, 1).size(1) > 100 else x -> other operations
x * 2 if x.size(-3) == 10 else x -> other operations
x * 2 if (x > 3.5).any() else x -> reads the values
x * x.max().item() -> reads the values
x * x[:, 0, 0].tolist()[0] -> tolist
x + x[x > 3].sum() -> depend on the data
x + torch.randn_like(x) -> random numbers
F.dropout(x) -> random numbers
x.transpose(0, 1) -> first axis
self.table -> first axis
x.mean((1, 2)).squeeze() -> batch of one
x.dim() -> other than tensors
"""


@pytest.mark.parametrize(
    ("expression", "reason"), [line.split(" -> ") for line in DEPENDENT.strip().splitlines()]
)
def test_dependent_rows_are_refused(expression, reason, x):
    module = module_with(expression)
    state = torch.get_rng_state()
    assert reason in str(choose(module, x))
    assert torch.equal(torch.get_rng_state(), state)
    assert batching_matters(module, x)


def test_a_write_to_a_parameter_is_refused_before_it_happens():
    module = nn.Embedding.from_pretrained(torch.full((32, 2), 3.0), max_norm=1)
    assert "changes a stored tensor" in choose(module, torch.arange(32))
    assert (module.weight == 3).all()


def test_a_probe_of_code_with_effects_leaves_none(x):
    module, calls = nn.Linear(8, 8), []
    module.register_forward_hook(lambda *args: calls.append(1))
    assert (choose(module, x), calls) == ("it changes `calls`", [])


@pytest.mark.parametrize("last", [1, 7])
def test_a_branch_on_the_size_of_the_last_batch_is_found(last, x):
    module = module_with(f"x * 2 if x.transpose(0, 1).size(1) == {last} else x")
    with torch.no_grad():
        reason = choose_batch_size(module, module, lambda rows: x[:rows], 10, CPU, total=120 + last)
    assert "other operations" in reason


def test_an_error_is_left_for_the_pass_to_raise(x):
    assert choose(nn.Linear(3, 3), x) == "the module could not be inspected (RuntimeError)"


def test_several_inputs_and_outputs(x):
    module = module_with("{'sum': x[0] + x[1]['extra'], 'parts': (x[0], None)}")
    with torch.no_grad():
        rows = choose_batch_size(module, module, lambda n: (x[:n], {"extra": x[:n] * 2}), 10, CPU)
    assert rows == 16384


def test_the_size_follows_the_largest_tensor():
    images = torch.rand(32, 1, 28, 28)
    mlp = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    cnn = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.Dropout())
    assert choose(mlp, images) == 1024
    assert choose(cnn, images, current=128) == 32
    assert _fitting_rows(32 * 26 * 26 * 4, 128, torch.device("cuda")) == 2048
    assert _fitting_rows(1 << 30, 128, torch.device("cuda")) == 128
    assert _fitting_rows(1 << 30, 2, CPU) == 2


def test_hidden_attention_scores_count():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert choose(layer, torch.randn(32, 128, 8)) == (4 << 20) // (2 * 128 * 128 * 4)


@pytest.mark.parametrize(
    ("layer", "shape", "window", "positions"),
    [
        (nn.Conv1d(2, 2, 32), (2, 95), 2 * 32, 64),
        (nn.Conv2d(4, 4, 4, groups=2), (4, 11, 11), 2 * 4 * 4, 8 * 8),
        (nn.Conv3d(1, 1, 4), (1, 7, 7, 7), 4**3, 4**3),
        (nn.ConvTranspose1d(1, 2, 32), (1, 64), 2 * 32, 64),
    ],
)
def test_a_convolution_that_unfolds_counts_its_windows(layer, shape, window, positions, monkeypatch):
    x, fitting = torch.randn(4, *shape), (4 << 20) // (window * positions * 4)
    if torch.backends.mkldnn.is_available():
        rows = choose(layer, x)
        assert isinstance(rows, int), rows
        assert rows > fitting
    assert choose(layer.double(), x.double()) == fitting // 2
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert choose(layer.float(), x) == fitting


def test_the_image_between_two_passes_of_antialiasing_counts():
    module = module_with("F.interpolate(x, (1, 64), mode='bilinear', antialias=True)")
    assert choose(module, torch.randn(4, 1, 64, 1)) == (4 << 20) // (64 * 64 * 4)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_torchvision_models(name):
    models = pytest.importorskip("torchvision.models")
    assert isinstance(choose(models.get_model(name), torch.rand(32, 3, 32, 32)), int)


STEPS = """
.transpose(0,1) .transpose(0,-1) .flatten() .flatten(0,1) .reshape(-1,4) .reshape(4,-1) .reshape(2,-1,2)
.reshape(len(x),-1) .reshape(-1,len(x)) .reshape(2,len(x),-1) .sum(0) .sum(-1) .mean(1) .cumsum(0) .softmax(1)
[None] [:,None] [0] [:,0] [...,1:] [::2] .flip(-1) .repeat(1,2) .repeat(2,1) .roll(1,1) .add(x) .triu()
.matmul(self.weight) [:,[0,1]] .unfold(-1,2,1)"""


def test_no_random_chain_of_operations_is_rebatched_wrongly(x):
    picker, accepted = random.Random(0), 0
    for _ in range(400):
        chain = "".join(picker.choices(STEPS.split(), k=picker.randint(1, 4)))
        names = {}
        exec(f"def forward(self, x): return x{chain}.reshape(len(x), -1)", names)
        module = type("Net", (nn.Module,), {"forward": names["forward"], "weight": x[0].T})()
        if isinstance(choose(module, x), int):
            accepted += 1
            assert not batching_matters(module, x[:20]), chain
    assert accepted > 50


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.project, self.heads, self.fused = nn.Linear(8, 24), 2, fused
        self.register_buffer("allowed", torch.ones(9, 9).tril())

    def forward(self, x):
        rows, length, width = x.size()
        if length > 9:
            raise ValueError(f"{length} positions are too many")
        parts = self.project(x).split(width, dim=2)
        q, k, v = [part.view(rows, length, self.heads, width // self.heads).transpose(1, 2) for part in parts]
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = (q @ k.mT).masked_fill(self.allowed[:length, :length] == 0, float("-inf"))
            mixed = scores.softmax(-1) @ v
        return mixed.transpose(1, 2).reshape(rows, length, width)


def test_attention_written_by_hand(x):
    assert choose(nn.Sequential(Attention(fused=False), Attention(fused=True)), x) == 8192


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8])
def test_evaluate_takes_its_own_batch_size(dtype):
    x, y = (torch.rand(3000, 8) * 4).to(dtype), torch.arange(3000) % 8
    model = torchfit.Model(module_with("self.fc(x).softmax(1)"), device="cpu")
    model.compile(loss="sparse_categorical_crossentropy")
    expected = F.cross_entropy(model.module.fc(x.float()).double(), y).item()
    assert model.evaluate(x, y, batch_size=10, verbose=0) == pytest.approx(expected, rel=1e-5)
    assert "16384 rows" in str(model.plan)
