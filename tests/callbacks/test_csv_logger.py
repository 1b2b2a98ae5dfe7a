import csv

import numpy as np
import pytest
import torch

from tests.callbacks.support import Crash, CrashError, Script, build, fit, weight
from torchfit.callbacks import BackupAndRestore, CSVLogger, LambdaCallback


def read(path, separator=","):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=separator))


def test_rows_with_gaps(tmp_path):
    path = tmp_path / "new" / "log.tsv"
    fit(build(["mae"]), CSVLogger(path, separator="\t"), epochs=4, validation_freq=3)
    rows = read(path, "\t")
    assert list(rows[0]) == ["epoch", "loss", "mae", "val_loss", "val_mae"]
    assert [float(row["mae"]) for row in rows] == pytest.approx([1, 0.8, 0.64, 0.512])
    assert [row["val_mae"] == "NA" for row in rows] == [True, True, False, True]


@pytest.mark.parametrize(("append", "epochs"), [(True, "0101"), (False, "01")])
def test_a_second_fit(tmp_path, append, epochs):
    logger = CSVLogger(tmp_path / "log", append=append)
    for _ in range(2):
        fit(build(), logger, epochs=2)
    assert [row["epoch"] for row in read(tmp_path / "log")] == list(epochs)


def test_appended_rows_follow_the_existing_header_and_add_to_it(tmp_path):
    (tmp_path / "log").write_bytes(b'epoch,other,loss\n0,"a\nb",8\n')
    fit(build(), CSVLogger(tmp_path / "log", append=True))
    old, new = read(tmp_path / "log")
    assert old == {"epoch": "0", "other": "a\nb", "loss": "8", "val_loss": "NA"}
    assert (new["other"], new["loss"], float(new["val_loss"])) == ("NA", "1.0", pytest.approx(0.64))


def test_a_key_that_appears_later_gets_a_column(tmp_path):
    fit(
        build(), Script(bleu=[None, 7, None], wide=["0" * 200_000] * 3), CSVLogger(tmp_path / "log"), epochs=3
    )
    last_cells = [line.rpartition(",")[2] for line in (tmp_path / "log").read_text().splitlines()]
    assert last_cells == ["bleu", "NA", "7", "NA"]


@pytest.mark.parametrize(("append", "epochs"), [(False, "01234"), (True, "0123234")])
def test_initial_epoch_keeps_the_rows_before_it(tmp_path, append, epochs):
    fit(build(), CSVLogger(tmp_path / "log"), epochs=4)
    before = read(tmp_path / "log")
    fit(build(["mae"]), CSVLogger(tmp_path / "log", append=append), initial_epoch=2, epochs=5)
    rows = read(tmp_path / "log")
    assert [row["epoch"] for row in rows] == list(epochs)
    assert rows[:2] == [row | {"mae": "NA", "val_mae": "NA"} for row in before[:2]]


def test_half_a_row_from_a_power_cut_is_dropped(tmp_path):
    (tmp_path / "log").write_text("epoch,loss,val_loss\n0,7,8\n1,0.")
    fit(build(), CSVLogger(tmp_path / "log", append=True), initial_epoch=1, epochs=2)
    assert [row["loss"] for row in read(tmp_path / "log")] == ["7", "1.0"]


@pytest.mark.parametrize("new_column", [None, 1])
@pytest.mark.parametrize("full_at", [1, 2])
def test_a_full_disk_leaves_the_rows_so_far(tmp_path, full_at, new_column):
    resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size")
    path, before = tmp_path / "log", []
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(epoch, logs):
        if epoch == full_at:
            before.append(path.read_bytes())
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[0]) + 4, limits[1]))
            logs.update({"more": 1} if new_column else {})

    fit(build(), CSVLogger(path))
    try:
        with pytest.raises(OSError, match="too large"):
            fit(build(), LambdaCallback(on_epoch_end=fill_disk), CSVLogger(path), initial_epoch=1, epochs=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes()] == before


@pytest.mark.parametrize(
    "text",
    [
        "epoch,loss,val_loss\n0,7,8",
        "\ufeffepoch,loss,val_loss\r\n0,7,8\r\n",
        '"epoch","loss","val_loss"\r0,7,8\r',
        "epoch, loss, val_loss \n0,7,8\n",
    ],
)
def test_appending_to_a_file_that_a_spreadsheet_saved(tmp_path, text):
    (tmp_path / "log").write_bytes(text.encode())
    fit(build(), CSVLogger(tmp_path / "log", append=True))
    assert (tmp_path / "log").read_bytes().startswith(text.encode())
    table = np.loadtxt(tmp_path / "log", delimiter=",", skiprows=1, encoding="utf-8")
    np.testing.assert_allclose(table, [[0, 7, 8], [0, 1, 0.64]], rtol=1e-6)


