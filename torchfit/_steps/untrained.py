"""Refuses weights whose gradients nothing applies: those of a held network, or of layers in a plain list."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

from torch import Tensor, nn

from torchfit._base.contracts import RawBatch, Step, StepOutput
from torchfit._checkpoint import held_networks


class UntrainedWeights:
    """Watches `weights` that no optimizer holds. Each comes with the message that refuses it.

    The user's own step may update them by hand, so there the verdict waits until the step has ended.
    """

    def __init__(self, weights: Mapping[Tensor, str], *, is_users_step: bool) -> None:
        self.weights, self.is_users_step = dict(weights), is_users_step
        self._reached: dict[Tensor, Tensor] = {}  # each weight that has got a gradient, and its value then

    def run(self, step: Step, raw: RawBatch) -> StepOutput:
        with ExitStack() as hooks:
            for weight in filter(lambda one: one.requires_grad, self.weights):
                hooks.enter_context(weight.register_post_accumulate_grad_hook(self._note))
            output = step(raw)
        self.check_before_update()
        if self._reached:
            reached, self._reached = self._reached, {}
            moved = {self.weights[one] for one, before in reached.items() if not one.equal(before)}
            for message in {self.weights[one] for one in reached} - moved:
                raise ValueError(message)
            self.weights = {one: message for one, message in self.weights.items() if message not in moved}
        return output

    def check_before_update(self) -> None:
        if self._reached and not self.is_users_step:
            raise ValueError(self.weights[self._reached.popitem()[0]])

    def _note(self, weight: Tensor) -> None:
        self._reached.setdefault(weight, weight.detach().clone())


def weights_of_networks(networks: Mapping[str, nn.Module]) -> dict[Tensor, str]:
    """The weights of the networks that a subclass of Model holds, each with its error message."""
    return {
        weight: f"`self.{name}` gets gradients, but no optimizer holds its parameters, so it would never "
        "learn. To train it, make it a part of the module, or give it an optimizer that the model holds as "
        f"an attribute. To keep it as it is, call self.{name}.requires_grad_(False)."
        for name, network in networks.items()
        for weight in network.parameters()
    }


def unregistered_weights(module: nn.Module) -> dict[Tensor, str]:
    """The weights of layers in a plain list or dict, which `module.parameters()` does not find."""
    stock = vars(nn.Module())
    return {
        weight: f"`self.{name}` of {type(part).__name__} gets gradients, but torch does not look into plain "
        "lists and dicts, so it would never be trained, moved or saved. Use nn.ModuleList or nn.ModuleDict. "
        f"To keep it as it is, call self.{name}.requires_grad_(False)."
        for part in module.modules()
        if not type(part).__module__.startswith("torch.nn.")
        for name, layer in held_networks(
            {k: v for k, v in vars(part).items() if k not in stock}, module
        ).items()
        for weight in layer.parameters()
    }
