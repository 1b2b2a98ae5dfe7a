"""Train two classifiers on scikit-learn's digits, compare them, and write report.html on the second."""

import numpy as np
from sklearn.datasets import load_digits
from torch import nn

import torchfit

CLASS_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def trained(module, train, validation):
    model = torchfit.Model(module)
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"], learning_rate=0.01)
    stopping = torchfit.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    model.fit(train, epochs=15, validation_data=validation, callbacks=[stopping], verbose=0)
    return model


def main():
    torchfit.set_random_seed(0)
    digits = load_digits()
    images = digits.images[:, None] / 16
    train, validation, test = torchfit.split(images, digits.target, fractions=(0.55, 0.15, 0.3))

    linear = trained(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), train, validation)
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10)
    convolutional = trained(nn.Sequential(*layers), train, validation)
    print(torchfit.compare(linear, convolutional, test), end="\n\n")

    ink = images[test.indices].mean(axis=(1, 2, 3))
    strokes = np.where(ink > np.median(ink), "bold", "faint")
    report = convolutional.report(test, class_names=CLASS_NAMES, by=strokes)
    print(report)
    report.save("report.html")


if __name__ == "__main__":
    main()
