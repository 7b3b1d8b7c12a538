"""What becomes of images that have no labels, and of labels that have no image."""

from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from foreseg.data.config import CONFIG_FILE
from foreseg.data.findings import some
from foreseg.data.listing import Entry
from foreseg.data.masks import RawMask, read_mask_file
from foreseg.data.names import BACKGROUND_NAME, LabelMap
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.matching import Match, candidate, match_files
from foreseg.data.resizing import Size
from foreseg.runtime.grouping import grouped

ALL_BACKGROUND = "An image without labels is taken as all background"

_ALL_ZERO = LabelMap(names=((0, BACKGROUND_NAME),))


def mask_entry(name: str, split: str, image: Path, mask: Path, label_map: LabelMap) -> Entry:
    return Entry(name, split, image, partial(read_mask_file, mask), label_map, str(mask), (mask,))


def match_by_name(folder: Folder, images: list[Path], labels: list[Path]) -> list[Match]:
    """The `labels` that are named exactly as one of `images`."""
    first, second = ([candidate(folder, file) for file in files] for files in (images, labels))
    return match_files([[first]], second, loosely=False)


def decided(folder: Folder, matches: list[Match], labels: list[Path]) -> list[Match]:
    """The matches that have one image. The other `labels` are problems."""
    for match in matches:
        if len(match.images) > 1:
            images = some(image.file for image, _ in match.images)
            folder.findings.problems.append(
                f"{match.labels.file}: could belong to {images}. Keep one."
            )
    matched = {match.labels.file for match in matches}
    report_lost_images(folder, [file for file in labels if file not in matched])
    return [match for match in matches if len(match.images) == 1]


def report_lost_images(folder: Folder, labels: list[Path]) -> None:
    if folder.config.without_labels == "skip":
        folder.pass_over(labels, "Labels without an image are left out")
        return
    _report_by_folder(
        folder,
        labels,
        "has no image of a matching name",
        f"Add the image, or put `without_labels: skip` in {CONFIG_FILE}. `images` and `masks` "
        "there take patterns for names that differ.",
    )


def without_labels(
    folder: Folder,
    images: Iterable[Path],
    labelled: Iterable[Path],
    default: str = "",
    *,
    declared: Collection[Path] = (),
) -> list[Entry]:
    """Apply the config's `without_labels` to those of `images` that are not `labelled`.

    The format's `default` applies only beside labelled images and in the `declared` folders.
    Other folders are left out.
    """
    done = set(labelled)
    images = [file for file in images if file not in done and folder.parse(file).split != "test"]
    choice: str = folder.config.without_labels or ""
    if not choice and images:
        in_use = {folder.folders(file) for file in done}
        images = [
            file
            for file in images
            if folder.folders(file) in in_use or any(map(file.is_relative_to, declared))
        ]
        choice = default
    if not choice:
        _report_by_folder(
            folder,
            images,
            "has no mask",
            f"Add one, or put `without_labels: skip` or `without_labels: background` in "
            f"{CONFIG_FILE}.",
        )
    entries = []
    for image in images if choice == "background" else []:
        split, _, name = folder.parse(image)
        folder.findings.note_file(ALL_BACKGROUND, name)
        entries.append(Entry(name, split, image, _blank, _ALL_ZERO, str(image), ()))
    return entries


def _report_by_folder(folder: Folder, files: list[Path], fault: str, advice: str) -> None:
    """One problem for each folder. The test split's files are no problem."""
    for first, *others in grouped(files, folder.folders).values():
        if folder.parse(first).split != "test":
            more = f" (likewise {some(file.name for file in others)})" if others else ""
            folder.findings.problems.append(f"{first}: {fault}{more}. {advice}")
            folder.use(first, *others)


def _blank(size: Size) -> RawMask:
    return RawMask(np.zeros(size, np.uint8), "drawn")
