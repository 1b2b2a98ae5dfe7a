"""Mixed precision against the plain loop with autocast and GradScaler."""

import pytest
import torch
from torch import nn

import torchfit
from tests.model.kit import compiled, mlp, same_bits, snapshot, table, used

DTYPES = {"mixed_bfloat16": torch.bfloat16, "mixed_float16": torch.float16}


def overflow_once():
    factors = iter([1, 1, torch.inf])
    return lambda gradient: gradient * next(factors, 1)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("window", [1, 2])
def test_clipping_accumulation_and_a_schedule_match_the_plain_loop(precision, window):
    def setup(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    (x, y), ours, plain = table(64), mlp(), mlp()
    for module in (ours, plain):
        nn.init.normal_(module[-1].weight, std=0.01, generator=torch.Generator().manual_seed(0))
        if precision == "mixed_float16":
            module[0].bias.register_hook(overflow_once())
    model = torchfit.Model(ours)
    optimizer, our_schedule = setup(ours)
    model.compile(
        optimizer, nn.CrossEntropyLoss(), lr_schedule=our_schedule, lr_interval="step",
        precision=precision, global_clipnorm=0.5, gradient_accumulation_steps=window,
    )  # fmt: skip
    model.fit(x / 4, y, batch_size=8, epochs=3, shuffle=False, verbose=0)

    device = model.device
    optimizer, schedule = setup(plain.to(device))
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "mixed_float16")
    for rows in list(torch.arange(64).split(8 * window)) * 3:
        optimizer.zero_grad()
        for part in rows.split(8):
            with torch.autocast(device.type, DTYPES[precision]):
                output = plain(x[part].to(device) / 4)
            scaler.scale(nn.functional.cross_entropy(output.float(), y[part].to(device))).backward()
        scaler.unscale_(optimizer)
        for parameter in plain.parameters():
            parameter.grad /= window
        finite = nn.utils.clip_grad_norm_(plain.parameters(), 0.5).isfinite()
        scaler.step(optimizer)
        scaler.update()
        if finite:
            schedule.step()
    assert our_schedule.last_epoch == schedule.last_epoch == 24 // window - (precision == "mixed_float16")
    torch.testing.assert_close(snapshot(ours), snapshot(plain), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("precision", DTYPES)
def test_the_module_computes_in_half_and_the_loss_in_float32(precision):
    module, seen = mlp(), []
    module[-1].register_forward_hook(lambda layer, args, output: seen.append(output.dtype))

    def loss(prediction, target):
        seen.append(prediction.dtype)
        return nn.functional.cross_entropy(prediction, target)

    compiled(module, loss=loss, precision=precision).evaluate(*table(8), verbose=0)
    assert seen == [DTYPES[precision], torch.float32]


@pytest.mark.parametrize("precision", ["float32", *DTYPES])
def test_a_resumed_run_ends_with_the_same_bits(precision, tmp_path):
    class Crash(torchfit.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise KeyboardInterrupt

    def train(folder, *callbacks):
        model = compiled(mlp(dropout=0.3, norm=True), "sparse_categorical_crossentropy", precision=precision)
        backup = torchfit.callbacks.BackupAndRestore(tmp_path / folder, save_freq=40)
        history = model.fit(*table(404), batch_size=4, epochs=2, callbacks=[backup, *callbacks], verbose=0)
        is_captured = model.device.type == "cpu" and precision != "mixed_float16"
        assert ("captured step" in used(model, "fit")) == is_captured
        return snapshot(model.module), history.history

    with pytest.raises(KeyboardInterrupt):
        train("broken", Crash())
    resumed, whole = train("broken"), train("whole")
    assert same_bits(resumed[0], whole[0])
    assert resumed[1] == whole[1]
