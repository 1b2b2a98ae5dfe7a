"""The simulated device computes as the CPU does, and fails wherever a GPU would."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.device import simulated
from tests.device.support import DEVICE, IS_LIKE_CUDA, X, Y, mlp, noting_waits, only_simulated

pytestmark = only_simulated


def test_it_gives_the_cpus_bits():
    def gradient(device):
        module = mlp().to(device)
        F.cross_entropy(module(X.to(device)), Y.to(device)).backward()
        return module[0].weight.grad.cpu()

    assert gradient(DEVICE).equal(gradient("cpu"))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + X,
        lambda x: mlp()(x),
        lambda x: F.cross_entropy(x, Y),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: X[x.argmax(0)],
        lambda x: x.numpy(),
        lambda x: x.normal_(generator=torch.Generator()),
    ],
)
def test_it_refuses_to_mix_devices(mistake):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mistake(X.to(DEVICE))


@pytest.mark.parametrize(
    "wait",
    [torch.Tensor.cpu, torch.Tensor.tolist, torch.unique, lambda y: bool(y[0]), lambda y: y[y > 0], Y.to],
)
def test_it_notes_each_wait(wait):
    labels = Y.to(DEVICE)
    with noting_waits() as waits:
        wait(labels)
    assert len(waits) == 1


def test_it_has_random_numbers_of_its_own():
    before = torch.get_rng_state()
    assert not torch.rand(4, device=DEVICE).equal(torch.rand(4, device=DEVICE))
    assert torch.get_rng_state().equal(before)


@pytest.mark.skipif(not IS_LIKE_CUDA, reason="these are CUDA's")
def test_it_fails_as_cuda_and_cudnn_do():
    with pytest.raises(simulated.Killed):
        nn.Embedding(2, 2, device=DEVICE)(Y.to(DEVICE))
    with pytest.raises(simulated.Killed):
        F.cross_entropy(X.to(DEVICE), Y.to(DEVICE) + 8)
    nn.GRU(8, 2, device=DEVICE).eval()(X.to(DEVICE))[0].sum().backward()
    assert "only be called in training mode" in simulated.state.refusals.pop()
