"""The sum of the gradients when each process holds all weights. DistributedDataParallel carries it.

DDP wraps a holder of the parameters, and is called just before the backward pass that ends a step. So the
module stays the user's own, and earlier passes, as in accumulation, send nothing.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from torchfit._base.torch_internals import foreach, write_count
from torchfit._distributed import transport
from torchfit._distributed.graph import Graph
from torchfit._distributed.group import processes
from torchfit._distributed.state import sum_gradients

_FROZEN, _IDLE, _USED = range(3)
_MOST_WRAPPERS = 4  # a GAN needs one for each network, and one for both


class Usage(NamedTuple):
    """What one backward pass does with some parameters."""

    marks: bytes
    obstacle: str | None = None


class _Holder(nn.ParameterList):
    def __call__(self) -> None:  # type: ignore[override]
        """DDP only has to be told that a backward pass follows."""

    forward = __call__


def _sum_bucket(finished: list[bool], bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's own hook would average. Each loss has been weighed by its share already."""
    flat, group = bucket.buffer(), processes().host_group
    finished[0] = bucket.is_last()
    if finished[0] and not bucket.index() and transport.is_small(flat):  # nothing is left to overlap with
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(transport.sum_in_rounds(flat, group, tag=1))
        return done
    work = dist.all_reduce(flat, group=group if flat.is_cpu else None, async_op=True)
    return work.get_future().then(lambda summed: summed.value()[0])


def _deliver_zeros(parameters: Sequence[Tensor]) -> None:
    """DDP waits for a gradient of each parameter."""
    if parameters:
        torch.autograd.backward(parameters, [one.new_zeros(()).expand_as(one) for one in parameters])