def test_appending_to_another_encoding_is_refused(tmp_path):
    (tmp_path / "log").write_text("epoch,loss\n", encoding="utf-16")
    with pytest.raises(ValueError, match="not UTF-8"):
        fit(build(), CSVLogger(tmp_path / "log", append=True))


@pytest.mark.parametrize(
    ("meanwhile", "epochs"),
    [
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b"\r", b"").replace(b"1.0,", b"1,")),
            "01012",
        ),
        (lambda path: fit(build(), CSVLogger(path, append=True), epochs=2), "01010112"),
        (lambda path: path.unlink(), "012"),
    ],
    ids=["saved again", "another run", "deleted"],
)
def test_resuming_loses_no_row_of_a_file_that_has_changed(tmp_path, meanwhile, epochs):
    def run(*more):
        fit(build(), BackupAndRestore(tmp_path), CSVLogger(tmp_path / "log", append=True), *more, epochs=3)

    fit(build(), CSVLogger(tmp_path / "log"), epochs=2)
    with pytest.raises(CrashError):
        run(Crash(1))
    meanwhile(tmp_path / "log")
    run()
    rows = read(tmp_path / "log")
    assert [row["epoch"] for row in rows] == list(epochs)
    assert [float(row["loss"]) for row in rows] == pytest.approx([0.64 ** int(epoch) for epoch in epochs])


@pytest.mark.parametrize("text", ["=A1", "+1+1", "-1+1", "@SUM(A1)", "\t=A1", "\r=A1", "\uff1dA1"])
def test_no_text_becomes_a_formula(tmp_path, text):
    fit(build(), Script(note=[text], numpy=[np.str_(text)]), CSVLogger(tmp_path / "log"))
    (row,) = read(tmp_path / "log")
    assert row["note"] == row["numpy"] == "'" + text


def test_appending_to_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "log").write_text("epoch;loss\n")
    with pytest.raises(ValueError, match="separator"):
        fit(build(), CSVLogger(tmp_path / "log", append=True))


def test_text_stays_text_and_numbers_stay_numbers(tmp_path):
    values = {"=key": ["=1+1"], "note": ['é, "b"\nc'], "low": [torch.tensor(-2.0)], "each": [np.arange(2)]}
    fit(build(), Script(**values), CSVLogger(tmp_path / "log"))
    (row,) = read(tmp_path / "log")
    assert [row[key] for key in ("'=key", "note", "low", "each")] == ["'=1+1", 'é, "b"\nc', "-2.0", "[0, 1]"]


def test_a_bad_path_is_refused_before_training(tmp_path):
    model = build()
    with pytest.raises(IsADirectoryError):
        fit(model, CSVLogger(tmp_path))
    assert weight(model) == 1


def test_a_fit_that_fails_to_start_keeps_the_old_file(tmp_path):
    (tmp_path / "log").write_text("old")
    with pytest.raises(CrashError):
        fit(build(), CSVLogger(tmp_path / "log"), Crash(0, batch=0))
    assert (tmp_path / "log").read_text() == "old"


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize(("save_freq", "crash"), [("epoch", 0), ("epoch", 2), (4, 3)])
def test_resuming_gives_the_file_of_an_unbroken_run(tmp_path, append, save_freq, crash):
    def run(name, *more):
        backup = BackupAndRestore(tmp_path / "backup", save_freq)
        fit(build(), backup, CSVLogger(tmp_path / name, append=append), *more, epochs=5, batch_size=3)

    for name in ("whole", "broken", "whole"):
        run(name)
    with pytest.raises(CrashError):
        run("broken", Crash(crash))
    run("broken")
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "whole").read_bytes()
    assert len(read(tmp_path / "broken")) == (10 if append else 5)


@pytest.mark.parametrize(("append", "initial_epoch"), [(False, 0), (True, 0), (False, 1)])
@pytest.mark.parametrize("crash", [1, 2, 3])
def test_resuming_across_a_new_column(tmp_path, append, initial_epoch, crash):
    def run(name, *more):
        watchers = Script(late=[None, None, 5, 6]), CSVLogger(tmp_path / name, append=append), *more
        fit(build(), BackupAndRestore(tmp_path / "backup"), *watchers, initial_epoch=initial_epoch, epochs=4)

    for name in ("whole", "broken"):
        fit(build(), CSVLogger(tmp_path / name), epochs=3)
    run("whole")
    with pytest.raises(CrashError):
        run("broken", Crash(crash))
    run("broken")
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "whole").read_bytes()
