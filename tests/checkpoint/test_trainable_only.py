import os
import zlib

import numpy as np
import pytest
import torch
from torch import nn

import torchfit
from tests.callbacks.support import Crash, CrashError, Script
from tests.checkpoint.support import SAFETENSORS
from torchfit._checkpoint import frozen
from torchfit.callbacks import (
    BackupAndRestore,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    SwapEMAWeights,
)

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
BASE_BYTES = 4 * 300 * 300
HEAD = {
    "4.weight",
    "4.bias",
    "2.running_mean",
    "2.running_var",
    "2.num_batches_tracked",
    "2.weight",
    "2.bias",
}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(seed=0, dtype=torch.float32, **arguments):
    torchfit.set_random_seed(seed)
    base = [nn.Linear(4, 300).requires_grad_(False), nn.Linear(300, 300).requires_grad_(False)]
    module = nn.Sequential(*base, nn.BatchNorm1d(300), nn.Dropout(0.1), nn.Linear(300, 1))
    model = torchfit.Model(module.to(dtype))
    model.compile(loss="mse", **arguments)
    return model


def fit(model, *callbacks, epochs=1):
    y = X.sum(1)
    model.fit(X, y, 4, epochs, verbose=0, callbacks=list(callbacks), validation_data=(X, y))
    return model


def assert_same(first, second):
    torch.testing.assert_close(first.module.state_dict(), second.module.state_dict(), rtol=0, atol=0)


def saved_keys(model):
    model.save_weights("part.pt", trainable_only=True)
    return set(torch.load("part.pt"))


@pytest.mark.parametrize("name", ["weights.pt", SAFETENSORS])
def test_a_small_file_gives_the_trained_module_back(name):
    trained, loaded = (
        fit(build(), ModelCheckpoint(name, save_weights_only=True, trainable_only=True)),
        build(),
    )
    loaded.load_weights(name)
    assert_same(loaded, trained)
    assert os.path.getsize(name) < BASE_BYTES / 10
    assert saved_keys(trained) == HEAD


def test_a_model_file_trains_on_and_has_a_version_that_the_release_refuses():
    trained, loaded = fit(build(), ModelCheckpoint("model.pt", trainable_only=True)), build()
    loaded.load("model.pt")
    for model in (trained, loaded):
        torchfit.set_random_seed(1)
        fit(model)
    assert_same(loaded, trained)
    assert os.path.getsize("model.pt") < BASE_BYTES / 10
    assert torch.load("model.pt")["format_version"] == 2


@pytest.mark.parametrize("name", ["weights.pt", SAFETENSORS])
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[170, 31].copy_(weight[170, 31].nextafter(weight.new_ones(()))),
        lambda weight: weight[-1, -1].neg_(),
        lambda weight: weight.copy_(weight.T.clone()),
        lambda weight: weight.copy_(weight.flip(0)),
    ],
)
def test_another_base_is_named_and_nothing_changes(name, change):
    trained = fit(build())
    trained.save_weights(name, trainable_only=True)
    other, untouched = build(), build()
    for model in (other, untouched):
        change(model.module[1].weight.data)
    with pytest.raises(ValueError, match=r"nothing was loaded:\n  1.weight has other values\nLoad"):
        other.load_weights(name)
    assert_same(other, untouched)
    with pytest.warns(UserWarning, match="1.weight has other values"):
        other.load_weights(name, skip_mismatch=True)
    assert other.module[4].weight.equal(trained.module[4].weight)


def test_a_base_of_another_dtype_says_so():
    saved_keys(build())
    with pytest.raises(ValueError, match=r"0.weight was float32\[300, 4\], and is now bfloat16"):
        build(dtype=torch.bfloat16).load_weights("part.pt")


def test_the_checksum_is_that_of_the_format_in_any_layout():
    weight = torch.arange(6000, dtype=torch.float32).view(10, 6, 10, 10)
    shifted = torch.cat([torch.zeros(1), weight.flatten()])[1:].view_as(weight)
    layouts = [weight, weight.contiguous(memory_format=torch.channels_last), shifted]
    raw = weight.numpy().tobytes()
    table = np.frombuffer(raw[: 2 * 8168], "<i8").reshape(2, 1021)
    expected = zlib.crc32(table.sum(0).tobytes() + table.sum(1).tobytes() + raw[2 * 8168 :])
    assert set(map(frozen.checksum, layouts)) == {f"float32[10, 6, 10, 10] {expected:08x}"}


