"""What the formats share in which one annotation file lists many images."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from foreseg.data.findings import some
from foreseg.data.listing import Entry
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.pairing import ALL_BACKGROUND
from foreseg.data.readers.shapes import Rasteriser, Shape
from foreseg.data.readers.words import split_in
from foreseg.data.resizing import Size


class AnnotatedImage(NamedTuple):
    path: str
    """As the file has it."""
    read_shapes: Callable[[str, Size], list[Shape]]
    """Given how messages refer to the image, and its size."""
    key: object
    """What tells it from the file's other images."""
    is_labelled: bool = True
    split: str = ""
    mask: Path | None = None
    """A further file that its labels depend on."""


def listed_entries(
    folder: Folder, file: Path, names: Iterable[str], images: Iterable[AnnotatedImage]
) -> list[Entry]:
    folder.use(file)
    rasteriser = Rasteriser(file, names, folder.config.priority)
    file_split = split_in(file.stem) or folder.parse(file).split
    entries, missing = [], []
    for listed in images:
        if not listed.is_labelled and folder.config.without_labels == "skip":
            continue
        with folder.findings.collecting():
            split = listed.split or file_split
            if not (image := folder.find_image(listed.path, file, split, listed.mask)):
                missing += [listed.path] if split != "test" else []
                continue
            (own_split, _, name), where = folder.parse(image), f"{file}, {listed.path}"
            if not listed.is_labelled:
                folder.findings.note_file(ALL_BACKGROUND, name)
            read, inputs = partial(listed.read_shapes, where), (file, listed.key, listed.mask)
            entry = rasteriser.entry(name, split or own_split, image, where, read, *inputs)
            entries.append(replace(entry, document=file))
    if missing and folder.config.without_labels == "skip":
        folder.findings.file_notes["Labels without an image are left out"] += missing
    elif missing:
        folder.findings.problems.append(
            f"{file}: its image {missing[0]} is not in {folder.root}"
            + (f" (likewise {some(missing[1:])})" if missing[1:] else "")
            + ". Copy the images there, or put `without_labels: skip` in foreseg.yaml."
        )
    return entries
