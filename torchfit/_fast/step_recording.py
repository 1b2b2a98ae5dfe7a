"""Records the forward pass, the loss and the backward pass of one batch as one function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfit._base.contracts import RawBatch, StepOutput
from torchfit._base.devices import abilities, is_host
from torchfit._base.torch_internals import observe_operators
from torchfit._base.tree import map_tensors, tensors
from torchfit._base.undo import no_trace
from torchfit._fast.folding import CopiedWeights
from torchfit._fast.kernels import threads_for
from torchfit._fast.layers import FOR_RECORDINGS, quicker_layers
from torchfit._fast.program import Refusal, values
from torchfit._fast.recorder import Recorder
from torchfit._fast.recording import record
from torchfit._steps.supervised import Supervised

# A CUDA graph keeps its results to itself, and past this many elements it leaves little to gain.
_ELEMENTS_OF_A_GRAPH = 1 << 29
CHANGES_TARGETS = "`compute_loss` changes the targets"
TOTAL = ""  # the key of the whole loss, where its terms need no gradients of their own


class Replay(NamedTuple):
    function: Callable[..., tuple[Tensor, dict[str, list[Tensor]], StepOutput]]  # the loss and gradients
    parameters: dict[str, list[Tensor]]  # those that get a gradient, by term like the gradients
    threads: AbstractContextManager[Any]
    suits: Callable[..., bool] | None  # whether a batch takes the branches that were recorded
    copied: CopiedWeights


def record_step(
    task: Supervised,
    raw: RawBatch,
    module: nn.Module,
    parameters: list[Tensor],
    device: torch.device,
    *,
    by_term: bool,
) -> Replay:
    """Record the loss of `task`, and its gradients for `parameters`. Nothing of it reaches the weights.

    With `by_term`, each term of the loss has its own gradients, as accumulation needs.
    """
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    reached: dict[str, list[Tensor]] = {}
    seed = torch.ones((), device=device)  # made here, or each replay would make it anew

    def differentiate(name: str, loss: Tensor, recorder: Recorder) -> list[Tensor]:
        gradients = torch.autograd.grad(loss, trainable, seed.to(loss), by_term, allow_unused=True)
        pairs: list[tuple[Tensor, Tensor]] = [
            pair for pair in zip(trainable, gradients, strict=True) if pair[1] is not None
        ]
        reached[name] = [parameter for parameter, _ in pairs]
        return _as_own_gradients(pairs, recorder)

    def call(batch: Any, recorder: Recorder) -> tuple[Tensor, dict[str, list[Tensor]], StepOutput]:
        with quicker_layers(module, FOR_RECORDINGS):
            output = task(batch)
        # A batch's labels are checked ahead of its replay, which cannot look at them.
        targets = set(map(recorder.memory_of, tensors(task.given_target)))
        if task.scores_other_targets or any(line.writes & targets for line in recorder.lines):
            raise Refusal(CHANGES_TARGETS)
        objective = output.total_loss()
        if _leaves_behind(objective) - {*trainable}:
            raise Refusal("the loss has a gradient for tensors that the optimizer lacks")
        losses: dict[str, Any] = {TOTAL: objective}
        if by_term and objective.requires_grad:
            terms = {name: term.value for name, term in output.terms.items() if term.factor}
            losses = {name: one for name, one in terms.items() if getattr(one, "requires_grad", False)}
        return objective, {name: differentiate(name, one, recorder) for name, one in losses.items()}, output

    program, _, copied, suits = record(
        call, raw, module, device, may_branch=is_host(device), trained=trainable
    )
    function = program.function()
    if abilities(device).has_graphs:
        results = [values(line.results) for line in program.lines]
        sent = [value for line in program.lines for value in line.reads if value.on_cpu and value.shape]
        is_sent = any(value.bound is not None for value in sent)  # a copy that a graph cannot hold
        if is_sent or any(made and all(value.on_cpu for value in made) for made in results):
            raise Refusal("a part of it runs on the CPU")
        if sum(value.size for made in results for value in made) > _ELEMENTS_OF_A_GRAPH:
            raise Refusal("its tensors are too large to gain")
        inputs = [tensor.to(device) for tensor in tensors(raw)]
        with no_trace(module, device):
            function = _with_copied_output(CudaGraph(function, inputs))
    return Replay(function, reached, threads_for(program), suits, copied)


def _leaves_behind(objective: Tensor) -> set[Tensor]:
    """Every tensor that `backward` would give a gradient, such as those of a network that the loss calls."""
    nodes: set[Any] = set()
    edge = {objective.grad_fn}
    while edge:
        nodes |= edge
        edge = {earlier for node in edge if node for earlier, _ in node.next_functions} - nodes
    return {node.variable for node in nodes if hasattr(node, "variable")}


def _as_own_gradients(pairs: list[tuple[Tensor, Tensor]], recorder: Recorder) -> list[Tensor]:
    """As `backward` leaves them: each laid out like its parameter, in memory that nothing else uses."""
    gradients, taken = [], set()
    for parameter, gradient in pairs:
        if gradient.is_sparse:
            raise Refusal("it has sparse gradients")
        memory = recorder.memory_of(gradient)
        if memory in taken or memory not in recorder.own or gradient.stride() != parameter.stride():
            gradient = parameter.new_empty_strided(parameter.shape, parameter.stride()).copy_(gradient)
        taken.add(recorder.memory_of(gradient))
        gradients.append(gradient)
    return gradients


def _with_copied_output(graph: CudaGraph) -> Callable[..., Any]:
    """The next replay overwrites a graph's results, but sinks hold on to a step's output."""
    objective, gradients, output = graph.outputs
    results = list({id(tensor): tensor for tensor in tensors(output)}.values())
    copier = Recorder(results, ())
    with observe_operators(copier):
        copied = map_tensors(Tensor.clone, output)
    copy = copier.program(copied).function()

    def replay(*inputs: Tensor) -> tuple[Tensor, Any, StepOutput]:
        graph(*inputs)
        return objective, gradients, copy(*results)

    return replay


class CudaGraph:
    """Launches all kernels of a recorded function in one call. Making it runs the function once.

    It has the function's signature, but returns the same tensors each time, overwritten.
    """

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        self.function = function  # keeps the memory of its constants alive
        self.inputs = [tensor.clone() for tensor in inputs]
        device = self.inputs[0].device
        backend, stream = torch.get_device_module(device), _capture_stream(device)
        self.graph = backend.CUDAGraph()
        stream.wait_stream(backend.current_stream(device))
        try:
            with backend.stream(stream):
                self._capture()
        finally:
            backend.current_stream(device).wait_stream(stream)

    def _capture(self) -> None:
        self.function(*self.inputs)  # libraries set up their workspaces on a stream's first use
        # Not torch.cuda.graph, which empties the allocator's cache and collects garbage each time.
        self.graph.capture_begin(capture_error_mode="thread_local")
        try:
            self.outputs = self.function(*self.inputs)
        finally:
            self.graph.capture_end()

    def __call__(self, *inputs: Tensor) -> Any:
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor, non_blocking=True)
        self.graph.replay()
        return self.outputs


@cache
def _capture_stream(device: torch.device) -> Any:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has met."""
    return torch.get_device_module(device).Stream(device)
