"""The paper's method: "Preparing the Future for Continual Semantic Segmentation" (ICCV 2023).

Future classes already lie unlabelled in the background. A contrastive loss over unsupervised
segments learns features for them, and an auxiliary classifier learns rows to initialise them from.
"""

import math
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from foreseg.data.augment import crop_maps
from foreseg.data.sample import BACKGROUND
from foreseg.engine.batches import Batch, Batches, MapReader, at_stride, per_epoch
from foreseg.engine.loop import MAIN
from foreseg.engine.step import Step
from foreseg.errors import ForesegError
from foreseg.losses.contrast import (
    NO_SEGMENT,
    Bank,
    class_segments,
    contrast,
    membership,
    prototypes,
)
from foreseg.losses.upsampling import upsample
from foreseg.methods.base import Tensors
from foreseg.methods.baseline import BaselineLoss, DistillationSettings
from foreseg.methods.finetune import plain_losses
from foreseg.methods.parts.auxiliary import AuxiliaryClassifier
from foreseg.methods.parts.new_rows import grow_rows
from foreseg.methods.parts.segments.affinity import affinity_segments
from foreseg.methods.parts.segments.semantic import semantic_segments
from foreseg.methods.parts.segments.visual import VisualSegments
from foreseg.methods.student import Student
from foreseg.networks.base import FrozenCopy, IncrementalNetwork
from foreseg.runtime import distributed
from foreseg.runtime.tensor_files import under
from foreseg.settings import LoopSettings, Scope

CLASS_SLOTS = 12
"""How many of an image's labelled classes serve as negative segments."""
CLUSTERED_IMAGES = 2048
"""At most about this many images give their segments to the auxiliary clusters."""
PREPARING_SHARE = 0.25
"""The length of `foreseg prepare`, as a share of the first step's `iterations`."""
PREPARING_LR = 1 / 3
"""The network's share of its learning rate in `foreseg prepare`, so that predictions stay."""


class Prelearning(LoopSettings):
    """The settings of the contrast and of the auxiliary classifier."""

    visual: bool = True
    """Contrast over visual segments."""
    affinity: bool = True
    """Contrast over feature-affinity segments."""

    beta: NonNegativeFloat = 0.2
    """The weight of the contrast in Eq. 5."""
    tau: PositiveFloat = 0.1
    embedding_width: Annotated[PositiveInt, Scope.FIRST] = 128
    embedding_stride: Literal[4, 8, 16] = 8
    anchors: PositiveInt = 256
    """The pixels of each image from which the mean of Eq. 4 is estimated."""
    bank_batches: NonNegativeInt = 4
    visual_segments: Annotated[int, Field(ge=1, le=255)] = 32
    """The largest number of visual segments in an image."""
    cluster_grid: Annotated[int, Field(ge=2, le=11)] = 5
    """An image's over-clustering starts from this many cells a side."""
    min_confidence: NonNegativeFloat = 0.5
    """The threshold on Eq. 3."""
    auxiliary_classes: Annotated[int, Field(ge=2), Scope.FIRST] = 64
    auxiliary_lr_factor: PositiveFloat = 10.0
    segmenter: Literal["owt-ucm", "dinov2"] = "owt-ucm"
    """What cuts images into visual segments: the paper's contours, or a foundation model."""
    other_images: bool = True
    """Whether the unlabelled segments of other images are negatives, as in the paper. Many of them
    show the same kind of thing as the pixel, which a short schedule then learns to tell apart."""


class PrelearnSettings(DistillationSettings, Prelearning):
    init: Annotated[Literal["auxiliary", "mib", "random"], Scope.LATER] = "auxiliary"


def projection_head(width: int, embedding_width: int) -> nn.Sequential:
    """Maps the classifier's input, of `width` channels, to the embeddings of the contrast."""
    return nn.Sequential(
        nn.Conv2d(width, width, 1), nn.ReLU(), nn.Conv2d(width, embedding_width, 1)
    )


