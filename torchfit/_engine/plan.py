"""`model.plan`: the record of how the outputs are read, and of which fast paths were taken."""

from __future__ import annotations

from typing import NamedTuple

from torchfit._base.readings import Readings


class Choice(NamedTuple):
    used: bool
    detail: str


class Plan:
    """How each output is read and on what evidence, and which fast paths the latest calls took and why."""

    def __init__(self) -> None:
        self.readings = Readings()
        self.calls: dict[str, dict[str, Choice]] = {}

    def __repr__(self) -> str:
        lines = self.readings.lines()
        for call, choices in self.calls.items():
            lines.append(f"{call}:")
            for path, (used, detail) in choices.items():
                lines.append(f"  {path:<18} {'yes' if used else 'no'}{f' ({detail})' if detail else ''}")
        return "\n".join(lines) or "No plan yet: each call of fit, evaluate or predict makes its own."
