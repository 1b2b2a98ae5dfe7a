"""Ways of training in which no step should wait for the device. Each takes the number of steps."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from tests.device.support import DEVICE, X, Y, batches, compiled, fit, mlp, passing_on
from torchfit.callbacks import LambdaCallback

METRICS = ["accuracy", "f1", "auc"]


def on_arrays(model, steps, x=X, **arguments):
    fit(model, x[: 4 * steps], Y[: 4 * steps], batch_size=4, **arguments)


def plain_loop(steps, mixed=False):
    module, scaler = mlp().to(DEVICE), torch.amp.GradScaler(DEVICE.type, enabled=mixed)
    optimizer = torch.optim.Adam(module.parameters())
    for x, y in batches(steps, X.to(DEVICE), Y.to(DEVICE)):
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.float16, enabled=mixed):
            loss = F.cross_entropy(module(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def large_batches(steps):
    images = torch.zeros(1, 3, 32, 32).expand(128 * steps, 3, 32, 32)
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    fit(compiled(module), DataLoader(TensorDataset(images, torch.arange(128 * steps) % 3), 128), None)


class WrittenOut(torchfit.Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.mean, self.hits = torchfit.metrics.Mean("mean"), torchfit.metrics.SparseCategoricalAccuracy()

    def train_step(self, data):
        self.optimizer.zero_grad()
        (loss := self.compute_loss(*data, output := self(data[0]))).backward()
        self.optimizer.step()
        self.mean.update_state(loss)
        self.hits.update_state(data[1], output)
        return {"loss": loss}


class WithATracker(torchfit.Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.mean = torchfit.metrics.Mean("mean")

    def train_step(self, data):
        self.mean.update_state(super().train_step(data)["loss"])
        return {"loss": self.mean.result()}


class WithLoss(nn.Linear):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(logits := super().forward(x), labels), "logits": logits}


def with_ids(steps, dtype):
    on_arrays(compiled(nn.Embedding(3, 3)), steps, Y.to(dtype))


def own_loss(y_pred, y_true):
    return F.cross_entropy(y_pred, y_true)


def each_row(y_true, y_pred):
    return y_pred.argmax(1) == y_true


def all_rows(y_true, y_pred):
    return each_row(y_true, y_pred).float().mean()


def reading_once(batch, logs):
    return batch == 2 and logs["loss"]


def with_settings(**settings):
    return lambda steps: on_arrays(compiled(**{"metrics": METRICS} | settings), steps)


JOBS = {
    "arrays": with_settings(),
    "ready batches": lambda steps: fit(compiled(metrics=METRICS), batches(steps), None),
    "batches on the device": lambda steps: fit(
        compiled(metrics=METRICS), batches(steps, X.to(DEVICE), Y.to(DEVICE)), None
    ),
    "large batches": large_batches,
    "run_eagerly": with_settings(run_eagerly=True),
    "compute_loss": with_settings(kind=passing_on("compute_loss")),
    "train_step": with_settings(kind=passing_on("train_step")),
    "a step written out": with_settings(kind=WrittenOut),
    "a step with a tracker": with_settings(kind=WithATracker),
    "functions": with_settings(loss=own_loss, metrics=["accuracy", each_row, all_rows]),
    "weights": lambda steps: on_arrays(
        compiled(weighted_metrics=METRICS), steps, sample_weight=torch.ones(4 * steps), class_weight={0: 2}
    ),
    "clipping, averaging": with_settings(
        global_clipnorm=1, use_ema=True, gradient_accumulation_steps=2, lr_schedule="cosine"
    ),
    "a module's own loss, accumulated": lambda steps: fit(
        compiled(WithLoss(8, 3), None, gradient_accumulation_steps=2),
        batches(steps, X, Y.where(Y > 0, -100)),
        None,
    ),
    "bfloat16": with_settings(precision="mixed_bfloat16"),
    "integer ids": lambda steps: with_ids(steps, torch.int64),
    "float ids": lambda steps: with_ids(steps, torch.float32),
    "a batch callback": lambda steps: on_arrays(
        compiled(metrics=METRICS), steps, callbacks=[LambdaCallback(on_train_batch_end=reading_once)]
    ),
    "validation": lambda steps: on_arrays(compiled(metrics=METRICS), 2, validation_data=batches(steps)),
}
FLOAT16 = with_settings(precision="mixed_float16")
