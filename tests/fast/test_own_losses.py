"""The captured step with an overridden `compute_loss`, a penalty and accumulation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from tests.fast.support import ROWS, SPARSE
from tests.model.kit import mlp, snapshot, table
from torchfit.callbacks import BackupAndRestore, LambdaCallback

pytestmark = pytest.mark.usefixtures("unproven_paths")
CHANGES_TARGETS = (False, "`compute_loss` changes the targets")


def built(loss_of=None, **settings):
    class Own(torchfit.Model):
        def __init__(self):
            super().__init__(mlp(dropout=0.2))
            self.teacher = nn.Linear(4, 3).requires_grad_(False).to(self.device)
            self.strength, self.calls = 0.5, 0

        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return loss_of(self, super().compute_loss, x, y, y_pred)

    torch.manual_seed(0)
    model = Own() if loss_of else torchfit.Model(mlp(dropout=0.2))
    model.compile(**{"optimizer": "sgd", "loss": SPARSE, "metrics": ["accuracy"]} | settings)
    return model


def both(loss_of=None, y=None, prepare=lambda model: [], arguments=None, **settings):
    """The plan's verdict, after checking the default run against the reference run."""
    runs, (x, labels) = [], table(ROWS)
    for eagerly in (True, False):
        model = built(loss_of, run_eagerly=eagerly, **settings)
        data = {"x": x, "y": labels if y is None else y, "batch_size": 4, **(arguments or {})}
        history = model.fit(**data, epochs=2, verbose=0, callbacks=prepare(model)).history
        runs.append((snapshot(model.module), history, getattr(model, "calls", 0)))
    tolerance = 1e-4 if model.device.type == "cpu" else 5e-3
    torch.testing.assert_close(*runs, rtol=tolerance, atol=tolerance)
    return model.plan.calls["fit"]["captured step"]


def distilled(self, compiled, x, y, y_pred):
    return compiled(x, y, y_pred) + self.strength * F.mse_loss(y_pred, self.teacher(x))


def consistent(self, compiled, x, y, y_pred):
    return compiled(x, y, y_pred) + compiled(x, y, self(x + 0.1 * torch.randn_like(x)))


def by_hand(self, compiled, x, y, y_pred):
    return F.cross_entropy(y_pred, y, label_smoothing=0.1)


def ridge(module):
    return 0.01 * sum(weight.square().sum() for weight in module.parameters())


def padded_labels():
    return table(ROWS)[1].masked_fill(torch.arange(ROWS) % 7 == 0, -100)


@pytest.mark.parametrize("loss_of", [distilled, consistent, by_hand])
@pytest.mark.parametrize("pieces", [1, 3])
def test_a_pure_override_is_recorded(loss_of, pieces):
    assert both(loss_of, gradient_accumulation_steps=pieces) == (True, "")


def test_an_override_sees_padded_labels_as_the_reference_does():
    assert both(distilled, padded_labels(), arguments={"shuffle": False}) == (True, "")


def test_an_override_with_an_effect_runs_for_each_batch():
    def counting(self, compiled, x, y, y_pred):
        self.calls += 1
        return compiled(x, y, y_pred) / self.calls

    assert both(counting) == (False, "it changes `calls`")


def test_an_override_that_reads_the_optimizer_runs_for_each_batch():
    def by_rate(self, compiled, x, y, y_pred):
        return compiled(x, y, y_pred) * 100 * self.optimizer.param_groups[0]["lr"]

    assert not both(by_rate, lr_schedule="cosine").used


def test_an_effect_of_the_module_shows_behind_a_call_of_the_model():
    def prepare(model):
        def count(*_):
            model.calls += 1

        model.teacher.register_forward_hook(count)
        return []

    def nested(self, compiled, x, y, y_pred):
        return compiled(x, y, self(x)) + self.teacher(x).mean()

    assert both(nested, prepare=prepare) == (False, "it changes `calls`")


