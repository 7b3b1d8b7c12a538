"""A model's features on a grid of cells, and the cells that it predicts as background."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import tee
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from foreseg.data import BACKGROUND, RgbImage, Sample
from foreseg.data.conversion import Conversion
from foreseg.data.raster import Valid
from foreseg.data.resizing import Size, resize_image, resize_map, scaled
from foreseg.data.unlabelled import unlabelled_sample
from foreseg.engine.tiling import MAX_INPUT
from foreseg.losses.upsampling import best_class
from foreseg.methods.parts.ridge.features import encode_all
from foreseg.networks.base import CellMaps, Network, cell_grid
from foreseg.runtime.hardware import Hardware


class DecodedImage(NamedTuple):
    name: str
    digest: str
    pixels: RgbImage
    conversion: Conversion | None = None
    """As in `Sample`."""
    valid: Valid | None = None


class CellFeatures(NamedTuple):
    """An image as a grid of cells, on the CPU."""

    name: str
    digest: str
    features: Tensor
    """(rows, columns, channels), each of unit length."""
    background: Tensor
    """(rows, columns): whether the model predicts background in most of the cell."""


@torch.no_grad()
def cell_features(
    images: Iterable[DecodedImage], network: Network, hardware: Hardware
) -> Iterator[CellFeatures]:
    """Images are run one at a time, so that their features do not depend on the batch."""
    images, to_run = tee(images)
    for image, (maps, logits) in zip(images, _cell_maps(to_run, network, hardware), strict=True):
        grid = cell_grid(maps[-1], image.pixels.shape[:2])
        pooled = [F.normalize(F.adaptive_avg_pool2d(part.float(), grid)) for part in maps]
        features = F.normalize(torch.cat(pooled, 1))[0].permute(1, 2, 0)
        predicted = (best_class(network.class_scores(logits)) == BACKGROUND).float()
        background = F.adaptive_avg_pool2d(predicted, grid)[0] > 0.5
        if image.valid is not None:
            background &= torch.tensor(resize_map(image.valid, grid), device=background.device)
        yield CellFeatures(image.name, image.digest, features.cpu(), background.cpu())


def _cell_maps(
    images: Iterable[DecodedImage], network: Network, hardware: Hardware
) -> Iterator[CellMaps]:
    if network.frozen_features:  # through the feature cache, which `add` then finds filled
        for item in encode_all(cast(Any, network), map(_unlabelled, images), hardware):
            yield network.from_features(item.features, item.image)
        return
    for image in images:
        resized = resize_image(image.pixels, _input_size(network, *image.pixels.shape[:2]))
        batch = torch.tensor(resized, device=hardware.device).permute(2, 0, 1)[None]
        yield network.cell_maps(batch)


def _input_size(network: Network, height: int, width: int) -> Size:
    """The network's input size. An image that would need tiling is downscaled instead."""
    size = network.input_size(height, width)
    if (excess := math.prod(size) / MAX_INPUT) <= 1:
        return size
    return network.input_size(*scaled((height, width), excess**-0.5))


def _unlabelled(image: DecodedImage) -> Sample:
    sample = unlabelled_sample(image.name, lambda: image.pixels, (1, 1), image.digest)
    return replace(sample, conversion=image.conversion)  # its mask is not used
