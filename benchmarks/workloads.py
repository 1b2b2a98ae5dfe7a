"""The jobs that speed.py times, and how the plain loop and torchfit do them.

A contender is built from a job, its module and a device. It imports its library then, off the clock.
`fit` builds the optimizer and trains, and `evaluate` gives the accuracy.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import MNIST
from torchvision.models import resnet18
from torchvision.ops import Conv2dNormActivation, SqueezeExcitation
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


def tabular():
    return nn.Sequential(
        *(nn.Linear(50, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(128, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2)),
        nn.Linear(64, 10),
    )


class LSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.digit = nn.LSTM(28, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, lines):
        return self.digit(self.lstm(lines)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Linear(28, 32), nn.Parameter(torch.randn(28, 32) / 2)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
        self.digit = nn.Linear(32, 10)

    def forward(self, lines):
        return self.digit(self.encoder(self.embed(lines) + self.positions).mean(1))


def wide():
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, 1024), nn.GELU(), nn.LayerNorm(1024)),
        *(nn.Linear(1024, 512), nn.GELU(), nn.Linear(512, 10)),
    )


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.topic = nn.Embedding(5000, 32), nn.Linear(64, 10)
        self.windows = nn.ModuleList(nn.Conv1d(32, 32, width) for width in (3, 5))

    def forward(self, words):
        vectors = self.embed(words).transpose(1, 2)
        return self.topic(torch.cat([window(vectors).relu().amax(2) for window in self.windows], 1))


def separable():
    def block(channels, out, stride):
        return [
            Conv2dNormActivation(channels, channels, 3, stride, groups=channels, activation_layer=nn.SiLU),
            SqueezeExcitation(channels, 8),
            Conv2dNormActivation(channels, out, 1, activation_layer=nn.SiLU),
        ]

    body = Conv2dNormActivation(1, 16, 3, 2), *block(16, 32, 1), *block(32, 64, 2), *block(64, 64, 2)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def resnet():
    # At the usual momentum the running statistics lag behind so short a run, and the accuracy says nothing.
    return resnet18(num_classes=10, norm_layer=partial(nn.BatchNorm2d, momentum=0.5))


class OwnDataset(Dataset):
    """A user's own class, which must be read sample by sample."""

    def __init__(self, images, targets):
        self.images, self.targets = images, targets

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.images[index], self.targets[index]


def digit_logits(output):
    return output["digit"] if isinstance(output, dict) else output


def mnist(root, train, rows):
    data = MNIST(root, train=train, transform=ToTensor())
    data.data, data.targets = data.data[:rows], data.targets[:rows]
    return data


# Each reader gives a list of tensors: the inputs, the classes and what else the loss needs.


def images(root, train, rows):
    data = mnist(root, train, rows)
    return [data.data.unsqueeze(1).float().div_(255), data.targets]


def lines(root, train, rows):
    """Each image as a sequence of its 28 lines."""
    pixels, digits = images(root, train, rows)
    return [pixels.squeeze(1), digits]


def colour_images(root, train, rows):
    pixels, digits = images(root, train, rows)
    return [pixels.repeat(1, 3, 1, 1), digits]


def table(root, train, rows):
    """Ten overlapping clouds of points."""
    centres = torch.randn(10, 50, generator=torch.Generator().manual_seed(2)) * 0.4
    generator = torch.Generator().manual_seed(int(train))
    classes = torch.randint(10, (rows,), generator=generator)
    return [centres[classes] + torch.randn(rows, 50, generator=generator), classes]


def documents(root, train, rows):
    """Random words, of which every fourth is one of five that mark the class."""
    generator = torch.Generator().manual_seed(int(train))
    classes = torch.randint(10, (rows,), generator=generator)
    words = torch.randint(50, 5000, (rows, 64), generator=generator)
    words[:, ::4] = words[:, ::4] % 5 + 5 * classes[:, None]
    return [words, classes]


def with_weights(root, train, rows):
    pixels, digits = images(root, train, rows)
    return [pixels, digits, torch.rand(len(digits)) + 0.5]


def with_parity(root, train, rows):
    pixels, digits = images(root, train, rows)
    return [pixels, digits, (digits % 2).float().unsqueeze(1)]


def own_dataset(root, train, rows):
    return OwnDataset(*images(root, train, rows))


def weighted_loss(logits, digits, weights):
    return (F.cross_entropy(logits, digits, reduction="none") * weights).mean()


def two_losses(output, digits, odd):
    return F.cross_entropy(output["digit"], digits) + F.binary_cross_entropy_with_logits(output["odd"], odd)


@dataclass(frozen=True)
class Job:
    module: Callable[[], nn.Module] = MLP
    read: Callable[..., list[Tensor]] = images
    dataset: Callable[..., Dataset] | None = None  # the same rows, to be read through a DataLoader
    rows: int = 60_000
    test_rows: int = 10_000
    batch_size: int = 32
    workers: int = 0
    learning_rate: float = 1e-4
    plain_loss: Callable[..., Tensor] = F.cross_entropy
    clip: float | None = None
    run_eagerly: bool = False

    def arrays(self, root, train):
        return self.read(root, train, self.rows if train else self.test_rows)

    def data(self, root, train):
        """A DataLoader if the job has a Dataset, and otherwise the arrays."""
        if self.dataset is None:
            return self.arrays(root, train)
        dataset = self.dataset(root, train, self.rows if train else self.test_rows)
        return DataLoader(dataset, self.batch_size, shuffle=train, num_workers=self.workers)


