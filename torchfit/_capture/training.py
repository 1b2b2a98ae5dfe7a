"""The captured training step: forward, loss and backward replayed as plain tensor operations."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchfit._capture.cuda_graph import CudaGraph
from torchfit._capture.kernels import is_small
from torchfit._capture.program import NotCapturable, values
from torchfit._capture.recorder import Recorder
from torchfit._capture.recording import form_of, no_trace, record
from torchfit._contracts import Step, StepOutput
from torchfit._private import OneThread, observe_operators, without_autograd
from torchfit._tree import leaves, map_tensors, tensors

# A CUDA graph keeps its results to itself, and past this many elements it leaves little to gain.
_ELEMENTS_OF_A_GRAPH = 1 << 29


class _Replay(NamedTuple):
    function: Callable[..., Any]  # from the tensors of a batch to the objective, gradients and output
    parameters: list[Tensor]  # those that get a gradient
    threads: AbstractContextManager[Any]


class CapturedStep:
    """Stands in for `reference`, for a module that is known to be pure.

    Args:
        task: Gives a batch's loss terms.
        update: Applies the parameters' gradients. It is told if they are laid out as they were last time.
        rows: Tells whether batches of so many rows come often enough to repay a recording.
        report: Is told why a recording failed.
    """

    def __init__(
        self,
        reference: Step,
        task: Step,
        update: Callable[[bool], None],
        module: nn.Module,
        device: torch.device,
        rows: Callable[[int], bool],
        report: Callable[[str], None],
    ) -> None:
        self.reference, self.task, self.update = reference, task, update
        self.module, self.device, self.rows, self.report = module, device, rows, report
        self.replays: list[tuple[list[Any], _Replay | None]] = []
        self.nested = True
        self.latest: _Replay | None = None

    def __call__(self, raw: Any) -> StepOutput:
        items = list(leaves(raw)) if self.nested else raw
        form = form_of(items)
        for known, replay in self.replays:  # noqa: B007
            if form == known:
                break
        else:
            return self._meet(raw)
        if replay is None:
            self.latest = None
            return self.reference(raw)
        for parameter in replay.parameters:
            parameter.grad = None  # so that the new gradient takes its place, in memory and in the cache
        with replay.threads:
            with without_autograd():
                objective, gradients, output = replay.function(*[item for item in items if item is not None])
            if not output.has_diverged(objective):
                for parameter, gradient in zip(replay.parameters, gradients, strict=True):
                    parameter.grad = gradient
                self.update(replay is self.latest)
                self.latest = replay
        return output

    def _meet(self, raw: Any) -> StepOutput:
        """Record a new form of batch, if it is worth it. Nothing of the recording reaches the weights."""
        items, self.latest = list(leaves(raw)), None
        if len(self.replays) >= 4 or not all(item is None or type(item) is Tensor for item in items):
            return self.reference(raw)
        replay = None
        if self.rows(len(tensors(raw)[0])):
            with no_trace(self.module, self.device):
                self.task(raw)  # settles the outputs, and raises what the reference step would
            try:
                replay = self._record(raw)
            except Exception as obstacle:  # if it is real, the reference step will raise it
                self.report(str(obstacle).partition("\n")[0])
        self.nested = not isinstance(raw, (tuple, list)) or list(map(id, raw)) != list(map(id, items))
        self.replays.append((form_of(items), replay))
        return self(raw)

    def _record(self, raw: Any) -> _Replay:
        trainable = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        reached: list[Tensor] = []
        seed = torch.ones((), device=self.device)  # made here, or each replay would make it anew

        def call(batch: Any, recorder: Recorder) -> tuple[Tensor, list[Tensor], StepOutput]:
            output = self.task(batch)
            objective = output.total_loss()
            found = torch.autograd.grad(objective, trainable, seed.to(objective), allow_unused=True)
            pairs: list[tuple[Tensor, Tensor]] = [
                pair for pair in zip(trainable, found, strict=True) if pair[1] is not None
            ]
            reached[:] = [parameter for parameter, _ in pairs]
            return objective, _as_own_gradients(pairs, recorder), output

        program = record(call, raw, self.module, self.device).program
        function = program.function()
        if self.device.type == "cuda":
            results = [values(line.results) for line in program.lines]
            if any(made and all(value.on_cpu for value in made) for made in results):
                raise NotCapturable("a part of it runs on the CPU")
            if sum(value.size for made in results for value in made) > _ELEMENTS_OF_A_GRAPH:
                raise NotCapturable("its tensors are too large to gain")
            inputs = [tensor.to(self.device) for tensor in tensors(raw)]
            with no_trace(self.module, self.device):
                function = _with_copied_output(CudaGraph(function, inputs))
        self.module.zero_grad()
        return _Replay(function, reached, OneThread() if is_small(program) else nullcontext())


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