@pytest.mark.parametrize("train", [fit, lambda model: model.train_on_batch(X, X.sum(1))])
def test_weights_that_were_trained_and_frozen_later_stay_also_in_the_next_run(train):
    model, later = build(), build()
    model.module[0].requires_grad_(True)
    train(model)
    model.module[0].requires_grad_(False)
    assert saved_keys(fit(wrapped_again(model))) == HEAD | {"0.weight", "0.bias"}
    later.load_weights("part.pt")
    assert saved_keys(fit(later)) == HEAD | {"0.weight", "0.bias"}


def wrapped_again(model):
    again = torchfit.Model(model.module)
    again.compile(loss="mse")
    return again


@pytest.mark.parametrize("part", [slice(None), 170, (slice(None), 31), (170, 31)])
def test_a_frozen_weight_that_is_written_through_data_stays(part):
    model = build()
    fit(model, LambdaCallback(on_epoch_end=lambda *_: model.module[1].weight.data[part].mul_(0.9)))
    assert saved_keys(model) == HEAD | {"1.weight"}


def test_the_base_may_be_loaded_after_wrapping_and_frozen_by_a_callback():
    build(seed=1).save_weights("base.pt")
    model = build()
    model.module.requires_grad_(True)
    model.load_weights("base.pt")
    fit(model, LambdaCallback(on_train_begin=lambda _: model.module[:2].requires_grad_(False)))
    assert saved_keys(model) == HEAD


@pytest.mark.parametrize("name", ["weights.pt", SAFETENSORS])
def test_tied_weights_large_buffers_and_wrappers(name):
    def tied():
        torch.manual_seed(0)
        module = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))
        module[1].weight, module[3].weight = module[0].weight.requires_grad_(False), module[2].weight
        module.register_buffer("table", torch.randn(300, 300))
        module.register_buffer("queue", torch.zeros(300, 300))
        return module

    model, loaded = torchfit.Model(tied()), torchfit.Model(nn.DataParallel(tied()))
    model.compile(loss="mse")
    push = LambdaCallback(on_epoch_end=lambda *_: model.module.queue[7, 7].add_(1))
    model.fit(X, X, verbose=0, callbacks=[push])
    assert saved_keys(model) == {"2.weight", "3.weight", "queue"}
    model.save_weights(name, trainable_only=True)
    loaded.load_weights(name)
    torch.testing.assert_close(loaded.module.module.state_dict(), model.module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("crash", [Crash(1, 3), Crash(3, 1)])
def test_a_small_backup_resumes_to_the_same_bits(dtype, crash):
    def run(*more):
        model = build(dtype=dtype, use_ema=True)
        thaw = LambdaCallback(on_epoch_begin=lambda epoch, _: model.module[0].requires_grad_(epoch == 1))
        callbacks = [thaw, SwapEMAWeights(), Script(val_loss=[3.0, 2.0, 1.0, 4.0])]
        callbacks += [EarlyStopping(patience=9, restore_best_weights=True)]
        return fit(model, *callbacks, BackupAndRestore("backup", 1, trainable_only=True), *more, epochs=4)

    with pytest.raises(CrashError):
        run(crash)
    assert os.path.getsize("backup/torchfit-backup.pt") < BASE_BYTES / 3
    assert torch.load("backup/torchfit-backup.pt")["format_version"] == 2
    build(dtype=dtype).load_weights("backup/torchfit-backup.pt")
    epochs = []
    resumed = run(LambdaCallback(on_epoch_end=lambda epoch, _: epochs.append(epoch)))
    assert epochs[0] == crash.at[0]
    assert_same(resumed, run())
    assert saved_keys(resumed) == HEAD | {"0.weight", "0.bias"}


def test_a_backup_of_another_base_is_refused():
    with pytest.raises(CrashError):
        fit(build(), BackupAndRestore("backup", 1, trainable_only=True), Crash(0, 2))
    other = build(seed=1)
    with pytest.raises(ValueError, match=r"the frozen weight 0\.weight has other values"):
        fit(other, BackupAndRestore("backup"))
    assert_same(other, build(seed=1))
