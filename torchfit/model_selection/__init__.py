"""Splitting data, and judging a way of building a model by cross-validation."""

from torchfit.model_selection._cross_validation import CrossValidation, cross_validate
from torchfit.model_selection._split import split

__all__ = ["CrossValidation", "cross_validate", "split"]
