"""Runs a report's models on a few test images: feature fitness, predictions and segments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch

from foreseg.data.resizing import downscaled, resize_image, resize_map
from foreseg.data.sample import BACKGROUND, IGNORE, Mask, RgbImage, Sample
from foreseg.drawing.overlays import overlay
from foreseg.engine.exemplars import take_turns
from foreseg.engine.loop import seed_torch
from foreseg.errors import ForesegError
from foreseg.methods.prelearn import Prelearn
from foreseg.model.folder import Model
from foreseg.model.hub import ModelSource
from foreseg.networks.base import FrozenCopy
from foreseg.networks.deeplab import DeepLab, DeepLabBase
from foreseg.runtime.console import log, track
from foreseg.runtime.hardware import Hardware
from foreseg.runtime.threads import map_ahead
from foreseg.settings import LoopSettings, Settings
from foreseg.studies.reports.feature_fitness import ClassFeatureSums, FeatureFitness
from foreseg.studies.reports.runs import ReportedRun
from foreseg.studies.reports.segmenting import PrelearnSegmenter
from foreseg.studies.reports.sources import is_model

TILE_SIDE = 224
"""The longest side of a picture on the page."""
MAX_SIDE = 1024
"""Larger images are downscaled before they are analysed."""
PREDICTED_IMAGES, FEWER_PREDICTED_IMAGES, MANY_METHODS = 6, 4, 6
"""Predictions are shown for fewer images if there are more than `MANY_METHODS`."""
SEGMENTED_IMAGES = 4
MIN_LEGEND_AREA = 1 / 500
"""The fraction of a picture that a class must cover to be in its legend."""


@dataclass(frozen=True)
class FitnessRow:
    label: str
    width: int
    old: FeatureFitness
    new: FeatureFitness
    is_reference: bool
    """True for joint training and for the untrained network."""


class PictureRow:
    """A test image, and titled overlays of it: the ground truth, then predictions or segments."""

    def __init__(self, sample: Sample) -> None:
        self.name, self.image = sample.name, downscaled(sample, TILE_SIDE).read_image()
        self.tiles = [("image", self.image)]
        self.classes: set[int] = set()  # those in the legend
        self.add_classes("truth", sample.read_mask())

    def add_classes(self, title: str, mask: Mask) -> None:
        ids, counts = np.unique(mask[mask > BACKGROUND], return_counts=True)
        self.classes |= set(ids[counts > MIN_LEGEND_AREA * mask.size].tolist())
        self._add(title, mask)

    def add_segments(self, title: str, ids: Mask) -> None:
        _, numbers = np.unique(ids, return_inverse=True)
        self._add(title, np.where(ids < 0, BACKGROUND, numbers + 1).astype(np.int16))

    def _add(self, title: str, mask: Mask) -> None:
        grey = self.image.mean(2, keepdims=True).astype(np.uint8).repeat(3, 2)
        self.tiles.append((title, overlay(grey, resize_map(mask, grey.shape[:2]))))


class ModelAnalysis:
    """Analyses the last model of each of `runs`, which share their classes, one at a time."""

    def __init__(
        self,
        runs: Sequence[ReportedRun],
        samples: Sequence[Sample],
        images: int,
        load: Callable[[Path], Model],
    ) -> None:
        self.classes, self.old_classes = runs[0].classes, runs[0].old_classes
        foreground = list(range(1, len(self.classes)))
        new = foreground[self.old_classes - 1 :] or foreground
        new_first = list(dict.fromkeys(new + foreground))
        self.samples = [downscaled(s, MAX_SIDE) for s in class_balanced(samples, new_first, images)]
        self.classes_seen = len(set().union(*(sample.present for sample in self.samples)))
        self.available = len(samples)
        self.left_out: list[str] = []
        self.fitness: list[FitnessRow] = []

        count = FEWER_PREDICTED_IMAGES if len(runs) > MANY_METHODS else PREDICTED_IMAGES
        shown = most_illustrative(self.samples, new, count)
        self.predictions = [PictureRow(sample) for sample in shown]
        deeplab = None
        for run in track(runs, "Analysing each model", len(runs)):
            model = load(run.model_folders[-1])
            if model.classes != self.classes:
                raise ForesegError(f"{model.folder} has other classes than its entry in the study.")
            for row, sample in zip(self.predictions, shown, strict=True):
                row.add_classes(run.label, model.predictor.one(sample.read_image()).mask)
            self._measure(run.label, model.predictor.frozen, model.hardware, run.is_joint)
            if deeplab is None and issubclass(model.description.network_type, DeepLabBase):
                deeplab = model.settings, model.hardware, model.source
        if deeplab:
            self._measure_untrained(*deeplab)
        self.fitness.sort(key=lambda row: row.is_reference)

        self.segments: list[PictureRow] = []
        self.segmented_by = ""
        self._segment(runs, shown[:SEGMENTED_IMAGES], load)

    def _measure(
        self, label: str, frozen: FrozenCopy, hardware: Hardware, is_reference: bool
    ) -> None:
        def read(sample: Sample) -> tuple[RgbImage, Mask]:
            image = sample.read_image()
            size = frozen.network.input_size(*image.shape[:2])
            return resize_image(image, size), sample.read_mask()

        sums = ClassFeatureSums(len(self.classes))
        for image, mask in map_ahead(read, self.samples):
            pixels = torch.tensor(image, device=hardware.device).permute(2, 0, 1)
            sums.add(frozen(pixels[None]).features[0], mask)
        old = sums.fitness(slice(self.old_classes))
        new = sums.fitness(slice(self.old_classes, None))
        self.fitness.append(FitnessRow(label, sums.width, old, new, is_reference))

    def _measure_untrained(
        self, settings: Settings, hardware: Hardware, source: ModelSource
    ) -> None:
        """The backbone with the weights that training started from, under a random head."""
        assert isinstance(settings, LoopSettings)
        missing = "The initial state: the backbone's weights were not found."
        if source.repository and settings.weights != "pretrained":  # its author's own file
            self.left_out.append(missing)
            return
        with torch.random.fork_rng([hardware.device] if hardware.is_gpu else []):
            seed_torch(settings.seed, 0)
            try:
                network = DeepLab(settings, self.old_classes, settings.weights)
            except ForesegError as error:
                log.warning(str(error))
                self.left_out.append(missing)
                return
        self._measure("initial state", FrozenCopy(network, hardware), hardware, is_reference=True)

    def _segment(
        self, runs: Sequence[ReportedRun], samples: Sequence[Sample], load: Callable[[Path], Model]
    ) -> None:
        """Uses the earliest model of the `prelearn` run with the shortest label.

        That is the model for which the most classes are still unlabelled.
        """
        candidates = (run for run in runs if run.method_name == Prelearn.name)
        if not (run := min(candidates, key=lambda run: len(run.result["method"]), default=None)):
            self.left_out.append("Segments: they need a model trained by prelearn.")
            return
        model = load(next(filter(is_model, run.model_folders)))
        segmenter = PrelearnSegmenter(model)
        self.segmented_by = f"{run.label} after step {len(model.description.lineage)}"
        for sample in samples:
            self.segments.append(row := PictureRow(sample))
            for title, ids in segmenter(sample.read_image()).items():
                row.add_segments(title, ids)


def class_balanced(samples: Sequence[Sample], classes: Sequence[int], count: int) -> list[Sample]:
    return [samples[i] for i in take_turns([s.present for s in samples], classes, count)]


def most_illustrative(
    samples: Sequence[Sample], classes: Sequence[int], count: int
) -> list[Sample]:
    """For each of `classes` in turn, the image in which it covers nearest to a third of the area.

    The choice uses only the labels, so it favours no method.
    """

    def class_areas(sample: Sample) -> list[float]:
        mask = sample.read_mask()
        return (np.bincount(mask[mask != IGNORE], minlength=max(classes) + 1) / mask.size).tolist()

    areas = list(map_ahead(class_areas, samples))
    rankings = [
        sorted((i for i, a in enumerate(areas) if a[c]), key=lambda i: abs(areas[i][c] - 1 / 3))
        for c in classes
    ]
    in_turn = (index for rank in zip_longest(*rankings) for index in rank if index is not None)
    return [samples[index] for index in dict.fromkeys([*in_turn, *range(len(samples))])][:count]
