"""The forms in which images can be given to predict on."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from foreseg.console import say
from foreseg.data import Picture, as_picture, find_images, read_image
from foreseg.data.readers.mask_folders import MARKED
from foreseg.errors import ForesegError

Images = Any
"""A file, an array, a tensor or a Pillow image; a list or a batch of these; or a folder."""


def is_batch(images: Images) -> bool:
    return getattr(images, "ndim", None) == 4


def is_one(images: Images) -> bool:
    if isinstance(images, str | Path):
        return not Path(images).is_dir()
    is_array = isinstance(images, Image.Image) or hasattr(images, "ndim")
    return not is_batch(images) and (is_array or not isinstance(images, Iterable))


def unpack(images: Images) -> list[Any]:
    """The single images, in order."""
    if isinstance(images, str | Path):
        return find_photos(Path(images))
    if found := [images] if is_one(images) else list(images):
        return found
    raise ForesegError("There is no image to predict on: the list or batch is empty.")


def picture_of(image: Any) -> Picture:
    return read_image(Path(image)) if isinstance(image, str | Path) else as_picture(image)


def find_photos(path: Path) -> list[Path]:
    """`find_images`, without label files that lie beside their image, as a_mask.png by a.jpg."""
    files = find_images(path)
    stems = {(file.parent, file.stem) for file in files}
    photos = [
        file
        for file in files
        if not ((match := MARKED.fullmatch(file.stem)) and (file.parent, match[1]) in stems)
    ]
    if labels := sorted(set(files) - set(photos)):
        say(f"Left out as masks of the images beside them: {len(labels)}, such as {labels[0]}.")
    return photos
