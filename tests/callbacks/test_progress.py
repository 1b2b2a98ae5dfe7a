import io
import itertools
import pickle
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest

from tests.callbacks.support import Crash, CrashError, Script, X, Y, build, fit
from torchfit.callbacks import LearningRateScheduler, ProgbarLogger, _progress


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """The lines as they look once each carriage return has had its effect."""
        lines = []
        for line in self.getvalue().split("\n"):
            shown = ""
            for part in line.split("\r"):
                shown = part + shown[len(part) :]
            lines.append(shown.rstrip())
        return lines


def open_terminal(monkeypatch, tick=1.0):
    clock = itertools.count(step=tick)
    monkeypatch.setattr(_progress, "perf_counter", lambda: next(clock))
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stdout", Terminal())
    return sys.stdout


def untimed(lines):
    return [re.sub(r" - \d+s - \d+[mu]?s/step", "", line) for line in lines]


LINES = [
    "Epoch 1/2 - 3/3 - loss: 0.6832 - val_loss: 0.2621",
    "Epoch 2/2 - 3/3 - loss: 0.1791 - val_loss: 0.0687",
]


@pytest.mark.parametrize("verbose", ["auto", 1, 2])
def test_a_pipe_gets_one_plain_line_per_epoch(capsys, verbose):
    fit(build(), epochs=2, batch_size=2, verbose=verbose)
    out, err = capsys.readouterr()
    assert (untimed(out.split("\n")), err) == ([*LINES, ""], "")


def test_evaluate_and_predict_print_one_line_each(capsys):
    model = build()
    model.evaluate(X, Y, batch_size=6)
    model.predict(X, batch_size=6)
    assert untimed(capsys.readouterr().out.splitlines()) == ["1/1 - loss: 1.0000", "1/1"]


def test_values_of_every_kind(capsys):
    fit(build(), Script(a=[1e-4], b=[np.array([1, 2])], c=["x\ny"], d=[0.0], e=[3]), verbose=2)
    assert capsys.readouterr().out.endswith(" - a: 1.0000e-04 - b: 1.5000 - c: x y - d: 0.0000 - e: 3\n")


def test_a_terminal_gets_a_bar_that_leaves_the_same_lines(monkeypatch):
    terminal = open_terminal(monkeypatch)
    fit(build(), epochs=2, batch_size=2, verbose=1)
    assert re.search(r"Epoch 1/2 - 2/3 \|.{20}\|.* - loss: 0.8200", terminal.getvalue())
    assert untimed(terminal.screen()) == [*LINES, ""]


def test_verbose_2_draws_no_bar_in_a_terminal(monkeypatch):
    terminal = open_terminal(monkeypatch)
    fit(build(), epochs=2, batch_size=2, verbose=2)
    assert untimed(terminal.getvalue().splitlines()) == LINES


def test_messages_and_errors_find_a_clean_line(monkeypatch):
    terminal = open_terminal(monkeypatch)
    with pytest.raises(CrashError):
        fit(build(), LearningRateScheduler(lambda _: 0.1, verbose=1), Crash(0, 2), batch_size=2, verbose=1)
    assert terminal.screen() == ["Epoch 1: LearningRateScheduler set the learning rate to 0.1.", ""]


def test_logs_are_read_only_for_a_redraw_and_an_unknown_length_is_learnt(monkeypatch):
    terminal, reads = open_terminal(monkeypatch, tick=0.001), []
    logger = ProgbarLogger()
    logger.set_params({"verbose": 1, "epochs": 2, "steps": None})
    logger.on_train_begin()
    for epoch in range(2):
        logger.on_epoch_begin(epoch)
        for batch in range(250):
            logger.on_step("train", batch, lambda: reads.append(1) or {})
        assert pickle.loads(pickle.dumps(logger)).params == logger.params
        logger.on_epoch_end(epoch, {})
    assert len(reads) == 5
    assert "Epoch 1/2 - 0/?" in terminal.getvalue()
    assert re.search(r"Epoch 2/2 - \d+/250 \|", terminal.getvalue())


def test_quick_epochs_draw_no_bar_of_their_own(monkeypatch):
    terminal = open_terminal(monkeypatch, tick=1e-6)
    fit(build(), epochs=2, batch_size=2, verbose=1)
    assert "Epoch 1/2 - 0/3 |" in terminal.getvalue()
    assert "Epoch 2/2 - 0/3 |" not in terminal.getvalue()
    assert untimed(terminal.screen()) == [*LINES, ""]


def test_a_slow_validation_is_shown(monkeypatch):
    terminal = open_terminal(monkeypatch)
    fit(build(), batch_size=2, verbose=1)
    assert re.search(r"Epoch 1/1 - 3/3 \|.* - validating", terminal.getvalue())


def test_the_process_is_left_as_it_was():
    script = """
import multiprocessing, sys, threading
from tests.callbacks.support import build, fit
fit(build(), verbose=1)
assert "torchfit.callbacks._bar" not in sys.modules
sys.stdout.isatty = lambda: True
fit(build(), verbose=1)
assert "torchfit.callbacks._bar" in sys.modules
assert threading.active_count() == 1
assert multiprocessing.get_start_method(allow_none=True) is None
"""
    root = __file__.rpartition("tests")[0]
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()


def test_a_warning_gets_a_line_of_its_own(monkeypatch):
    terminal, model = open_terminal(monkeypatch), build()
    model.module.register_forward_hook(lambda *_: warnings.warn("Careful", stacklevel=1))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show = lambda message, *_: print(message)
        fit(model, epochs=2, batch_size=2, verbose=1)
        assert warnings.showwarning is show
    assert set(untimed(terminal.screen())) == {"Careful", *LINES, ""}


@pytest.mark.parametrize("is_terminal", [False, True])  # Windows takes NUL for a terminal
def test_letters_that_the_output_cannot_encode_are_escaped(monkeypatch, is_terminal):
    def précision_λ(y_true, y_pred):
        return y_true

    open_terminal(monkeypatch)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    sys.stdout.isatty = lambda: is_terminal
    fit(build([précision_λ]), batch_size=2, verbose=1)
    assert b" - val_pr\xe9cision_\\u03bb: 0.0000" in sys.stdout.buffer.getvalue()
