"""An ImageFolder's files are decoded on threads and once, and its batches stay the loader's own."""

import gc
import os
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.fast.images import Failure, assert_same_batches, assert_same_fit, fit, planned, trace
from tests.model.kit import used
from torchfit._fast import image_files
from torchfit.callbacks import BackupAndRestore, LambdaCallback

FILES = 10


def write(path, seed, mode="RGB"):
    pixels = np.random.default_rng(seed).integers(0, 256, (12 + seed % 3, 14 - seed % 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).convert(mode).save(path, dpi=(seed + 1, 72))


@pytest.fixture
def root(tmp_path):
    """Files of several sizes, formats and modes."""
    for number in range(FILES):
        directory = tmp_path / "images" / "ab"[number % 2]
        directory.mkdir(parents=True, exist_ok=True)
        suffix, mode = [("jpg", "RGB"), ("png", "P"), ("jpg", "L"), ("png", "RGBA")][number % 4]
        write(directory / f"{number}.{suffix}", number, mode)
    return tmp_path / "images"


@pytest.fixture(autouse=True)
def threads(monkeypatch):
    """Even these small files are decoded on threads, none of which may be left."""
    monkeypatch.setattr(image_files, "_BYTES_WORTH_THREADS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    yield
    assert not [one for one in threading.enumerate() if one.name.startswith("torchfit-images")]


@pytest.fixture
def decoded(monkeypatch):
    """The name of the thread that opened each file."""
    names, open_image = [], Image.open
    monkeypatch.setattr(
        Image, "open", lambda file: names.append(threading.current_thread().name) or open_image(file)
    )
    return names


def folder(root, *steps):
    steps = steps or (v1.Resize(7), v1.CenterCrop(6), v1.RandomCrop((5, 4)), v1.ToTensor())
    return datasets.ImageFolder(root, v1.Compose(list(steps)))


def painted(image):
    """Reads what the file says beside its pixels, and works in place."""
    image.putpixel((0, 0), (round(image.info["dpi"][0]), 0, image.getpixel((0, 0))[2] // 2))
    return image


@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize(8), v1.CenterCrop(6), v1.ToTensor(), v1.Normalize([0.4] * 3, [0.3] * 3)],
        [v1.Resize(8), v1.Grayscale(), v1.RandomCrop(6, 1), v1.RandomHorizontalFlip(), v1.ToTensor()],
        [v1.RandomResizedCrop(6), v1.RandomHorizontalFlip(), v1.ColorJitter(0.3), v1.ToTensor()],
        [v1.Resize((6, 6)), painted, v1.PILToTensor()],
        [v2.Resize((6, 6)), v2.RandomVerticalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
        [v2.ToImage(), v2.Resize(8), v2.CenterCrop(6), v2.RandomErasing(inplace=True)],
        [v2.PILToTensor(), v2.Resize((6, 6)), lambda image: image.add_(1)],
        [v1.Resize((420, 420)), v1.RandomCrop(3), v1.ToTensor()],
    ],
)
def test_each_file_is_decoded_once_on_a_thread(root, steps, decoded):
    loader = DataLoader(folder(root, *steps), 4, shuffle=True)
    batches = trace(planned(loader, 8 << 20).batches)
    assert [name.startswith("torchfit-images") for name in decoded] == [True] * FILES
    assert batches == trace(loader.__iter__)


def test_small_files_need_no_threads(root, decoded, monkeypatch):
    monkeypatch.setattr(image_files, "_BYTES_WORTH_THREADS", 8 << 10)
    list(planned(folder(root)).batches())
    assert decoded == [threading.current_thread().name] * FILES


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        folder,
        lambda root: DataLoader(Subset(folder(root), [7, 7, 0, -1, 3]), 3),
        lambda root: DataLoader(folder(root), 3, shuffle=True, num_workers=2),
        lambda root: DataLoader(
            folder(root, v1.Resize((5, 4)), v1.ToTensor()), 3, num_workers=1, persistent_workers=True
        ),
    ],
)
def test_loaders_workers_and_subsets(root, make, training):
    assert_same_batches(make(root), make(root), training=training)


def test_what_exceeds_the_limit_is_decoded_each_time(root, decoded):
    loader, limit = DataLoader(folder(root), 4, shuffle=True), 5500
    source = planned(loader, limit)
    batches = trace(source.batches)
    assert len(decoded) == FILES + 2 * (FILES - 4)
    assert 0 < source._files.used <= limit
    assert batches == trace(loader.__iter__)


def test_workers_keep_the_files_that_would_be_decoded_again(root):
    for limit in (0, 5500):
        assert "the workers decode" in planned(DataLoader(folder(root), num_workers=1), limit)


def test_a_file_that_changes_is_read_again(root, decoded):
    loader = DataLoader(folder(root), 4)
    source, path = planned(loader), loader.dataset.samples[0][0]
    before = trace(source.batches)
    write(path, 12)
    decoded.clear()
    after = trace(source.batches)
    assert len(decoded) == 1
    assert before != after == trace(loader.__iter__)


