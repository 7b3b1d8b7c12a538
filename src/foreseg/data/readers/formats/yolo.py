"""YOLO segmentation: a text file for each image, with a class and a polygon on each line."""

import os
import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path, PureWindowsPath

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from foreseg.data.class_lists import CLASS_LISTS
from foreseg.data.config import ClassNames, NameList, label_map_of
from foreseg.data.disk import read_lines, read_text
from foreseg.data.documents import read_yaml, validated
from foreseg.data.findings import some
from foreseg.data.listing import Entry, Listing
from foreseg.data.names import LabelMap, is_foreground
from foreseg.data.readers import shapes
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.matching import Match
from foreseg.data.readers.pairing import decided, match_by_name, without_labels
from foreseg.data.readers.shapes import Rasteriser, Shape
from foreseg.data.readers.splits import divide_as_declared
from foreseg.data.readers.words import SPLITS, Folders, tags
from foreseg.data.resizing import Size
from foreseg.errors import ForesegError
from foreseg.runtime.cache import digest
from foreseg.runtime.grouping import grouped, spaced


class _DataYaml(BaseModel):
    names: ClassNames
    path: str = ""
    train: NameList = []
    val: NameList = Field([], validation_alias=AliasChoices("val", "valid", "validation"))
    test: NameList = []
    kpt_shape: object = None


def read(folder: Folder) -> Listing | None:
    images = [file for file in folder.images if folder.parse(file).role != "masks"]
    images = [file for file in images if folder.parse(file).role == "images"] or images
    texts = [file for file in folder.with_suffix(".txt") if file.name.lower() not in CLASS_LISTS]
    matches = match_by_name(folder, images, texts) if texts else []
    by_folder = grouped(matches, lambda match: match.labels.folders).values()
    matches = [m for own in by_folder if _are_labels(folder, own) for m in own]
    if not matches:
        return None
    labels = [file for file in texts if folder.parse(file).role == "masks"]
    if in_labels := set(labels):
        matches = [match for match in matches if match.labels.file in in_labels]
    labelled = {image.file for match in matches for image, _ in match.images}
    descriptions = _find_descriptions(folder)
    splits = {yaml: _declared_splits(folder, yaml, each) for yaml, each in descriptions.items()}
    training = [path for declared in splits.values() for path in declared.get("train", [])]
    blank = without_labels(folder, images, labelled, "background", declared=training)
    matches = decided(folder, matches, labels)

    apart = next(iter(descriptions)) if len(descriptions) == 1 else None
    if apart and any(match.labels.file.is_relative_to(apart.parent) for match in matches):
        apart = None  # only a file that has no labels below it applies to those elsewhere

    @cache
    def nearest(folders: Folders) -> Path | None:
        above = [f for f in descriptions if folders[: len(own := folder.folders(f))] == own]
        return max(above, key=lambda file: len(file.parts), default=apart)

    entries = []
    for yaml, own in grouped(matches, lambda match: nearest(match.labels.folders)).items():
        description = descriptions[yaml] if yaml else None
        found = list(_entries(folder, own, yaml, description))
        found += [entry for entry in blank if nearest(folder.folders(entry.files[0])) == yaml]
        if yaml and not folder.config.splits:
            found = divide_as_declared(folder, found, splits[yaml], yaml.name)
        entries += found
    return Listing("yolo", entries)


def _are_labels(folder: Folder, matches: list[Match]) -> bool:
    """Captions, notes and calibrations are named after their images too, but start with a word."""
    if folder.config.layout:
        return True
    try:
        texts = [read_text(match.labels.file) for match in spaced(matches, 8)]
    except ForesegError:  # it is reported when it is drawn
        return True
    return not all(re.match(r"[\s#]*[^\W\d]", text) for text in texts)


def _find_descriptions(folder: Folder) -> dict[Path, _DataYaml]:
    """The data.yaml files. Each applies to the folders below its own."""
    found = {}
    for file in folder.with_suffix(".yaml", ".yml"):
        if isinstance(content := read_yaml(file), dict) and "names" in content:
            given = {key: value for key, value in content.items() if value not in ("", "null")}
            found[file] = validated(_DataYaml, given, file)
    for first, *others in grouped(found, lambda file: file.parent).values():
        if other := next((file for file in others if found[file] != found[first]), None):
            raise ForesegError(
                f"{first} and {other.name} describe the same folder. Give one of them as the data."
            )
    folder.use(*found)
    return found


