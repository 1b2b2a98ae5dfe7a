from pathlib import Path

import pytest

import tests.parity.conftest  # noqa: F401  (it sets Keras's backend)


def pytest_generate_tests(metafunc):
    if "published_file" in metafunc.fixturenames:
        folder = metafunc.config.getoption("--keras-files")
        files = sorted(Path(folder).glob("*.npz")) if folder else []
        assert files or not folder, f"{folder} holds no predictions."
        metafunc.parametrize("published_file", files, ids=[file.stem for file in files])


@pytest.fixture
def listed_in_process(monkeypatch):
    """Saves starting a process for each file, in tests that read many sound ones."""
    from torchfit._convert import files, hdf5

    monkeypatch.setattr(files, "_index_apart", lambda path: hdf5.index(str(path)))
