"""Every example runs offline, and torchfit has no warning for it."""

import runpy
import socket
import sys
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# The MNIST examples need the real data set, so .ci/run runs them.
EXAMPLES = sorted(path for path in (ROOT / "examples").glob("*.py") if not path.name.startswith("mnist"))
EXAMPLES.append(ROOT / "tests/typed_script.py")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_runs_offline_without_warnings(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(sys, "argv", [str(example)])
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"It looked up {host}."))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runpy.run_path(str(example), run_name="__main__")
    # torchfit's warnings point at the calling line, and those it provokes in torch at its own.
    ours = (str(example), str(ROOT / "torchfit"))
    assert [str(warning.message) for warning in caught if warning.filename.startswith(ours)] == []
    assert capsys.readouterr().out
