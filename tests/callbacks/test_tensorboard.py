import copy
import threading

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchfit
from tests.callbacks import trackers
from tests.callbacks.support import Crash, CrashError, X, Y, build, fit
from torchfit.callbacks import BackupAndRestore, LambdaCallback, TensorBoard


def events(folder):
    return EventAccumulator(str(folder), {"histograms": 0}).Reload()


def scalars(folder, tag):
    return {event.step: event.value for event in events(folder).Scalars(tag)}


def test_scalars(tmp_path):
    board = TensorBoard(tmp_path, update_freq=3, write_steps_per_second=True)
    fit(build(["mae"]), board, epochs=2, batch_size=3)
    train, validation = tmp_path / "train", tmp_path / "validation"
    assert scalars(train, "epoch_mae") == pytest.approx({0: 0.9, 1: 0.576})
    assert scalars(train, "batch_mae") == pytest.approx({3: 0.64})
    assert scalars(train, "epoch_learning_rate") == pytest.approx({0: 0.1, 1: 0.1})
    assert list(scalars(train, "epoch_steps_per_second")) == [0, 1]
    assert scalars(validation, "epoch_mae") == pytest.approx({0: 0.8**2, 1: 0.8**4})
    assert scalars(validation, "evaluation_mae_vs_iterations") == pytest.approx({2: 0.8**2, 4: 0.8**4})


def test_evaluate(tmp_path):
    build().evaluate(X, Y, callbacks=[TensorBoard(tmp_path)], verbose=0)
    assert scalars(tmp_path / "validation", "evaluation_loss_vs_iterations") == {0: 1}


def test_weights_and_embeddings(tmp_path):
    def run(metadata):
        model = torchfit.Model(torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 1)))
        model.compile(loss="mse")
        board = TensorBoard(tmp_path, 2, write_images=True, embeddings_freq=2, embeddings_metadata=metadata)
        model.fit(torch.arange(3), Y[:3], epochs=3, callbacks=[board], verbose=0)

    (tmp_path / "words").write_text("a\nb\nc\n")
    run({"0": tmp_path / "words"})
    written = events(tmp_path / "train")
    assert [event.step for event in written.Histograms("1.bias/histogram")] == [0, 2]
    assert written.Images("0.weight/image")[0].height == 3
    assert (tmp_path / "train/00002/0/metadata.tsv").read_text().split() == ["a", "b", "c"]
    with pytest.raises(ValueError, match="embedding layer"):
        run({"1": tmp_path / "words"})
    (tmp_path / "words").write_text("a\n")
    with pytest.raises(ValueError, match="3 rows"):
        run(tmp_path / "words")


def test_writers_are_not_copied_and_close_after_an_error(tmp_path):
    threads, board = set(threading.enumerate()), TensorBoard(tmp_path)
    copier = LambdaCallback(on_epoch_end=lambda epoch, logs: copy.deepcopy(board))
    with pytest.raises(CrashError):
        fit(build(), board, copier, Crash(0))
    assert set(threading.enumerate()) <= threads
    assert scalars(tmp_path / "train", "epoch_loss") == {0: 1}


@pytest.mark.parametrize("arguments", [{"update_freq": "step"}, {"update_freq": 0}, {"profile_batch": 2}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        TensorBoard(**arguments)


def test_a_new_callback_counts_batches_on_from_initial_epoch(tmp_path):
    fit(build(), TensorBoard(tmp_path, update_freq="batch"), initial_epoch=2, epochs=3, batch_size=3)
    assert list(scalars(tmp_path / "train", "batch_loss")) == [5, 6]


def test_a_resumed_run_has_each_step_once(tmp_path):
    def run(*others):
        board, backup = TensorBoard(tmp_path, update_freq=2), BackupAndRestore(tmp_path / "backup")
        trackers.train(trackers.compiled(), board, backup, *others)

    with pytest.raises(InterruptedError):
        run(trackers.Raise(11))
    for file in list(
        tmp_path.glob("*/events*")
    ):  # Files are read by name, and both runs start in one second.
        file.rename(file.with_name("events.out.tfevents.0"))
    run()
    train, validation = events(tmp_path / "train"), events(tmp_path / "validation")
    found = {tag.removeprefix("epoch_"): train.Scalars(tag) for tag in train.Tags()["scalars"]}
    found["val_loss"] = validation.Scalars("epoch_loss")
    pairs = {key: [(one.step, one.value) for one in written] for key, written in found.items()}
    trackers.assert_logged(pairs, trackers.plain_loop(2))
    assert b"global_clipnorm: 0.5" in train.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]


def test_the_state_of_the_first_release_loads():
    board = TensorBoard()
    board.load_state_dict({"batches": 7})
    assert board.state_dict()["batches"] == 7


def test_each_named_validation_set_has_its_own_tags(tmp_path):
    fit(build(), TensorBoard(tmp_path), validation_data={"near": (X, Y), "far": (2 * X, Y)})
    assert scalars(tmp_path / "validation", "epoch_far_loss") == pytest.approx({0: 1.6**2})
    assert scalars(tmp_path / "validation", "evaluation_near_loss_vs_iterations") == pytest.approx(
        {1: 0.8**2}
    )