class Contender:
    needs: tuple[str, ...] = ()  # without these packages it is skipped

    def __init__(self, job, module, device):
        self.job, self.module, self.device = job, module.to(device), device

    def read(self, root, train):
        return self.job.data(root, train)

    def adam(self):
        return torch.optim.Adam(self.module.parameters(), lr=self.job.learning_rate)

    def wait(self):
        torch.get_device_module(self.device).synchronize()

    @torch.no_grad()
    def guess(self, inputs):
        """The classes that the weights give, without the contender's help."""
        self.module.to(self.device).eval()
        logits = [digit_logits(self.module(part.to(self.device))) for part in inputs.split(100)]
        return torch.cat(logits).argmax(1).cpu()

    def notes(self):
        return {}


class PlainLoop(Contender):
    """The loop that one writes by hand, with a running loss and accuracy."""

    def __init__(self, job, module, device):
        super().__init__(job, module, device)
        # Whichever is quicker: Python numbers on the CPU, and sums that stay on an accelerator.
        self.keep = Tensor.item if device.type == "cpu" else Tensor.detach

    def fit(self, data, epochs, end_epoch):
        optimizer = self.adam()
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
            inputs, digits, *rest = (part.to(self.device) for part in batch)
            output = self.module(inputs)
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


class Torchfit(Contender):
    def __init__(self, job, module, device):
        import torchfit  # here, so that the plain loop's process never loads it

        super().__init__(job, module, device)
        self.torchfit, self.model = torchfit, torchfit.Model(module, device)
        self.two_heads = isinstance(module, TwoHeads)

    def callbacks(self, epochs):
        return []

    def fit(self, data, epochs, end_epoch):
        loss, metrics = "sparse_categorical_crossentropy", ["accuracy"]
        self.model.compile(
            loss={"digit": loss, "odd": "binary_crossentropy"} if self.two_heads else loss,
            metrics={"digit": metrics} if self.two_heads else metrics,
            optimizer=self.adam(),
            global_clipnorm=self.job.clip,
            run_eagerly=self.job.run_eagerly,
        )
        # Not a callback: one of the user's has `fit` plan each epoch anew, which a default run does not.
        record, ended = self.torchfit.History.on_epoch_end, set()

        def on_epoch_end(history, epoch, logs=None):
            record(history, epoch, logs)
            if epoch not in ended:  # a checkpoint has the epoch recorded early
                ended.add(epoch)
                end_epoch()

        self.torchfit.History.on_epoch_end = on_epoch_end
        self.model.fit(**self.arguments(data), epochs=epochs, callbacks=self.callbacks(epochs), verbose=0)

    def notes(self):
        return {"plan": str(self.model.plan)}

    def evaluate(self, data):
        return self.model.evaluate(**self.arguments(data), verbose=0)[-1]

    def arguments(self, data):
        if isinstance(data, DataLoader):
            return {"x": data}
        inputs, digits, *rest = (column.numpy() for column in data)
        arguments = {"x": inputs, "y": digits, "batch_size": self.job.batch_size}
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


TUTORIAL = Job(dataset=mnist, batch_size=10, workers=1)

# For each workload, the job and the beginnings of the names of those who do it.
PAIR = ("plain", "torchfit")
ON_TORCH = (*PAIR, "lightning", "poutyne", "skorch", "ignite")
EVERYONE = (*ON_TORCH, "keras")
WORKLOADS = {
    "tutorial": (TUTORIAL, EVERYONE),
    "arrays": (Job(), EVERYONE),
    "cnn": (Job(cnn, rows=20_000, batch_size=128, learning_rate=1e-3), EVERYONE),
    "tabular": (Job(tabular, table, learning_rate=1e-3), EVERYONE),
    "lstm": (Job(LSTM, lines, rows=30_000, learning_rate=3e-3), EVERYONE),
    "transformer": (Job(Transformer, lines, rows=5_000, test_rows=5_000, learning_rate=2e-3), ON_TORCH),
    "resnet": (Job(resnet, colour_images, rows=512, test_rows=1_000), ON_TORCH),
    "wide": (Job(wide, rows=20_000, batch_size=128), PAIR),
    "text": (Job(Text, documents, rows=20_000, learning_rate=1e-3), PAIR),
    "separable": (Job(separable, rows=10_000, batch_size=64, learning_rate=3e-3), PAIR),
    "dataset": (Job(dataset=own_dataset), ON_TORCH),
    "100-rows": (Job(rows=100, test_rows=100, learning_rate=1e-2), EVERYONE),
    "no-fast-path": (Job(dataset=own_dataset, run_eagerly=True), PAIR),
    "callbacks": (TUTORIAL, ("torchfit", "with-callbacks")),
    "sample-weights": (Job(read=with_weights, plain_loss=weighted_loss), PAIR),
    "two-outputs": (Job(TwoHeads, with_parity, plain_loss=two_losses), PAIR),
    "clipping": (Job(clip=1.0), PAIR),
}
