"""LabelMe: a JSON file of shapes for each image, drawn in order as LabelMe's converter does."""

import base64
import math
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

from foreseg.data.config import Name
from foreseg.data.disk import contains_any
from foreseg.data.documents import read_json, validated
from foreseg.data.images import decode_image
from foreseg.data.listing import Listing
from foreseg.data.masks import check_same_size
from foreseg.data.raster import Raster
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.pairing import match_by_name, without_labels
from foreseg.data.readers.shapes import Rasteriser, Region, Shape, checked_points
from foreseg.data.resizing import Size
from foreseg.errors import ForesegError

_LINE_WIDTH = 10
_POINT_RADIUS = 5
_Area = Literal["polygon", "rectangle", "oriented_rectangle", "rotation", "circle", "mask"]
_Stroke = Literal["line", "linestrip", "point", "points"]


class _Shape(BaseModel):
    label: Name
    points: list[tuple[float, float]]
    shape_type: Literal[_Area, _Stroke] | None = None
    mask: str | None = None


class _LabelMeFile(BaseModel):
    shapes: list[_Shape]
    image_path: str = Field(alias="imagePath")
    image_data: str | None = Field(None, alias="imageData")
    width: int | None = Field(None, alias="imageWidth")
    height: int | None = Field(None, alias="imageHeight")


def _open(file: Path) -> _LabelMeFile:
    return validated(_LabelMeFile, read_json(file), file)


def read(folder: Folder) -> Listing | None:
    files = folder.with_suffix(".json")
    if not any(_is_labelme(file) for file in files):
        return None
    folder.refuse_configured_classes("LabelMe")
    names: set[str] = set()
    written: dict[Path, _LabelMeFile] = {}
    beside = {file.with_suffix(""): file for file in folder.images}
    files = [file for file in files if file.with_suffix("") in beside or _is_labelme(file)]
    for file in files:
        with folder.findings.collecting():
            document = _open(file)
            names.update(shape.label for shape in document.shapes)
            is_embedded = document.image_data and "yes"
            written[file] = document.model_copy(update={"shapes": [], "image_data": is_embedded})
    photos = [file for file in folder.images if folder.parse(file).role != "masks"]
    matches = [m for m in match_by_name(folder, photos, files) if len(m.images) == 1]
    # Renaming the pairs leaves `imagePath` stale, so where all files have a namesake it counts.
    namesakes = {m.labels.file: m.image.file for m in matches if len(matches) == len(files)}
    rasteriser = Rasteriser(folder.root, sorted(names), folder.config.priority)
    entries, labelled = [], []
    for file, document in written.items():
        with folder.findings.collecting():
            namesake = beside.get(file.with_suffix("")) or namesakes.get(file)
            found = _find_image(folder, file, document, namesake)
            labelled += [found] if found else []
            split, _, name = folder.parse(found or file)
            split = split or folder.parse(file).split
            source = found or partial(_read_embedded, file)
            entries.append(rasteriser.entry(name, split, source, file, partial(_read_shapes, file)))
    return Listing("labelme", entries + without_labels(folder, photos, labelled, default="skip"))


def _is_labelme(file: Path) -> bool:
    return contains_any(file, b'"shapes":', b'"imagePath"')


def _find_image(
    folder: Folder, file: Path, document: _LabelMeFile, namesake: Path | None
) -> Path | None:
    """The image file, or `None` if it is embedded."""
    if namesake and PureWindowsPath(document.image_path).stem != namesake.stem:
        folder.findings.note_file(
            "A JSON file labels the image of its own name, not that of its imagePath", file.name
        )
        return namesake
    image = folder.find_image(document.image_path, file, folder.parse(file).split) or namesake
    if image is None and not document.image_data:
        raise ForesegError(f"{file}: its image {document.image_path} is not in {folder.root}.")
    return image


def _read_embedded(file: Path) -> Raster:
    return _decode(_open(file).image_data, f"{file}, imageData")


def _decode(text: str | None, where: str) -> Raster:
    try:
        content = base64.b64decode(text or "")
    except ValueError as error:
        raise ForesegError(f"{where}: is truncated or damaged. Save it again.") from error
    return decode_image(content, where)


def _read_shapes(file: Path, size: Size) -> list[Shape]:
    document = _open(file)
    if document.width and document.height:
        check_same_size((document.height, document.width), size, file)
    return [Shape(each.label, partial(_region, each, size, file)) for each in document.shapes]


def _region(shape: _Shape, size: Size, file: Path) -> Region:
    points = checked_points(shape.points, size, file)
    canvas = Image.new("L", size[::-1])
    pen = ImageDraw.Draw(canvas)
    match shape.shape_type, len(points):
        case "point" | "points", _:
            for point in shape.points:
                pen.circle(point, _POINT_RADIUS, fill=1)
        case _, 0 | 1:
            pass
        case "circle", _:
            pen.circle(shape.points[0], math.dist(*shape.points[:2]), fill=1)
        case "rectangle", _:
            pen.rectangle([*points.min(axis=0), *points.max(axis=0)], fill=1)
        case "line" | "linestrip", _:
            pen.line(shape.points, fill=1, width=_LINE_WIDTH)
        case "mask", _:
            patch = _decode(shape.mask, f"{file}, the mask of {shape.label!r}").pixels.any(axis=2)
            left, top = points.min(axis=0).astype(int).tolist()
            canvas.paste(Image.fromarray(patch), (left, top))
        case _, count if count >= 3:
            pen.polygon(shape.points, fill=1, outline=1)
    return np.asarray(canvas) > 0
