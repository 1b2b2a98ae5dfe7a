"""`validation_split` does not augment the rows that it holds out."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision import transforms
from torchvision.transforms import v2

import torchfit
from torchfit.callbacks import LambdaCallback

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 6, 6, 3), dtype=np.uint8)
HELD = torch.tensor(PIXELS[6:]).permute(0, 3, 1, 2) / 255


class Pictures(Dataset):
    def __init__(self, *steps, library=transforms):
        self.transform = library.Compose([*steps, transforms.ToTensor()])

    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(PIXELS[index])), 0.0


class Keeping(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = {True: [], False: []}

    def forward(self, x):
        self.seen[self.training].append(x)
        return super().forward(x.flatten(1)[:, :1])


def seen(dataset, **options):
    """The images of each epoch's training, and of each validation."""
    torch.manual_seed(0)
    model = torchfit.Model(Keeping(), "cpu")
    model.compile(loss="mse")
    model.fit(dataset, epochs=3, validation_split=0.25, shuffle=False, verbose=0, **options)
    return model.module.seen[True], model.module.seen[False]


@pytest.mark.parametrize("library", [transforms, v2])
@pytest.mark.parametrize(
    "steps",
    [
        lambda T: [T.RandomRotation(90)],
        lambda T: [T.RandomCrop(6, padding=2), T.RandomHorizontalFlip()],
        lambda T: [T.RandomResizedCrop(6), T.Compose([T.ColorJitter(0.5), T.RandAugment()])],
        lambda T: [T.RandomApply([T.GaussianBlur(3)]), T.RandomAffine(0, (0.3, 0.3))],
    ],
)
def test_torchvisions_augmentation_is_for_training_alone(steps, library):
    train, held = seen(Pictures(*steps(library), library=library))
    assert not torch.equal(train[1], train[2])
    torch.testing.assert_close(held, [HELD] * 3)


@pytest.mark.parametrize("wrap", [lambda one: Subset(one, range(8)), lambda one: ConcatDataset([one])])
def test_inside_another_data_set(wrap):
    torch.testing.assert_close(seen(wrap(Pictures(transforms.RandomRotation(90))))[1], [HELD] * 3)


def test_a_random_crop_becomes_a_central_one():
    torch.testing.assert_close(seen(Pictures(transforms.RandomCrop(4)))[1], [HELD[..., 1:5, 1:5]] * 3)


def test_a_transform_that_always_does_the_same_stays():
    steps = transforms.RandomRotation((180, 180)), transforms.RandomHorizontalFlip(1), v2.RandomInvert()
    torch.testing.assert_close(seen(Pictures(*steps))[1], [HELD.flip(2)] * 3)


def test_a_transform_that_a_callback_swaps_in():
    dataset = Pictures()
    later = Pictures(transforms.RandomRotation(90), transforms.CenterCrop(4)).transform
    swap = LambdaCallback(on_epoch_end=lambda *_: setattr(dataset, "transform", later))
    torch.testing.assert_close(seen(dataset, callbacks=swap)[1], [HELD, *[HELD[..., 1:5, 1:5]] * 2])


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), np.random.default_rng(0).random])
def test_other_randomness_is_named(draw):
    with pytest.warns(UserWarning, match="Pictures differ each time.*validation_data"):
        seen(Pictures(lambda image: image.rotate(360 * draw())))


def test_rows_that_change_with_the_epoch_are_named():
    class Reshuffling(Pictures):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return super().__getitem__((index + self.epoch) % len(self))

    with pytest.warns(UserWarning, match="change from epoch to epoch"):
        seen(Reshuffling())


def test_cross_validation_validates_and_scores_without_augmentation():
    from torchvision import datasets, transforms

    def run(*steps):
        def build():
            model = torchfit.Model(nn.Sequential(nn.Flatten(), nn.Linear(48, 2)))
            model.compile("sgd", "sparse_categorical_crossentropy", learning_rate=0.0)
            return model

        data = datasets.FakeData(20, (3, 4, 4), 2, transforms.Compose([*steps, transforms.ToTensor()]))
        found = torchfit.cross_validate(build, data, cv=2, validation_split=0.3)
        return [*found.scores["loss"], *(history.history["val_loss"][0] for history in found.histories)]

    assert run(transforms.RandomRotation(90)) == pytest.approx(run())
