"""An accelerator called "sim", made of host memory and the CPU's kernels, that is as strict as a GPU.

`install` registers it with torch for the rest of the process. Its tensors are plain `torch.Tensor`s with real
values. It refuses operations that mix devices, has a generator of its own, dies of an index out of range, and
notes each time that the host would wait. It has no sparse tensors, and never runs ahead.
"""

import contextlib
import functools
import importlib
import traceback
import types
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils import backend_registration

from torchfit._base import devices
from torchfit._base.tree import tensors
from torchfit._fast import watch

aten = torch.ops.aten
HOST = torch.device("cpu")
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
_CPU_KERNELS = torch.DispatchKeySet(torch.DispatchKey.CPU)

# Operators that only describe memory anew.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
# Operators whose result, or its size, the host needs before it can go on.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"}
_WAITING_PREFIXES = ("_unique", "unique_")
# Operators that a GPU runs as one kernel, or that have no general form for a new device.
_SINGLE_KERNELS = ("_foreach_", "_fused_", "_amp_", "convolution", "native_layer_norm", "native_group_norm")
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_TAKE_HOST_SCALARS = {"fill", "masked_fill", "index_fill", "where", "floor_divide"} | {
    "eq", "ne", "lt", "le", "gt", "ge",
}  # fmt: skip
_LOOKUPS = ("index_select", "_embedding_bag", "nll_loss", "gather", "scatter")


class Killed(BaseException):
    """A device-side assertion, which no `except Exception` may swallow: a CUDA process never recovers."""


@dataclass
class State:
    like: str = ""  # "cuda" or "mps", once it is installed
    has_float64: bool = True
    largest_bytes: float = float("inf")  # a larger result runs out of memory
    waits: list[str] | None = None  # where the host has waited, while a test counts
    launches: int = 0
    capturing: list | None = None  # the kernels of the graph that is being captured
    # Errors of backward passes, for the end of the test. Raising one there would abort the process.
    refusals: list[str] = field(default_factory=list)
    generator: torch.Generator = field(default_factory=torch.Generator)


state = State()
_libraries = {}  # torch forgets a library's kernels once it is collected


@contextlib.contextmanager
def noting_waits():
    state.waits = waits = []
    try:
        yield waits
    finally:
        state.waits = None


class _Graph:
    """As in a CUDA graph, a replay runs the captured kernels on the memory and numbers that they had then."""

    def capture_begin(self, capture_error_mode):
        self.kernels = state.capturing = []

    def capture_end(self):
        state.capturing = None

    def replay(self):
        state.launches += 1
        for kernel, captured in self.kernels:
            for place, value in zip(tensors(captured), tensors(kernel()), strict=True):
                if place is not value:
                    place.copy_(value)


def _launch(kernel):
    result = kernel()
    if state.capturing is not None:
        state.capturing.append((kernel, result))
    return result


def _wait(reason):
    if state.capturing is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing ({reason})")
    if state.waits is not None:
        ours = [one for one in traceback.extract_stack() if "torchfit" in one.filename.split("/")[-3:]]
        state.waits.append(f"{reason} at {ours[-1].filename}:{ours[-1].lineno}" if ours else reason)


def _device():
    return torch.device("sim", 0)


def _laid_out(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, tensor, storage, *layout)


def _as_device_storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _device(), memory.nbytes())
    storage.host_memory = memory
    return storage


def _on_device(alias):
    if not state.has_float64 and alias.dtype in (torch.float64, torch.complex128):
        raise TypeError("This device has no float64.")
    if alias.nbytes > state.largest_bytes:
        raise (torch.OutOfMemoryError if state.like == "cuda" else RuntimeError)("sim: out of memory")
    blank = torch._C._acc.create_empty_tensor((0,), alias.dtype)
    return _laid_out(blank, _as_device_storage(alias.untyped_storage()), alias)


def _host_alias(tensor):
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    memory = getattr(storage, "host_memory", None)
    if memory is None:  # made in C++, as for pickling
        memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), HOST, storage.nbytes())
    return _laid_out(torch.empty(0, dtype=tensor.dtype, device=HOST), memory, tensor)


def _mapped(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)(_mapped(function, item) for item in value)
    return function(value)


