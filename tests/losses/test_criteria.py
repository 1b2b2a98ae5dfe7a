"""Criteria against the plain torch call on all rows at once."""

import copy
import functools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfit
from torchfit import losses
from torchfit._base.contracts import ScoredOutput
from torchfit._base.labels import check_labels
from torchfit._base.output_format import align, settle
from torchfit.losses import as_criterion

ROWS, CLASSES = 10, 4


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def scored(criterion, output, target, weight=None, scale=None):
    """A batch as a Model hands it over."""
    format = criterion.format._replace(scale=criterion.format.scale or scale or criterion.expects or "logits")
    format = settle(format, output, target)
    padded = check_labels(format, target)
    if format.encoding is not None:
        output, target = align(format, output, target)
    return ScoredOutput(format, output, target, weight, padded)


def term(loss, *batch, **options):
    criterion = as_criterion(loss)
    return criterion.term(scored(criterion, *batch, **options))


def joined(loss, *batch, size=3, **options):
    """The loss of a pass in batches of `size`."""
    terms = [term(loss, *part, **options) for part in zip(*(t.split(size) for t in batch), strict=True)]
    total = sum(t.value.item() * (1 if t.summed else float(t.size)) for t in terms if t.size)
    return total / sum(float(t.size) for t in terms)


def labels(*shape, padding=None):
    drawn = torch.randint(CLASSES, shape)
    if padding is not None:
        drawn[torch.rand(shape) < 0.3] = padding
        drawn[:3] = padding  # a whole batch
    return drawn


def normal(*shape):
    return torch.randn(shape or (ROWS, CLASSES))


def flags():
    return (normal() > 0).float()


CLASS_WEIGHT = torch.tensor([1.0, 3.0, 0.5, 2.0])
TORCH_LOSSES = {
    "classes": lambda **r: (nn.CrossEntropyLoss(**r), normal(), labels(ROWS)),
    "class_weights": lambda **r: (
        nn.CrossEntropyLoss(CLASS_WEIGHT, label_smoothing=0.1, **r),
        normal(),
        labels(ROWS),
    ),
    "soft": lambda **r: (nn.CrossEntropyLoss(CLASS_WEIGHT, **r), normal(), normal().softmax(1)),
    "pixels": lambda **r: (nn.CrossEntropyLoss(**r), normal(ROWS, CLASSES, 4, 4), labels(ROWS, 4, 4)),
    "nll": lambda **r: (nn.NLLLoss(CLASS_WEIGHT, **r), normal().log_softmax(1), labels(ROWS)),
    "margin": lambda **r: (nn.MultiMarginLoss(weight=CLASS_WEIGHT, **r), normal(), labels(ROWS)),
    "bce": lambda **r: (nn.BCELoss(**r), normal().sigmoid(), flags()),
    "bce_logits": lambda **r: (nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHT, **r), normal(), flags()),
    "multi_label": lambda **r: (nn.MultiLabelSoftMarginLoss(CLASS_WEIGHT, **r), normal(), flags()),
    "mse": lambda **r: (nn.MSELoss(**r), normal(), normal()),
    "l1": lambda **r: (nn.L1Loss(**r), normal(), normal()),
    "smooth_l1": lambda **r: (nn.SmoothL1Loss(**r), normal(), normal()),
    "huber": lambda **r: (nn.HuberLoss(**r), normal(), normal()),
    "poisson": lambda **r: (nn.PoissonNLLLoss(**r), normal(), normal().abs()),
    "soft_margin": lambda **r: (nn.SoftMarginLoss(**r), normal(), normal().sign()),
    "hinge": lambda **r: (nn.HingeEmbeddingLoss(**r), normal(), normal().sign()),
}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("case", TORCH_LOSSES)
def test_torch_loss_is_the_plain_call_and_joins_exactly(case, reduction):
    loss, output, target = TORCH_LOSSES[case](reduction=reduction)
    ours, plain = term(loss, output.requires_grad_(), target).value, loss(output, target).mean()
    assert torch.equal(ours, plain)
    assert torch.equal(*(torch.autograd.grad(value, output)[0] for value in (ours, plain)))
    expected = plain.item() / (ROWS if reduction == "sum" else 1)
    assert joined(loss, output, target) == pytest.approx(expected, rel=1e-5)
    assert joined(loss, output, target, torch.full((ROWS,), 2.0)) == pytest.approx(2 * expected, rel=1e-5)
    criterion = as_criterion(loss)
    totals, sizes = criterion.per_row(scored(criterion, output, target))
    assert totals.sum() / sizes.sum() == pytest.approx(expected, rel=1e-5)
    assert loss.reduction == reduction


