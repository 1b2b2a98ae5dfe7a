"""Every loss beside real Keras: values, gradients and arguments."""

import inspect

import numpy as np
import pytest
import torch

import torchfit
from torchfit import losses

keras = pytest.importorskip("keras")

ROWS, CLASSES = 12, 4


def make(kind, shape=(ROWS, CLASSES)):
    """A target, and the output that Keras expects by default."""
    torch.manual_seed(0)
    scores, labels = torch.randn(shape), torch.randint(shape[-1], shape[:-1])
    return {
        "values": lambda: (torch.randn(shape), scores),
        "positive": lambda: (torch.rand(shape) * 3, scores.exp()),
        "signs": lambda: ((torch.rand(shape) > 0.5).float(), scores),
        "binary": lambda: ((torch.rand(shape) > 0.5).float(), scores.sigmoid()),
        "one_hot": lambda: (torch.eye(shape[-1])[labels], scores.softmax(-1)),
        "soft": lambda: (torch.randn(shape).softmax(-1), scores.softmax(-1)),
        "sparse": lambda: (labels, scores.softmax(-1)),
        "embedding": lambda: (labels, torch.nn.functional.normalize(scores, dim=-1)),
        "sequence": lambda: (
            torch.tensor([[1, 2, 0], [3, 3, 1]] * (ROWS // 2)),
            torch.randn(ROWS, 7, CLASSES),
        ),
    }[kind]()


CASES = [
    ("MeanSquaredError", "values", {}),
    ("MeanAbsoluteError", "values", {}),
    ("MeanAbsolutePercentageError", "values", {}),
    ("MeanSquaredLogarithmicError", "values", {}),
    ("Huber", "values", {}),
    ("Huber", "values", {"delta": 0.3}),
    ("LogCosh", "values", {}),
    ("CosineSimilarity", "values", {}),
    ("Poisson", "positive", {}),
    ("Hinge", "signs", {}),
    ("SquaredHinge", "signs", {}),
    ("CategoricalHinge", "one_hot", {}),
    ("KLDivergence", "soft", {}),
    ("KLDivergence", "one_hot", {}),
    ("BinaryCrossentropy", "binary", {}),
    ("BinaryCrossentropy", "binary", {"label_smoothing": 0.2}),
    ("BinaryCrossentropy", "binary", {"from_logits": True}),
    ("BinaryFocalCrossentropy", "binary", {}),
    ("BinaryFocalCrossentropy", "binary", {"apply_class_balancing": True, "label_smoothing": 0.1}),
    ("BinaryFocalCrossentropy", "binary", {"from_logits": True, "gamma": 0.5}),
    ("CategoricalCrossentropy", "one_hot", {}),
    ("CategoricalCrossentropy", "soft", {"label_smoothing": 0.2, "from_logits": True}),
    ("CategoricalFocalCrossentropy", "one_hot", {}),
    ("CategoricalFocalCrossentropy", "soft", {"alpha": [0.1, 0.2, 0.3, 0.4], "label_smoothing": 0.1}),
    ("SparseCategoricalCrossentropy", "sparse", {}),
    ("SparseCategoricalCrossentropy", "sparse", {"ignore_class": 2, "label_smoothing": 0.1}),
    ("SparseCategoricalCrossentropy", "sparse", {"from_logits": True, "label_smoothing": 0.1}),
    ("SparseCategoricalFocalCrossentropy", "sparse", {}),
    ("SparseCategoricalFocalCrossentropy", "sparse", {"alpha": [0.1, 0.2, 0.3, 0.4], "ignore_class": 1}),
    ("CategoricalGeneralizedCrossEntropy", "sparse", {"q": 0.7}),
    ("Dice", "binary", {"axis": -1}),
    ("Tversky", "binary", {"alpha": 0.3, "beta": 0.7, "axis": -1}),
    ("CTC", "sequence", {}),
    ("Circle", "embedding", {"gamma": 8.0}),
]
IDS = [f"{name}{list(arguments) or ''}" for name, _, arguments in CASES]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5, check_dtype=False)


def pair(name, arguments):
    if not hasattr(keras.losses, name):
        pytest.skip(f"This Keras has no {name}.")
    return getattr(losses, name)(**arguments), getattr(keras.losses, name)(**arguments)


def test_every_keras_loss_is_offered_and_compared():
    theirs = {name for name, value in vars(keras.losses).items() if inspect.isclass(value)} - {
        "Loss",
        "Reduction",
    }
    assert theirs <= {name for name, _, _ in CASES}


@pytest.mark.parametrize("name", sorted({name for name, _, _ in CASES}))
def test_arguments_and_names_are_those_of_keras(name):
    ours, theirs = pair(name, {})
    assert list(inspect.signature(type(ours)).parameters) == list(inspect.signature(type(theirs)).parameters)
    assert ours.name == theirs.name


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight", None])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("name", "kind", "arguments"), CASES, ids=IDS)
def test_value_and_gradient(name, kind, arguments, weighted, reduction):
    target, output = make(kind)
    weight = torch.rand(ROWS) * 2 if weighted else None
    values = [
        loss(target, output.requires_grad_(), weight)
        for loss in pair(name, {**arguments, "reduction": reduction})
    ]
    assert_close(*values)
    assert_close(*(torch.autograd.grad(value.sum(), output)[0] for value in values))


@pytest.mark.parametrize(("name", "kind", "arguments"), CASES[:-2], ids=IDS[:-2])
def test_weights_per_time_step(name, kind, arguments):
    target, output = make(kind, (ROWS, 3, CLASSES))
    weight = torch.rand(ROWS, 3)
    assert_close(*(loss(target, output, weight) for loss in pair(name, arguments)))


@pytest.mark.parametrize("name", ["Dice", "Tversky"])
def test_overlap_of_the_whole_batch(name):
    assert_close(*(loss(*make("binary")) for loss in pair(name, {})))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("CategoricalCrossentropy", "one_hot"),
        ("SparseCategoricalCrossentropy", "sparse"),
        ("BinaryCrossentropy", "binary"),
    ],
)
def test_channels_first(name, kind):
    target, output = make(kind, (ROWS, 3, 5, CLASSES))
    target, weight = target if kind == "sparse" else target.movedim(-1, 1), torch.rand(ROWS, 3, 5)
    assert_close(*(loss(target, output.movedim(-1, 1), weight) for loss in pair(name, {"axis": 1})))


