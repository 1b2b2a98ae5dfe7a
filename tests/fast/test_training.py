"""The captured step trains as the reference step does, and steps aside for the user's code."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ChainedScheduler, LambdaLR, StepLR
from torch.utils.data import DataLoader, Dataset, Subset

import torchfit
from tests.fast.support import ROWS, SPARSE, train_both
from tests.model.kit import compiled, mlp, snapshot, table
from torchfit._fast import training
from torchfit.callbacks import BackupAndRestore, LambdaCallback, SwapEMAWeights

pytestmark = pytest.mark.usefixtures("unproven_paths")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer, self.idle = nn.Linear(4, 4), nn.Linear(4, 3), nn.Linear(1, 1)
        self.first, self.second = nn.Parameter(torch.zeros(4, 3)), nn.Parameter(torch.ones(4, 3))
        self.scale = 0.5
        self.register_buffer("expanded", torch.ones(1).expand(3))

    def forward(self, x):
        hidden = F.gelu(self.inner(x.mul_(2))) * self.scale
        hidden += x
        return self.outer(F.dropout(hidden, 0.2, self.training)) + x @ (self.first + self.second)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3, padding=2, bias=False), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.out = nn.BatchNorm2d(4), nn.Linear(16, 3)

    def forward(self, x):
        x = F.dropout(self.norm(self.first(x.view(-1, 1, 2, 2))).tanh(), 0.2, self.training)
        x = F.max_pool2d(F.dropout2d(self.second(x), 0.2, self.training), 2)
        return self.out(x.view(-1, 16))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.cell = nn.Embedding(2, 4), kind(4, 3, batch_first=True)
        self.looks_up = not torch.accelerator.is_available()  # there an Embedding rules a graph out
        self.embed = self.embed if self.looks_up else nn.Linear(1, 4)

    def forward(self, x):
        return self.cell(self.embed((x > 0).long() if self.looks_up else x[..., None]))[0][:, -1]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.out = nn.Linear(1, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, x):
        return self.out(self.layer(self.up(x.unsqueeze(-1))).mean(1))


@pytest.mark.parametrize(
    "build",
    [lambda: mlp(dropout=0.3, norm=True), Residual, Convolutional, Attending]
    + [partial(Recurrent, kind) for kind in (nn.LSTM, nn.GRU, nn.RNN)],
)
def test_modules_train_as_in_the_reference(build):
    assert train_both(build) == (True, "")


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({"optimizer": "adam", "lr_schedule": "cosine", "use_ema": True}, {}),
        ({"optimizer": "rmsprop", "global_clipnorm": 0.1}, {"validation_split": 0.1}),
        ({"clipnorm": 0.1, "weighted_metrics": ["f1"]}, {"sample_weight": torch.linspace(0, 2, ROWS)}),
        ({}, {"class_weight": "balanced"}),
        ({"loss": nn.CrossEntropyLoss()}, {"y": torch.arange(ROWS) // 8 % 2 * -100, "shuffle": False}),
        ({"loss": "mse", "metrics": ["mae"]}, {"y": torch.ones(ROWS, 3).double()}),
        ({"precision": "mixed_bfloat16"}, {}),
        ({}, {"x": table(6)[0], "y": table(6)[1], "epochs": 100}),
    ],
)
def test_settings_apply_as_in_the_reference(settings, arguments):
    assert train_both(Residual, settings, arguments) == (True, "")


class Counting(Residual):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class Branching(Residual):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Masking(Residual):
    def forward(self, x):
        return super().forward(x) + x[x > 0].sum()


class Windows(Residual):
    def forward(self, x):
        return self.outer(x.as_strided(x.shape, (1, len(x)), x.storage_offset()))


class BranchingOnWeights(Residual):
    def forward(self, x):
        return super().forward(x if self.inner(x).sum() > 0 else -x)


class BranchingAtRandom(Residual):
    def forward(self, x):
        return super().forward(x if torch.rand(()) > 0.5 else -x)


class CheckingNormalised(Residual):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, affine=False)

    def forward(self, x):
        x = self.norm(x)
        assert not x.isnan().any()
        return self.outer(x)


class Gated(Convolutional):
    """It has eight paths, and draws random numbers and moves statistics before it chooses one."""

    def forward(self, x):
        output = super().forward(x)
        for column in range(3):
            output = output * 0.5 if x[0, column] > 0 else output + x[:, :3]
        return output


@pytest.mark.parametrize("most", [3, 16])
def test_a_branch_on_the_batch_is_taken_anew_for_each_batch(most, monkeypatch):
    monkeypatch.setattr(training, "_MOST_PATHS", most)
    recordings = count_recordings(monkeypatch)
    is_on_host = not torch.accelerator.is_available()
    assert train_both(Gated).used == is_on_host
    assert len(recordings) == min(most, 8) or not is_on_host


@pytest.mark.skipif(torch.accelerator.is_available(), reason="A graph cannot hold a branch.")
@pytest.mark.parametrize("loss", [SPARSE, None])
def test_a_hugging_face_model_is_replayed_with_and_without_padding(loss, monkeypatch):
    transformers, recordings = pytest.importorskip("transformers"), count_recordings(monkeypatch)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=20, num_labels=3, **sizes)
    mask = (torch.arange(6) < torch.tensor([6] * 6 + [3])[:, None]).long().repeat(ROWS // 7, 1)
    x = {"input_ids": torch.arange(mask.numel()).view_as(mask) % 20, "attention_mask": mask}
    build = partial(transformers.BertForSequenceClassification, config)
    assert train_both(build, {"loss": loss}, {"x": x, "epochs": 1}).used
    assert len(recordings) == 2


def test_batches_of_a_few_recurring_shapes_are_all_recorded(monkeypatch):
    recordings, (x, y) = count_recordings(monkeypatch), table(1205)
    sizes = [3, 4, 5] * 100 + [1, 2, 2]
    batches = list(zip(x.split(sizes), y.split(sizes), strict=True))
    assert train_both(Residual, arguments={"x": batches, "y": None, "batch_size": None}).used
    assert len(recordings) == 3


@pytest.mark.parametrize(
    "build",
    [Counting, Branching, BranchingOnWeights, BranchingAtRandom, CheckingNormalised, Masking, Windows],
)
def test_state_and_branches_in_forward_still_run(build):
    assert not train_both(build).used


def hook_module(model):
    calls = iter(range(1, 10**6))
    model.module.outer.register_forward_hook(lambda module, args, output: output / next(calls))


def hook_parameter(model):
    calls = iter(range(1, 10**6))
    model.module.outer.weight.register_hook(lambda gradient: gradient / next(calls))


def change_between_batches(model):
    return LambdaCallback(on_train_batch_end=lambda batch, logs: setattr(model.module, "scale", batch % 3))


@pytest.mark.parametrize("prepare", [hook_module, hook_parameter, change_between_batches])
def test_hooks_still_run(prepare):
    assert not train_both(Residual, prepare=prepare).used


def test_a_loss_with_state_still_runs():
    calls = []

    def loss(prediction, target):
        calls.append(None)
        return F.cross_entropy(prediction, target) * (len(calls) % 2)

    assert not train_both(Residual, {"loss": loss}).used
    assert len(calls) == 2 * 2 * 102


def test_changes_between_epochs_are_obeyed():
    def prepare(model):
        def change(epoch, logs):
            model.module.scale = 2.0
            model.module.inner.requires_grad_(False)
            model.optimizer.learning_rate = 0.03

        return LambdaCallback(on_epoch_end=change)

    assert train_both(Residual, prepare=prepare).used


def anneal(model):
    model.module.scale *= 0.99


def by_an_optimizer_hook(model):
    model.optimizer.register_step_post_hook(lambda *_: anneal(model))


def test_an_optimizer_hook_may_change_the_module():
    assert not train_both(Residual, prepare=by_an_optimizer_hook).used


class Annealing(StepLR):
    def step(self):
        anneal(self.owner())
        super().step()


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize("kind", ["class", "function", "chained"])
def test_a_schedule_may_change_the_module(kind, interval):
    models = []

    def schedule(optimizer, total):
        if kind == "class":
            return type("Owned", (Annealing,), {"owner": lambda _: models[-1]})(optimizer, 50)
        scheduler = LambdaLR(optimizer, lambda step: anneal(models[-1]) or 1.0)
        return ChainedScheduler([scheduler]) if kind == "chained" else scheduler

    choice = train_both(Residual, {"lr_schedule": schedule, "lr_interval": interval}, prepare=models.append)
    assert choice.used == (interval == "epoch")


@pytest.mark.parametrize(
    "schedule", ["onecycle", lambda one, total: LambdaLR(one, lambda step: 1 - step / total)]
)
def test_a_pure_schedule_keeps_the_recording(schedule):
    assert train_both(Residual, {"lr_schedule": schedule}).used


def focal(prediction, target):
    losses = F.cross_entropy(prediction, target, reduction="none")
    return (1 - torch.exp(-losses)) ** 2 * losses


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, prediction, target):
        return F.cross_entropy(prediction / self.temperature, target)


def test_a_pure_loss_function_is_recorded():
    assert train_both(Residual, {"loss": focal}) == (True, "")


def test_the_parameters_of_a_pure_loss_are_trained():
    temperatures = []
    for eagerly in (True, False):
        torch.manual_seed(0)
        model = compiled(mlp(), loss := Tempered(), run_eagerly=eagerly)
        model.fit(*table(ROWS), batch_size=4, verbose=0)
        temperatures.append(loss.temperature.item())
    assert model.plan.calls["fit"]["captured step"].used
    assert temperatures[1] == pytest.approx(temperatures[0], rel=1e-4) != 1


def test_a_network_that_the_loss_calls_gets_its_gradients():
    def gradient(eagerly):
        torch.manual_seed(0)
        critic = torchfit.Model(nn.Linear(3, 3)).module
        model = compiled(mlp(), lambda output, y: F.cross_entropy(critic(output), y), run_eagerly=eagerly)
        model.fit(*table(400), batch_size=4, verbose=0)
        return critic.weight.grad

    torch.testing.assert_close(gradient(False), gradient(True), rtol=1e-3, atol=1e-3)


class Exempt(Residual):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return super().forward(x)


def test_the_users_own_autocast_leaves_exempt_layers_alone():
    with torch.autocast("cpu"):
        train_both(Exempt)


def test_buffers_that_cannot_be_written_are_not():
    def build():
        module = Residual()
        with torch.inference_mode():
            module.register_buffer("constant", torch.ones(3))
        return module

    assert train_both(build).used


class OwnLoss(Residual):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def test_a_module_that_computes_its_loss_is_recorded():
    assert train_both(OwnLoss, {"loss": None}) == (True, "")


class Samples(Dataset):
    def __init__(self):
        self.x, self.y = table(ROWS)
        self.y[100:130] = -100

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.x[index] * 1, self.y[index]


class Drawing(Samples):
    def __getitem__(self, index):
        return self.x[index] * np.random.RandomState(index).rand(), self.y[index]


def ready_mappings():
    return [
        dict(list({"x": x, "y": y}.items())[:: (-1) ** n])
        for n, (x, y) in enumerate(DataLoader(Samples(), 4))
    ]


@pytest.mark.parametrize(
    ("data", "used"),
    [
        (lambda: DataLoader(Samples(), 4, shuffle=True), True),
        (lambda: Subset(Samples(), range(ROWS)), True),
        (lambda: DataLoader(Drawing(), 4, num_workers=1), True),
        (lambda: DataLoader(Drawing(), 4), True),
        (ready_mappings, True),
    ],
)
def test_batches_that_are_read_one_by_one(data, used):
    arguments = {"x": (x := data()), "y": None, "batch_size": 4 if isinstance(x, Dataset) else None}
    assert train_both(Residual, {"metrics": ["accuracy", "f1"]}, arguments).used == used


def test_a_data_set_may_change_the_module():
    models = []

    class Curriculum(Samples):
        def __getitem__(self, index):
            models[-1].module.scale = index / ROWS
            return super().__getitem__(index)

    assert not train_both(Residual, arguments={"x": Curriculum(), "y": None}, prepare=models.append).used


def test_a_late_bad_label_or_id_is_explained():
    data, model = Samples(), compiled(mlp(), SPARSE)
    data.y[300] = 3
    with pytest.raises(ValueError, match="label 3"):
        model.fit(DataLoader(data, 4), verbose=0)
    assert model.plan.calls["fit"]["captured step"].used
    model = torchfit.Model(nn.Embedding(400, 3), "cpu")
    model.compile(loss=SPARSE)
    with pytest.raises((ValueError, IndexError), match="400"):
        model.fit(torch.arange(ROWS), table(ROWS)[1], 4, shuffle=False, verbose=0)
    assert model.plan.calls["fit"]["captured step"].used


def test_a_run_on_batches_of_two_forms_resumes_with_the_same_bits(tmp_path, monkeypatch):
    def run(folder, stop_at=None):
        def save(self, run):
            stock(self, run)
            if run.steps == stop_at:
                raise KeyboardInterrupt

        torch.manual_seed(0)
        model = compiled(Convolutional(), SPARSE)
        monkeypatch.setattr(BackupAndRestore, "on_resume_point", save)
        model.fit(batches, callbacks=[BackupAndRestore(tmp_path / folder, save_freq=25)], verbose=0)
        assert model.plan.calls["fit"]["captured step"].used
        return snapshot(model.module)

    stock, (x, y) = BackupAndRestore.on_resume_point, table(700)
    batches = list(zip(x.split([3, 4] * 100), y.split([3, 4] * 100), strict=True))
    with pytest.raises(KeyboardInterrupt):
        run("broken", stop_at=25)
    torch.testing.assert_close(run("broken"), run("whole"), rtol=0, atol=0)


def test_averaged_weights_are_swapped_out_before_training():
    callback = SwapEMAWeights(swap_on_epoch=True)
    assert train_both(Residual, {"use_ema": True}, prepare=lambda model: [callback]).used


def test_a_loss_that_is_not_finite_names_its_step():
    x, y = table(ROWS)
    x[41] = torch.inf
    model = compiled(mlp(), SPARSE)
    with pytest.raises(torchfit.NonFiniteError, match="step 11"):
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    assert model.plan.calls["fit"]["captured step"].used


def test_it_works_without_python_bindings(monkeypatch):
    monkeypatch.setattr("torchfit._fast.recorder.direct_call", lambda function, args, kwargs: function)
    assert train_both(Residual).used


def test_a_callback_that_only_looks_keeps_the_recording(monkeypatch):
    recordings, norms, losses = count_recordings(monkeypatch), [], []

    def prepare(model):
        def look(batch, logs):
            losses.append(logs["loss"])
            norms.append(model.module.outer.weight.grad.norm().item())

        return LambdaCallback(on_train_batch_end=look)

    assert train_both(Residual, prepare=prepare).used
    assert len(recordings) == 1
    assert losses[:204] == pytest.approx(losses[204:], rel=1e-3)
    assert norms[:204] == pytest.approx(norms[204:], rel=1e-2)


def count_recordings(monkeypatch):
    made, stock = [], training.record_step
    monkeypatch.setattr(
        training, "record_step", lambda *parts, **named: made.append(None) or stock(*parts, **named)
    )
    return made


@pytest.mark.parametrize("batches", [5, 400])
def test_a_module_that_keeps_changing_is_seldom_recorded(batches, monkeypatch):
    def prepare(model):
        return LambdaCallback(on_train_batch_end=lambda batch, logs: anneal(model))

    recordings, (x, y) = count_recordings(monkeypatch), table(4 * batches)
    choice = train_both(Residual, arguments={"x": x, "y": y, "epochs": 400 // batches}, prepare=prepare)
    assert choice == (False, "your code has changed `scale` between two steps")
    assert len(recordings) == 2  # at step 0, and after a rest of 100 steps


class Caching(Convolutional):
    """Its first call fills a cache. Its convolutions round differently when they are replayed."""

    mask, scale = None, 1.0

    def forward(self, x):
        if self.mask is None:
            self.mask = torch.ones(4, device=x.device)
        return super().forward(x * self.mask * self.scale)


@pytest.mark.parametrize("batches", [30, 120])
@pytest.mark.parametrize("moment", ["on_train_batch_begin", "on_train_batch_end", "on_epoch_begin"])
@pytest.mark.parametrize("stop_at", [2, 30, 31, 120, 135])
def test_a_run_whose_module_changes_resumes_with_the_same_bits(
    batches, moment, stop_at, tmp_path, monkeypatch
):
    def run(folder, stop_at=None):
        def save(self, run):
            position[0] = run.steps
            if run.steps == stop_at:
                self._write(run)
                raise KeyboardInterrupt

        def change(*_):
            if moment == "on_epoch_begin" and position[0] % batches:
                return  # a resumed epoch begins a second time
            if (position[0] + (moment == "on_train_batch_end")) in (30, 120):
                model.module.scale = 0.5 if position[0] < 100 else 0.25

        torch.manual_seed(0)
        model = compiled(Caching(), SPARSE)
        if position[0] > 30 or (position[0] == 30 and moment == "on_train_batch_end"):
            model.module.scale = scales[0]  # a backup leaves the user's own attributes alone
        monkeypatch.setattr(BackupAndRestore, "on_resume_point", save)
        monkeypatch.setattr("torchfit._engine.resume.layer_settings", lambda layer: {})
        callbacks = [LambdaCallback(**{moment: change}), BackupAndRestore(tmp_path / folder)]
        try:
            model.fit(*table(4 * batches), 4, epochs=240 // batches, callbacks=callbacks, verbose=0)
        finally:
            scales[0] = model.module.scale
        return snapshot(model.module)

    if moment == "on_train_batch_begin" and stop_at == 30 and batches == 120:
        pytest.skip("A change right after a backup in the middle of an epoch may round differently.")
    position, scales, recordings = [0], [1.0], count_recordings(monkeypatch)
    whole, position[0] = run("whole"), 0
    assert recordings
    with pytest.raises(KeyboardInterrupt):
        run("broken", stop_at)
    torch.testing.assert_close(run("broken"), whole, rtol=0, atol=0)


@pytest.mark.parametrize("tool", ["debugger", "profiler", "coverage"])
def test_under_a_tool_every_line_still_runs_or_the_step_is_captured(tool):
    calls = []

    def note(frame, event, argument):
        if event == "call" and frame.f_code is Residual.forward.__code__:
            calls.append(None)

    if tool == "coverage":
        measuring = pytest.importorskip("coverage").Coverage(data_file=None, config_file=False)
        with measuring.collect():
            assert train_both(Residual).used
        return
    install, installed = (
        (sys.settrace, sys.gettrace) if tool == "debugger" else (sys.setprofile, sys.getprofile)
    )
    before = installed()
    install(note)
    try:
        choice, still_installed = train_both(Residual), installed()
    finally:
        install(before)
    assert choice == (False, "a debugger or a profiler is running")
    assert (len(calls), still_installed) == (2 * 2 * 102, note)


def test_a_layer_that_a_callback_adds_ends_in_the_mode_of_its_parent():
    model = compiled(mlp().eval(), SPARSE)
    swap = LambdaCallback(on_epoch_begin=lambda *_: model.module.__setitem__(2, nn.Dropout()))
    model.fit(*table(), callbacks=swap, verbose=0)
    assert not any(layer.training for layer in model.module.modules())
