"""Writes down the tensor operations of one call as a straight-line Python function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchfit._private import Operator, direct_call, without_writing
from torchfit._tree import leaves, map_tensors, tensors

# These read lengths or keep random state where no recording sees it.
_OPAQUE = ("pack_padded_sequence", "ctc_loss", "higher_order", "resize", "set")


class NotCapturable(Exception):
    """The call cannot be replayed. The message says why."""


class Line(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arguments: str
    results: str
    names: list[str]  # the variables that it reads or makes


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """Tensors that agree on this are one variable, so views that change nothing cost nothing."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex():
        raise NotCapturable("it uses sparse, nested or complex tensors")
    return (
        memory_of(tensor),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
    )


class Recorder:
    """An observer of operators. Tensors that were there before, such as weights, are bound by reference.

    Args:
        inputs: The tensors that become the function's parameters.
        writable: Earlier tensors that the call may change.
        budget: The most bytes of results to hold. All stay alive, so that no address is used twice.
    """

    def __init__(self, inputs: Sequence[Tensor], writable: Iterable[Tensor], budget: int) -> None:
        self.variables = {_identity(tensor): f"x{n}" for n, tensor in enumerate(inputs)}
        self.parameters = list(self.variables.values())
        self.constants: dict[str, Any] = {}
        self.lines: list[Line] = []
        self.own = {memory_of(tensor) for tensor in inputs}
        self.writable = {memory_of(tensor) for tensor in writable}
        self.alive: list[Any] = list(inputs)
        self.budget = budget
        self.on_host = False  # whether any operation ran on the CPU
        # What a memory layout can change besides rounding: the order of random numbers, and whether
        # `reshape` and `contiguous` copy, which decides who sees a write.
        self.effects: list[Any] = []
        self.writes = 0
        self.clones: list[tuple[int, int]] = []  # source and copy

    def __call__(
        self, operator: Operator, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        given = operator.bind(args, kwargs)
        _refuse_data_dependence(operator, given)
        for tensor in tensors([given[name] for name in operator.writes]):
            if memory_of(tensor) not in self.own | self.writable:
                raise NotCapturable(f"it changes a parameter or constant in place ({operator.name})")
            self.writes += 1
            memory = memory_of(tensor)
            self.effects += [(self.writes, pair.index(memory)) for pair in self.clones if memory in pair]
        if "nondeterministic_seeded" in operator.tags:
            self.effects.append([one.is_contiguous() or one.stride() for one in tensors(args)])
        if "inplace_view" in operator.tags:
            self.run(without_writing(function), *args, **kwargs)
            return function(*args, **kwargs)
        if operator.name == "lift_fresh":  # torch.tensor([...]), which later operations may change
            return self.run(torch.ops.aten.clone.default, *args)
        result = self.run(function, *args, writes=bool(operator.writes), **kwargs)
        if operator.name == "clone":
            self.clones.append((memory_of(args[0]), memory_of(result)))
        return result

    def run(self, function: Any, *args: Any, writes: bool = False, **kwargs: Any) -> Any:
        """Run one operator and write it down."""
        read = tensors((args, kwargs))
        names = [self.expression(tensor) for tensor in read]
        arguments = [*map(self.expression, args), *(f"{k}={self.expression(v)}" for k, v in kwargs.items())]
        result = function(*args, **kwargs)
        made = [tensor for tensor in tensors(result) if _identity(tensor) not in self.variables]
        fresh = {memory_of(one): one for one in made if memory_of(one) not in map(memory_of, read)}
        if not (made or writes):
            return result
        if not (fresh or writes) and all(name in self.constants for name in names):
            return result  # a view of a weight follows the weight, so it is bound when it is first read
        self.own |= fresh.keys()
        self.budget -= sum(tensor.untyped_storage().nbytes() for tensor in fresh.values())
        if self.budget < 0:
            raise NotCapturable("its tensors are too large to gain")
        self.on_host |= all(tensor.is_cpu for tensor in tensors(result))
        self.alive.append(result)
        results = self._pattern(result)
        names += [self.expression(tensor) for tensor in made]
        self.lines.append(Line(function, args, kwargs, ", ".join(arguments), results, names))
        return result

    def _pattern(self, result: Any) -> str:
        if isinstance(result, (tuple, list)):
            return f"({''.join(f'{self._pattern(item)}, ' for item in result)})"
        if not isinstance(result, Tensor) or _identity(result) in self.variables:
            return "_"
        return self.variables.setdefault(_identity(result), f"v{len(self.variables)}")

    def owns(self, tensor: Tensor) -> bool:
        """Whether the call made or was given this tensor's memory."""
        return memory_of(tensor) in self.own

    def expression(self, value: Any) -> str:
        """Source code that gives `value` in a replay."""
        if isinstance(value, Tensor):
            if _identity(value) not in self.variables:
                if self.owns(value) and value.numel():
                    raise NotCapturable("it makes a view that no recording sees")
                self.variables[_identity(value)] = self._constant(value)
            return self.variables[_identity(value)]
        if not any(isinstance(leaf, Tensor) for leaf in leaves(value)):
            return self._constant(value)
        if type(value) is dict:
            return f"{{{', '.join(f'{self._constant(k)}: {self.expression(v)}' for k, v in value.items())}}}"
        if not isinstance(value, (tuple, list)):
            raise NotCapturable(f"it returns a {type(value).__name__}")
        items = "".join(f"{self.expression(item)}, " for item in value)
        if hasattr(value, "_fields"):
            return f"{self._constant(type(value))}({items})"
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def function(self, returned: Any) -> Callable[..., Any]:
        """The recorded operations as a function of the inputs. Call this once the observing has ended."""
        ending = self.expression(returned)
        needed = {*map(self.expression, tensors(returned)), *self.constants, *self.parameters}
        body = [f"return {ending}"]
        bindings: dict[Any, str] = {}
        for line in reversed(self.lines):
            if spent := [name for name in dict.fromkeys(line.names) if name not in needed]:
                body.append(f"del {', '.join(spent)}")  # so that the next result reuses warm memory
                needed.update(spent)
            form = (line.function, *map(type, line.args), *line.kwargs)
            if form not in bindings:
                bindings[form] = self._constant(direct_call(line.function, line.args, line.kwargs))
            body.append(f"{line.results} = {bindings[form]}({line.arguments})")
        # The source holds nothing but names made here; every value comes through the namespace.
        source = "\n    ".join([f"def replay({', '.join(self.parameters)}):", *reversed(body)])
        namespace = {name: map_tensors(Tensor.detach, value) for name, value in self.constants.items()}
        exec(compile(source, "<torchfit captured step>", "exec"), namespace)
        return namespace.pop("replay")


def _refuse_data_dependence(operator: Operator, given: dict[str, Any]) -> None:
    name = operator.name
    if name == "index":
        dynamic = any(index.dtype in (torch.bool, torch.uint8) for index in tensors(given["indices"]))
    else:
        dynamic = "dynamic_output_shape" in operator.tags
    if dynamic or "data_dependent_output" in operator.tags or name in ("is_nonzero", "equal"):
        raise NotCapturable(f"its shapes or branches depend on the data ({name})")
    if name.startswith(_OPAQUE) or (name == "cudnn_rnn" and given["dropout"]) or "::" in name:
        raise NotCapturable(f"it uses {name}")
