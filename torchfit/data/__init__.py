"""Data sets from files as people keep them.

- `_images.py` makes torchvision's data sets of a folder, with their transforms.
- `_listing.py` finds the classes and the files, and `_decoding.py` opens one image.
"""

from torchfit.data._images import images_from_directory

__all__ = ["images_from_directory"]
