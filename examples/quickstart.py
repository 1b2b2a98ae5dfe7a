"""Train and evaluate a small network on the 8x8 digits that come with scikit-learn. Runs offline."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import torchfit

pixels, digits = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(pixels / 16, digits, stratify=digits, random_state=0)

torchfit.set_random_seed(0)
model = torchfit.Model(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy", "f1"], learning_rate=3e-3)
model.fit(x_train, y_train, epochs=15, validation_split=0.1)

loss, accuracy, f1 = model.evaluate(x_test, y_test)
print(f"Test accuracy: {accuracy:.2%}, macro F1: {f1:.3f}")
print("Predicted:", model.predict(x_test[:10], verbose=0).argmax(axis=1))
print("True:     ", y_test[:10])
