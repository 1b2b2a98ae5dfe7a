"""The other trainers, each set up as its documentation advises, with no progress output and no files.

Like the plain loop and torchfit, each keeps the loss and the accuracy while it trains.
"""

import os

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from workloads import LSTM, MLP, Contender, cnn, tabular


class OnLoaders(Contender):
    """For a trainer that takes no arrays."""

    def read(self, root, train):
        data = super().read(root, train)
        if isinstance(data, DataLoader):
            return data
        return DataLoader(TensorDataset(*data), self.job.batch_size, shuffle=train)


class Lightning(OnLoaders):
    needs = ("lightning",)

    def __init__(self, job, module, device):
        import lightning
        from torchmetrics.classification import MulticlassAccuracy

        super().__init__(job, module, device)
        self.lightning, adam = lightning, self.adam

        class Classifier(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.module = module
                self.train_accuracy = MulticlassAccuracy(10, average="micro", validate_args=False)
                self.test_accuracy = self.train_accuracy.clone()

            def step(self, batch, accuracy):
                logits = self.module(batch[0])
                loss = F.cross_entropy(logits, batch[1])
                accuracy.update(logits, batch[1])
                self.log_dict({"loss": loss, "accuracy": accuracy}, on_step=False, on_epoch=True)
                return loss

            def training_step(self, batch, index):
                return self.step(batch, self.train_accuracy)

            def test_step(self, batch, index):
                self.step(batch, self.test_accuracy)

            def configure_optimizers(self):
                return adam()

        self.model = Classifier()

    def fit(self, data, epochs, end_epoch):
        self.trainer = self.lightning.Trainer(
            max_epochs=epochs,
            accelerator=self.device.type,
            devices=1,
            callbacks=self.lightning.pytorch.callbacks.LambdaCallback(
                on_train_epoch_end=lambda *_: end_epoch()
            ),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        self.trainer.fit(self.model, data)

    def evaluate(self, data):
        return self.trainer.test(self.model, data, verbose=False)[0]["accuracy"]


class Poutyne(Contender):
    needs = ("poutyne",)

    def __init__(self, job, module, device):
        import poutyne

        super().__init__(job, module, device)
        self.poutyne = poutyne

    def fit(self, data, epochs, end_epoch):
        self.model = self.poutyne.Model(
            self.module, self.adam(), "cross_entropy", batch_metrics=["accuracy"], device=self.device
        )
        clock = self.poutyne.LambdaCallback(on_epoch_end=lambda *_: end_epoch())
        options = {"epochs": epochs, "callbacks": [clock], "verbose": False}
        if isinstance(data, DataLoader):
            self.model.fit_generator(data, **options)
        else:
            self.model.fit(*data, batch_size=self.job.batch_size, **options)

    def evaluate(self, data):
        if isinstance(data, DataLoader):
            return self.model.evaluate_generator(data, verbose=False)[1] / 100
        return self.model.evaluate(*data, batch_size=self.job.batch_size, verbose=False)[1] / 100


class Skorch(Contender):
    needs = ("skorch",)

    def __init__(self, job, module, device):
        import skorch

        super().__init__(job, module, device)
        self.skorch = skorch

    def read(self, root, train):
        """skorch builds its own DataLoader, and scores against labels given apart."""
        data = super().read(root, train)
        if isinstance(data, DataLoader):
            return data.dataset, data.dataset.targets.numpy()
        return [column.numpy() for column in data]

    def fit(self, data, epochs, end_epoch):
        class Clock(self.skorch.callbacks.Callback):
            def on_epoch_end(self, net, **_):
                end_epoch()

        accuracy = self.skorch.callbacks.EpochScoring("accuracy", lower_is_better=False, on_train=True)
        self.net = self.skorch.NeuralNetClassifier(
            self.module,
            criterion=nn.CrossEntropyLoss,
            optimizer=torch.optim.Adam,
            lr=self.job.learning_rate,
            max_epochs=epochs,
            batch_size=self.job.batch_size,
            iterator_train__shuffle=True,
            iterator_train__num_workers=self.job.workers,
            iterator_valid__num_workers=self.job.workers,
            train_split=None,
            callbacks=[accuracy, Clock()],
            device=self.device,
            verbose=0,
        )
        self.net.fit(*data)

    def evaluate(self, data):
        return self.net.score(*data)


class Ignite(OnLoaders):
    needs = ("ignite",)

    def __init__(self, job, module, device):
        from ignite import engine, metrics

        super().__init__(job, module, device)
        self.engine, self.metrics = engine, metrics
        scores = {"accuracy": metrics.Accuracy(), "loss": metrics.Loss(F.cross_entropy)}
        self.evaluator = engine.create_supervised_evaluator(module, scores, device)

    def fit(self, data, epochs, end_epoch):
        trainer = self.engine.create_supervised_trainer(
            self.module,
            self.adam(),
            F.cross_entropy,
            self.device,
            output_transform=lambda x, y, logits, loss: (logits, y, loss.item()),
        )
        self.metrics.Accuracy(lambda output: output[:2]).attach(trainer, "accuracy")
        self.metrics.Average(lambda output: output[2]).attach(trainer, "loss")
        trainer.add_event_handler(self.engine.Events.EPOCH_COMPLETED, end_epoch)
        trainer.run(data, max_epochs=epochs)

    def evaluate(self, data):
        return self.evaluator.run(data).metrics["accuracy"]


def keras_layers(keras, module):
    """Keras's own layers for `module`. They start from torch's distribution, so as to learn as quickly."""
    layers = keras.layers

    def like_torch(layer, *arguments, **options):
        start = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
        return layer(*arguments, kernel_initializer=start, **options)

    def dense(units, activation=None):
        return like_torch(layers.Dense, units, activation)

    def convolution(filters):
        return [like_torch(layers.Conv2D, filters, 3, activation="relu"), layers.MaxPooling2D()]

    def normalised(units):
        return [dense(units), layers.BatchNormalization(momentum=0.9), layers.ReLU(), layers.Dropout(0.2)]

    image = keras.Input((28, 28, 1))
    bodies = {
        MLP: lambda: [image, layers.Flatten(), dense(64, "relu"), dense(32, "relu")],
        cnn: lambda: [image, *convolution(32), *convolution(64), layers.Flatten(), layers.Dropout(0.5)],
        tabular: lambda: [keras.Input((50,)), *normalised(128), *normalised(64)],
        LSTM: lambda: [keras.Input((28, 28)), layers.LSTM(64)],
    }
    return [*bodies[module](), dense(10)]


def channels_last(inputs):
    return (inputs.movedim(1, -1) if inputs.ndim == 4 else inputs).contiguous().numpy()


class KerasOnTorch(Contender):
    """Keras at its best: its own layers on ready arrays, also where the others read a DataLoader."""

    needs = ("keras", "torch")  # the second is the backend
    steps_per_execution = 1

    def __init__(self, job, module, device):
        os.environ["KERAS_BACKEND"] = self.needs[1]
        if device.type == "cpu":
            os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}
        import keras

        if device.type != "cpu" and not self.has_accelerator():
            raise RuntimeError(f"{self.needs[1]} finds no accelerator, so it cannot run on {device}.")
        keras.utils.set_random_seed(42)
        self.job, self.keras, self.model = job, keras, keras.Sequential(keras_layers(keras, job.module))

    def has_accelerator(self):
        return torch.accelerator.is_available()

    def read(self, root, train):
        inputs, classes = self.job.arrays(root, train)
        return channels_last(inputs), classes.numpy()

    def fit(self, data, epochs, end_epoch):
        self.model.compile(
            self.keras.optimizers.Adam(self.job.learning_rate),
            self.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
            steps_per_execution=self.steps_per_execution,
        )
        clock = self.keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: end_epoch())
        self.model.fit(*data, self.job.batch_size, epochs, verbose=0, callbacks=[clock])

    def evaluate(self, data):
        return self.model.evaluate(*data, self.job.batch_size, verbose=0)[1]

    def wait(self):
        """Keras has waited already, to turn its logs into Python numbers."""

    def guess(self, inputs):
        return torch.from_numpy(self.model.predict(channels_last(inputs), 100, verbose=0).argmax(1))


class KerasOnJax(KerasOnTorch):
    needs = ("keras", "jax")

    def has_accelerator(self):
        import jax

        return jax.default_backend() != "cpu"


class KerasOnTensorFlow(KerasOnTorch):
    needs = ("keras", "tensorflow")

    def has_accelerator(self):
        import tensorflow

        return bool(tensorflow.config.list_physical_devices("GPU"))


class KerasOnTensorFlow64(KerasOnTensorFlow):
    steps_per_execution = 64


PEERS = {
    "lightning": Lightning,
    "poutyne": Poutyne,
    "skorch": Skorch,
    "ignite": Ignite,
    "keras-torch": KerasOnTorch,
    "keras-jax": KerasOnJax,
    "keras-tf-1": KerasOnTensorFlow,
    "keras-tf-64": KerasOnTensorFlow64,
}
