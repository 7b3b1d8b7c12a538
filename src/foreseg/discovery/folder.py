"""The folder that `discover` writes. See docs/discovering.md for the format."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from foreseg.data import Mask
from foreseg.data.disk import existing, read_text
from foreseg.data.resizing import Size
from foreseg.errors import ForesegError, validation_faults
from foreseg.losses.upsampling import best_class, upsampled_labels
from foreseg.model.description import StepRecord
from foreseg.runtime.cache import digest
from foreseg.runtime.outputs import Outputs
from foreseg.runtime.tensor_files import (
    checksum,
    load_tensors,
    pack_json,
    tensor_file,
    unpack_json,
)

LISTING, MAPS, PAGE = "clusters.json", "maps.safetensors", "index.html"
MAX_CLUSTERS = 255
RERUN = "Run `foreseg discover` again."


class ClusterMap(NamedTuple):
    """One image's clusters."""

    name: str
    """The image's path inside the folder of images."""
    digest: str
    cells: NDArray[np.uint8]
    """A coarse grid of cluster ids, with 0 where the model predicts a class."""


class Cluster(BaseModel):
    id: int
    images: int
    size: float
    """Its mean share of an image, over all images."""
    coherence: float
    """The mean cosine similarity of its regions to their mean."""
    similar: list[int]
    examples: list[str]
    to_label: list[str]


class Discovery(BaseModel):
    """What `clusters.json` holds."""

    format_version: Literal[1] = 1
    images: str
    """The folder of images. A relative path starts at the folder of this file."""
    model: str
    model_mark: str
    """The `step_digest` of the model's last step."""
    classes: list[str]
    seed: int
    unreadable: list[str]
    maps_checksum: str = ""
    clusters: list[Cluster]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = existing(folder) / LISTING
        if not path.is_file():
            raise ForesegError(
                f"{folder} has no {LISTING}. --from-clusters takes the folder that "
                "`foreseg discover` wrote, in place of labelled data."
            )
        try:
            return cls.model_validate(json.loads(read_text(path)))
        except ValidationError as error:
            raise ForesegError(f"{path} is damaged: {validation_faults(error)} {RERUN}") from error
        except (ValueError, RecursionError) as error:
            raise ForesegError(f"{path} is not valid JSON: {error}. {RERUN}") from error

    def read_maps(self, folder: Path) -> list[ClusterMap]:
        tensors = load_tensors(folder / MAPS, RERUN)
        if checksum(tensors) != self.maps_checksum:
            raise ForesegError(f"{folder / MAPS} and {LISTING} are from different runs. {RERUN}")
        images, shapes = unpack_json(tensors["images"]), tensors["shapes"].numpy()
        grids = np.split(tensors["cells"].numpy(), shapes.prod(1).cumsum()[:-1])
        return [
            ClusterMap(name, content, cells.reshape(shape))
            for (name, content), cells, shape in zip(images, grids, shapes, strict=True)
        ]

    def write(self, folder: Path, maps: Sequence[ClusterMap], outputs: Outputs) -> None:
        tensors = {
            "images": pack_json([(found.name, found.digest) for found in maps]),
            "shapes": torch.tensor([found.cells.shape for found in maps]),
            "cells": torch.from_numpy(np.concatenate([found.cells.ravel() for found in maps])),
        }
        outputs.write(folder / MAPS, tensor_file(tensors), durable=True)
        values = self.model_dump() | {"maps_checksum": checksum(tensors)}
        outputs.write(folder / LISTING, json.dumps(values, indent=2).encode(), durable=True)


def discovered_images(folder: object) -> Iterator[Path]:
    """The files that the discovery in `folder` was made from, if `folder` is a path."""
    if isinstance(folder, str | os.PathLike):
        discovery = Discovery.read(path := Path(folder))
        yield from (path / discovery.images / found.name for found in discovery.read_maps(path))


def step_digest(step: StepRecord) -> str:
    """Identifies the model whose last step is `step`, even after its folder has moved."""
    return digest(step.recipe)


def as_mask(cells: NDArray[np.integer], size: Size) -> Mask:
    """Upsample a grid of labels to `size`: the argmax of their bilinear one-hot maps."""
    labels, indices = torch.tensor(cells).unique(return_inverse=True)
    one_hot = F.one_hot(indices).permute(2, 0, 1)[None].float()
    return labels.short().numpy()[upsampled_labels(best_class, one_hot, size)[0].numpy()]
