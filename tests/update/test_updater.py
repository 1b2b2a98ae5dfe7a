import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.update.helpers import (
    Weight,
    assert_same,
    batches,
    compiled,
    fitting,
    fused_obstacle,
    mlp,
    mse,
    output,
    plain_loop,
    train,
)
from torchfit import optimizers
from torchfit._base.contracts import LossTerm

pytestmark = pytest.mark.filterwarnings("error")


def sgd(module, **settings):
    return compiled(module, **{"optimizer": "sgd", "learning_rate": 1, **settings})


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.SGD])
def test_the_reference_path_is_the_plain_loop(kind):
    module, reference = mlp(), mlp()
    train(module, compiled(module, optimizer=kind(module.parameters())), batches(5), fused=False)
    plain_loop(reference, kind(reference.parameters()), batches(5))
    assert_same(module, reference, exact=True)


def test_terms_count_by_their_factors():
    module = Weight(1.0)
    w = module.w[0]
    with fitting(sgd(module)) as updater:
        updater.step(
            lambda: output(
                a=LossTerm(2 * w, 1), b=LossTerm(4 * w, 1, factor=0.5), c=LossTerm(w / 0, 1, factor=0)
            )
        )
    assert module.w.item() == -3


def test_a_loss_without_a_gradient_is_an_error():
    with fitting(sgd(Weight(1.0))) as updater, pytest.raises(RuntimeError, match="no gradient"):
        updater.step(lambda: output(loss=LossTerm(torch.tensor(1.0), 1)))


@pytest.mark.parametrize("steps", [1, 2])
def test_a_loss_that_is_not_finite_changes_nothing(steps):
    module = Weight(1.0)
    with fitting(sgd(module, gradient_accumulation_steps=steps)) as updater:
        assert updater.step(module.pushed(float("nan"))).terms["loss"].value.isnan()
        updater.step(module.pushed(1.0))
        updater.end_pass()
    assert module.w.item() == 0


def test_a_batch_of_padding_is_a_step_of_the_plain_loop():
    module, reference = nn.Linear(4, 3), nn.Linear(4, 3)
    reference.load_state_dict(module.state_dict())
    optimizer, x = torch.optim.Adam(reference.parameters()), torch.randn(2, 4)
    with fitting(compiled(module, optimizer=torch.optim.Adam), fused=False) as updater:
        for y in torch.tensor([[0, 1], [-100, -100], [2, 1]]):
            updater.step(lambda y=y: output(loss=LossTerm(F.cross_entropy(module(x), y), (y >= 0).sum())))
            optimizer.zero_grad()
            F.cross_entropy(reference(x), y).backward()
            optimizer.step()
    assert_same(module, reference, exact=True)


def test_lbfgs_finds_the_slope_and_returns_the_first_output():
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    x = torch.arange(1.0, 5).unsqueeze(1)
    with fitting(compiled(module, optimizer=torch.optim.LBFGS)) as updater:
        first = updater.step(mse(module, x, 2 * x))
    assert first.terms["loss"].value.item() == 30
    assert module.weight.item() == pytest.approx(2)
    with pytest.raises(ValueError, match="LBFGS evaluates each batch"):
        compiled(module, optimizer=torch.optim.LBFGS(module.parameters()), gradient_accumulation_steps=2)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("clipvalue", [1, -1, 1, 0.1]),
        ("clipnorm", [0.6, -0.8, 1, 0.1]),
        ("global_clipnorm", [value / 169.01**0.5 for value in (3, -4, 12, 0.1)]),
    ],
)
def test_clipping(kind, expected):
    module = nn.ModuleList([Weight(0.0, 0.0), Weight(0.0), Weight(0.0)])
    weights = nn.utils.parameters_to_vector(module.parameters())
    with fitting(compiled(module, optimizer=optimizers.SGD(1, **{kind: 1}))) as updater:
        updater.step(lambda: output(loss=LossTerm(weights @ torch.tensor([3, -4, 12, 0.1]), 1)))
    assert (-nn.utils.parameters_to_vector(module.parameters())).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("size", [int, torch.tensor])
