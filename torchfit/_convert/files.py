"""Opens what Keras saved: a .keras archive or folder, an .h5 file, or JSON with a file of weights."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from torchfit._convert import hdf5
from torchfit.errors import require

_MOST_TEXT = 32 << 20
_SECONDS_TO_INDEX = 10
_WEIGHTS = "model.weights.h5"
_UNSTATED = (3, 15)  # Keras 3 alone leaves its version out of a JSON architecture


class ConversionError(ValueError):
    """A Keras model cannot be converted, for the reason given."""


@contextmanager
def failing_as(reason: str) -> Iterator[None]:
    """Damaged bytes and made-up settings can raise nearly anything."""
    try:
        yield
    except (ConversionError, ModuleNotFoundError):
        raise
    except Exception as error:
        raise ConversionError(f"{reason} ({type(error).__name__}: {error!s:.300}).") from error


class WeightFile:
    """The arrays of an HDF5 file, which are read one at a time."""

    def __init__(self, path: Path, cleanup: ExitStack, is_trusted: bool) -> None:
        h5py = require("h5py", "Reading a Keras file")
        listing = hdf5.index(str(path)) if is_trusted else _index_apart(path)
        if "refusal" in listing:
            raise ConversionError(listing["refusal"])
        self.groups: dict[str, dict[str, Any]] = listing["groups"]
        self.shapes = {name: tuple(shape) for name, shape in listing["shapes"].items()}
        # Through a Python file HDF5 takes no lock, which would clash with Keras's on the same file.
        self._file = cleanup.enter_context(h5py.File(cleanup.enter_context(path.open("rb"))))

    def read(self, name: str) -> np.ndarray:
        with failing_as("the file is damaged"):
            return np.asarray(self._file[name][()], np.float32)

    def listed(self, group: str, attribute: str) -> list[str]:
        """A list of names. Keras cuts a long one into numbered attributes."""
        attributes = self.groups.get(group, {})
        keys = [attribute, *(f"{attribute}{number}" for number in range(len(attributes)))]
        return [name for key in keys for name in attributes.get(key, ())]


def _index_apart(path: Path) -> dict[str, Any]:
    command = [sys.executable, hdf5.__file__, os.path.abspath(path)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    seconds = _SECONDS_TO_INDEX + path.stat().st_size / 5e6
    try:
        done = subprocess.run(command, capture_output=True, env=environment, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise ConversionError(f"the file is damaged: HDF5 had not listed it in {seconds:.0f} s.") from None
    if done.returncode:
        *_, reason = ["HDF5 crashed", *done.stderr.decode(errors="replace").splitlines()]
        raise ConversionError(f"the file is damaged or cut short ({reason:.300}).")
    return json.loads(done.stdout)


@dataclass
class SavedKeras:
    config: dict[str, Any]
    release: str  # of the Keras that wrote it, or empty
    compiled: dict[str, Any] | None = None
    weights: WeightFile = field(init=False)
    vocabularies: dict[str, bytes] = field(default_factory=dict)  # by the path of their layer

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d{1,4}", self.release)[:3])) or _UNSTATED


@contextmanager
def opened(path: Path, weights: Path | None = None, is_trusted: bool = False) -> Iterator[SavedKeras]:
    """The content decides the format, since `.keras` was once a name for HDF5 too."""
    for given in filter(None, (path, weights)):
        given.stat()
    with ExitStack() as cleanup:
        with failing_as("the file is damaged"):
            saved, arrays = _open_one(path, cleanup, is_trusted)
            if saved is None:
                raise ConversionError(
                    "it holds weights but no architecture. Pass the architecture from `model.to_json()` with "
                    "this file as `weights=`, or build the model in Keras, load the weights and pass that."
                )
            if weights is not None:
                _, arrays = _open_one(weights, cleanup, is_trusted)
            if arrays is None:
                raise ConversionError("it holds an architecture but no weights. Give them as `weights=`.")
            saved.release = saved.release or arrays.groups[""].get("keras_version", "")
            if saved.version < (2,):
                raise ConversionError(f"Keras {saved.release} wrote it. Load and save it with Keras 2 first.")
            saved.weights = arrays
        yield saved


def _open_one(
    path: Path, cleanup: ExitStack, is_trusted: bool
) -> tuple[SavedKeras | None, WeightFile | None]:
    if (path / "saved_model.pb").exists() or path.suffix == ".pb":
        raise ConversionError(
            "it is a TensorFlow SavedModel, which holds a graph and no layers. If tf.keras wrote it, pass "
            "`tf_keras.models.load_model(folder)`. Otherwise save the original with `model.save('m.keras')`."
        )
    if not (path.is_file() or (path / "config.json").is_file()):
        raise ConversionError("it is neither a file nor an unzipped .keras folder, which has a config.json.")
    if path.is_dir():
        return _read_folder(path), WeightFile(path / _WEIGHTS, cleanup, is_trusted)
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"PK"):
        return _open_one(_unzipped(path, cleanup), cleanup, is_trusted)
    if start.startswith(b"\x89HDF"):
        arrays = WeightFile(path, cleanup, is_trusted)
        root = arrays.groups[""]
        if "model_config" not in root:
            return None, arrays
        compiled = json.loads(root.get("training_config", "null"))
        return SavedKeras(json.loads(root["model_config"]), root.get("keras_version", "2"), compiled), arrays
    if start.startswith(b"version https://git-lfs"):
        raise ConversionError("it is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if not start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"\xff\xfe{")):
        raise ConversionError("it is not a .keras archive, an HDF5 file or a JSON architecture.")
    config = json.loads(_read_text(path))
    return SavedKeras(config, config.get("keras_version", ""), config.get("compile_config")), None


def _read_text(path: Path) -> bytes:
    if path.stat().st_size > _MOST_TEXT:
        raise ConversionError(f"{path.name} is larger than {_MOST_TEXT >> 20} MB.")
    return path.read_bytes()


def _read_folder(folder: Path) -> SavedKeras:
    config = json.loads(_read_text(folder / "config.json"))
    release = json.loads(_read_text(folder / "metadata.json"))["keras_version"]
    saved = SavedKeras(config, release, config.get("compile_config"))
    for file in folder.glob("assets/**/vocabulary.txt"):
        saved.vocabularies["/" + file.parent.relative_to(folder / "assets").as_posix()] = _read_text(file)
    return saved


def _unzipped(path: Path, cleanup: ExitStack) -> Path:
    """HDF5 seeks all the time, which is slow inside an archive. Unpacking also checks the checksums."""
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="torchfit-")))
    with zipfile.ZipFile(path) as archive:
        if not {"config.json", "metadata.json", _WEIGHTS} <= set(archive.namelist()):
            raise ConversionError(f"it is a zip archive without config.json, metadata.json or {_WEIGHTS}.")
        members = archive.infolist()
        if sum(one.file_size for one in members) > hdf5.most_bytes(str(path)) or len(members) > 10_000:
            raise ConversionError("it unpacks to more than 20 times its size plus 64 MB, or 10,000 files.")
        for member in members:
            member.filename = member.filename.replace("\\", "/")
        archive.extractall(folder)
    return folder
