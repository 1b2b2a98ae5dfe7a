"""The generated files, the command line, the comparison with Keras, and layers that the user supplies."""

import ast
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from tests.convert.support import assert_predicts_alike, chain, convert, keras, layers, normal
from torchfit._convert import command
from torchfit._convert.files import ConversionError

pytestmark = pytest.mark.usefixtures("listed_in_process")


def unet():
    start = keras.Input((None, None, 3))
    skip = layers.Conv2D(4, 3, padding="same", activation="relu", name="down")(start)
    x = layers.BatchNormalization(name="norm")(layers.MaxPooling2D()(skip))
    x = layers.Conv2DTranspose(4, 3, 2, "same", name="up")(x)
    return keras.Model(
        start, layers.Conv2D(2, 1, activation="softmax", name="head")(layers.Concatenate()([x, skip]))
    )


def test_the_code_reads_as_if_written_by_hand():
    assert (
        convert(unet()).source.partition("\n\n")[2]
        == '''\
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    """Takes x of shape (N, ?, ?, 3)."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4, eps=0.001, momentum=0.01)
        self.up = nn.ConvTranspose2d(4, 4, 3, stride=2)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        x = F.relu(self.down(x.permute(0, 3, 1, 2)))
        y = F.max_pool2d(x, 2)
        y = self.norm(y)
        y = self.up(y)[:, :, :-1, :-1]
        x = torch.cat([y, x], dim=1)
        x = F.softmax(self.head(x), dim=1)
        return x.permute(0, 2, 3, 1)
'''
    )


def test_the_command_writes_two_files_that_need_only_torch(tmp_path):
    theirs, x = (
        chain((5, 3), layers.Masking(), layers.GRU(4, reset_after=False), layers.Dense(2)),
        normal(2, 5, 3),
    )
    theirs.save(tmp_path / "m.h5")
    subprocess.run(
        [sys.executable, "-m", "torchfit", "convert", tmp_path / "m.h5", tmp_path / "a" / "b"], check=True
    )
    code, weights = sorted((tmp_path / "a" / "b").iterdir())
    assert (code.name, weights.name) == ("model.py", "weights.pt")
    imports = [
        node
        for node in ast.walk(ast.parse(code.read_text()))
        if isinstance(node, (ast.Import, ast.ImportFrom))
    ]
    packages = {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in imports}
    assert packages - sys.stdlib_module_names == {"torch"}
    net = runpy.run_path(str(code))["Net"]()
    net.load_state_dict(torch.load(weights))
    np.testing.assert_allclose(net.eval()(torch.tensor(x)).detach(), theirs.predict(x, verbose=0), atol=1e-6)


def test_the_command_overwrites_nothing_and_leaves_nothing_when_it_fails(tmp_path, monkeypatch):
    def run(*arguments):
        command.main(["convert", *arguments])

    def full_disk(state, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.chdir(tmp_path)
    chain((2,), layers.Dense(1)).save("m.keras")
    chain((2,), layers.Lambda(lambda x: x)).save("lambda.keras")
    chain((2,), layers.Dense(1)).save("m.h5")
    run("m.h5", "out", "--verify")
    (tmp_path / "out" / "model.py").unlink()
    (tmp_path / "out" / "weights.pt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match="is not overwritten"):
        run("m.keras", "out")
    with pytest.raises(SystemExit, match="Python code"):
        run("lambda.keras", "new/out")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="first layer that differs"):  # noqa: PT012
        patch.setattr(layers.Dense, "call", lambda self, x: x[:, :1] + 5)
        run("m.keras", "new/out", "--verify")
    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(SystemExit, match="No space"):
        run("m.keras", "new/out")
    assert sorted(tmp_path.rglob("*")) == before
    assert (tmp_path / "out" / "weights.pt").read_text() == "mine"


class Affine(layers.Layer):
    def __init__(self, power, **options):
        super().__init__(**options)
        self.power = power

    def build(self, shape):
        self.scale, self.shift = (
            self.add_weight(shape[-1:], "normal", name=name) for name in ("scale", "shift")
        )

    def call(self, x):
        return x**self.power * self.scale + self.shift

    def get_config(self):
        return super().get_config() | {"power": self.power}


class TorchAffine(nn.Module):
    def __init__(self, config, weights):
        super().__init__()
        self.power = config["power"]
        self.scale, self.shift = map(nn.Parameter, weights.values())

    def forward(self, x):
        return x**self.power * self.scale + self.shift


def with_own_layers():
    def snake(x):
        return keras.ops.sin(x)

    inner = chain((4, 4, 2), layers.Conv2D(3, 1, activation=snake), Affine(2, name="affine"), layers.Dense(2))
    return chain(
        (4, 4, 2), layers.Lambda(lambda x: keras.ops.tanh(x), name="squash"), inner, layers.Flatten()
    )


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


OWN = {Affine: TorchAffine, "squash": nn.Tanh, "snake": Sine}


@pytest.mark.parametrize("end", ["keras", "h5"])
def test_the_user_supplies_a_class_a_lambda_and_an_activation(end, tmp_path):
    theirs = with_own_layers()
    theirs.save(tmp_path / f"m.{end}")
    assert_predicts_alike(convert(tmp_path / f"m.{end}", custom_layers=OWN), theirs, normal(3, 4, 4, 2))


def test_a_mismatch_names_the_first_layer_that_differs():
    theirs = with_own_layers()
    wrong = OWN | {Affine: lambda config, weights: TorchAffine({"power": 1}, weights)}
    with pytest.raises(ConversionError, match=r"first layer that differs is 'affine' \(Affine\)"):
        convert(theirs, custom_layers=wrong)
    with pytest.raises(ConversionError, match=r"first layer that differs is 'squash' \(Lambda\)"):
        convert(theirs, custom_layers=wrong | {"squash": nn.Sigmoid})
    assert convert(theirs, custom_layers=wrong, verify=False)
    assert not any("call" in vars(one) for one in theirs.layers)


@pytest.mark.parametrize(
    ("factory", "error", "message"),
    [
        (nn.Identity, ConversionError, r"has the weights .*must take \(config, weights\)"),
        (lambda config, weights: 3, ConversionError, "must return an nn.Module"),
        (nn.Identity(), TypeError, "needs a function that makes the module"),
    ],
)
def test_a_factory_that_cannot_work(factory, error, message):
    with pytest.raises(error, match=message):
        convert(chain((2,), Affine(2)), custom_layers={"Affine": factory})


def test_a_module_of_the_users_may_make_a_mask():
    class Ids(layers.Layer):
        def call(self, x):
            return x[..., None] * 1.0

        def compute_mask(self, x, mask=None):
            return x > 0

    class TorchIds(nn.Module):
        call, compute_mask = Ids.call, Ids.compute_mask
        forward = call

    theirs = chain((5,), Ids(), layers.GRU(2))
    assert_predicts_alike(convert(theirs, custom_layers={Ids: TorchIds}), theirs, normal(4, 5))