def test_batchmean_divides_by_rows():
    loss, output, target = nn.KLDivLoss(reduction="batchmean"), normal().log_softmax(1), normal().softmax(1)
    assert joined(loss, output, target) == pytest.approx(loss(output, target).item())
    assert joined(loss, output, target, torch.ones(ROWS)) == pytest.approx(loss(output, target).item())


def test_class_weighted_mean_at_batch_size_one():
    output = torch.tensor([[0.75, 0.25]] * 2).log()
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))
    assert joined(loss, output, torch.tensor([0, 1]), size=1) == pytest.approx(1.1116, abs=1e-4)


PADDED = {
    "name": "sparse_categorical_crossentropy",
    "torch": nn.CrossEntropyLoss(),
    "unreduced": nn.CrossEntropyLoss(reduction="none"),
    "equal_class_weights": nn.CrossEntropyLoss(torch.full((CLASSES,), 3.0)),
    "other_ignore_index": nn.CrossEntropyLoss(ignore_index=-1),
    "scalar_function": lambda output, target: F.cross_entropy(output.flatten(0, 1), target.flatten()),
    "flat_function": lambda output, y: F.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="none"),
}


@pytest.mark.parametrize("case", PADDED)
def test_padding_counts_nowhere(case):
    output, target = normal(ROWS, 5, CLASSES).requires_grad_(), labels(ROWS, 5, padding=-100)
    expected = F.cross_entropy(output.movedim(-1, 1), target).item()
    assert joined(PADDED[case], output, target) == pytest.approx(expected)
    empty = term(PADDED[case], output[:3], target[:3])
    assert empty.size == 0
    assert not torch.autograd.grad(empty.value, output)[0].any()


@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss(ignore_index=255), losses.SparseCategoricalCrossentropy(ignore_class=255)]
)
def test_own_ignore_value_beside_minus_100(loss):
    output, target = normal(), labels(ROWS)
    target[:2] = torch.tensor([255, -100])
    assert joined(loss, output, target) == pytest.approx(F.cross_entropy(output[2:], target[2:]).item())


@pytest.mark.parametrize(
    "loss", ["bce", "binary_focal_crossentropy", "hinge", "dice", nn.BCEWithLogitsLoss(), nn.BCELoss()]
)
def test_padded_binary_targets(loss):
    output, target = normal(ROWS, 1).sigmoid().requires_grad_(), flags()[:, :1]
    target[:3] = -100
    value = term(loss, output, target).value
    assert value.item() == pytest.approx(term(loss, output[3:], target[3:]).value.item())
    gradient = torch.autograd.grad(value, output)[0]
    assert gradient.isfinite().all()
    assert not gradient[:3].any()


