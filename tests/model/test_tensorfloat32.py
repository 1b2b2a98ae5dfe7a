"""precision="tensorfloat32" holds for the length of a call, and leaves torch's switch as it was."""

import pytest
import torch

from tests.model.kit import Echo, compiled, table

X, _ = table()
PRODUCTS = torch.backends.cuda.matmul
CALLS = ["fit", "evaluate", "train_on_batch", "test_on_batch", "predict", "predict_on_batch"]


class Noting(Echo):
    seen = frozenset()

    def forward(self, x):
        self.seen |= {PRODUCTS.fp32_precision}
        return super().forward(x)


@pytest.fixture(autouse=True)
def _switch_put_back():
    yield
    PRODUCTS.allow_tf32, PRODUCTS.fp32_precision = False, "none"


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("precision", "expected"), [("tensorfloat32", "tf32"), ("float32", "none")])
def test_the_switch_is_on_during_each_call_alone(call, precision, expected):
    model = compiled(Noting(), "mse", precision=precision)
    getattr(model, call)(*[X] * (1 if call.startswith("predict") else 2))
    assert model.module.seen == {expected}
    assert (PRODUCTS.fp32_precision, torch.get_float32_matmul_precision()) == ("none", "highest")


@pytest.mark.parametrize(
    ("name", "value"), [("allow_tf32", True), ("fp32_precision", "tf32"), ("fp32_precision", "ieee")]
)
def test_the_users_own_setting_survives_an_error(name, value):
    setattr(PRODUCTS, name, value)
    with pytest.raises(ValueError, match="does not fit"):
        compiled(Noting(), "mse", precision="tensorfloat32").fit(X, X[:, :2])
    assert getattr(PRODUCTS, name) == value
