import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from torchfit import Model

# Written once, by `trained().save`. Every later release must open it, so it is never written again.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "model_v1.pt"
X = torch.tensor([[1.0, 2.0], [3.0, -1.0]])
Y = torch.tensor([[1.0], [2.0]])


def compiled(module=None, **options):
    model = Model(module or nn.Linear(2, 1, bias=False), device="cpu")
    model.compile(loss="mse", **options)
    return model


def with_momentum():
    module = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.125, momentum=0.5)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2], gamma=0.5)
    return compiled(module, optimizer=optimizer, lr_schedule=schedule, lr_interval="epoch")


def trained():
    model = with_momentum()
    nn.init.zeros_(model.module.weight)
    model.fit(X, Y, verbose=0)
    return model


def test_a_file_of_version_1_opens_and_trains_on():
    model = with_momentum()
    model.load(VERSION_1)
    # From zero the gradient is (-7, 0). The next is (1.75, -0.875), plus half of the first.
    assert model.module.weight.tolist() == [[0.875, 0.0]]
    assert model.history.history["loss"] == [2.5]
    model.fit(X, Y, verbose=0)
    assert model.module.weight.tolist() == [[0.875 + 1.75 / 8, 0.875 / 8]]
    assert model.optimizer.param_groups[0]["lr"] == 0.0625


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_ema": True},
        {"precision": "mixed_float16"},
        {"lr_schedule": "cosine"},
        {"optimizer": "lbfgs"},
    ],
    ids=str,
)
def test_a_loaded_model_trains_on_as_the_saved_one_does(tmp_path, options):
    if options.get("optimizer") == "lbfgs":
        options = {"optimizer": lambda parameters: torch.optim.LBFGS(parameters, max_iter=2)}
    saved, loaded = compiled(**options), compiled(**options)
    history = saved.fit(X, Y, epochs=4, shuffle=False, verbose=0)
    saved.save(tmp_path / "a")
    loaded.load(tmp_path / "a")
    assert (loaded.history.history, loaded.history.epoch) == (history.history, history.epoch)
    for model in (saved, loaded):
        model.fit(X, Y, epochs=3, shuffle=False, verbose=0)
    assert loaded.module.weight.equal(saved.module.weight)


def test_torch_load_and_load_weights_read_the_file(tmp_path):
    trained().save(tmp_path / "a")
    content = torch.load(tmp_path / "a", weights_only=True)
    assert list(content) == ["format", "format_version", "weights", "optimization", "history", "readings"]
    model = Model(nn.Linear(2, 1, bias=False), device="cpu")
    model.load_weights(tmp_path / "a")
    assert model.module.weight.tolist() == content["weights"]["weight"].tolist() == [[0.875, 0.0]]


@pytest.mark.parametrize("method", ["load", "load_weights"])
def test_a_newer_version_is_refused_by_name(tmp_path, method):
    torch.save(torch.load(VERSION_1) | {"format_version": 3}, tmp_path / "a")
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        getattr(with_momentum(), method)(tmp_path / "a")


def test_another_optimizer_leaves_the_weights_as_they_were():
    model = compiled(optimizer="adam")
    before = copy.deepcopy(model.module.weight)
    with pytest.raises(ValueError, match=r"SGD.*Adam"):
        model.load(VERSION_1)
    assert model.module.weight.equal(before)
    assert model.history is None


def test_another_module_leaves_the_optimizer_as_it_was():
    model = compiled(nn.Linear(3, 1, bias=False), optimizer="sgd")
    with pytest.raises(ValueError, match=r"\[1, 2\] in the file"):
        model.load(VERSION_1)
    assert not model.optimizer.state


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_load_points_a_file_of_weights_to_load_weights(tmp_path, name):
    compiled().save_weights(tmp_path / name)
    with pytest.raises(ValueError, match="use load_weights"):
        compiled().load(tmp_path / name)


def test_a_whole_model_is_not_saved_as_safetensors(tmp_path):
    with pytest.raises(ValueError, match="Use save_weights"):
        compiled().save(tmp_path / "a.safetensors")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_save_makes_no_second_copy_of_the_weights():
    script = Path(__file__).parents[2] / "benchmarks" / "saving.py"
    command = [sys.executable, script, "--parameters", "8000000", "--repeats", "1"]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    added_megabytes = [int(row.split()[-3]) for row in rows]
    assert len(added_megabytes) == 3
    assert max(added_megabytes) < 8  # of 32 MB of weights
