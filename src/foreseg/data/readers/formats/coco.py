"""COCO JSON with polygons or run-length encoding (RLE). A crowd region counts as its class."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask
from pydantic import BaseModel, ConfigDict, NonNegativeInt

from foreseg.data.disk import contains_any
from foreseg.data.documents import read_json, validated
from foreseg.data.listing import Entry, Listing
from foreseg.data.masks import check_same_size
from foreseg.data.names import LabelMap
from foreseg.data.readers import shapes
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.formats.listed import AnnotatedImage, listed_entries
from foreseg.data.readers.shapes import Shape
from foreseg.data.resizing import Size
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import grouped

_PACKED_COUNTS = re.compile(r"(?:[P-o]{0,6}[0-O])+")


class CocoRecord(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # an id may be 7 here and "7" there


class _Image(CocoRecord):
    id: str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Category(CocoRecord):
    id: int
    name: str
    supercategory: Any = None


class _Annotation(CocoRecord):
    image_id: str
    category_id: int
    segmentation: Any = None  # checked when it is drawn, so that each image has its own problem
    bbox: Any = None


class CocoFile(CocoRecord):
    images: list[_Image]
    categories: list[_Category]


class _InstancesFile(CocoFile):
    annotations: list[_Annotation]


class _Polygons(CocoRecord):
    segmentation: list[list[float]]


class _RunLengths(CocoRecord):
    size: tuple[int, int]
    counts: list[NonNegativeInt] | str


class _Box(CocoRecord):
    bbox: tuple[float, float, float, float]


def read(folder: Folder) -> Listing | None:
    files = folder.documents(".json")
    documents = {}
    # COCO's own download has captions and keypoints next to the instances.
    for file in [file for file in files if file.name.startswith("instances")] or files:
        if not contains_any(file, b'"annotations"', b'"file_name"'):
            continue
        content = read_json(file)
        if _annotated_with(content, "segmentation"):
            documents[file] = validated(_InstancesFile, content, file)
        elif _annotated_with(content, "bbox"):
            folder.pass_over([file], "COCO files without polygons or RLE are left out")
    if not documents:
        return None
    folder.refuse_configured_classes("COCO")
    entries = [e for file, found in documents.items() for e in _entries(folder, file, found)]
    return Listing("coco", entries)


def _annotated_with(content: Any, key: str) -> bool:
    annotations = content.get("annotations") if isinstance(content, dict) else None
    return isinstance(annotations, list) and any(
        isinstance(annotation, dict) and annotation.get(key) for annotation in annotations
    )


def _entries(folder: Folder, file: Path, document: _InstancesFile) -> list[Entry]:
    names = class_names(file, document, {each.category_id for each in document.annotations})
    by_image = grouped(document.annotations, lambda annotation: annotation.image_id)

    def read_shapes(record: _Image, where: str, size: Size) -> list[Shape]:
        if record.width and record.height:
            check_same_size((record.height, record.width), size, where)
        annotations = by_image.get(record.id, [])
        if unknown := {annotation.category_id for annotation in annotations} - names.keys():
            raise ForesegError(f"{where}: category id {min(unknown)} is not among the categories.")
        return [_shape(names[each.category_id], each, size, where) for each in annotations]

    ids = {image.id for image in document.images}
    if len(ids) < len(document.images):
        raise ForesegError(f"{file}: several images share an id. Export it again.")
    for image_id in sorted(by_image.keys() - ids):
        folder.findings.problems.append(
            f"{file}: annotates image id {image_id}, which it does not list."
        )
    listed = (
        AnnotatedImage(image.file_name, partial(read_shapes, image), image.id, image.id in by_image)
        for image in document.images
    )
    return listed_entries(folder, file, names.values(), listed)


def class_names(file: Path, document: CocoFile, used: set[int]) -> dict[int, str]:
    parents = [category.supercategory for category in document.categories]
    # Roboflow lists the project itself as category 0, often under the name of a real class.
    categories = [
        (category.id, category.name)
        for category in document.categories
        if category.id != 0 or category.id in used or category.name not in parents
    ]
    return dict(LabelMap.of(file, categories).names)


def _shape(name: str, annotation: _Annotation, size: Size, where: str) -> Shape:
    outline = annotation.segmentation
    if isinstance(outline, dict):
        runs = validated(_RunLengths, outline, where)
        return shapes.run_lengths(name, _checked_rle(runs, size, where))
    if outline in (None, [], [[]]):
        return shapes.box(*validated(_Box, {"bbox": annotation.bbox}, where).bbox, size, where)
    if isinstance(outline, list) and not isinstance(outline[0], list):
        outline = [outline]
    parts = validated(_Polygons, {"segmentation": outline}, where).segmentation
    return shapes.polygons(name, [shapes.checked_points(p, size, where) for p in parts], size)


def _checked_rle(runs: _RunLengths, size: Size, where: str) -> Any:
    """The RLE, if its runs cover the image exactly. pycocotools does not check that."""
    check_same_size(runs.size, size, where)
    code = {"size": list(runs.size), "counts": runs.counts}
    if isinstance(runs.counts, list):
        if sum(runs.counts) == size[0] * size[1]:
            return coco_mask.frPyObjects(code, *runs.size)
    elif _PACKED_COUNTS.fullmatch(runs.counts):
        with suppress(ValueError):
            again = coco_mask.encode(np.asfortranarray(shapes.decode_run_lengths(code), np.uint8))
            if runs.counts.startswith(again["counts"].decode()):
                return code
    raise ForesegError(f"{where}: an RLE is damaged: its runs do not add up to the image.")
