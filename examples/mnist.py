"""The classic MNIST tutorial, with its module and DataLoaders unchanged and without its loops."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import MNIST
from torchvision.transforms import ToTensor

import torchfit


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
        )

    def forward(self, images):
        return self.layers(images)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data", metavar="DIR", help="where MNIST is, or is downloaded to")
    root = parser.parse_args().data

    torchfit.set_random_seed(42)
    train = MNIST(root, train=True, download=True, transform=ToTensor())
    test = MNIST(root, train=False, download=True, transform=ToTensor())
    train_loader = DataLoader(train, batch_size=10, shuffle=True, num_workers=1)
    test_loader = DataLoader(test, batch_size=10, num_workers=1)

    module = MLP()
    model = torchfit.Model(module)
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-4)
    model.compile(optimizer=optimizer, loss=nn.CrossEntropyLoss(), metrics=["accuracy"])
    model.fit(train_loader, epochs=15)

    loss, accuracy = model.evaluate(test_loader)
    print(f"Test loss: {loss:.4f}\nTest accuracy: {accuracy:.2%}")
    model.save_weights("mnist.pth")
    print("Saved mnist.pth. Load it with MLP().load_state_dict(torch.load('mnist.pth')).")


if __name__ == "__main__":
    main()
