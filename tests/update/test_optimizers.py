import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

from tests.update.helpers import (
    Weight,
    assert_same,
    batches,
    compiled,
    fitting,
    fused_obstacle,
    mlp,
    output,
    plain_loop,
    train,
)
from torchfit import optimizers
from torchfit._base.contracts import LossTerm
from torchfit._base.devices import accelerator, has_float64

NAMES = ["sgd", "rmsprop", "adam", "adamw", "adagrad", "adadelta", "adamax", "nadam", "adafactor"]


def rates(optimization):
    return [group["lr"] for group in optimization.optimizer.param_groups]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_gives_a_stock_class_at_the_rate_of_keras(name):
    optimizer = compiled(mlp(), optimizer=name).optimizer
    assert type(optimizer).__name__.lower() == name
    assert type(optimizer) is getattr(torch.optim, type(optimizer).__name__)
    assert optimizer.learning_rate == (0.01 if name == "sgd" else 0.001)


def test_objects_have_a_signature_and_survive_copies():
    assert list(inspect.signature(optimizers.SGD).parameters)[:3] == ["learning_rate", "momentum", "nesterov"]
    settings = optimizers.Adam(0.1, clipnorm=2)
    for twin in (pickle.loads(pickle.dumps(settings)), copy.deepcopy(settings)):
        assert type(twin) is optimizers.Adam
        assert repr(twin) == "Adam(learning_rate=0.1, clipnorm=2)"


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: optimizers.Adam(lr=0.1), TypeError, "write `learning_rate`"),
        (lambda: optimizers.Adam(beta1=0.1), TypeError, "Did you mean 'beta_1'"),
        (lambda: optimizers.Adam(beta_1=1.0), ValueError, "`beta_1`.*below 1"),
        (lambda: optimizers.Adam(mlp().parameters()), ValueError, "takes no parameters"),
        (lambda: optimizers.SGD(weight_decay=-1), ValueError, "`weight_decay`"),
        (lambda: optimizers.SGD(loss_scale_factor=8), ValueError, "mixed_float16"),
        (lambda: optimizers.get("adma"), ValueError, "Did you mean 'adam"),
        (lambda: optimizers.get("lion"), ValueError, "not offered.*Choices"),
        (lambda: optimizers.Lamb, AttributeError, "not offered"),
        (lambda: optimizers.RMSProp, AttributeError, "Did you mean 'RMSprop'"),
        (
            lambda: setattr(optimizers.Adam(), "learning_rate", 1),
            AttributeError,
            "model.optimizer.learning_rate",
        ),
    ],
)
def test_mistakes_with_objects(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": 3}, "`optimizer` must be"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "another module"),
        ({"learning_rate": -1}, "`learning_rate`"),
        ({"learning_rate": {"22": 0.1}}, "Did you mean '2'"),
        ({"learning_rate": {"2": "fast"}}, r"learning_rate\['2'\]"),
        ({"lr_schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"lr_schedule": lambda step: 0.1}, "total_steps"),
        ({"lr_interval": "epoch"}, "no `lr_schedule`"),
        ({"lr_schedule": "linear", "lr_interval": "batch"}, "`lr_interval`"),
        ({"precision": "mixed_bf16"}, "Did you mean 'mixed_"),
        ({"precision": "mixed_float16", "device": "meta"}, "no mixed precision"),
        ({"gradient_accumulation_steps": 0}, "gradient_accumulation_steps"),
        ({"clipnorm": 1, "clipvalue": 1}, "Only one"),
        ({"clipnorm": 0}, "`clipnorm`"),
        ({"clipnorm": 1, "optimizer": optimizers.SGD(clipnorm=2)}, "Set it once"),
        ({"ema_momentum": 2}, "`ema_momentum`"),
    ],
)
def test_mistakes_are_refused_at_compile(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compiled(mlp(), **settings)


def test_a_factory_runs_on_first_use_and_must_return_an_optimizer():
    optimization = compiled(mlp(), optimizer=lambda parameters: None)
    with pytest.raises(TypeError, match="must return a torch optimizer"):
        _ = optimization.optimizer


def test_an_optimizer_from_before_the_head_was_replaced_is_refused():
    module = mlp()
    optimizer = torch.optim.SGD(module.parameters())
    module[2] = nn.Linear(5, 1)
    with pytest.raises(ValueError, match=r"lacks this module's 2\.weight"):
        compiled(module, optimizer=optimizer)


@pytest.mark.parametrize("module", [nn.Tanh(), mlp().requires_grad_(False)])
def test_nothing_to_train(module):
    with pytest.raises(ValueError, match="nothing to train"), fitting(compiled(module)):
        pass


def trainable_only(parameters):
    return torch.optim.Adam([p for p in parameters if p.requires_grad])


@pytest.mark.parametrize("optimizer", ["adam", "adagrad", torch.optim.AdamW, trainable_only])
def test_unfrozen_and_new_parameters_are_picked_up(optimizer):
    module = mlp()
    module[0].requires_grad_(False)
    optimization = compiled(module, optimizer=optimizer)
    built = optimization.optimizer
    built.learning_rate = 0.05
    train(module, optimization, batches(2))
    assert_same(module[0], mlp()[0], exact=True)
    module[0].requires_grad_(True)
    module.append(nn.Linear(1, 1))
    before = copy.deepcopy(module)
    train(module, optimization, batches(3))
    assert not any(map(torch.equal, module.parameters(), before.parameters()))
    assert optimization.optimizer is built
    assert rates(optimization) == [0.05]
    assert [built.state[module[i].bias]["step"].item() for i in (0, 2, 3)] == [3, 5, 3]


def test_a_submodule_that_takes_over_from_another_trains_at_its_own_rate():
    module = mlp()
    optimization = compiled(module, optimizer=trainable_only, learning_rate={"0": 0.001, "2": 0.1})
    for trained, expected in [(2, 0.1), (0, 0.001), (2, 0.1)]:
        module.requires_grad_(False)[trained].requires_grad_(True)
        train(module, optimization, batches(1))
        assert rates(optimization) == [expected]


def test_the_parameters_of_a_loss_are_trained():
    module, loss = Weight(1.0), Weight(1.0)
    with fitting(compiled(module, [loss], optimizer="sgd", learning_rate=0.5)) as updater:
        updater.step(loss.pushed(1.0))
    assert loss.w.item() == 0.5
    with pytest.warns(UserWarning, match="loss has trainable parameters"):
        compiled(module, [loss], optimizer=torch.optim.SGD(module.parameters()))


def test_the_innermost_submodule_sets_the_rate():
    module = nn.ModuleDict({"body": mlp(), "head": nn.Linear(1, 1)})
    optimizer = compiled(module, learning_rate={"body.2": 0.2, "body": 0.1}).optimizer
    rate = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    assert [rate[layer.bias] for layer in (module.body[0], module.body[2], module.head)] == [0.1, 0.2, 0.001]


def test_assigning_the_rate_keeps_groups_in_proportion_even_through_zero():
    optimization = compiled(mlp(), learning_rate={"0": 0.1, "2": 0.4})
    optimization.optimizer.learning_rate = 0.2
    assert rates(copy.deepcopy(optimization)) == rates(optimization) == [0.2, 0.05]
    optimization.optimizer.learning_rate = 0
    assert rates(optimization) == [0, 0]
    optimization.optimizer.learning_rate = 0.8
    assert rates(optimization) == [0.8, 0.2]
    optimization.optimizer.param_groups[0]["lr"] = 0.3
    assert optimization.optimizer.learning_rate == 0.3
    optimization.optimizer.learning_rate = "low"
    with pytest.raises(ValueError, match="must be a number"):
        rates(optimization)
    assert rates(optimization) == [0.3, 0.2]


@pytest.mark.parametrize("fused", [False, True])
def test_an_assignment_through_a_kept_reference_applies_to_the_next_update(fused):
    module = Weight(0.0)
    optimization = compiled(module, optimizer="sgd", learning_rate=1)
    optimizer = optimization.optimizer
    with fitting(optimization, fused=fused) as updater:
        updater.step(module.pushed(1.0))
        optimizer.learning_rate *= 0.25
        updater.step(module.pushed(1.0))
    assert module.w.item() == -1.25
    assert fused_obstacle(optimization) is None


@pytest.mark.parametrize("device", dict.fromkeys(["cpu", str(accelerator() or "cpu")]))
def test_state_follows_the_parameters(device):
    if not has_float64(torch.device(device)):
        pytest.skip("needs float64")
    module, reference = mlp(), mlp()
    optimizer = torch.optim.Adam(module.parameters())
    plain_loop(module, optimizer, batches(2))
    module.to(device, torch.float64)
    data = [(x.to(device, torch.float64), y.to(device, torch.float64)) for x, y in batches(2)]
    train(module, compiled(module, device=device, optimizer=optimizer), data)
    plain_loop(module, optimizer, data)
    plain_loop(reference, torch.optim.Adam(reference.parameters()), batches(2) * 3)
    assert_same(module.to("cpu", torch.float32), reference)


@pytest.mark.parametrize("name", NAMES)
def test_weight_decay_is_decoupled_and_spares_frozen_parameters(name):
    module = nn.ModuleList([Weight(2.0), Weight(2.0).requires_grad_(False)])
    settings = type(optimizers.get(name))(learning_rate=0.5, weight_decay=0.5)
    with fitting(compiled(module, optimizer=settings)) as updater:
        for _ in range(2):
            updater.step(module[0].pushed(0.0))
    assert [part.w.item() for part in module] == pytest.approx([2 * 0.75**2, 2])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "settings",
    [{}, {"clipvalue": 1}, {"clipnorm": 1}, {"global_clipnorm": 1}, {"gradient_accumulation_steps": 2}],
)
def test_sparse_gradients_train_like_dense_ones(name, settings):
    def trained(sparse):
        torch.manual_seed(0)
        module = nn.Embedding(5, 3, sparse=sparse)
        with fitting(compiled(module, optimizer=name, learning_rate=0.1, **settings)) as updater:
            for rows in ([0, 0, 1], [1, 3], [3, 3], [2]):
                updater.step(
                    lambda r=rows: output(loss=LossTerm(module(torch.tensor(r)).square().sum(), len(r)))
                )
        return module

    assert_same(trained(True), trained(False))
