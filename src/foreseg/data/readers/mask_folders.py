"""Images and mask files in any folders.

What foreseg.yaml declares comes first, then what the names say, then what the pixels look like.
"""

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
    """The files that should have an image."""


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
            if (match := MASK_SUFFIX.fullmatch(file.stem)) and (
                match[1] in stems or not roles[file]
            ):
                roles[file] = "masks"
    pairing = _pair(folder, roles)
    if not pairing.matches and any(roles.values()):  # the names misled
        by_looks = _pair(folder, dict.fromkeys(files, ""))
        return by_looks if by_looks.matches else pairing
    return pairing


def _pair(folder: Folder, roles: dict[Path, str]) -> Pairing:
    config = folder.config
    images = select(folder, folder.images, config.images) if config.images else []
    masks = select(folder, roles, config.masks, {i.stem for i in images} or _stems(folder))
    both = {each.file for each in images} & {each.file for each in masks}
    # {id}.png also matches a_mask.png: the file belongs to the pattern that leaves the shorter id.
    ids = {each.file: len(each.stem) for each in masks}
    images = [each for each in images if each.file not in both or len(each.stem) < ids[each.file]]
    chosen = {each.file for each in images}
    masks = [each for each in masks if each.file not in chosen]
    chosen.update(each.file for each in masks)
    rest = grouped(
        (candidate(folder, f) for f in roles if f not in chosen), lambda c: roles[c.file]
    )
    unknown = rest.get("", [])
    flat = set()
    if not (config.images and config.masks):
        flat = mask_like((each.file for each in unknown), folder.looks_like_mask)
    unknown_images = [each for each in unknown if each.file.suffix.lower() != ".npy"]
    groups = [images]
    if not config.images:
        groups = [
            [each for each in rest.get("images", []) if each.file.suffix.lower() != ".npy"],
            [each for each in unknown_images if each.file not in flat],
            [each for each in unknown_images if each.file in flat],
        ]
    if not config.masks:
        masks = rest.get("masks", [])
    guessed = [] if config.masks else [each for each in unknown if each.file in flat]
    if not any(_is_drawn_on(each.file) for each in guessed):  # blank pictures prove nothing
        guessed = []
    found = match_files(groups, masks + guessed)
    matches = [match for match in map(_as_declared, found) if match]
    spare = {m.labels.file for m in found} | {i.file for m in found for i, _ in m.images}
    spare -= {m.labels.file for m in matches} | {i.file for m in matches for i, _ in m.images}
    paired = {image.file for match in matches for image, _ in match.images}
    spare.update(match.labels.file for match in matches)
    in_use = [group for group in groups if any(each.file in paired for each in group)]
    # A mask by its looks alone needs an image only among others that have one.
    beside = {match.labels.folders for match in matches} - {m.image.folders for m in matches}
    expected = [each.file for each in masks + [g for g in guessed if g.folders in beside]]
    lone = [file for file in expected if file not in spare]
    pictures = set(lone) - mask_like(lone, folder.looks_like_mask)
    used_folders = {match.labels.folders for match in matches}
    return Pairing(
        matches,
        [each.file for group in in_use or groups for each in group if each.file not in spare],
        [f for f in lone if f not in pictures or folder.folders(f) in used_folders],
    )


def _is_drawn_on(file: Path) -> bool:
    with suppress(ForesegError):
        return bool(np.ptp(decode_mask(file).values))
    return False


def _stems(folder: Folder) -> set[str]:
    return {file.stem for file in folder.images} if folder.config.masks else set()


def _as_declared(match: Match) -> Match | None:
    """Where a pattern has `{id}`, nothing more is taken off the name."""
    images = [(image, form) for image, form in match.images if form == PLAIN or not image.is_exact]
    if not images or (match.labels.is_exact and match.form != PLAIN):
        return None
    return match._replace(images=images)


def entries(folder: Folder, pairing: Pairing) -> list[Entry]:
    check_one_image_series(folder, pairing.matches)
    paired = {image.file for match in pairing.matches for image, _ in match.images}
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
        with folder.findings.collecting():
            listed.append(_entry(folder, image, [match.labels for match in found], is_declared))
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


def _entry(folder: Folder, image: Candidate, masks: list[Candidate], may_join: bool) -> Entry:
    name, split = folder.parse(image.file).name, image.split or masks[0].split
    files = [mask.file for mask in masks]
    label_map = folder.label_map_for(files[0]) or LabelMap()
    if len(files) == 1:
        return mask_entry(name, split, image.file, files[0], label_map)
    if not may_join:
        raise ForesegError(
            f"{image.file}: has several masks: {some(files)}. Keep one, or choose with a pattern "
            f"under `masks` in {CONFIG_FILE}."
        )
    folder.findings.note_file("Several masks of one image are joined as one class", name)
    read_union = partial(layers.read_union, files)
    return Entry(name, split, image.file, read_union, label_map, str(files[0]), tuple(files))


def _labelme_exports(folder: Folder) -> Iterator[Entry]:
    """LabelMe's own converter makes a folder for each image, and numbers its classes separately."""
    for mask in folder.named("label.png"):
        if (image := mask.with_name("img.png")).exists():
            split, _, name = folder.parse(image)
            yield mask_entry(name, split, image, mask, folder.label_map_for(mask) or LabelMap())