class Kernel:
    """Runs the CPU's kernel on aliases of its arguments, after the checks that CUDA makes."""

    def __init__(self, operator):
        self.operator, self.name = operator, operator.__name__.partition(".")[0]
        arguments = list(enumerate(operator._schema.arguments))
        self.outputs = [(n, one.name) for n, one in arguments if one.alias_info and one.alias_info.is_write]
        # Python gets a number where the dispatcher had wrapped one in a tensor.
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self.name)
        self.to_wrap = [] if takes_numbers else [n for n, one in arguments if str(one.type) == "Tensor"]
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self.waits = self.name in _WAITING or self.name.startswith(_WAITING_PREFIXES)
        self.takes_host_scalars = (
            torch.Tag.pointwise in operator.tags
            or self.name.rstrip("_") in _TAKE_HOST_SCALARS
            or self.name.startswith(("_foreach", "bitwise", "__"))
        )

    def __call__(self, *args, **kwargs):
        args, aliases, from_host, written = list(args), {}, [], []

        def lower(value):
            if isinstance(value, torch.Generator):
                raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
            if not isinstance(value, Tensor):
                return HOST if isinstance(value, torch.device) else value
            if value.is_cpu:
                from_host.append(value)
                return value
            if id(value) not in aliases:
                aliases[id(value)] = value, _host_alias(value)
            return aliases[id(value)][1]

        def lift(value):
            if not isinstance(value, Tensor):
                return value
            given = [original for original, alias in aliases.values() if alias is value]
            return given[0] if given else _on_device(value)

        for position in self.to_wrap:
            if position < len(args) and isinstance(args[position], (int, float)):
                args[position] = torch.tensor(args[position], device=HOST)
        lowered = _mapped(lower, args), {key: _mapped(lower, value) for key, value in kwargs.items()}
        for position, key in self.outputs:
            _mapped(written.append, args[position] if position < len(args) else kwargs.get(key))
        self._check_devices(args, from_host, written)
        if self.waits:
            _wait(self.name)
        state.launches += not self.name.startswith(("empty", "resize", "_local_scalar"))
        result = _launch(functools.partial(self._run, *lowered))
        for tensor in written:
            if id(tensor) in aliases:
                self._follow_resize(*aliases[id(tensor)])
        return _mapped(lift, result)

    def _check_devices(self, args, from_host, written):
        if self.name in _INDEXING:
            if args[0].is_cpu:
                raise RuntimeError(
                    "indices should be either on cpu or on the same device as the tensor (cpu)"
                )
            indices = [index for index in args[1] if index is not None]
            fills = self.name != "index" and args[2].numel() == 1
            if any(index.is_cpu or (index.dtype is torch.bool and not fills) for index in indices):
                _wait(f"{self.name} by a mask or by the host's indices")
            from_host = [one for one in from_host if one.ndim and all(one is not index for index in indices)]
        elif self.takes_host_scalars:
            from_host = [one for one in from_host if one.ndim or any(one is other for other in written)]
        if from_host and not self.name.startswith("_ctc_loss"):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.name} got sim and cpu"
            )

    def _run(self, args, kwargs):
        if self.is_random:
            with torch.random.fork_rng(devices=[], device_type="sim"):
                torch.set_rng_state(state.generator.get_state())
                result = self.operator(*args, **kwargs)
                state.generator.set_state(torch.get_rng_state())
            return result
        try:
            return self.operator(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            is_index = any(sign in str(error) for sign in ("out of range", "out of bounds", "valid range"))
            if state.like == "cuda" and is_index and self.name.startswith(_LOOKUPS):
                raise Killed(f"device-side assert in {self.name}: {error}") from None
            raise

    @staticmethod
    def _follow_resize(tensor, alias):
        storage, memory = tensor.untyped_storage(), alias.untyped_storage()
        if (storage.data_ptr(), storage.nbytes()) != (memory.data_ptr(), memory.nbytes()):
            _laid_out(tensor, _as_device_storage(memory), alias)
        elif (tensor.shape, tensor.stride()) != (alias.shape, alias.stride()):
            _laid_out(tensor, storage, alias)


def _copy_from(source, target, non_blocking=False):
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=target.dtype, device=HOST)
    if target.is_cpu:
        _wait("download")
    elif not source.is_cpu:
        state.launches += 1
    elif not non_blocking or state.capturing is not None:
        _wait("upload")
    elif state.like == "mps":
        raise Killed("MPS would read this upload's source later, when it may be gone")
    _launch(functools.partial(_host_alias(target).copy_, _host_alias(source)))
    return target


