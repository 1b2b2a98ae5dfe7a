"""Watches a call of the user's code, to find out whether a recording may stand in for it.

A call is *pure* if it changes no Python state, writes to no stored tensor, and reads no hidden input such as
the clock. A pure call takes the same path again for as long as the state that it can reach stays the same,
unless it branches on a tensor's values, which the recorder refuses.

Three observers see the call. Python's profiler hook sees each function that runs, and has the `Guard` note
what that function can reach. A function mode sees what is done with tensors in Python. An observer of
operators sees each write. Draws from torch's generator and the running statistics of normalisation layers do
not count as effects, since a replay has them too, and whoever watches undoes them.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from torchfit._base.torch_internals import Operator, is_compiled, observe_operators
from torchfit._base.tree import tensors
from torchfit._base.undo import moving_statistics
from torchfit._fast.code_facts import WRITING_METHODS
from torchfit._fast.guard import Guard
from torchfit._fast.program import Refusal
from torchfit._fast.trusted import is_harmless, is_observable, is_torch_plumbing, is_trusted_torch_code

_CALL_OF_A_MODULE = nn.Module.__call__.__code__
_SIZES = frozenset({"size", "shape", "len", "numel", "nelement", "stride", "nbytes"})
_FROM_LISTS = ("tensor", "as_tensor", "new_tensor", "new", "asarray")
# torchfit calls these for its own work, so a watched call never begins in them.
_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "torch", "torchfit"})
_CALLERS_OF_LOSSES = ("torchfit.losses", "torchfit._steps.supervised")
# The user's `compute_loss` may call these. They run the module and the losses, which are watched anew.
_METHODS_OF_MODEL = ("__call__", "compute_loss")
# Python runs these by itself, and they keep nothing but caches.
_BOOKKEEPING = ("abc", "typing", "warnings")


def cannot_watch(module: nn.Module) -> str | None:
    """Why no call can be watched now, or None. A breakpoint must be hit at every step, and only there."""
    tracer, monitoring = sys.gettrace(), getattr(sys, "monitoring", None)
    is_coverage = str(getattr(tracer, "__module__", type(tracer).__module__)).startswith("coverage")
    is_debugged = (tracer and not is_coverage) or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID))
    if is_debugged or sys.getprofile():
        return "a debugger or a profiler is running"
    return "it is compiled" if is_compiled(module) else None


class Watch(TorchFunctionMode):
    """Watches calls of `module` and of the `functions`, such as losses. `guard` keeps what they can reach.

    `model` is the Model whose `compute_loss` is among the functions.
    `obstacle` says why a watched call was not pure. It stays None for as long as all of them were.
    """

    def __init__(self, module: nn.Module, *functions: Any, model: object = None) -> None:
        super().__init__()
        self.module, self.model, self.obstacle = module, model, cannot_watch(module)
        self._is_trial = self._slices = self._is_paused = self._is_collecting = False
        self._outermost: FrameType | None = None  # the running call of the module or of a function
        self._skipped: FrameType | None = None  # a running call that is not looked into
        self._waiting: dict[FrameType, FrameType] = {}  # outermost calls, by the method of Model they are in
        self._judged: set[FrameType] = set()  # the running calls of code other than torch's
        self._writable: set[StorageWeakRef] = set()
        self.guard = Guard()
        for root in (module, *functions):
            self._judge(self.guard.note, root, "the module" if root is module else "the loss")

    @property
    def reads_sizes(self) -> bool:
        """Whether the code may take another path for another batch size. torch hides `x[:9]` on 5 rows."""
        return self._slices or not _SIZES.isdisjoint(self.guard.names)

    @contextmanager
    def real_call(self, inputs: Any = ()) -> Iterator[None]:
        """Watch the block without disturbing it. If it was not pure, its effects have happened once.

        The call may write to the tensors in `inputs`, and to any that it makes itself.
        """
        with ExitStack() as watching:
            if self.obstacle is None:
                self._writable = set()
                self._judge(self._allow_writes, [*moving_statistics(self.module), *tensors(inputs)])
                self._outermost = self._skipped = None
                watching.enter_context(observe_operators(self._see_operator))
                watching.enter_context(self)
                watching.enter_context(self._ignoring_collections())
                watching.callback(self._judged.clear)
                watching.callback(self._waiting.clear)
                watching.callback(sys.setprofile, None)
                sys.setprofile(self._see_python)
            yield
        if self.obstacle is None and not self.guard.holds():
            self.obstacle = f"it changes `{next(iter(self.guard.changed_names()), 'its state')}`"

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Watch a call that the plain loop would not make. Raises `Refusal` unless it is pure.

        It is stopped before any effect that could not be undone, and changes of Python state are undone.
        """
        if self.obstacle is not None:
            raise Refusal(self.obstacle)
        self._is_trial = True
        try:
            with self.real_call():
                yield
        finally:
            self._is_trial = False
            self.guard.undo_own_changes()
        if self.obstacle is not None:
            raise Refusal(self.obstacle)

    def _judge(self, check: Callable[..., None], *arguments: Any) -> None:
        """Run a check, and keep the first obstacle. Only a trial is stopped by it."""
        if self.obstacle is not None or self._is_paused or self._is_collecting:
            return
        self._is_paused = True  # the check itself handles tensors
        try:
            check(*arguments)
        except Refusal as refusal:
            self.obstacle = str(refusal)
        except Exception as error:  # the reference path is always a safe answer
            self.obstacle = f"it could not be watched ({error!r})"
        finally:
            self._is_paused = False
        if self.obstacle is not None and self._is_trial:
            raise Refusal(self.obstacle)

    @contextmanager
    def _ignoring_collections(self) -> Iterator[None]:
        """What the garbage collector calls may run at any moment, and is no part of the call."""

        def note(edge: str, phase: str, details: Any) -> None:
            if phase == edge and sys.getprofile() == self._see_python:  # or else another thread is collecting
                self._is_collecting = phase == "start"

        first, last = partial(note, "start"), partial(note, "stop")
        gc.callbacks.insert(0, first)
        gc.callbacks.append(last)
        try:
            yield
        finally:
            gc.callbacks.remove(first)
            gc.callbacks.remove(last)

    def _see_python(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._skipped is not None:
            if frame is self._skipped and event == "return":
                self._skipped = None
        elif event == "call":
            if self._outermost is not None and self._is_method_of_model(frame):
                self._waiting[frame], self._outermost = self._outermost, None
            elif self._outermost is not None or self._begins_watched_call(frame):
                self._judge(self._check_function, frame)
        elif event == "return":
            if frame in self._judged:
                self._judged.remove(frame)
                if frame.f_code in self.guard.cached_code:
                    self._judge(self.guard.note, argument, frame.f_code.co_name)
            if frame is self._outermost or frame in self._waiting:
                self._outermost = self._waiting.pop(frame, None)
        elif event == "c_call" and frame in self._judged:
            self._judge(_check_builtin, argument)
            self.guard.may_write |= argument.__name__ in WRITING_METHODS

    def _is_method_of_model(self, frame: FrameType) -> bool:
        """Another Model's do not count, since nothing here knows its module or its losses."""
        is_method = frame.f_code.co_name in _METHODS_OF_MODEL and _home_of(frame) == "torchfit.model"
        return is_method and frame.f_locals["self"] is self.model

    def _begins_watched_call(self, frame: FrameType) -> bool:
        """Whether torchfit's own code is calling the user's here."""
        if frame.f_code is _CALL_OF_A_MODULE:
            begins = self.guard.has_met(frame.f_locals["self"])
        else:
            # A decorator from a library may stand in front of the user's loss.
            is_loss = frame.f_back is not None and _home_of(frame.f_back).startswith(_CALLERS_OF_LOSSES)
            others = ("torch", "torchfit") if is_loss else _LIBRARIES
            begins = self.guard.knows(frame.f_code) and _package_of(frame) not in others
        self._outermost = frame if begins else None
        return begins

    def _check_function(self, frame: FrameType) -> None:
        """Decide how a function that starts to run is watched: judged, only followed, skipped or refused."""
        code, package = frame.f_code, _package_of(frame)
        home, name = _home_of(frame), code.co_name
        # Since Python 3.14, `inspect.signature` has annotationlib work out the type hints.
        if home == "annotationlib" or (package == "torch" and is_torch_plumbing(home, name)):
            self._skipped = frame
        elif home in _BOOKKEEPING or name == "_handle_fromlist" or is_trusted_torch_code(home, name):
            return
        elif home.startswith("torchfit._"):
            # Our own hooks and observers. A function mode passes the call on, so it is followed.
            self._skipped = None if name == "__torch_function__" else frame
        elif self._is_helper_of_torch(frame) or _is_interruption(frame):
            self._skipped = frame
        elif package in ("torch", "importlib", "torchfit") and not home.startswith("torchfit.losses"):
            raise Refusal(f"it calls {home}.{name}")
        elif package in _LIBRARIES or self.guard.knows(code):
            self.guard.enter(frame)
            self._judged.add(frame)
        else:
            raise Refusal(f"it reaches {name} in a way that cannot be followed")

    def _is_helper_of_torch(self, frame: FrameType) -> bool:
        """Whether trusted code of torch's calls a library for its own work, and not a layer or a hook."""
        caller, code = frame.f_back, frame.f_code
        if caller is None or _package_of(caller) != "torch" or _package_of(frame) not in _LIBRARIES:
            return False
        is_backward_hook = _home_of(frame) == "torch.utils.hooks"
        return not (code.co_name in ("forward", "__call__") or is_backward_hook or self.guard.knows(code))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._outermost is not None and self._skipped is None:
            self._judge(self._check_tensor_use, function, args, kwargs or {})
        return function(*args, **(kwargs or {}))

    def _check_tensor_use(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__
        is_functional = getattr(function, "__module__", "") in ("torch.nn.functional", "torch.functional")
        if not (is_functional or is_observable(name.partition(".")[0])):
            raise Refusal(f"it uses a tensor's {name}")
        # torch reads the tensors in a list without any operator, and a recording would keep their values.
        listed = [*args, *kwargs.values()] if name in _FROM_LISTS else []
        if name in ("__getitem__", "__setitem__"):
            index = args[1] if type(args[1]) is tuple else (args[1],)
            listed = [*index, *args[2:]]
            self._slices |= any(type(one) is slice and one.stop is not None for one in index)
        if any(isinstance(one, (list, tuple)) and tensors(one) for one in listed):
            raise Refusal("it reads the values of a list of tensors")

    def _see_operator(
        self, operator: Operator, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._outermost is not None:
            if self._is_trial and self.obstacle is not None:  # a bare `except` has swallowed the refusal
                raise Refusal(self.obstacle)
            self._judge(self._check_operator, operator, operator.bind(args, kwargs))
        result = run(*args, **kwargs)
        self._judge(self._note_made, operator, result, (args, kwargs))
        return result

    def _check_operator(self, operator: Operator, given: dict[str, Any]) -> None:
        is_foreign = "::" in operator.name and not operator.name.startswith("mkldnn::")
        if is_foreign or given.get("generator") is not None:
            raise Refusal(f"it uses {operator.name}, which has code or a random generator of its own")
        is_random = "nondeterministic_seeded" in operator.tags
        if is_random and any(frame.f_code in self.guard.cached_code for frame in self._judged):
            raise Refusal("it fills a cache with random numbers")
        written = list(operator.writes)
        if "inplace_view" in operator.tags:
            written.append("self")
        if "batch_norm" in operator.name and given.get("training"):  # torch does not declare these writes
            written += ["running_mean", "running_var"]
        if any(
            _memory_of(one) not in self._writable for one in tensors([given.get(name) for name in written])
        ):
            raise Refusal(f"it changes a stored tensor ({operator.name})")

    def _allow_writes(self, writable: list[Tensor]) -> None:
        self._writable.update(map(_memory_of, writable))

    def _note_made(self, operator: Operator, result: Any, arguments: Any) -> None:
        made = set(map(_memory_of, tensors(result))) - self._writable
        if made and operator.name != "lift_fresh":  # which hands on the result of `torch.tensor([...])`
            made -= set(map(_memory_of, tensors(arguments)))
        self._writable |= made


def _home_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _package_of(frame: FrameType) -> str:
    return _home_of(frame).partition(".")[0]


def _is_interruption(frame: FrameType) -> bool:
    """Whether Python itself has started this function, because an object has died or a signal has come."""
    return frame.f_code.co_name == "__del__" or any(
        argument is frame.f_back or (issubclass(type(argument), weakref.ref) and argument() is None)
        for argument in frame.f_locals.values()
    )


def _memory_of(tensor: Tensor) -> StorageWeakRef:
    if tensor.layout is not torch.strided:
        raise Refusal("it uses sparse tensors")
    return StorageWeakRef(tensor.untyped_storage())


def _check_builtin(function: Any) -> None:
    if not is_harmless(function):
        raise Refusal(f"it calls {function.__name__}")