@pytest.mark.parametrize(
    ("loss", "weight"),
    [
        (nn.CrossEntropyLoss(torch.tensor([0.0, 1, 1, 1])), None),
        (losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight"), torch.zeros(ROWS)),
    ],
)
def test_a_batch_that_weighs_nothing_has_no_gradient(loss, weight):
    output = normal().requires_grad_()
    result = term(loss, output, torch.zeros(ROWS, dtype=torch.long), weight)
    assert result.size == 0
    assert not torch.autograd.grad(result.value, output)[0].any()


@pytest.mark.parametrize("loss", ["mse", nn.MSELoss(), lambda output, target: (output - target) ** 2])
def test_weights_go_along_the_rows_even_of_a_square_batch(loss):
    output, target, weight = normal(4, 4), normal(4, 4), torch.rand(4)
    expected = (((output - target) ** 2).mean(1) * weight).mean()
    assert joined(loss, output, target, weight) == pytest.approx(expected.item())


SCALED = {
    "binary": ["bce", "binary_focal_crossentropy", "dice", "tversky", "ce"],
    "one_hot": ["categorical_crossentropy", "categorical_focal_crossentropy", "kld", "ce"],
    "sparse": [
        "sparse_categorical_crossentropy",
        "sparse_categorical_focal_crossentropy",
        "crossentropy",
        "CategoricalGeneralizedCrossEntropy",
    ],
}


@pytest.mark.parametrize(("encoding", "name"), [(key, name) for key in SCALED for name in SCALED[key]])
def test_every_scale_gives_the_same_loss(encoding, name):
    logits = normal()
    target = {"binary": flags(), "one_hot": normal().softmax(1), "sparse": labels(ROWS)}[encoding]
    chances = logits.sigmoid() if encoding == "binary" else logits.softmax(1)
    expected = term(name, logits, target)
    for output, scale in [(chances, "probabilities"), (chances.log(), "log_probabilities")]:
        result = term(name, output, target, scale=scale)
        assert (result.value.item(), result.size) == pytest.approx(
            (expected.value.item(), expected.size), 1e-5
        )


@pytest.mark.parametrize("name", SCALED["one_hot"])
def test_masked_logits_stay_finite(name):
    logits = torch.tensor([[1.0, -math.inf, 0.0]], requires_grad=True)
    value = term(name, logits, torch.tensor([[1.0, 0, 0]])).value
    assert value.item() == pytest.approx(term(name, logits[:, ::2], torch.tensor([[1.0, 0]])).value.item())
    assert torch.autograd.grad(value, logits)[0].isfinite().all()


def test_log_cosh_is_exact_for_tiny_and_huge_errors():
    values = losses.log_cosh(torch.zeros(2, 1), torch.tensor([[1e-4], [500.0]]))
    assert values.tolist() == pytest.approx([5e-9, 500 - math.log(2)], rel=1e-5, abs=0)


def test_hinge_labels_do_not_depend_on_the_batch():
    assert joined("hinge", torch.tensor([0.5, 0.5, 0.5]), torch.tensor([0.0, -1, 1])) == pytest.approx(
        3.5 / 3
    )


def test_a_margin_decides_at_zero():
    model = torchfit.Model(nn.Identity(), device="cpu")
    model.compile(loss="hinge", metrics=["accuracy"])
    assert model.evaluate(torch.tensor([[0.25], [-2.0]]), torch.tensor([1, 0]), verbose=0) == [0.375, 1]


def test_functional_losses_are_read_as_their_classes():
    loss = functools.partial(F.cross_entropy, weight=CLASS_WEIGHT)
    output, target, criterion = normal(), labels(ROWS), as_criterion(loss)
    assert (criterion.name, criterion.expects, criterion.rowwise) == ("cross_entropy", "logits", True)
    assert joined(loss, output, target) == pytest.approx(loss(output, target).item())
    assert as_criterion(nn.MSELoss).format.encoding == as_criterion(F.mse_loss).format.encoding == "values"


def test_overridden_forward_is_a_function_that_keeps_its_scale():
    class Doubled(nn.CrossEntropyLoss):
        def forward(self, output, target):
            return 2 * super().forward(output, target)

    loss, output, target = Doubled(ignore_index=0), normal(), labels(ROWS)
    criterion = as_criterion(loss)
    assert (criterion.expects, criterion.rowwise, criterion.module) == ("logits", False, loss)
    assert joined(loss, output, target) == pytest.approx(loss(output, target).item())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda prediction, target: prediction - target, 2),
        (lambda y_true, y_pred: y_pred - y_true, 2),
        (lambda labels, logits, scale=2: scale * (logits - labels), 4),
        (lambda output: output.mean(), 3),
        (lambda *pair: (pair[0] - pair[1]).mean(), 2),
        (torch.sub, 2),
    ],
)
def test_argument_order(function, expected):
    assert joined(function, torch.full((4, 1), 3.0), torch.ones(4)) == expected


