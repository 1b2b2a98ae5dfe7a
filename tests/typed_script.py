# mypy: disallow-untyped-calls, warn-return-any, warn-unused-ignores
"""A user's script over the whole public interface. `make lint` checks it as `mypy --strict` would.

`assert_type` fails on Any, and each `type: ignore` marks a mistake that the types must catch.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader
from typing_extensions import assert_type

import torchfit
from torchfit import callbacks, losses, metrics, optimizers
from torchfit.reports import Comparison, Difference, Estimate, Report


class Penalised(torchfit.Model):
    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        return super().compute_loss(x, y, y_pred, sample_weight) + 1e-3 * torch.square(y_pred).mean()

    def train_step(self, data: tuple[Tensor, Tensor]) -> Mapping[str, Any]:
        return super().train_step((data[0] + 0.01, data[1]))

    def test_step(self, data: tuple[Tensor, Tensor]) -> Mapping[str, Any]:
        return super().test_step(data)

    def predict_step(self, data: Tensor) -> Tensor:
        return torch.relu(super().predict_step(data))


class Absolute(losses.Loss):
    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return (y_true - y_pred).abs().mean(-1)


class Stopper(torchfit.Callback):
    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        assert_type(self.model, torchfit.Model)
        self.model.stop_training = epoch > 5


def classifier() -> torchfit.Model:
    model = torchfit.Model(nn.Linear(3, 2), "cpu")
    model.compile(
        optimizers.Adam(1e-2, clipnorm=1.0),
        losses.SparseCategoricalCrossentropy(label_smoothing=0.1),
        ["accuracy", metrics.AUC(name="area")],
        use_ema=True,
    )
    return model


def regressor() -> torchfit.Model:
    model = Penalised(nn.Linear(3, 1))
    model.compile(loss=Absolute(), metrics=[metrics.R2Score()], learning_rate=0.1, lr_schedule="cosine")
    return model


torchfit.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(120, 3))
y = (x[:, 0] > 0).astype(int)
train, validation, test = torchfit.split(x, y, fractions=(0.5, 0.25, 0.25))

model = assert_type(classifier().to("cpu"), torchfit.Model)
assert_type(model.module, nn.Module)
assert_type(model.device, torch.device)
assert_type(model.find_batch_size(train, max_batch_size=8), int)
search = model.find_learning_rate(train)
assert_type(search.suggestion, float | None)
assert_type(search.plot(), Figure)

try:
    history = model.fit(
        DataLoader(train, batch_size=20),
        epochs=2,
        validation_data=validation,
        class_weight={0: 1.0, 1: 2.0},
        callbacks=[
            Stopper(),
            callbacks.BackupAndRestore(Path("backup")),
            callbacks.CSVLogger("log.csv"),
            callbacks.EarlyStopping(patience=2, restore_best_weights=True),
            callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print(epoch)),
            callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate),
            callbacks.ModelCheckpoint("best.pt", save_best_only=True),
            callbacks.ProgbarLogger(),
            callbacks.ReduceLROnPlateau(factor=0.5),
            callbacks.SwapEMAWeights(),
            callbacks.TensorBoard("logs"),
            callbacks.TerminateOnNaN(),
        ],
    )
except torchfit.NonFiniteError as error:
    raise SystemExit(str(error)) from error
assert_type(history, torchfit.History)
assert_type(history.epoch, list[int])
assert_type(history.plot(), Figure)
print(history.history["loss"][-1], history.params, history.to_dataframe(), model.plan)

loss, accuracy, area = model.evaluate(test)
print(model.evaluate(x, y, return_dict=True)["loss"], model.predict(x).shape, model.predict_proba(x).shape)
assert_type(model.evaluate(test, return_dict=True), dict[str, Any])
print(model.train_on_batch(x, y), model.test_on_batch(x, y), model.predict_on_batch(x))
model.optimizer.learning_rate = 1e-3
model.summary()
assert_type(model.metrics_names, list[str])
assert_type(model.count_params(), int)
model.set_weights(assert_type(model.get_weights(), list[np.ndarray]))
model.save_weights("weights.pt")
model.load_weights(Path("weights.pt"), skip_mismatch=True)
model.save("model.pt")
model.load("model.pt")

levels = np.where(x[test.indices, 1] > 0, "high", "low")
report = assert_type(model.report(test, class_names=["no", "yes"], by=levels), Report)
assert_type(report.metrics["accuracy"], Estimate)
assert_type(report.by_group["high"]["accuracy"], Estimate)
print(report.per_class["yes"]["recall"].low, report.per_class["yes"]["support"])
assert_type(report.worst(3)[0].loss, float)
assert_type(report.plot(), Figure)
print(report.confusion_matrix, report.to_dict())
report.save("report.json")
comparison = assert_type(torchfit.compare(classifier(), model, test), Comparison)
assert_type(comparison.metrics["accuracy"], Difference)

result = torchfit.cross_validate(regressor, x, x[:, 0], cv=2, epochs=2)
assert_type(result, torchfit.model_selection.CrossValidation)
assert_type(result.histories, list[torchfit.History])
print(result.scores["loss"], result.mean["loss"], result.std["loss"], result.predictions)
assert_type(torchfit.sklearn.Classifier(classifier, epochs=2).fit(x, y).predict_proba(x), np.ndarray)
assert_type(torchfit.sklearn.Regressor(regressor).fit(x, x[:, 0]).predict(x), np.ndarray)

assert_type(Absolute()([[0.0]], [[1.0]]), Tensor)
assert_type(losses.Huber(delta=2.0)([0.0], [1.0]), Tensor)
assert_type(losses.mean_squared_error([[0.0]], [[1.0]]), Tensor)
assert_type(metrics.Recall(thresholds=0.3).result(), Tensor)
tracker = metrics.Mean(name="norm")
tracker.update_state([1.0, 2.0])
print(tracker.result())
tracker.reset_state()


def mistakes() -> None:
    torchfit.Modle(nn.Linear(1, 1))  # type: ignore[attr-defined]
    torchfit.Model(nn.Linear)  # type: ignore[arg-type]
    model.compile(loss="mse", precision="half")  # type: ignore[arg-type]
    model.fit(x, y, epoch=2)  # type: ignore[call-arg]
    callbacks.EarlyStopping(patience="2")  # type: ignore[arg-type]
