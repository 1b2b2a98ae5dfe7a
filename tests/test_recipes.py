"""Each recipe runs offline on its stand-in data, and gives the numbers of a plain PyTorch loop.

The loops use nothing of torchfit. They take from a recipe only its files and the rows of its random split.
"""

import copy
import functools
import itertools
import json
import math
import os
import re
import runpy
import socket
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.not_simulated("the plain loops draw their dropout on the CPU")]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a recipe as a script, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"It looked up {host}."))

    def run(name, arguments=""):
        script = str(ROOT / "examples/recipes" / name)
        monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            names = runpy.run_path(script, run_name="__main__")
        ours = (script, str(ROOT / "torchfit"))
        assert [str(warning.message) for warning in caught if warning.filename.startswith(ours)] == []
        return SimpleNamespace(**names)

    return run


@pytest.fixture
def _float64():
    """In float32, rounding puts some unit on the other side of zero, and ReLU makes long runs drift apart."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def assert_same_weights(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=1e-5, atol=1e-5)


def assert_history(history, epochs):
    for key in epochs[0]:
        assert history.history[key] == pytest.approx([logs[key] for logs in epochs], rel=1e-5), key


def assert_stratified(parts, labels, fractions):
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    for rows, fraction in zip(parts, fractions, strict=True):
        assert np.bincount(labels[rows]) == pytest.approx(fraction * np.bincount(labels), abs=2)


def floats(array):
    return torch.tensor(np.asarray(array), dtype=torch.get_default_dtype())


def shuffled_batches(rows, batch_size):
    """One pass, in the order of torch's own sampler."""
    return torch.tensor(list(torch.utils.data.RandomSampler(range(rows)))).split(batch_size)


def update(optimizer, loss, clip=None):
    optimizer.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()


def warm_up_and_fall(optimizer, steps, curve):
    warm = math.ceil(steps / 10)
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: (step + 1) / warm if step < warm else curve((step - warm) / (steps - warm))
    )


def adam_epochs(network, loss_of, rate, train, validation, batch_size):
    """Trains without end, and yields the logs of each epoch."""
    (x, y), optimizer = train, torch.optim.Adam(network.parameters(), rate, eps=1e-7)
    while True:
        network.train()
        total = 0
        for rows in shuffled_batches(len(x), batch_size):
            update(optimizer, loss := loss_of(network(x[rows]), y[rows]))
            total += loss.item() * len(rows)
        network.eval()
        yield {"loss": total / len(x), "val_loss": loss_of(network(validation[0]), validation[1]).item()}


def stop_early(network, epochs, patience):
    """Returns the logs of each epoch, and leaves the best weights in the network."""
    seen = []
    for logs in epochs:
        seen.append(logs)
        since_best = len(seen) - 1 - np.argmin([one["val_loss"] for one in seen])
        if since_best == 0:
            best = copy.deepcopy(network.state_dict())
        elif since_best == patience:
            network.load_state_dict(best)
            return seen


