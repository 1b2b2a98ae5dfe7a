"""Rules for the recurrent layers and their wrappers.

Every such layer arrives as an RNN with a cell. A cell's rule defines the module, and `_unrolled` calls it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, NamedTuple

from torchfit._convert.calls import LayerCall
from torchfit._convert.graph import flattened
from torchfit._convert.layers import STOCK
from torchfit._convert.operations import function_for
from torchfit._convert.rules import rule
from torchfit._convert.spatial import kernel_layout, per_axis, slid, spans
from torchfit._convert.writer import Code, Shape, Symbol, brief, spell

_GATES = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 1, 2, 3)}  # Keras's gates in torch's order


class CellModule(NamedTuple):
    module: str
    x: Symbol  # the input, after any dropout
    shape: Shape  # of a state, without the rows
    states: int


class Loop(NamedTuple):
    """What the layer needs of its cell's module."""

    takes_mask: bool = False
    is_stateful: bool = False
    both_ways: str | None = None  # "" for the forward half of one bidirectional module, or that module


def _functions(call: LayerCall, activation: str, gate: str) -> dict[str, Any]:
    """Those that differ from torch's."""
    functions = {"activation": function_for(call, activation), "gate": function_for(call, gate)}
    stock = {"activation": "torch.tanh", "gate": "torch.sigmoid"}
    return {key: Code(code) for key, code in functions.items() if code != stock[key]}


def _defined(call: LayerCall, constructor: str, loop: Loop) -> tuple[str, str]:
    """The code for the module to call, and for the one with the weights."""
    module = loop.both_ways or call.define(f"StatefulRNN({constructor})" if loop.is_stateful else constructor)
    return module, module + ".rnn" * loop.is_stateful


def _dropped(call: LayerCall, x: Symbol, rate: float) -> Symbol:
    if not rate:
        return x
    return call.like(x, f"{call.define(spell('SharedDropout', rate, dims=(1,)), '_dropout')}({x})")


@rule("SimpleRNNCell GRUCell LSTMCell", "sets", casts=())
def cell(
    call: LayerCall,
    x: Any,
    loop: Any,
    *,
    units: int,
    activation: str = "tanh",
    recurrent_activation: str = "sigmoid",
    use_bias: bool = True,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    reset_after: bool = False,
    implementation: int = 2,
) -> Any:
    loop, kind, features = loop(), call.layer.kind.removeprefix("Simple").removesuffix("Cell"), x.shape[-1]
    own = _functions(call, activation, recurrent_activation)
    # In these cases Keras draws a mask for each gate.
    by_gate = dropout if kind != "RNN" and (recurrent_dropout or implementation == 1) else 0.0
    own |= {
        key: rate
        for key, rate in [("input_dropout", by_gate), ("recurrent_dropout", recurrent_dropout)]
        if rate
    }
    own |= {"reset_after": False} if kind == "GRU" and not reset_after else {}
    bias = None if use_bias else False
    if loop.takes_mask or (own and not (kind == "RNN" and own == {"activation": "F.relu"})):
        constructor = spell(f"Stepwise{kind}", features, units, bias=bias, **own)
    else:
        settings = {
            "nonlinearity": "relu" if own else None,
            "bidirectional": loop.both_ways is not None or None,
        }
        constructor = spell(f"nn.{kind}", features, units, bias=bias, batch_first=True, **settings)
    module, owner = _defined(call, constructor, loop)
    gates, end = _GATES[kind], "_l0_reverse" if loop.both_ways else "_l0"
    width = len(gates) * units
    call.weight("kernel", (features, width), f"{owner}.weight_ih{end}", axes=(1, 0), gates=gates)
    call.weight("recurrent_kernel", (units, width), f"{owner}.weight_hh{end}", axes=(1, 0), gates=gates)
    if use_bias and reset_after:
        call.weight("bias", (2, width), f"{owner}.bias_ih{end}", f"{owner}.bias_hh{end}", gates=gates)
    elif use_bias:
        call.weight("bias", (width,), f"{owner}.bias_ih{end}", gates=gates)
        call.fix(f"{owner}.bias_hh{end}", 0.0, "Keras has one bias")
    return CellModule(module, _dropped(call, x, dropout - by_gate), (units,), 1 + (kind == "LSTM"))


