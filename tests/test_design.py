"""The shape of the package: its layers, its public names and its use of torch's private ones."""

import ast
import inspect
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import torchfit

PACKAGE = Path(torchfit.__file__).parent
SOURCES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")

# A part may import only parts of earlier lines. docs/architecture.md draws the same.
LAYERS = [
    "errors",
    "_base",
    "losses _checkpoint _summary",
    "optimizers metrics callbacks _data _reading",
    "_steps _update",
    "_engine",
    "_fast _distributed _lightning _export",
    "_plugins",
    "_calls",
    "model",
    "reports model_selection tuning _convert",
    "sklearn data __main__",
]
DEPTH = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in SOURCES}


def part_of(file):
    return file.partition("/")[0].removesuffix(".py")


def imported_parts(tree):
    """All that a file imports of torchfit: as it loads, on first use, or for typing alone."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), "a relative import"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (start + alias.name for alias in node.names)
            yield from (name.split(".")[1] for name in names if name.startswith("torchfit."))


def test_imports_point_down():
    upward = {
        (part_of(file), part)
        for file, tree in TREES.items()
        for part in imported_parts(tree)
        if part != part_of(file) and DEPTH[part] >= DEPTH[part_of(file)]
    }
    # Keras's `callback.model`, and Model's one-line delegates.
    assert upward == {("callbacks", "model"), ("model", "reports"), ("model", "tuning")}


def test_one_file_loads_the_fast_paths_and_the_processes():
    for plugged in ("_fast", "_distributed"):
        users = {part_of(file) for file, tree in TREES.items() if plugged in imported_parts(tree)}
        assert users == {plugged, "_plugins"}


def test_only_the_command_line_imports_the_converter():
    users = {part_of(file) for file, tree in TREES.items() if "_convert" in imported_parts(tree)}
    assert users == {"_convert", "__main__"}


def test_the_private_members_of_model_stay_in_its_file():
    model = torchfit.Model(torch.nn.Linear(1, 1), "cpu")
    model.compile(loss="mse")
    model.fit(torch.ones(2, 1), torch.ones(2), verbose=0)
    private = {name for name in dir(model) if name.startswith("_") and not name.startswith("__")}
    assert private

    def uses_one(node):
        name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
        return isinstance(name, str) and name in private

    assert {file for file, tree in TREES.items() if any(map(uses_one, ast.walk(tree)))} == {"model.py"}


def test_few_files_lie_loose_and_each_folder_explains_itself():
    assert len(list(PACKAGE.glob("*.py"))) <= 10
    for start in PACKAGE.glob("*/__init__.py"):
        text = start.read_text(encoding="utf-8")
        assert [
            path.stem for path in start.parent.glob("*.py") if path != start and path.stem not in text
        ] == []


def test_no_two_classes_share_a_name():
    classes = (node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [
        name for name, count in Counter(one.name.lstrip("_") for one in classes).items() if count > 1
    ] == []


CORE_ALONE = """
import pathlib, numpy as np, torch, torchfit
from torch.utils.data import DataLoader, TensorDataset

assert pathlib.Path(torchfit.__file__).parent == pathlib.Path("torchfit").absolute()
torch.manual_seed(0)
x, y = torch.randn(400, 4), torch.randint(3, (400,))
module, plain = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)
plain.load_state_dict(module.state_dict())
optimizer = torch.optim.SGD(plain.parameters(), 0.1)
for rows, labels in DataLoader(TensorDataset(x, y), 4):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(plain(rows), labels).backward()
    optimizer.step()

