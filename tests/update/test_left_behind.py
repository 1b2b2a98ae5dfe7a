"""Weights that would silently stay untrained, unrestored or in the wrong mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import torchfit
from tests.model.kit import compiled, mlp, same_bits, snapshot, table
from torchfit.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

SPARSE = "sparse_categorical_crossentropy"
X, Y = table()


def fit(model, *callbacks, epochs=1):
    return model.fit(X, Y, batch_size=8, epochs=epochs, shuffle=False, callbacks=callbacks, verbose=0)


def scoring(*scores):
    return LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch]))


def keeping_the_best():
    return EarlyStopping("score", mode="max", patience=9, restore_best_weights=True)


def test_the_best_weights_include_a_learnt_loss_and_held_networks():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, y_pred, y_true):
            return F.cross_entropy(y_pred * self.scale, y_true)

    class Counting(torchfit.Model):
        def train_step(self, data):
            self.statistics(data[0])
            return super().train_step(data)

    model, loss, seen = Counting(mlp()), Tempered(), []
    model.statistics = nn.BatchNorm1d(4, affine=False)
    model.compile(loss=loss)
    everything = nn.ModuleList([model.module, loss, model.statistics])
    note = LambdaCallback(on_epoch_end=lambda *_: seen.append(snapshot(everything)))
    fit(model, scoring(1, 3, 2), note, keeping_the_best(), epochs=3)
    assert same_bits(snapshot(everything), seen[1])
    assert seen[1]["1.scale"] != seen[2]["1.scale"]


def test_after_pruning_only_the_pruned_epochs_compete():
    model, seen = compiled(mlp(), loss=SPARSE), []
    hooks = LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch == 1 and prune.l1_unstructured(model.module[0], "weight", 0.5),
        on_epoch_end=lambda *_: seen.append(snapshot(model.module)),
    )
    fit(model, scoring(9, 1, 3, 2), hooks, keeping_the_best(), epochs=4)
    assert same_bits(snapshot(model.module), seen[2])


def test_layers_that_change_as_fit_ends_keep_their_weights():
    model, stopping = compiled(mlp(), loss=SPARSE), keeping_the_best()
    growing = LambdaCallback(on_train_end=lambda _: model.module.append(nn.Linear(3, 3)))
    with pytest.warns(UserWarning, match="not restored"):
        fit(model, scoring(1), growing, stopping)
    assert len(stopping.best_weights) == 4


def test_a_checkpoint_tells_when_its_file_is_another_models(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path / "best.pt", "score", mode="max", save_best_only=True)
    first = compiled(mlp(), loss=SPARSE)
    fit(first, scoring(2), checkpoint)
    fit(first, scoring(1), checkpoint)
    with pytest.warns(UserWarning, match=r"another module's weights, whose score of 2\.0"):
        fit(compiled(mlp(), loss=SPARSE), scoring(1), checkpoint)
    fit(compiled(mlp(), loss=SPARSE), scoring(3), checkpoint)


def trainable_only(parameters):
    return torch.optim.SGD([one for one in parameters if one.requires_grad], lr=0.1)


@pytest.mark.parametrize("when", ["before fit", "in a callback", "before a batch"])
def test_an_unfrozen_layer_must_be_in_the_optimizer(when):
    module = mlp()
    module[0].requires_grad_(False)
    model = compiled(module, trainable_only(module.parameters()), SPARSE)
    fit(model)
    unfreezing = LambdaCallback(on_epoch_begin=lambda *_: module.requires_grad_())
    module.requires_grad_(when != "in a callback")[-1].requires_grad_()
    with pytest.raises(ValueError, match=r"'0\.weight' has been unfrozen"):
        model.train_on_batch(X, Y) if when == "before a batch" else fit(model, unfreezing)
    model.optimizer.add_param_group({"params": module[0].parameters()})
    before = snapshot(module)
    fit(model)
    assert not before["0.weight"].equal(snapshot(module)["0.weight"])


def test_an_optimizer_may_hold_a_part_of_the_module():
    module = mlp()
    before = snapshot(module[0])
    fit(compiled(module, torch.optim.SGD(module[-1].parameters(), lr=0.1), SPARSE))
    assert same_bits(snapshot(module[0]), before)


@pytest.mark.parametrize("hold", [lambda layer: [layer], lambda layer: {0: layer}], ids=["list", "dict"])
def test_layers_in_a_plain_container_are_refused(hold):
    class Hiding(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.head = hold(nn.Linear(4, 4)), nn.Linear(4, 3)

        def forward(self, x):
            return self.head(self.layers[0](x))

    model = torchfit.Model(nn.Sequential(Hiding()), "cpu")
    model.compile(loss=SPARSE)
    with pytest.raises(ValueError, match=r"`self.layers\[0\]` of Hiding gets gradients.*nn.ModuleList"):
        fit(model)
    model.module[0].layers[0].requires_grad_(False)
    fit(model)


def test_requires_grad_on_a_layer_is_refused():
    module = mlp()
    module[0].requires_grad = False
    with pytest.raises(ValueError, match="`requires_grad = False` was set on a Linear"):
        fit(compiled(module, loss=SPARSE))


class LookingAhead(torch.optim.Optimizer):
    """As SAM does, it steps by the gradient at a point uphill."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "a closure is required"
        weights = self.param_groups[0]["params"]
        starts = [one.clone() for one in weights]
        for one in weights:
            one += 0.5 * one.grad
        with torch.enable_grad():
            closure()
        for one, start in zip(weights, starts, strict=True):
            one.copy_(start - 0.1 * one.grad)


def test_an_optimizer_that_needs_its_optional_closure():
    twin = mlp()
    optimizer = LookingAhead(twin.parameters())
    for x, y in zip(X.split(8), Y.split(8), strict=True):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            F.cross_entropy(twin(x), y).backward()

        closure()
        optimizer.step(closure)
    fit(model := compiled(mlp(), LookingAhead, SPARSE))
    torch.testing.assert_close(snapshot(model.module), snapshot(twin))
    with pytest.raises(ValueError, match="evaluates each batch several times"):
        fit(compiled(mlp(), LookingAhead, SPARSE, precision="mixed_float16"))


def test_a_batch_hook_cannot_leave_the_module_in_eval_mode():
    def trained(hook):
        model = compiled(mlp(dropout=0.5, norm=True), loss=SPARSE)
        fit(model, LambdaCallback(on_train_batch_end=lambda *_: hook(model.module)))
        return snapshot(model.module)

    assert same_bits(trained(nn.Module.eval), trained(lambda module: None))