@rule("ConvLSTM#DCell", "sets", casts=())
def convolutional_cell(
    call: LayerCall,
    x: Any,
    loop: Any,
    *,
    filters: int,
    kernel_size: Any,
    strides: Any = 1,
    padding: Literal["valid", "same"] = "valid",
    dilation_rate: Any = 1,
    activation: str = "tanh",
    recurrent_activation: str = "sigmoid",
    use_bias: bool = True,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
) -> Any:
    rank, channels = x.rank - 3, x.shape[-1]
    kernel, strides, dilation = (per_axis(one, rank) for one in (kernel_size, strides, dilation_rate))
    settings = {"stride": brief(strides), "dilation": brief(dilation), "bias": use_bias}
    gates = Code(spell(f"nn.Conv{rank}d", channels, 4 * filters, brief(kernel), **settings))
    own = _functions(call, activation, recurrent_activation)
    constructor = spell("ConvLSTM", gates, same=padding == "same", recurrent_dropout=recurrent_dropout, **own)
    module, owner = _defined(call, constructor, loop())
    for name, part, width in [("kernel", "input", channels), ("recurrent_kernel", "recurrent", filters)]:
        call.weight(
            name, (*kernel, width, 4 * filters), f"{owner}.{part}.weight", **kernel_layout(rank, 1, 0)
        )
    if use_bias:
        call.weight("bias", (4 * filters,), f"{owner}.input.bias")
    shape = (*slid(x.shape[2:-1], spans(kernel, dilation), strides, padding), filters)
    return CellModule(module, _dropped(call, x, dropout), shape, 2)


@rule("StackedRNNCells")
def stacked_cells(call: LayerCall) -> None:
    """`rnn` runs the cells one after another."""


def _unrolled(
    call: LayerCall,
    x: Symbol,
    mask: Symbol | None,
    initial: list[Symbol],
    gives_state: bool,
    is_stateful: bool,
) -> tuple[Symbol, list[Symbol]]:
    """The outputs of all steps, and the last states. It takes its own states from the start of `initial`."""
    takes_mask = mask is not None and (bool(initial) or gives_state or is_stateful or x.rank > 3)
    module, x, shape, count = call.run(x, lambda: Loop(takes_mask, is_stateful))
    if mask is not None and not takes_mask:
        return call.emit(f"skip_masked({module}, {x}, {mask})", (*x.shape[:2], *shape)), []
    firsts = [call.last(initial.pop(0)) for _ in range(count if initial else 0)]
    given = [call.emit(f"{one}[None]", (1, *one.shape), style="minor") for one in firsts]
    steps = call.writer.variable((*x.shape[:2], *shape))
    states = [call.writer.variable((1, x.shape[0], *shape), role=role) for role in "hc"[:count]]
    code = spell(module, x, *([tuple(given)] if given[1:] else given), mask=mask)
    if gives_state:
        call.statement(f"{steps}, {tuple(states) if states[1:] else states[0]}", code)
    else:
        call.statement(f"{steps}, _", code)
    lasts = [call.emit(f"{one}[0]", one.shape[1:], style="minor", role=one.role) for one in states]
    call.writer.known |= {f"{last}[None]": one for last, one in zip(lasts, states, strict=True)}
    return steps, lasts


def _split_state(call: LayerCall, inputs: Any, initial_state: Any) -> tuple[Symbol, list[Symbol]]:
    """Keras 2 lists the initial states among the inputs."""
    x, *states = flattened(inputs)
    return call.last(x), states or [one for one in flattened(initial_state) if one is not None]


def _channels(call: LayerCall, x: Symbol, source: int, target: int) -> Symbol:
    return call.emit(f"{call.last(x)}.movedim({source}, {target})", style="minor").but(mask=x.mask)


def _passed_on(call: LayerCall, mask: Symbol | None) -> Symbol | None:
    # Since Keras 3.16 a mask ends at a recurrent layer or a wrapper.
    return mask if call.version < (3, 16) else None


@rule("RNN", "sets", casts=STOCK)
def rnn(
    call: LayerCall,
    inputs: Any,
    initial_state: Any = None,
    *,
    return_sequences: bool = False,
    return_state: bool = False,
    go_backwards: bool = False,
    stateful: bool = False,
    zero_output_for_mask: bool = False,
    data_format: Literal["channels_last", "channels_first"] = "channels_last",
) -> Any:
    x, initial = _split_state(call, inputs, initial_state)
    # Keras 3 does not hand the input's mask to a call that has other tensors.
    given_mask, mask = x.mask, None if initial and call.version >= (3,) and not call.names_mask else x.mask
    if mask is not None and mask.rank > 2:
        mask = call.emit(f"{mask}.flatten(2).any(2)", mask.shape[:2], "bool")
    if data_format == "channels_first":
        x, *initial = (_channels(call, one, 2 if one is x else 1, -1) for one in [x, *initial])
    if go_backwards:
        x = call.like(x, f"{x}.flip(1)", "minor")
        mask = mask and call.emit(f"{mask}.flip(1)", mask.shape, "bool", style="minor")
    [own], states = call.layer.children, []
    for number, one in enumerate(cells := own.children or [own]):
        x, last = _unrolled(
            call.part(one, f"_{number}" * bool(cells[1:])), x, mask, initial, return_state, stateful
        )
        states += last
    if mask is not None and zero_output_for_mask:
        x = call.like(x, f"{x} * {mask}[:, :{', None' * (x.rank - 2)}]")
    if return_sequences:
        x = x.but(mask=_passed_on(call, given_mask))
    else:
        x = call.emit(f"{x}[:, -1]", (x.shape[0], *x.shape[2:]), style="minor")
    if data_format == "channels_first":
        x, states = (
            _channels(call, x, -1, 1 + return_sequences),
            [_channels(call, one, -1, 1) for one in states],
        )
    return [x, *states] if return_state else x


