"""Label Studio's JSON export: polygons, brush strokes and ellipses."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, RootModel

from foreseg.data.config import Name
from foreseg.data.disk import contains_any
from foreseg.data.documents import read_json, validated
from foreseg.data.images import is_image
from foreseg.data.listing import Entry, Listing
from foreseg.data.masks import check_same_size
from foreseg.data.readers import shapes
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.formats.listed import AnnotatedImage, listed_entries
from foreseg.data.readers.shapes import Region, Shape
from foreseg.data.resizing import Size
from foreseg.errors import ForesegError
from foreseg.runtime.grouping import grouped

_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")
_TOOLS = "polygon", "brush", "ellipse", "rectangle", "keypoint", "bitmask", "vector", ""
_LABEL_KEYS = AliasChoices(*(f"{tool}labels" for tool in _TOOLS))


class _Result(BaseModel):
    id: Any = None
    type: str
    original_width: int | None = None
    original_height: int | None = None
    value: dict[str, Any] = {}


class _Annotation(BaseModel):
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class _Task(BaseModel):
    data: dict[str, Any]
    annotations: list[_Annotation] = []


class _Tasks(RootModel[list[_Task]]):
    pass


class _Labels(BaseModel):
    names: list[Name] = Field([], validation_alias=_LABEL_KEYS)


class _Geometry(BaseModel):
    """Lengths are in per cent of the image's width and height."""

    points: list[tuple[float, float]] = []
    rle: list[Annotated[int, Field(ge=0, le=255)]] = []
    x: float = 0
    y: float = 0
    width: float = 0
    height: float = 0
    across: float = Field(0, alias="radiusX")
    down: float = Field(0, alias="radiusY")
    rotation: float = 0


def read(folder: Folder) -> Listing | None:
    entries, is_found = [], False
    for file in folder.documents(".json"):
        if contains_any(file, b'"result"', whole=True) and contains_any(file, b'"annotations"'):
            content = read_json(file)
            if isinstance(content, list) and all(
                isinstance(t, dict) and "data" in t for t in content
            ):
                folder.refuse_configured_classes("Label Studio")
                entries += _entries(folder, file, validated(_Tasks, content, file).root)
                is_found = True
    return Listing("label-studio", entries) if is_found else None


def _entries(folder: Folder, file: Path, tasks: list[_Task]) -> list[Entry]:
    names: set[str] = set()
    listed = []
    for index, task in enumerate(tasks):
        done = [each for each in task.annotations if not each.was_cancelled]
        if not done and folder.config.without_labels != "background":
            continue
        path = _image_path(folder, task, f"{file}, task {index + 1}")
        if len(done) > 1:
            note = "Of several annotations, the ground truth or else the latest is read"
            folder.findings.note_file(note, path)
        done.sort(key=lambda each: (each.ground_truth, each.updated_at or ""))
        regions = list(_regions(done[-1].result if done else [], f"{file}, {path}"))
        names.update(name for name, _ in regions)
        listed.append(AnnotatedImage(path, partial(_read_shapes, regions), index, bool(done)))
    return listed_entries(folder, file, sorted(names), listed)


def _image_path(folder: Folder, task: _Task, where: str) -> str:
    """From addresses like /data/upload/1/8f3a01bc-a.jpg or /data/local-files/?d=photos/a.jpg."""
    for key in sorted(task.data, key=lambda key: key != "image"):
        path = unquote(str(task.data[key]).rpartition("?d=")[2].partition("?")[0])
        above, slash, name = path.rpartition("/")
        if is_image(Path(name)):
            return (
                path if folder.images_called(name) else above + slash + _UPLOAD_PREFIX.sub("", name)
            )
    raise ForesegError(f"{where}: its `data` names no image file.")


def _regions(results: list[_Result], where: str) -> Iterator[tuple[str, _Result]]:
    """Each drawn result with its class, which may be in a further result of the same id."""
    for parts in grouped(results, lambda result: str(result.id or id(result))).values():
        names = {n for part in parts for n in validated(_Labels, part.value, where).names}
        for part in parts:
            if part.type == "magicwand" or part.type.removesuffix("labels") in _TOOLS[:-1]:
                if len(names) != 1:
                    raise ForesegError(f"{where}: a region has {len(names)} labels. Give it one.")
                yield min(names), part


def _read_shapes(regions: list[tuple[str, _Result]], where: str, size: Size) -> list[Shape]:
    return [_shape(name, result, size, where) for name, result in regions]


def _shape(name: str, result: _Result, size: Size, where: str) -> Shape:
    if result.original_height and result.original_width:
        check_same_size((result.original_height, result.original_width), size, where)
    value, scale = validated(_Geometry, result.value, where), np.divide(size[::-1], 100)
    x, y = scale * (value.x, value.y)
    match result.type.removesuffix("labels"):
        case "polygon":
            points = np.reshape(value.points, (-1, 2)) * scale
            return shapes.polygons(name, [shapes.checked_points(points, size, where)], size)
        case "brush" | "magicwand":
            return shapes.region(name, _decode_brush(bytes(value.rle), size, where))
        case "ellipse":
            across, down = scale * (value.across, value.down)
            return shapes.ellipse(name, (x, y), (across, down), value.rotation, size, where)
        case "rectangle":
            width, height = scale * (value.width, value.height)
            return shapes.box(x, y, width, height, size, where)
        case "keypoint":
            return shapes.polygons(name, [], size)
    raise ForesegError(f"{where}: {result.type} is not read. Label with polygons or the brush.")


def _decode_brush(code: bytes, size: Size, where: str) -> Region:
    """A stream of bits: a header, then blocks of RGBA values that are repeated or spelt out."""
    bits, position = bin(int.from_bytes(b"\1" + code))[3:], 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ForesegError(f"{where}: a brush stroke is damaged. Export it again.")
        return int(bits[position - count : position], 2)

    total, value_bits = take(32), take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    if total != 4 * size[0] * size[1] or value_bits > 8:
        raise ForesegError(f"{where}: a brush stroke was drawn on an image of another size.")
    values = bytearray()
    while len(values) < total:
        is_repeated, length = take(1), take(length_bits[take(2)]) + 1
        if is_repeated:
            values += bytes([take(value_bits)]) * length
        else:
            values += bytes(take(value_bits) for _ in range(length))
    return np.frombuffer(values, np.uint8)[3:total:4].reshape(size) > 127
