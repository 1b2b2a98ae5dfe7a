"""Everything that computes follows the model to its device, and gives the CPU's results there."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from tests.device.support import (
    DEVICE,
    FLAGS,
    SPARSE,
    X,
    Y,
    assert_as_on_the_cpu,
    batches,
    compiled,
    fit,
    mlp,
    passing_on,
)
from torchfit.callbacks import BackupAndRestore, LambdaCallback


class Hits:
    name = "hits"

    def reset_state(self):
        self.total = self.rows = 0

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total += (y_pred.argmax(1) == y_true).sum()
        self.rows += len(y_true)

    def result(self):
        return self.total / self.rows


class HitsInATensor(Hits):
    def reset_state(self):
        self.total, self.rows = torch.zeros(1), 0


class HitsInANumber(Hits):
    def reset_state(self):
        self.total, self.rows = torch.zeros(()), 0


class HitsInFloat64(Hits):
    def reset_state(self):
        self.total, self.rows = torch.full([1], 1e9, dtype=torch.float64), 0  # too large for float32 to count

    def result(self):
        return (self.total - 1e9) / self.rows


class HitsInNumpy(Hits):
    def update_state(self, y_true, y_pred, sample_weight=None):
        self.rows += len(y_true)  # before the line that fails on a device
        self.total += (np.asarray(y_pred).argmax(1) == np.asarray(y_true)).sum()


class HitsAtTheEnd(Hits):
    def reset_state(self):
        self.hits = []

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.hits.append(y_pred.argmax(1) == y_true)

    def result(self):
        return np.concatenate(self.hits).mean()


class Cost(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cost", torch.tensor([1.0, 2, 3]))

    def forward(self, y_pred, y_true):
        return y_pred.softmax(1) @ self.cost


def cost_on_the_host(y_true, y_pred):
    return y_pred.softmax(1) @ torch.tensor([1.0, 2, 3])


def share_in_numpy(y_true, y_pred):
    return (np.asarray(y_pred).argmax(1) == np.asarray(y_true)).mean()


def accuracy_of_torchmetrics():
    return pytest.importorskip("torchmetrics").Accuracy("multiclass", num_classes=3)


def torchmetrics_in_numpy():
    class Largest(pytest.importorskip("torchmetrics").Metric):
        def __init__(self):
            super().__init__()
            self.add_state("largest", torch.zeros(()), "max")

        def update(self, preds, target):
            self.largest = self.largest.clamp(min=float(np.asarray(preds).max()))

        def compute(self):
            return self.largest

    return Largest()


METRICS = [
    torchmetrics_in_numpy,
    *(Hits, HitsInATensor, HitsInFloat64, HitsInNumpy, HitsAtTheEnd, Cost, accuracy_of_torchmetrics),
    lambda: nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 3])),
    lambda: cost_on_the_host,
    lambda: share_in_numpy,
    lambda: ["accuracy", "f1", "auc", torchfit.metrics.MeanIoU(3)],
]


def resumed(build, folder):
    """The logs of a `fit` that was interrupted in the middle of its epoch, and then run again."""

    def interrupt(batch, logs):
        if batch == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(build(), callbacks=[BackupAndRestore(folder, 2), LambdaCallback(on_train_batch_end=interrupt)])
    return fit(build(), callbacks=[BackupAndRestore(folder, 2)])


def test_the_model_takes_the_accelerator_and_the_data_stays_on_the_host():
    model, x = compiled(loss=nn.CrossEntropyLoss(weight=torch.ones(3))), X.clone()
    model.fit([(x, Y)], verbose=0)
    assert (model.device.type, model.module[0].weight.device, x.is_cpu) == (DEVICE.type, model.device, True)


def test_eager_training_gives_the_plain_loops_bits():
    twin = mlp().to(DEVICE)
    optimizer = torch.optim.Adam(twin.parameters())
    for x, y in zip(X.split(8), Y.split(8), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(twin(x.to(DEVICE)), y.to(DEVICE)).backward()
        optimizer.step()
    fit(model := compiled(loss=nn.CrossEntropyLoss(), optimizer=torch.optim.Adam, run_eagerly=True))
    assert all(map(torch.equal, model.module.parameters(), twin.parameters()))


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({"metrics": ["accuracy", "f1", "auc"]}, {"validation_split": 0.25}),
        ({"weighted_metrics": ["accuracy", "f1"]}, {"sample_weight": np.linspace(0, 1, 96)}),
        ({"weighted_metrics": ["accuracy"]}, {"class_weight": "balanced"}),
        ({"use_ema": True, "global_clipnorm": 0.1, "gradient_accumulation_steps": 5}, {}),
        ({"clipnorm": 0.1, "optimizer": "sgd", "lr_schedule": "cosine"}, {"x": X.double().numpy()}),
    ],
)
def test_training_agrees_with_the_cpu(settings, arguments):
    assert_as_on_the_cpu(lambda device: fit(compiled(device=device, **settings), epochs=2, **arguments))


def test_the_fused_optimizer_gives_way_to_a_stock_step_and_back():
    def run(device):
        model = compiled(device=device, learning_rate=0.05)
        extra = LambdaCallback(on_epoch_end=lambda *_: [model.optimizer.step() for _ in range(20)])
        logs = fit(model, epochs=2, callbacks=[extra])
        assert model.plan.calls["fit"]["fused optimizer"].used
        return logs

    assert_as_on_the_cpu(run, rel=1e-3)


@pytest.mark.parametrize("make", METRICS)
def test_a_metric_that_works_on_the_cpu_works_on_the_device_and_resumes(make, tmp_path):
    expected = pytest.approx(fit(compiled(device="cpu", metrics=[make()])), rel=1e-4)
    assert fit(compiled(metrics=[make()])) == expected
    assert resumed(lambda: compiled(metrics=[make()]), tmp_path) == expected


@pytest.mark.parametrize("make", METRICS)
def test_a_metric_follows_each_move(make):
    model = compiled(device="cpu", metrics=[make()])
    expected = pytest.approx(model.evaluate(X, Y, verbose=0), rel=1e-4)
    assert model.to(DEVICE).evaluate(X, Y, verbose=0) == expected
    assert model.to("cpu").evaluate(X, Y, verbose=0) == expected


@pytest.mark.parametrize("make", [Hits, HitsInATensor, torchfit.metrics.SparseCategoricalAccuracy])
def test_a_steps_own_tracker_resumes(make, tmp_path):
    class Tracking(torchfit.Model):
        def __init__(self, *args):
            super().__init__(*args)
            self.hits = make()

        def train_step(self, data):
            pair = data[1], self.module(data[0]).detach()
            self.hits.update_state(*(one.cpu() if make is HitsInATensor else one for one in pair))
            return super().train_step(data)

    assert resumed(lambda: compiled(kind=Tracking), tmp_path) == pytest.approx(fit(compiled(kind=Tracking)))


def test_an_optimizers_tensors_in_its_groups_resume(tmp_path):
    class Adapting(torch.optim.SGD):
        def step(self):
            [group] = self.param_groups
            gradient = group["params"][0].grad
            group["lr"] = 0.1 / group.setdefault("total", gradient.new_ones(())).add_(gradient.norm()).item()
            super().step()

    assert resumed(lambda: compiled(optimizer=Adapting), tmp_path) == fit(compiled(optimizer=Adapting))


@pytest.mark.parametrize("kind", [torchfit.Model, passing_on("train_step"), passing_on("compute_loss")])
def test_a_run_with_dropout_resumes_bit_for_bit(kind, tmp_path):
    def build():
        return compiled(mlp().insert(1, nn.Dropout()), kind=kind, metrics=["f1", "auc"], use_ema=True)

    assert resumed(build, tmp_path) == fit(build())


def test_validation_draws_apart_from_training():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    def loss(**arguments):
        return fit(compiled(mlp().append(Noisy())), epochs=2, **arguments)["loss"]

    assert loss(validation_data=(X, Y)) == loss()


def test_a_logged_parameter_is_averaged_over_the_steps():
    class Logging(torchfit.Model):
        def train_step(self, data):
            return {**super().train_step(data), "bias": self.module[2].bias}

    settings = {"kind": Logging, "optimizer": "sgd", "learning_rate": 0.02}
    assert_as_on_the_cpu(lambda device: fit(compiled(mlp(1), "mse", device=device, **settings), X, FLAGS + 5))


def test_a_loss_that_is_a_view_of_a_parameter_is_averaged_over_the_steps():
    class Shrinking(nn.Linear):
        def forward(self, x, labels):
            return {"loss": self.bias[0]}

    def run(device):
        torch.manual_seed(0)
        return fit(compiled(Shrinking(1, 1), None, device=device, learning_rate=0.1))

    assert_as_on_the_cpu(run)


class Adversarial(torchfit.Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.teacher, self.critic = mlp().requires_grad_(False), nn.Linear(3, 1)
        self.critics_optimizer = torch.optim.Adam(self.critic.parameters())

    def train_step(self, data):
        self.critics_optimizer.zero_grad()
        (loss := self.critic(self.teacher(data[0])).square().mean()).backward()
        self.critics_optimizer.step()
        return {**super().train_step(data), "critic": loss}


@pytest.mark.parametrize(
    "settings",
    [{"kind": Adversarial}, {"use_ema": True}, {"optimizer": torch.optim.Adagrad}, {"lr_schedule": "cosine"}],
)
@pytest.mark.parametrize("first", ["cpu", None])
def test_training_goes_on_after_a_move(first, settings):
    moving, staying = compiled(device=first, **settings), compiled(device="cpu", **settings)
    fit(moving), fit(staying)
    assert fit(moving.to("cpu" if first is None else DEVICE)) == pytest.approx(fit(staying), rel=1e-4)


def test_gradients_that_wait_for_their_update_move_too():
    def run(device):
        model = compiled(device="cpu", gradient_accumulation_steps=2)
        model.train_on_batch(X[:8], Y[:8])
        model.to(device or DEVICE).train_on_batch(X[8:], Y[8:])
        return model.evaluate(X, Y, verbose=0)

    assert_as_on_the_cpu(run)


@pytest.mark.parametrize("first", ["cpu", None])
def test_the_gradient_scaler_moves_with_its_scale(first, tmp_path):
    def scale():
        model.save(tmp_path / "model.pt")
        return torch.load(tmp_path / "model.pt")["optimization"]["scaler"]["scale"]

    model = compiled(mlp(1), "mse", device=first, precision="mixed_float16")
    fit(model, X, FLAGS + 100)
    before = scale()
    fit(model.to("cpu" if first is None else DEVICE), X, FLAGS)
    assert scale() == before < 2**16


@pytest.mark.parametrize(
    "call", ["__call__", "predict_on_batch", "summary", "test_on_batch", "train_on_batch"]
)
def test_every_call_brings_the_module_back(call):
    model = compiled()
    arguments = (X, Y) if call in ("test_on_batch", "train_on_batch") else (X,)
    getattr(model, call)(*arguments)
    model.module.cpu()
    getattr(model, call)(*arguments)
    assert model.module[0].weight.device == model.device


def test_calling_the_model_moves_its_inputs():
    model = torchfit.Model(nn.Bilinear(8, 8, 3))
    assert model(X, input2=X).device == model.device


def test_calling_the_model_keeps_a_state_and_what_the_caller_has_placed():
    class Counting(nn.Linear):
        def forward(self, x, state, lengths):
            state["calls"] += 1
            return lengths.device.type

    model, state = torchfit.Model(Counting(8, 3)), {"calls": torch.zeros(())}
    assert [model(x, state, Y) for x in (X, X.to(DEVICE))] == [DEVICE.type, "cpu"]
    assert state["calls"] == 2


def test_torchmetrics_trackers_and_parameters_that_a_subclass_holds_follow():
    class Holding(torchfit.Model):
        def __init__(self, *args):
            super().__init__(*args)
            self.accuracy, self.hits = accuracy_of_torchmetrics(), HitsInANumber()
            self.shift = nn.Parameter(torch.zeros(3))
            self.own = torch.optim.Adam([self.shift], 0.1)

        def train_step(self, data):
            self.own.zero_grad()
            F.cross_entropy(output := self(data[0]).detach() + self.shift, data[1]).backward()
            self.own.step()
            self.hits.update_state(data[1], output)
            return {**super().train_step(data), "accuracy": self.accuracy(output, data[1])}

    def run(device):
        fit(model := compiled(kind=Holding, device=device))
        return fit(model.to("cpu"))

    assert_as_on_the_cpu(run)


def test_an_optimizer_that_wraps_another_moves_too():
    lookahead = pytest.importorskip("timm.optim").Lookahead

    def run(device):
        fit(model := compiled(device="cpu", optimizer=lambda weights: lookahead(torch.optim.Adam(weights))))
        return fit(model.to(device or DEVICE))

    assert_as_on_the_cpu(run)


def test_checking_ids_leaves_a_parametrized_embedding_alone():
    def run(device):
        torch.manual_seed(0)
        module = nn.utils.parametrizations.spectral_norm(nn.Embedding(20, 3))
        return fit(compiled(module, device=device, learning_rate=0.3), Y, Y)

    assert_as_on_the_cpu(run)


def test_an_embedding_may_run_under_vmap():
    class Mapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.eye(3), freeze=False)

        def forward(self, ids):
            return torch.vmap(self.table)(ids)

    assert_as_on_the_cpu(lambda device: fit(compiled(Mapped(), device=device), Y, Y))


def test_metrics_of_whole_vectors_on_labels_that_are_on_the_device():
    def run(device):
        model = compiled(
            loss="bce", device=device, metrics=["cosine_similarity", torchfit.metrics.PearsonCorrelation()]
        )
        return fit(model, batches(6, X, F.one_hot(Y).float().to(model.device)), None)

    assert_as_on_the_cpu(run)


def test_a_module_spread_over_devices_stays_where_it_is():
    class Spread(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.near, self.far = nn.Linear(8, 8), nn.Linear(8, 3).to(DEVICE)

        def forward(self, x):
            return self.far(self.near(x).to(self.far.weight.device))

    settings = {"metrics": ["accuracy", "auc", Hits()], "global_clipnorm": 1.0}
    spread = compiled(Spread(), **settings)
    assert fit(spread) == pytest.approx(fit(compiled(Spread(), device="cpu", **settings)), rel=1e-4)
    assert (spread.module.near.weight.is_cpu, spread.module.far.weight.is_cpu) == (True, False)


def test_an_optimizer_built_before_the_move_follows_its_parameters():
    def run(device):
        module = mlp()
        return fit(
            compiled(module, device=device, optimizer=torch.optim.Adagrad(module.parameters(), lr=0.1))
        )

    assert_as_on_the_cpu(run)


def test_files_and_copies_cross_devices(tmp_path):
    model, on_the_cpu = compiled(), compiled(device="cpu")
    fit(model)
    model.save(tmp_path / "model.pt")
    on_the_cpu.load(tmp_path / "model.pt")
    twins = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    assert fit(twins[0]) == fit(twins[1]) == fit(model) == pytest.approx(fit(on_the_cpu), rel=1e-4)


class WritingItOut(torchfit.Model):
    def train_step(self, data):
        self.optimizer.zero_grad()
        self.compute_loss(*data, self.module(data[0])).backward()
        self.optimizer.step()


@pytest.mark.parametrize("kind", [passing_on("train_step"), passing_on("compute_loss"), WritingItOut])
def test_the_compiled_loss_runs_outside_autocast(kind):
    def run(kind):
        module = mlp(1).append(nn.Sigmoid())
        return fit(compiled(module, nn.BCELoss(), kind=kind, precision="mixed_bfloat16"), X, FLAGS)

    assert run(kind) == pytest.approx(run(torchfit.Model), rel=1e-2)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_gradients_pass_through_a_recurrent_layer_in_eval_mode(layer):
    class Reading(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.front = nn.Linear(1, 4)
            self.frozen = layer(4, 3, 2, batch_first=True, dropout=0.5).requires_grad_(False).eval()

        def forward(self, x):
            return self.frozen(self.front(x[..., None]))[0][:, -1]

    assert_as_on_the_cpu(lambda device: fit(compiled(Reading(), device=device), X[:16], Y[:16]), rel=1e-3)
    fit(model := compiled(Reading()), X[:8], Y[:8])
    assert (model.module.frozen.training, model.module.frozen.dropout) == (False, 0.5)


def test_the_tools_run():
    model = compiled(loss=SPARSE, metrics=["accuracy"])
    assert model.predict_proba(X, verbose=0).sum(1) == pytest.approx(1)
    assert model.find_batch_size(X, Y) == 64
    assert "accuracy" in str(model.report(X, Y))