def test_tuple_outputs_are_spread():
    a, b, c, sign, weight = normal(), normal(), normal(), normal(ROWS).sign(), torch.rand(ROWS)
    assert term(nn.CosineEmbeddingLoss(), (a, b), sign).value == F.cosine_embedding_loss(a, b, sign)
    assert term(nn.GaussianNLLLoss(), (a, b.exp()), c).value == F.gaussian_nll_loss(a, c, b.exp())
    expected = (F.triplet_margin_loss(a, b, c, reduction="none") * weight).mean()
    assert term(nn.TripletMarginLoss(), (a, b, c), None, weight).value == expected
    with pytest.raises(TypeError, match=r"takes \(anchor, positive, negative\)"):
        term(nn.TripletMarginLoss(), a, b)


def test_torch_ctc_counts_rows_not_time_steps():
    output, steps = normal(7, 2, CLASSES).log_softmax(2), torch.tensor([7, 5])
    target, lengths = torch.tensor([[1, 2], [3, 0]]), torch.tensor([2, 1])
    result = term(nn.CTCLoss(), (output, steps), (target, lengths))
    assert result[:2] == (F.ctc_loss(output, target, steps, lengths), 2)


class Cubic(losses.Loss):
    def call(self, y_true, y_pred):
        return (y_pred - y_true).abs().pow(3).mean(-1)


class HalfSquared(losses.MeanSquaredError):
    def call(self, y_true, y_pred):
        return super().call(y_true, y_pred) / 2


def test_subclasses_of_keras_losses():
    output, target = torch.tensor([[2.0], [0.0]]), torch.zeros(2)
    assert Cubic()(target, output, [0.5, 1]) == 2
    assert Cubic(reduction=None)([0.0, 0.0], [[2.0], [0.0]]).tolist() == [8, 0]
    assert term(Cubic(reduction="sum"), output, target)[:3] == (8, 2, True)
    assert joined(HalfSquared, output, target) == 1
    assert as_criterion(Cubic).name == "cubic"


@pytest.mark.parametrize(
    "loss", ["MSE", losses.Huber(0.5), losses.mae, Cubic(), F.l1_loss, nn.HuberLoss(), torch.sub]
)
def test_criteria_survive_pickle_and_deepcopy(loss):
    criterion = as_criterion(loss)
    batch = scored(criterion, normal(), normal())
    for twin in (pickle.loads(pickle.dumps(criterion)), copy.deepcopy(criterion)):
        assert twin.term(batch) == criterion.term(batch)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: as_criterion("binary_crosentropy"), ValueError, "Did you mean 'binary_crossentropy'"),
        (lambda: as_criterion(3), TypeError, "`loss` must be a name"),
        (lambda: as_criterion(lambda: 0), TypeError, "takes nothing"),
        (lambda: losses.Huber(delta=-1), ValueError, "`delta` must be a positive number, but is -1"),
        (lambda: losses.Huber(beta=1), TypeError, "Its arguments are delta, reduction"),
        (lambda: losses.Hinge(reduction="max"), ValueError, "`reduction` must be one of"),
        (lambda: losses.BinaryCrossentropy()([1.0], [2.5]), ValueError, "from_logits=True"),
        (lambda: losses.SparseCategoricalCrossentropy()([2], [[0.5, 0.5]]), ValueError, "label 2"),
        (
            lambda: losses.CategoricalFocalCrossentropy([1, 2, 3])([[1, 0]], [[0.5, 0.5]]),
            ValueError,
            "`alpha`",
        ),
        (lambda: term("ctc", normal(2, 5, 3), torch.tensor([[1, 3]] * 2)), ValueError, "labels below"),
        (lambda: term(nn.CrossEntropyLoss(), normal(4, 1), torch.ones(4)), ValueError, "BCEWithLogitsLoss"),
        (lambda: term(lambda a, b: 0.5, normal(), normal()), TypeError, "must return a float tensor"),
        (
            lambda: term(lambda a, b: a.sum(), normal(), normal(), torch.ones(ROWS)),
            ValueError,
            "one value per row",
        ),
        (lambda: term("dice", normal(), flags(), torch.ones(ROWS)), ValueError, "one value per row"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
