"""IoU from one confusion matrix over a whole data set."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foreseg.data.raster import strips
from foreseg.data.sample import BACKGROUND, Mask
from foreseg.runtime.console import show_table

Confusion = NDArray[np.int64]
"""Pixel counts, indexed by [true class, predicted class]."""


def count_pixels(truth: Mask, prediction: Mask, classes: int) -> Confusion:
    """One image's confusion matrix. Pixels whose truth is `IGNORE` are left out."""
    counts = np.zeros((classes + 1) * classes, np.int64)
    for rows in strips(truth.shape):
        pairs = (truth[rows].astype(np.intp) + 1) * classes + prediction[rows]
        counts += np.bincount(pairs.ravel(), minlength=len(counts))
    return counts.reshape(classes + 1, classes)[1:]


@dataclass(frozen=True)
class Scores:
    """IoU in percent. A class with no true pixel has `None`, and is left out of every mean."""

    classes: tuple[str, ...]
    confusion: Confusion
    old_classes: int
    """How many classes the first step had, the background included."""
    protocol: str
    images: int

    @property
    def iou(self) -> dict[str, float | None]:
        """By class name."""
        return dict(zip(self.classes, iou_per_class(self.confusion), strict=True))

    @property
    def false_positives(self) -> dict[str, int]:
        """The pixels wrongly given to each class."""
        wrong = self.confusion.sum(0) - self.confusion.diagonal()
        return dict(zip(self.classes, wrong.tolist(), strict=True))

    @property
    def old(self) -> float | None:
        """The mIoU of the first step's classes, the background included."""
        return mean_iou(iou_per_class(self.confusion)[: self.old_classes])

    @property
    def new(self) -> float | None:
        """The mIoU of the classes that were added later."""
        return mean_iou(iou_per_class(self.confusion)[self.old_classes :])

    @property
    def miou(self) -> float | None:
        """The mean over all classes, the background included."""
        return mean_iou(self.iou.values())

    @property
    def miou_without_background(self) -> float | None:
        """The mean IoU of the other classes: VOC's 20-class figure."""
        return mean_iou(iou_per_class(self.confusion)[1:])

    @property
    def miou_on_foreground(self) -> float | None:
        """The mean when background pixels are not scored at all: ADE20K's 150-class figure."""
        confusion = self.confusion.copy()
        confusion[BACKGROUND] = 0
        return mean_iou(iou_per_class(confusion))

    def as_json(self) -> dict[str, Any]:
        names = "iou", "miou", "old", "new", "miou_without_background", "miou_on_foreground"
        values = {n: getattr(self, n) for n in (*names, "false_positives", "protocol", "images")}
        return values | {"confusion": self.confusion.tolist()}

    def show(self) -> None:
        wrong = self.false_positives
        rows = [(name, percent(iou), f"{wrong[name]:,}") for name, iou in self.iou.items()]
        scored = sum(iou is not None for iou in self.iou.values())
        means = {"old": self.old, "new": self.new, f"all {scored} scored": self.miou}
        rows += [(f"mean of {name}", percent(mean), "") for name, mean in means.items()]
        header = "class", "IoU", "false positive pixels"
        show_table(header, rows, f"{self.images} images; {self.protocol}")


@dataclass(frozen=True)
class Spread:
    """The mean and standard deviation of a score over several runs."""

    mean: float | None
    deviation: float | None = None
    """The sample standard deviation, where there are several values."""
    digits: int = 1
    """Decimals of the deviation. The paper prints two."""

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread":
        scored = [value for value in values if value is not None]
        if len(scored) < len(values):
            return cls(None)
        return cls(statistics.mean(scored), statistics.stdev(scored) if len(scored) > 1 else None)

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:.{self.digits}f}"
        return percent(self.mean) + spread


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:z.1f}"


def iou_per_class(confusion: Confusion) -> list[float | None]:
    """100 · TP / (TP + FP + FN), or `None` for a class with no true pixel."""
    hits, true = confusion.diagonal(), confusion.sum(1)
    unions = true + confusion.sum(0) - hits
    return [float(100 * h / u) if t else None for h, u, t in zip(hits, unions, true, strict=True)]


def harmonic_mean(old: float | None, new: float | None) -> float | None:
    if old is None or new is None:
        return None
    return 2 * old * new / (old + new) if old + new else 0.0


def mean_over_steps(steps: Sequence[Mapping[str, float | None]]) -> float | None:
    """The mean of each step's mIoU, from its IoU by class. `None` for a single step."""
    return mean_iou(mean_iou(iou.values()) for iou in steps) if len(steps) > 1 else None


def forgetting(steps: Sequence[Mapping[str, float | None]]) -> float | None:
    """A class's best IoU before the last step minus its last, averaged over such classes.

    The background is left out, because its meaning changes from step to step.
    """
    *earlier, last = steps
    drops = []
    for name, final in list(last.items())[1:]:
        before = [iou for step in earlier if (iou := step.get(name)) is not None]
        if before and final is not None:
            drops.append(max(before) - final)
    return mean_iou(drops)


def mean_iou(values: Iterable[float | None]) -> float | None:
    scored = [value for value in values if value is not None]
    return sum(scored) / len(scored) if scored else None