class Prelearn(Student):
    """Minimises Eq. 5: the baseline's loss + β·(visual + affinity contrast) + L_aux."""

    name = "prelearn"
    schema = PrelearnSettings
    first_step_as = None
    revision = 2
    settings: PrelearnSettings
    selected: Tensor
    """(images, side, side): the affinity segments S_f of each whole image, for this epoch."""

    def __init__(self, network: IncrementalNetwork, settings: PrelearnSettings, step: Step) -> None:
        super().__init__(network, settings, step)
        width = network.classifier.in_channels
        self.side = settings.crop // settings.embedding_stride
        self.projection = projection_head(width, settings.embedding_width)
        self.auxiliary = AuxiliaryClassifier(width, settings.auxiliary_classes)
        self.slots = {"visual": settings.visual_segments, "affinity": settings.cluster_grid**2}
        self.banks = nn.ModuleDict()
        for kind, slots in self.slots.items():
            if getattr(settings, kind):
                per_batch = settings.batch_size // distributed.world_size() * (slots + CLASS_SLOTS)
                self.banks[kind] = Bank(settings.bank_batches, per_batch, settings.embedding_width)
        self.projection.requires_grad_(bool(self.banks))
        shape = len(step.all_samples), self.side, self.side
        self.register_buffer("selected", torch.full(shape, NO_SEGMENT, dtype=torch.int8))
        self.to(step.hardware.device)

    @classmethod
    def schedule(cls, settings: Any, step: Step) -> dict[str, int]:
        if not step.preparing:
            return super().schedule(settings, step)
        fixed = math.ceil((settings.iterations or 0) * PREPARING_SHARE)
        return {MAIN: fixed or settings.epochs * per_epoch(settings, step)}

    def maps(self) -> dict[str, MapReader]:
        settings, step = self.settings, self.step
        if not settings.visual:
            return {}
        if settings.segmenter == "dinov2":
            found = semantic_segments(step.all_samples, settings.visual_segments, step.hardware)
            return {"visual": lambda sample: found[sample.pixels_digest]}
        segments = VisualSegments(settings.image_size, settings.visual_segments)
        segments.compute(step.all_samples)
        return {"visual": segments.read}

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        self.is_prelearned = bool(state)
        if state:
            self.projection.load_state_dict(under("projection.", state))
            auxiliary = under("auxiliary.", state)
            self.auxiliary.load_state_dict(auxiliary | {"earlier": auxiliary["sums"]})
        super().begin_step(batches, state)
        self.baseline_loss = BaselineLoss(self.settings, self.step)

    def initial_rows(self, batches: Batches, state: Tensors) -> Tensor:
        """A new class starts as the background's row plus the auxiliary row that fits it best."""
        rows = self.network.rows
        if self.step.preparing:
            return rows
        if self.settings.init != "auxiliary":
            return grow_rows(rows, self.step.classes, self.settings.init)
        if not state:
            raise ForesegError(
                "This model was not trained by prelearn, so it has no auxiliary classifier to "
                "start new classes from. `foreseg prepare MODEL IMAGES --method prelearn` learns "
                "one from unlabelled images. To do without, add --set init=mib."
            )
        new_rows = rows[BACKGROUND] + self.auxiliary.nearest(self._new_class_means(batches))
        return torch.cat([rows, new_rows])

    @torch.no_grad()
    def begin_epoch(self, epoch: int, batches: Batches, iterations: range) -> None:
        """Select the affinity segments of the epoch's images, and cluster the unlabelled ones."""
        if epoch == 0 and not self.is_prelearned:  # the features cannot be clustered yet
            return
        settings = self.settings
        coming = sorted({int(index) for i in iterations for index in batches.indices(i)})
        network = FrozenCopy(self.network, self.step.hardware)
        every = math.ceil(len(coming) / CLUSTERED_IMAGES)
        found = []
        self.selected.zero_()
        for number, batch in enumerate(batches.whole(distributed.shard(coming))):
            features, logits = network(batch.images)
            cells = upsample(features, self.side)
            segments = affinity_segments(cells, settings.cluster_grid, settings.min_confidence)
            self.selected[batch.index] = segments.to(torch.int8)
            if number % every == 0:
                free = self._at_grid(batch.labels) == BACKGROUND
                if not self.step.is_first:
                    free &= self._pixels(logits).argmax(-1) == BACKGROUND
                units = F.normalize(self._pixels(features), dim=-1)
                unlabelled = segments.flatten(1).where(free, NO_SEGMENT)
                found.append(prototypes(units, unlabelled, self.slots["affinity"]))
        distributed.all_reduce(self.selected)
        mine = [part.vectors[part.filled].cpu() for part in found]
        points = torch.cat([part for theirs in distributed.gather(mine) for part in theirs])
        self.auxiliary.cluster(points.to(self.selected.device))
        self.auxiliary.sums.copy_(distributed.on_rank_zero(self.auxiliary.sums.cpu))

    def forward(self, batch: Batch) -> Tensors:
        features, logits = self.outputs(batch)
        if self.step.is_first:
            labels, losses = batch.labels, plain_losses(logits, batch.labels)
        else:
            teacher_logits = self.teacher(batch.images).logits
            labels = self.baseline_loss.pseudo_label(batch, teacher_logits)
            losses = self.baseline_loss(logits, teacher_logits, labels)

        # Segments cover only the background that has no pseudo-label.
        labels = self._at_grid(labels)
        known = labels > BACKGROUND
        free = (self._at_grid(batch.labels) == BACKGROUND) & ~known
        maps = {kind: self._at_grid(ids) for kind, ids in batch.maps.items()}
        affinity = crop_maps(self.selected[batch.index], batch.windows, self.side)
        maps["affinity"] = affinity.flatten(1)
        segments = {kind: ids.where(free, NO_SEGMENT) for kind, ids in maps.items()}

        if self.banks:
            # The contrast takes no negative from another crop of the same image.
            images = batch.index if self.settings.other_images else torch.zeros_like(batch.index)
            losses |= self._contrast_losses(features, labels, segments, images)
        losses["aux"] = self.auxiliary.loss(
            self._pixels(features), segments["affinity"], self.slots["affinity"], known
        )
        return losses

    def _contrast_losses(
        self, features: Tensor, labels: Tensor, segments: Tensors, images: Tensor
    ) -> Tensors:
        """β times Eq. 4, for each kind of segment. Labelled regions serve as further negatives."""
        embeddings = F.normalize(self._pixels(self.projection(features)), dim=-1)
        by_class = class_segments(labels, self.step.classes, CLASS_SLOTS)
        labelled = prototypes(embeddings, by_class, CLASS_SLOTS)
        losses = {}
        for kind, bank in self.banks.items():
            own = prototypes(embeddings, segments[kind], self.slots[kind])
            with self.step.hardware.autocast():
                losses[kind] = self.settings.beta * contrast(
                    embeddings,
                    segments[kind],
                    own,
                    *bank(own, labelled, images),
                    images=images,
                    temperature=self.settings.tau,
                    anchors=self.settings.anchors,
                )
        return losses

    def end_step(self, batches: Batches) -> Tensors:
        projection = self.projection.state_dict(prefix="projection.")
        return projection | self.auxiliary.state_dict(prefix="auxiliary.")

    def lr_factor(self, parameter: str) -> float:
        settings = self.settings
        if parameter.startswith("network."):
            return super().lr_factor(parameter) * (PREPARING_LR if self.step.preparing else 1)
        is_auxiliary = parameter.startswith("auxiliary.")
        factor = settings.auxiliary_lr_factor if is_auxiliary else 1.0
        if self.step.preparing:  # the two heads train as in a first step
            return factor * settings.lr / settings.later_lr
        return factor if is_auxiliary else super().lr_factor(parameter)

    def _new_class_means(self, batches: Batches) -> Tensor:
        """(new classes, width): the mean feature of each new class's labelled pixels."""
        step = self.step
        added = step.classes - step.old_classes
        sums = self.network.rows.new_zeros(added, self.network.classifier.in_channels + 1)
        for batch in batches.whole(distributed.shard(range(len(step.samples)))):
            members = membership(self._at_grid(batch.labels) - step.old_classes, added)
            features = self._pixels(self.teacher(batch.images).features)
            sums += (members @ F.pad(features, (0, 1), value=1)).sum(0)
        distributed.all_reduce(sums)
        return sums[:, :-1] / sums[:, -1:].clamp(min=1)

    def _pixels(self, maps: Tensor) -> Tensor:
        """(batch, width, h, w) as (batch, side², width) on the embedding grid."""
        return upsample(maps, self.side).flatten(2).mT

    def _at_grid(self, labels: Tensor) -> Tensor:
        """(batch, crop, crop) labels as (batch, side²), taken at the middle of each cell."""
        return at_stride(labels, self.settings.embedding_stride).flatten(1)
