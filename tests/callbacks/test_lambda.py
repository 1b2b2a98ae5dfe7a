import pytest

from tests.callbacks.support import build, fit
from torchfit.callbacks import LambdaCallback


def test_hooks_by_position_keyword_and_alias():
    calls = []
    callback = LambdaCallback(
        lambda epoch, logs: calls.append(("begin", epoch)),
        on_batch_end=lambda batch, logs: calls.append((batch, logs["loss"])),
        on_test_end=lambda logs: calls.append("tested"),
    )
    assert set(vars(callback)) == {"on_epoch_begin", "on_batch_end", "on_test_end"}
    fit(build(), callback)
    assert calls == [("begin", 0), (0, 1), "tested"]


def test_mistakes():
    with pytest.raises(ValueError, match="Did you mean 'on_epoch_end'"):
        LambdaCallback(on_epoch_ends=print)
    with pytest.raises(TypeError, match="on_train_end"):
        LambdaCallback(on_train_end="print")
