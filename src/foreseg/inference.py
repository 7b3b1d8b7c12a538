"""Running a network over many images: read on threads, batch by shape, finish on threads."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from foreseg import ranks
from foreseg.data.sample import Mask, Picture
from foreseg.enlarging import best_class, enlarged_labels
from foreseg.hardware import Hardware
from foreseg.networks.base import Frozen, Network
from foreseg.resizing import Size, resize_image
from foreseg.threads import map_ahead

T = TypeVar("T")
R = TypeVar("R")

GROUP = 32
"""Images among which batches are formed. Ranks take whole groups, so the batches, and with them
the last bit of every logit, do not depend on how many ranks there are."""


class Predictor:
    """Runs images at the size that the network asks for, and gives labels at their own."""

    def __init__(self, network: Network, hardware: Hardware) -> None:
        self.frozen, self.hardware = Frozen(network, hardware), hardware
        # On a GPU threads gain nothing by enlarging at once, and each would hold its own band.
        self._turn = threading.Lock() if hardware.is_gpu else nullcontext()

    def predict(self, image: Picture) -> Mask:
        small, size = self._shrink(image)
        return self._labels(self._logits([small])[0], size)

    def map(
        self,
        items: Sequence[T],
        read: Callable[[T], Picture],
        finish: Callable[[T, Mask], R],
    ) -> Iterator[R]:
        """`finish(item, prediction of read(item))` for this rank's share of `items`, in order."""
        starts = ranks.my_share(range(0, len(items), GROUP))
        mine = [item for start in starts for item in items[start : start + GROUP]]
        shrunk = map_ahead(lambda item: self._shrink(read(item)), mine, ahead=GROUP)

        def complete(job: tuple[T, tuple[Tensor, Size]]) -> R:
            return finish(job[0], self._labels(*job[1]))

        jobs = zip(mine, self._in_batches(shrunk), strict=True)
        return map_ahead(complete, jobs)

    def _in_batches(self, shrunk: Iterator[tuple[Picture, Size]]) -> Iterator[tuple[Tensor, Size]]:
        while group := list(islice(shrunk, GROUP)):
            by_shape = defaultdict(list)
            for place, (small, _) in enumerate(group):
                by_shape[small.shape].append(place)
            logits: dict[int, Tensor] = {}
            for (height, width, _), places in by_shape.items():
                size = max(1, (2**23 if self.hardware.is_gpu else 2**19) // (height * width))
                for batch in (places[i : i + size] for i in range(0, len(places), size)):
                    logits.update(
                        zip(batch, self._logits([group[p][0] for p in batch]), strict=True)
                    )
            yield from ((logits[place], size) for place, (_, size) in enumerate(group))

    def _shrink(self, image: Picture) -> tuple[Picture, Size]:
        height, width, _ = image.shape
        return resize_image(image, self.frozen.network.input_size(height, width)), (height, width)

    def _logits(self, images: list[Picture]) -> Tensor:
        batch = torch.from_numpy(np.stack(images)).to(self.hardware.device)
        return self.frozen(batch.permute(0, 3, 1, 2)).logits

    def _labels(self, logits: Tensor, size: Size) -> Mask:
        def decide(band: Tensor) -> Tensor:
            return best_class(self.frozen.network.class_scores(band))

        with self._turn:
            return enlarged_labels(decide, logits[None], size)[0].cpu().numpy()
