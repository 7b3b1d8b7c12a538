"""Exemplars: training images that a model keeps for replay, selected as in SSUL."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foreseg.data.sample import BACKGROUND, Sample
from foreseg.engine.batches import Batches, read_shrunk
from foreseg.networks.base import FrozenCopy, Network
from foreseg.runtime import distributed
from foreseg.runtime.cache import digest

CONFIDENT = 0.7
"""The probability at which an unlabelled old class counts as being in an image."""


def renew(network: Network, batches: Batches) -> dict[str, Tensor]:
    """The exemplars after a step, drawn from the old exemplars and the step's own images."""
    step, settings = batches.step, batches.settings
    samples = list(step.all_samples)
    if not step.is_first:
        for theirs in distributed.gather(dict(_old_classes_seen(network, batches))):
            for index, seen in theirs.items():
                samples[index] = replace(samples[index], present=samples[index].present | seen)
    rng = np.random.default_rng([settings.seed, step.old_classes])
    chosen = choose([sample.present for sample in samples], settings.stored_images, rng)
    tensors = {}
    for number, sample in enumerate(samples[index] for index in chosen):
        image, mask = map(torch.tensor, read_shrunk(sample, settings.image_size))
        tensors[f"{number}.image"], tensors[f"{number}.mask"] = image, mask
        tensors[f"{number}.classes"] = torch.tensor(sorted(sample.present))
    return tensors


def choose(present: Sequence[Set[int]], size: int, rng: np.random.Generator) -> list[int]:
    """Class-balanced sampling: `size` image indices, given the classes `present` in each."""
    order = rng.permutation(len(present)).tolist()
    classes = rng.permutation(sorted(set().union(*present))).tolist()
    return [order[place] for place in take_turns([present[i] for i in order], classes, size)]


def take_turns(present: Sequence[Set[int]], classes: Sequence[int], count: int) -> list[int]:
    """Up to `count` indices, picked round-robin: each class takes the next image that has it."""
    queues = deque(iter([i for i, held in enumerate(present) if c in held]) for c in classes)
    chosen: dict[int, None] = {}
    while queues and len(chosen) < count:
        queue = queues.popleft()
        if (index := next((i for i in queue if i not in chosen), None)) is not None:
            chosen[index] = None
            queues.append(queue)
    return list(chosen)


def as_samples(tensors: Mapping[str, Tensor]) -> tuple[Sample, ...]:
    samples = []
    for number in range(len(tensors) // 3):
        image, mask = tensors[f"{number}.image"], tensors[f"{number}.mask"]
        present = frozenset(tensors[f"{number}.classes"].tolist())
        keys = [digest(tuple(part.shape), part.numpy().tobytes()) for part in (image, mask)]
        samples.append(
            Sample(f"memory {number}", image.numpy, mask.numpy, present, keys[0], keys[1])
        )
    return tuple(samples)


def _old_classes_seen(network: Network, batches: Batches) -> Iterator[tuple[int, set[int]]]:
    """For this rank's share of the step's images, the old classes found in their background."""
    step = batches.step
    frozen = FrozenCopy(network, step.hardware)
    for batch in batches.whole(distributed.shard(range(len(step.samples)))):
        probability, classes = network.probabilities(frozen(batch.images).logits).max(1)
        labels = F.interpolate(batch.labels[None].float(), classes.shape[1:], mode="nearest-exact")
        is_old = (probability >= CONFIDENT) & (classes < step.old_classes)
        counted = is_old & (labels[0] == BACKGROUND)
        for index, found in zip(batch.index.tolist(), classes * counted, strict=True):
            yield index, set(found.unique().tolist()) - {BACKGROUND}
