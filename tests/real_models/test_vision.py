"""timm's and torchvision's models against hand-written loops."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import detection, segmentation
from torchvision.ops import MultiScaleRoIAlign

import torchfit


def train_by_hand(module, optimizer, batches, loss_of):
    for x, y in batches:
        optimizer.zero_grad()
        loss_of(x, y).backward()
        optimizer.step()


def test_transfer_learning_frozen_then_unfrozen_at_a_lower_rate():
    torch.manual_seed(0)
    module = pytest.importorskip("timm").create_model("resnet18", num_classes=3, channels=(8, 8, 8, 8))
    module.requires_grad_(False).fc.requires_grad_(True)
    twin = copy.deepcopy(module)
    x, y = torch.randn(14, 3, 40, 40), torch.arange(14) % 3
    batches = DataLoader(TensorDataset(x, y), 8)
    model = torchfit.Model(module, device="cpu")
    model.compile("sgd", "sparse_categorical_crossentropy", ["accuracy"], learning_rate=0.1)
    model.fit(batches, verbose=0)
    module.requires_grad_(True)
    model.optimizer.learning_rate = 0.001
    model.fit(batches, verbose=0)

    for rate, unfrozen in ((0.1, False), (0.001, True)):
        optimizer = torch.optim.SGD(twin.train(unfrozen).parameters(), lr=rate)
        train_by_hand(twin, optimizer, batches, lambda x, y: F.cross_entropy(twin(x), y))
        twin.requires_grad_(True)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    logits = twin.eval()(x).detach()
    expected = [F.cross_entropy(logits, y).item(), (logits.argmax(1) == y).double().mean().item()]
    assert model.evaluate(batches, verbose=0) == pytest.approx(expected, rel=1e-5)


def detector(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 4, 4, 4), norm(4), nn.ReLU())
    backbone.out_channels = 4
    return detection.FasterRCNN(
        backbone,
        min_size=32,
        max_size=48,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
    )


def scenes(count=6):
    torch.manual_seed(0)
    boxes, labels = torch.tensor([[2.0, 2, 18, 18], [12, 10, 28, 28]]), torch.tensor([1, 2])
    return [
        (
            torch.rand(3, 32, 32 + n),
            {"boxes": boxes[: 1 + n % 2], "labels": labels[: 1 + n % 2], "image_id": n},
        )
        for n in range(count)
    ]


def as_tuples(samples):
    return tuple(zip(*samples, strict=True))


def as_lists(samples):
    return [list(part) for part in as_tuples(samples)]


@pytest.mark.parametrize("collate", [as_tuples, as_lists])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_detection_losses_and_mean_average_precision(collate, size):
    pytest.importorskip("pycocotools")
    from torchmetrics.detection import MeanAveragePrecision

    module, twin, batches = detector(), detector(), DataLoader(scenes(), size, collate_fn=collate)
    model = torchfit.Model(module, device="cpu")
    model.compile(optimizer="sgd", metrics=[MeanAveragePrecision()])
    torch.manual_seed(1)
    history = model.fit(batches, validation_data=batches, verbose=0).history
    torch.manual_seed(1)
    train_by_hand(twin, torch.optim.SGD(twin.parameters(), 0.01), batches, lambda *b: sum(twin(*b).values()))
    torch.testing.assert_close(module.state_dict(), twin.state_dict())

    logs = model.evaluate(batches, verbose=0, return_dict=True)
    metric, expected = MeanAveragePrecision(), {}
    with torch.no_grad():
        for images, targets in batches:
            metric.update(twin.eval()(list(images)), list(targets))
            twin.train().backbone.eval()
            for key, value in twin(images, targets).items():
                expected[key] = expected.get(key, 0) + value.item() * len(images) / 6
    expected |= {"loss": sum(expected.values())} | {
        key: metric.compute()[key].item() for key in ("map", "map_50")
    }
    assert expected["map_50"] > 0
    assert {key: logs[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert history["val_map"] == pytest.approx([expected["map"]])
    assert "map" not in history
    assert "loss_box_reg" in history


def test_evaluating_a_detector_leaves_a_norm_with_sublayers_alone():
    module = detector(pytest.importorskip("timm.layers").BatchNormAct2d)
    before, model = copy.deepcopy(module.state_dict()), torchfit.Model(module, device="cpu")
    model.compile()
    model.evaluate([as_tuples(scenes())], verbose=0)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("form", ["tuples", "lists", "images alone", "a list", "an array"])
def test_a_detector_predicts_one_result_per_image(form, size):
    module = detector().eval()
    samples = [(image[..., :32], target) for image, target in scenes()]
    images = [image for image, _ in samples]
    x, options = {
        "tuples": (DataLoader(samples, size, collate_fn=as_tuples), {}),
        "lists": (DataLoader(samples, size, collate_fn=as_lists), {}),
        "images alone": (DataLoader(images, size, collate_fn=list), {}),
        "a list": (images, {"batch_size": size}),
        "an array": (torch.stack(images).numpy(), {"batch_size": size}),
    }[form]
    results = torchfit.Model(module, device="cpu").predict(x, verbose=0, **options)
    assert len(results) == 6
    for result, expected in zip(results, module(images), strict=True):
        np.testing.assert_allclose(result["boxes"], expected["boxes"].detach(), atol=1e-3)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_detector_predicts_on_a_few_images_of_several_sizes(count):
    model, images = torchfit.Model(detector()), [image for image, _ in scenes(count)]
    for results in (model.predict(images, verbose=0), model.predict_on_batch(images)):
        assert [set(result) for result in results] == [{"boxes", "labels", "scores"}] * count


class Features(nn.Conv2d):
    def forward(self, images):
        return dict.fromkeys(("out", "aux"), super().forward(images))


@pytest.mark.parametrize("aux", [0, 0.4])
@pytest.mark.parametrize(
    "loss",
    [nn.CrossEntropyLoss(ignore_index=255), torchfit.losses.SparseCategoricalCrossentropy(ignore_class=255)],
)
def test_segmentation_with_an_ignored_label(loss, aux):
    torch.manual_seed(0)
    module = segmentation.FCN(Features(3, 8, 2, 2), *(segmentation.fcn.FCNHead(8, 3) for _ in range(2)))
    x, y = torch.randn(7, 3, 8, 8), torch.randint(3, (7, 8, 8), dtype=torch.uint8)
    y[torch.rand(7, 8, 8) < torch.rand(7, 1, 1)] = 255
    twin, batches = copy.deepcopy(module), DataLoader(TensorDataset(x, y), 3)
    model, metrics = torchfit.Model(module, device="cpu"), ["accuracy", torchfit.metrics.MeanIoU(3)]
    if aux:
        model.compile("sgd", {"out": loss, "aux": loss}, {"out": metrics}, loss_weights={"aux": aux})
    else:
        model.compile("sgd", loss, metrics)

    def loss_of(x, y):
        parts = {key: F.cross_entropy(part, y.long(), ignore_index=255) for key, part in twin(x).items()}
        return parts["out"] + aux * parts["aux"]

    torch.manual_seed(1)
    model.fit(batches, verbose=0)
    torch.manual_seed(1)
    train_by_hand(twin, torch.optim.SGD(twin.parameters(), 0.01), batches, loss_of)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())

    guess, truth = twin.eval()(x)["out"].argmax(1)[y != 255], y[y != 255]
    overlaps = [((guess == n) & (truth == n)).sum() / ((guess == n) | (truth == n)).sum() for n in range(3)]
    expected = [loss_of(x, y).item(), (guess == truth).double().mean().item(), np.mean(overlaps)]
    total, *_, accuracy, overlap = model.evaluate(batches, verbose=0)
    assert [total, accuracy, overlap] == pytest.approx(expected, rel=1e-5)
    scores = model.predict_proba(x, verbose=0)
    np.testing.assert_allclose(
        scores["out"] if aux else scores, twin(x)["out"].softmax(1).detach(), atol=1e-5
    )
