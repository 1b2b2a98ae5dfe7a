"""A GRU in eight operations for each time step, where torch's CPU kernel and autograd take about 35.

All that does not depend on the previous step is computed for the whole sequence at once. Tensors are laid
out as (time, features, rows), so that each gate of a step is one block of memory. The gates are reset,
update and new, in torch's order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def gru(inputs: Tensor, state: Tensor, weights: Any, *settings: Any) -> tuple[Tensor, Tensor] | None:
    """`torch.gru` as `nn.GRU` calls it. It leaves packed sequences, and calls without gradients, to torch."""
    if isinstance(weights, Tensor) or len(settings) != 6 or not torch.is_grad_enabled():
        return None
    has_bias, layers, dropout, is_training, is_bidirectional, is_batch_first = settings
    sequence = inputs.transpose(0, 1) if is_batch_first else inputs
    last_states: list[Tensor] = []
    count = 4 if has_bias else 2
    for layer in range(layers):
        outputs = []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            cell = len(last_states)
            own = weights[cell * count : (cell + 1) * count]
            states = _run(sequence.flip(0) if is_reversed else sequence, state[cell], own)
            last_states.append(states[-1])
            outputs.append(states.flip(0) if is_reversed else states)
        sequence = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
        if dropout and is_training and layer < layers - 1:
            sequence = F.dropout(sequence, dropout)
    return sequence.transpose(0, 1) if is_batch_first else sequence, torch.stack(last_states)


def _run(sequence: Tensor, first_state: Tensor, weights: Sequence[Tensor]) -> Tensor:
    input_weight, state_weight, *biases = weights
    input_bias, state_bias = biases or (None, state_weight.new_zeros(len(state_weight)))
    from_inputs = F.linear(sequence, input_weight, input_bias)
    return _Recurrence.apply(from_inputs, first_state, state_weight, state_bias)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, from_inputs: Tensor, first_state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        steps, (rows, width) = len(from_inputs), first_state.shape
        # `gates` comes to hold the reset gate, the update gate, and the state's share of the new gate.
        gates = from_inputs.mT.clone(memory_format=torch.contiguous_format)
        new = gates[:, 2 * width :].clone(memory_format=torch.contiguous_format)
        gates[:, 2 * width :].zero_()
        gates += bias[:, None]
        states = gates.new_empty(steps + 1, width, rows)
        states[0].copy_(first_state.T)
        state, *later_states = states
        parts = gates, gates[:, : 2 * width], *gates.chunk(3, 1), new, later_states
        for step_gates, squashed, reset, update, from_state, step_new, following in zip(*parts, strict=True):
            step_gates.addmm_(weight, state)
            squashed.sigmoid_()
            step_new.addcmul_(reset, from_state).tanh_()
            state = torch.lerp(step_new, state, update, out=following)
        ctx.save_for_backward(gates, new, states, weight)
        return states[1:].mT.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        gates, new, states, weight = ctx.saved_tensors
        (reset, update, from_state), earlier = gates.chunk(3, 1), states[:-1]
        # How each step's state changes with the sum inside each gate.
        by_new = torch.ops.aten.tanh_backward(1 - update, new)
        by_reset = torch.ops.aten.sigmoid_backward(by_new * from_state, reset)
        by_update = torch.ops.aten.sigmoid_backward(earlier - new, update)
        of_gates = torch.stack([by_reset, by_update, by_new * reset], 1)
        of_states = torch.empty_like(states)
        of_states[0].zero_()
        of_states[1:].copy_(gradients[0].mT)
        *of_earlier_states, of_state = of_states
        transposed, flat = weight.T, of_gates.flatten(1, 2)
        parts = list(zip(of_gates, flat, update, of_earlier_states, strict=True))
        for step_gates, step_flat, step_update, of_earlier in reversed(parts):
            step_gates.mul_(of_state)
            of_state = of_earlier.addcmul_(of_state, step_update).addmm_(transposed, step_flat)
        of_weight, of_bias = torch.bmm(flat, earlier.mT).sum(0), flat.sum(0).sum(1)
        torch.mul(by_new, of_states[1:], out=of_gates[:, 2])  # the inputs' share does not pass the reset gate
        return flat.mT.contiguous(), of_state.T, of_weight, of_bias
