"""Keras's losses, with Keras's names and arguments. `from_logits=None` lets the Model find out."""

# `as_criterion` turns any kind of loss into a criterion, which gives a batch's loss with its denominator.
#
#   __init__.py    the table of built-in losses, and `as_criterion`
#   _formulas.py   the arithmetic of each built-in loss
#   _criterion.py  the base class: padding, weights and denominators
#   _keras.py      `Loss`, and the criterion that runs a formula
#   _torch.py      the criteria of torch's own losses
#   _function.py   the criterion of the user's function or module
#   _penalty.py    the term that `compile(penalty=...)` adds
#   _arguments.py  the maker of classes and the checks of arguments, shared with metrics and optimizers

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchfit._base.output_format import Encoding
from torchfit.errors import unknown_name
from torchfit.losses import _formulas
from torchfit.losses._arguments import define_named, snake_case, spelling
from torchfit.losses._criterion import Criterion
from torchfit.losses._function import FunctionCriterion
from torchfit.losses._keras import Formula, FormulaLoss, Loss, LossFunction
from torchfit.losses._torch import criterion_for

_BY_NAME: dict[str, type[FormulaLoss]] = {}


def _loss(
    title: str,
    function: Callable[..., Tensor],
    encoding: Encoding | None,
    arguments: dict[str, Any] | None = None,
    aliases: tuple[str, ...] = (),
    **traits: Any,
) -> type[FormulaLoss]:
    """Make and register a loss class. `traits` are further fields of its `Formula`."""
    arguments = arguments or {}
    takes = list(inspect.signature(function).parameters)[3:]  # after the prediction, target and format
    options = tuple(option for option in takes if option != "reduction")
    traits = {"scaled": "from_logits" in arguments, "fused": "reduction" in takes, **traits}
    formula = Formula(function, encoding, options, **traits)
    kind = define_named(title, FormulaLoss, __name__, {**arguments, **_REDUCED}, formula=formula)
    _BY_NAME.update(dict.fromkeys((snake_case(title), *aliases), kind))
    return kind


_REDUCED = {"reduction": "sum_over_batch_size"}
_ENTROPY = {"from_logits": None, "label_smoothing": 0.0, "axis": None}
_FOCAL = {"alpha": 0.25, "gamma": 2.0}
_SPARSE = {"from_logits": None, "ignore_class": None}

MeanSquaredError = _loss("MeanSquaredError", _formulas.squared_error, "values", aliases=("mse",))
MeanAbsoluteError = _loss("MeanAbsoluteError", _formulas.absolute_error, "values", aliases=("mae",))
MeanAbsolutePercentageError = _loss(
    "MeanAbsolutePercentageError", _formulas.percentage_error, "values", aliases=("mape",)
)
MeanSquaredLogarithmicError = _loss(
    "MeanSquaredLogarithmicError", _formulas.squared_log_error, "values", aliases=("msle",)
)
Huber = _loss(
    "Huber", _formulas.huber, "values", {"delta": 1.0, **_REDUCED, "name": "huber_loss"}, ("huber_loss",)
)
LogCosh = _loss("LogCosh", _formulas.log_cosh, "values")
Poisson = _loss("Poisson", _formulas.poisson, "values")
CosineSimilarity = _loss("CosineSimilarity", _formulas.negative_cosine, "values", {"axis": -1}, unit="vector")
Hinge = _loss("Hinge", _formulas.hinge, "values", signed=True)
SquaredHinge = _loss("SquaredHinge", _formulas.squared_hinge, "values", signed=True)
CategoricalHinge = _loss("CategoricalHinge", _formulas.categorical_hinge, "one_hot")
KLDivergence = _loss("KLDivergence", _formulas.kl_divergence, "one_hot", aliases=("kld",), scaled=True)
Crossentropy = _loss(
    "Crossentropy", _formulas.any_crossentropy, "classes", {"from_logits": None, "axis": None}, ("ce",)
)
BinaryCrossentropy = _loss("BinaryCrossentropy", _formulas.binary_crossentropy, "binary", _ENTROPY, ("bce",))
CategoricalCrossentropy = _loss(
    "CategoricalCrossentropy", _formulas.categorical_crossentropy, "one_hot", _ENTROPY
)
SparseCategoricalCrossentropy = _loss(
    "SparseCategoricalCrossentropy",
    _formulas.sparse_crossentropy,
    "sparse",
    {**_SPARSE, **_REDUCED, "axis": None, "label_smoothing": 0.0},
)
BinaryFocalCrossentropy = _loss(
    "BinaryFocalCrossentropy",
    _formulas.binary_focal,
    "binary",
    {"apply_class_balancing": False, **_FOCAL, **_ENTROPY},
)
CategoricalFocalCrossentropy = _loss(
    "CategoricalFocalCrossentropy", _formulas.categorical_focal, "one_hot", {**_FOCAL, **_ENTROPY}
)
SparseCategoricalFocalCrossentropy = _loss(
    "SparseCategoricalFocalCrossentropy",
    _formulas.sparse_focal,
    "sparse",
    {**_FOCAL, **_SPARSE, "axis": None},
)
CategoricalGeneralizedCrossEntropy = _loss(
    "CategoricalGeneralizedCrossEntropy",
    _formulas.generalized_crossentropy,
    "sparse",
    {"q": 0.5},
    scaled=True,
)
Dice = _loss(
    "Dice", _formulas.dice, "binary", {**_REDUCED, "name": None, "axis": None}, unit="region", scaled=True
)
Tversky = _loss(
    "Tversky",
    _formulas.tversky,
    "binary",
    {"alpha": 0.5, "beta": 0.5, **_REDUCED, "name": None, "axis": None},
    unit="region",
    scaled=True,
)
CTC = _loss("CTC", _formulas.ctc, None)
Circle = _loss(
    "Circle", _formulas.circle, None, {"gamma": 80.0, "margin": 0.4, "remove_diagonal": True}, unit="anchor"
)

# Each name is also a function, as in Keras: torchfit.losses.mean_squared_error(y_true, y_pred).
globals().update({name: LossFunction(kind, name) for name, kind in _BY_NAME.items()})
if TYPE_CHECKING:

    def __getattr__(name: str) -> LossFunction: ...


__all__ = ["Loss", *dict.fromkeys(kind.__name__ for kind in _BY_NAME.values()), *_BY_NAME]


def as_criterion(loss: Any) -> Criterion:
    """The criterion for a Keras name, a loss object or class, a torch loss or a function."""
    if isinstance(loss, (str, LossFunction)):
        name = loss if isinstance(loss, str) else loss.__name__
        kind = next((kind for known, kind in _BY_NAME.items() if spelling(known) == spelling(name)), None)
        if kind is None:
            raise unknown_name("loss", name, _BY_NAME)
        loss = kind(name=name)
    elif isinstance(loss, type):
        loss = loss()
    if isinstance(loss, Loss):
        has_own_call = type(loss).__call__ is not Loss.__call__
        return FunctionCriterion(loss, target_first=True) if has_own_call else loss._criterion()
    if not callable(loss):
        raise TypeError(
            "`loss` must be a name such as 'mse', an object from torchfit.losses, a torch loss or a "
            f"function, but is {loss!r}."
        )
    return criterion_for(loss)
