"""Splitting data, and judging a way of building a model by cross-validation.

- `_rows.py` reads arrays and Datasets as numbered rows, with their labels.
- `_raw_rows.py` does so for tables that still hold text or missing values.
- `_split.py` divides rows into parts by class and group, and `_time_order.py` by time.
- `_fitting.py` trains a new model on some rows, with callbacks that `_callbacks.py` has copied.
- `_cross_validation.py` does so for each fold, and `torchfit.sklearn` for each `fit` of an estimator.
"""

from torchfit.model_selection._cross_validation import CrossValidation, cross_validate
from torchfit.model_selection._split import split

__all__ = ["CrossValidation", "cross_validate", "split"]
