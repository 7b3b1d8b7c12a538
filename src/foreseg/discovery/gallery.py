"""The page that shows each cluster."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy import ndimage

from foreseg.data import RgbImage, read_image
from foreseg.data.conversion import Conversion
from foreseg.data.resizing import resize_image, within
from foreseg.discovery.folder import ClusterMap, Discovery, as_mask
from foreseg.drawing.pages import render_page
from foreseg.errors import ForesegError
from foreseg.runtime.console import track
from foreseg.runtime.threads import map_ahead

THUMBNAIL = 144
_OUTLINE = (255, 214, 10)


def gallery_page(
    folder: Path, discovery: Discovery, maps: Sequence[ClusterMap], conversion: Conversion
) -> bytes:
    shown = defaultdict(list)
    for cluster in discovery.clusters:
        for name in cluster.examples:
            shown[name].append(cluster.id)

    def thumbnails_of(image: ClusterMap) -> dict[tuple[int, str], RgbImage]:
        with suppress(ForesegError):  # an image deleted during the run loses only its thumbnails
            pixels = read_image(Path(discovery.images) / image.name, conversion)
            pixels = resize_image(pixels, within(pixels.shape, 4 * THUMBNAIL))
            return {(c, image.name): thumbnail(pixels, image.cells == c) for c in shown[image.name]}
        return {}

    drawn = map_ahead(thumbnails_of, (image for image in maps if image.name in shown))
    thumbnails = {key: t for some in track(drawn, "Drawing", len(shown)) for key, t in some.items()}
    model = _as_typed(discovery.model, "MODEL")
    command = shlex.join(["foreseg", "add", model, _as_typed(str(folder), "THIS_FOLDER")])
    return render_page(
        "discover.html",
        discovery=discovery,
        name=Path(discovery.images).name,
        images=len(maps),
        thumbnails=thumbnails,
        command=command,
    )


def _as_typed(path: str, placeholder: str) -> str:
    """`path` from the working folder, or `placeholder` if the page would show an absolute one."""
    if not Path(path).is_absolute():
        return path
    return (
        str(Path(path).relative_to(Path.cwd())) if Path.cwd() in Path(path).parents else placeholder
    )


def thumbnail(pixels: RgbImage, cells: np.ndarray) -> RgbImage:
    """A square crop around the largest component of `cells`, outlined, with the rest dimmed."""
    height, width, _ = pixels.shape
    inside = as_mask(cells.astype(np.uint8), (height, width)) > 0
    components, _ = ndimage.label(inside)
    largest = np.bincount(components[inside], minlength=1).argmax()
    box = ndimage.find_objects((components == largest).astype(np.uint8))[0]
    extent = max(span.stop - span.start for span in box)
    side = min(height, width, max(round(1.3 * extent), min(height, width) // 3, 1))
    top, left = (
        min(max((span.start + span.stop - side) // 2, 0), length - side)
        for span, length in zip(box, (height, width), strict=True)
    )
    window = np.s_[top : top + side, left : left + side]
    square = resize_image(pixels[window], (THUMBNAIL, THUMBNAIL))
    inside = resize_image(inside[window].astype(np.uint8) * 255, (THUMBNAIL, THUMBNAIL)) > 127
    square = np.where(inside[..., None], square, square - square // 3)
    square[ndimage.binary_dilation(inside) & ~inside] = _OUTLINE
    return square
