"""Masks as something to look at, and as files."""

import colorsys
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foreseg.data.sample import BACKGROUND, IGNORE, Mask, Picture

_GOLDEN_TURN = 0.6180339887
_SHADES = ((0.85, 1.0), (0.5, 0.95), (0.95, 0.7))  # saturation and value


def palette(count: int) -> NDArray[np.uint8]:
    """A colour for each class id, (count, 3), black for background. `count` changes none."""
    colours = np.zeros((count, 3))
    for index in range(count - 1):
        colours[index + 1] = colorsys.hsv_to_rgb(index * _GOLDEN_TURN % 1, *_SHADES[index // 5 % 3])
    return np.rint(colours * 255).astype(np.uint8)


def overlay(image: Picture, mask: Mask) -> Picture:
    """`image` with each class tinted and outlined in its colour, and ignored pixels hatched."""
    drawn = np.empty_like(image)
    count = 8 * max(1, 2**17 // mask.shape[1])  # whole periods of the hatching
    for top in range(0, len(mask), count):
        start, end = max(0, top - 8), top + count  # an outline needs the rows around
        band = _overlay(image[start : end + 1], mask[start : end + 1])
        drawn[top:end] = band[top - start : end - start]
    return drawn


def _overlay(image: Picture, mask: Mask) -> Picture:
    colours = palette(max(int(mask.max()), BACKGROUND) + 1).take(mask.clip(BACKGROUND), 0)
    rows, columns = np.ogrid[: mask.shape[0], : mask.shape[1]]
    if (ignored := mask == IGNORE).any():
        colours[ignored & ((rows + columns) % 8 < 4)] = 255
    around = np.pad(mask, 1, mode="edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    outline = (mask > BACKGROUND) & np.logical_or.reduce([mask != other for other in neighbours])
    tinted = np.where((mask == BACKGROUND)[..., None], image, image // 2 + colours // 2)
    return np.where(outline[..., None], colours, tinted)


def encode_mask(mask: Mask, class_count: int, **options: Any) -> bytes:
    """A PNG of class ids: with a palette for up to 255 classes, and 16-bit for more.

    `IGNORE` is stored as the largest value, 255 or 65535.
    """
    if class_count <= 255:
        image = Image.fromarray(mask.astype(np.uint8))
        image.putpalette(palette(255).tobytes() + b"\xff\xff\xff")
    else:
        image = Image.fromarray(mask.astype(np.uint16))
    return encode(image, "PNG", **options)


def encode(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