NAMES = {
    "values": "mean_squared_error mse MSE MeanSquaredError mean_absolute_error mae MAE mape MAPE msle MSLE "
    "mean_absolute_percentage_error mean_squared_logarithmic_error huber log_cosh cosine_similarity",
    "positive": "poisson",
    "signs": "hinge squared_hinge",
    "binary": "binary_crossentropy bce BCE binary_focal_crossentropy",
    "one_hot": "categorical_crossentropy categorical_focal_crossentropy categorical_hinge",
    "soft": "kl_divergence kld KLD",
    "sparse": "sparse_categorical_crossentropy sparse_categorical_focal_crossentropy",
    "sequence": "ctc",
}
HEADS = {"binary": torch.nn.Sigmoid(), **dict.fromkeys(["one_hot", "soft", "sparse"], torch.nn.Softmax(-1))}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("name", "kind"), [(name, kind) for kind in NAMES for name in NAMES[kind].split()])
def test_evaluate_by_name(name, kind, weighted):
    target, x = make(kind)
    module, weight = HEADS.get(kind, torch.nn.Identity()), torch.rand(ROWS) if weighted else None
    values = keras.losses.get(name)
    values = values(target, module(x)) if inspect.isfunction(values) else type(values)(None)(target, x)
    expected = (values * (1 if weight is None else weight)).mean().item()
    for head in [module] if name == "categorical_hinge" else [module, torch.nn.Identity()]:
        model = torchfit.Model(head, device="cpu")
        model.compile(loss=name)
        ours = model.evaluate(x, target, sample_weight=weight, batch_size=5, verbose=0)
        np.testing.assert_allclose(ours, expected, rtol=1e-5)