def _is_one_module(call: LayerCall, x: Symbol) -> bool:
    """Whether a bidirectional module of torch's can do the work of both directions."""
    ahead, back = call.layer.children
    [first], [second] = ahead.children, back.children
    own = ("dropout", "recurrent_dropout", "return_state", "stateful", "activity_regularizer", "go_backwards")
    options = [
        {k: v for k, v in one.options.items() if k != "name" and "initializer" not in k}
        for one in (first, second)
    ]
    stock = {"activation": "tanh", "recurrent_activation": "sigmoid"}
    return (
        x.mask is None
        and first.kind == second.kind in ("SimpleRNNCell", "GRUCell", "LSTMCell")
        and options[0] == options[1]
        and not any((ahead.options | first.options).get(key) for key in own)
        and all(first.options.get(key, value) == value for key, value in stock.items())
        and bool(first.kind != "GRUCell" or first.options.get("reset_after"))
    )


@rule("Bidirectional", "sets", casts=STOCK)
def bidirectional(
    call: LayerCall,
    inputs: Any,
    initial_state: Any = None,
    *,
    merge_mode: Literal["concat", "sum", "mul", "ave", None] = "concat",
) -> Any:
    x, initial = _split_state(call, inputs, initial_state)
    ahead, back = call.layer.children
    has_steps, half = bool(ahead.options.get("return_sequences")), len(initial) // 2
    mask, states = _passed_on(call, x.mask) if has_steps else None, []
    if not (initial or call.is_shared) and _is_one_module(call, x):
        module, _, (units,), _ = call.part(ahead.children[0]).run(x, lambda: Loop(both_ways=""))
        call.part(back.children[0]).run(x, lambda: Loop(both_ways=module))
        call.statement(f"{(steps := call.writer.variable((*x.shape[:2], 2 * units)))}, _", f"{module}({x})")
        if has_steps and merge_mode == "concat":
            return steps
        shape = (*x.shape[: 1 + has_steps], units)
        ends = ("...", "...") if has_steps else (":, -1", ":, 0")
        cuts = (f"[{ends[0]}, :{units}]", f"[{ends[1]}, {units}:]")
        a, b = (call.emit(f"{steps}{cut}", shape, style="minor") for cut in cuts)
    else:
        (a, *states), (b, *more) = (
            flattened(call.part(one, suffix).run(x, initial_state=given, zero_output_for_mask=has_steps))
            for one, suffix, given in [
                (ahead, "_forward", initial[:half]),
                (back, "_backward", initial[half:]),
            ]
        )
        b, states = call.like(b, f"{b}.flip(1)", "minor") if has_steps else b, states + more
    if merge_mode == "concat":
        outputs = [call.emit(f"torch.cat([{a}, {b}], dim=-1)", (*a.shape[:-1], a.shape[-1] + b.shape[-1]))]
    else:
        codes = {"sum": f"{a} + {b}", "mul": f"{a} * {b}", "ave": f"({a} + {b}) / 2"}
        outputs = [call.like(a, codes[merge_mode])] if merge_mode else [a, b]
    outputs = [one.but(mask=mask) for one in outputs] + states
    return outputs if outputs[1:] else outputs[0]


@rule("TimeDistributed", "sets", casts=())
def time_distributed(call: LayerCall, x: Symbol) -> Symbol:
    [layer] = call.layer.children
    inner, mask = replace(call, layer=layer, is_stepwise=True), _passed_on(call, x.mask)
    if call.version >= (3,) and any(
        one.kind == "BatchNormalization" and one.is_trainable for one in layer.walk()
    ):
        call.found.note(
            f"BatchNorm in {call.layer} trains on all steps together, where Keras 3 takes each alone."
        )
    if layer.kind in ("Dense", "Activation") and not inner.penalises_output:
        return inner.run(x).but(mask=mask)
    x = call.last(x)
    rows = call.emit(f"{x}.shape[:2]", (), "size", role="steps")
    flat = call.emit(f"{x}.flatten(0, 1)", (None, *x.shape[2:]), x.dtype, style="minor")
    if x.mask is not None and x.mask.rank > 2:
        flat = flat.but(mask=call.emit(f"{x.mask}.flatten(0, 1)", (None, *x.mask.shape[2:]), "bool"))
    earlier, y = len(call.writer.activities), call.last(inner.run(flat))
    if call.version >= (3, 14):  # each step adds its own mean over the rows
        call.writer.activities[earlier:] = [
            call.emit(f"{one} * {rows}[1]", (), role="activity") for one in call.writer.activities[earlier:]
        ]
    return call.emit(f"{y}.unflatten(0, {rows})", (*x.shape[:2], *y.shape[1:]), y.dtype).but(mask=mask)
