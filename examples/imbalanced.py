"""Find the rare class in a table, with class weights, AUC and early stopping. Runs offline."""

from sklearn.datasets import make_classification
from sklearn.model_selection import train_test_split
from torch import nn

import torchfit
from torchfit.callbacks import EarlyStopping

x, y = make_classification(8000, n_features=20, n_informative=8, weights=[0.97], flip_y=0, random_state=0)
x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=0)

torchfit.set_random_seed(0)
model = torchfit.Model(nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 1)))
model.compile(loss="binary_crossentropy", metrics=["auc", "precision", "recall"], learning_rate=0.01)
model.fit(
    x_train,
    y_train,
    batch_size=256,
    epochs=40,
    validation_split=0.2,
    class_weight="balanced",
    callbacks=[EarlyStopping("val_auc", patience=5, restore_best_weights=True, verbose=1)],
)

scores = model.evaluate(x_test, y_test, return_dict=True)
flagged = model.predict_proba(x_test, verbose=0)[:, 0] > 0.5  # `predict` would give logits
print(f"Test AUC: {scores['auc']:.3f}")
print(f"Flagged {flagged.sum()} rows, which hold {y_test[flagged].sum()} of the {y_test.sum()} rare ones.")
