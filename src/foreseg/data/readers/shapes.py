"""Rasterising shapes, which may overlap, into one mask."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from foreseg.data.limits import MAX_OUTLINE, MAX_SHAPES
from foreseg.data.listing import Entry, EntryImage
from foreseg.data.masks import RawMask
from foreseg.data.names import BACKGROUND_NAME, VOID_NAME, LabelMap, class_key, distinct
from foreseg.data.resizing import Size, format_size
from foreseg.data.sample import BACKGROUND, IGNORE
from foreseg.errors import ForesegError
from foreseg.runtime.cache import digest

Region = NDArray[np.bool_]
Point = tuple[float, float]
OVERLAP = "Where classes overlap, the one on top is kept"


class Shape(NamedTuple):
    name: str
    """Its class. `VOID_NAME` marks pixels whose class is not known."""
    draw: Callable[[], Region]
    area: float = 0
    """Smaller shapes lie on top. Shapes of equal area lie in the order given."""
    note: str = ""
    layer: float = 0
    """A higher layer lies on top, whatever the areas."""


ReadShapes = Callable[[Size], list[Shape]]


class Rasteriser:
    """Assigns ids to the classes of a format that stores shapes, and draws masks with them."""

    def __init__(self, source: object, names: Iterable[str], priority: Sequence[str]) -> None:
        names = distinct([VOID_NAME, BACKGROUND_NAME, *names])
        self._label_map = LabelMap.of(source, enumerate(names, start=IGNORE))
        self._digest = digest(names, priority)
        self._ids = {class_key(name): code for code, name in self._label_map.names}
        self._ranks = {class_key(name): rank for rank, name in enumerate(priority[::-1], start=1)}

    def entry(
        self,
        name: str,
        split: str,
        image: EntryImage,
        where: Path | str,
        read: ReadShapes,
        *inputs: object,
    ) -> Entry:
        """An entry whose mask is drawn from what `read` finds in `where` and `inputs`."""
        paint, inputs = partial(self._paint, read, where), (where, *inputs, self._digest)
        return Entry(name, split, image, paint, self._label_map, str(where), inputs)

    def _paint(self, read: ReadShapes, where: object, size: Size) -> RawMask:
        if len(shapes := read(size)) > MAX_SHAPES:
            raise ForesegError(f"{where}: is over the limit of {MAX_SHAPES:,} shapes an image.")
        values = np.full(size, BACKGROUND, np.int16)
        overlap = np.zeros(values.shape, bool)
        notes = {}
        for shape in sorted(shapes, key=self._z_order):
            code = self._ids[class_key(shape.name)]
            region = shape.draw()
            if shape.note:
                notes[shape.note] = 0.0
            rows = np.flatnonzero(region.any(axis=1))
            if not len(rows):
                notes["A shape covers no pixel and is left out"] = 0.0
                continue
            band = slice(rows[0], rows[-1] + 1)
            if code > BACKGROUND:
                overlap[band] |= region[band] & (values[band] > BACKGROUND) & (values[band] != code)
            values[band][region[band]] = code
        if overlap.any():
            notes[OVERLAP] = float(overlap.mean())
        return RawMask(values, "drawn", notes=notes)

    def _z_order(self, shape: Shape) -> tuple[int, float, float]:
        return self._ranks.get(class_key(shape.name), 0), shape.layer, -shape.area


def checked_points(coordinates: object, size: Size, where: object) -> NDArray[np.float64]:
    """x, y pairs as (count, 2), if they lie near enough to the image to be drawn."""
    numbers = np.asarray(coordinates, float).ravel()
    if len(numbers) % 2:
        raise ForesegError(f"{where}: a polygon has an odd number of coordinates.")
    points = numbers.reshape(-1, 2)
    if not (np.abs(points - np.divide(size[::-1], 2)) <= 2 * max(size)).all():
        raise ForesegError(
            f"{where}: a shape reaches far outside the {format_size(size)} image. It may have "
            "been drawn on a larger copy."
        )
    if np.abs(np.diff(points, axis=0)).sum() > MAX_OUTLINE:
        raise ForesegError(
            f"{where}: a shape's outline is over the limit of {MAX_OUTLINE:,} pixels."
        )
    return points


def polygons(name: str, outlines: list[NDArray[np.float64]], size: Size) -> Shape:
    """The pixels whose centres lie in any of `outlines`, by COCO's own rasteriser."""
    drawable = [points.ravel().tolist() for points in outlines if len(points) >= 3]
    if not drawable:
        return Shape(name, lambda: np.zeros(size, bool))
    return run_lengths(name, coco_mask.merge(coco_mask.frPyObjects(drawable, *size)))


def ellipse(
    name: str, centre: Point, radii: Point, degrees: float, size: Size, where: object
) -> Shape:
    """Turned clockwise about its centre."""
    angles, turn = np.linspace(0, 2 * np.pi, 180, endpoint=False), np.exp(1j * np.radians(degrees))
    rim = complex(*centre) + turn * (radii[0] * np.cos(angles) + 1j * radii[1] * np.sin(angles))
    return polygons(name, [checked_points(np.c_[rim.real, rim.imag], size, where)], size)


def region(name: str, pixels: Region) -> Shape:
    """Kept as run lengths, because an image may have many."""
    return run_lengths(name, coco_mask.encode(np.asfortranarray(pixels, np.uint8)))


def run_lengths(name: str, code: Any) -> Shape:
    return Shape(name, partial(decode_run_lengths, code), float(coco_mask.area(code)))


def decode_run_lengths(code: Any) -> Region:
    return coco_mask.decode(code).astype(bool)


def box(left: float, top: float, width: float, height: float, size: Size, where: object) -> Shape:
    """An object with no outline. Its pixels are not known to be background, so they are void."""
    right, bottom = left + width, top + height
    corners = checked_points([left, top, right, top, right, bottom, left, bottom], size, where)
    return polygons(VOID_NAME, [corners], size)._replace(
        layer=-np.inf, note="An object has a box but no outline, so the box is ignored"
    )
