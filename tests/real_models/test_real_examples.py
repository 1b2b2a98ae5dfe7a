"""Each example of a real model runs, and its training lowers the loss."""

import functools
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.device import simulated

ROOT = Path(__file__).parents[2]
PACKAGES = {
    "text_classification": "transformers",
    "token_tagging": "transformers",
    "language_model": "transformers",
    "transfer_learning": "timm",
    "detection": "pycocotools",
    "graphs": "torch_geometric",
}


@functools.cache
def hub_is_reachable():
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError:
        return False
    return True


@pytest.mark.parametrize("path", sorted((ROOT / "examples/real_models").glob("*.py")), ids=lambda p: p.stem)
def test_example_trains(path, tmp_path, monkeypatch):
    package = pytest.importorskip(PACKAGES.get(path.stem, "torchvision")).__name__
    if package == "transformers" and simulated.state.like:
        pytest.skip("A pretrained Hugging Face model refuses a device that it does not know.")
    if package in ("transformers", "timm") and not hub_is_reachable():
        pytest.skip("The pretrained weights cannot be downloaded.")
    monkeypatch.chdir(tmp_path)
    losses = runpy.run_path(str(path), run_name="__main__")["model"].history.history["loss"]
    assert losses[-1] < losses[0]


def test_the_benchmark_runs():
    command = [sys.executable, ROOT / "benchmarks/real_models.py", "lstm", "--batches=2", "--runs=1"]
    assert "lstm" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
