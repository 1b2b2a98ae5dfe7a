"""Batches that are augmented in bulk are the loader's own, bit for bit, and draw its random numbers."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, random_split
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.data.support import Backwards, Negated, vision
from tests.fast.images import Failure, assert_same_batches, assert_same_fit, fit, opened, planned
from torchfit._fast import augmentation
from torchfit.callbacks import BackupAndRestore, LambdaCallback

VERSIONS = pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])
KINDS = pytest.mark.parametrize("kind", [datasets.MNIST, datasets.CIFAR10])


@pytest.fixture
def bulk(monkeypatch):
    """The number of images in each run of the bulk steps."""
    sizes, run = [], augmentation._run

    def counted(steps, images, numbers):
        sizes.append(len(images))
        return run(steps, images, numbers)

    monkeypatch.setattr(augmentation, "_run", counted)
    return sizes


def floats(t):
    return v1.ToTensor() if t is v1 else v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


def usual(t=v1, kind=datasets.CIFAR10):
    steps = [t.RandomCrop((5, 4), 2), t.RandomHorizontalFlip(), floats(t), t.Normalize([0.4], [0.3])]
    return vision(kind, t.Compose(steps))


GEOMETRY = {
    "crop": lambda t: [t.RandomCrop(3)],
    "one axis": lambda t: [t.RandomCrop(4), t.RandomCrop((4, 2))],
    "no room": lambda t: [t.RandomCrop((5, 4)), t.RandomVerticalFlip(0.3)],
    "fill": lambda t: [t.RandomHorizontalFlip(), t.RandomCrop(4, (1, 2), fill=1, pad_if_needed=True)],
    "edge": lambda t: [t.RandomCrop(5, (0, 1, 2, 3), padding_mode="edge")],
    "reflect": lambda t: [t.RandomCrop(5, 3, padding_mode="reflect")],
    "symmetric": lambda t: [t.RandomCrop(5, [2], padding_mode="symmetric")],
    "centre": lambda t: [t.Pad((3, 0, 1, 2), 1), t.CenterCrop((4, 3)), t.RandomVerticalFlip()],
    "certain": lambda t: [t.CenterCrop(3), t.RandomHorizontalFlip(1), t.RandomVerticalFlip(0), t.Pad(1)],
}


@VERSIONS
@KINDS
@pytest.mark.parametrize("on_tensors", [False, True])
@pytest.mark.parametrize("name", GEOMETRY)
def test_known_steps_run_once_for_each_batch(t, kind, on_tensors, name, bulk):
    steps = [floats(t), *GEOMETRY[name](t)] if on_tensors else [*GEOMETRY[name](t), floats(t)]
    dataset = vision(kind, t.Compose([*steps, t.Normalize([0.4], [0.3])]))
    assert_same_batches(DataLoader(dataset, 4, shuffle=True))
    assert bulk == [4, 4, 3] * 3


@VERSIONS
@pytest.mark.parametrize(
    "steps",
    [
        lambda t: [t.RandomCrop(4, 2, fill=(10, 20, 30)), t.PILToTensor()],
        lambda t: [t.PILToTensor(), t.RandomCrop(4, 1, fill=255), t.RandomErasing(value=7), torch.flatten],
        lambda t: [t.RandomHorizontalFlip(), floats(t), t.RandomErasing(0.7), t.RandomVerticalFlip()],
        lambda t: [floats(t), t.RandomErasing(value="random", inplace=True), nn.Flatten()],
        lambda t: [floats(t), t.RandomErasing(1, scale=(0.5, 1), value=(0.1, 0.2, 0.3))],
    ],
)
def test_colours_bytes_and_erasing(t, steps, bulk):
    assert_same_batches(DataLoader(vision(datasets.CIFAR100, t.Compose(steps(t))), 4))
    assert bulk == [4, 4, 3] * 3


@VERSIONS
@KINDS
@pytest.mark.parametrize(
    "steps",
    [
        lambda t: [t.RandomResizedCrop(4), t.RandomHorizontalFlip(), floats(t)],
        lambda t: [t.RandomCrop(4, 1), t.ColorJitter(0.5), floats(t), t.RandomErasing()],
        lambda t: [t.RandomCrop(4, 1), floats(t), lambda x: x + torch.rand(()), t.RandomVerticalFlip()],
        lambda t: [t.RandomCrop(4, 1), t.RandomHorizontalFlip(), v1.ToTensor(), lambda x: x.mul_(2).view(-1)],
        lambda t: [v1.ToTensor(), t.Normalize([0.4], [0.3]), lambda x: {"image": x, "sum": x.sum()}],
        lambda t: [t.RandomChoice([t.Resize(6), t.Resize(4), t.Pad(1)]), t.RandomCrop(4), floats(t)],
        lambda t: [floats(t), torch.empty(3, 5, 4).copy_, t.Normalize([0.4], [0.3])],
    ],
    ids=["resized", "jitter", "noise", "last", "dict", "sizes", "buffer"],
)
def test_the_known_ends_of_a_pipeline_gain(t, kind, steps, bulk):
    dataset = vision(kind, t.Compose(steps(t)))
    assert_same_batches(DataLoader(dataset, 4, shuffle=True))
    assert max(bulk) > 1


@VERSIONS
@pytest.mark.parametrize(
    "steps",
    [
        lambda t: [t.RandomCrop(7, pad_if_needed=True, padding_mode="reflect"), floats(t)],
        lambda t: [t.RandomCrop(4, 6, padding_mode="reflect"), floats(t)],
        lambda t: [t.Pad(-1), t.RandomHorizontalFlip(), floats(t)],
        lambda t: [t.CenterCrop(8), t.RandomHorizontalFlip(), floats(t)],
        lambda t: [floats(t), t.RandomCrop(4, 1, fill=0.3)],
        lambda t: [floats(t), t.ConvertImageDtype(torch.bfloat16), t.RandomHorizontalFlip()],
    ],
)
def test_settings_in_doubt_are_left_to_torchvision(t, steps, bulk):
    dataset = vision(datasets.CIFAR10, t.Compose(steps(t)))
    assert planned(DataLoader(dataset, 4)) == "no transform can run in bulk"
    dataset.transform.transforms.insert(0, lambda image: image)
    assert_same_batches(DataLoader(dataset, 4))
    assert not bulk


@VERSIONS
def test_a_crop_that_is_too_large_raises_torchvisions_error(t):
    dataset = vision(datasets.MNIST, t.Compose([t.Resize(3), t.RandomCrop(9), floats(t)]))
    with pytest.raises(ValueError, match=r"Required crop size \(9, 9\) is larger"):
        next(planned(DataLoader(dataset, 4)).batches())


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(usual(), 2, shuffle=True, num_workers=3),
        lambda: DataLoader(usual(v2), 3, num_workers=2, generator=torch.Generator().manual_seed(3)),
        lambda: DataLoader(usual(), 3, shuffle=True, generator=torch.Generator().manual_seed(3)),
        lambda: DataLoader(usual(), 2, sampler=[5, -1, 2, 5], drop_last=True),
        lambda: DataLoader(Subset(Subset(usual(), range(10, 2, -1)), torch.tensor([3, 0, -1, 7])), 3),
        lambda: DataLoader(random_split(usual(), [8, 3], torch.Generator().manual_seed(0))[0], 3, True),
        usual,
    ],
)
def test_loaders_workers_and_subsets(make, training, bulk):
    assert_same_batches(make(), make(), training=training)
    assert bulk


def test_numbers_are_drawn_singly_if_torch_draws_otherwise_in_bulk(monkeypatch, bulk):
    assert augmentation._draws_alike_in_bulk()
    monkeypatch.setattr(augmentation, "_draws_alike_in_bulk", lambda: False)
    monkeypatch.setattr(augmentation, "_draw_in_bulk", None)
    assert_same_batches(DataLoader(usual(), 4))
    assert bulk


class OwnImages(datasets.CIFAR10):
    pass


def with_settings(item, **settings):
    vars(item).update(settings)
    return item


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (Negated(usual()), "not a plain DataLoader"),
        (DataLoader(usual(kind=OwnImages)), "its own code"),
        (DataLoader(usual(), collate_fn=list), "collate_fn"),
        (DataLoader(usual(), worker_init_fn=print), "worker_init_fn"),
        (DataLoader(usual(), sampler=Backwards(range(11))), "custom"),
        (DataLoader(usual(), shuffle=True, generator=torch.default_generator), "global generator"),
        (DataLoader(with_settings(usual(), target_transform=abs)), "targets"),
        (DataLoader(with_settings(usual(), data=np.zeros((11, 5, 4, 3)))), "replaced"),
        (DataLoader(usual(), num_workers=1, persistent_workers=True), "persistent workers"),
        (DataLoader(vision(datasets.MNIST, v1.Compose([abs, v1.ToTensor()])), num_workers=1), "run abs"),
    ],
)
def test_the_loader_is_left_alone(loader, reason):
    assert reason in planned(loader)


def test_another_default_type_is_left_alone():
    torch.set_default_dtype(torch.float64)
    try:
        assert "default type" in planned(DataLoader(usual()))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("how", ["hook", "subclass", "method"])
def test_code_within_a_known_transform_runs_for_each_image(how, monkeypatch):
    calls, pick = [], v1.RandomCrop.get_params

    class Counting(v1.RandomCrop):
        def forward(self, image):
            calls.append(1)
            return super().forward(image)

    crop = (Counting if how == "subclass" else v1.RandomCrop)(3)
    if how == "hook":
        crop.register_forward_hook(lambda *arguments: calls.append(1))
    if how == "method":
        counting = staticmethod(lambda *arguments: calls.append(1) or pick(*arguments))
        monkeypatch.setattr(v1.RandomCrop, "get_params", counting)
    list(planned(DataLoader(vision(datasets.MNIST, v1.Compose([crop, v1.ToTensor()])), 4)).batches())
    assert len(calls) == 11


def test_augmented_rows_are_not_taken_to_be_fixed():
    for data in (usual(), DataLoader(usual(), 4)):
        assert isinstance(planned(data).in_memory(), str)
        assert planned(data).identity() == opened(data).identity()


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"x": DataLoader(usual(), 2, shuffle=True), "validation_data": DataLoader(usual(v2), 3)},
        lambda: {"x": DataLoader(usual(), 2, shuffle=True, num_workers=2), "steps_per_epoch": 3},
        lambda: {
            "x": with_settings(usual(), targets=[0, 1] * 5 + [0]),
            "batch_size": 2,
            "validation_split": 0.3,
        },
        lambda: {"x": DataLoader(usual(), 4), "class_weight": "balanced"},
    ],
)
def test_a_fit_equals_the_eager_one(arguments, bulk):
    assert "image batches" not in fit(arguments(), eagerly=True).model.plan.calls["fit"]
    assert not bulk
    assert_same_fit(arguments)
    assert bulk


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_batch_end"])
@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: setattr(dataset.transform.transforms[1], "p", 1),
        lambda dataset: dataset.transform.transforms.append(torch.neg),
        lambda dataset: setattr(dataset, "target_transform", lambda target: 0),
        lambda dataset: setattr(dataset, "data", 255 - dataset.data),
    ],
)
def test_a_callback_that_changes_the_data_set_is_obeyed(hook, change, bulk):
    def arguments():
        dataset = usual()
        callback = LambdaCallback(**{hook: lambda *_: change(dataset)})
        return {"x": DataLoader(dataset, 4, shuffle=True), "callbacks": [callback]}

    assert_same_fit(arguments)
    assert bulk


def test_an_evaluation_keeps_the_batches_that_a_callback_sees(bulk):
    seen, model = [], fit({"x": usual()}).model
    callback = LambdaCallback(on_test_batch_end=lambda batch, logs: seen.append(batch))
    bulk.clear()
    model.evaluate(DataLoader(usual(), 4), callbacks=[callback], verbose=0)
    assert (seen, bulk) == ([0, 1, 2], [4, 4, 3])


@pytest.mark.parametrize("workers", [0, 2, None])
@pytest.mark.parametrize("step", [6, 9])
def test_a_resumed_run_has_the_same_bits(workers, step, tmp_path, bulk):
    def arguments(*callbacks):
        if workers is None:
            return {"x": usual(), "batch_size": 2, "callbacks": list(callbacks)}
        return {"x": DataLoader(usual(), 2, shuffle=True, num_workers=workers), "callbacks": list(callbacks)}

    expected = fit(arguments())
    with pytest.raises(Failure):
        fit(arguments(BackupAndRestore(tmp_path, 1)), fails_after=step)
    bulk.clear()
    resumed = fit(arguments(BackupAndRestore(tmp_path, 1)))
    torch.testing.assert_close(resumed.weights, expected.weights, rtol=0, atol=0)
    assert bulk
    assert resumed.model.module.steps == 18 - step
