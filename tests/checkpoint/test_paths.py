import os
from pathlib import Path

import pytest

from tests.callbacks.support import Crash, CrashError, build, fit, weight
from tests.checkpoint.support import needs_safetensors
from torchfit.callbacks import BackupAndRestore, CSVLogger, ModelCheckpoint, TensorBoard

FOLDER = "mes données"


@pytest.fixture(params=[str, Path])
def at_home(request, tmp_path, monkeypatch):
    """Makes a path under ~, and checks that nothing lands in the working folder instead."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    yield lambda name: request.param(f"~/{FOLDER}/{name}")
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("save", "load", "name"),
    [
        ("save", "load", "modèle 1.pt"),
        ("save_weights", "load_weights", "modèle 1.pt"),
        pytest.param("save_weights", "load_weights", "modèle 1.safetensors", marks=needs_safetensors),
    ],
)
def test_saving_and_loading(tmp_path, at_home, save, load, name):
    saved, loaded = build(), build()
    fit(saved)
    getattr(saved, save)(at_home(name))
    getattr(loaded, load)(at_home(name))
    assert weight(loaded) == pytest.approx(0.8)
    assert os.listdir(tmp_path / FOLDER) == [name]


def test_callbacks(tmp_path, at_home):
    def run(*more):
        watchers = [
            BackupAndRestore(at_home("à garder")),
            ModelCheckpoint(at_home("été {epoch}"), save_best_only=True),
            CSVLogger(at_home("résumé.csv"), append=True),
            TensorBoard(at_home("tracés")),
        ]
        fit(build(), *watchers, *more, epochs=2)

    with pytest.raises(CrashError):
        run(Crash(1))
    assert os.listdir(tmp_path / FOLDER / "à garder") == ["torchfit-backup.pt"]
    run()
    assert set(os.listdir(tmp_path / FOLDER)) == {"à garder", "été 1", "été 2", "résumé.csv", "tracés"}


@pytest.mark.parametrize("path", [None, "", 3])
@pytest.mark.parametrize("method", ["save", "load", "save_weights", "load_weights"])
def test_what_is_no_path_is_named(method, path):
    with pytest.raises(ValueError, match=f"`path` must be a path.* {path!r}"):
        getattr(build(), method)(path)