def test_fine_tune_images(run, monkeypatch):
    import onnxruntime
    import timm
    from PIL import Image
    from safetensors.torch import load_file
    from torchvision import transforms

    # ONNX Runtime has no convolution in float64. A network without ReLU and max pooling does not drift.
    smooth = functools.partial(timm.create_model, act_layer="silu", replace_stem_pool=True)
    monkeypatch.setattr(timm, "create_model", smooth)
    recipe = run("fine_tune_images.py", "--epochs 2")
    output, classes = Path("runs/images"), ["across", "down", "noise"]
    train, validation = ([*map(Path, part.file_paths)] for part in (recipe.train, recipe.validation))
    assert sorted(train + validation) == sorted(output.glob("stand-in/*/*.png"))
    assert sorted(path.parent.name for path in validation) == sorted(classes * 20)

    torch.manual_seed(0)
    network = timm.create_model(f"local-dir:{output}/stand-in-model", pretrained=True)
    network.reset_classifier(3)
    mean, std = (list(network.pretrained_cfg[key]) for key in ("mean", "std"))
    plain = [transforms.ToTensor(), transforms.Normalize(mean, std)]
    augmented = [
        transforms.RandomCrop(32, 4, padding_mode="reflect"),
        transforms.RandomHorizontalFlip(),
        *plain,
    ]

    def read(paths, steps):
        images = [transforms.Compose(steps)(Image.open(path).convert("RGB")) for path in paths]
        return torch.stack(images), torch.tensor([classes.index(path.parent.name) for path in paths])

    groups = [
        {"params": [one for one in network.parameters() if one.ndim > 1], "weight_decay": 0.05},
        {"params": [one for one in network.parameters() if one.ndim <= 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, 3e-4, eps=1e-7)
    schedule = warm_up_and_fall(optimizer, 30, lambda done: (1 + math.cos(math.pi * done)) / 2)
    (x_validation, y_validation), average, epochs = read(validation, plain), None, []
    for _ in range(2):
        total = 0
        for rows in torch.utils.data.DataLoader(range(240), 16, shuffle=True):
            x, y = read([train[row] for row in rows], augmented)
            share, y = torch.distributions.Beta(0.2, 0.2).sample().item(), F.one_hot(y, 3)
            x, y = (share * one + (1 - share) * one.roll(1, 0) for one in (x, y))
            update(optimizer, loss := F.cross_entropy(network(x), y))
            schedule.step()
            total += loss.item() * len(rows)
            average = average or copy.deepcopy(network).eval().requires_grad_(False)
            for name, kept in average.state_dict().items():
                live = network.state_dict()[name]
                kept.copy_(kept + (live - kept) / 15 if live.is_floating_point() else live)
        logits = average(x_validation)
        epochs.append(
            {
                "loss": total / 240,
                "val_loss": F.cross_entropy(logits, y_validation).item(),
                "val_accuracy": (logits.argmax(1) == y_validation).float().mean().item(),
            }
        )

    assert_history(recipe.history, epochs)
    assert_same_weights(load_file(output / "model.safetensors"), average.state_dict())
    (served,) = onnxruntime.InferenceSession(output / "model.onnx").run(None, {"x": x_validation.numpy()})
    assert_close(served, logits)
    inputs = json.loads((output / "model.json").read_text())
    assert inputs == {"image_size": 32, "mean": mean, "std": std, "class_names": classes}


def test_lora(run):
    import peft
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    recipe = run("lora.py", "--rounds 1 --steps-per-round 5")
    assert recipe.after["perplexity"] < recipe.before["perplexity"]

    # This text ends unlike the rest, so the last round is not the best one.
    base, output = Path("runs/lora/stand-in-model"), Path("own")
    text = Path("runs/lora/stand-in.txt").read_text()[:4500] + "ZULU-42/KIWI_907;" * 30
    Path("own.txt").write_text(text, newline="\n")
    settings = "--block-size 32 --batch-size 16 --steps-per-round 5 --learning-rate 0.01"
    recipe = run("lora.py", f"own.txt --model {base} --output {output} {settings}")
    tokens = AutoTokenizer.from_pretrained(base)(text).input_ids
    blocks = torch.tensor(tokens[: len(tokens) // 32 * 32]).view(-1, 32)
    train, validation = blocks.tensor_split([round(0.9 * len(blocks))])

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16)
    network = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)

    def loss_of(rows):
        return F.cross_entropy(network(input_ids=rows).logits[:, :-1].transpose(1, 2), rows[:, 1:])

    def validate():
        network.eval()
        return loss_of(validation).item()

    trained = [one for one in network.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, eps=1e-7, weight_decay=0.01)
    schedule = warm_up_and_fall(optimizer, 20, lambda done: 1 - done)
    batches = (train[rows] for _ in itertools.count() for rows in shuffled_batches(len(train), 16))
    before, rounds, adapters = validate(), [], []
    for _ in range(4):
        network.train()
        total = count = 0
        for rows in itertools.islice(batches, 5):
            update(optimizer, loss := loss_of(rows), clip=1.0)
            schedule.step()
            total, count = total + loss.item() * len(rows), count + len(rows)
        rounds.append({"loss": total / count, "val_loss": validate()})
        adapters.append(copy.deepcopy(peft.get_peft_model_state_dict(network)))
    best = np.argmin([logs["val_loss"] for logs in rounds])
    assert best < 3

    assert_history(recipe.history, rounds)
    assert_same_weights(load_file(output / "adapter/adapter_model.safetensors"), adapters[best])
    assert_close(recipe.before["perplexity"], math.exp(before))
    assert_close(recipe.after["perplexity"], math.exp(rounds[best]["val_loss"]))
    assert (output / "best.pt").stat().st_size < (base / "model.safetensors").stat().st_size / 4


@pytest.mark.usefixtures("_float64")
def test_csv_threshold(run):
    import joblib
    import pandas as pd
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import f1_score, roc_auc_score

    recipe, output = run("csv_threshold.py"), Path("runs/csv")
    table = pd.read_csv(output / "stand-in.csv")
    assert table[["months", "plan", "note"]].isna().any().all()
    labels = (table.pop("churned") == "yes").to_numpy()
    train, validation, test = parts = [one.indices for one in (recipe.train, recipe.validation, recipe.test)]
    assert_stratified(parts, labels, (0.6, 0.2, 0.2))

    # Every statistic comes from the training rows alone.
    months, notes = table["months"], table["note"].fillna("")
    numbers = np.c_[months.fillna(months.iloc[train].median()), months.isna()]
    numbers = (numbers - numbers[train].mean(0)) / numbers[train].std(0)
    words = TfidfVectorizer().fit(notes.iloc[train]).transform(notes).toarray()
    x = floats(np.c_[numbers, pd.get_dummies(table["plan"], dummy_na=True), words])
    y = floats(labels[:, None])

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, 1))
    data = (x[train], y[train]), (x[validation], y[validation])
    epochs = stop_early(network, adam_epochs(network, F.binary_cross_entropy_with_logits, 0.01, *data, 64), 3)
    chances = network(x).sigmoid()[:, 0].detach().numpy()
    # This tries every cut. Equal rows may differ in their last bit, so each cut lies a little lower.
    cuts = np.unique(chances[validation]) - 1e-6
    threshold = max(cuts, key=lambda cut: f1_score(labels[validation], chances[validation] >= cut))

    assert_history(recipe.history, epochs)
    assert_close(
        recipe.history.history["val_auc"][-4], roc_auc_score(labels[validation], chances[validation])
    )
    assert_same_weights(torch.load(output / "model.pt"), network.state_dict())
    assert_close(recipe.chances, chances[test])
    assert_close(recipe.tuned, f1_score(labels[test], chances[test] >= threshold))
    assert_close(recipe.untuned, f1_score(labels[test], chances[test] >= 0.5))
    saved = joblib.load(output / "encoder.joblib")
    assert_close(saved["threshold"], threshold)
    assert_close(saved["encoder"].transform(table.assign(note=notes)), x)


