"""The jobs that speed.py times, and the contenders that do them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import MNIST
from torchvision.transforms import ToTensor


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
        self.digit = nn.Linear(32, 10)

    def forward(self, images):
        return self.digit(self.body(images))


class TwoHeads(MLP):
    def __init__(self):
        super().__init__()
        self.odd = nn.Linear(32, 1)

    def forward(self, images):
        features = self.body(images)
        return {"digit": self.digit(features), "odd": self.odd(features)}


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.5), nn.Linear(1600, 10)),
    )


class OwnDataset(Dataset):
    """A user's own class, which must be read sample by sample."""

    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index], self.labels[index]


def digit_logits(output):
    return output["digit"] if isinstance(output, dict) else output


def tensors(root, train):
    data = MNIST(root, train=train, download=True)
    return data.data.unsqueeze(1) / 255, data.targets


# Each reader gives a DataLoader, or a list of tensors: the images, the digits and what else the loss needs.


def tutorial_loader(root, train):
    data = MNIST(root, train=train, transform=ToTensor())
    return DataLoader(data, batch_size=10, shuffle=train, num_workers=1)


def own_loader(root, train):
    return DataLoader(OwnDataset(*tensors(root, train)), batch_size=32, shuffle=train)


def arrays(root, train):
    return list(tensors(root, train))


def first_20000(root, train):
    return [column[:20_000] for column in tensors(root, train)]


def with_weights(root, train):
    images, digits = tensors(root, train)
    return [images, digits, torch.rand(len(digits)) + 0.5]


def with_parity(root, train):
    images, digits = tensors(root, train)
    return [images, digits, (digits % 2).float().unsqueeze(1)]


def weighted_loss(logits, digits, weights):
    return (F.cross_entropy(logits, digits, reduction="none") * weights).mean()


def two_losses(output, digits, odd):
    return F.cross_entropy(output["digit"], digits) + F.binary_cross_entropy_with_logits(output["odd"], odd)


@dataclass(frozen=True)
class Job:
    read: Callable[[str, bool], Any] = arrays
    module: Callable[[], nn.Module] = MLP
    batch_size: int = 32  # for arrays
    learning_rate: float = 1e-4
    plain_loss: Callable[..., Tensor] = F.cross_entropy
    clip: float | None = None
    run_eagerly: bool = False


class PlainLoop:
    """The loop that one writes by hand, with a running loss and accuracy."""

    def __init__(self, job, module, device):
        self.job, self.module, self.device = job, module, device
        # Whichever is quicker: Python numbers on the CPU, and sums that stay on an accelerator.
        self.keep = Tensor.item if device.type == "cpu" else Tensor.detach

    def fit(self, data, epochs, end_epoch):
        optimizer = torch.optim.Adam(self.module.parameters(), lr=self.job.learning_rate)
        self.module.train()
        for _ in range(epochs):
            self.run(data, optimizer)
            end_epoch()

    def evaluate(self, data):
        self.module.eval()
        with torch.no_grad():
            return self.run(data)[1]

    def batches(self, data, shuffle):
        if isinstance(data, DataLoader):
            return data
        if not shuffle:
            return zip(*(column.split(self.job.batch_size) for column in data), strict=True)
        order = torch.randperm(len(data[0]))
        return ([column[rows] for column in data] for rows in order.split(self.job.batch_size))

    def run(self, data, optimizer=None):
        total, correct, rows = 0.0, 0, 0
        for batch in self.batches(data, shuffle=optimizer is not None):
            images, digits, *rest = (part.to(self.device) for part in batch)
            output = self.module(images)
            loss = self.job.plain_loss(output, digits, *rest)
            if optimizer is not None:
                optimizer.zero_grad()
                loss.backward()
                if self.job.clip:
                    nn.utils.clip_grad_norm_(self.module.parameters(), self.job.clip)
                optimizer.step()
            total += self.keep(loss) * len(digits)
            correct += self.keep((digit_logits(output).argmax(1) == digits).sum())
            rows += len(digits)
        return float(total) / rows, float(correct) / rows


class Torchfit:
    def __init__(self, job, module, device):
        import torchfit  # here, so that the plain loop's process never loads it

        self.job, self.torchfit, self.model = job, torchfit, torchfit.Model(module, device)
        self.two_heads = isinstance(module, TwoHeads)

    def callbacks(self, epochs):
        return []

    def fit(self, data, epochs, end_epoch):
        loss, metrics = "sparse_categorical_crossentropy", ["accuracy"]
        self.model.compile(
            loss={"digit": loss, "odd": "binary_crossentropy"} if self.two_heads else loss,
            metrics={"digit": metrics} if self.two_heads else metrics,
            optimizer=torch.optim.Adam(self.model.module.parameters(), lr=self.job.learning_rate),
            global_clipnorm=self.job.clip,
            run_eagerly=self.job.run_eagerly,
        )
        clock = self.torchfit.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: end_epoch())
        callbacks = [*self.callbacks(epochs), clock]
        self.model.fit(**self.arguments(data), epochs=epochs, callbacks=callbacks, verbose=0)

    def evaluate(self, data):
        return self.model.evaluate(**self.arguments(data), verbose=0)[-1]

    def arguments(self, data):
        if isinstance(data, DataLoader):
            return {"x": data}
        images, digits, *rest = (column.numpy() for column in data)
        arguments = {"x": images, "y": digits, "batch_size": self.job.batch_size}
        if self.two_heads:
            return arguments | {"y": {"digit": digits, "odd": rest[0]}}
        return arguments | {"sample_weight": rest[0] if rest else None}


class WithCallbacks(Torchfit):
    def callbacks(self, epochs):
        return [
            self.torchfit.callbacks.EarlyStopping(monitor="loss", patience=epochs),
            self.torchfit.callbacks.ModelCheckpoint("checkpoint.pt", monitor="loss"),
            self.torchfit.callbacks.CSVLogger("log.csv"),
        ]


CONTENDERS = {"plain loop": PlainLoop, "torchfit": Torchfit, "with callbacks": WithCallbacks}
PAIR = ("plain loop", "torchfit")

# The job, then the baseline and its challenger.
WORKLOADS = {
    "tutorial": (Job(tutorial_loader), PAIR),
    "arrays": (Job(), PAIR),
    "cnn": (Job(first_20000, cnn, batch_size=128, learning_rate=1e-3), PAIR),
    "no-fast-path": (Job(own_loader, run_eagerly=True), PAIR),
    "callbacks": (Job(tutorial_loader), ("torchfit", "with callbacks")),
    "sample-weights": (Job(with_weights, plain_loss=weighted_loss), PAIR),
    "two-outputs": (Job(with_parity, TwoHeads, plain_loss=two_losses), PAIR),
    "clipping": (Job(clip=1.0), PAIR),
}