def _set(tensor, source=None, *layout):
    if source is None:
        return _laid_out(tensor, _as_device_storage(torch.UntypedStorage(0)), torch.empty(0))
    if isinstance(source, Tensor):
        return _laid_out(tensor, source.untyped_storage(), source)
    layout = layout or (0, (source.nbytes() // tensor.element_size(),), (1,))
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, tensor, source, *layout)


def _lstm_cell(from_input, from_state, cell, *biases):
    gates = sum((bias for bias in biases if bias is not None), from_input + from_state)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(from_input, from_state, hidden, input_bias=None, state_bias=None):
    if input_bias is not None:
        from_input, from_state = from_input + input_bias, from_state + state_bias
    inputs, states = from_input.chunk(3, 1), from_state.chunk(3, 1)
    reset, keep = (inputs[0] + states[0]).sigmoid(), (inputs[1] + states[1]).sigmoid()
    candidate = (inputs[2] + reset * states[2]).tanh()
    return candidate + keep * (hidden - candidate), hidden.new_empty(0)


def _as_cudnn(operator, *args):
    """A recurrent layer that has no backward pass in eval mode."""

    def refuse(gradient):
        state.refusals.append("cudnn RNN backward can only be called in training mode")

    steps, *states = operator.decompose(*args)
    # For a new device, torch 2.11 gives an LSTM's states an axis too many.
    outputs = steps, *(one.view_as(given) for one, given in zip(states, tensors(args[1]), strict=True))
    is_training = args[[one.name for one in operator._schema.arguments].index("train")]
    for output in outputs:
        if output.requires_grad and not is_training:
            output.register_hook(refuse)
    return outputs


def _autocast(operator, *args):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        return operator(*(one.to(dtype) if isinstance(one, Tensor) else one for one in args))


def _unsafe_to_autocast(*args):
    raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast.")


def _backend_module():
    module = backend_registration._DummyBackendModule()
    module.manual_seed = module.manual_seed_all = state.generator.manual_seed
    module.get_rng_state = lambda device=None: state.generator.get_state()
    module.set_rng_state = lambda saved, device=None: state.generator.set_state(saved)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.mem_get_info = lambda device=None: (8 << 30, 8 << 30)
    module.synchronize = module.empty_cache = module.set_device = lambda device=None: None
    stream = types.SimpleNamespace(
        wait_stream=lambda other: None
    )  # each kernel is done when its call returns
    module.Stream = module.current_stream = lambda device: stream
    module.stream, module.CUDAGraph = contextlib.nullcontext, _Graph
    return module


def _register_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, rest = qualified.partition("::")
        if space not in ("aten", "torchvision") or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        name, _, overload = rest.partition(".")
        if has_kernel(qualified, "CPU") or name.startswith(_SINGLE_KERNELS) or name == "_copy_from":
            operator = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
            special = {"_copy_from": _copy_from, "set_": _set}.get(name)
            if name in _VIEWS:
                special = functools.partial(operator.redispatch, _CPU_KERNELS)
            _libraries[space].impl(operator, special or Kernel(operator), "PrivateUse1")
    library = _libraries["aten"]
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # so that `module.to` keeps its Parameter objects
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    for name in ("linear", "matmul", "conv1d", "conv2d"):
        library.impl(name, functools.partial(_autocast, getattr(aten, name).default), "AutocastPrivateUse1")
    library.impl("binary_cross_entropy", _unsafe_to_autocast, "AutocastPrivateUse1")
    if state.like == "cuda":
        for operator in (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input):
            library.impl(operator, functools.partial(_as_cudnn, operator), "AutogradPrivateUse1")


def _with_float64(function):
    """For code of torch's that avoids float64 only on a device whose name is "mps"."""

    def lenient(*args):
        state.has_float64 = True
        try:
            return function(*args)
        finally:
            state.has_float64 = False

    return lenient


def install(like):
    """Make "sim" this process's accelerator. Like "mps", it has no float64, and each upload waits."""
    state.like, state.has_float64 = like, like != "mps"
    backend_registration._setup_privateuseone_for_python_backend("sim", _backend_module())
    torch.autograd.set_multithreading_enabled(False)
    importlib.import_module("torchvision")  # which declares its operators
    _libraries.update({space: torch.library.Library(space, "IMPL") for space in ("aten", "torchvision", "_")})
    _register_kernels()
    _libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    # A backend in Python has no allocator, which these three would call.
    stock_clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: (
        _as_device_storage(self.host_memory.clone()) if self.device == _device() else stock_clone(self)
    )
    Tensor.pin_memory = lambda self, device=None: self.clone()
    torch.serialization.register_package(
        1, lambda _: None, lambda memory, tag: _as_device_storage(memory) if tag.startswith("sim") else None
    )

    # A real device's kernels are not written in Python, so a watched call does not see them.
    stock_check = watch._is_interruption
    watch._is_interruption = lambda frame: frame.f_globals is globals() or stock_check(frame)

    if like == "mps":
        torch.amp.GradScaler.unscale_ = _with_float64(torch.amp.GradScaler.unscale_)

    devices.ABILITIES["sim"] = devices.ABILITIES[like]._replace(has_bfloat16=lambda: True, collectives=None)
