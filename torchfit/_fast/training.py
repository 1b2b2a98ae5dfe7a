"""The captured training step: forward, loss and backward replayed as plain tensor operations."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfit._base.contracts import Step, StepOutput
from torchfit._base.devices import abilities
from torchfit._base.modes import no_trace
from torchfit._base.torch_internals import observe_operators, without_autograd
from torchfit._base.tree import leaves, map_tensors, tensors
from torchfit._fast.cuda_graph import CudaGraph
from torchfit._fast.kernels import threads_for
from torchfit._fast.program import NotCapturable, values
from torchfit._fast.recorder import Recorder
from torchfit._fast.recording import record

# A CUDA graph keeps its results to itself, and past this many elements it leaves little to gain.
_ELEMENTS_OF_A_GRAPH = 1 << 29


class _Replay(NamedTuple):
    function: Callable[..., Any]  # from the tensors of a batch to the objective, gradients and output
    parameters: list[Tensor]  # those that get a gradient
    threads: AbstractContextManager[Any]


class Training(NamedTuple):
    """The parts of a training step whose code is known to be pure."""

    reference: Step  # the whole step
    task: Callable[[Any, Any], StepOutput]  # the loss terms of a batch, given what `survey` has found
    survey: Callable[[Any], Any] | None  # checks a batch's values, which a replay cannot
    apply: Callable[[bool], None]  # the gradients. It is told if they are laid out as they were last time.
    parameters: list[Tensor]  # the optimizer's
    module: nn.Module
    device: torch.device


class CapturedStep:
    """Stands in for the reference step.

    Args:
        accepts: Tells whether batches like this one come often enough to repay a recording. Those that it
            accepts must agree in structure, dtypes and layout, and if they are surveyed, in shapes too.
        report: Is told why a recording failed.
    """

    def __init__(
        self, training: Training, accepts: Callable[[Any], bool], report: Callable[[str], None]
    ) -> None:
        self.training, self.accepts, self.report = training, accepts, report
        self.replays: list[tuple[Any, _Replay | None]] = []
        self.is_flat = False
        self.latest: _Replay | None = None

    def __call__(self, raw: Any) -> StepOutput:
        training, latest, self.latest = self.training, self.latest, None
        if training.survey and not self.accepts(raw):
            return training.reference(raw)
        items = raw if self.is_flat else list(leaves(raw))
        form = self._form(raw, items)
        for known, replay in self.replays:  # noqa: B007
            if form == known:
                break
        else:
            replay = self._meet(raw)
        if replay is None:
            return training.reference(raw)
        for parameter in latest.parameters if latest else training.parameters:
            parameter.grad = None  # so that the new gradient takes its place, in memory and in the cache
        with replay.threads:
            try:
                with without_autograd():
                    objective, gradients, output = replay.function(*[one for one in items if one is not None])
            except (IndexError, RuntimeError):
                self._rehearse(raw)
                raise
            if not output.has_diverged(objective):
                for parameter, gradient in zip(replay.parameters, gradients, strict=True):
                    parameter.grad = gradient
                training.apply(replay is latest)
                self.latest = replay
        return output

    def _form(self, raw: Any, items: Any) -> Any:
        """What tells the accepted batches apart: their values if they are surveyed, and else their rows."""
        return self.training.survey(raw) if self.training.survey else items[0].shape

    def _rehearse(self, raw: Any) -> None:
        """Settle the outputs, and raise what the reference step would."""
        with no_trace(self.training.module, self.training.device):
            self.training.task(raw, None)

    def _meet(self, raw: Any) -> _Replay | None:
        """Record a new form of batch, if it is worth it. Nothing of the recording reaches the weights."""
        items, replay = list(leaves(raw)), None
        if self.accepts(raw):
            self._rehearse(raw)
            found = self.training.survey and self.training.survey(raw)
            try:
                replay = self._record(raw, found)
            except Exception as obstacle:  # if it is real, the reference step will raise it
                self.report(str(obstacle).partition("\n")[0])
        self.is_flat = isinstance(raw, (tuple, list)) and list(map(id, raw)) == list(map(id, items))
        self.replays.append((self._form(raw, items), replay))
        return replay

    def _record(self, raw: Any, found: Any) -> _Replay:
        task, module, device = self.training.task, self.training.module, self.training.device
        trainable = [parameter for parameter in self.training.parameters if parameter.requires_grad]
        reached: list[Tensor] = []
        seed = torch.ones((), device=device)  # made here, or each replay would make it anew

        def call(batch: Any, recorder: Recorder) -> tuple[Tensor, list[Tensor], StepOutput]:
            output = task(batch, found)
            objective = output.total_loss()
            if _leaves_behind(objective) - {*trainable}:
                raise NotCapturable("the loss has a gradient for tensors that the optimizer lacks")
            gradients = torch.autograd.grad(objective, trainable, seed.to(objective), allow_unused=True)
            pairs: list[tuple[Tensor, Tensor]] = [
                pair for pair in zip(trainable, gradients, strict=True) if pair[1] is not None
            ]
            reached[:] = [parameter for parameter, _ in pairs]
            return objective, _as_own_gradients(pairs, recorder), output

        program = record(call, raw, module, device).program
        function = program.function()
        if abilities(device).has_graphs:
            results = [values(line.results) for line in program.lines]
            sent = [value for line in program.lines for value in line.reads if value.on_cpu and value.shape]
            is_sent = any(value.bound is not None for value in sent)  # a copy that a graph cannot hold
            if is_sent or any(made and all(value.on_cpu for value in made) for made in results):
                raise NotCapturable("a part of it runs on the CPU")
            if sum(value.size for made in results for value in made) > _ELEMENTS_OF_A_GRAPH:
                raise NotCapturable("its tensors are too large to gain")
            inputs = [tensor.to(device) for tensor in tensors(raw)]
            with no_trace(module, device):
                function = _with_copied_output(CudaGraph(function, inputs))
        return _Replay(function, reached, threads_for(program))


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
            raise NotCapturable("it has sparse gradients")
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

    def replay(*inputs: Tensor) -> tuple[Tensor, list[Tensor], StepOutput]:
        graph(*inputs)
        return objective, gradients, copy(*results)

    return replay
