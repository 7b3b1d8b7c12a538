"""Inference over many images: decode on threads, batch by shape, post-process on threads."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foreseg.data.resizing import Size, resize_image
from foreseg.data.sample import Mask, RgbImage
from foreseg.engine.tiling import (
    InferencePlan,
    InferenceScale,
    LogitRows,
    blend_tiles,
    upsample_rows,
)
from foreseg.losses.upsampling import best_class, upsampled_labels
from foreseg.networks.base import FrozenCopy, Network
from foreseg.runtime import distributed
from foreseg.runtime.console import log
from foreseg.runtime.grouping import grouped
from foreseg.runtime.hardware import Hardware, is_out_of_memory
from foreseg.runtime.threads import map_ahead

T = TypeVar("T")
R = TypeVar("R")

GROUP = 32
"""Images among which batches are formed. Ranks take whole groups, so the batches, and with them
the last bit of every logit, do not depend on how many ranks there are."""
LARGE_IMAGE, MANY_CELLS = 2**23, 2**17
"""Above these pixels, or cells of logits, upsampling by rows is faster than by matrices."""
MANY_LOGITS = 2**23
"""More logits than this are reduced to a mask at once, not queued."""
CPU_BATCH, GPU_BATCH = 2**19, 2**23
"""The most pixels in a batch."""
GPU_BYTES_PER_PIXEL = 4096
"""A card's memory for each pixel of a batch. A SegFormer-B2 needs about half of it."""
AS_TRAINED = InferenceScale()


class Prediction(NamedTuple):
    mask: Mask
    confidence: NDArray[np.uint8] | None
    """The probability of each pixel's class, in 255ths, if it was asked for."""


class PixelBudget:
    """Lets threads work on many small images at once, and on only a few large ones."""

    def __init__(self, pixels: int) -> None:
        self.pixels, self._free, self._changed = pixels, pixels, threading.Condition()

    @contextmanager
    def taken(self, size: Size) -> Iterator[None]:
        needed = min(math.prod(size), self.pixels)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= needed)
            self._free -= needed
        try:
            yield
        finally:
            with self._changed:
                self._free += needed
                self._changed.notify_all()


def shard_groups(items: Sequence[T]) -> list[T]:
    """This rank's share of `items`, in whole groups."""
    starts = distributed.shard(range(0, len(items), GROUP))
    return [item for start in starts for item in items[start : start + GROUP]]


