import pytest

from tests.callbacks.support import Crash, CrashError, Script, build, fit, saved_weight, weight
from torchfit.callbacks import (
    BackupAndRestore,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    SwapEMAWeights,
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