@pytest.mark.parametrize("steps", [4, 9])
@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
def test_accumulation_gives_the_gradient_of_the_joined_batch(size, steps, precision):
    def terms(module, x, labels):
        logits = module(x)
        return {
            "tags": LossTerm(F.cross_entropy(logits, labels), size(int((labels >= 0).sum())), factor=0.5),
            "rows": LossTerm(logits.square().mean(), size(len(x))),
            "sum": LossTerm(logits.abs().sum(), len(x), summed=True, factor=0.1),
        }

    torch.manual_seed(0)
    module, reference = nn.Linear(4, 3), nn.Linear(4, 3)
    reference.load_state_dict(module.state_dict())
    x, labels = torch.randn(10, 4), torch.tensor([-100, -100, 0, -100, -100, 1, 2, 0, 1, -100])
    with fitting(sgd(module, gradient_accumulation_steps=steps, precision=precision)) as updater:
        for rows in torch.arange(10).split([2, 3, 4, 1]):
            updater.step(lambda rows=rows: output(**terms(module, x[rows], labels[rows])))
        updater.end_pass()
    sum(term.factor * term.value for term in terms(reference, x, labels).values()).backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    assert_same(module, reference)


def test_a_short_last_window_is_a_whole_step():
    module, seen = Weight(0.0), []
    with fitting(sgd(module, gradient_accumulation_steps=4)) as updater:
        for _ in range(5):
            updater.step(module.pushed(1.0))
            seen.append(module.w.item())
        updater.end_pass()
        updater.end_pass()
    assert [*seen, module.w.item()] == [0, 0, 0, -1, -1, -2]


def test_a_window_carries_over_between_lone_batches_but_not_out_of_a_failed_fit():
    module = Weight(0.0)
    optimization = sgd(module, gradient_accumulation_steps=2, lr_schedule="linear")
    with pytest.raises(ZeroDivisionError), fitting(optimization) as updater:
        updater.step(module.pushed(100.0)).rows / 0
    for gradient in (1.0, 3.0):
        with fitting(optimization, steps=None, epochs=None) as updater:
            updater.step(module.pushed(gradient))
        module.zero_grad()
    assert module.w.item() == -2


def test_float16_unscales_before_clipping_and_an_overflow_ticks_nothing():
    module = Weight(0.0)
    optimization = sgd(module, precision="mixed_float16", clipvalue=2, lr_schedule="linear", use_ema=True)
    with fitting(optimization, steps=4) as updater:
        updater.step(module.pushed(1e35))
        assert (module.w.item(), optimization.optimizer.learning_rate) == (0, 1)
        assert optimization.average.state_dict()["updates"] == 0
        updater.step(module.pushed(1.0))
        assert (module.w.item(), optimization.optimizer.learning_rate) == (-1, 0.75)
    assert optimization.state_dict()["scaler"]["scale"] == 2**15


def test_float16_refuses_half_precision_weights():
    with pytest.raises(ValueError, match=r"module\.float"):
        compiled(mlp().half(), precision="mixed_float16")


@pytest.mark.parametrize("style", ["direct", "closure", "keyword", "super"])
def test_a_users_own_step_gets_every_option_once(style):
    def run(own):
        module = mlp()
        settings = optimizers.SGD(0.5, weight_decay=0.1, clipnorm=0.1, use_ema=True, ema_momentum=0.5)
        optimization = compiled(module, optimizer=settings, lr_schedule="linear")
        optimizer = optimization.optimizer
        with fitting(optimization, steps=4) as updater:
            for x, y in batches(4):
                if not own:
                    updater.step(mse(module, x, y))
                    continue

                def closure(x=x, y=y):
                    optimizer.zero_grad()
                    F.mse_loss(module(x), y).backward()

                def users_step(raw, x=x, y=y, closure=closure):
                    if style == "super":
                        updater.step(mse(module, x, y))
                    elif style == "keyword":
                        optimizer.step(closure=closure)
                    else:
                        optimizer.step(closure if style == "closure" else closure())

                updater.users_step(users_step, None, None)
        optimization.average.overwrite()
        assert fused_obstacle(optimization) is None
        return module

    assert_same(run(own=True), run(own=False))


@pytest.mark.parametrize("settings", [{"gradient_accumulation_steps": 2}, {"precision": "mixed_float16"}])
def test_a_direct_step_cannot_bypass_accumulation_or_scaling(settings):
    optimization = compiled(mlp(), **settings)
    with (
        pytest.raises(RuntimeError, match="compute_loss"),
        fitting(optimization) as updater,
    ):
        updater.users_step(lambda raw: optimization.optimizer.step(), None, None)
    assert fused_obstacle(optimization) is None
