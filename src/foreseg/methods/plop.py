"""PLOP: "Learning without Forgetting for Continual Semantic Segmentation" (CVPR 2021)."""

import math
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from foreseg.data.sample import BACKGROUND, IGNORE
from foreseg.engine.batches import Batch, Batches, per_epoch
from foreseg.engine.loop import MAIN
from foreseg.engine.step import Step
from foreseg.errors import ForesegError
from foreseg.losses.pixel import confident_class, entropy
from foreseg.losses.pooled import local_pod
from foreseg.losses.upsampling import best_class, upsampled_labels, upsampled_losses
from foreseg.methods.base import Tensors
from foreseg.methods.parts.new_rows import grow_rows
from foreseg.methods.parts.pooled_distillation import PooledPass, PooledSettings, pooled_defaults
from foreseg.methods.parts.published import ComparedSettings, per_pixel
from foreseg.methods.student import Student, ignore_exemplar_background
from foreseg.networks.backbones import family
from foreseg.networks.deeplab import DeepLab
from foreseg.networks.pre_activations import expose_pre_activations
from foreseg.runtime import distributed
from foreseg.settings import Scope

BINS, LOWEST_THRESHOLD = 100, 0.001


class PlopSettings(ComparedSettings, PooledSettings):
    thresholds: Annotated[Literal["released", "median"], Scope.LATER] = "released"
    """The released code shrinks entropies into the first few bins, and so accepts far more than
    half of the pseudo-labels. The published figures depend on it."""


class Plop(Student):
    """Pseudo-labels the background, and distils pooled feature maps in place of logits."""

    name = "plop"
    schema = PlopSettings
    needs = DeepLab
    settings: PlopSettings
    max_nats: Tensor
    """For each old class, the largest entropy at which a pseudo-label is accepted."""

    @classmethod
    def own_defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        return pooled_defaults(preset, layout, ade_weights=(1e-3, 1e-5))

    @classmethod
    def check(cls, settings: PlopSettings, step: Step) -> None:
        if family(settings.backbone) is None:
            raise ForesegError(
                f"plop cannot train {settings.backbone}: it distils the four stages of a plain "
                "ResNet, a ViT, a Swin or a ConvNeXt. Choose one of those, or another --method."
            )

    @classmethod
    def schedule(cls, settings: PlopSettings, step: Step) -> dict[str, int]:
        if step.setup == "voc 10-1" and settings.has_published_length(step):
            return {MAIN: 10 * per_epoch(settings, step)}
        return super().schedule(settings, step)

    def initial_rows(self, batches: Batches, state: Tensors) -> Tensor:
        return grow_rows(self.network.rows, self.step.classes, self.settings.init)

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        if self.step.is_first:
            return
        expose_pre_activations(self.network)
        super().begin_step(batches, state)
        self.register_buffer("max_nats", self._thresholds(batches))

    def later_losses(self, batch: Batch) -> Tensors:
        settings, size = self.settings, batch.labels.shape[1:]
        logits, teacher_logits, differences, scale = PooledPass.run(
            self, batch, settings.distillation_scale
        )
        pseudo = upsampled_labels(confident_class, teacher_logits, size, max_nats=self.max_nats)
        labels, accepted = merge_pseudo_labels(batch.labels, pseudo)
        labels = ignore_exemplar_background(labels, batch, self.step)
        losses = upsampled_losses(
            _pixel_losses, logits, labels, factors=per_pixel(batch) * accepted
        )
        *on_features, on_logits = map(local_pod, differences)
        pod = settings.feature_weight * sum(on_features) + settings.logit_weight * on_logits
        return losses | {"pod": pod * scale / len(differences)}

    def _thresholds(self, batches: Batches) -> Tensor:
        """The teacher's median entropy for each class, over the step's background pixels."""
        old, size = self.step.old_classes, (self.settings.crop,) * 2
        unit = math.log(old)
        if self.settings.thresholds == "released":
            unit *= old * math.log(self.step.classes)
        counts = torch.zeros(old * BINS, dtype=torch.long, device=self.step.hardware.device)
        for batch in batches.augmented(range(batches.per_epoch)):
            logits = self.teacher(batch.images).logits
            classes = upsampled_labels(best_class, logits, size).long()
            cells = classes * BINS + upsampled_labels(_entropy_bin, logits, size, unit=unit)
            counts += cells[batch.labels == BACKGROUND].bincount(minlength=len(counts))
        histograms = distributed.all_reduce(counts).view(old, BINS)
        return unit * medians(histograms).clamp(min=LOWEST_THRESHOLD)


def medians(histograms: Tensor) -> Tensor:
    """The interpolated median of each of (n, bins) histograms over [0, 1]; 0 for an empty one."""
    below = histograms.cumsum(1) - histograms
    half = histograms.sum(1, keepdim=True) / 2
    middle = ((below < half).sum(1, keepdim=True) - 1).clamp(min=0)
    within = (half - below.gather(1, middle)) / histograms.gather(1, middle).clamp(min=1)
    return (middle + within)[:, 0] / histograms.shape[1]


def merge_pseudo_labels(labels: Tensor, pseudo: Tensor) -> tuple[Tensor, Tensor]:
    """`labels` with `pseudo` labels for the background, and each image's share of accepted ones."""
    background = labels == BACKGROUND
    rejected = (background & (pseudo == IGNORE)).sum((1, 2))
    accepted = 1 - rejected / background.sum((1, 2)).clamp(min=1)
    return torch.where(background, pseudo, labels), accepted


def _entropy_bin(logits: Tensor, unit: float) -> Tensor:
    return (entropy(logits) * (BINS / unit)).long().clamp(0, BINS - 1)


def _pixel_losses(logits: Tensor, labels: Tensor, *, factors: Tensor) -> Tensors:
    losses = F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none")
    return {"ce": (losses.sum((1, 2)) * factors).sum()}
