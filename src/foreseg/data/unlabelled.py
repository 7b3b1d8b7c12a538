"""Images without labels, as samples whose masks are all background."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from foreseg.data.conversion import Conversion, Declared
from foreseg.data.converting import converted_split, read_converted
from foreseg.data.disk import existing, read_bytes, walk
from foreseg.data.documents import read_json
from foreseg.data.findings import Findings
from foreseg.data.images import inspect_image, is_image, open_image, stored_image
from foreseg.data.inputs import find_input_images
from foreseg.data.listing import EntryImage
from foreseg.data.names import BACKGROUND_NAME
from foreseg.data.raster import StoredImage
from foreseg.data.readers import list_folder
from foreseg.data.readers.folder import Folder, declared_in, open_folder
from foreseg.data.readers.words import MASK_SUFFIX
from foreseg.data.resizing import Size
from foreseg.data.sample import BACKGROUND, IGNORE, Mask, RgbImage, Sample, Split
from foreseg.data.tiff import is_tiff, open_tiff
from foreseg.errors import ForesegError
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


def open_image_sample(name: str, image: EntryImage) -> Sample:
    """An `unlabelled_sample`, with the digest that its image has in a labelled data set."""
    facts, image_digest = inspect_image(image)
    stored = stored_image(image, facts.is_deep, facts.band_count)
    read = partial(read_converted, stored, Conversion())
    sample = replace(unlabelled_sample(name, read, facts.size, image_digest), stored=stored)
    return sample if facts.valid is None else replace(sample, read_mask=partial(_gaps, stored))


def _gaps(image: StoredImage) -> Mask:
    raster = image.read()
    mask = np.full(raster.pixels.shape[:2], BACKGROUND, np.int16)
    if raster.valid is not None:
        mask[~raster.valid] = IGNORE
    return mask


def _without_labels(sample: Sample) -> Sample:
    mask = sample.read_mask()
    read_mask: Callable[[], Mask] = partial(np.full, mask.shape, BACKGROUND, np.int16)
    if (stored := sample.stored) and mask.min() == IGNORE and stored.read().valid is not None:
        read_mask = partial(_gaps, stored)
    return replace(sample, read_mask=read_mask, present=frozenset(), mask_digest="")


def open_unlabelled(images: str | Path | Split, conversion: Conversion | None = None) -> Split:
    """The images in a folder, or those of a split without its labels, for a model's `conversion`.

    Files are named by their path in the folder. All unreadable ones are listed in one error.
    """
    if isinstance(images, Split):
        samples = tuple(map(_without_labels, images.samples))
        split = replace(images, classes=(BACKGROUND_NAME,), samples=samples, layout="")
        return converted_split(split, conversion) if conversion else split
    root = Path(images)
    base = root if root.is_dir() else root.parent
    named = [(file.relative_to(base).as_posix(), file) for file in find_input_images(root)]
    return _open_images(named, str(images), declared_in(root), conversion)


def open_all_images(
    data: str | Path | Split, conversion: Conversion | None = None
) -> tuple[Sample, ...]:
    """An image file, the images in a folder, or those of all splits of a data set."""
    if isinstance(data, Split) or (is_image(Path(data)) and Path(data).is_file()):
        return open_unlabelled(data, conversion).samples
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
    named = [(name, image) for image, name in images.items()]
    return _open_images(named, str(data), folder.config, conversion).samples


def _open_images(
    images: Sequence[tuple[str, EntryImage]],
    source: str,
    declared: Declared,
    conversion: Conversion | None,
) -> Split:
    findings = Findings()

    def open_one(named: tuple[str, EntryImage]) -> Sample | None:
        with findings.collecting():
            return open_image_sample(*named)
        return None

    opened = list(track(map_ahead(open_one, images), "Checking", len(images)))
    findings.problems.sort()  # threads find them in any order
    findings.raise_problems(source)
    split = Split((BACKGROUND_NAME,), tuple(filter(None, opened)), "", source, declared=declared)
    return converted_split(split, conversion or Conversion())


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
        if is_tiff(content := read_bytes(file)):
            with open_tiff(content, file) as tiff:
                values = tiff.values()
            may_be_mask = values.shape[2] == 1 or stems[file.stem] > 1
            return may_be_mask and len(np.unique(values)) <= _MASK_VALUES
        with open_image(content, file) as image:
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
