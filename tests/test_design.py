"""The shape of the package: its layers, its public names and its use of torch's private ones."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchfit

PACKAGE = Path(torchfit.__file__).parent
SOURCES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")

# A part may import only parts of earlier lines. docs/architecture.md draws the same.
LAYERS = [
    "errors _tree _turns",
    "_devices",
    "_head _private _rng _late_checks",
    "_contracts _labels _modes _distributed _readings",
    "losses optimizers _checkpoint _inspect _summary _weights",
    "_data _steps _update _capture _predictions _loop metrics callbacks",
    "_compile _plan _lightning",
    "_passes",
    "_preflight _resume",
    "_fit",
    "_calls",
    "model",
    "reports model_selection tuning",
    "sklearn",
]
DEPTH = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_parts(path):
    """What a file imports as it loads; imports for typing alone and on first use are nested deeper."""
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.module == "torchfit":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torchfit."):
            yield node.module.split(".")[1]


def test_imports_point_down():
    upward = [
        (str(path.relative_to(PACKAGE)), part)
        for path in SOURCES
        for part in imported_parts(path)
        if part != part_of(path) and DEPTH[part] >= DEPTH[part_of(path)]
    ]
    assert upward == []


def test_one_file_knows_the_devices_by_name():
    def names_a_device(node):
        if isinstance(node, ast.Compare) and ast.unparse(node.left).endswith("device.type"):
            return True
        name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
        return name in ("cuda", "mps", "xpu", "nccl", "is_cuda", "is_mps", "is_xpu")

    trees = {path.name: ast.parse(path.read_bytes()) for path in SOURCES}
    users = {name for name, tree in trees.items() if any(map(names_a_device, ast.walk(tree)))}
    assert users == {"_devices.py", "trusted.py"}  # which lists what a user's `forward` may read


def test_private_torch_names_stay_in_one_file():
    def is_private(node):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        return any(name.startswith(("torch.", "nn.")) and "._" in name.replace(".__", "") for name in names)

    users = {path.name for path in SOURCES if any(map(is_private, ast.walk(ast.parse(path.read_bytes()))))}
    assert users == {"_private.py"}


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (
            torchfit,
            "Callback History Model NonFiniteError callbacks compare cross_validate losses metrics "
            "optimizers set_random_seed split",
        ),
        (
            torchfit.callbacks,
            "BackupAndRestore CSVLogger Callback EarlyStopping History LambdaCallback LearningRateScheduler "
            "ModelCheckpoint ProgbarLogger ReduceLROnPlateau SwapEMAWeights TensorBoard TerminateOnNaN",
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
            "MeanSquaredLogarithmicError Metric OneHotIoU OneHotMeanIoU PearsonCorrelation Poisson "
            "Precision PrecisionAtRecall R2Score Recall RecallAtPrecision RootMeanSquaredError "
            "SensitivityAtSpecificity SparseCategoricalAccuracy SparseCategoricalCrossentropy "
            "SparseTopKCategoricalAccuracy SpecificityAtSensitivity SquaredHinge Sum "
            "TopKCategoricalAccuracy TrueNegatives TruePositives",
        ),
        (torchfit.optimizers, "Adadelta Adafactor Adagrad Adam AdamW Adamax Nadam Optimizer RMSprop SGD get"),
    ],
)
def test_public_names_are_frozen(owner, names):
    assert sorted(owner.__all__) == names.split()
    assert all(getattr(owner, name) for name in owner.__all__)


def test_the_public_modules_need_no_import_of_their_own():
    script = "import torchfit as t; t.tuning, t.reports.Report, t.model_selection.split, t.sklearn.Regressor"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)


def test_an_unexpected_warning_of_ours_fails_a_test():
    with pytest.raises(UserWarning, match="unexpected"):
        torchfit.errors.warn("unexpected")


def test_the_methods_of_model_are_frozen_and_documented():
    public = {name: member for name, member in vars(torchfit.Model).items() if not name.startswith("_")}
    assert " ".join(sorted(public)) == (
        "check_finite_weights compile compute_loss compute_metrics count_params evaluate find_batch_size "
        "find_learning_rate fit get_weights load load_weights metrics metrics_names optimizer predict "
        "predict_on_batch predict_proba predict_step report save save_weights set_weights summary "
        "test_on_batch test_step to train_on_batch train_step weight_average"
    )
    assert all(map(inspect.getdoc, public.values()))


def test_a_batch_reaches_the_module_through_the_frames_that_the_docs_name():
    class Tracing(torch.nn.Linear):
        def forward(self, x):
            self.stack = [frame for frame in inspect.stack(0) if PACKAGE in Path(frame.filename).parents]
            return super().forward(x)

    model = torchfit.Model(Tracing(1, 1), "cpu")
    model.compile(loss="mse")
    model.fit(torch.ones(2, 1), torch.ones(2), batch_size=1, verbose=0)
    files = [Path(frame.filename).stem for frame in reversed(model.module.stack)]
    assert files == ["errors", "model", "_fit", "_loop", "updater", "supervised", "forward"]