@pytest.mark.parametrize(
    "damage",
    [
        os.remove,
        lambda path: path.write_bytes(b"text"),
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
    ],
)
def test_a_damaged_file_raises_the_loaders_error(root, damage):
    loader = DataLoader(folder(root), 8)
    source = planned(loader)
    list(source.batches())
    for row in (1, 3):
        damage(Path(loader.dataset.samples[row][0]))
    with pytest.raises(OSError) as expected:  # noqa: PT011
        list(loader)
    with pytest.raises(expected.type) as raised:
        list(source.batches())
    assert str(raised.value) == str(expected.value)


def test_an_error_in_the_users_transform_ends_the_threads(root):
    with pytest.raises(ZeroDivisionError) as raised:
        list(planned(folder(root, lambda image: 1 / 0)).batches())
    assert raised.traceback  # it keeps the frames alive
    assert not [one for one in threading.enumerate() if one.name.startswith("torchfit-images")]


def test_the_users_loader_or_subclass_is_left_alone(root, monkeypatch):
    class Own(datasets.ImageFolder):
        pass

    assert "its own code" in planned(Own(root, v1.ToTensor()))
    assert "your own loader" in planned(datasets.ImageFolder(root, v1.ToTensor(), loader=Image.open))
    monkeypatch.setattr(datasets.folder, "pil_loader", lambda path: Image.new("RGB", (9, 9)))
    assert "your own loader" in planned(folder(root))


def test_a_hook_on_a_fixed_step_runs_each_time_on_the_callers_thread(root):
    dataset, calls = folder(root), []
    resize = dataset.transform.transforms[0]
    resize.register_forward_hook(lambda *arguments: calls.append(threading.current_thread()))
    trace(planned(dataset).batches)
    assert calls == [threading.current_thread()] * FILES * 3


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        (lambda root: {"x": DataLoader(folder(root), 4, True), "validation_data": folder(root)}, 2 * FILES),
        (lambda root: {"x": folder(root), "batch_size": 4, "validation_split": 0.3}, None),
    ],
)
def test_a_fit_decodes_once_and_equals_the_eager_one(root, arguments, files, decoded):
    model = assert_same_fit(lambda: arguments(root))
    assert "image batches" in used(model, "validation")
    decoded.clear()
    fit(arguments(root))
    assert sum(name.startswith("torchfit-images") for name in decoded) == (files or FILES)


def test_nothing_is_kept_after_the_call(root, monkeypatch):
    kept, keep = [], image_files.ImageFiles._keep

    def noted(files, path, stamp, image):
        kept.append(weakref.ref(image))
        return keep(files, path, stamp, image)

    monkeypatch.setattr(image_files.ImageFiles, "_keep", noted)
    gc.disable()
    try:
        fitted = fit({"x": DataLoader(folder(root), 4), "validation_data": folder(root)})
        assert fitted.model is not None
        assert [image() for image in kept] == [None] * 2 * FILES
    finally:
        gc.enable()


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_batch_end"])
@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: setattr(dataset.transform.transforms[0], "size", 9),
        lambda dataset: dataset.transform.transforms.insert(0, v1.Grayscale(3)),
        lambda dataset: setattr(dataset, "transform", v1.Compose([v1.Resize((5, 4)), v1.ToTensor()])),
        lambda dataset: setattr(dataset, "loader", lambda path: Image.new("RGB", (9, 9), "red")),
        lambda dataset: dataset.samples.reverse(),
    ],
)
def test_a_callback_that_changes_the_data_set_is_obeyed(root, hook, change):
    def arguments():
        dataset = folder(root)
        callback = LambdaCallback(**{hook: lambda *_: change(dataset)})
        loaders = {"x": DataLoader(dataset, 4, shuffle=True), "validation_data": DataLoader(dataset, 4)}
        return {**loaders, "callbacks": [callback]}

    assert_same_fit(arguments)


@pytest.mark.parametrize("settings", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("step", [5, 7])
def test_a_resumed_run_has_the_same_bits(root, settings, step, tmp_path):
    def arguments(*callbacks):
        steps = (v1.Resize((5, 4)), v1.ToTensor()) if "persistent_workers" in settings else ()
        return {"x": DataLoader(folder(root, *steps), 2, True, **settings), "callbacks": list(callbacks)}

    expected = fit(arguments())
    with pytest.raises(Failure):
        fit(arguments(BackupAndRestore(tmp_path / "backup", 1)), fails_after=step)
    resumed = fit(arguments(BackupAndRestore(tmp_path / "backup", 1)))
    torch.testing.assert_close(resumed.weights, expected.weights, rtol=0, atol=0)
    assert "image batches" in used(resumed.model, "fit")
