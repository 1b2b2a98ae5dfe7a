import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

from tests.update.helpers import (
    assert_same,
    batches,
    compiled,
    fitting,
    fused_obstacle,
    mlp,
    mse,
    plain_loop,
    train,
)
from torchfit._base.devices import accelerator
from torchfit._fast import fused

pytestmark = pytest.mark.filterwarnings("error")

KINDS = [
    partial(Adam, lr=0.01),
    partial(Adam, lr=0.01, amsgrad=True, weight_decay=0.1, maximize=True),
    partial(Adam, lr=0.01, weight_decay=0.1, decoupled_weight_decay=True),
    partial(Adam, lr=0.01, fused=True),
    partial(AdamW, lr=0.01),
    partial(SGD, lr=0.1, weight_decay=0.1),
    partial(SGD, lr=0.1, momentum=0.9, dampening=0.5),
    partial(SGD, lr=0.1, momentum=0.9, nesterov=True),
]


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, real = [], fused.fused_kernel

    def counting(name):
        return lambda *args, **kwargs: calls.append(name) or real(name)(*args, **kwargs)

    monkeypatch.setattr(fused, "fused_kernel", counting)
    return calls


@pytest.mark.parametrize("device", dict.fromkeys(["cpu", str(accelerator() or "cpu")]))
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernel_follows_the_plain_loop_which_can_then_take_over(kind, device, kernel_calls):
    module, reference = mlp().to(device), mlp().to(device)
    data = [(x.to(device), y.to(device)) for x, y in batches(5)]
    optimizer, plain = kind(module.parameters()), kind(reference.parameters())
    train(module, compiled(module, device=device, optimizer=optimizer), data)
    assert len(kernel_calls) >= 4
    plain_loop(module, optimizer, data)
    plain_loop(reference, plain, data * 2)
    assert_same(module, reference)
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


def freeze(module, optimizer, step):
    module[0].requires_grad_(step not in (0, 3, 4))


def change_settings(module, optimizer, step):
    optimizer.param_groups[0].update(lr=0.1 / (step + 1), weight_decay=0.1 * step)


def reload(module, optimizer, step):
    if step == 2:
        module.saved = copy.deepcopy(optimizer.state_dict())
    if step == 5:
        optimizer.load_state_dict(module.saved)


def reset_state(module, optimizer, step):
    if step == 3:
        optimizer.state.clear()
    if step == 6:
        state = optimizer.state[module[0].bias]
        state.update({key: torch.zeros_like(value) for key, value in state.items()})


def replace_data(module, optimizer, step):
    if step == 3:
        module[0].bias.data = torch.ones(5)
    if step == 5:
        module[0].weight.data = module[0].weight.data.t().contiguous().t()


def add_hook(module, optimizer, step):
    if step == 3:
        optimizer.register_step_pre_hook(lambda *_: setattr(module[0].bias, "grad", None))


def add_group(module, optimizer, step):
    if step == 3:
        module.append(nn.PReLU())
        optimizer.add_param_group({"params": module[3].parameters(), "lr": 0.05})


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[6]])
@pytest.mark.parametrize(
    "meddle", [freeze, change_settings, reload, reset_state, replace_data, add_hook, add_group]
)
def test_changes_between_steps_are_respected(kind, meddle, kernel_calls):
    module, reference = mlp(), mlp()
    optimizer, plain = kind(module.parameters()), kind(reference.parameters())
    with fitting(compiled(module, optimizer=optimizer)) as updater:
        for step, batch in enumerate(batches(8)):
            meddle(module, optimizer, step)
            updater.step(mse(module, *batch))
            meddle(reference, plain, step)
            plain_loop(reference, plain, [batch])
    assert kernel_calls
    assert_same(module, reference)


@pytest.mark.parametrize("switch_at", [0, 3])
def test_channels_last(switch_at, kernel_calls):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 1))
    reference, batch = copy.deepcopy(module), (torch.randn(2, 3, 4, 4), torch.randn(2, 2, 3, 3))
    with fitting(compiled(module, optimizer=KINDS[0])) as updater:
        for step in range(6):
            if step == switch_at:
                module.to(memory_format=torch.channels_last)
            updater.step(mse(module, *batch))
    plain_loop(reference, KINDS[0](reference.parameters()), [batch] * 6)
    assert len(kernel_calls) == (5 if switch_at == 0 else 2)
    assert_same(module, reference)


def test_a_lazy_module(kernel_calls):
    module = nn.LazyLinear(1)
    optimization = compiled(module, use_ema=True)
    assert optimization.state_dict()["shapes"] == [[None, None]]
    train(module, optimization, batches(3))
    assert len(kernel_calls) == 2


def test_autograd_learns_that_the_weights_changed(kernel_calls):
    module = mlp()
    stale = module[0].weight.square().sum()
    train(module, compiled(module, optimizer="sgd"), batches(1))
    assert kernel_calls
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


def test_obstacles():
    class Mine(Adam):
        pass

    def obstacle(optimizer, module=None):
        return fused_obstacle(compiled(module or mlp(), optimizer=optimizer))

    def replaced(parameters):
        optimizer = Adam(parameters)
        optimizer.step = partial(optimizer.step)
        return optimizer

    assert obstacle("adam") is None
    assert "Mine" in obstacle(Mine)
    assert "replaced step" in obstacle(replaced)
    assert "capturable" in obstacle(partial(Adam, capturable=True))
    assert "tensor" in obstacle(partial(SGD, lr=torch.tensor(0.1)))
    assert "sparse" in obstacle("adam", nn.Embedding(2, 2, sparse=True))
    assert "dtype" in obstacle("adam", nn.Linear(2, 2, dtype=torch.complex64))
