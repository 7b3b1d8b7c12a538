"""CVAT's own XML, "CVAT for images 1.1": polygons, brush masks and ellipses."""

from functools import partial
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from foreseg.data.disk import contains_any, read_bytes
from foreseg.data.listing import Entry, Listing
from foreseg.data.masks import check_same_size
from foreseg.data.readers import shapes
from foreseg.data.readers.folder import Folder
from foreseg.data.readers.formats.listed import AnnotatedImage, listed_entries
from foreseg.data.readers.shapes import Region, Shape
from foreseg.data.readers.words import split_in
from foreseg.data.resizing import Size
from foreseg.errors import ForesegError


def read(folder: Folder) -> Listing | None:
    files = [file for file in folder.documents(".xml") if contains_any(file, b"<annotations>")]
    roots = {file: root for file in files if (root := _parse(file)).find("image") is not None}
    if not roots:
        return None
    folder.refuse_configured_classes("CVAT")
    return Listing("cvat-xml", [e for f, root in roots.items() for e in _entries(folder, f, root)])


def _parse(file: Path) -> Element:
    try:
        return ElementTree.fromstring(read_bytes(file))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ForesegError(
            f"{file}: is truncated or not valid XML ({error}). Export it again."
        ) from error


def _entries(folder: Folder, file: Path, root: Element) -> list[Entry]:
    names = [name.text for name in root.iterfind("meta/*/labels/label/name") if name.text]
    names += [each.get("label", "") for each in root.iterfind("image/*") if each.tag != "tag"]
    listed = (
        AnnotatedImage(
            image.get("name", ""),
            partial(_read_shapes, image),
            index,
            is_labelled=len(image) > 0,
            split=split_in(image.get("subset", "")),
        )
        for index, image in enumerate(root.iterfind("image"))
    )
    return listed_entries(folder, file, names, listed)


def _read_shapes(image: Element, where: str, size: Size) -> list[Shape]:
    try:
        check_same_size((int(image.attrib["height"]), int(image.attrib["width"])), size, where)
        drawn = [(_shape(each, size, where), each) for each in image if each.tag != "tag"]
        return [s._replace(layer=s.layer + int(each.get("z_order", 0))) for s, each in drawn]
    except (KeyError, ValueError, OverflowError) as error:
        raise ForesegError(
            f"{where}: an attribute is missing or damaged ({error}). Export it again."
        ) from error


def _shape(element: Element, size: Size, where: str) -> Shape:
    def numbers(*keys: str) -> list[float]:
        texts = (text for key in keys for text in element.attrib[key].replace(";", ",").split(","))
        return [float(text) for text in texts]

    name = element.attrib["label"]
    match element.tag:
        case "polygon":
            points = shapes.checked_points(numbers("points"), size, where)
            return shapes.polygons(name, [points], size)
        case "mask":
            left, top, width, height, *runs = map(
                int, numbers("left", "top", "width", "height", "rle")
            )
            shapes.checked_points([left, top, left + width, top + height], size, where)
            if min(left, top, width, height, *runs) < 0 or sum(runs) != width * height:
                raise ValueError("the runs of a mask do not fill its box")
            draw = partial(_draw_runs, runs, (top, left), (height, width), size)
            return Shape(name, draw, sum(runs[1::2]))
        case "ellipse":
            x, y, across, down = numbers("cx", "cy", "rx", "ry")
            degrees = float(element.get("rotation", 0))
            return shapes.ellipse(name, (x, y), (across, down), degrees, size, where)
        case "box":
            x, y, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
            return shapes.box(x, y, right - x, bottom - y, size, where)
    return shapes.polygons(name, [], size)  # lines, points and the like have no area


def _draw_runs(runs: list[int], corner: Size, box: Size, size: Size) -> Region:
    """Runs of off and on in turn, row by row through `box`."""
    region = np.zeros(size, bool)
    window = region[corner[0] : corner[0] + box[0], corner[1] : corner[1] + box[1]]
    patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(box)
    window[:] = patch[: window.shape[0], : window.shape[1]]
    return region
