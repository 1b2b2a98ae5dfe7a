"""A training script with many options, which can be cut off at any hook and run again."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, WeightedRandomSampler

import torchfit
from torchfit import callbacks

ROWS, BATCH_SIZE, BATCHES = 38, 8, 5
X = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


class Crash(Exception):
    pass


class Cut(callbacks.Callback):
    """Calls `action` at the n-th time that one of `hooks` runs."""

    def __init__(self, at=None, hooks=("train", "test", "epoch begin", "epoch end"), action=None):
        self.at, self.hooks, self.action = at, hooks, action
        self.seen = []

    def _tick(self, hook):
        if hook in self.hooks:
            self.seen.append(hook)
            if len(self.seen) == self.at:
                if self.action is None:
                    raise Crash
                self.action()

    def on_step(self, phase, batch, read_logs):
        self._tick(phase)

    def on_epoch_begin(self, epoch, logs=None):
        self._tick("epoch begin")

    def on_epoch_end(self, epoch, logs=None):
        self._tick("epoch end")

    def on_train_end(self, logs=None):
        self._tick("train end")


def after_step(step=None, action=None):
    return Cut(step, ("train",), action)


class Jitter(callbacks.Callback):
    """A user's callback with state, which draws from every generator in every hook."""

    def on_train_begin(self, logs=None):
        self.total = np.zeros(2)

    def _draw(self, index, logs=None):
        self.total = self.total + noise()

    on_epoch_begin = on_train_batch_begin = on_train_batch_end = _draw

    def on_epoch_end(self, epoch, logs=None):
        logs["jitter"] = self.total[0]

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def noise():
    return 0.1 * (random.random() + np.random.randn() + torch.rand(()).item())


class Augmented(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return X[index] + noise(), Y[index]


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in torch.randperm(ROWS).tolist())


class Batches:
    def __iter__(self):
        return ((x + noise(), y) for x, y in zip(X.split(BATCH_SIZE), Y.split(BATCH_SIZE), strict=True))


def _loader(dataset, **options):
    return {"x": DataLoader(dataset, BATCH_SIZE, **options)}


def _generator():
    return torch.Generator().manual_seed(torch.initial_seed())


def _stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return {"x": StatefulDataLoader(dataset, BATCH_SIZE, **options)}


SOURCES = {
    "arrays": lambda shuffle: {"x": X.numpy(), "y": Y.numpy(), "batch_size": BATCH_SIZE, "shuffle": shuffle},
    "dataset": lambda shuffle: {"x": Augmented(), "batch_size": BATCH_SIZE, "shuffle": shuffle},
    "tensor loader": lambda shuffle: _loader(TensorDataset(X, Y), shuffle=shuffle),
    "loader": lambda shuffle: _loader(Augmented(), shuffle=shuffle),
    "own generator": lambda shuffle: _loader(Augmented(), shuffle=shuffle, generator=_generator()),
    "weighted": lambda _: _loader(
        TensorDataset(X, Y), sampler=WeightedRandomSampler(Y + 1.0, ROWS, generator=_generator())
    ),
    "workers": lambda shuffle: _loader(Augmented(), shuffle=shuffle, num_workers=2),
    "stream": lambda _: {"x": Stream(Augmented()), "batch_size": BATCH_SIZE},
    "batches": lambda _: {"x": Batches()},
    "unused persistent workers": lambda shuffle: _loader(
        TensorDataset(X, Y), shuffle=shuffle, num_workers=1, persistent_workers=True
    ),
    "stateful workers": lambda shuffle: _stateful(TensorDataset(X, Y), shuffle=shuffle, num_workers=2),
    "stateful": lambda shuffle: _stateful(Augmented(), shuffle=shuffle),
}


@dataclass(frozen=True)
class Script:
    source: str = "arrays"
    shuffle: bool = True
    dropout: float = 0.3
    optimizer: str = "adam"
    learning_rate: float = 0.05
    accumulation: int = 1
    schedule: str | None = None
    ema: bool = False
    precision: str = "float32"
    eager: bool = False
    validate: bool = False
    watchers: bool = False
    steps_per_epoch: int | None = None
    epochs: int = 3
    save_freq: int | str = 1
    width: int = 6

    def model(self):
        layers = nn.Linear(4, self.width), nn.BatchNorm1d(self.width), nn.Dropout(self.dropout)
        model = torchfit.Model(nn.Sequential(*layers, nn.Linear(self.width, 3)), device="cpu")
        options = {
            "optimizer": self.optimizer,
            "learning_rate": self.learning_rate,
            "lr_schedule": self.schedule,
        }
        if self.schedule == "milestones":
            optimizer = torch.optim.SGD(model.module.parameters(), self.learning_rate, momentum=0.9)
            schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
            options = {"optimizer": optimizer, "lr_schedule": schedule, "lr_interval": "epoch"}
        model.compile(
            loss="sparse_categorical_crossentropy",
            metrics=["accuracy", "f1", "auc"] if self.watchers else ["accuracy"],
            gradient_accumulation_steps=self.accumulation,
            use_ema=self.ema,
            ema_momentum=0.8,
            precision=self.precision,
            run_eagerly=self.eager,
            **options,
        )
        return model

    def _watchers(self, folder):
        monitor = "val_auc" if self.validate else "loss"
        watchers = [
            Jitter(),
            callbacks.EarlyStopping(monitor, min_delta=0.1, patience=1, restore_best_weights=True),
            callbacks.ModelCheckpoint(
                folder / "best.pt", monitor, save_best_only=True, save_weights_only=True
            ),
            callbacks.CSVLogger(folder / "log.csv", append=True),
        ]
        if self.schedule is None:
            watchers.append(callbacks.ReduceLROnPlateau(monitor, 0.5, patience=1, min_delta=0.3))
            watchers.append(callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9))
        return watchers

    def run(self, folder, cut=None, seed=0, backup=None, **fit_options):
        """Train in `folder`, and return all that the run leaves behind."""
        torchfit.set_random_seed(seed)
        model = self.model()
        if backup is None:
            backup = callbacks.BackupAndRestore(folder / "backup", self.save_freq)
        options = {
            **SOURCES[self.source](self.shuffle),
            "epochs": self.epochs,
            "steps_per_epoch": self.steps_per_epoch,
            "validation_data": (X[:12], Y[:12]) if self.validate else None,
            "callbacks": [backup] * bool(backup) + self._watchers(folder) * self.watchers + [cut or Cut()],
        }
        history = model.fit(verbose=0, **options | fit_options)
        return {
            "weights": _bits(model.module.state_dict()),
            "history": history.history,
            "epochs": history.epoch,
            "next random number": noise(),
            "log": self.watchers and (folder / "log.csv").read_text(),
            "best": self.watchers and _bits(torch.load(folder / "best.pt")),
        }

    def unbroken(self, folder, cut=None, **fit_options):
        return self.run(folder / "unbroken", cut, backup=False, **fit_options)


def _bits(state):
    return {key: value.numpy().tobytes() for key, value in state.items()}
