"""Synthetic street scenes, for the demo and the tests."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from foreseg.data.mask_files import encode, encode_mask
from foreseg.data.sample import Mask, RgbImage
from foreseg.runtime.outputs import Outputs

CLASSES = ("background", "house", "tree", "car", "balloon", "kite")
SIDE = 128

_OUTLINES = {  # corners, in tenths of the object's size
    "house": [(-4, 5), (-4, -1), (-5, -1), (0, -5), (5, -1), (4, -1), (4, 5)],
    "tree": [(-1, 5.5), (-1, 3), (-4.5, 3), (0, -6), (4.5, 3), (1, 3), (1, 5.5)],
    "car": [(-6, 3), (-6, 0), (-3.5, -0.5), (-2, -3), (2.5, -3), (6, 0), (6, 3)],
    "balloon": [(5 * np.cos(a), 5 * np.sin(a)) for a in np.linspace(0, 2 * np.pi, 24)],
    "kite": [(0, -5.5), (4.5, -1), (0, 6), (-4.5, -1)],
}
# Hue, and the angle of the stripes in multiples of pi. Neither tells all classes apart alone.
_TEXTURES = {
    "house": (0.04, 0.5),
    "tree": (0.33, 0.25),
    "car": (0.62, 0.0),
    "balloon": (0.9, 0.0),
    "kite": (0.14, 0.75),
}


def draw_scene(rng: np.random.Generator) -> tuple[RgbImage, Mask]:
    """Sky, ground and two to four striped objects."""
    y, x = np.mgrid[:SIDE, :SIDE] / SIDE
    ground = y > rng.uniform(0.4, 0.7) + rng.uniform(-0.2, 0.2) * x
    image = np.where(ground[..., None], _colour(0.2, 0.25, 0.55, rng), _colour(0.56, 0.2, 0.9, rng))
    mask = np.zeros((SIDE, SIDE), np.int16)
    for index in rng.choice(range(1, len(CLASSES)), rng.integers(2, 5)):
        size, centre = rng.uniform(0.3, 0.5), rng.uniform(0.15, 0.85, 2)
        corners = centre + np.array(_OUTLINES[CLASSES[index]]) * size / 10
        stencil = Image.new("1", (SIDE, SIDE))
        ImageDraw.Draw(stencil).polygon((corners * SIDE).ravel().tolist(), fill=1)
        inside = np.asarray(stencil)
        hue, angle = _TEXTURES[CLASSES[index]]
        along = x * np.cos(np.pi * angle) + y * np.sin(np.pi * angle)
        stripes = 1 + 0.12 * np.sin(rng.uniform(90, 130) * along)
        image[inside] = stripes[inside, None] * _colour(hue, 0.7, 0.75, rng)
        mask[inside] = index
    return (255 * (image + rng.normal(0, 0.02, image.shape)).clip(0, 1)).astype(np.uint8), mask


def write_scenes(folder: Path, train: int, val: int, seed: int = 0) -> None:
    """Write a fully labelled data set in the plain layout."""
    rng = np.random.default_rng(seed)
    write = Outputs().write
    write(folder / "classes.txt", "\n".join([*CLASSES, ""]).encode())
    for split, count in ("train", train), ("val", val):
        for number in range(count):
            image, mask = draw_scene(rng)
            name = f"{split}/{split}{number:04}.png"
            png = encode(Image.fromarray(image), "PNG", compress_level=1)
            write(folder / "images" / name, png)
            write(folder / "masks" / name, encode_mask(mask, len(CLASSES)))


def _colour(hue: float, saturation: float, value: float, rng: np.random.Generator) -> np.ndarray:
    hue, saturation, value = (hue, saturation, value) + rng.uniform(-1, 1, 3) * (0.05, 0.12, 0.1)
    return np.array(colorsys.hsv_to_rgb(hue % 1, saturation, value))
