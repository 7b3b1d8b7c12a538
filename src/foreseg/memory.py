"""The earlier images that a model keeps to replay, chosen as SSUL chooses them."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from foreseg import ranks
from foreseg.batches import Batches, at_stride
from foreseg.cache import digest
from foreseg.data.sample import BACKGROUND, Sample
from foreseg.networks.base import Frozen, Network
from foreseg.resizing import resize_image, resize_map, within

CONFIDENT = 0.7
"""The probability at which an unlabelled old class counts as being in an image."""


def renew(network: Network, batches: Batches) -> dict[str, Tensor]:
    """The memory after a step, drawn from the old memory and the step's own images."""
    step, settings = batches.step, batches.settings
    samples = list(step.all_samples)
    if not step.is_first:
        for theirs in ranks.gather(dict(_old_classes_seen(network, batches))):
            for index, seen in theirs.items():
                samples[index] = replace(samples[index], present=samples[index].present | seen)
    rng = np.random.default_rng([settings.seed, step.old_classes])
    chosen = choose([sample.present for sample in samples], settings.stored_images, rng)
    tensors = {}
    for number, sample in enumerate(samples[index] for index in chosen):
        image = sample.read_image()
        size = within(image.shape, settings.image_size)
        tensors[f"{number}.image"] = torch.tensor(resize_image(image, size))
        tensors[f"{number}.mask"] = torch.tensor(resize_map(sample.read_mask(), size))
        tensors[f"{number}.classes"] = torch.tensor(sorted(sample.present))
    return tensors


def choose(present: Sequence[Set[int]], size: int, rng: np.random.Generator) -> list[int]:
    """Go round the classes, each taking a random image that holds it, until `size` are taken."""
    order = rng.permutation(len(present)).tolist()
    classes = rng.permutation(sorted(set().union(*present))).tolist()
    queues = [iter([index for index in order if c in present[index]]) for c in classes]
    size = min(size, sum(map(bool, present)))
    chosen: dict[int, None] = {}
    for queue in cycle(queues):
        if len(chosen) == size:
            break
        if (index := next((index for index in queue if index not in chosen), None)) is not None:
            chosen[index] = None
    return list(chosen)


def as_samples(tensors: Mapping[str, Tensor]) -> tuple[Sample, ...]:
    def sample(number: int) -> Sample:
        image, mask, classes = (
            tensors[f"{number}.{part}"] for part in ("image", "mask", "classes")
        )
        digests = (digest(tuple(part.shape), part.numpy().tobytes()) for part in (image, mask))
        return Sample(
            f"memory {number}", image.numpy, mask.numpy, frozenset(classes.tolist()), *digests
        )

    return tuple(map(sample, range(len(tensors) // 3)))


def _old_classes_seen(network: Network, batches: Batches) -> Iterator[tuple[int, set[int]]]:
    """For this rank's share of the step's images, the old classes found in their background."""
    step = batches.step
    frozen = Frozen(network, step.hardware)
    for batch in batches.whole(ranks.my_share(range(len(step.samples)))):
        probability, classes = network.probabilities(frozen(batch.images).logits).max(1)
        unlabelled = (
            at_stride(batch.labels, batch.labels.shape[1] // classes.shape[1]) == BACKGROUND
        )
        counted = unlabelled & (probability >= CONFIDENT) & (classes < step.old_classes)
        for index, found in zip(batch.index.tolist(), classes * counted, strict=True):
            yield index, set(found.unique().tolist()) - {BACKGROUND}
