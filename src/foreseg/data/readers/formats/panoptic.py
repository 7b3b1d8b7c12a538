"""COCO panoptic: a PNG of segment ids for each image, and a JSON file with each segment's class."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foreseg.data.config import CONFIG_FILE
from foreseg.data.disk import contains_any
from foreseg.data.documents import read_json, validated
from foreseg.data.listing import Entry, Listing
from foreseg.data.masks import RawMask, decode_mask, read_mask_file
from foreseg.data.names import BACKGROUND_NAME, COLOUR, channels, class_key
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.formats.coco import CocoFile, CocoRecord, class_names
from foreseg.data.readers.formats.listed import AnnotatedImage, listed_entries
from foreseg.data.readers.shapes import Shape
from foreseg.data.resizing import Size
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import spaced

_UNLABELLED = "unlabelled"


class _Segment(CocoRecord):
    id: int
    category_id: int


class _Annotation(CocoRecord):
    image_id: str
    file_name: str
    segments_info: list[_Segment]


class _PanopticFile(CocoFile):
    annotations: list[_Annotation]


def read(folder: Folder) -> Listing | None:
    files = [
        f for f in folder.documents(".json") if contains_any(f, b'"segments_info"', whole=True)
    ]
    if not files:
        return None
    folder.refuse_configured_classes("COCO")
    documents = {file: validated(_PanopticFile, read_json(file), file) for file in files}
    rest = _name_of_rest(folder, documents)
    entries = [e for file, found in documents.items() for e in _entries(folder, file, found, rest)]
    return Listing("panoptic", entries)


def _name_of_rest(folder: Folder, documents: dict[Path, _PanopticFile]) -> str:
    """Pixels in no segment are gaps where whole scenes are labelled, and else the background."""
    config = folder.config
    if _UNLABELLED in map(class_key, [*config.ignore, *config.rename]):
        return _UNLABELLED
    written = [(f, each.file_name) for f, found in documents.items() for each in found.annotations]
    masks = [_segment_ids(decode_mask(_find_segments(folder, *at))) for at in spaced(written, 16)]
    if not masks or np.mean([np.isin(mask, (0, COLOUR)).mean() for mask in masks]) < 0.5:
        return _UNLABELLED
    folder.findings.assumptions.append(
        "Most pixels are in no segment, so those are background. To leave them out, put "
        f"`ignore: [{_UNLABELLED}]` in {CONFIG_FILE}."
    )
    return BACKGROUND_NAME


def _segment_ids(raw: RawMask) -> NDArray[np.integer]:
    return np.take(raw.palette, raw.values) if raw.palette else raw.values


def _entries(folder: Folder, file: Path, document: _PanopticFile, rest: str) -> list[Entry]:
    used = {s.category_id for each in document.annotations for s in each.segments_info}
    names = class_names(file, document, used)
    paths = {image.id: image.file_name for image in document.images}

    def listed() -> Iterator[AnnotatedImage]:
        for each in document.annotations:
            if each.image_id not in paths:
                raise ForesegError(
                    f"{file}: annotates image id {each.image_id}, which it does not list."
                )
            mask = _find_segments(folder, file, each.file_name)
            read_shapes = partial(_read_shapes, mask, each.segments_info, names, rest)
            yield AnnotatedImage(paths[each.image_id], read_shapes, each.image_id, mask=mask)

    return listed_entries(folder, file, [*names.values(), rest], listed())


def _find_segments(folder: Folder, file: Path, written: str) -> Path:
    """By custom it lies in a folder that is called as the JSON file is."""
    found = folder.images_called(Path(written).name)
    found = [png for png in found if file.stem in png.parts] or found
    if len(found) > 1:
        found = [png for png in found if png.as_posix().endswith(written)] or found
        found = list(filter(folder.looks_like_mask, found))
    if len(found) != 1:
        raise ForesegError(f"{file}: put its PNG files, such as {written}, in {file.stem}/.")
    return found[0]


def _read_shapes(
    mask: Path, segments: list[_Segment], names: dict[int, str], rest: str, where: str, size: Size
) -> list[Shape]:
    values, by_id = _segment_ids(read_mask_file(mask, size)), {0: rest}
    for segment in segments:
        if segment.category_id not in names:
            raise ForesegError(
                f"{where}: category id {segment.category_id} is not among the categories."
            )
        by_id[segment.id] = names[segment.category_id]
    shapes = []
    for value in np.unique(values).tolist():
        segment_id = int.from_bytes(bytes(channels(value)), "little") if value >= COLOUR else value
        if segment_id not in by_id:
            raise ForesegError(f"{mask}: holds segment {segment_id}, which {where} does not list.")
        shapes.append(Shape(by_id[segment_id], partial(np.equal, values, value)))
    return shapes
