"""Images without labels, as samples whose masks are all background."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from foreseg.data.disk import existing, read_bytes, walk
from foreseg.data.documents import read_json
from foreseg.data.findings import Findings
from foreseg.data.images import is_image, open_image, read_image, verify_image
from foreseg.data.inputs import find_input_images
from foreseg.data.names import BACKGROUND_NAME
from foreseg.data.readers import list_folder
from foreseg.data.readers.folder import Folder, open_folder
from foreseg.data.readers.words import MASK_SUFFIX
from foreseg.data.resizing import Size
from foreseg.data.sample import BACKGROUND, RgbImage, Sample, Split
from foreseg.errors import ForesegError
from foreseg.runtime.cache import digest
from foreseg.runtime.console import track
from foreseg.runtime.threads import map_ahead

_MASK_VALUES = 64
"""A lossless image with no more values than this may be a mask."""


def unlabelled_sample(
    name: str, read: Callable[[], RgbImage], size: Size, image_digest: str
) -> Sample:
    """A sample with an all-background mask of `size`, which a later step takes as unlabelled."""
    read_mask = partial(np.full, size, BACKGROUND, np.int16)
    return Sample(name, read, read_mask, frozenset(), image_digest, mask_digest="")


def open_unlabelled(images: str | Path | Split) -> Split:
    """The images in a folder, or those of a split without its labels.

    Files are named by their path in the folder. All unreadable ones are listed in one error.
    """
    if isinstance(images, Split):
        samples = [
            unlabelled_sample(s.name, s.read_image, s.read_mask().shape, s.image_digest)
            for s in images.samples
        ]
        return Split((BACKGROUND_NAME,), tuple(samples), "", images.source)
    root = Path(images)
    base = root if root.is_dir() else root.parent
    named = [(file.relative_to(base).as_posix(), file) for file in find_input_images(root)]
    return Split((BACKGROUND_NAME,), _open_images(named, str(images)), "", str(images))


def open_all_images(data: str | Path | Split) -> tuple[Sample, ...]:
    """An image file, the images in a folder, or those of all splits of a data set."""
    if isinstance(data, Split) or (is_image(Path(data)) and Path(data).is_file()):
        return open_unlabelled(data).samples
    findings = Findings()
    folder = open_folder(Path(data), findings)
    entries = []
    try:
        entries = list_folder(folder).entries
    except ForesegError:  # it has no labels, or they do not matter here
        if folder.annotation_file:
            raise
    images = {entry.image: entry.name for entry in entries}
    left_out = (name for names in findings.passed_over.values() for name in names)
    is_all_listed = (
        entries and not findings.problems and not any(map(is_image, map(Path, left_out)))
    )
    if not (is_all_listed or folder.annotation_file) and (folder.images or not entries):
        images |= {file: file.name for file in find_input_images(folder.root)}
    return _open_images([(name, image) for image, name in images.items()], str(data))


def _open_images(
    images: Sequence[tuple[str, Path | Callable[[], RgbImage]]], source: str
) -> tuple[Sample, ...]:
    """Each named file, or embedded image, with the digest that it has in a labelled data set."""
    findings = Findings()

    def open_one(named: tuple[str, Path | Callable[[], RgbImage]]) -> Sample | None:
        name, image = named
        with findings.collecting():
            if isinstance(image, Path):
                content = read_bytes(image)
                size, _ = verify_image(content, image)
                return unlabelled_sample(name, partial(read_image, image), size, digest(content))
            pixels = image()
            size = pixels.shape[0], pixels.shape[1]
            return unlabelled_sample(name, image, size, digest(pixels.shape, pixels.tobytes()))
        return None

    opened = list(track(map_ahead(open_one, images), "Checking", len(images)))
    findings.problems.sort()  # threads find them in any order
    findings.raise_problems(source)
    return tuple(filter(None, opened))


def find_label_like(path: Path) -> Path | None:
    """A file or folder in `path` that may hold labels, or `None` if there are only plain images.

    It errs towards labels: images whose labels were overlooked must not become hard negatives.
    """
    root = path if existing(path).is_dir() else path.parent
    files = list(walk(path)) if path.is_dir() else [path]
    folder = Folder(root, files)
    stems = Counter(file.stem for file in folder.images)

    def is_label_like(file: Path) -> bool:
        if not is_image(file):
            return file == path or not _holds_no_labels(file)
        if MASK_SUFFIX.fullmatch(file.stem):
            return True
        with open_image(read_bytes(file), file) as image:
            if image.mode == "1":
                return True
            is_indexed = image.mode == "P" or len(image.getbands()) == 1
            if image.format in ("JPEG", "MPO") or not (is_indexed or stems[file.stem] > 1):
                return False
            wide = image.convert("I") if image.mode.startswith("I;") else image
            return wide.getcolors(_MASK_VALUES) is not None

    for inner in path.glob("**/[!.]*/"):  # it may be empty, after a copy that failed
        if folder.parse(inner / "any").role == "masks":
            return inner
    found = zip(files, map_ahead(is_label_like, files), strict=True)
    return next((file for file, is_label in found if is_label), None)


def _holds_no_labels(file: Path) -> bool:
    """Whether `file` is a read-me, or a YOLO or COCO file with no object."""
    name = file.name.lower()
    with suppress(ForesegError):
        if name.endswith(".json"):
            content = read_json(file)
            return isinstance(content, dict) and content.get("annotations") == []
        if name.endswith(".txt") and not read_bytes(file).strip():
            return True
    return name.startswith(("readme", "license", "licence"))
