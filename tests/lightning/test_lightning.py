"""A LightningModule runs unchanged, with the weights and values that Lightning's own Trainer gives."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import torchfit

L = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*LeafSpec")


def loader(rows, seed):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=8)


TRAIN, VALIDATION = loader(37, 0), loader(19, 1)


class Bare(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.5)


class Logging(Bare):
    def __init__(self):
        super().__init__()
        self.train_f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        self.scores = torchmetrics.MetricCollection({"f1": self.train_f1.clone()}, prefix="val_")
        self.margins = []

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        loss = F.cross_entropy(logits, y)
        self.train_f1(logits, y)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        self.log("train_f1", self.train_f1, on_step=False, on_epoch=True)
        return {"loss": loss, "logits": logits}

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.scores.update(logits, y)
        self.margins.append(logits.amax(1))
        self.log_dict({"val_loss": F.cross_entropy(logits, y), "acc": (logits.argmax(1) == y).float().mean()})
        self.log("val_index", float(batch_idx), batch_size=1)
        self.log_dict(self.scores)

    def on_validation_epoch_end(self):
        self.log("val_median", torch.cat(self.margins).median())
        self.margins.clear()

    def on_train_epoch_end(self):
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        self.log("updates", float(self.global_step))


def variant(base=Logging, **methods):
    return type("Variant", (base,), methods)()


def compiled(module, **options):
    model = torchfit.Model(module, device="cpu")
    model.compile(**options)
    return model


def trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return L.Trainer(accelerator="cpu", num_sanity_val_steps=0, **dict.fromkeys(quiet, False), **options)


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def scheduled(form):
    return lambda self: form(Bare.configure_optimizers(self), self)


def halving(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


FORMS = {
    "optimizer": lambda o, _: o,
    "list": lambda o, _: [o],
    "two lists": lambda o, _: ([o], [halving(o)]),
    "dict": lambda o, _: {"optimizer": o, "lr_scheduler": halving(o)},
    "each step": lambda o, _: {"optimizer": o, "lr_scheduler": {"scheduler": halving(o), "interval": "step"}},
    "frequency": lambda o, _: ([o], [{"scheduler": halving(o), "frequency": 2}]),
    "two intervals": lambda o, _: (
        [o],
        [halving(o), {"scheduler": lr_scheduler.ExponentialLR(o, 0.9), "interval": "step"}],
    ),
    "plateau": lambda o, _: {
        "optimizer": o,
        "lr_scheduler": lr_scheduler.ReduceLROnPlateau(o, patience=0),
        "monitor": "val_median",
    },
    "whole run": lambda o, module: (
        [o],
        [
            {
                "scheduler": lr_scheduler.OneCycleLR(o, 0.5, module.trainer.estimated_stepping_batches),
                "interval": "step",
            }
        ],
    ),
    "max_epochs": lambda o, module: ([o], [lr_scheduler.CosineAnnealingLR(o, module.trainer.max_epochs)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_fit_gives_the_trainers_weights_and_values(form):
    ours, theirs = (variant(configure_optimizers=scheduled(FORMS[form])) for _ in range(2))
    reference = trainer(max_epochs=3)
    reference.fit(theirs, TRAIN, VALIDATION)
    history = compiled(ours).fit(TRAIN, epochs=3, validation_data=VALIDATION, verbose=0).history

    expected = {key: value.item() for key, value in reference.callback_metrics.items()}
    expected |= {"val_acc": expected.pop("acc"), "loss": expected["train_loss"]}
    assert {key: values[-1] for key, values in history.items()} == pytest.approx(expected, rel=1e-5, abs=1e-7)
    assert_same_weights(ours, theirs)


def test_accumulation_and_clipping_apply():
    ours, theirs, even = Logging(), Logging(), loader(32, 0)
    reference = trainer(max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=0.1)
    reference.fit(theirs, even)
    model = compiled(ours, gradient_accumulation_steps=2, global_clipnorm=0.1)
    assert model.fit(even, epochs=2, verbose=0).history["updates"] == [2, 4]
    assert_same_weights(ours, theirs)


def test_evaluate_uses_test_step_and_else_validation_step():
    def test_step(self, batch):
        self.log("test_error", (self(batch[0]).argmax(1) != batch[1]).float().mean())

    theirs = trainer(inference_mode=False)  # it would leave the metrics with states that cannot be updated
    for module, run in ((Logging(), theirs.validate), (variant(test_step=test_step), theirs.test)):
        [expected] = run(module, VALIDATION, verbose=False)
        assert compiled(module).evaluate(VALIDATION, verbose=0, return_dict=True) == pytest.approx(expected)
    assert compiled(module).evaluate(VALIDATION, verbose=0) == pytest.approx(expected["test_error"])


def test_returned_numbers_and_compiled_metrics_are_logged():
    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "top": logits.amax(1).mean(), "logits": logits}

    module = variant(Bare, validation_step=validation_step)
    model = compiled(module, metrics=["accuracy"])
    history = model.fit(TRAIN, validation_data=VALIDATION, verbose=0).history
    x, y = VALIDATION.dataset.tensors
    logits = module(x).detach()
    expected = [F.cross_entropy(logits, y).item(), (logits.argmax(1) == y).double().mean().item()]
    assert model.evaluate(x, y, verbose=0) == pytest.approx(expected)
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy", "val_top"]
    assert history["val_top"] == pytest.approx([logits.amax(1).mean().item()])


def test_hooks_are_called_as_the_trainer_calls_them():
    def recording(calls):
        def hook(name):
            def record(self, *args):
                calls.append((name, self.current_epoch, [one for one in args if isinstance(one, int)][:1]))

            return record

        stages, spans = ("train", "validation", "test", "predict"), ("", "epoch_", "batch_")
        names = [f"on_{a}_{b}{edge}" for a in stages for b in spans for edge in ("start", "end")]
        hooks = {name: hook(name) for name in (*names, "on_fit_start", "on_fit_end")}
        steps = {"validation_step": Bare.training_step, "test_step": Bare.training_step}
        return variant(Bare, predict_step=lambda self, batch, batch_idx: self(batch[0]), **steps, **hooks)

    ours, theirs = [], []
    model, module, reference = compiled(recording(ours)), recording(theirs), trainer(max_epochs=2)
    reference.fit(module, TRAIN, VALIDATION)
    reference.test(module, VALIDATION, verbose=False)
    expected = torch.cat(reference.predict(module, VALIDATION))
    model.fit(TRAIN, epochs=2, validation_data=VALIDATION, verbose=0)
    model.evaluate(VALIDATION, verbose=0)
    np.testing.assert_allclose(model.predict(VALIDATION, verbose=0), expected, atol=1e-6)
    assert ours == theirs


def test_a_step_that_returns_none_is_skipped_and_batches_can_be_changed():
    methods = {
        "training_step": lambda self, batch, index: (
            Bare.training_step(self, batch, index) if index % 2 else None
        ),
        "on_after_batch_transfer": lambda self, batch, dataloader_idx: (2 * batch[0], batch[1]),
    }
    ours, theirs = variant(Bare, **methods), variant(Bare, **methods)
    trainer(max_epochs=2).fit(theirs, TRAIN)
    compiled(ours).fit(TRAIN, epochs=2, verbose=0)
    assert_same_weights(ours, theirs)


def test_the_other_import_name_works():
    base = pytest.importorskip("pytorch_lightning").LightningModule
    methods = {name: vars(Bare)[name] for name in ("forward", "training_step", "configure_optimizers")}
    ours, theirs = variant(base, **methods), Bare()
    ours.layer = copy.deepcopy(theirs.layer)
    trainer(max_epochs=1).fit(theirs, TRAIN)
    compiled(ours).fit(TRAIN, verbose=0)
    assert_same_weights(ours, theirs)


def test_a_compiled_loss_or_optimizer_replaces_the_modules_own():
    module = variant(Bare, configure_optimizers=lambda self: pytest.fail("It was called."))
    assert isinstance(compiled(module, optimizer="rmsprop").optimizer, torch.optim.RMSprop)
    x = VALIDATION.dataset.tensors[0]
    loss = compiled(module, loss="mse").evaluate(x, torch.zeros(19, 3), verbose=0)
    assert loss == pytest.approx(module(x).square().mean().item())


def test_the_module_is_left_as_it_was_and_the_model_can_be_copied():
    module = Logging()
    attributes, model = set(vars(module)), compiled(module)
    model.fit(TRAIN, validation_data=VALIDATION, verbose=0)
    assert set(vars(module)) == attributes
    with pytest.raises(RuntimeError, match="not attached"):
        module.trainer  # noqa: B018
    for one in (twin := pickle.loads(pickle.dumps(model)), model):
        one.fit(TRAIN, verbose=0)
    assert_same_weights(twin.module, module)


def test_a_resumed_run_ends_like_an_unbroken_one(tmp_path):
    def interrupt(batch, logs):
        if len(broken.history.epoch) == 1 and batch == 2:
            raise KeyError

    def training_step(self, batch, batch_idx):
        loss = Logging.training_step(self, batch, batch_idx)["loss"]
        return loss * (1 + batch_idx) / (1 + self.global_step)

    methods = {"configure_optimizers": scheduled(FORMS["whole run"]), "training_step": training_step}
    unbroken, broken, resumed = (compiled(variant(**methods)) for _ in range(3))
    unbroken.fit(TRAIN, epochs=3, verbose=0)
    backup = torchfit.callbacks.BackupAndRestore(tmp_path, save_freq=1)
    with pytest.raises(KeyError):
        broken.fit(
            TRAIN,
            epochs=3,
            verbose=0,
            callbacks=[backup, torchfit.callbacks.LambdaCallback(on_train_batch_end=interrupt)],
        )
    resumed.fit(
        TRAIN, epochs=3, verbose=0, callbacks=[torchfit.callbacks.BackupAndRestore(tmp_path, save_freq=1)]
    )
    assert_same_weights(resumed.module, unbroken.module)
    assert resumed.history.history == unbroken.history.history


def test_callbacks_see_what_hooks_log():
    stop = torchfit.callbacks.EarlyStopping("val_median", mode="min")
    history = compiled(Logging()).fit(
        TRAIN, epochs=9, validation_data=VALIDATION, callbacks=[stop], verbose=0
    )
    assert history.epoch == [0, 1]


def test_single_batches_and_the_rate_search_use_the_steps():
    module = variant(configure_optimizers=scheduled(FORMS["max_epochs"]))
    model, (x, y) = compiled(module), TRAIN.dataset.tensors
    expected = F.cross_entropy(module(x), y).item()
    assert model.find_learning_rate(TRAIN, steps=40).learning_rates[0] == pytest.approx(1e-6)
    assert model.test_on_batch(x, y, return_dict=True)["val_loss"] == pytest.approx(expected)
    assert model.train_on_batch(x, y) == pytest.approx(expected)
    assert F.cross_entropy(module(x), y) < expected


@pytest.mark.parametrize(
    "hook",
    ["setup", "configure_callbacks", "on_after_backward", "optimizer_step", "on_save_checkpoint", "backward"],
)
def test_a_hook_that_is_not_called_is_refused_by_name(hook):
    with pytest.raises(ValueError, match=f"`{hook}`, which torchfit does not call"):
        compiled(variant(**{hook: lambda self, *args: None}))


@pytest.mark.parametrize(
    ("methods", "arguments", "message"),
    [
        ({"automatic_optimization": False}, {}, "automatic_optimization"),
        ({"configure_optimizers": scheduled(lambda o, _: (o, o))}, {}, "several optimizers"),
        ({"configure_optimizers": scheduled(lambda o, _: ([o, o], []))}, {}, "several optimizers"),
        ({"configure_optimizers": lambda self: None}, {}, "must return a torch optimizer"),
        ({"training_step": lambda self, dataloader_iter: None}, {}, "dataloader_iter"),
        ({"training_step": lambda self, batch: self(batch[0])}, {}, r"returned float32\[8, 3\]"),
        ({"training_step": lambda self, batch: self.log("top", 1, reduce_fx="max")}, {}, "reduce_fx"),
        ({"training_step": lambda self, batch: self.trainer.datamodule}, {}, "self.trainer.datamodule"),
        ({"on_train_batch_start": lambda self, batch, index: -1}, {}, "on_train_batch_start"),
        ({}, {"validation_data": VALIDATION}, "no `validation_step`"),
        ({}, {"class_weight": {0: 2.0}}, "class_weight"),
        ({"val_dataloader": lambda self: [], "validation_step": Bare.training_step}, {}, "val_dataloader"),
    ],
)
def test_what_cannot_run_is_an_error_before_any_update(methods, arguments, message):
    module = variant(Bare, **methods)
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        compiled(module).fit(TRAIN, verbose=0, **arguments)
    assert_same_weights(module, Bare())


def test_torchfit_imports_none_of_these_libraries():
    names = {"lightning", "pytorch_lightning", "transformers", "timm", "torch_geometric"}
    script = f"import sys, torchfit; assert not {names} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_evaluate_lists_a_loss_that_was_logged_under_the_name_of_its_stage():
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    module, (x, y) = variant(Bare, validation_step=validation_step), VALIDATION.dataset.tensors
    expected = [F.cross_entropy(module(x), y).item(), (module(x).argmax(1) == y).double().mean().item()]
    assert compiled(module, metrics=["accuracy"]).evaluate(VALIDATION, verbose=0) == pytest.approx(expected)


def test_without_compiled_metrics_evaluate_lists_all_that_was_logged():
    def test_step(self, batch, batch_idx):
        self.log_dict({"test_loss": 1.0, "test_score": 2.0})

    assert compiled(variant(Bare, test_step=test_step)).evaluate(VALIDATION, verbose=0) == [1.0, 2.0]