def _entries(
    folder: Folder, matches: list[Match], yaml: Path | None, description: _DataYaml | None
) -> Iterator[Entry]:
    if description and description.kpt_shape:
        raise ForesegError(
            f"{yaml}: has `kpt_shape`, so its labels are keypoints and not outlines. Export them "
            "for segmentation."
        )
    declared = folder.configured or (description and label_map_of(yaml, description.names))
    given = LabelMap.in_order("--classes", filter(is_foreground, folder.given_names))
    by_list = grouped(matches, lambda m: declared or folder.label_map_for(m.labels.file) or given)
    for label_map, own in by_list.items():
        if not label_map.names:
            raise ForesegError(
                f"{folder.root}: has YOLO labels but no class names. Add its data.yaml, or a "
                "classes.txt with one name a line from class 0."
            )
        names = dict(label_map.names)
        rasteriser, key = (
            Rasteriser(folder.root, names.values(), folder.config.priority),
            digest(names),
        )
        if label_map is given:
            folder.findings.assumptions.append(f"The data names no classes, so 0 is {names[0]!r}.")
        for match in own:
            (split, _, name), file = folder.parse(match.image.file), match.labels.file
            read_shapes = partial(_read_shapes, file, names)
            yield rasteriser.entry(name, split, match.image.file, file, read_shapes, key)


def _declared_splits(folder: Folder, yaml: Path, description: _DataYaml) -> dict[str, list[Path]]:
    """The folders and lists that are here. A path may be another machine's, or start with `..`."""
    is_inside = yaml.is_relative_to(folder.root)
    bases = [yaml.parent, folder.root] if is_inside else [folder.root]
    bases.insert(0, bases[0] / PureWindowsPath(description.path).name)

    def find(written: str) -> Path | None:
        parts = [part for part in re.split(r"[\\/]", written) if part not in ("", ".", "..")]
        tails = [parts[start:] for start in range(len(parts))]
        if len(parts) > 1 and tags(parts[-1]) == {"images"}:
            tails.pop()  # that name alone does not say which split
        paths = (base.joinpath(*tail) for tail in tails for base in bases)
        return next(filter(os.path.exists, paths), None)

    declared = {s: list(filter(None, map(find, getattr(description, s)))) for s in SPLITS}
    for split in "train", "val":
        if getattr(description, split) and not declared[split]:
            folder.findings.warnings.append(
                f"{yaml} has {split} in {some(getattr(description, split))}, which is not here."
            )
    return {split: paths for split, paths in declared.items() if paths}


def _read_shapes(file: Path, names: dict[int, str], size: Size) -> list[Shape]:
    return [_shape(line, names, size, f"{file}, line {n}") for n, line in read_lines(file)]


def _shape(line: str, names: dict[int, str], size: Size, where: str) -> Shape:
    try:
        index, *numbers = map(float, line.split())
    except ValueError as error:
        raise ForesegError(
            f"{where}: {line[:40]!r} is not a class and x y pairs, with spaces between the numbers "
            "and points for decimals."
        ) from error
    if not index.is_integer() or int(index) not in names:
        raise ForesegError(f"{where}: class {index:g} is not one of {some(names, 12)}.")
    if len(numbers) < 4 or len(numbers) % 2:
        raise ForesegError(
            f"{where}: has {len(numbers)} numbers after the class, which is not a polygon. The "
            "file may be truncated, or hold keypoints, or predictions with their confidence."
        )
    if not all(-0.5 <= number <= 1.5 for number in numbers):
        raise ForesegError(
            f"{where}: coordinates must be fractions of the image's size, 0 to 1. If these are "
            "keypoints, export the labels for segmentation."
        )
    points = np.reshape(numbers, (-1, 2)) * size[::-1]
    if len(points) == 2:
        (left, top), (width, height) = points[0] - points[1] / 2, points[1]
        return shapes.box(left, top, width, height, size, where)
    return shapes.polygons(names[int(index)], [shapes.checked_points(points, size, where)], size)
