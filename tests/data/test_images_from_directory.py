"""Folders of images as people keep them."""

import os
import pickle
import shutil
import unicodedata
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import models, transforms
from torchvision.transforms import v2

import torchfit
from tests.fast.images import assert_same_batches, assert_same_fit
from tests.model.kit import compiled
from torchfit.data import images_from_directory

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = PIXELS[..., :1].repeat(3, 2)
COUNTS = {"cat": 10, "dog": 5, "éléphant": 5}


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(PIXELS)).save(path, **options)


def pixels_of(image):
    return (image * 255).round().permute(1, 2, 0).numpy()


@pytest.fixture
def root(tmp_path):
    random = np.random.default_rng(0)
    for name, count in COUNTS.items():
        for number in range(count):
            image = Image.fromarray(random.integers(0, 256, (9 + number, 17 - number, 3), dtype=np.uint8))
            file = f"{'more/' * (number % 2)}{number}.{['JPG', 'png', 'Jpeg'][number % 3]}"
            save(tmp_path / "my photos" / unicodedata.normalize("NFD", name) / file, image)
    return tmp_path / "my photos"


def test_it_gives_what_the_plain_code_gives(root):
    data = images_from_directory(root, (5, 4), normalize=models.ResNet18_Weights.DEFAULT.transforms())
    assert data.class_names == list(COUNTS)
    assert data.targets == [0] * 10 + [1] * 5 + [2] * 5
    for (image, label), path in zip(data, data.file_paths, strict=True):
        resized = np.asarray(Image.open(path).resize((4, 5), Image.Resampling.BILINEAR))
        expected = (resized / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        np.testing.assert_allclose(image.permute(1, 2, 0), expected, atol=1e-5)
        assert image.dtype == torch.float32
        assert data.class_names[label] in unicodedata.normalize("NFC", path)
    assert torch.equal(images_from_directory(root, (5, 4), normalize="imagenet")[0][0], data[0][0])


def test_clutter_and_the_order_of_the_file_system_change_nothing(root, monkeypatch):
    expected = [part.samples for part in images_from_directory(root, 4, validation_split=0.2)]
    for name in (".ipynb_checkpoints/a.png", "cat/.ipynb_checkpoints/a.png", "__MACOSX/cat/a.png"):
        save(root / name)
    for name in (".DS_Store", "cat/._0.JPG", "cat/Thumbs.db", "dog/notes.txt", "LICENSE"):
        (root / name).write_text("no image")
    (root / "cat" / "more" / "up").symlink_to(root)
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: nullcontext(list(scandir(path))[::-1]))
    assert [part.samples for part in images_from_directory(root, 4, validation_split=0.2)] == expected


def test_the_split_is_stratified_and_seeded(root):
    train, held = images_from_directory(root, 4, validation_split=0.2)
    assert (np.bincount(train.targets).tolist(), np.bincount(held.targets).tolist()) == ([8, 4, 4], [2, 1, 1])
    assert sorted(train.samples + held.samples) == sorted(images_from_directory(root, 4).samples)
    assert images_from_directory(root, 4, validation_split=0.2, seed=1)[1].samples != held.samples


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(PIXELS)), {"exif": exif}


def in_palette(**options):
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(PIXELS.tobytes())
    return image, options


WHITE_CORNER = np.where(np.arange(48).reshape(6, 8, 1) == 0, 255, PIXELS)
ALPHA = (np.arange(48).reshape(6, 8) > 0).astype(np.uint8) * 255
FORMS = {
    "grey.png": ((Image.fromarray(GREY[..., 0]), {}), GREY),
    "palette.gif": (in_palette(), PIXELS),
    "transparent palette.png": (in_palette(transparency=0), WHITE_CORNER),
    "rgba.png": ((Image.fromarray(np.dstack([PIXELS, ALPHA])), {}), WHITE_CORNER),
    "cmyk.tif": ((Image.fromarray(PIXELS).convert("CMYK"), {}), PIXELS),
    "16 bits.png": ((Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), {}), GREY),
    "16 bits.TIFF": ((Image.fromarray(GREY[..., 0].astype(">u2") * np.array(257, ">u2")), {}), GREY),
    "float.tif": ((Image.fromarray(GREY[..., 0] / np.float32(255)), {}), GREY),
    "turned.png": (turned(), PIXELS),
    "turned.tif": (turned(), PIXELS),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_pixels_that_a_viewer_shows(tmp_path, name):
    (image, options), expected = FORMS[name]
    save(tmp_path / "a" / name, image, **options)
    assert np.array_equal(pixels_of(images_from_directory(tmp_path, (6, 8))[0][0]), expected)
    for color_mode, channels in (("grayscale", 1), ("rgba", 4)):
        assert images_from_directory(tmp_path, 3, color_mode=color_mode)[0][0].shape == (channels, 3, 3)


def test_keeping_the_proportions(tmp_path):
    save(tmp_path / "a" / "a.png")
    cropped = images_from_directory(tmp_path, (6, 4), crop_to_aspect_ratio=True)[0][0]
    padded = images_from_directory(tmp_path, (10, 8), pad_to_aspect_ratio=True)[0][0]
    assert np.array_equal(pixels_of(cropped), PIXELS[:, 2:6])
    assert np.array_equal(pixels_of(padded), np.pad(PIXELS, ((2, 2), (0, 0), (0, 0))))


OWN = [
    v2.RandomRotation(30),
    transforms.Compose([transforms.ToTensor(), transforms.RandomErasing(1)]),
    v2.Compose([v2.ToImage(), v2.RandomResizedCrop((8, 9))]),
]


