"""Everything that `compile` settles about updating weights, and its saved state."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchfit import optimizers
from torchfit._base.clipping import Clipping
from torchfit._base.contracts import Logs
from torchfit._base.rates import reconcile_rate, scale_rates
from torchfit._base.shards import shard_state
from torchfit._base.tree import map_leaves, map_tensors
from torchfit._update.average import WeightAverage
from torchfit._update.binding import Binding, parameters_of, reload_state, settings_of
from torchfit._update.modes import OptimizerModes
from torchfit._update.precision import check_precision, scaler_on
from torchfit._update.schedule import (
    FitSchedule,
    Following,
    Schedule,
    checked_interval,
    one_cycle,
    schedule_object,
    undo_schedule,
)
from torchfit._update.updater import FusedUpdate, Options, Updater
from torchfit._update.warmup import Warmup
from torchfit.errors import check_count
from torchfit.optimizers._stepping import follow, rate_at


class EarlierEpochs(NamedTuple):
    """The epochs before `initial_epoch` that a schedule continues from."""

    number: int = 0
    logs: Sequence[Logs] = ()  # of the epochs that the history holds


_NO_EARLIER_EPOCHS = EarlierEpochs()


class Optimization:
    """Made by `compile`. It checks every argument at once, but builds the optimizer only on first use."""

    def __init__(
        self,
        module: nn.Module,
        loss_modules: Sequence[nn.Module],
        device: torch.device,
        *,
        optimizer: Any = None,
        learning_rate: Any = None,
        lr_schedule: Any = None,
        lr_interval: str | None = None,
        warmup: float = 0,
        precision: str = "float32",
        gradient_accumulation_steps: int | None = 1,
        global_clipnorm: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
    ) -> None:
        self._module, self._losses, device = module, nn.ModuleList(loss_modules), torch.device(device)
        owners = nn.ModuleList([module, *loss_modules])
        keras = optimizer.get_config() if isinstance(optimizer, optimizers.Optimizer) else {}
        check_precision(precision, device, owners)
        merged = partial(_merged, keras)
        steps = merged("gradient_accumulation_steps", gradient_accumulation_steps, 1)
        check_count("gradient_accumulation_steps", steps)
        momentum = merged("ema_momentum", ema_momentum, 0.99)
        overwrite_frequency = keras.get("ema_overwrite_frequency")
        if not (isinstance(momentum, numbers.Real) and 0 <= float(momentum) <= 1):
            raise ValueError(f"`ema_momentum` must be a number from 0 to 1, but is {momentum!r}.")
        check_count("ema_overwrite_frequency", overwrite_frequency)
        use_ema = merged("use_ema", use_ema, False)
        self.average = WeightAverage(owners, float(momentum), overwrite_frequency) if use_ema else None
        limits = {"global_clipnorm": global_clipnorm, "clipnorm": clipnorm, "clipvalue": clipvalue}
        clipping = Clipping.choose(**{kind: merged(kind, limit, None) for kind, limit in limits.items()})
        scaler = scaler_on(device) if precision == "mixed_float16" else None
        decay = optimizer.extra_decay if keras else 0.0
        self._options = Options(int(steps), scaler, clipping, decay, self.average, device)
        rising = Warmup(0 if warmup is None else warmup)
        self._warmup = self._options.warmup = rising if rising.setting else None
        if isinstance(optimizer, Optimizer):
            self._options.check(optimizer)

        if (followed := schedule_object(optimizer, learning_rate, lr_schedule)) is not None:
            lr_schedule, learning_rate = followed, rate_at(followed, 0)
        self._lr_schedule, self._interval = lr_schedule, checked_interval(lr_schedule, lr_interval, optimizer)
        self._scheduler = lr_schedule if isinstance(lr_schedule, LRScheduler) else None
        if self._scheduler is not None and learning_rate is not None:
            raise ValueError(
                "`learning_rate` cannot change an optimizer that already has a scheduler. "
                "Set the rate where the optimizer is built."
            )
        if followed is not None:
            self._scheduler = Following(followed)
            if isinstance(optimizer, Optimizer):  # an earlier `compile` may have left its count there
                optimizer.param_groups[0].pop("schedule", None)
        self._fitting = False
        self._first_epoch: int | None = None  # the epoch at which training under these settings began
        self._fit_schedule: FitSchedule | None = None
        self._binding = Binding(owners, optimizer, learning_rate)
        self._settings = {
            "lr_schedule": _identify(lr_schedule),
            "lr_interval": self._interval,
            "warmup": rising.setting,
            "precision": precision,
            "gradient_accumulation_steps": int(steps),
            "clipping": clipping and [clipping.kind, clipping.limit],
            "weight_decay": keras.get("weight_decay"),
            "ema": [float(momentum), overwrite_frequency] if use_ema else None,
        }

    @property
    def optimizer(self) -> Optimizer:
        return self._binding.optimizer

    def follow(self, device: torch.device) -> None:
        """Call it once the module is on `device`. The average follows as it is used."""
        options, before = self._options, self._options.device
        options.device = device
        options.window.follow_parameters()
        if device != before and options.scaler is not None:
            options.scaler = scaler_on(device, options.scaler)
        if device != before and self._binding.built is not None:
            reload_state(self.optimizer)

    def check_device(self, device: torch.device) -> None:
        check_precision(str(self._settings["precision"]), device, self._module)

    def check_unfrozen(self, optimized: Callable[[], set[Tensor]]) -> None:
        """`optimized` gives the parameters that any optimizer of the model holds."""
        self._binding.check_unfrozen(optimized)

    @property
    def has_schedule(self) -> bool:
        return self._lr_schedule is not None

    def drop_schedule(self) -> None:
        """For a trial run on a copy of the model."""
        self._lr_schedule = self._scheduler = self._warmup = self._options.warmup = None

    def skip_updates(self, updates: int) -> None:
        """Move one of Keras's schedules on, for a model that was trained elsewhere."""
        if isinstance(self._scheduler, Following):
            follow(self._scheduler.schedule, self.optimizer, updates)

    def begin_run(self, initial_epoch: int, *, has_history: bool) -> int:
        """The epoch from which the run counts, for its schedule and for a callback's patience.

        That is 0, unless the model was compiled again after some epochs, as for fine-tuning.
        """
        if self._first_epoch is None:
            self._first_epoch = initial_epoch if has_history else 0
        self._first_epoch = min(self._first_epoch, initial_epoch)
        return self._first_epoch

    @contextlib.contextmanager
    def updater(
        self,
        *,
        steps_per_epoch: int | None,
        epochs: int | None,
        fuse: Callable[[Optimizer], FusedUpdate | None],
        updater_class: Callable[..., Updater] = Updater,
        earlier: EarlierEpochs = _NO_EARLIER_EPOCHS,
        held: Iterable[Any] = (),
    ) -> Iterator[Updater]:
        """The updater of one `fit` over `epochs` epochs, or with None, of one `train_on_batch`.

        `held` is what a subclass of Model trains with. Its optimizers change mode with the compiled one.
        """
        optimizer, options = self._current_optimizer(), self._options
        if not any(parameter.requires_grad for parameter in parameters_of(optimizer)):
            raise ValueError(
                "There is nothing to train: all of the optimizer's parameters are frozen. "
                "Unfreeze some with `requires_grad_(True)`."
            )
        options.check(optimizer)
        if (
            options.scaler is not None
        ):  # a scaler starts at its first loss, but resumed gradients may need it earlier
            options.scaler.scale(torch.zeros((), device=options.device))
        if self.average is not None:
            self.average.attach()
        with contextlib.ExitStack() as cleanup:
            if isinstance(self._scheduler, Following):
                self._scheduler.optimizer = optimizer
                self.skip_updates(0)
            schedule = None if self._scheduler is None else Schedule(self._scheduler, self._interval)
            is_outermost = not self._fitting  # a callback may call `train_on_batch`
            if epochs is not None:
                self._fitting = True
                cleanup.callback(self._end_fit)
                self._span_warmup(steps_per_epoch, epochs, earlier.number)
                if self._lr_schedule is not None and schedule is None:
                    schedule = self._fit_schedule = self._spanning_schedule(steps_per_epoch, epochs, earlier)
                    schedule.skip_earlier_epochs(earlier.logs)
            if self._warmup is not None and is_outermost:
                cleanup.callback(scale_rates, optimizer, 1.0)
                self._warmup.apply(optimizer)
            modes = OptimizerModes([optimizer, *(one for one in held if isinstance(one, Optimizer))])
            updater = updater_class(optimizer, options, schedule, fuse(optimizer), modes)
            if epochs is not None:
                updater.release_weights()
            try:
                yield updater
            finally:
                updater.release_weights()

    def _span_warmup(self, steps_per_epoch: int | None, epochs: int, earlier: int) -> None:
        """A warm-up begins with each `fit` if it, or the schedule, is measured by the `fit`."""
        if (warmup := self._warmup) is None:
            return
        spans = self._lr_schedule is not None and self._scheduler is None
        warmup.delays_schedule = spans and self._interval == "step"
        if warmup.is_share or spans:
            updates = (
                self._updates_per_epoch(steps_per_epoch, "`warmup`") if earlier or warmup.is_share else 0
            )
            warmup.span((earlier + epochs) * updates, earlier * updates)
        elif steps_per_epoch is not None:
            warmup.done = max(warmup.done, earlier * self._updates_per_epoch(steps_per_epoch, "`warmup`"))

    def _spanning_schedule(
        self, steps_per_epoch: int | None, epochs: int, earlier: EarlierEpochs
    ) -> FitSchedule:
        ticks = self._updates_per_epoch(steps_per_epoch, "`lr_schedule`") if self._interval == "step" else 1
        schedule, skipped, left, warmup = (
            self._lr_schedule,
            earlier.number * ticks,
            epochs * ticks,
            self._warmup,
        )
        if (
            warmup is not None and warmup.delays_schedule and schedule == "onecycle"
        ):  # it has a rise of its own
            schedule, warmup.length = partial(one_cycle, rise=warmup.length), 0
        elif warmup is not None and warmup.delays_schedule:
            skipped, left = max(skipped - warmup.length, 0), left - max(warmup.length - skipped, 0)
        return FitSchedule(schedule, self._interval, self.optimizer, skipped + max(left, 1), skipped)

    def _updates_per_epoch(self, steps_per_epoch: int | None, asker: str) -> int:
        if steps_per_epoch is None:
            raise ValueError(
                f"{asker} spans the whole `fit`, but the data has no length. Pass `steps_per_epoch`."
            )
        return math.ceil(steps_per_epoch / self._options.accumulation_steps)

    def _end_fit(self) -> None:
        schedule, self._fit_schedule = self._fit_schedule, None
        self._fitting = False
        self._options.window.clear()
        if self._warmup is not None:
            self._warmup.end_fit()
        if schedule is not None:
            schedule.close()

    def _current_optimizer(self) -> Optimizer:
        return self.optimizer if self._fitting else self._binding.refresh()

    def describe(self) -> dict[str, Any]:
        """The settings as compiled, in plain values."""
        kind = type(self.optimizer).__name__
        groups = map_leaves(_label, self._binding.first_settings)
        rates = [group.get("lr") for group in groups]
        others = [{key: value for key, value in group.items() if key != "lr"} for group in groups]
        return {"optimizer": kind, "learning_rate": rates, "hyperparameters": others, **self._settings}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values alone. The tensors are the live ones."""
        state = {name: None if part is None else part.state_dict() for name, part in self._parts().items()}
        state["first_epoch"] = self._first_epoch
        if self._binding.parameters():
            optimizer = self._current_optimizer()
            state["kind"], state["shapes"] = type(optimizer).__name__, _shapes(optimizer)
            state["optimizer"] = optimizer.state_dict()
            state["window"] = self._options.window.state_dict(parameters_of(optimizer))
        return map_leaves(lambda leaf: leaf.item() if isinstance(leaf, np.generic) else leaf, state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load all of `state` or none of it. Outside a `fit`, the rate goes back to the schedule's peak."""
        before = self.state_dict()
        before["losses"] = copy.deepcopy(before["losses"])  # the only part that is loaded in place
        _check_fit(state, before)
        try:
            self._load(copy.deepcopy(map_tensors(Tensor.detach, state)))
        except BaseException:
            self._load(before)
            raise
        if not self._fitting and self._binding.built is not None:
            OptimizerModes([self.optimizer]).set(training=False)  # it may have been saved in train mode

    def _parts(self) -> dict[str, Any]:
        return {
            "losses": self._losses,
            "scaler": self._options.scaler,
            "average": self.average,
            "scheduler": self._scheduler,
            "schedule": self._fit_schedule,
            "warmup": self._warmup,
        }

    def _load(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            if part is not None and state.get(name) is not None:
                part.load_state_dict(state[name])
        self._first_epoch = state.get("first_epoch", 0)
        if "optimizer" not in state:
            return
        optimizer = self.optimizer
        running = [settings_of(group) for group in optimizer.param_groups]
        optimizer.load_state_dict(state["optimizer"])
        shard_state(optimizer)
        _place_settings(optimizer, running)
        self._options.window.load_state_dict(state["window"], parameters_of(optimizer))
        scale_rates(optimizer, 1.0)
        if self._fit_schedule is None and state["schedule"] is not None:
            undo_schedule(optimizer, state["schedule"]["undo"])
        elif self._fit_schedule is not None and state["schedule"] is None:
            for group, settings in zip(optimizer.param_groups, running, strict=True):
                group.update(settings)
        elif self._fit_schedule is not None:
            self._fit_schedule.stretch_over_whole_epochs(state["schedule"])
        if self._fitting and self._warmup is not None:
            self._warmup.apply(optimizer)
        reconcile_rate(optimizer)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no `fit`."""
        return vars(self) | {"_fitting": False, "_fit_schedule": None}


def _place_settings(optimizer: Optimizer, running: list[dict[str, Any]]) -> None:
    """torch moves loaded state to its parameter, but not the sums that an optimizer keeps in a group."""
    for group, before in zip(optimizer.param_groups, running, strict=True):
        for key, value in group.items():
            if isinstance(value, Tensor) and group["params"]:
                group[key] = value.to(getattr(before.get(key), "device", group["params"][0].device))


def _merged(keras: dict[str, Any], name: str, value: Any, default: Any) -> Any:
    """An argument that both `compile` and a Keras optimizer take."""
    given = [each for each in (value, keras.get(name)) if each is not None and each != default]
    if len(given) == 2 and given[0] != given[1]:
        raise ValueError(
            f"`{name}` is {given[0]!r} in `compile` but {given[1]!r} in the optimizer. Set it once."
        )
    return given[0] if given else default


def _label(value: Any) -> Any:
    """A plain value that is the same each time a script runs."""
    if isinstance(value, (Tensor, np.generic)):
        return value.tolist()
    if value is None or isinstance(value, (str, int, float)):
        return value
    return getattr(value, "__qualname__", type(value).__name__)


def _identify(schedule: Any) -> Any:
    if isinstance(schedule, LRScheduler):
        return [type(schedule).__name__, copy.deepcopy(map_leaves(_label, schedule.state_dict()))]
    return repr(schedule) if type(schedule).__module__ == optimizers.schedules.__name__ else _label(schedule)


def _shapes(optimizer: Optimizer) -> list[list[Any]]:
    groups = optimizer.param_groups
    return [[None if nn.parameter.is_lazy(p) else list(p.shape) for p in group["params"]] for group in groups]


def _check_fit(saved: dict[str, Any], own: dict[str, Any]) -> None:
    """torch loads another optimizer's state silently, and then fails or goes wrong at the next step."""
    if saved.get("kind") != own.get("kind"):
        raise ValueError(
            f"The saved optimizer is {saved.get('kind')}, but this model is compiled with {own.get('kind')}. "
            "Compile with the same one, or use `load_weights`."
        )
    theirs, ours = saved.get("shapes", []), own.get("shapes", [])
    pairs = zip(itertools.chain(*theirs), itertools.chain(*ours), strict=True)
    if [*map(len, theirs)] != [*map(len, ours)] or any(a != b and None not in (a, b) for a, b in pairs):
        raise ValueError(
            "The saved optimizer holds other parameters or groups than this one. Use the same module and "
            "`learning_rate` submodules, or `load_weights`."
        )
    arguments = {
        "scaler": 'precision="mixed_float16"',
        "average": "`use_ema`",
        "scheduler": "a torch scheduler or a schedule object",
    }
    for part, argument in arguments.items():
        if (saved[part] is None) != (own[part] is None):
            raise ValueError(
                f"The state was saved {'without' if saved[part] is None else 'with'} {argument}, unlike this "
                "model. Compile with the same settings, or use `load_weights`."
            )
