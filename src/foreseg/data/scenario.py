"""Class-incremental scenarios: each step's classes and images, and the masking of other labels."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from foreseg.data.names import find_name, match_names
from foreseg.data.sample import BACKGROUND, IGNORE, Mask, Sample, Split
from foreseg.errors import ForesegError
from foreseg.runtime.cache import digest

Names = str | Sequence[str]
"""Several names, as a sequence or in one string with commas between them, outside brackets."""

VOC_ORDERS = {
    "a": "1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20",
    "b": "12,9,20,7,15,8,14,16,5,19,4,1,13,2,11,17,3,6,18,10",
    "c": "13,19,15,17,9,8,5,20,4,3,10,11,18,16,7,12,14,6,1,2",
    "d": "15,3,2,12,14,18,20,16,11,1,19,8,10,7,17,6,5,13,9,4",
    "e": "7,5,3,9,13,12,14,19,10,2,1,4,16,8,17,15,18,6,11,20",
}
"""The class orders that PLOP and SSUL report on VOC 15-1."""


@dataclass(frozen=True)
class Scenario:
    """Which of a data set's classes each step labels."""

    steps: tuple[tuple[int, ...], ...]
    disjoint: bool = False

    @classmethod
    def of(cls, setup: str, order: Sequence[int], *, disjoint: bool = False) -> "Scenario":
        """Setup "a-b": the first `a` classes of `order`, then `b` more at each step."""
        if not (numbers := re.fullmatch(r"([1-9]\d*)-([1-9]\d*)", setup)):
            raise ForesegError(f"Write the setup as two numbers, such as 15-1, not as {setup!r}.")
        first, later = map(int, numbers.groups())
        if first >= len(order) or (len(order) - first) % later:
            raise ForesegError(
                f"The setup {setup} does not fit {len(order)} classes: {first} at first and then "
                f"steps of {later} must add up to {len(order)}, the background not counted."
            )
        added = (tuple(order[start : start + later]) for start in range(first, len(order), later))
        return cls((tuple(order[:first]), *added), disjoint)

    def seen(self, step: int) -> set[int]:
        """The classes of all steps up to and including `step`."""
        return set().union(*self.steps[: step + 1])

    def trains_on(self, step: int, samples: Sequence[Sample]) -> tuple[Sample, ...]:
        """The images with a class of `step`; if disjoint, those among them with no later class."""
        chosen, seen = with_classes(self.steps[step], samples), self.seen(step)
        return tuple(s for s in chosen if not self.disjoint or s.present <= seen)


def with_classes(classes: Collection[int], samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """The images with at least one pixel of any of `classes`."""
    return tuple(sample for sample in samples if not sample.present.isdisjoint(classes))


def samples_digest(samples: Sequence[Sample]) -> str:
    """A digest of the samples' images and labels."""
    return digest(*((sample.pixels_digest, sample.mask_digest) for sample in samples))


def overlap(some: Sequence[Sample], others: Sequence[Sample]) -> bool:
    """Whether most images of `others` are also in `some`, as when data is too small to split."""
    seen = {sample.image_digest for sample in some}
    return 2 * sum(sample.image_digest in seen for sample in others) > len(others)


def split_names(names: Names | None) -> list[str]:
    """`names` as a list of trimmed, non-empty strings."""
    parts = re.split(r",(?![^\[]*\])", names) if isinstance(names, str) else map(str, names or ())
    return [part.strip() for part in parts if part.strip()]


def find_classes(names: Names, split: Split) -> list[int]:
    """The indices in `split` of the foreground classes that `names` names."""
    indices: list[int] = []
    for name in split_names(names):
        if (index := find_name(name, split.classes, f"class of {split.source}:")) in indices:
            raise ForesegError(f"The class {name!r} is listed twice.")
        indices.append(index)
    if not set(indices) - {BACKGROUND}:
        raise ForesegError("Name at least one class besides the background.")
    return [index for index in indices if index != BACKGROUND]


def present_classes(split: Split) -> set[int]:
    """The foreground classes that have a pixel in some sample."""
    return set().union(*(sample.present for sample in split.samples))


def labelled_classes(classes: Names, split: Split) -> list[int]:
    """`find_classes`, refusing any class that occurs in no sample."""
    indices, present = find_classes(classes, split), present_classes(split)
    if absent := [split.classes[index] for index in indices if index not in present]:
        raise ForesegError(
            f"No training image of {split.source} has a pixel of {', '.join(absent)}."
        )
    return indices


def class_order(order: Names | None, split: Split) -> list[int]:
    """Every foreground class once, from names or ids. By default, as the data has them."""
    foreground = range(1, len(split.classes))
    if order is None:
        return list(foreground)
    by_id = {str(i): split.classes[i] for i in foreground if str(i) not in split.classes}
    indices = find_classes([by_id.get(name, name) for name in split_names(order)], split)
    if missing := [split.classes[index] for index in foreground if index not in indices]:
        raise ForesegError(f"The order leaves out {', '.join(missing)}.")
    return indices


def class_ids(split: Split, classes: Sequence[str]) -> dict[int, int]:
    """For each class that `split` shares with `classes`, its index there, matched by name."""
    return match_names(split.classes, classes)


def relabel(split: Split, ids: dict[int, int]) -> tuple[Sample, ...]:
    """The samples with the classes in `ids` renumbered, and all others set to background."""
    table = np.array([*(ids.get(i, BACKGROUND) for i in range(len(split.classes))), IGNORE], "i2")
    salt = digest(table.tobytes())
    return tuple(
        replace(
            sample,
            read_mask=partial(_relabelled, sample, table),
            present=frozenset(ids[index] for index in sample.present if index in ids),
            mask_digest=digest(sample.mask_digest, salt),
        )
        for sample in split.samples
    )


def _relabelled(sample: Sample, table: Mask) -> Mask:
    return table[sample.read_mask()]  # IGNORE, being -1, takes the last entry
