import collections
import dataclasses
import io
import math

import matplotlib
import numpy as np
import pytest
import torch

from tests.callbacks.support import Script, build, fit
from tests.model.kit import compiled, mlp, table
from torchfit._checkpoint import read_versioned, write_versioned
from torchfit.callbacks import History, LambdaCallback


@pytest.fixture
def pyplot():
    matplotlib.use("agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


def record(*epochs, directions=None):
    history = History()
    history.on_log_keys(directions or {}, True)
    for epoch, logs in enumerate(epochs):
        history.on_epoch_end(epoch, logs)
    return history


def curves(axes):
    return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


def test_sparse_validation_lands_on_its_own_epochs(pyplot):
    script = Script(val_loss=[None, None, None, 1.0, None, 2.0])
    history = fit(build(), script, initial_epoch=2, epochs=6, validation_freq=2)
    assert history.history["val_loss"] == [1, 2]
    frame = history.to_dataframe()
    assert (frame.index.name, list(frame.index)) == ("epoch", [2, 3, 4, 5])
    assert frame["val_loss"].dropna().to_dict() == {3: 1, 5: 2}
    assert frame["loss"].tolist() == pytest.approx([0.64**epoch for epoch in range(4)])
    drawn = curves(*history.plot().axes)
    assert drawn["validation"] == [[4, 1], [6, 2]]
    assert drawn["best: 1 at epoch 4"] == [[4, 1]]


def test_the_best_epoch_follows_the_direction(pyplot):
    epochs = [{"auc": value, "other": value, "each": np.ones(2)} for value in (math.nan, 3.0, 2.0)]
    auc, other = record(*epochs, directions={"auc": "max"}).plot().axes
    assert list(curves(auc)) == ["training", "best: 3 at epoch 2"]
    assert list(curves(other)) == ["training"]


def test_names_are_not_read_as_formulas(pyplot):
    figure = record({r"$\oops$": 1.0}).plot()
    figure.savefig(io.BytesIO())
    assert figure.axes[0].get_title() == r"$\oops$"


def test_an_empty_history():
    assert History().to_dataframe().empty
    with pytest.raises(ValueError, match="nothing to plot"):
        History().plot()


def test_state_loads_without_running_code(tmp_path):
    logs = {"a": np.float64(1), "b": torch.ones((), requires_grad=True), "c": np.arange(2.0), "d": range(2)}
    path, restored = tmp_path / "file", History()
    write_versioned(path, "test", record({}, logs).state_dict())
    torch.load(path, weights_only=True)
    restored.load_state_dict(read_versioned(path, "test", ""))
    assert isinstance(restored.history["c"][0], np.ndarray)
    np.testing.assert_equal(restored.to_dataframe().loc[1].tolist(), [1, 1, [0, 1], "range(0, 2)"])


def test_logged_arrays_that_a_released_file_holds_as_tensors_come_back_as_arrays():
    restored = History()
    restored.load_state_dict(record({"each": 0}).state_dict() | {"history": {"each": [torch.arange(2.0)]}})
    [each] = restored.history["each"]
    assert (type(each), each.tolist()) == (np.ndarray, [0, 1])


@pytest.mark.parametrize(
    ("backend", "stays_open"),
    [("module://matplotlib_inline.backend_inline", False), ("inline", False), ("agg", True)],
)
def test_a_notebook_that_has_shown_the_figure_does_not_show_it_again(
    pyplot, monkeypatch, backend, stays_open
):
    figure = record({"loss": 1.0}).plot()
    number = figure.number
    monkeypatch.setattr(pyplot, "get_backend", lambda: backend)
    assert pyplot.fignum_exists(number)
    assert figure._repr_html_() is None  # so that the notebook goes on to draw a picture
    assert pyplot.fignum_exists(number) == stays_open


@dataclasses.dataclass
class Counts:
    seen: int


@pytest.mark.parametrize("value", [Counts(3), collections.defaultdict(int, seen=3), range(3)])
def test_any_logged_object_lets_the_model_be_saved(value, tmp_path):
    model, loaded = (compiled(mlp(), "sparse_categorical_crossentropy") for _ in range(2))
    add = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(extra=value))
    history = model.fit(*table(8), callbacks=[add], verbose=0).history
    model.save(tmp_path / "model.pt")
    loaded.load(tmp_path / "model.pt")
    assert loaded.history.history["loss"] == history["loss"]
    assert len(loaded.history.history["extra"]) == 1
