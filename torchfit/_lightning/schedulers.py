"""Reads what `configure_optimizers` returns, and ticks its schedulers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchfit._base.rates import reconcile_rate
from torchfit.errors import unknown_name


class Config(NamedTuple):
    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: Any = None
    strict: bool = True
    name: str | None = None
    reduce_on_plateau: bool = False


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]


def read_configuration(returned: Any) -> tuple[Optimizer, list[Config]]:
    """The optimizer and its schedulers, from any of Lightning's forms."""
    items, schedulers, monitor = _listed(returned), [], None
    if len(items) == 2 and isinstance(items[0], list):
        items, schedulers = items[0], _listed(items[1])
    if len(items) > 1:
        raise ValueError(
            f"`configure_optimizers` returns {len(items)} items, but torchfit does not run several "
            "optimizers. Use one with several parameter groups, or override Model's `train_step`."
        )
    optimizer = items[0] if items else None
    if isinstance(optimizer, Mapping):
        schedulers, monitor = _listed(optimizer.get("lr_scheduler")), optimizer.get("monitor")
        optimizer = optimizer.get("optimizer")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"`configure_optimizers` must return a torch optimizer, but returned {returned!r}.")
    return optimizer, [_config(one, monitor) for one in schedulers]


def _config(given: Any, monitor: str | None) -> Config:
    options = {"monitor": monitor, **(given if isinstance(given, Mapping) else {"scheduler": given})}
    for key in options.keys() - set(Config._fields):
        raise unknown_name("key of a scheduler in `configure_optimizers`:", key, Config._fields)
    config = Config(**options)
    if config.interval not in ("step", "epoch"):
        raise unknown_name("`interval` in `configure_optimizers`:", config.interval, ("step", "epoch"))
    watches = config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau)
    if watches and (config.monitor is None or config.interval == "step"):
        raise ValueError(
            'In `configure_optimizers`, ReduceLROnPlateau needs a "monitor" and the interval "epoch".'
        )
    return config._replace(reduce_on_plateau=watches)


class Schedulers(LRScheduler):
    """All of them as one scheduler, which `Optimization` saves, and ticks after each update."""

    def __init__(self, optimizer: Optimizer, configs: list[Config]) -> None:
        self.optimizer, self.configs = optimizer, configs
        self.updates = 0

    def step(self, epoch: int | None = None) -> None:
        self.updates += 1
        for config in self._due("step", self.updates):
            config.scheduler.step()

    def end_epoch(self, epoch: int, logs: Mapping[str, Any] | None) -> None:
        """With `logs`, tick the schedulers that watch a logged value. Without, tick the others."""
        reconcile_rate(self.optimizer)
        for config in self._due("epoch", epoch + 1):
            if not config.reduce_on_plateau and logs is None:
                config.scheduler.step()
            elif config.reduce_on_plateau and logs is not None:
                if config.monitor in logs:
                    config.scheduler.step(logs[config.monitor])
                elif config.strict:
                    raise unknown_name('"monitor" in `configure_optimizers`:', config.monitor, logs)
        reconcile_rate(self.optimizer)

    def _due(self, interval: str, count: int) -> list[Config]:
        return [one for one in self.configs if one.interval == interval and count % one.frequency == 0]

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "each": [one.scheduler.state_dict() for one in self.configs]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.updates = state_dict["updates"]
        for config, state in zip(self.configs, state_dict["each"], strict=True):
            config.scheduler.load_state_dict(state)
