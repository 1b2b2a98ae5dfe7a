import copy
import pickle
from itertools import permutations

import pytest
import torch

from tests.callbacks.support import Crash, CrashError, Script, X, Y, build, fit, saved_weight, weight
from torchfit.callbacks import (
    BackupAndRestore,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    SwapEMAWeights,
    TerminateOnNaN,
)

RAW = [0.8, 0.64, 0.512]
AVERAGE = [0.8, 0.72, 0.616]


def averaged():
    return build(["mae"], use_ema=True, ema_momentum=0.5)


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_only_validation_and_later_callbacks_see_the_average(tmp_path, swap_on_epoch):
    model, checkpoint = averaged(), ModelCheckpoint(tmp_path / "{epoch}", save_weights_only=True)
    history = fit(model, SwapEMAWeights(swap_on_epoch), checkpoint, epochs=3).history
    assert history["mae"] == pytest.approx([1, *RAW[:2]])
    assert history["val_mae"] == pytest.approx(AVERAGE)
    assert [saved_weight(tmp_path / name) for name in "123"] == pytest.approx(
        AVERAGE if swap_on_epoch else RAW
    )
    assert weight(model) == pytest.approx(AVERAGE[2])


def test_an_early_stop_ends_with_the_average():
    model = averaged()
    fit(model, SwapEMAWeights(swap_on_epoch=True), Script(val_loss=[1, 2, 3]), EarlyStopping(), epochs=3)
    assert weight(model) == pytest.approx(AVERAGE[1])


def test_an_error_in_validation_leaves_the_trained_weights():
    def fail(batch, logs):
        if weight(model) < 0.75:
            raise CrashError

    model = averaged()
    with pytest.raises(CrashError):
        fit(model, SwapEMAWeights(), LambdaCallback(on_test_batch_end=fail), epochs=3)
    assert weight(model) == pytest.approx(RAW[1])


def test_resuming_from_a_swapped_backup(tmp_path):
    with pytest.raises(CrashError):
        fit(averaged(), SwapEMAWeights(True), BackupAndRestore(tmp_path), Crash(2), epochs=3)
    history = fit(averaged(), SwapEMAWeights(True), BackupAndRestore(tmp_path), epochs=3)
    assert history.history["val_mae"] == pytest.approx(AVERAGE)


def test_it_needs_an_average():
    model = build()
    with pytest.raises(ValueError, match="use_ema=True"):
        fit(model, SwapEMAWeights())
    assert weight(model) == 1


@pytest.mark.parametrize("swap_on_epoch", [False, True])
@pytest.mark.parametrize("order", [*permutations(range(3))])
def test_the_best_weights_are_the_average_that_was_scored(tmp_path, order, swap_on_epoch):
    watchers = [
        SwapEMAWeights(swap_on_epoch),
        ModelCheckpoint(tmp_path / "best", save_best_only=True, save_weights_only=True),
        EarlyStopping(patience=5, restore_best_weights=True),
    ]
    model = averaged()
    history = fit(model, Script(val_loss=[2, 1, 3]), *(watchers[at] for at in order), epochs=3)
    assert [weight(model), saved_weight(tmp_path / "best")] == pytest.approx([AVERAGE[1]] * 2)
    assert history.history["mae"] == pytest.approx([1, *RAW[:2]])


def test_without_the_swap_the_best_weights_are_the_trained_ones(tmp_path):
    model, best = averaged(), ModelCheckpoint(tmp_path / "best", save_best_only=True, save_weights_only=True)
    fit(model, Script(val_loss=[2, 1, 3]), best, EarlyStopping(restore_best_weights=True), epochs=3)
    assert [weight(model), saved_weight(tmp_path / "best")] == pytest.approx([RAW[1]] * 2)


def test_a_best_model_file_predicts_with_the_average_and_trains_on_from_the_trained_weights(tmp_path):
    fit(averaged(), SwapEMAWeights(), ModelCheckpoint(tmp_path / "best", save_best_only=True), epochs=2)
    model = averaged()
    model.load(tmp_path / "best")
    model.evaluate(X, Y, verbose=0, callbacks=[SwapEMAWeights()])
    assert weight(model) == pytest.approx(AVERAGE[1])
    fit(model, initial_epoch=2, epochs=3)
    assert weight(model) == pytest.approx(AVERAGE[2])


