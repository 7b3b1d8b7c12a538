"""Images and mask files in any folders.

What foreseg.yaml declares comes first, then what the names say, then what the pixels look like.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foreseg.data.config import CONFIG_FILE
from foreseg.data.findings import some
from foreseg.data.listing import Entry, Listing
from foreseg.data.masks import decode_mask
from foreseg.data.names import LabelMap
from foreseg.data.readers import layers
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.looks import mask_like
from foreseg.data.readers.matching import PLAIN, Candidate, Match, candidate, match_files
from foreseg.data.readers.pairing import decided, mask_entry, without_labels
from foreseg.data.readers.patterns import is_pattern, select
from foreseg.data.readers.series import check_one_image_series, one_mask_series, pattern_of
from foreseg.data.readers.words import MASK_SUFFIX
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import grouped


class Pairing(NamedTuple):
    matches: list[Match]
    images: list[Path]
    """The files that should have a mask."""
    masks: list[Path]
    """The masks that should have an image. Those among `matches` may be left out."""


def read(folder: Folder) -> Listing | None:
    if not folder.config.masks and (exported := list(_labelme_exports(folder))):
        return Listing("folders", exported)
    pairing = pair_files(folder)
    if not pairing.matches:
        return None
    return Listing(
        "roboflow" if folder.named("_classes.csv") else "folders", entries(folder, pairing)
    )


def pair_files(folder: Folder) -> Pairing:
    files = folder.images + folder.with_suffix(".npy")
    roles = {file: folder.parse(file).role for file in files}
    if "masks" not in roles.values():
        stems = {file.stem for file in files}
        for file in files:
            match = MASK_SUFFIX.fullmatch(file.stem)
            if match and (match[1] in stems or not roles[file]):
                roles[file] = "masks"
    pairing = _pair(folder, roles)
    if not pairing.matches and any(roles.values()):  # the names misled
        by_looks = _pair(folder, dict.fromkeys(files, ""))
        return by_looks if by_looks.matches else pairing
    return pairing


def _pair(folder: Folder, roles: dict[Path, str]) -> Pairing:
    config = folder.config
    images, masks = _declared(folder, list(roles))
    chosen = {each.file for each in images + masks}
    rest = grouped(
        (candidate(folder, f) for f in roles if f not in chosen), lambda c: roles[c.file]
    )
    unnamed = [] if config.images and config.masks else rest.get("", [])
    flat = mask_like((each.file for each in unnamed), folder.looks_like_mask)
    by_looks = grouped(unnamed, lambda each: each.file in flat)
    groups = [images]
    if not config.images:
        ranked = rest.get("images", []), by_looks.get(False, []), by_looks.get(True, [])
        groups = [
            [each for each in group if each.file.suffix.lower() != ".npy"] for group in ranked
        ]
    guessed = []
    if not config.masks:
        masks = rest.get("masks", [])
        if any(_is_drawn_on(each.file) for each in by_looks.get(True, [])):  # not just blank frames
            guessed = by_looks[True]
    # What looks like a mask is an image only for masks that no photo fits.
    found = match_files([groups[:2], groups[2:]], masks + guessed)
    matches = [match for match in map(_as_declared, found) if match]
    paired = _images_of(matches)
    settled = {match.labels.file for match in found} | (_images_of(found) - paired)
    in_use = [group for group in groups if any(each.file in paired for each in group)] or groups
    masks, guessed = ([c for c in each if c.file not in settled] for each in (masks, guessed))
    unsettled = [each.file for group in in_use for each in group if each.file not in settled]
    return Pairing(matches, unsettled, _lone_masks(folder, matches, masks, guessed))


def _images_of(matches: list[Match]) -> set[Path]:
    return {image.file for match in matches for image, _ in match.images}


def _declared(folder: Folder, files: list[Path]) -> tuple[list[Candidate], list[Candidate]]:
    """The images and the masks that the config chooses."""
    images = select(folder, folder.images, folder.config.images)
    if not folder.config.masks:
        return images, []
    ids = {each.stem for each in images} or {file.stem for file in folder.images}
    masks = select(folder, files, folder.config.masks, ids)
    # {id}.png also matches a_mask.png: the file belongs to the pattern that leaves the shorter id.
    as_mask = {each.file: len(each.stem) for each in masks}
    images = [each for each in images if len(each.stem) < as_mask.get(each.file, math.inf)]
    chosen = {each.file for each in images}
    return images, [each for each in masks if each.file not in chosen]


def _lone_masks(
    folder: Folder, matches: list[Match], named: list[Candidate], guessed: list[Candidate]
) -> list[Path]:
    """The unmatched files that are masks on two counts: their name, their looks or their folder."""
    with_masks = {match.labels.folders for match in matches}
    only_masks = with_masks - {match.image.folders for match in matches}
    flat = mask_like((each.file for each in named), folder.looks_like_mask)
    lone = [each for each in named if each.file in flat or each.folders in with_masks]
    return [each.file for each in lone + [g for g in guessed if g.folders in only_masks]]


def _is_drawn_on(file: Path) -> bool:
    with suppress(ForesegError):
        return bool(np.ptp(decode_mask(file).values))
    return False


def _as_declared(match: Match) -> Match | None:
    """Where a pattern has `{id}`, nothing more is taken off the name."""
    images = [(image, form) for image, form in match.images if form == PLAIN or not image.is_exact]
    if not images or (match.labels.is_exact and match.form != PLAIN):
        return None
    return match._replace(images=images)


def entries(folder: Folder, pairing: Pairing) -> list[Entry]:
    check_one_image_series(folder, pairing.matches)
    paired = _images_of(pairing.matches)
    matches = decided(folder, pairing.matches, pairing.masks)
    unlabelled = without_labels(folder, _same_series(pairing, paired), paired)
    if matches and (classes := layers.classes_of(folder, matches)):
        return layers.layer_entries(folder, matches, classes) + unlabelled
    is_declared = any(map(is_pattern, folder.config.masks))
    if not is_declared:
        matches = one_mask_series(folder, matches)
    if matches and not folder.config.masks and _is_a_guess(folder, first := matches[0]):
        images = pattern_of(folder, first.image, first.images[0][1], first.labels)
        masks = pattern_of(folder, first.labels, first.form, first.image)
        folder.findings.assumptions.append(f"{masks} is taken as the mask of {images}.")
    listed = []
    for image, found in grouped(matches, lambda match: match.image).items():
        if len(found) > 1 and not is_declared:
            folder.findings.problems.append(
                f"{image.file}: has several masks: {some(m.labels.file for m in found)}. Keep one, "
                f"or choose with a pattern under `masks` in {CONFIG_FILE}."
            )
        else:
            listed.append(_entry(folder, image, [match.labels for match in found]))
    return listed + unlabelled


def _same_series(pairing: Pairing, paired: set[Path]) -> list[Path]:
    """The images, without further pictures of a labelled one, such as a_depth.png beside a.jpg."""
    if len(pairing.images) == len(paired):
        return pairing.images
    stems = {(file.parent, file.stem) for file in paired}

    def is_companion(file: Path) -> bool:
        stem, _, word = file.stem.rpartition("_")
        return file not in paired and word.isalpha() and (file.parent, stem) in stems

    return [file for file in pairing.images if not is_companion(file)]


def _is_a_guess(folder: Folder, match: Match) -> bool:
    mask = match.labels.file
    is_named = folder.parse(mask).role == "masks" or MASK_SUFFIX.fullmatch(mask.stem)
    return not is_named or match.images[0][1] != PLAIN


def _entry(folder: Folder, image: Candidate, masks: list[Candidate]) -> Entry:
    name, split = folder.parse(image.file).name, image.split or masks[0].split
    files = [mask.file for mask in masks]
    label_map = folder.label_map_for(files[0]) or LabelMap()
    if len(files) == 1:
        return mask_entry(name, split, image.file, files[0], label_map)
    folder.findings.note_file("Several masks of one image are joined as one class", name)
    read_union = partial(layers.read_union, files)
    return Entry(name, split, image.file, read_union, label_map, str(files[0]), tuple(files))


def _labelme_exports(folder: Folder) -> Iterator[Entry]:
    """LabelMe's own converter makes a folder for each image, and numbers its classes separately."""
    for mask in folder.named("label.png"):
        if (image := mask.with_name("img.png")).exists():
            split, _, name = folder.parse(image)
            yield mask_entry(name, split, image, mask, folder.label_map_for(mask) or LabelMap())
