"""What each device can do, and how tensors get there and back. No other file tests a device's name."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from torchfit._base.tree import map_tensors, tensors
from torchfit._base.turns import ProcessWide

_Tree = TypeVar("_Tree")
HOST = torch.device("cpu")
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class Abilities(NamedTuple):
    """The defaults serve an accelerator that is not listed below, such as XPU."""

    fused_dtypes: tuple[torch.dtype, ...] = ()  # of the weights that the fused optimizers take
    uploads_without_waiting: bool = True  # whether a tensor may be freed as soon as its copy is queued
    reads_offsets: bool = True  # whether its kernels are right on a view that begins inside its memory
    has_pinned_memory: bool = False
    has_graphs: bool = False
    has_bfloat16: Callable[[], bool] = lambda: True  # asked while the device is the current one
    collectives: str | None = None  # the backend that carries its tensors between processes
    # Whether the paths that only accelerators take, graphs and data kept there, have passed on a real one.
    is_proven: bool = False


ABILITIES = {
    "cpu": Abilities(fused_dtypes=(torch.float32, torch.float64)),
    "cuda": Abilities(
        fused_dtypes=(torch.float32, torch.float64, torch.float16, torch.bfloat16),
        has_pinned_memory=True,
        has_graphs=True,
        has_bfloat16=lambda: torch.cuda.is_bf16_supported(including_emulation=False),
        collectives="nccl",
    ),
    "mps": Abilities(
        fused_dtypes=(torch.float32, torch.float16, torch.bfloat16),
        uploads_without_waiting=False,
        reads_offsets=False,  # BatchNorm and pooling are reported to misread such channels-last images
        has_bfloat16=lambda: torch.backends.mps.is_macos_or_newer(14, 0),
    ),
}
_UNLISTED = Abilities()


def abilities(device: torch.device) -> Abilities:
    return ABILITIES.get(device.type, _UNLISTED)


def accelerator() -> torch.device | None:
    """This machine's kind of accelerator, if it has one."""
    return torch.accelerator.current_accelerator(check_available=True)


def is_host(device: torch.device) -> bool:
    return device == HOST or device.type == "cpu"