def load_ten(model, path):
    torch.save({"weight": torch.tensor([[10.0]])}, path)
    model.load_weights(path)


LOADS = {
    "load_weights": load_ten,
    "set_weights": lambda model, _: model.set_weights([[[10.0]]]),
    "load_state_dict": lambda model, _: model.module.load_state_dict({"weight": torch.tensor([[10.0]])}),
}
WRITES = LOADS | {"data": lambda model, _: model.module.weight.data.fill_(10)}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("before", ["crash", "train_on_batch", "load", "load a swapped file"])
@pytest.mark.parametrize("through_a_file", [False, True])
def test_weights_set_between_calls_restart_the_average(tmp_path, write, before, through_a_file):
    model = averaged()
    if before == "crash":
        with pytest.raises(CrashError):
            fit(model, Crash(2, batch=0), epochs=3)
    elif before == "train_on_batch":
        model.train_on_batch(X, Y)
    else:
        fit(averaged(), SwapEMAWeights(before != "load"), ModelCheckpoint(tmp_path / "model"), epochs=2)
        model.load(tmp_path / "model")
    WRITES[write](model, tmp_path / "weights")
    if through_a_file:
        model.save(tmp_path / "again")
        model = averaged()
        model.load(tmp_path / "again")
    assert model.evaluate(X, Y, verbose=0, callbacks=[SwapEMAWeights()]) == [100, 10]
    fit(model)
    assert weight(model) == pytest.approx((10 + 8) / 2)


@pytest.mark.parametrize(
    ("hook", "write"),
    [(hook, write) for hook in ("on_epoch_end", "on_epoch_begin") for write in WRITES]
    + [(hook, write) for hook in ("on_train_batch_begin", "on_train_batch_end") for write in LOADS],
)
@pytest.mark.parametrize("swap", [[], [SwapEMAWeights(swap_on_epoch=True)]])
def test_weights_set_by_a_callback_restart_the_average(tmp_path, hook, write, swap):
    model, calls = averaged(), iter(range(3))
    setting = LambdaCallback(
        **{hook: lambda *_: next(calls) == 2 and WRITES[write](model, tmp_path / "weights")}
    )
    fit(model, *swap, setting, epochs=3)
    assert weight(model) == pytest.approx(10 if hook.endswith("end") else (10 + 8) / 2)


def test_weights_restored_after_a_divergence_stay():
    model = averaged()
    spoil = LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch == 2 and model.module.weight.data.fill_(1e30)
    )
    stop = EarlyStopping("loss", patience=5, restore_best_weights=True)
    fit(model, SwapEMAWeights(), stop, spoil, TerminateOnNaN(), epochs=4)
    fit(model)
    assert weight(model) == pytest.approx((RAW[1] + RAW[2]) / 2)


def test_a_clamp_after_each_batch_is_averaged_like_the_steps():
    model = averaged()
    fit(
        model,
        LambdaCallback(on_train_batch_end=lambda *_: model.module.weight.data.clamp_(min=0.7)),
        epochs=3,
    )
    assert weight(model) == pytest.approx((AVERAGE[1] + 0.7 * 0.8) / 2)


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_batch_end"])
def test_trying_other_weights_and_putting_them_back_keeps_the_average(hook):
    def try_others(*_):
        own = copy.deepcopy(model.module).state_dict()
        model.module.load_state_dict({"weight": torch.zeros(1, 1)})
        model.module.load_state_dict(own)
        pickle.dumps(model.module)

    model = averaged()
    fit(model, LambdaCallback(**{hook: try_others}), epochs=3)
    assert weight(model) == pytest.approx(AVERAGE[2])
    assert b"torchfit" not in pickle.dumps(model.module)


def test_a_refused_load_keeps_the_average(tmp_path):
    model = averaged()
    with pytest.raises(CrashError):
        fit(model, Crash(2, batch=0), epochs=3)
    build().save(tmp_path / "no average")
    with pytest.raises(ValueError, match="use_ema"):
        model.load(tmp_path / "no average")
    fit(model)
    assert weight(model) == pytest.approx(AVERAGE[2])