class Replicated:
    """`report` is told why DDP does not carry the gradients, or None."""

    def __init__(self, modules: Iterable[nn.Module], report: Callable[[str | None], object]) -> None:
        parts = nn.ModuleList(modules).modules()
        self.users = [part for part in parts if isinstance(part, DistributedDataParallel)]
        self.report, self._finished = report, [False]
        self._wrappers: dict[tuple[int, ...], DistributedDataParallel] = {}

    def before_forward(self, *, ends_step: bool) -> None:
        """The user's own DDP gets ready in its `forward`, where it may talk to the others."""
        for wrapper in self.users:
            wrapper.require_backward_grad_sync = ends_step  # as `no_sync` sets it
            wrapper.require_forward_param_sync = False  # the buffers are copied after each update
        if self.users:
            processes().roll_call("a forward pass")

    def after_step(self) -> None:
        for wrapper in self.users:
            wrapper.require_backward_grad_sync, wrapper.require_forward_param_sync = True, False

    def usage(self, graph: Graph, parameters: Sequence[Tensor]) -> Usage:
        leaves = graph.leaves
        marks = (
            _USED if one in leaves or one.grad is not None else _IDLE if one.requires_grad else _FROZEN
            for one in parameters
        )
        return Usage(bytes(marks), graph.obstacle())

    def joined(self, everyone: list[Usage]) -> Usage:
        obstacle = next((one.obstacle for one in everyone if one.obstacle), None)
        columns = list(zip(*(one.marks for one in everyone), strict=True))
        if any(min(marks) == _FROZEN < max(marks) for marks in columns):
            obstacle = "the processes have frozen different weights"
        return Usage(bytes(map(max, columns)), obstacle)

    def backward(
        self, run: Callable[[], object], graph: Graph, networks: Sequence[Sequence[Tensor]], usage: Usage
    ) -> None:
        """Call `run`, and sum the gradients. `usage` is that of all processes, for `networks` in a row."""
        marks, carried, idle = iter(usage.marks), [], []
        for network in networks:
            marked = list(zip(network, marks, strict=False))
            if any(mark == _USED for _, mark in marked):
                carried += [one for one, mark in marked if mark != _FROZEN]
                idle += [one for one, mark in marked if mark == _IDLE]
        if self.users:
            self._with_users_wrappers(run, graph, carried, idle)
            return
        obstacle = usage.obstacle
        wrapper = obstacle or self._wrappers.get(tuple(map(id, carried))) or self._wrapped(carried)
        if isinstance(wrapper, str):
            obstacle = wrapper
            run()
        else:
            self._finished[0] = False
            wrapper()
            _deliver_all(run, graph, carried)
            for parameter in idle:
                parameter.grad = None
            if not self._finished[0]:  # a weight that was cast or moved has lost DDP's hook
                self._wrappers.clear()
                obstacle = "a weight has moved"
        self.report(obstacle)
        if obstacle:
            sum_gradients([one for network in networks for one in network])

    def _wrapped(self, parameters: list[Tensor]) -> DistributedDataParallel | str:
        if not parameters or not all(isinstance(one, nn.Parameter) for one in parameters):
            return "the optimizer holds a tensor that is no nn.Parameter"
        devices = frozenset(one.device for one in parameters)
        is_on_host = all(one.is_cpu for one in parameters)
        if not (is_on_host or (len(devices) == 1 and processes().is_direct(devices))):
            return "the gradients lie on several devices, or must go through the host"
        group = processes().host_group if is_on_host else None
        wrapper = DistributedDataParallel(_Holder(parameters), init_sync=False, process_group=group)
        wrapper.register_comm_hook(self._finished, _sum_bucket)
        # DDP lays its buckets out in the order of its first pass, and the layout decides how sums round.
        # So that a resumed run gets the same bits, that pass is a blank one, in a fixed order.
        gradients = [one.grad for one in parameters]
        wrapper()
        for parameter in reversed(parameters):
            parameter.grad = None
            _deliver_zeros([parameter])
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        if len(self._wrappers) == _MOST_WRAPPERS:
            del self._wrappers[next(iter(self._wrappers))]
        self._wrappers[tuple(map(id, parameters))] = wrapper
        return wrapper

    def _with_users_wrappers(
        self, run: Callable[[], object], graph: Graph, carried: list[Tensor], idle: list[Tensor]
    ) -> None:
        """They average what they hold. All other gradients are summed by hand."""
        used, averaged = set(carried) - set(idle), set()
        awaited: list[Tensor] = []
        for wrapper in self.users:
            held = [one for one in wrapper.parameters() if one.requires_grad]
            if wrapper.require_forward_param_sync and not used.isdisjoint(held):  # its `forward` has run
                wrapper.require_forward_param_sync = False
                averaged.update(held)
                awaited += [] if wrapper.find_unused_parameters or wrapper.static_graph else held
        _deliver_all(run, graph, [] if graph.obstacle() else awaited)
        for parameter in idle if not graph.obstacle() else ():
            parameter.grad = None
        if gradients := [one.grad for one in averaged if one.grad is not None]:
            foreach("mul_")(gradients, processes().count)
        if rest := [one for one in carried if one not in averaged]:
            sum_gradients(rest)
        self.report(None)


def _deliver_all(run: Callable[[], object], graph: Graph, parameters: list[Tensor]) -> None:
    """Call `run`, and see that DDP gets each gradient, so that no process is left waiting for it."""
    reached = [one for one in parameters if one in graph.leaves]
    if len(reached) < len(parameters):
        _deliver_zeros([one for one in parameters if one not in graph.leaves])
    before: list[Any] = [None if one.grad is None else write_count(one.grad) for one in reached]
    try:
        run()
    except Exception as error:
        after = (None if one.grad is None else write_count(one.grad) for one in reached)
        missing = [one for one, was, now in zip(reached, before, after, strict=True) if was == now]
        # The others wait for these gradients, or for this process's part of a BatchNorm, which is not known.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(processes().announce, error)
            with processes().connected():
                _deliver_zeros(missing)
        raise
