"""The update of several processes: each weighs its loss by its share of the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from torchfit._base.contracts import LossTerm, RawBatch, Step, StepOutput
from torchfit._base.shards import is_shard, shards_in_the_loss
from torchfit._base.tree import tensors
from torchfit._base.weights import saved_tensors
from torchfit._distributed.graph import Graph
from torchfit._distributed.group import processes
from torchfit._distributed.sharded import Sharded
from torchfit._distributed.state import sum_gradients
from torchfit._engine.setup import Setup
from torchfit._update.binding import parameters_of
from torchfit._update.updater import Updater

_ROWS = ""  # no term has this name
_NEEDS_BACKWARD = "A sharded module gets its gradients from `backward` alone. Call that in `train_step`."


@dataclass
class Member:
    """This process in one call, as the parts that share its steps see it."""

    counts: bool = True  # False while it runs a filler batch
    was_told_to_stop: bool = False  # any process, as of the last step's roll call


class _AroundBackward(TorchFunctionMode):
    def __init__(self, around: Callable[..., Any]) -> None:
        super().__init__()
        self.around = around

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(function, *args, **kwargs or {})
        if function is torch.autograd.grad and any(map(is_shard, tensors(args[1]))):
            raise RuntimeError(_NEEDS_BACKWARD)
        if function is not Tensor.backward and function is not torch.autograd.backward:
            return run()
        return self.around(run, tensors(args[0]), kwargs or {})


class SharedUpdater(Updater):
    """`engine` sums the gradients. With `is_divided` each process has a part of the batch, and else all."""

    def __init__(self, *arguments: Any, setup: Setup, engine: Any, member: Member, is_divided: bool) -> None:
        super().__init__(*arguments)
        self._setup, self._engine, self._member, self._is_divided = setup, engine, member, is_divided
        self._is_sharded = isinstance(engine, Sharded)
        self._factor = processes().count if self._is_sharded else 1  # FSDP2 averages
        self._is_summed = False  # whether the gradients that the next update applies are
        self._agreed: tuple[Graph, Any] | None = None  # about the next backward pass, along with the sizes
        saved, module = saved_tensors(setup.module), setup.module
        places = (name.rpartition(".") for name, _ in module.named_buffers() if name in saved)
        self.buffers = [(module.get_submodule(owner), name) for owner, _, name in places]
        # The step that the user's own code is taking.
        self._modules: Sequence[nn.Module] = ()
        self._recorded: Callable[[], StepOutput] | None = None
        self._row_share: float | None = None  # known once its gradients are summed

    def step(self, forward: Callable[..., StepOutput], *batch: Any) -> StepOutput:
        if self._hooks:
            return self._step_without_hooks(partial(forward, *batch))
        outputs, options = [], self.options

        def weighed() -> StepOutput:
            self._engine.before_forward(ends_step=options.window.batches + 1 >= options.accumulation_steps)
            outputs.append(output := forward(*batch))
            if self._member.counts and output.has_diverged(output.total_loss()):
                return output  # the tracker raises, and the others hear of it
            graph = Graph(term.value for term in output.terms.values() if term.factor)
            usage = self._engine.usage(graph, parameters_of(self.optimizer))
            shares, is_alike = self._shares(output.terms, usage)
            self._agreed = (graph, usage) if is_alike and options.accumulation_steps == 1 else None
            terms = {}
            for name, (share, whole) in shares.items():
                own = output.terms.get(name)
                terms[name] = whole if own is None else whole._replace(value=_scaled(own.value, share, graph))
            return output._replace(terms=terms)

        try:
            super().step(weighed)
        finally:
            self._engine.after_step()
        return outputs[0]

    def _shares(
        self, terms: Mapping[str, LossTerm], usage: Any
    ) -> tuple[dict[str, tuple[float, LossTerm]], bool]:
        """This process's share of each term, with the term at its whole size, and whether all used the same.

        An ordinary step has no other roll call, so the wish to stop and the learning rate go along.
        """
        group, counts, stops = processes(), self._member.counts, self._setup.state.should_stop["train"]
        sizes = {name: float(term.size) * counts for name, term in terms.items() if term.factor}
        kinds = {name: terms[name][2:] for name in sizes}
        rate = self.optimizer.param_groups[0].get("lr")
        purpose = f"a step at the learning rate {rate:.6g}" if isinstance(rate, float) else "a step"
        sums = group.roll_call(purpose, [stops, *sizes.values()], (kinds, usage))
        if is_alike := sums is not None:
            totals = dict(zip(sizes, sums[1:], strict=True))
        else:
            everyone = group.gather("the sizes of the losses", (stops, sizes, kinds))
            sums, kinds = [sum(one[0] for one in everyone)], reduce(or_, (one[2] for one in everyone))
            totals = {name: sum(one[1].get(name, 0) for one in everyone) for name in kinds}
        self._member.was_told_to_stop = bool(sums[0])
        shares = {}
        for name, (summed, factor) in kinds.items():
            if summed or not totals[name]:
                share = counts / (1 if self._is_divided else group.count)
            else:
                share = sizes.get(name, 0) / totals[name]
            shares[name] = share, LossTerm(0.0, totals[name], summed, factor)
        return shares, is_alike

    def backward(self, objective: Tensor, retain_graph: bool = False, *, ends_step: bool = True) -> None:
        scaled = objective * self._factor if self._is_sharded else objective
        run, agreed, self._agreed = partial(super().backward, scaled, retain_graph), self._agreed, None
        if ends_step or self._is_sharded:
            graph, usage = agreed or (Graph([objective]), None)
            self._summing(run, graph, [parameters_of(self.optimizer)], usage)
        else:
            run()
        self._is_summed = ends_step

    def _summing(
        self, run: Callable[[], object], graph: Graph, networks: list[list[Tensor]], usage: Any
    ) -> None:
        if usage is None:
            group, usage = processes(), self._engine.usage(graph, list(chain(*networks)))
            if group.roll_call("a backward pass", layout=usage) is None:
                usage = self._engine.joined(group.gather("the gradients in use", usage))
        self._engine.backward(run, graph, networks, usage)

    def update(self) -> None:
        if not (self._is_summed or self._is_sharded):  # the epoch has ended in the middle of an accumulation
            sum_gradients(parameters_of(self.optimizer))
        self._is_summed = False
        super().update()

    def _with_options(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def whole() -> Any:
            loss = closure()
            if self._hooks and loss is not None:
                loss = loss * (self._row_share or 0.0)
            if loss is not None:
                loss = sum(processes().gather("the loss", torch.as_tensor(loss).detach()))
            return loss

        return super()._with_options(whole)

    def _after_update(self) -> None:
        if self.buffers:
            processes().copy_tensors("the buffers", [getattr(*place) for place in self.buffers])
        super()._after_update()

    def users_step(self, step: Step, recorded: Callable[[], StepOutput], raw: RawBatch) -> StepOutput:
        """Gradients are summed in each `backward`, before the step's own clipping and optimizers."""
        self._modules, self._recorded, self._row_share = self._setup.modules()[1:], recorded, None

        def followed(raw: RawBatch) -> StepOutput:
            with _AroundBackward(self._users_backward):
                return step(raw)

        self._engine.before_forward(ends_step=True)
        try:
            return super().users_step(followed, recorded, raw)
        finally:
            self._engine.after_step()

    def _users_backward(
        self, run: Callable[[], object], roots: list[Tensor], settings: dict[str, Any]
    ) -> None:
        if not self._hooks:  # the step has called the default one
            run()
            return
        graph, held = Graph(roots), [list(module.parameters()) for module in self._modules]
        if any(map(is_shard, (*roots, *graph.leaves))):
            raise shards_in_the_loss("train_step")
        if settings.get("inputs") is not None:
            graph.leaves &= set(tensors(settings["inputs"]))
        taken = set(chain(*held))
        networks = [[one for one in parameters_of(self.optimizer) if one not in taken]]
        for network in held:  # a weight that two networks share goes with the first
            networks.append([one for one in network if one in taken])
            taken.difference_update(network)
        earlier = {parameter: parameter.grad for parameter in chain(*networks)}
        for parameter in earlier:
            parameter.grad = None
        by_rows, by_size = self._users_shares()
        scaled = [(root, by_rows * self._factor) for root in roots]
        scaled += [(value, share / by_rows) for value, share in by_size if by_rows]
        if not (by_rows and all(share for _, share in by_size)):
            graph.drop_nan()
        with ExitStack() as hooks:
            for value, factor in scaled:
                hooks.enter_context(value.register_hook(partial(torch.mul, other=factor)))
            self._summing(run, graph, networks, None)
        if self._is_sharded and (whole := [one for one in earlier if not is_shard(one)]):
            self._sum_by_hand(whole, 1 / self._factor)
        self._row_share = by_rows
        for parameter, gradient in earlier.items():
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)

    def _users_shares(self) -> tuple[float, list[tuple[Tensor, float]]]:
        """This process's share of the rows, and of each term that `compute_loss` has made."""
        assert self._recorded is not None
        rows, terms, _, _ = self._recorded()
        shares, _ = self._shares({**terms, _ROWS: LossTerm(0.0, rows)}, None)
        shared = ((term.value, shares[name][0]) for name, term in terms.items() if name in shares)
        live = [
            (value, share) for value, share in shared if isinstance(value, Tensor) and value.requires_grad
        ]
        return shares[_ROWS][0], live

    def _sum_by_hand(self, parameters: list[Tensor], factor: float) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad * factor if factor else None
        sum_gradients(parameters)

    def _before_users_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._row_share is None and not any(map(callable, (*args[1:], *kwargs.values()))):
            # No `backward` has run, so the step has set the gradients itself.
            if self._is_sharded:
                raise RuntimeError(_NEEDS_BACKWARD)
            self._row_share = self._users_shares()[0]
            self._sum_by_hand(parameters_of(optimizer), self._row_share)
        return super()._before_users_step(optimizer, args, kwargs)


def _scaled(value: Any, share: float, graph: Graph) -> Any:
    if share or not isinstance(value, Tensor) or value.isfinite():
        return value * share
    graph.drop_nan()  # this process has only padding, so its mean is NaN and adds nothing
    return value.nan_to_num(0, 0, 0)
