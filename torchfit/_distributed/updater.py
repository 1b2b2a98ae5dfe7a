"""The update of several processes: each adds its share of the global batch's gradient.

DistributedDataParallel cannot do this. It wants one backward pass for each call of its own `forward`, over
the parameters that trained when it was built, whereas accumulation runs one for each loss term into
gradients that it keeps aside, a `train_step` calls the bare module, and callbacks unfreeze layers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from torchfit._base.contracts import LossTerm, RawBatch, Step, StepOutput
from torchfit._base.weights import saved_tensors
from torchfit._distributed.group import processes
from torchfit._distributed.state import sum_gradients
from torchfit._engine.setup import Setup
from torchfit._update.binding import parameters_of
from torchfit._update.updater import Updater

_ROWS = ""  # no term has this name


class _AroundBackward(TorchFunctionMode):
    def __init__(self, around: Callable[[], Any]) -> None:
        super().__init__()
        self.around = around

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.backward and function is not torch.autograd.backward:
            return function(*args, **kwargs or {})
        with self.around():
            return function(*args, **kwargs or {})


class SharedUpdater(Updater):
    """With `is_sharded` each process has a part of the batch. Otherwise each has all of it."""

    def __init__(self, *arguments: Any, setup: Setup, is_sharded: bool) -> None:
        super().__init__(*arguments)
        self._counts = True
        self._setup, self._is_sharded, module = setup, is_sharded, setup.module
        saved = saved_tensors(module)
        places = (name.rpartition(".") for name, _ in module.named_buffers() if name in saved)
        self._buffers = [(module.get_submodule(owner), name) for owner, _, name in places]
        # The step that the user's own code is taking.
        self._modules: Sequence[nn.Module] = ()
        self._recorded: Callable[[], StepOutput] | None = None
        self._row_share: float | None = None  # known once its gradients are summed

    def step(self, forward: Callable[..., StepOutput], *batch: Any) -> StepOutput:
        if self._hooks:
            return self._step_without_hooks(partial(forward, *batch))
        outputs = []

        def weighed() -> StepOutput:
            outputs.append(output := forward(*batch))
            terms = {}
            for name, (share, whole) in self._shares(output.terms).items():
                own = output.terms.get(name)
                terms[name] = whole if own is None else whole._replace(value=_scaled(own.value, share))
            return output._replace(terms=terms)

        super().step(weighed)
        return outputs[0]

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """For rows that a process runs only to stay in step."""
        self._counts = False
        try:
            yield
        finally:
            self._counts = True

    def _shares(self, terms: Mapping[str, LossTerm]) -> dict[str, tuple[float, LossTerm]]:
        """For each term: this process's share of it, and the term with the size of the whole batch."""
        group, trained = processes(), {name: term for name, term in terms.items() if term.factor}
        own = {name: (float(term.size) * self._counts, *term[2:]) for name, term in trained.items()}
        everyone = group.gather("the sizes of the losses", own)
        shares = {}
        for name, (_, summed, factor) in reduce(or_, everyone).items():
            total = sum(sizes[name][0] for sizes in everyone if name in sizes)
            if summed or not total:
                share = self._counts / (1 if self._is_sharded else group.count)
            else:
                share = own[name][0] / total if name in own else 0.0
            shares[name] = share, LossTerm(0.0, total, summed, factor)
        return shares

    def update(self) -> None:
        sum_gradients(parameters_of(self.optimizer))
        super().update()

    def _with_options(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def whole() -> Any:
            loss = closure()
            if not self._hooks:
                sum_gradients(parameters_of(self.optimizer))
            elif loss is not None:
                loss = loss * (self._row_share or 0.0)
            if loss is not None:
                loss = sum(processes().gather("the loss", torch.as_tensor(loss).detach()))
            return loss

        return super()._with_options(whole)

    def _after_update(self) -> None:
        if self._buffers:
            processes().copy_tensors("the buffers", [getattr(*place) for place in self._buffers])
        super()._after_update()

    def users_step(self, step: Step, recorded: Callable[[], StepOutput], raw: RawBatch) -> StepOutput:
        """Gradients are summed as each `backward` ends, before the step's own clipping and optimizers."""
        self._modules, self._recorded, self._row_share = self._setup.modules()[1:], recorded, None

        def followed(raw: RawBatch) -> StepOutput:
            with _AroundBackward(self._users_backward):
                return step(raw)

        return super().users_step(followed, recorded, raw)

    @contextmanager
    def _users_backward(self) -> Iterator[None]:
        if not self._hooks:  # the step has called the default one
            yield
            return
        held = [parameter for module in self._modules for parameter in module.parameters()]
        earlier = {parameter: parameter.grad for parameter in (*held, *parameters_of(self.optimizer))}
        for parameter in earlier:
            parameter.grad = None
        with ExitStack() as hooks:
            by_rows, by_size = self._users_shares()
            for value, share in by_size if by_rows else ():
                hooks.enter_context(value.register_hook(lambda grad, ratio=share / by_rows: grad * ratio))
            yield
        self._sum_by_rows(list(earlier), by_rows)
        for parameter, gradient in earlier.items():
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)

    def _users_shares(self) -> tuple[float, list[tuple[Tensor, float]]]:
        """This process's share of the rows, and of each term that `compute_loss` has made."""
        assert self._recorded is not None
        rows, terms, _, _ = self._recorded()
        shares = self._shares({**terms, _ROWS: LossTerm(0.0, rows)})
        shared = ((term.value, shares[name][0]) for name, term in terms.items() if name in shares)
        live = [
            (value, share) for value, share in shared if isinstance(value, Tensor) and value.requires_grad
        ]
        return shares[_ROWS][0], live

    def _sum_by_rows(self, parameters: list[Tensor], share: float) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad * share if share else None
        sum_gradients(parameters)
        self._row_share = share

    def _before_users_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._row_share is None and not any(map(callable, (*args[1:], *kwargs.values()))):
            # No `backward` has run, so the step has set the gradients itself.
            self._sum_by_rows(parameters_of(optimizer), self._users_shares()[0])
        return super()._before_users_step(optimizer, args, kwargs)


def _scaled(value: Any, share: float) -> Any:
    if share or not isinstance(value, Tensor) or value.isfinite():
        return value * share
    return value.new_zeros(
        (), requires_grad=True
    )  # this process has only padding, so its mean is NaN and adds nothing
