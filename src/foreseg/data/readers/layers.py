"""Several binary masks for one image: one for each class, or for each object of one class."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from foreseg.data.config import CONFIG_FILE
from foreseg.data.edges import is_antialiased
from foreseg.data.findings import counted, some
from foreseg.data.listing import Entry
from foreseg.data.masks import ANTIALIASED, RawMask, decode_mask, read_mask_file
from foreseg.data.names import COLOUR, VOID_NAME, class_key, is_background, loose_key
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.matching import SEPARATOR, Match, words_of
from foreseg.data.readers.shapes import Rasteriser, Region, Shape
from foreseg.data.readers.words import SPLITS, tags
from foreseg.data.resizing import Size
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import grouped, spaced


def classes_of(folder: Folder, matches: list[Match]) -> list[str] | None:
    """The class of each mask, if its folder or its name gives one and the masks are binary."""
    if all(match.labels.label for match in matches):
        return [match.labels.label for match in matches]
    kinds = grouped(matches, lambda m: (m.labels.folders, m.image.folders, m.form))
    examples = [found[0] for found in kinds.values()]
    listed = folder.label_map_for(matches[0].labels.file)
    declared = [name for _, name in listed.names] if listed else folder.given_names
    known = {loose_key(name): name for name in declared}
    schemes: list[Callable[[Match], str]] = [
        partial(_own_folders, folder),
        lambda match: _without_keywords(_own_folders(folder, match).rpartition("/")[2]),
        lambda match: _without_keywords(words_of(match.form)),
    ]
    for scheme in schemes:
        names = [known.get(loose_key(name), name) for name in map(scheme, examples)]
        if not all(names) or all(tags(name) & set(SPLITS) for name in names):
            continue
        is_named = [loose_key(name) in known for name in names]
        is_documented = scheme is schemes[0] and _are_class_folders(folder, matches, names)
        if not (all(is_named) if listed else any(is_named) or is_documented):
            if listed and any(is_named) and is_documented:
                raise _unlisted(listed.source, {n for n in names if loose_key(n) not in known})
            continue
        by_kind = dict(zip(kinds, names, strict=True))
        classes = [by_kind[m.labels.folders, m.image.folders, m.form] for m in matches]
        overlaps = len({match.image.file for match in matches}) < len(matches)
        if not (any(is_named) and overlaps) and not are_binary(m.labels.file for m in matches):
            return None
        if declared and not any(is_named) and len(set(names)) == 1:
            return None  # the name that the user gave beats the folder's
        return classes
    return None


def _own_folders(folder: Folder, match: Match) -> str:
    """The folders of a mask that are not its image's, its split's, or the one for all masks."""
    own = dict(enumerate(match.labels.folders))
    splits = folder.splits_in(match.labels.folders)

    def drop_first(depths: Iterable[int]) -> None:
        own.pop(next(iter(depths), -1), None)

    drop_first(depth for depth, name in own.items() if "masks" in folder.tags(name))
    for name in {name for path in folder.config.masks if "/" in path for name in path.split("/")}:
        drop_first(depth for depth in own if own[depth] == name)
    for name, split in zip(match.image.folders, folder.splits_in(match.image.folders), strict=True):
        key = class_key(name)
        drop_first(d for d in own if class_key(own[d]) == key or (split and splits[d] == split))
    plain = [name for depth, name in own.items() if not splits[depth] and not folder.tags(name)]
    return "/".join(plain or list(own.values())[-1:])


def _without_keywords(name: str) -> str:
    return "_".join(word for word in SEPARATOR.split(name) if "masks" not in tags(word))


def _are_class_folders(folder: Folder, matches: list[Match], names: list[str]) -> bool:
    """Whether this is masks/<class>/, and not just labels/masks/."""
    in_masks = (any("masks" in folder.tags(name) for name in m.labels.folders) for m in matches)
    is_one_level = not any("/" in name for name in names)
    return is_one_level and (len(set(names)) > 1 or not tags(names[0])) and all(in_masks)


def _unlisted(source: str, names: Iterable[str]) -> ForesegError:
    return ForesegError(
        f"{source}: does not name {some(sorted(names))}, which have masks of their own. Add them "
        "to the list."
    )


def are_binary(files: Iterable[Path]) -> bool:
    """Judged by a few of the `files`."""
    try:
        for file in spaced(list(files), 8):
            _on_and_blended(decode_mask(file), file)
    except ForesegError:
        return False
    return True


def layer_entries(folder: Folder, matches: list[Match], classes: list[str]) -> list[Entry]:
    names = sorted(set(classes))
    if label_map := folder.label_map_for(matches[0].labels.file):
        listed = [name for _, name in label_map.names]
        if unlisted := [n for n in names if class_key(n) not in map(class_key, listed)]:
            raise _unlisted(label_map.source, unlisted)
        names = listed
    folder.findings.assumptions.append(f"Each mask shows one class: {some(names, 12)}.")
    priority = folder.config.priority
    rasteriser = Rasteriser(folder.root, names, priority)
    entries = []
    for image, found in grouped(zip(classes, matches, strict=True), lambda p: p[1].image).items():
        layers = [(name, match.labels.file) for name, match in found]
        name, split = folder.parse(image.file).name, image.split
        if not split and "train" not in classes:
            split = found[0][1].labels.split
        read_shapes = partial(_read_shapes, layers, priority, image.file)
        inputs = (*(file for _, file in layers), *(name for name, _ in layers))
        entries.append(rasteriser.entry(name, split, image.file, image.file, read_shapes, *inputs))
    return entries


def read_union(files: list[Path], size: Size) -> RawMask:
    """The pixels that are on in any of `files`."""
    union = np.zeros(size, np.uint8)
    for file in files:
        union |= _on_and_blended(read_mask_file(file, size), file)[0]
    return RawMask(union, "binary")


def _read_shapes(
    layers: list[tuple[str, Path]], priority: list[str], image: Path, size: Size
) -> list[Shape]:
    ranked = set(map(class_key, priority))
    blends, shapes = [], []
    unranked = np.zeros(size, np.int16)
    for name, own in grouped(layers, lambda layer: layer[0]).items():
        parts = [_on_and_blended(read_mask_file(path, size), path) for _, path in own]
        region, blended = np.any(parts, axis=0)
        if blended.any():
            blends.append(Shape(VOID_NAME, blended.copy, note=ANTIALIASED))
        if region.any() and not is_background(name):
            shapes.append(Shape(name, region.copy))
            unranked += region & (class_key(name) not in ranked)
    if overlap := int(np.count_nonzero(unranked > 1)):
        names = [s.name for s in shapes if (s.draw() & (unranked > 1)).any()]
        raise ForesegError(
            f"{image}: its masks overlap on {counted(overlap, 'pixel')}. Say which class wins, "
            f"first on top, with `priority: [{', '.join(names)}]` in {CONFIG_FILE}. If they are "
            "not classes, choose one of them with `masks`."
        )
    return blends + shapes


def _on_and_blended(raw: RawMask, path: Path) -> tuple[Region, Region]:
    """The pixels that are on, and those that anti-aliasing left between on and off."""
    values = raw.values
    off, on = (COLOUR if raw.kind == "colours" else 0), int(values.max())
    blended = (values != off) & (values != on)
    if blended.any() and (on - off < 32 or not is_antialiased(values, (off, on))):
        raise ForesegError(
            f"{path}: is a mask of one class but holds {len(np.unique(values)):,} different "
            "values. It should be 0, and one other value for the class."
        )
    return (values == on) & (on != off), blended
