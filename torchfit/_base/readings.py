"""What a model knows about the meaning of its outputs. The plan shows it, and files keep it."""

from __future__ import annotations

from typing import Any, NamedTuple

from torchfit._base.output_format import Scale, Task


class Reading(NamedTuple):
    """The meaning of one output, in plain values."""

    task: Task | None
    loss_scale: Scale | None  # what the user's loss was seen to take
    axis: int | None
    units: int  # along the class axis
    findings: dict[str, str]  # each conclusion with its evidence, in words
    rank: int = 0  # its place among the module's outputs


class Readings:
    """The latest reading of each output, by name. An evaluation never replaces one made in training."""

    def __init__(self) -> None:
        self.by_output: dict[str, Reading] = {}
        self._trained: set[str] = set()  # the outputs that were read in training under the present `compile`

    def earlier(self, name: str, *, training: bool) -> Reading | None:
        """Training may give the weights a new meaning, so it ignores readings from before its `compile`."""
        return self.by_output.get(name) if name in self._trained or not training else None

    def note(self, name: str, reading: Reading, *, training: bool) -> None:
        if training and not self._trained:
            self.by_output.clear()
        if training:
            self._trained.add(name)
        if training or name not in self._trained:
            self.by_output[name] = reading

    def begin_anew(self) -> None:
        """For a new `compile`."""
        self._trained.clear()

    def state_dict(self) -> dict[str, Any]:
        return {name: reading._asdict() for name, reading in self.by_output.items()}

    def load_state_dict(self, state: dict[str, Any], *, continues_training: bool = True) -> None:
        if state:
            self.by_output = {name: Reading(**fields) for name, fields in state.items()}
            self._trained = set(state) if continues_training else self._trained & set(state)

    def lines(self) -> list[str]:
        lines = []
        for name, reading in self.by_output.items():
            lines.append(f"output {name!r}:" if name else "output:")
            lines += [f"  {subject:<18} {finding}" for subject, finding in reading.findings.items()]
        return lines
