"""Segments from a foundation model: clusters of each image's DINOv2 patch features.

Unlike those of OWT-UCM, they are not connected, and tend to hold all the objects of one kind.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from foreseg.data.sample import Sample
from foreseg.methods.parts.ridge.features import encode_all
from foreseg.methods.parts.segments.clustering import kmeans
from foreseg.networks.base import FrozenCopy, resize_bilinear
from foreseg.networks.frozen_vit import DEPTHS, FrozenViT, FrozenViTSettings
from foreseg.runtime import distributed
from foreseg.runtime.console import track
from foreseg.runtime.hardware import Hardware


@torch.no_grad()
def semantic_segments(
    samples: Sequence[Sample], count: int, hardware: Hardware
) -> dict[str, NDArray[np.uint8]]:
    """Each sample's map of up to `count` segments, by `pixels_digest`. Ranks share the work."""
    with torch.random.fork_rng(devices=[]):  # it is the default method's, and shares its cache
        network = FrozenCopy(FrozenViT(FrozenViTSettings(), 1, "pretrained"), hardware).network
    mine = distributed.shard(samples)
    encoded = track(encode_all(network, mine, hardware), "DINOv2 segments", len(mine))
    found = {
        sample.pixels_digest: cluster_patches(features.chunk(len(DEPTHS), 1)[-1], count)
        for sample, (_, features) in zip(mine, encoded, strict=True)
    }
    return {key: ids for theirs in distributed.gather(found) for key, ids in theirs.items()}


def cluster_patches(features: Tensor, count: int) -> NDArray[np.uint8]:
    """Spherical k-means of (1, width, rows, columns) `features`: ids at twice that resolution."""
    units = F.normalize(features.float().cpu())
    points = units[0].flatten(1).T
    centres = kmeans(points, min(count, len(points)), seed=0, rounds=10)
    similarity = F.conv2d(units, centres[..., None, None])
    finer = resize_bilinear(similarity, [2 * side for side in units.shape[2:]])
    return finer[0].argmax(0).byte().numpy()
