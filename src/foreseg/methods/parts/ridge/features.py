"""A frozen backbone's features of each image, computed once and then read from a bounded cache."""

from collections.abc import Collection, Iterable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from safetensors.torch import load, save
from torch import Tensor

from foreseg.data import Sample
from foreseg.data.resizing import resize_image
from foreseg.networks.frozen_vit import FrozenViT
from foreseg.runtime.cache import Cache, digest
from foreseg.runtime.hardware import Hardware
from foreseg.runtime.tensor_files import checksum
from foreseg.runtime.threads import map_ahead

CACHE = Cache("features", max_bytes=8 * 2**30)
_TRIM_EVERY = 64


class Encoded(NamedTuple):
    image: Tensor
    """(1, 3, height, width), at the network's input size."""
    features: Tensor
    """(1, width, rows, columns)."""


def encode_all(
    network: FrozenViT, samples: Iterable[Sample], hardware: Hardware
) -> Iterator[Encoded]:
    """`encode_each`, and then a trim of the cache, which takes a look at every entry."""
    yield from encode_each(network, samples, hardware)
    CACHE.trim()


def encode_each(
    network: FrozenViT, samples: Iterable[Sample], hardware: Hardware
) -> Iterator[Encoded]:
    """Images go through one at a time, so that their features never depend on their company."""
    weights = checksum(network.backbone.state_dict())

    def read(sample: Sample) -> tuple[str, Tensor, Tensor | None]:
        key = _key(weights, network.patches, hardware.device.type, sample.pixels_digest)
        pixels = sample.read_image()
        size = network.input_size(*pixels.shape[:2])
        image = torch.tensor(resize_image(pixels, size)).permute(2, 0, 1)[None]
        stored = CACHE.get(key)
        return key, image, None if stored is None else load(stored)["features"]

    written = 0
    for key, image, features in map_ahead(read, samples):
        image = image.to(hardware.device)
        if features is None:
            features = network.encode(image).permute(0, 2, 3, 1)
            CACHE.put(key, save({"features": features.cpu().contiguous()}))
            if (written := written + 1) % _TRIM_EVERY == 0:
                CACHE.trim()
        yield Encoded(image, features.to(hardware.device).permute(0, 3, 1, 2))


def evict(network: FrozenViT, images: Collection[str]) -> None:
    """Delete the features of the `images`, given by digest, for every device and precision."""
    for dtype in torch.float32, torch.bfloat16:
        weights = checksum({k: v.to(dtype) for k, v in network.backbone.state_dict().items()})
        for device, image in product(("cpu", "cuda"), images):
            CACHE.delete(_key(weights, network.patches, device, image))


def _key(weights: str, patches: int, device: str, pixels: str) -> str:
    return digest(digest(weights, patches, device), pixels)
