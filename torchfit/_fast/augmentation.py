"""torchvision's common transforms on whole batches, with the random numbers that each image would draw.

The known steps at the end of a pipeline are put off: each image only draws their numbers, at the point
where torchvision would, and the steps then run once for all images of the same form. An image for which a
step is not known to give the same bits goes through torchvision's own code, which also raises its errors.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.utils.data import default_collate

from torchfit._data.vision import TO_TENSOR, for_batches, is_vision_transform, to_unit_range

_FLIPS = {"RandomHorizontalFlip": -1, "RandomVerticalFlip": -2}
_RANDOM = ("RandomCrop", "RandomErasing", *_FLIPS)
_GEOMETRY = ("Pad", "CenterCrop", "RandomCrop", *_FLIPS)
# NumPy moves the pixels, since it copies short rows several times quicker than torch does.
_MOVABLE = (torch.uint8, torch.float16, torch.float32, torch.float64)
_COIN = 0  # among the bounds of random integers, this stands for a number between 0 and 1
_LARGEST = 1 << 19  # values in an image. A batch of whole photographs would fill the memory before its crop.


class _ImageForm(NamedTuple):
    channels: int
    height: int
    width: int
    is_pil: bool
    dtype: torch.dtype = torch.uint8


@dataclass(frozen=True)
class _BulkStep:
    apply: Callable[[Tensor, Any], Tensor]  # takes a batch that it may overwrite, and each image's numbers
    bounds: tuple[int, ...] = ()  # of the numbers that each image draws
    own_draw: Callable[[], Any] | None = None  # for a step whose count of numbers depends on their values

    def draw(self) -> Any:
        return self.own_draw() if self.own_draw else [_draw(bound, (1,)).item() for bound in self.bounds]


@dataclass
class _Waiting:
    """The images of one form, with their places in the batch and the numbers that they have drawn."""

    places: list[int] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    numbers: list[list[Any]] = field(default_factory=list)


class Augmentation:
    """A list of transforms, cut into a `head` that runs image by image and a known `tail`."""

    def __init__(self, transforms: list[Any]) -> None:
        cut = len(transforms)
        while cut and _is_known(transforms[cut - 1], is_last=cut == len(transforms)):
            cut -= 1
        self.head, self.tail = transforms[:cut], transforms[cut:]
        self.is_random = any(is_vision_transform(step, *_RANDOM) for step in self.tail)
        self._opening = _opening_of(self.head)
        self._bound: dict[_ImageForm, list[_BulkStep] | None] = {}

    def gains_on(self, shape: Sequence[int]) -> bool:
        """Whether any step runs in bulk for images in memory of this shape."""
        if self.head:
            return bool(self.tail or self._opening)
        return self._steps(_ImageForm(shape[0], shape[1], shape[2], is_pil=True)) is not None

    def is_all_bulk(self, image: Any) -> bool:
        form = _form_of(image)
        return not self.head and form is not None and self._steps(form) is not None

    def on_pixels(self, pixels: Tensor) -> Any:
        """The batch for uint8 `pixels`, each of which the data set would have made a PIL image."""
        count, channels, height, width = pixels.shape
        form = _ImageForm(channels, height, width, is_pil=True)
        if self._opening and (steps := _bind(self._opening, form)):
            return self._one_by_one(_opened(steps, pixels), self.head[len(self._opening) :])
        if self.head or (steps := self._steps(form)) is None:
            arrays = pixels.numpy()[:, 0] if channels == 1 else np.moveaxis(pixels.numpy(), 1, 3).copy()
            return self.on_images(map(sys.modules["PIL.Image"].fromarray, arrays))
        if any(step.own_draw for step in steps) or not _draws_alike_in_bulk():
            drawn = [[step.draw() for step in steps] for _ in range(count)]
            return _run(steps, pixels, zip(*drawn, strict=True))
        return _run(steps, pixels, _by_step(steps, _draw_in_bulk(_bounds(steps), count)))

    def on_images(self, images: Iterable[Any]) -> Any:
        """The batch for `images`, which the steps may change in place."""
        return self._one_by_one(images, self.head)

    def _one_by_one(self, images: Iterable[Any], head: list[Any]) -> Any:
        done: dict[int, Any] = {}
        groups: dict[_ImageForm, _Waiting] = {}
        for place, given in enumerate(images):
            image = in_turn(head, given)
            form = _form_of(image) if self.tail else None
            if form is None or (steps := self._steps(form)) is None:
                done[place] = in_turn(self.tail, image)
                continue
            group = groups.setdefault(form, _Waiting())
            group.places.append(place)
            # The user's code may fill the same buffer again for the next image.
            group.images.append(np.asarray(image) if form.is_pil else image.as_subclass(Tensor).clone())
            group.numbers.append([step.draw() for step in steps])
        for form, group in groups.items():
            batch = _run(self._steps(form) or [], _stacked(group.images), zip(*group.numbers, strict=True))
            if len(groups) == 1 and not done:
                return batch
            done.update(zip(group.places, batch, strict=True))
        return default_collate([done[place] for place in range(len(done))])

    def _steps(self, form: _ImageForm) -> list[_BulkStep] | None:
        if form not in self._bound:
            self._bound[form] = _bind(self.tail, form)
        return self._bound[form]


def in_turn(transforms: list[Any], image: Any) -> Any:
    for transform in transforms:
        image = transform(image)
    return image


def _is_known(step: Any, *, is_last: bool) -> bool:
    is_listed = is_vision_transform(step, *_GEOMETRY, *TO_TENSOR, "RandomErasing")
    return is_listed or for_batches(step, is_last=is_last) is not None


def _opening_of(head: list[Any]) -> list[Any]:
    """The known first steps, if they give tensors that lie in memory as the rows of a batch do."""
    end = 0
    while end < len(head) and is_vision_transform(head[end], *_GEOMETRY):
        end += 1
    if end == len(head) or not is_vision_transform(head[end], "ToTensor"):
        return []
    end += 1
    while end < len(head) and for_batches(head[end], is_last=False):
        end += 1
    return head[:end]


def _opened(steps: list[_BulkStep], pixels: Tensor) -> Iterator[Tensor]:
    """Each image after `steps`, for unknown code that runs in between and may draw numbers of its own.

    The batch is made on the guess that it draws none from torch. Each image then draws its true numbers, and
    is made again by itself if they differ.
    """
    guessed = _draw_in_bulk(_bounds(steps), len(pixels), torch.Generator().set_state(torch.get_rng_state()))
    batch = _run(steps, pixels.clone(), _by_step(steps, guessed))
    for image, original, guess in zip(batch, pixels, guessed.tolist(), strict=True):
        drawn = [step.draw() for step in steps]
        is_right = list(chain.from_iterable(drawn)) == guess
        yield image.clone() if is_right else _run(steps, original[None], ([one] for one in drawn))[0]


def _form_of(image: Any) -> _ImageForm | None:
    if type(image) is sys.modules["PIL.Image"].Image and image.mode in ("L", "RGB"):
        return _ImageForm(len(image.mode), image.height, image.width, is_pil=True)
    kinds = (Tensor, getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None))
    if type(image) in kinds and image.ndim == 3 and image.is_cpu and not image.requires_grad:
        channels, height, width = image.shape
        return _ImageForm(channels, height, width, is_pil=False, dtype=image.dtype)
    return None


def _stacked(images: list[Any]) -> Tensor:
    if isinstance(images[0], Tensor):
        return torch.stack(images)
    return torch.from_numpy(np.array([np.atleast_3d(image).transpose(2, 0, 1) for image in images]))


def _bounds(steps: list[_BulkStep]) -> list[int]:
    return [bound for step in steps for bound in step.bounds]


def _by_step(steps: list[_BulkStep], numbers: np.ndarray) -> list[np.ndarray]:
    edges = accumulate((len(step.bounds) for step in steps), initial=0)
    return [numbers[:, low:high] for low, high in pairwise(edges)]


def _run(steps: list[_BulkStep], images: Tensor, numbers: Iterable[Any]) -> Tensor:
    for step, drawn in zip(steps, numbers, strict=True):
        images = step.apply(images, drawn)
    return images.contiguous()


def _draw(bound: int, shape: tuple[int, ...], generator: torch.Generator | None = None) -> Tensor:
    if bound == _COIN:
        return torch.rand(shape, generator=generator)
    return torch.randint(0, bound, shape, generator=generator)


def _draw_in_bulk(bounds: list[int], count: int, generator: torch.Generator | None = None) -> np.ndarray:
    """The numbers that `count` images draw in turn, with a column for each bound.

    Every number uses up one word of the generator, whatever its bound. So the same stretch of words is read
    once for each bound, from copies of the generator, and each reading gives the columns of its bound.
    """
    numbers, kinds = np.empty((count, len(bounds))), sorted(set(bounds))
    state = (generator or torch.default_generator).get_state()
    for bound in kinds:
        reader = generator if bound == kinds[-1] else torch.Generator().set_state(state)
        np.copyto(numbers, _draw(bound, numbers.shape, reader).numpy(), where=np.equal(bounds, bound))
    return numbers


@cache
def _draws_alike_in_bulk() -> bool:
    """torch does not promise what `_draw_in_bulk` relies on, so it is tried once."""
    bounds, count = [9, _COIN, 1, _LARGEST], 70
    single, bulk = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    expected = [[_draw(bound, (1,), single).item() for bound in bounds] for _ in range(count)]
    is_equal = _draw_in_bulk(bounds, count, bulk).tolist() == expected
    return is_equal and torch.equal(single.get_state(), bulk.get_state())


def _bind(transforms: list[Any], form: _ImageForm) -> list[_BulkStep] | None:
    """The steps that turn a batch of images of this form into tensors, unless one of them is in doubt."""
    if form.channels * form.height * form.width > _LARGEST:
        return None
    steps = []
    for transform in transforms:
        if (bound := _bind_one(transform, form)) is None:
            return None
        step, form = bound
        steps.append(step)
    return None if form.is_pil else steps


def _bind_one(transform: Any, form: _ImageForm) -> tuple[_BulkStep, _ImageForm] | None:
    """One transform for whole batches, and the form of the images after it."""
    name = type(transform).__name__
    if name in _GEOMETRY and form.dtype not in _MOVABLE:
        return None
    if name in _FLIPS:
        return _BulkStep(partial(_flip, _FLIPS[name], transform.p), (_COIN,)), form
    if name in _GEOMETRY:
        return _bind_geometry(transform, form)
    if name == "ToTensor" and form.is_pil:
        return _without_numbers(to_unit_range), form._replace(is_pil=False, dtype=torch.float32)
    if name == "ToImage" or (name == "PILToTensor" and form.is_pil):
        return _without_numbers(Tensor.contiguous), form._replace(is_pil=False)
    if form.is_pil:
        return None
    if name == "RandomErasing":
        return _bind_erasing(transform, form)
    # With more means than channels, v2's Normalize adds channels.
    if name == "Normalize" and torch.as_tensor(transform.mean).numel() not in (1, form.channels):
        return None
    if (function := for_batches(transform, is_last=True)) is None:
        return None
    return _without_numbers(function), form._replace(dtype=getattr(transform, "dtype", form.dtype))


def _without_numbers(function: Callable[[Tensor], Tensor]) -> _BulkStep:
    return _BulkStep(lambda images, _: function(images))


def _is_v2(transform: Any) -> bool:
    return ".v2." in type(transform).__module__


def _flip(axis: int, chance: float, images: Tensor, drawn: Any) -> Tensor:
    # torch compares a float32 number with `chance` in float32 too.
    pixels, chosen = images.numpy(), np.flatnonzero(np.asarray(drawn, np.float32) < np.float32(chance))
    pixels[chosen] = np.flip(pixels[chosen], axis)
    return images


def _bind_geometry(transform: Any, form: _ImageForm) -> tuple[_BulkStep, _ImageForm] | None:
    """Padding, then a crop. Each of the three transforms has one of the two, or both."""
    if (sides := _sides(transform)) is None or (pad := _padding(transform, sides, form)) is None:
        return None
    left, top, right, bottom = sides
    padded = form.height + top + bottom, form.width + left + right
    size = tuple(getattr(transform, "size", padded))
    if len(size) != 2 or not all(
        type(one) is int and 0 < one <= most for one, most in zip(size, padded, strict=True)
    ):
        return None
    after = form._replace(height=size[0], width=size[1])
    spare = np.subtract(padded, size)
    if type(transform).__name__ != "RandomCrop" or not spare.any():
        rows, columns = (
            slice(round(gap / 2), round(gap / 2) + one) for gap, one in zip(spare, size, strict=True)
        )
        return _without_numbers(
            lambda images: torch.from_numpy(pad(images.numpy())[..., rows, columns])
        ), after
    # Where only one axis has room, v1 still draws a number for the other, and v2 does not.
    axes = [axis for axis in (0, 1) if spare[axis] or not _is_v2(transform)]

    def crop(images: Tensor, drawn: Any) -> Tensor:
        corners = np.zeros((2, len(images)), np.int64)
        corners[axes] = np.transpose(drawn)
        windows = sliding_window_view(pad(images.numpy()), size, axis=(2, 3))  # type: ignore[call-overload]
        return torch.from_numpy(windows[np.arange(len(images)), :, corners[0], corners[1]])

    return _BulkStep(crop, tuple(int(spare[axis]) + 1 for axis in axes)), after


def _sides(transform: Any) -> list[int] | None:
    """The padding on the left, top, right and bottom."""
    padding = getattr(transform, "padding", None) or 0
    sides = list(padding) if isinstance(padding, (list, tuple)) else [padding]
    if len(sides) not in (1, 2, 4) or not all(type(side) is int and side >= 0 for side in sides):
        return None
    sides *= 4 // len(sides)
    if _is_v2(transform) and type(transform).__name__ == "RandomCrop":  # it keeps them in another order
        sides[1], sides[2] = sides[2], sides[1]
    return sides


def _padding(transform: Any, sides: list[int], form: _ImageForm) -> Callable[[Any], Any] | None:
    """What pads a batch, for those settings under which PIL images and tensors are padded alike."""
    if not any(sides):
        return lambda images: images
    left, top, right, bottom = sides
    mode = transform.padding_mode
    if mode == "constant":
        fills = vars(transform).get("_fill", {"others": transform.fill})  # v2 has one for each type of input
        fill = fills["others"] if list(fills) == ["others"] else None
        is_colour = isinstance(fill, (list, tuple)) and form.is_pil and len(fill) == form.channels
        colour: list[Any] = list(fill or ()) if is_colour else [fill]
        is_byte = all(type(value) in (int, float) and value in range(256) for value in colour)
        return partial(_framed, sides, np.reshape(colour, (-1, 1, 1))) if is_byte else None
    is_narrow = max(top, bottom) < form.height and max(left, right) < form.width
    if mode not in ("edge", "reflect", "symmetric") or not is_narrow:
        return None
    return partial(np.pad, pad_width=((0, 0), (0, 0), (top, bottom), (left, right)), mode=mode)


def _framed(sides: list[int], colour: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    left, top, right, bottom = sides
    count, channels, height, width = pixels.shape
    shape = (count, channels, height + top + bottom, width + left + right)
    framed = np.full(shape, colour.astype(pixels.dtype))
    framed[..., top : top + height, left : left + width] = pixels
    return framed


def _bind_erasing(transform: Any, form: _ImageForm) -> tuple[_BulkStep, _ImageForm] | None:
    """torchvision's own code picks each box and its values, for which it needs only the image's shape."""
    blank, value = torch.empty(form[:3]), transform.value
    if not _is_v2(transform):
        value = None if isinstance(value, str) else np.atleast_1d(value).astype(float).tolist()
    if value is not None and len(value) not in (1, form.channels):
        return None
    if _is_v2(transform) and not hasattr(transform, "make_params"):  # before torchvision 0.21
        return None

    def draw() -> Any:
        if not torch.rand(1) < transform.p:
            return None
        if _is_v2(transform):
            box = [*map(transform.make_params([blank]).get, "ijhwv")]
        else:
            box = transform.get_params(blank, transform.scale, transform.ratio, value)
        return None if box[-1] is None or box[-1] is blank else box  # no box was found that fits

    return _BulkStep(_erase, own_draw=draw), form


def _erase(images: Tensor, boxes: Any) -> Tensor:
    for place, box in enumerate(boxes):
        if box is not None:
            top, left, height, width, values = box
            images[place, :, top : top + height, left : left + width] = values
    return images