@pytest.mark.usefixtures("_float64")
def test_forecast(run):
    import pandas as pd

    recipe = run("forecast.py", "--draws 10")
    series = pd.read_csv("runs/forecast/stand-in.csv")["sales"].to_numpy()
    windows = floats([series[start : start + 35] for start in range(len(series) - 34)])
    # Of the 866 windows, six are left out before validation and six before the test.
    train, validation, test = (
        (part[:, :28], part[:, 28:]) for part in (windows[:600], windows[606:730], windows[736:])
    )
    scale = train[0].double().std(correction=0).item()

    class Forecaster(nn.Sequential):
        def forward(self, past):
            level = past.mean(1, keepdim=True)
            return level + scale * super().forward((past - level) / scale)

    torch.manual_seed(0)
    network = Forecaster(nn.Linear(28, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 7))
    epochs = stop_early(network, adam_epochs(network, F.l1_loss, 3e-3, train, validation, 32), 5)
    network.requires_grad_(False)

    assert_history(recipe.history, epochs)
    assert_same_weights(recipe.model.module.layers.state_dict(), network.state_dict())
    assert_close(recipe.error, F.l1_loss(network(test[0]), test[1]))
    assert_close(recipe.naive_error, F.l1_loss(test[0][:, -7:], test[1]))
    upcoming = pd.read_csv("runs/forecast/forecast.csv")
    assert list(upcoming["date"]) == [f"2024-06-{day}" for day in range(19, 26)]
    assert_close(upcoming["sales"], network(floats(series[None, -28:]))[0])

    network.train()
    draws = [torch.cat([network(rows) for rows in test[0].split(32)]) for _ in range(10)]
    low, high = np.percentile(draws, [5, 95], axis=0)
    assert_close([recipe.low, recipe.high], [low, high])
    assert_close(recipe.coverage, np.mean((low <= test[1].numpy()) & (test[1].numpy() <= high)))


