"""One image file as a viewer shows it: upright, with 8 bits for each channel, and white behind it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from torchfit._data.vision import FixedImageStep


@dataclass(frozen=True)
class ImageOpener(FixedImageStep):
    mode: str

    def __call__(self, path: str) -> Image.Image:
        with open(path, "rb") as file:
            try:
                image = Image.open(file)
                ImageOps.exif_transpose(image, in_place=True)
                return _in_mode(_in_bytes(image), self.mode)
            except Exception as error:  # Pillow's decoders raise errors of many types, and name no file.
                is_heic = str(path).lower().endswith((".heic", ".heif"))
                fix = "Call pillow_heif.register_heif_opener() first" if is_heic else "Replace or remove it"
                raise ValueError(f"The image {path} cannot be read: {error}. {fix}.") from error


def _in_bytes(image: Image.Image) -> Image.Image:
    """Pillow's own `convert` clips at 255, which turns a 16-bit image white and a float one black."""
    if not image.mode.startswith(("I", "F")):
        return image
    pixels, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise ValueError(f"its values run from {pixels.min()} to {pixels.max()}, outside 0 to {white}")
    return Image.fromarray((pixels * (255 / white)).round().astype(np.uint8))


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    # Transparent pixels have any colour, often the black of the drawing itself.
    if mode != "RGBA" and (image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


@dataclass(frozen=True)
class ResizeInProportion(FixedImageStep):
    """Crops the middle, or pads with black. torchvision's `Resize` can do neither for an oblong size."""

    height: int
    width: int
    interpolation: str
    pads: bool

    def __call__(self, image: Image.Image) -> Image.Image:
        resize = ImageOps.pad if self.pads else ImageOps.fit
        return resize(image, (self.width, self.height), Image.Resampling[self.interpolation.upper()])
