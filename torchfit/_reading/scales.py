"""Logits or probabilities: follow each tensor back to the softmax or sigmoid that made it, if any."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchfit._base.output_format import Scale
from torchfit._base.torch_internals import SPATIAL, Operator, observe_operators, words

_SLACK = 1e-2  # room for an added epsilon, for weights such as 0.333, and for half precision


class _Fact(NamedTuple):
    """How a tensor was made. `low` and `high` are what 0 and 1 have become under the arithmetic since."""

    source: Literal["constant", "probability", "log"]
    low: float = 0.0
    high: float = 1.0
    weighted: bool = False  # multiplied by a tensor, so it may be one term of a mixture
    unsure: bool = False  # the bounds hold only if such weights sum to one


class Ending(NamedTuple):
    """The softmax or sigmoid that a tensor has come out of."""

    kind: Literal["softmax", "sigmoid"]
    axes: tuple[int, ...] = ()  # those that a softmax may have run along; several only if their length is 1


_SOFTMAXES = words("softmax safe_softmax log_softmax")
_SIGMOIDS = words("sigmoid special_expit hardsigmoid log_sigmoid log_sigmoid_forward")

_PROBABILITY = _Fact("probability")
_MIXTURE = _Fact("probability", weighted=True, unsure=True)
_SOURCES = {
    **dict.fromkeys(words("softmax safe_softmax sigmoid special_expit hardsigmoid"), _PROBABILITY),
    # These give no probabilities, but one can be built from them, as in (tanh(x) + 1) / 2 and exp(-distance).
    **dict.fromkeys(["tanh", "erf"], _Fact("probability", -1, 1)),
    **dict.fromkeys(["abs", "linalg_vector_norm", "norm"], _Fact("probability", 0, inf)),
    **dict.fromkeys(["log_softmax", "log_sigmoid", "log_sigmoid_forward"], _Fact("log")),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], _Fact("constant", 0, 0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], _Fact("constant", 1, 1)),
}
# These pick among or average the values of their first argument. Views need no entry: they share a storage.
_KEEPS = words(
    """to to_copy clone contiguous reshape flatten index index_select gather flip roll rot90 repeat nan_to_num
    mean nanmean median max min amax amin topk sort pixel_shuffle constant_pad_nd"""
)
# These take each value from one of the named arguments.
_JOINS = {
    "copy": ("src",),
    "fill": ("value",),
    "where": ("self", "other"),
    "maximum": ("self", "other"),
    "minimum": ("self", "other"),
    "masked_fill": ("self", "value"),
    "lerp": ("self", "end"),
    "scalar_tensor": ("s",),
    **dict.fromkeys(["full", "full_like", "new_full"], ("fill_value",)),
}


def _is_scale(fact: _Fact) -> bool:
    if fact.source == "log":
        return abs(fact.low) <= _SLACK and abs(fact.high - 1) <= _SLACK
    return fact.source == "probability" and -_SLACK <= fact.low < fact.high <= 1 + _SLACK


def _join(facts: list[_Fact | None]) -> _Fact | None:
    known = [fact for fact in facts if fact is not None]
    varying = [fact for fact in known if fact.source != "constant"] or known
    if not known or len(known) < len(facts) or len({fact.source for fact in varying}) > 1:
        return None
    if varying[0].source == "log":  # a constant among them is a mask, such as -inf
        known = varying
    _, lows, highs, weighted, unsure = zip(*known, strict=True)
    return _Fact(varying[0].source, min(lows), max(highs), any(weighted), any(unsure))


def _times(fact: _Fact | None, factor: float) -> _Fact | None:
    if fact is None or (fact.source == "log" and factor < 0):
        return None
    low, high = sorted((fact.low * factor, fact.high * factor))
    return fact._replace(low=low, high=high)


def _plus(a: _Fact | None, b: _Fact | None) -> _Fact | None:
    if a is None or b is None or (joined := _join([a, b])) is None:
        return None
    total = joined._replace(low=a.low + b.low, high=a.high + b.high)
    return _MIXTURE if a.weighted and b.weighted and not _is_scale(total) else total


def _storage(value: Any) -> torch.UntypedStorage | None:
    try:
        return value.untyped_storage() if isinstance(value, Tensor) else None
    except RuntimeError:  # sparse tensors have none
        return None


class ScaleTrace:
    """What is known of the tensors made in one `trace_scales` block. It keeps none of them alive."""

    def __init__(self) -> None:
        self._facts: WeakKeyDictionary[torch.UntypedStorage, _Fact] = WeakKeyDictionary()
        # A softmax's axis is kept as its length and stride, by which it is found again in any view.
        self._endings: WeakKeyDictionary[torch.UntypedStorage, tuple[Any, Any]] = WeakKeyDictionary()

    def scale_of(self, tensor: Tensor) -> Scale | None:
        """The scale of `tensor`, or None if no softmax or sigmoid is known to have set it."""
        fact = self._fact(tensor)
        if fact is None or not _is_scale(fact):
            return None
        if fact.unsure:
            values = tensor.detach().exp() if fact.source == "log" else tensor.detach()
            if not ((values >= -_SLACK) & (values <= 1 + _SLACK)).all():
                return None
        return "log_probabilities" if fact.source == "log" else "probabilities"

    def ending_of(self, tensor: Tensor) -> Ending | None:
        """The operation that has made `tensor` probabilities or their logarithms, if it was a single one."""
        return self._ending(tensor) if self.scale_of(tensor) else None

    def _ending(self, tensor: Any) -> Ending | None:
        storage = _storage(tensor)
        if storage is None or storage not in self._endings:
            return None
        kind, key = self._endings[storage]
        keys = enumerate(zip(tensor.shape, tensor.stride(), strict=True))
        return Ending(kind, tuple(axis for axis, own in keys if own == key))

    def _note_ending(self, name: str, arguments: dict[str, Any], output: Tensor) -> None:
        ending: Ending | None
        if name in _SOFTMAXES:
            ending = Ending("softmax", (arguments["dim"],) if output.ndim else ())
        elif name in _SIGMOIDS:
            ending = Ending("sigmoid")
        else:
            parts = [one for one in arguments.values() if isinstance(one, Tensor) and one.ndim]
            endings = {self._ending(one) if one.shape == output.shape else None for one in parts}
            ending = endings.pop() if len(endings) == 1 else None
        if (storage := _storage(output)) is None:
            return
        if ending is None:
            self._endings.pop(storage, None)
        else:
            key = next(((output.shape[axis], output.stride(axis)) for axis in ending.axes), None)
            self._endings[storage] = ending.kind, key

    def _fact(self, value: Any) -> _Fact | None:
        if isinstance(value, (int, float)):
            return _Fact("constant", value, value)
        if getattr(value, "dtype", None) is torch.bool:  # a mask
            return _Fact("constant", 0, 1)
        storage = _storage(value)
        return None if storage is None else self._facts.get(storage)

    def _observe(
        self, operator: Operator, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result = run(*args, **kwargs)
        output = result[0] if isinstance(result, (tuple, list)) and result else result
        arguments = operator.bind(args, kwargs)
        floating = isinstance(output, Tensor) and output.is_floating_point()
        fact = self._derive(operator.name, arguments, output) if floating else None
        for name in operator.writes:
            for target in arguments[name] if isinstance(arguments[name], list) else [arguments[name]]:
                self._write(target, fact if target is output else None)
        if fact is not None and not operator.writes and (storage := _storage(output)) is not None:
            self._facts[storage] = fact
        if fact is not None and fact.source != "constant" and not output.is_nested:
            self._note_ending(operator.name, arguments, output)
        return result

    def _write(self, target: Any, fact: _Fact | None) -> None:
        if (storage := _storage(target)) is None:
            return
        if target.numel() * target.element_size() < storage.nbytes():
            fact = _join([fact, self._facts.get(storage)])
        if fact is None:
            self._facts.pop(storage, None)
        else:
            self._facts[storage] = fact

    def _derive(self, name: str, arguments: dict[str, Any], output: Tensor) -> _Fact | None:
        if name in _SOURCES:
            return _SOURCES[name]
        if name in _JOINS:
            return _join([self._fact(arguments.get(key)) for key in _JOINS[name]])
        if name in ("cat", "stack"):
            return _join([self._fact(part) for part in arguments["tensors"] if part.numel()])
        first, second = arguments.get("self", arguments.get("input")), arguments.get("other")
        a, b = self._fact(first), self._fact(second)
        if name == "exp":  # it is always positive, which a softmax written by hand builds on
            if a is not None and a.source == "probability" and a.high <= 0:
                return _PROBABILITY
            logs = a is not None and a.source == "log" and _is_scale(a)
            return a._replace(source="probability") if a and logs else _Fact("probability", 0, inf)
        if name == "mul":
            return _product(a, b, second, output) if a else _product(b, a, first, output)
        if name in ("clamp", "clamp_min", "clamp_max", "clip", "hardtanh"):
            return self._clamped(a or _Fact("probability", -inf, inf), arguments)
        if a is None:
            return None
        if name in _KEEPS or (name.startswith(SPATIAL) and "backward" not in name):
            return a if second is None else _join([a, b])
        if name in ("add", "sub"):
            return _plus(a, _times(b, arguments["alpha"] * (1 if name == "add" else -1)))
        if name == "rsub":
            return _plus(b, _times(a, -arguments["alpha"]))
        if name == "neg":
            return _times(a, -1)
        if name == "div" and arguments.get("rounding_mode") is None:
            return _quotient(a, b, second, output)
        if name == "sum" and output.numel():
            total = _times(a, arguments["self"].numel() / output.numel())
            return _MIXTURE if total and a.weighted and not _is_scale(total) else total
        if a.source != "probability":
            return None
        if name == "log" and _is_scale(a):
            return _Fact("log", unsure=a.unsure)
        is_power = (
            name == "pow" and isinstance(arguments["exponent"], (int, float)) and arguments["exponent"] > 0
        )
        if (is_power or name in ("sqrt", "prod", "cumprod")) and _is_scale(a):
            return _PROBABILITY._replace(unsure=a.unsure)
        if name == "reciprocal" and a.low >= 1:  # 1 / (1 + exp(-x))
            return _PROBABILITY
        if name in ("mm", "bmm") and _is_scale(a) and (experts := self._fact(arguments["mat2"])):
            return _MIXTURE if experts.source == "probability" and _is_scale(experts) else None
        return None

    def _clamped(self, fact: _Fact, arguments: dict[str, Any]) -> _Fact:
        if fact.source != "probability":
            return fact
        low = self._fact(arguments.get("min", arguments.get("min_val")))
        high = self._fact(arguments.get("max", arguments.get("max_val")))
        return fact._replace(
            low=max(fact.low, low.low) if low else fact.low,
            high=min(fact.high, high.high) if high else fact.high,
        )


def _is_number(fact: _Fact) -> bool:
    return fact.source == "constant" and fact.low == fact.high


def _is_broadcast(value: Any, output: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.ndim == 0 or value.numel() < output.numel())


def _product(a: _Fact | None, b: _Fact | None, factor: Any, output: Tensor) -> _Fact | None:
    """`a` times `factor`, of which `b` is known."""
    if a is None:
        return None
    if b is None:  # a learned weight may be part of a mixture; x * sigmoid(x) is not
        term = a.source == "probability" and _is_scale(a) and _is_broadcast(factor, output)
        term = term and bool((factor >= 0).all())
        return _Fact("probability", -inf, inf, weighted=True) if term else None
    if _is_number(a) or _is_number(b):
        return _times(b, a.low) if _is_number(a) else _times(a, b.low)
    if "log" in (a.source, b.source) or min(a.low, b.low) < -_SLACK:
        return None
    weighted = _is_scale(a) and _is_scale(b)
    return _Fact("probability", a.low * b.low, a.high * b.high, weighted, a.unsure or b.unsure)


def _quotient(a: _Fact, b: _Fact | None, divisor: Any, output: Tensor) -> _Fact | None:
    if b is not None and _is_number(b):
        return _times(a, 1 / b.low) if b.low else None
    normalises = b.source == "probability" if b else a.unsure or 1 + _SLACK < a.high < inf
    return _MIXTURE if a.source == "probability" and normalises and _is_broadcast(divisor, output) else None


@contextmanager
def trace_scales() -> Iterator[ScaleTrace]:
    """Watch the tensor operations in the block, without changing them."""
    trace = ScaleTrace()
    with observe_operators(trace._observe):
        yield trace
