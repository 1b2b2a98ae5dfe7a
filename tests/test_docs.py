"""The Python blocks of each page run, in order, as one script."""

import importlib
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page's code, with every line at the number that it has in the page."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n"))
        script += re.sub(f"(?m)^{block[1]}", "", block[2])
    return script


def readme_names():
    """What the README takes the reader to have already."""
    digits = TensorDataset(torch.rand(40, 1, 28, 28), torch.arange(40) % 10)
    return {
        "MLP": lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 16), nn.ReLU(), nn.Linear(16, 10)),
        "train_loader": DataLoader(digits, batch_size=10, shuffle=True),
        "test_loader": DataLoader(digits, batch_size=10),
    }


def write_keras_files():
    """What the guide from Keras takes the reader to have."""
    importlib.import_module("tests.parity.conftest")
    keras = pytest.importorskip("keras")

    class Gain(keras.layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(shape[-1:], "ones")

        def call(self, x):
            return x * self.gain

    model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.save("model.keras")
    squash = keras.layers.Lambda(keras.ops.tanh, name="squash")
    keras.Sequential([keras.Input((20,)), Gain(), squash]).save("custom.keras")


PAGES = [page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if script_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    script, folder = tmp_path / f"{page.name}.py", tmp_path / "empty"
    script.write_text(script_of(page), encoding="utf-8")
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MPLBACKEND", "agg")
    if page.name == "from-keras.md":
        write_keras_files()
    runpy.run_path(str(script), readme_names() if page.name == "README.md" else {}, run_name="__main__")


def test_only_python_blocks_are_taken_and_lines_keep_their_numbers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\na = 1\n```\n```text\nb\n```\n- item\n  ```python\n  c = 2\n  ```\n")
    assert script_of(page).splitlines() == ["", "a = 1", "", "", "", "", "", "", "c = 2"]
