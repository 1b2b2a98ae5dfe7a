"""What only a GPU can show. The rest of the suite also runs on one where it is present."""

import warnings

import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.model.kit import compiled, mlp, table

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
SPARSE = "sparse_categorical_crossentropy"


def test_the_default_device_is_the_gpu_and_the_data_stays_on_the_host():
    x, y = table()
    model = compiled(mlp(), nn.CrossEntropyLoss(weight=torch.ones(3)), ["accuracy"])
    model.fit([(x, y)], verbose=0)
    assert (model.device.type, model.module[0].weight.is_cuda, x.is_cpu) == ("cuda", True, True)


@pytest.mark.parametrize("streamed", [False, True])
def test_steps_do_not_wait_for_the_gpu(streamed):
    x, y = table(4000)
    data = list(zip(x.split(4), y.split(4), strict=True)) if streamed else DataLoader(TensorDataset(x, y), 4)
    model = compiled(mlp(), SPARSE, ["accuracy", "f1"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model.fit(data, verbose=0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 0 < sum("synchroniz" in str(one.message) for one in caught) < 100


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_late_bad_label_is_an_error_that_leaves_the_gpu_usable(device):
    x, y = (part.to(device) for part in table())
    model = compiled(mlp(), nn.CrossEntropyLoss())
    with pytest.raises(ValueError, match="3 classes"):
        model.fit([(x, y), (x, y + 1)], verbose=0)
    assert model.evaluate(x, y, verbose=0) > 0


def test_a_scikit_learn_metric_gets_host_tensors():
    def f1(y_true, y_pred):
        return f1_score(y_true, y_pred.argmax(1), average="macro")

    _, theirs, ours = compiled(mlp(), SPARSE, [f1, "f1_macro"]).evaluate(*table(), verbose=0)
    assert theirs == pytest.approx(ours)


def test_a_module_spread_over_devices_stays_where_it_is():
    class Spread(nn.Module):
        def __init__(self):
            super().__init__()
            self.near, self.far = nn.Linear(4, 8), nn.Linear(8, 3).cuda()

        def forward(self, x):
            return self.far(self.near(x).cuda())

    model = compiled(Spread(), SPARSE, ["accuracy"], learning_rate=0.05, global_clipnorm=1.0)
    accuracy = model.fit(*table(400), batch_size=4, epochs=2, verbose=0).history["accuracy"]
    assert accuracy[-1] > 0.8
    assert (model.module.near.weight.is_cpu, model.module.far.weight.is_cuda) == (True, True)


def test_an_optimizer_built_before_the_move_follows_its_parameters():
    module = mlp()
    model = compiled(module, torch.optim.Adagrad(module.parameters(), lr=0.1), SPARSE)
    losses = model.fit(*table(), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
