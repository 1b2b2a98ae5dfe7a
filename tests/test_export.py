"""Exported files, run by their own runtimes beside the module."""

import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

import torchfit

pytestmark = pytest.mark.not_simulated("torch's exporter does not know the simulated device")
both = pytest.mark.parametrize("suffix", [".pt2", ".onnx"])


def run(path, **inputs):
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        output = module(**inputs) if len(inputs) > 1 else module(*inputs.values())
        return (
            {key: one.detach() for key, one in output.items()}
            if isinstance(output, dict)
            else output.detach()
        )
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    outputs = session.run(None, {name: one.numpy() for name, one in inputs.items()})
    names = [one.name for one in session.get_outputs()]
    return outputs[0] if names == ["output"] else dict(zip(names, outputs, strict=True))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = (
            nn.Embedding(9, 4),
            nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2)),
        )

    def forward(self, ids, mask):
        pooled = (self.embed(ids) * mask[..., None]).sum(1)
        return {"logits": self.head(pooled), "pooled": pooled}


@both
def test_the_file_takes_other_sizes_by_name_and_is_in_eval_mode(suffix, tmp_path):
    model, path = torchfit.Model(Text(), "cpu"), tmp_path / "new" / f"text{suffix}"
    model.compile(loss={"logits": "sparse_categorical_crossentropy"})
    ids = torch.randint(9, (8, 6))
    model.fit({"mask": ids > 2, "ids": ids}, ids[:, 0] % 2, verbose=0)
    model.export(path)
    assert model.module.training and list(path.parent.iterdir()) == [path]
    for shape in ((1, 6), (11, 15)):
        ids = torch.randint(9, shape)
        found = run(path, ids=ids, mask=ids > 2)
        for name, expected in model.module.eval()(ids, ids > 2).items():
            np.testing.assert_allclose(found[name], expected.detach(), atol=1e-5)


def test_one_row_of_integers_serves_as_the_example(tmp_path):
    model, x = (
        torchfit.Model(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), "cpu"),
        torch.arange(20).view(5, 2, 2),
    )
    model.export(tmp_path / "model.pt2", x=x[:1].numpy())
    np.testing.assert_allclose(
        run(tmp_path / "model.pt2", input=x), model.module(x.float()).detach(), atol=1e-5
    )


def test_no_row_travels_with_a_file_or_a_pickle(tmp_path):
    model, secret = torchfit.Model(nn.Linear(4, 1), "cpu"), torch.full((3, 4), 1234.5678)
    model.predict(secret, verbose=0)
    model.export(tmp_path / "model.pt2")
    for content in ((tmp_path / "model.pt2").read_bytes(), pickle.dumps(model)):
        assert secret[0].numpy().tobytes() not in content


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return super().forward(x) + Counting.calls


@pytest.mark.parametrize(
    ("kind", "suffix", "words"),
    [
        (Branching, ".pt2", "data-dependent"),
        (Branching, ".onnx", "data-dependent"),
        (Counting, ".pt2", "other results"),
    ],
)
def test_a_failure_gives_its_reason_and_leaves_the_old_file(kind, suffix, words, tmp_path):
    (path := tmp_path / f"model{suffix}").write_text("old")
    with pytest.raises(RuntimeError, match=f"(?s)was not written.*{words}"):
        torchfit.Model(kind(2, 2), "cpu").export(path, torch.ones(4, 2))
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]


def test_bad_calls(tmp_path, monkeypatch):
    model = torchfit.Model(nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"\.onnx or \.pt2"):
        model.export(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="needs an example"):
        model.export(tmp_path / "model.pt2")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match="pip install onnx onnxscript onnxruntime"):
        model.export(tmp_path / "model.onnx", torch.ones(2, 2))
    assert not list(tmp_path.iterdir())
