"""Writes down the tensor operations of one call."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from torchfit._base.torch_internals import Operator
from torchfit._base.tree import map_tensors, tensors
from torchfit._fast.program import Line, Program, Refusal, Value, values
from torchfit._fast.torch_internals import direct_call, without_writing

# These read lengths or keep random state where no recording sees it.
_OPAQUE = ("pack_padded_sequence", "ctc_loss", "higher_order", "resize", "set")
_TRUTHS = ("local_scalar_dense", "is_nonzero")


class Recorder:
    """An observer of operators. It keeps no result alive, and binds earlier tensors by reference.

    Args:
        inputs: The tensors that become the program's inputs.
        writable: Earlier tensors that the call may change.
        may_branch: Whether the call may ask for the truth of a tensor. `answers` then holds each such case.
    """

    def __init__(
        self, inputs: Sequence[Tensor], writable: Iterable[Tensor], *, may_branch: bool = False
    ) -> None:
        # In torch 2.9, collecting what `torch.save` leaves clears Python's weak references to live storages.
        self._memories: dict[StorageWeakRef, int] = {}
        self._numbers = itertools.count()
        self._values: dict[tuple[Any, ...], Value] = {}
        self._given = {self.memory_of(tensor) for tensor in inputs}
        self.own = set(self._given)  # what the call made or was given
        self.writable = {self.memory_of(tensor) for tensor in writable}
        self.inputs = [self._new_value(tensor) for tensor in inputs]
        self.lines: list[Line] = []
        self.may_branch = may_branch
        self.answers: list[tuple[Value, bool]] = []
        # What a memory layout can change besides rounding: the order of random numbers, and whether
        # `reshape` and `contiguous` copy, which decides who sees a write.
        self.effects: list[Any] = []
        self.writes = 0
        self._cloned: Counter[int] = Counter()  # how often each memory has been copied
        self._clones: set[int] = set()

    def __call__(
        self, operator: Operator, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        given = operator.bind(args, kwargs)
        if self.may_branch and operator.name in _TRUTHS and args[0].dtype is torch.bool:
            self.answers.append((self.value(args[0]), function(*args, **kwargs)))
            return self.answers[-1][1]
        _refuse_data_dependence(operator, given)
        if given.get("storage_offset") is not None and self.memory_of(args[0]) in self._given:
            raise Refusal("it depends on where the batch lies in memory")
        written = [self.memory_of(tensor) for name in operator.writes for tensor in tensors(given[name])]
        for memory in written:
            if memory not in self.own and memory not in self.writable:
                raise Refusal(f"it changes a parameter or constant in place ({operator.name})")
            self.writes += 1
            if memory in self._cloned or memory in self._clones:
                self.effects.append((self.writes, self._cloned[memory], memory in self._clones))
        if "nondeterministic_seeded" in operator.tags:
            self.effects.append([one.is_contiguous() or one.stride() for one in tensors(args)])
        if "inplace_view" in operator.tags:
            self._run(operator.name, without_writing(function), args, kwargs)
            return function(*args, **kwargs)
        if operator.name == "lift_fresh":  # torch.tensor([...]), which later operations may change
            return self.copy(args[0], torch.preserve_format)
        result = self._run(operator.name, function, args, kwargs, frozenset(written))
        if "nondeterministic_seeded" in operator.tags and self.lines:
            self.lines[-1].is_random = True
        if operator.name == "clone":
            self._cloned[self.memory_of(args[0])] += 1
            self._clones.add(self.memory_of(result))
        return result

    def copy(self, tensor: Tensor, layout: torch.memory_format) -> Tensor:
        return self._run("clone", torch.ops.aten.clone.default, (tensor,), {"memory_format": layout})

    def _run(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        writes: frozenset[int] = frozenset(),
    ) -> Any:
        known_args, known_kwargs = map_tensors(self.value, (args, kwargs))
        call = direct_call(function, args, kwargs)
        line = Line(name, call, known_args, None, known_kwargs, writes)
        result = function(*args, **kwargs)
        made = [tensor for tensor in tensors(result) if self._identity(tensor) not in self._values]
        fresh = {self.memory_of(tensor) for tensor in made} - {value.memory for value in line.reads}
        is_view = result is not None and not (fresh or writes)
        # A view of a weight follows the weight, so it is bound when it is first read.
        if not is_view or (made and any(value.bound is None for value in line.reads)):
            self.own |= fresh
            line.results = self._results(result)
            self.lines.append(line)
        return result

    def _results(self, result: Any) -> Any:
        if isinstance(result, (tuple, list)):
            return [self._results(item) for item in result]
        is_new = isinstance(result, Tensor) and self._identity(result) not in self._values
        return self._new_value(result) if is_new else None

    def memory_of(self, tensor: Tensor) -> int:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex():
            raise Refusal("it uses sparse, nested or complex tensors")
        return self._memories.setdefault(StorageWeakRef(tensor.untyped_storage()), next(self._numbers))

    def _identity(self, tensor: Tensor) -> tuple[Any, ...]:
        """Tensors that agree on this are one value, so views that change nothing cost nothing."""
        return self.memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

    def _new_value(self, tensor: Tensor, *, bound: bool = False) -> Value:
        value = self._values[self._identity(tensor)] = Value(tensor, self.memory_of(tensor), bound=bound)
        return value

    def value(self, tensor: Tensor) -> Value:
        if known := self._values.get(self._identity(tensor)):
            return known
        if self.memory_of(tensor) in self.own and tensor.numel():
            raise Refusal("it makes a view that no recording sees")
        return self._new_value(tensor, bound=True)

    def program(self, returned: Any) -> Program:
        """Call this once the observing has ended."""
        program = Program(self.inputs, self.lines, map_tensors(self.value, returned))
        needed, lines = set(values((program.returned, self.answers))), []
        for line in reversed(self.lines):
            made, read = values(line.results), {value.memory for value in line.reads}
            is_view = made and not line.writes and all(value.memory in read for value in made)
            if not is_view or needed.intersection(made):
                lines.append(line)
                needed.update(line.reads)
        program.lines = lines[::-1]
        return program


def _refuse_data_dependence(operator: Operator, given: dict[str, Any]) -> None:
    name = operator.name
    if name == "index":
        dynamic = any(index.dtype in (torch.bool, torch.uint8) for index in tensors(given["indices"]))
    else:
        dynamic = "dynamic_output_shape" in operator.tags
    if (
        dynamic
        or "data_dependent_output" in operator.tags
        or name in ("is_nonzero", "equal", "linalg_check_errors")
    ):
        raise Refusal(f"its shapes or branches depend on the data ({name})")
    if name.startswith(_OPAQUE) or (name == "cudnn_rnn" and given["dropout"]) or "::" in name:
        raise Refusal(f"it uses {name}")