def current(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the one that torch's functions for its kind act on."""
    select = getattr(
        torch.get_device_module(device), "device", None
    )  # MPS has a single device, and no such function
    return nullcontext() if select is None else select(device)


@cache
def has_float64(device: torch.device) -> bool:
    """Apple's GPUs and some of Intel's lack float64, and only trying tells."""
    try:
        return is_host(device) or torch.ones((), dtype=torch.float64, device=device) is not None
    except (TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return False


def has_bfloat16(device: torch.device) -> bool:
    with current(device):
        return abilities(device).has_bfloat16()


def widest_float(tensor: Tensor) -> torch.dtype:
    """float64, unless the tensor's device lacks it."""
    return torch.float64 if tensor.is_cpu or has_float64(tensor.device) else torch.float32


def free_bytes(device: torch.device) -> int:
    return torch.get_device_module(device).mem_get_info(device)[0]


def is_out_of_memory(error: BaseException) -> bool:
    """MPS, cuDNN and cuBLAS say so in a plain RuntimeError."""
    signs = ("out of memory", "_STATUS_ALLOC_FAILED", "Invalid buffer size")
    is_plain = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_plain or isinstance(error, torch.OutOfMemoryError)


def is_device_mismatch(error: BaseException) -> bool:
    """Whether torch has refused an operation for mixing the host's tensors with an accelerator's."""
    signs = (
        "same device",
        "different devices",
        "FloatTensor) and weight type",
        "has not been allocated on MPS",
        "but expected on",
    )
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


@cache
def hardware_id(device: torch.device) -> str:
    """Identifies a GPU. Two processes may know the same one by different indices."""
    return str(torch.get_device_module(device).get_device_properties(device).uuid)


def random_state_of(device: torch.device) -> Tensor | None:
    """The state of the device's own generator. The host has only torch's default one."""
    return None if is_host(device) else torch.get_device_module(device).get_rng_state(device)


def set_random_state_of(device: torch.device, state: Tensor | None) -> None:
    if state is not None:
        torch.get_device_module(device).set_rng_state(state, device)


def seed_alone(device: torch.device, seed: int) -> None:
    """Seed the host and `device`. `torch.manual_seed` would also seed every other device."""
    torch.default_generator.manual_seed(seed)
    if not is_host(device):
        with current(device):
            torch.get_device_module(device).manual_seed(seed)


def send(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor` on `device`, in the nearest dtype that it has. An upload does not wait where that is safe."""
    if is_host(device):
        return tensor.to(device, dtype)
    dtype = dtype or tensor.dtype
    if tensor.dtype in _NARROWER and not has_float64(device):
        tensor = tensor.to(_NARROWER[tensor.dtype])
    if dtype in _NARROWER and not has_float64(device):
        dtype = _NARROWER[dtype]
    return tensor.to(device, dtype, non_blocking=abilities(device).uploads_without_waiting)


def fetch(tree: _Tree) -> _Tree:
    """`tree` with its tensors on the host. Each download stalls, so tensors of one dtype travel together."""
    alike: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors(tree):
        if not tensor.is_cpu:
            alike[tensor.device, tensor.dtype].append(tensor)
    fetched = {}
    for group in alike.values():
        flat = torch.cat([tensor.detach().reshape(-1) for tensor in group]).cpu()
        for tensor, part in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
            fetched[id(tensor)] = part.view(tensor.shape)
    return map_tensors(lambda tensor: fetched.get(id(tensor), tensor), tree) if fetched else tree


def devices_of(module: nn.Module) -> list[torch.device]:
    return list(dict.fromkeys(one.device for one in itertools.chain(module.parameters(), module.buffers())))


def choose_device(
    module: nn.Module, asked: str | int | torch.device | None, own: torch.device | None
) -> torch.device:
    """The device as tensors report it, with its index. `own` is the GPU that torchrun gave this process."""
    # A script written for one process says "cuda" or `.cuda()`. Under torchrun that means its own GPU.
    if asked is not None:
        return _usable(own if own is not None and str(asked) == own.type else asked)
    found = devices_of(module)
    if not all(map(is_host, found)) and (own is None or len(found) > 1):
        return found[0]
    default = _usable(own or accelerator() or HOST)
    return HOST if too_wide_for(default, module) else default


def _usable(device: str | int | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"`device` is {device!r}, which this machine cannot use: {error}") from None


def torchmetrics_in(module: nn.Module) -> dict[str, Any]:
    """These keep their state outside the parameters and buffers, but move it with them."""
    return {name: part for name, part in module.named_modules() if hasattr(type(part), "add_state")}


def too_wide_for(device: torch.device, module: nn.Module) -> dict[str, Tensor]:
    """The module's tensors in double precision, if `device` lacks that."""
    if has_float64(device):
        return {}
    states = [
        (name, one) for name, part in torchmetrics_in(module).items() for one in tensors(part.metric_state)
    ]
    named = [*module.named_parameters(), *module.named_buffers(), *states]
    return {name: one for name, one in named if one.dtype in _NARROWER}


def place(module: nn.Module, device: torch.device, *, may_round: bool = False) -> None:
    """Move what is not on `device`. With `may_round`, float64 becomes float32 if the device lacks it."""
    if {*devices_of(module), *(part.device for part in torchmetrics_in(module).values())} <= {device}:
        return
    for name, tensor in too_wide_for(device, module).items():
        if not may_round:
            raise ValueError(
                f"{name!r} of {type(module).__name__} is {tensor.dtype}, which {device} lacks. Call "
                '`.float()` on the module, or pass device="cpu".'
            )
        tensor.data = tensor.data.to(_NARROWER[tensor.dtype])
    module.to(device)


@ProcessWide
@contextmanager
def tensorfloat32() -> Iterator[None]:
    """In the block, float32 matrix products may round their inputs to 10 bits on GPUs that gain by it."""
    products = torch.backends.cuda.matmul
    with ExitStack() as undo:
        if products.fp32_precision != "tf32":
            # torch has an old and a new name for it, and raises if they disagree. The old one sets both.
            undo.callback(setattr, products, "fp32_precision", products.fp32_precision)
            undo.callback(setattr, products, "allow_tf32", False)
            products.allow_tf32 = True
        yield
