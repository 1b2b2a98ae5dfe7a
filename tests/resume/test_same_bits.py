import contextlib
import importlib.util
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchfit
from tests.resume.scenarios import SOURCES, Augmented, Crash, Cut, Script, Stream, X, Y, after_step
from torchfit import callbacks

pytestmark = pytest.mark.filterwarnings(
    "ignore:Resuming cannot restore the random state inside",
    "ignore:.set_vital. is deprecated",
)
AVAILABLE = [name for name in SOURCES if "stateful" not in name or importlib.util.find_spec("torchdata")]


def test_killed_at_step_3_of_10(tmp_path):
    script = Script(epochs=2)
    with pytest.raises(Crash):
        script.run(tmp_path, after_step(4))
    resumed = after_step()
    assert script.run(tmp_path, resumed) == script.unbroken(tmp_path)
    assert len(resumed.seen) == 7


@pytest.mark.parametrize("source", AVAILABLE)
@pytest.mark.parametrize("steps_per_epoch", [None, 3])
def test_a_run_that_is_cut_after_every_single_step(tmp_path, source, steps_per_epoch):
    script = Script(
        source, accumulation=2, steps_per_epoch=steps_per_epoch, epochs=3 if steps_per_epoch else 2
    )
    for restarts in range(20):
        with contextlib.suppress(Crash):
            result = script.run(tmp_path, after_step(2), seed=restarts)
            break
    steps = after_step()
    assert result == script.unbroken(tmp_path, steps)
    assert restarts == len(steps.seen) - 1


def test_an_augmented_stream_that_is_read_ahead(tmp_path):
    script, stream = Script("stream"), Stream(Augmented())
    with pytest.raises(Crash):
        script.run(tmp_path, after_step(4), x=stream)
    assert script.run(tmp_path, x=stream) == script.unbroken(tmp_path, x=stream)


def random_script(choose):
    # Windows takes seconds to start each epoch's workers, which the test of every single step covers.
    source = choose([name for name in AVAILABLE if sys.platform != "win32" or "workers" not in name])
    steps_per_epoch = choose([None, None, 3, 7])
    sized = steps_per_epoch or source not in ("stream", "batches")
    return Script(
        source=source,
        shuffle=choose([True, True, False]),
        dropout=choose([0.0, 0.3]),
        optimizer=choose(["adam", "adamw", "rmsprop", "sgd"]),
        accumulation=choose([1, 1, 2, 3]),
        schedule=choose([None, None, "milestones", *(["cosine", "onecycle"] if sized else [])]),
        ema=choose([False, True]),
        precision=choose(["float32", "float32", "mixed_bfloat16", "mixed_float16"]),
        eager=choose([False, False, True]),
        validate=choose([False, True]),
        watchers=choose([False, True]),
        steps_per_epoch=steps_per_epoch,
        epochs=choose([2, 4]),
        save_freq=choose([1, 1, 2, 3, "epoch"]),
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_script_cut_anywhere(tmp_path, seed):
    draw = random.Random(seed)
    script, hooks = random_script(draw.choice), Cut()
    expected = script.unbroken(tmp_path, hooks)
    with pytest.raises(Crash):
        script.run(tmp_path, Cut(draw.randint(1, len(hooks.seen))))
    # Later starts have other seeds, as those of an unseeded script do.
    try:
        result = script.run(tmp_path, Cut(draw.randint(1, len(hooks.seen))), seed=1)
    except Crash:
        result = script.run(tmp_path, seed=2)
    assert result == expected, script


@pytest.mark.parametrize("ema", [False, True])
def test_cut_while_the_run_is_ending(tmp_path, ema):
    script = Script(ema=ema, watchers=True, validate=True, epochs=20, save_freq="epoch")
    expected = script.unbroken(tmp_path)
    assert len(expected["epochs"]) < 20
    with pytest.raises(Crash):
        script.run(tmp_path, Cut(1, ["train end"]))
    assert script.run(tmp_path) == expected


@pytest.mark.parametrize("source", ["arrays", "tensor loader"])
@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_a_run_that_is_long_enough_for_a_captured_step(tmp_path, source, precision):
    class CutBetweenEpochs(Cut):
        on_step = callbacks.Callback.on_step  # so that no callback runs between the steps

        def on_train_end(self, logs=None):
            self.captured = self.model.plan.calls["fit"]["captured step"].used

    x, y = X.repeat(12, 1), Y.repeat(12)
    loader = DataLoader(TensorDataset(x, y), 4, shuffle=True)
    data = {"x": x, "y": y, "batch_size": 4} if source == "arrays" else {"x": loader}
    script, watcher = (
        Script(source, precision=precision, ema=True, epochs=2, save_freq=67),
        CutBetweenEpochs(),
    )
    expected = script.unbroken(tmp_path, watcher, **data)
    assert watcher.captured
    for epochs in (1, 2):
        with pytest.raises(Crash):
            script.run(tmp_path, CutBetweenEpochs(epochs, ["epoch end"]), **data)
    assert script.run(tmp_path, resumed := CutBetweenEpochs(), seed=1, **data) == expected
    assert resumed.captured


class OwnStep(torchfit.Model):
    def train_step(self, data):
        loss = nn.functional.cross_entropy(self(data[0]), data[1])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss, "noise": torch.rand(())}


