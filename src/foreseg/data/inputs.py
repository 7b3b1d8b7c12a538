"""The inputs that prediction accepts: files, folders, arrays, tensors and Pillow images."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import ArrayLike
from PIL import Image

from foreseg.data.images import find_images
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.looks import mask_like
from foreseg.data.readers.mask_folders import pair_files
from foreseg.data.readers.matching import PLAIN
from foreseg.data.readers.words import MASK_SUFFIX
from foreseg.errors import ForesegError
from foreseg.runtime.console import log

ImageInput: TypeAlias = str | Path | Image.Image | ArrayLike
Images: TypeAlias = ImageInput | Iterable[ImageInput]
"""A file, an array, a tensor or a Pillow image; a list or a batch of these; or a folder."""


def is_batch(images: Images) -> bool:
    return getattr(images, "ndim", None) == 4


def is_one(images: Images) -> bool:
    if isinstance(images, str | Path):
        return not Path(images).is_dir()
    is_array = isinstance(images, Image.Image) or hasattr(images, "ndim")
    return not is_batch(images) and (is_array or not isinstance(images, Iterable))


def unpack(images: Any) -> list[Any]:
    """The single images, in order."""
    if isinstance(images, str | Path):
        return find_input_images(Path(images))
    if found := [images] if is_one(images) else list(images):
        return found
    raise ForesegError("There is no image to predict on: the list or batch is empty.")


def find_input_images(path: Path) -> list[Path]:
    """`find_images` without a data set's masks: those that are named or paired as masks."""
    files = find_images(path)
    if not path.is_dir():
        return files
    folder = Folder(path, files)
    matches, _, lone = pair_files(folder)
    masks = [*lone, *(match.labels.file for match in matches)]
    flat = mask_like(masks, folder.looks_like_mask) if len(masks) < len(files) else set()
    named = {
        m.labels.file for m in matches if m.form != PLAIN and MASK_SUFFIX.fullmatch(m.labels.stem)
    }
    if labels := flat | named:
        log.info(f"Left out as labels of the other images: {len(labels)}, such as {min(labels)}.")
    return [file for file in files if file not in labels]
