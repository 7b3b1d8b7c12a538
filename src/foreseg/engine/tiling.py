"""Sliding-window inference: overlapping tiles, blended and upsampled one row at a time.

Tiles are blended as logits, at the logits' own resolution, and only one row of tiles is held.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foreseg.data.limits import MAX_PIXELS
from foreseg.data.resizing import Size, scaled
from foreseg.data.sample import RgbImage
from foreseg.errors import ForesegError
from foreseg.losses.upsampling import CPU_BAND, GPU_BAND

MAX_INPUT = 2**22
"""The most pixels of one image that a network is given at once."""
WINDOW = 896
"""The tile side for a larger image. Patches of 14 and strides up to 128 divide it."""
OVERLAP = 0.25
MAX_STRIP = 2**28
"""The most logits in a row of tiles. With more, as with hundreds of classes, tiles are pooled."""


class InferencePlan(NamedTuple):
    """An image of `size` is resized to `resized`, and run in tiles of `window`."""

    size: Size
    resized: Size
    window: Size

    @property
    def is_whole(self) -> bool:
        return self.resized == self.window


@dataclass(frozen=True)
class InferenceScale:
    """The scale at which images are run. By default a whole image gets the network's input size."""

    tile: Size | None = None
    """A part of this size, not the whole image, gets the network's input size."""
    scale: float = 1.0
    """A further factor on the image's size."""

    @classmethod
    def of(cls, tile: int | str | None, scale: float) -> Self:
        if not 0 < scale <= 64:
            raise ForesegError(f"scale is a factor above 0 and up to 64, such as 2, not {scale}.")
        if tile is None:
            return cls(None, scale)
        match = re.fullmatch(r"([1-9]\d{0,5})(?:[xX×]([1-9]\d{0,5}))?", str(tile).replace(" ", ""))
        if not match:
            raise ForesegError(f"tile is a size in pixels, such as 512 or 480x360, not {tile!r}.")
        return cls((int(match[2] or match[1]), int(match[1])), scale)

    def plan(self, input_size: Callable[[int, int], Size], size: Size) -> InferencePlan:
        unit = self.tile or size
        height, width = (
            max(1, round(side * run / part * self.scale))
            for side, run, part in zip(size, input_size(*unit), unit, strict=True)
        )
        if height * width > MAX_PIXELS:
            raise ForesegError(
                f"A {size[1]}×{size[0]} image would be run at {width}×{height}, over the limit of "
                f"{MAX_PIXELS // 10**6} megapixels. Give a larger --tile or a smaller --scale."
            )
        window = input_size(*scaled(unit, min(1, self.scale)))
        if math.prod(window) > MAX_INPUT:
            window = min(window[0], WINDOW), min(window[1], WINDOW)
        return InferencePlan(size, (height, width), window)


class LogitRows(NamedTuple):
    """A map of logits, as (outputs, w) rows from the top. Reading a row invalidates the last."""

    rows: Iterable[Tensor]
    cells: Size
    extent: tuple[float, float]
    """How many cells the image covers. Tiles may reach past it."""

    @classmethod
    def of(cls, logits: Tensor) -> Self:
        _, height, width = logits.shape
        return cls(logits.unbind(1), (height, width), (height, width))


def blend_tiles(
    run: Callable[[Iterable[RgbImage]], Iterator[Tensor]], image: RgbImage, window: Size
) -> LogitRows:
    """The logits of `image`, from the (outputs, h, w) logits that `run` gives for each tile."""
    first = next(run([_crop(image, (0, 0), window)]))
    outputs, height, width = first.shape
    strip = outputs * height * width * image.shape[1] / window[1]
    tile = scaled((height, width), 1 / math.ceil(math.sqrt(strip / MAX_STRIP)))
    down, across = (_Axis(*sides) for sides in zip(image.shape, window, tile, strict=False))

    def rows() -> Iterator[Tensor]:
        _, *corners = product(down.pixels, across.pixels)
        tiles = (
            F.adaptive_avg_pool2d(logits, tile) if tile != (height, width) else logits
            for logits in chain([first], run(_crop(image, corner, window) for corner in corners))
        )
        strip = first.new_zeros(tile[0], outputs, across.cells)
        ends = [*down.starts[1:], down.cells]
        for top, end, above in zip(down.starts, ends, down.weights(first), strict=True):
            for left, beside in zip(across.starts, across.weights(first), strict=True):
                part = strip[..., left : left + tile[1]]
                part.addcmul_(next(tiles).transpose(0, 1), torch.outer(above, beside)[:, None])
            yield from strip[: end - top]
            shared = strip[end - top :].clone()
            strip.zero_()[: len(shared)] = shared

    return LogitRows(rows(), (down.cells, across.cells), (down.extent, across.extent))


class _Axis:
    """Where the tiles lie along one side. Each starts on a cell, so their logits line up."""

    def __init__(self, pixels: int, window: int, tile: int) -> None:
        self.tile, self.extent = tile, pixels * tile / window
        self.cells = max(tile, math.ceil(self.extent))
        count = 1 + math.ceil((self.cells - tile) / (tile * (1 - OVERLAP)))
        self.starts = [round(start) for start in np.linspace(0, self.cells - tile, count)]
        self.pixels = [min(round(start * window / tile), pixels - 1) for start in self.starts]

    def weights(self, like: Tensor) -> list[Tensor]:
        """Each tile's blending weights, which fall towards its edges and sum to 1 over tiles."""
        centres = torch.arange(self.tile).to(like) + 0.5
        ramp, total = torch.minimum(centres, self.tile - centres), like.new_zeros(self.cells)
        for start in self.starts:
            total[start : start + self.tile] += ramp
        return [ramp / total[start : start + self.tile] for start in self.starts]


def _crop(image: RgbImage, corner: Size, window: Size) -> RgbImage:
    """Where the window reaches past the image, the image is mirrored."""
    part = image[corner[0] : corner[0] + window[0], corner[1] : corner[1] + window[1]]
    missing = (0, window[0] - part.shape[0]), (0, window[1] - part.shape[1]), (0, 0)
    return np.pad(part, missing, mode="symmetric")


def upsample_rows(logits: LogitRows, size: Size) -> Iterator[tuple[slice, Tensor]]:
    """Bilinear upsampling to `size`, in bands: their rows, and (1, outputs, rows, width) logits.

    `losses.upsampling` needs the whole map at once, and its matrix products cost cells × pixels.
    This form reads a stream of rows, and costs pixels alone, but has no gradient.
    """
    down, across = (
        ((torch.arange(side, dtype=torch.float64) + 0.5) * extent / side - 0.5).clamp(0, cells - 1)
        for side, extent, cells in zip(size, logits.extent, logits.cells, strict=True)
    )
    ends = torch.searchsorted(down, torch.arange(logits.cells[0]), right=True).tolist()
    for index, row in enumerate(logits.rows):
        if index == 0:
            sides = across.floor().long().to(row.device), across.ceil().long().to(row.device)
            beside, down = across.frac().to(row), down.to(row.device)
            count = max(1, (GPU_BAND if row.is_cuda else CPU_BAND) // (len(row) * size[1]))
            above, start = row.new_zeros(()), 0
        left, right = (row.gather(1, side.expand(len(row), -1)) for side in sides)
        below = left.lerp_(right, beside)[:, None]
        for top in range(start, ends[index], count):
            band = slice(top, min(top + count, ends[index]))
            yield band, torch.lerp(above, below, (down[band, None] - index + 1).to(row))[None]
        above, start = below, ends[index]
