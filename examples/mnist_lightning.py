"""The MNIST tutorial as a LightningModule, which runs unchanged and without a Trainer."""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import MNIST
from torchvision.transforms import ToTensor

import torchfit


class MLP(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
        )

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch, batch_idx):
        images, digits = batch
        return nn.functional.cross_entropy(self(images), digits)

    def test_step(self, batch, batch_idx):
        images, digits = batch
        logits = self(images)
        self.log("test_loss", nn.functional.cross_entropy(logits, digits))
        self.log("test_accuracy", (logits.argmax(1) == digits).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data", metavar="DIR", help="where MNIST is, or is downloaded to")
    root = parser.parse_args().data

    torchfit.set_random_seed(42)
    train = MNIST(root, train=True, download=True, transform=ToTensor())
    test = MNIST(root, train=False, download=True, transform=ToTensor())

    model = torchfit.Model(MLP())
    model.compile()
    model.fit(DataLoader(train, batch_size=32, shuffle=True), epochs=5)

    loss, accuracy = model.evaluate(DataLoader(test, batch_size=32))
    print(f"Test loss: {loss:.4f}\nTest accuracy: {accuracy:.2%}")
    model.save_weights("mnist_lightning.pth")


if __name__ == "__main__":
    main()
