import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from torchfit._base import torch_internals
from torchfit._fast import torch_internals as fast_internals


def observed(function):
    names = []

    def observer(operator, run, args, kwargs):
        names.append(operator.name)
        return run(*args, **kwargs)

    with torch_internals.observe_operators(observer):
        return function(), names


@pytest.mark.parametrize("name", ["adam", "adamw", "sgd"])
def test_a_missing_fused_kernel_is_none(name, monkeypatch):
    assert callable(fast_internals.fused_kernel(name))
    monkeypatch.delattr(torch, f"_fused_{name}_")
    assert fast_internals.fused_kernel(name) is None


@pytest.mark.parametrize("missing", [False, True])
def test_foreach_and_its_fallback(missing, monkeypatch):
    if missing:
        for name in ("add_", "mul", "norm"):
            monkeypatch.delattr(torch, f"_foreach_{name}")
    tensors = [torch.tensor([1.0, 2.0]), torch.tensor([5.0])]
    torch_internals.foreach("add_")(tensors, [torch.ones(2), torch.ones(1)], alpha=2)
    assert [tensor.tolist() for tensor in torch_internals.foreach("mul")(tensors, 2)] == [[6, 8], [14]]
    assert [norm.item() for norm in torch_internals.foreach("norm")(tensors)] == [5, 7]


def test_step_hooks():
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(print):
            assert fast_internals.has_step_hooks(optimizer)
        assert not fast_internals.has_step_hooks(optimizer)
    del optimizer._optimizer_step_pre_hooks
    assert fast_internals.has_step_hooks(optimizer)


def test_module_hooks():
    layer = nn.Linear(1, 1)
    module = nn.Sequential(nn.Sequential(layer))
    for register in (
        layer.register_forward_pre_hook,
        layer.register_forward_hook,
        layer.register_full_backward_pre_hook,
        layer.register_full_backward_hook,
        nn.modules.module.register_module_forward_pre_hook,
        nn.modules.module.register_module_forward_hook,
        nn.modules.module.register_module_full_backward_pre_hook,
    ):
        with register(print):
            assert torch_internals.has_hooks(module)
        assert not torch_internals.has_hooks(module)
    del layer._forward_hooks
    assert torch_internals.has_hooks(module)


def test_unwrap():
    module = nn.Sequential(nn.Linear(1, 1))
    assert torch_internals.unwrap(module) is module
    assert torch_internals.unwrap(torch.compile(nn.DataParallel(module), backend="eager")) is module


def test_base_classes_and_their_fallback():
    assert isinstance(nn.LazyBatchNorm1d(), torch_internals.BATCH_NORM_BASE)
    assert not isinstance(nn.InstanceNorm1d(1), torch_internals.BATCH_NORM_BASE)
    assert isinstance(nn.InstanceNorm1d(1), torch_internals.NORM_BASE)
    assert isinstance(nn.ConvTranspose2d(1, 1, 1), torch_internals.CONV_BASE)
    assert isinstance(nn.Conv2d(1, 1, 1), torch_internals._base("_Renamed", nn.Conv1d, nn.Conv2d))


def test_observing_does_not_import_dynamo():
    script = """
import sys, torch
from torchfit._fast.batch_size import choose_batch_size
from torchfit._reading.scales import trace_scales
module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Softmax(1))
with trace_scales() as trace:
    output = module(torch.ones(3, 2))
    output.sum().backward()
with torch.no_grad():
    rows = choose_batch_size(module, module, lambda n: torch.ones(n, 2), 1, torch.device("cpu"))
print(trace.scale_of(output), rows > 1, "torch._dynamo" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["probabilities", "True", "False"]


def test_compiled_code_is_seen_and_is_compiled_afterwards():
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    compiled = torch.compile(lambda x: x.softmax(0), backend=backend, fullgraph=True)
    for count in (1, 2):
        assert "softmax" in observed(lambda: compiled(torch.ones(2)))[1]
        compiled(torch.ones(2))
        assert len(runs) == count


def test_a_higher_order_operator_keeps_its_gradients():
    layer, x = nn.Linear(3, 3), torch.ones(2, 3)
    torch.compiler.reset()
    observed(lambda: torch.cond(x.sum() > 0, lambda x: layer(x), lambda x: -layer(x), (x,)).sum().backward())
    assert layer.bias.grad.tolist() == [2, 2, 2]


def test_observers_that_overlap_in_two_threads_leave_torch_as_it_was():
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    compiled = torch.compile(lambda x: x.softmax(0), backend=backend)
    second_is_in, first_is_out = threading.Event(), threading.Event()

    def outlast_the_first():
        second_is_in.set()
        assert first_is_out.wait(60)
        return compiled(torch.ones(2))

    def start_the_second():
        second = pool.submit(observed, outlast_the_first)
        assert second_is_in.wait(60)
        return second

    with ThreadPoolExecutor(1) as pool:
        second, _ = observed(start_the_second)
        first_is_out.set()
        assert "softmax" in second.result()[1]
    assert not runs
    compiled(torch.ones(2))
    assert runs == [1]
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