class StopMidway(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = (self.epoch, batch) == (1, 1)


def median_margin(y_true, y_pred):
    return y_pred.gather(1, y_true[:, None]).median()


CASES = {
    "torchmetrics": lambda: {"metrics": [torchmetrics.AUROC("multiclass", num_classes=3), median_margin]},
    "vector metric": lambda: {"metrics": [torchmetrics.ConfusionMatrix("multiclass", num_classes=3)]},
    "class weights": lambda: {"weighted_metrics": ["accuracy"], "fit": {"class_weight": "balanced"}},
    "lbfgs": lambda: {"optimizer": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2)},
    "own step": lambda: {"kind": OwnStep, "lr_schedule": "linear"},
    "stopped midway": lambda: {"callbacks": [StopMidway()], "gradient_accumulation_steps": 3},
    "swapped average": lambda: {"use_ema": True, "callbacks": [callbacks.SwapEMAWeights(swap_on_epoch=True)]},
    "progress bar": lambda: {"fit": {"verbose": 1, "initial_epoch": 1, "epochs": 3, "validation_freq": 2}},
}


@pytest.mark.parametrize("case", CASES)
def test_other_features_cut_after_every_step(tmp_path, case):
    def run(seed, cut, *backup):
        torchfit.set_random_seed(seed)
        options = CASES[case]()
        model = options.pop("kind", torchfit.Model)(
            nn.Sequential(nn.Dropout(), nn.Linear(4, 3)), device="cpu"
        )
        fit = {"epochs": 2, "verbose": 0, "validation_split": 0.2, **options.pop("fit", {})}
        watchers = [*backup, *options.pop("callbacks", []), cut]
        model.compile(loss="sparse_categorical_crossentropy", **options)
        history = model.fit(X, Y, 8, callbacks=watchers, **fit).history
        return (
            repr(history),
            [weight.tobytes() for weight in model.get_weights()],
            model.predict_proba(X, verbose=0).tobytes(),
        )

    for restarts in range(20):
        with contextlib.suppress(Crash):
            result = run(restarts, after_step(2), callbacks.BackupAndRestore(tmp_path, 1))
            break
    assert restarts > 2
    assert result == run(0, Cut())


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_real_kills_at_random_moments():
    script = Path(__file__).parents[2] / "benchmarks" / "kill_and_resume.py"
    done = subprocess.run(
        [sys.executable, script, "--kills", "6"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "6 kills" in done.stdout