class Predictor:
    """Runs images at the network's input size, and gives masks at their original size.

    Batches are sized by the card's memory, and halved whenever they still do not fit.
    """

    def __init__(self, network: Network, hardware: Hardware) -> None:
        with hardware.in_use():
            self.frozen, self.hardware = FrozenCopy(network, hardware), hardware
        self._batch_pixels = CPU_BATCH
        if hardware.is_gpu:  # not by what is free, on which the last bit of a logit would depend
            self._batch_pixels = min(GPU_BATCH, hardware.gpu_bytes // GPU_BYTES_PER_PIXEL)
        self.pixel_budget = PixelBudget(2**26)
        # On a GPU threads gain nothing by upsampling at once, and each would hold its own band.
        self._upsampling_lock = threading.Lock() if hardware.is_gpu else nullcontext()

    def plan(self, size: Size, scale: InferenceScale = AS_TRAINED) -> InferencePlan:
        return scale.plan(self.frozen.network.input_size, size)

    def one(
        self, image: RgbImage, scale: InferenceScale = AS_TRAINED, confidence: bool = False
    ) -> Prediction:
        plan = self.plan((image.shape[0], image.shape[1]), scale)
        image = resize_image(image, plan.resized)
        if plan.is_whole:
            return self.decide(next(self._logits([image])), plan.size, confidence)
        return self._tiled(image, plan, confidence)

    def map(
        self,
        items: Sequence[T],
        read: Callable[[T], RgbImage],
        finish: Callable[[T, Mask], R],
        scale: InferenceScale = AS_TRAINED,
    ) -> Iterator[R]:
        """`finish(item, prediction of read(item))` for this rank's share of `items`, in order."""
        return self.each(shard_groups(items), read, lambda item, p: finish(item, p.mask), scale)

    def each(
        self,
        items: Sequence[T],
        read: Callable[[T], RgbImage | None],
        finish: Callable[[T, Prediction], R],
        scale: InferenceScale = AS_TRAINED,
        confidence: bool = False,
    ) -> Iterator[R]:
        """Like `map`, for all `items`. An item is skipped if `read` gives `None`."""

        def prepare(item: T) -> tuple[T, InferencePlan, RgbImage | None] | None:
            if (image := read(item)) is None:
                return None
            plan = self.plan((image.shape[0], image.shape[1]), scale)
            # An image that needs tiling is too large to queue, so it is read again later.
            return item, plan, resize_image(image, plan.resized) if plan.is_whole else None

        def jobs() -> Iterator[tuple[T, Size, Tensor | Prediction]]:
            prepared = filter(None, map_ahead(prepare, items, ahead=GROUP))
            while group := list(islice(prepared, GROUP)):
                results = self._in_batches([resized for _, _, resized in group])
                for (item, plan, _), logits in zip(group, results, strict=True):
                    if logits is None:
                        if (image := read(item)) is not None:
                            yield item, plan.size, self.one(image, scale, confidence)
                    elif logits.numel() > MANY_LOGITS:
                        yield item, plan.size, self.decide(logits, plan.size, confidence)
                    else:
                        yield item, plan.size, logits

        def complete(job: tuple[T, Size, Tensor | Prediction]) -> R:
            item, size, result = job
            with self.pixel_budget.taken(size):
                if isinstance(result, Tensor):
                    result = self.decide(result, size, confidence)
                return finish(item, result)

        return map_ahead(complete, jobs())

    def decide(self, logits: Tensor, size: Size, confidence: bool = False) -> Prediction:
        """From one image's (outputs, h, w) `logits` to its prediction at `size`."""
        with self._upsampling_lock, self.hardware.in_use():
            if math.prod(size) > LARGE_IMAGE or logits[0].numel() > MANY_CELLS:
                return self._decide_by_rows(LogitRows.of(logits), size, confidence)
            at_size = partial(upsampled_labels, logits=logits[None], size=size)
            mask = at_size(self._labels)[0].cpu().numpy()
            probs = at_size(self._confidence)[0].byte().cpu().numpy() if confidence else None
            return Prediction(mask, probs)

    def _tiled(
        self, image: RgbImage, plan: InferencePlan, confidence: bool, outputs: slice = slice(None)
    ) -> Prediction:
        def run(tiles: Iterable[RgbImage]) -> Iterator[Tensor]:
            return (logits[outputs] for logits in self._logits(tiles))

        with self.hardware.in_use():
            return self._decide_by_rows(blend_tiles(run, image, plan.window), plan.size, confidence)

    def _decide_by_rows(self, logits: LogitRows, size: Size, confidence: bool) -> Prediction:
        mask = torch.empty(size, dtype=torch.int16, device=self.hardware.device)
        probs = torch.empty_like(mask, dtype=torch.uint8) if confidence else None
        for rows, band in upsample_rows(logits, size):
            mask[rows] = self._labels(band)[0]
            if probs is not None:
                probs[rows] = self._confidence(band)[0]
        return Prediction(mask.cpu().numpy(), None if probs is None else probs.cpu().numpy())

    def _labels(self, band: Tensor) -> Tensor:
        return best_class(self.frozen.network.class_scores(band))

    def _confidence(self, band: Tensor) -> Tensor:
        return self.frozen.network.probabilities(band).amax(1).mul_(255).round_()

    def _in_batches(self, images: list[RgbImage | None]) -> Iterator[Tensor | None]:
        """The logits of each image in turn. A batch is run when its first image is due."""
        by_shape = grouped((image for image in images if image is not None), np.shape)
        logits = {shape: self._logits(alike) for shape, alike in by_shape.items()}
        return (None if image is None else next(logits[image.shape]) for image in images)

    def _logits(self, images: Iterable[RgbImage]) -> Iterator[Tensor]:
        """The (outputs, h, w) logits of each of `images`, which have one shape."""
        source, waiting = iter(images), list[RgbImage]()
        while waiting := waiting or list(islice(source, 1)):
            waiting += islice(source, max(0, self._batch_size(waiting[0].shape) - len(waiting)))
            ready = deque(self._run_what_fits(waiting))
            del waiting[: len(ready)]
            while ready:  # a batch is freed with its last image
                yield ready.popleft()

    def _run_what_fits(self, images: list[RgbImage]) -> Tensor:
        """The logits of the first few `images`."""
        shape = images[0].shape
        with self.hardware.in_use():
            while True:
                batch = torch.from_numpy(np.stack(images[: self._batch_size(shape)]))
                try:
                    return self._run(batch.to(self.hardware.device).permute(0, 3, 1, 2))
                except (RuntimeError, MemoryError) as error:
                    if len(batch) == 1 or not is_out_of_memory(error):
                        raise
                log.info(f"A batch of {len(batch)} images did not fit in memory, and is halved.")
                self._batch_pixels = len(batch) // 2 * shape[0] * shape[1]

    def _batch_size(self, shape: tuple[int, ...]) -> int:
        return max(1, self._batch_pixels // (shape[0] * shape[1]))

    def _run(self, batch: Tensor) -> Tensor:
        return self.frozen(batch).logits