@pytest.fixture
def mlflow(monkeypatch):
    """MLflow keeps its store and its experiment in global variables and in the environment."""
    import mlflow

    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    with mock.patch.dict(os.environ):
        yield mlflow
        mlflow.set_tracking_uri(None)


@pytest.mark.usefixtures("_float64")
def test_optuna_search(run, mlflow):
    import optuna
    from sklearn.datasets import load_digits
    from sklearn.metrics import accuracy_score

    recipe = run("optuna_search.py", "--trials 7 --epochs 3 --batch-size 128")
    pixels, digits = load_digits(return_X_y=True)
    parts = [part.indices for part in recipe.parts]
    assert_stratified(parts, digits, (0.6, 0.2, 0.2))
    mean, std = pixels[parts[0]].mean(0), pixels[parts[0]].std(0)
    x, y = floats((pixels - mean) / np.where(std, std, 1)), torch.tensor(digits)
    train, validation, test = ((x[rows], y[rows]) for rows in parts)
    networks = []

    def objective(trial):
        torch.manual_seed(0)
        width, dropout = trial.suggest_int("width", 16, 256, log=True), trial.suggest_float("dropout", 0, 0.5)
        rate = trial.suggest_float("learning_rate", 1e-4, 1e-1, log=True)
        networks.append(
            nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10))
        )
        epochs = adam_epochs(networks[-1], F.cross_entropy, rate, train, validation, 128)
        for epoch in range(3):
            trial.report(loss := next(epochs)["val_loss"], epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return loss

    pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=1)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(objective, n_trials=7)
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}

    client = mlflow.MlflowClient("sqlite:///" + Path("runs/search/mlflow.db").resolve().as_posix())
    experiment = client.get_experiment_by_name("search").experiment_id
    parent, *children = client.search_runs([experiment], order_by=["start_time"])
    for expected, actual, child in zip(study.trials, recipe.study.trials, children, strict=True):
        assert (actual.params, actual.state) == (expected.params, expected.state)
        assert_close(actual.value, expected.value)
        logged = client.get_metric_history(child.info.run_id, "val_loss")
        assert_close([one.value for one in logged], list(expected.intermediate_values.values()))
        assert child.data.params["trial_width"] == str(expected.params["width"])
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert child.info.status == {"COMPLETE": "FINISHED", "PRUNED": "KILLED"}[expected.state.name]

    best = networks[study.best_trial.number]
    assert_same_weights(recipe.best.module.state_dict(), best.state_dict())
    accuracy = accuracy_score(test[1], best(test[0]).argmax(1))
    assert_close([recipe.scores["accuracy"], parent.data.metrics["test_accuracy"]], accuracy)


def test_the_manual_quotes_the_scripts():
    _, *sections = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")
    scripts = [ROOT / re.search(r"examples/recipes/\w+\.py", section)[0] for section in sections]
    assert sorted(scripts) == sorted(ROOT.glob("examples/recipes/*.py"))
    for section, script in zip(sections, scripts, strict=True):
        quotes = re.search(r"```py\n(.*?)```", section, re.DOTALL)[1].split("...\n")
        options = [f'"{option}"' for option in re.findall(r"--[\w-]+", re.sub("mlflow ui.*", "", section))]
        for text in quotes + options:
            assert text in script.read_text(encoding="utf-8")