model = torchfit.Model(module, "cpu")
model.compile("sgd", torch.nn.CrossEntropyLoss(), ["accuracy"], learning_rate=0.1, run_eagerly=True)
callbacks = [torchfit.callbacks.BackupAndRestore("backup", 7), torchfit.callbacks.ModelCheckpoint("model.pt")]
model.fit(DataLoader(TensorDataset(x, y), 4), validation_data=(x, y), callbacks=callbacks)
model.load("model.pt")
expected = plain(x).detach()
np.testing.assert_allclose(model.predict(x), expected, atol=1e-6)
scores = torch.nn.functional.cross_entropy(expected, y), (expected.argmax(1) == y).float().mean()
np.testing.assert_allclose(model.evaluate(x, y), scores, rtol=1e-5)
np.testing.assert_allclose(model.train_on_batch(x, y), scores, rtol=1e-5)
"""


def test_the_core_runs_without_the_fast_paths_and_the_processes(tmp_path):
    left_out = shutil.ignore_patterns("_fast", "_distributed", "_convert", "__pycache__")
    shutil.copytree(PACKAGE, tmp_path / "torchfit", ignore=left_out)
    # An editable install would find the missing folders in the checkout.
    script = "import sys; sys.modules['torchfit._fast'] = sys.modules['torchfit._distributed'] = None"
    subprocess.run([sys.executable, "-c", script + CORE_ALONE], check=True, cwd=tmp_path)


def test_one_file_knows_the_devices_by_name():
    def names_a_device(node):
        if isinstance(node, ast.Compare) and ast.unparse(node.left).endswith("device.type"):
            return True
        name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
        return name in ("cuda", "mps", "xpu", "nccl", "is_cuda", "is_mps", "is_xpu")

    users = {name for name, tree in TREES.items() if any(map(names_a_device, ast.walk(tree)))}
    assert users == {"_base/devices.py"}


def test_private_torch_names_stay_in_their_files():
    def is_private(node):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        return any(name.startswith(("torch.", "nn.")) and "._" in name.replace(".__", "") for name in names)

    users = {file for file, tree in TREES.items() if any(map(is_private, ast.walk(tree)))}
    assert users == {"_base/torch_internals.py", "_fast/torch_internals.py"}


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (
            torchfit,
            "Callback History Model NonFiniteError callbacks compare cross_validate from_keras losses "
            "metrics optimizers set_random_seed split",
        ),
        (
            torchfit.callbacks,
            "BackupAndRestore CSVLogger Callback EarlyStopping History LambdaCallback LearningRateScheduler "
            "MLflow ModelCheckpoint OptunaPruning ProgbarLogger ReduceLROnPlateau SwapEMAWeights TensorBoard "
            "TerminateOnNaN WandB",
        ),
        (
            torchfit.losses,
            "BinaryCrossentropy BinaryFocalCrossentropy CTC CategoricalCrossentropy "
            "CategoricalFocalCrossentropy CategoricalGeneralizedCrossEntropy CategoricalHinge Circle "
            "CosineSimilarity Crossentropy Dice Hinge Huber KLDivergence LogCosh Loss MeanAbsoluteError "
            "MeanAbsolutePercentageError MeanSquaredError MeanSquaredLogarithmicError Poisson "
            "SparseCategoricalCrossentropy SparseCategoricalFocalCrossentropy SquaredHinge Tversky bce "
            "binary_crossentropy binary_focal_crossentropy categorical_crossentropy "
            "categorical_focal_crossentropy categorical_generalized_cross_entropy categorical_hinge ce "
            "circle cosine_similarity crossentropy ctc dice hinge huber huber_loss kl_divergence kld "
            "log_cosh mae mape mean_absolute_error mean_absolute_percentage_error mean_squared_error "
            "mean_squared_logarithmic_error mse msle poisson sparse_categorical_crossentropy "
            "sparse_categorical_focal_crossentropy squared_hinge tversky",
        ),
        (
            torchfit.metrics,
            "AUC Accuracy BatchMean BinaryAccuracy BinaryCrossentropy BinaryIoU CategoricalAccuracy "
            "CategoricalCrossentropy CategoricalHinge ConcordanceCorrelation CosineSimilarity F1Score "
            "FBetaScore FalseNegatives FalsePositives Hinge IoU KLDivergence LogCoshError Mean "
            "MeanAbsoluteError MeanAbsolutePercentageError MeanIoU MeanMetricWrapper MeanSquaredError "
            "MeanSquaredLogarithmicError Metric OneHotIoU OneHotMeanIoU PearsonCorrelation Perplexity "
            "Poisson Precision PrecisionAtRecall R2Score Recall RecallAtPrecision RootMeanSquaredError "
            "SensitivityAtSpecificity SparseCategoricalAccuracy SparseCategoricalCrossentropy "
            "SparseTopKCategoricalAccuracy SpecificityAtSensitivity SquaredHinge Sum "
            "TopKCategoricalAccuracy TrueNegatives TruePositives",
        ),
        (
            torchfit.optimizers,
            "Adadelta Adafactor Adagrad Adam AdamW Adamax Nadam Optimizer RMSprop SGD get schedules",
        ),
    ],
)
def test_public_names_are_frozen(owner, names):
    assert sorted(owner.__all__) == names.split()
    assert all(getattr(owner, name) for name in owner.__all__)


def test_the_public_modules_need_no_import_of_their_own():
    script = "import torchfit as t; t.tuning, t.reports.Report, t.model_selection.split, t.sklearn.Regressor"
    script += ", t.data.images_from_directory"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)


def test_an_unexpected_warning_of_ours_fails_a_test():
    with pytest.raises(UserWarning, match="unexpected"):
        torchfit.errors.warn("unexpected")


def test_the_methods_of_model_are_frozen_and_documented():
    public = {name: member for name, member in vars(torchfit.Model).items() if not name.startswith("_")}
    assert " ".join(sorted(public)) == (
        "all_modules check_finite_weights compile compute_loss compute_metrics count_params evaluate "
        "export find_batch_size find_learning_rate fit get_weights load load_weights metrics metrics_names "
        "optimizer predict predict_on_batch predict_proba predict_step report save save_weights set_weights "
        "stop_evaluating stop_predicting stop_training summary test_on_batch test_step to train_on_batch "
        "train_step weight_average"
    )
    assert all(inspect.getdoc(member) for name, member in public.items() if not name.startswith("stop_"))


def test_a_batch_reaches_the_module_through_the_frames_that_the_docs_name():
    class Tracing(torch.nn.Linear):
        def forward(self, x):
            self.stack = [frame for frame in inspect.stack(0) if PACKAGE in Path(frame.filename).parents]
            return super().forward(x)

    model = torchfit.Model(Tracing(1, 1), "cpu")
    model.compile(loss="mse")
    model.fit(torch.ones(2, 1), torch.ones(2), batch_size=1, verbose=0)
    files = [Path(frame.filename).stem for frame in reversed(model.module.stack)]
    assert files == ["errors", "model", "fit", "loop", "updater", "supervised", "forward"]
