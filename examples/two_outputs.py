"""One network reads a digit and says how far it was shifted, with a loss for each answer. Runs offline."""

import numpy as np
from sklearn.datasets import load_digits
from torch import nn

import torchfit


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(8 * 11, 256), nn.ReLU())
        self.digit, self.shift = nn.Linear(256, 10), nn.Linear(256, 1)

    def forward(self, images):
        features = self.body(images)
        return {"digit": self.digit(features), "shift": self.shift(features)}


digits = load_digits()
shifts = np.random.default_rng(0).integers(4, size=len(digits.images))
x = np.stack(
    [np.pad(image / 16, ((0, 0), (n, 3 - n))) for image, n in zip(digits.images, shifts, strict=True)]
)

torchfit.set_random_seed(0)
model = torchfit.Model(Reader())
model.compile(
    loss={"digit": "sparse_categorical_crossentropy", "shift": "mse"},
    loss_weights={"digit": 1.0, "shift": 0.5},
    metrics={"digit": ["accuracy"], "shift": ["mae"]},
    learning_rate=5e-3,
)
model.fit(x, {"digit": digits.target, "shift": shifts}, epochs=12, validation_split=0.2)

predicted = model.predict(x[-8:], verbose=0)
print("Digits:", predicted["digit"].argmax(axis=1), "true:", digits.target[-8:])
print("Shifts:", predicted["shift"][:, 0].round().astype(int), "true:", shifts[-8:])