@pytest.mark.parametrize("augment", [True, *OWN])
def test_only_training_is_augmented(root, augment):
    state = torch.manual_seed(0).get_state()
    train, held = images_from_directory(root, (8, 9), validation_split=0.2, augment=augment)
    assert torch.equal(state, torch.get_rng_state())
    plain = images_from_directory(root, (8, 9), validation_split=0.2)
    assert all(torch.equal(one[0], other[0]) for one, other in zip(held, plain[1], strict=True))
    assert not all(torch.equal(one[0], other[0]) for one, other in zip(train, plain[0], strict=True))
    assert 0.75 < max(image.max() for image, _ in train) <= 1
    assert_same_batches(train)


@pytest.mark.parametrize("settings", [{"augment": True}, {"augment": OWN[0], "crop_to_aspect_ratio": True}])
def test_the_fast_path_trains_as_the_plain_one_and_decodes_once(root, settings, monkeypatch):
    train, held = images_from_directory(root, (5, 4), validation_split=0.2, normalize=(0.5, 0.2), **settings)
    model = assert_same_fit(lambda: {"x": train, "validation_data": held, "batch_size": 4})
    opened, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: opened.append(file.name) or open_image(file))
    model.fit(train, epochs=5, verbose=0)
    assert len(opened) < 3 * len(train)


def test_labels_need_no_decoding(root, monkeypatch):
    data, model = (
        images_from_directory(root, 4),
        compiled(nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), "ce"),
    )
    opened, open_image = set(), Image.open
    monkeypatch.setattr(Image, "open", lambda file: opened.add(file.name) or open_image(file))
    held = torchfit.split(data, fractions=(0.8, 0.2))[1]
    assert sorted(data.targets[row] for row in held.indices) == [0, 0, 1, 2]
    assert not opened
    model.fit(data, batch_size=2, steps_per_epoch=1, class_weight="balanced", verbose=0)
    assert len(opened) <= 4


@pytest.mark.parametrize("context", [None, pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers(root, context):
    data = pickle.loads(pickle.dumps(images_from_directory(root, 4, pad_to_aspect_ratio=True)))
    ((images, _),) = DataLoader(data, 20, num_workers=1, multiprocessing_context=context)
    assert torch.equal(images, torch.stack([image for image, _ in data]))


def test_a_test_folder_that_lacks_a_class(root):
    shutil.rmtree(root / "cat")
    assert images_from_directory(root, 4, class_names=COUNTS).targets == [1] * 5 + [2] * 5
    (root / "cat").mkdir()
    with pytest.warns(UserWarning, match=r"\['cat'\] .* hold no image"):
        assert images_from_directory(root, 4).targets == [1] * 5 + [2] * 5


def test_images_that_are_left_out_are_named(root):
    with pytest.warns(UserWarning, match="éléphant.* left out"):
        assert images_from_directory(root, 4, class_names=["dog", "cat"]).targets == [0] * 5 + [1] * 10
    save(root / "stray.png")
    with pytest.warns(UserWarning, match="stray.png"):
        images_from_directory(root, 4)


def test_images_without_classes(root):
    data = images_from_directory(root / "dog", 4, labels=None)
    expected = [image.flatten() for image, label in images_from_directory(root, 4) if label == 1]
    assert np.array_equal(torchfit.Model(nn.Flatten()).predict(data, verbose=0), torch.stack(expected))


@pytest.mark.parametrize("kept", [0, 300])
@pytest.mark.parametrize("eagerly", [False, True])
def test_a_damaged_image_is_named(root, kept, eagerly):
    path = root / "dog" / "more" / "1.png"
    path.write_bytes(path.read_bytes()[:kept])
    model = compiled(nn.Flatten(), "ce", run_eagerly=eagerly)
    with pytest.raises(ValueError, match=r"dog.more.1\.png cannot be read"):
        model.evaluate(images_from_directory(root, 4), verbose=0)


def test_the_wrong_level_of_folders(tmp_path):
    for part in ("train", "Test"):
        save(tmp_path / part / "cat" / "a.png")
    with pytest.raises(ValueError, match="parts of a data set"):
        images_from_directory(tmp_path, 4)
    with pytest.raises(ValueError, match="labels=None"):
        images_from_directory(tmp_path / "train" / "cat", 4)
    with pytest.raises(FileNotFoundError, match="val"):
        images_from_directory(tmp_path / "val", 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_size": (4, 4, 3)}, "height, width"),
        ({"validation_split": 20}, "between 0 and 1"),
        ({"class_names": ["cat", "Dog", "éléphant"]}, "folder 'dog'. Did you mean 'Dog'"),
        ({"class_names": ["cat", "cat"]}, "each class once"),
        ({"color_mode": "greyscale"}, "Did you mean 'grayscale'"),
        ({"color_mode": "grayscale", "normalize": "imagenet"}, "each of the 1 channels"),
        ({"normalize": (127.5, 127.5)}, "from 0 to 1"),
        ({"augment": v2.RandomCrop(3)}, r"must keep the shape \(3, 4, 4\)"),
        ({"augment": v2.Compose([v2.ToImage(), v2.Normalize([0], [1])])}, "validation would lack"),
        ({"augment": [v2.RandomCrop(4)]}, "one transform"),
        ({"batch_size": 32}, "Unknown argument"),
    ],
)
def test_bad_input(root, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        images_from_directory(root, **{"image_size": 4, **settings})