@pytest.mark.parametrize("method", ["__call__", "compute_loss"])
def test_the_code_behind_another_model_always_runs(method):
    def prepare(model):
        def count(*given):
            model.calls += 1
            return 0 * given[0].sum() if method == "compute_loss" else None

        model.other = torchfit.Model(model.module if method == "compute_loss" else model.teacher)
        if method == "compute_loss":
            model.other.compile(loss=lambda output, target: count(output))
        else:
            model.teacher.register_forward_hook(count)
        return []

    def with_other(self, compiled, x, y, y_pred):
        other = self.other(x).mean() if method == "__call__" else self.other.compute_loss(x, y, y_pred)
        return compiled(x, y, y_pred) + other

    assert both(with_other, prepare=prepare) == (False, f"it calls torchfit.model.{method}")


def test_a_setting_of_the_model_that_a_callback_changes_is_obeyed():
    def prepare(model):
        return LambdaCallback(
            on_train_batch_end=lambda batch, _: batch == 50 and setattr(model, "strength", 3)
        )

    assert both(distilled, prepare=prepare).used


@pytest.mark.parametrize(
    "mended", [lambda y: y - 1, lambda y: y.sub_(1), lambda y: y.data.sub_(1).mul(0).add(y)]
)
def test_labels_that_the_override_mends_are_not_refused(mended):
    def from_one(self, compiled, x, y, y_pred):
        return compiled(x, mended(y), y_pred)

    assert both(from_one, table(ROWS)[1] + 1, metrics=[]) == CHANGES_TARGETS


def test_labels_that_the_override_masks_in_place_stay_out_of_the_mean():
    def masking(self, compiled, x, y, y_pred):
        return compiled(
            x, y.masked_fill_((y == 2) & (torch.arange(len(y), device=y.device) > 0), -100), y_pred
        )

    assert both(masking) == CHANGES_TARGETS


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({"optimizer": "adam", "lr_schedule": "cosine", "global_clipnorm": 0.1, "use_ema": True}, {}),
        ({"penalty": ridge}, {"y": padded_labels()}),
        ({"penalty": ridge, "loss": nn.CrossEntropyLoss(reduction="sum")}, {}),
        ({"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 5, 2]))}, {}),
        ({}, {"sample_weight": torch.linspace(0, 2, ROWS)}),
    ],
)
def test_accumulation_gives_the_gradient_of_the_reference(settings, arguments):
    assert both(arguments=arguments, gradient_accumulation_steps=4, **settings) == (True, "")


@pytest.mark.parametrize("loss_of", [None, distilled])
@pytest.mark.parametrize("stop_at", [1, 50, 103])
def test_a_run_resumes_with_the_same_bits_amid_an_update(loss_of, stop_at, tmp_path, monkeypatch):
    def run(folder, stop_at=None):
        def save(self, run):
            if run.steps == stop_at:
                self._write(run)
                raise KeyboardInterrupt

        monkeypatch.setattr(BackupAndRestore, "on_resume_point", save)
        model = built(loss_of, optimizer="adam", penalty=ridge, gradient_accumulation_steps=4)
        model.fit(*table(ROWS), 4, epochs=2, callbacks=BackupAndRestore(tmp_path / folder), verbose=0)
        assert model.plan.calls["fit"]["captured step"].used
        return snapshot(model.module)

    with pytest.raises(KeyboardInterrupt):
        run("broken", stop_at)
    torch.testing.assert_close(run("broken"), run("whole"), rtol=0, atol=0)


def test_a_run_with_a_setting_annealed_by_epoch_resumes_with_the_same_bits(tmp_path):
    def run(folder, stop_at=None):
        def begin(epoch, logs):
            if epoch == stop_at:
                raise ZeroDivisionError
            model.strength = 0.1 * epoch

        model = built(distilled, optimizer="adam", gradient_accumulation_steps=3)
        callbacks = [LambdaCallback(on_epoch_begin=begin), BackupAndRestore(tmp_path / folder)]
        model.fit(*table(166), 4, epochs=4, callbacks=callbacks, verbose=0)
        return snapshot(model.module)

    with pytest.raises(ZeroDivisionError):
        run("broken", 1)
    torch.testing.assert_close(run("broken"), run("whole"), rtol=0, atol=0)
