"""Counts what a step did to each class, over the images of its trials."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from foreseg.data import BACKGROUND, IGNORE, Mask, RgbImage
from foreseg.data.resizing import resize_image, resize_map, within
from foreseg.drawing.overlays import overlay
from foreseg.engine.metrics import count_pixels
from foreseg.model.trials import Trial
from foreseg.runtime.paths import without_paths

SIZEABLE = 0.01
"""An object is followed on its own if it fills this share of its image."""
OUTLINE_SHIFT = 0.001
"""Any new fit moves outlines by about this share of the image's side. That is no change."""
WORST_IMAGES = 6
COMPARED_SIDE, PICTURE_SIDE = 2048, 480


class LostObject(NamedTuple):
    share: float
    """The percentage of it that went to new classes."""
    old_class: int
    taker: int


class ChangedImage(NamedTuple):
    share: float
    """The share of its pixels that old classes lost or gained."""
    name: str
    pictures: list[RgbImage]
    """With its labels, and each model's prediction."""


@dataclass
class Tally:
    """Sums over trials. Areas are in images, and the last axis of each array is the class."""

    classes: int
    old_classes: int
    carved: Mapping[int, int]
    """For each new class that was cut out of an old one on purpose, that old class."""
    negatives: Sequence[int] = ()
    """The old classes that the images are known not to show."""
    mistakes: Collection[tuple[int, int]] = ()
    """The pairs of an old and a new class, where the parent was wrong to take one for the other."""
    lost_objects: list[LostObject] = field(default_factory=list)
    worst: list[ChangedImage] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.scored, self.trained = np.zeros((2, 2, 3, self.classes), np.int64)
        """Before and after: the right, true and predicted pixels, where a class is labelled. They
        are in `trained` if the image trained the class."""
        self.confusion, self.moves = np.zeros((2, self.classes, self.classes), np.int64)
        """The new model's predictions across; and down, the labels or the parent's predictions."""
        self.kept = np.zeros((self.classes, self.classes))
        """Like `moves`, in areas, without what the parent had wrong or was meant to give up."""
        self.taken, self.changed = np.zeros((2, self.classes))
        """The area that went to new classes; and that plus any other loss or gain on balance."""
        self.label_areas = np.zeros(self.classes)
        self.images, self.scoring_images = np.zeros((2, self.classes), np.int64)
        """In how many each class is labelled; and how many of those did not train it."""
        self.objects = np.zeros(self.classes, np.int64)

    def merge(self, other: "Tally") -> None:
        for name, counts in vars(self).items():
            if isinstance(counts, np.ndarray):
                counts += getattr(other, name)
        self.lost_objects += other.lost_objects
        self._keep_worst(other.worst)

    def add(self, trial: Trial) -> None:
        truth = trial.sample.read_mask()
        self._score(trial, truth)
        self.moves += count_pixels(trial.before, trial.after, self.classes)
        size = within(truth.shape, COMPARED_SIDE)
        truth, before, after = (resize_map(m, size) for m in (truth, trial.before, trial.after))
        reference = self._follow_objects(truth, before, after, trial.labelled)
        kept = count_pixels(reference, after, self.classes) / truth.size
        for new, old in self.carved.items():
            kept[old, old], kept[old, new] = kept[old, old] + kept[old, new], 0
        among_old, taken = np.split(kept[: self.old_classes], [self.old_classes], axis=1)
        changed = taken.sum(1) + np.abs(among_old.sum(0) - among_old.sum(1))
        slack = OUTLINE_SHIFT * _outlines(before, self.old_classes) / np.sqrt(truth.size)
        self.kept += kept
        self.taken[: self.old_classes] += (taken.sum(1) - slack).clip(min=0)
        self.changed[: self.old_classes] += (changed - slack).clip(min=0)
        if share := float(changed[1:].sum()):
            self._show(trial, share, (truth, before, after))

    def _score(self, trial: Trial, truth: Mask) -> None:
        # The parent was right to call a carved class by its own class's name, so ignore it there.
        old_truth = np.where(np.isin(truth, list(self.carved)), IGNORE, truth)
        before = count_pixels(old_truth, trial.before, self.classes)
        after = count_pixels(truth, trial.after, self.classes)
        counts = np.array([[c.diagonal(), c.sum(1), c.sum(0)] for c in (before, after)])
        scored, trained = (list(trial.labelled - trial.trained), [*trial.labelled & trial.trained])
        self.scored[..., scored] += counts[..., scored]
        self.trained[..., trained] += counts[..., trained]
        self.confusion += after
        self.label_areas += after.sum(1) / truth.size
        self.images += after.any(1)
        self.scoring_images[scored] += after[scored].any(1)

    def _follow_objects(
        self, truth: Mask, before: Mask, after: Mask, labelled: Collection[int]
    ) -> Mask:
        """Count the old objects. Returns `before`, with `IGNORE` where the labels refute it."""
        reference, is_new = before.copy(), after >= self.old_classes
        for c in sorted({*np.flatnonzero(np.bincount(before.ravel())).tolist()} - {BACKGROUND}):
            region = before == c
            if c in self.negatives:
                reference[region] = IGNORE
                continue
            if c in labelled:
                reference[region & (truth != c)] = IGNORE
                parts, _ = ndimage.label(truth == c)
            else:
                others = [k for k in range(1, self.classes) if self._refutes(k, c)]
                refuted, (parts, _) = np.isin(truth, others), ndimage.label(region)
                # The labels may miss the rim of what the parent mistook.
                is_mistake = 2 * _areas(parts, refuted) > _areas(parts, region)
                reference[region & (refuted | is_mistake[parts])] = IGNORE
            region = reference == c
            carved = [new for new, old in self.carved.items() if old == c]
            taken = region & is_new & ~np.isin(after, carved)
            areas, lost = _areas(parts, region), _areas(parts, taken)
            for part in np.flatnonzero(areas >= SIZEABLE * truth.size):
                self.objects[c] += 1
                if 2 * lost[part] > areas[part]:
                    taker = np.bincount(after[taken & (parts == part)]).argmax()
                    share = 100 * lost[part] / areas[part]
                    self.lost_objects.append(LostObject(float(share), c, int(taker)))
        return reference

    def _refutes(self, label: int, old_class: int) -> bool:
        """Whether a pixel with this `label` cannot be one of `old_class`."""
        if self.carved.get(label) == old_class:
            return False
        return label != old_class and (
            label < self.old_classes or (old_class, label) in self.mistakes
        )

    def _show(self, trial: Trial, share: float, masks: Sequence[Mask]) -> None:
        if len(self.worst) < WORST_IMAGES or share >= self.worst[-1].share:
            size = within(masks[0].shape, PICTURE_SIDE)
            image = resize_image(trial.sample.read_image(), size)
            pictures = [overlay(image, resize_map(mask, size)) for mask in masks]
            self._keep_worst([ChangedImage(share, without_paths(trial.sample.name), pictures)])

    def _keep_worst(self, more: list[ChangedImage]) -> None:
        self.worst = heapq.nlargest(WORST_IMAGES, self.worst + more, key=lambda each: each[:2])


def _outlines(mask: Mask, classes: int) -> np.ndarray:
    """The length of each class's borders with others, in pixels."""
    pairs = (mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])
    sides = [side[one != other] for one, other in pairs for side in (one, other)]
    return np.bincount(np.concatenate(sides), minlength=classes)


def _areas(parts: np.ndarray, region: np.ndarray) -> np.ndarray:
    """How many pixels of `region` each numbered part has."""
    return np.bincount(parts[region], minlength=parts.max() + 1)
