"""The baseline of the paper's Table 3: cross-entropy on pseudo-labels, and distillation."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from foreseg.data.sample import BACKGROUND, IGNORE
from foreseg.engine.batches import Batch, Batches
from foreseg.engine.step import Step
from foreseg.losses.pixel import confident_class, cross_entropy, mean_factor, unbiased_distillation
from foreseg.losses.upsampling import upsampled_labels, upsampled_losses
from foreseg.methods.base import Tensors
from foreseg.methods.parts.new_rows import grow_rows
from foreseg.methods.student import (
    Student,
    distilled_pixels,
    exempt_classes,
    ignore_exemplar_background,
)
from foreseg.settings import LoopSettings, Scope

MANY_CLASSES = 5
"""The default weight of distillation stops falling at this many classes in a step."""


class DistillationSettings(LoopSettings):
    alpha: Annotated[NonNegativeFloat | None, Scope.LATER] = None
    """The weight of distillation in Eq. 5. By default it follows from `one_class_alpha`."""
    one_class_alpha: Annotated[NonNegativeFloat, Scope.LATER] = 25.0
    """For a step of n classes, the default `alpha` is this / min(n, 5)."""
    kd_temperature: Annotated[PositiveFloat, Scope.LATER] = 2.0
    pseudo_labels: Annotated[bool, Scope.LATER] = True
    max_entropy: Annotated[float, Field(ge=0, le=1), Scope.LATER] = 0.3
    """A pseudo-label counts if the teacher's entropy is at most this share of the largest."""


class BaselineSettings(DistillationSettings):
    init: Annotated[Literal["mib", "random"], Scope.LATER] = "mib"


class Baseline(Student):
    """Minimises `BaselineLoss`."""

    name = "baseline"
    schema = BaselineSettings
    settings: BaselineSettings

    def initial_rows(self, batches: Batches, state: Tensors) -> Tensor:
        return grow_rows(self.network.rows, self.step.classes, self.settings.init)

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        super().begin_step(batches, state)
        self.baseline_loss = BaselineLoss(self.settings, self.step)

    def later_losses(self, batch: Batch) -> Tensors:
        logits, teacher_logits = self.outputs(batch).logits, self.teacher(batch.images).logits
        labels = self.baseline_loss.pseudo_label(batch, teacher_logits)
        return self.baseline_loss(logits, teacher_logits, labels)


class BaselineLoss(nn.Module):
    """L_ce + α·L_kd, the first two terms of Eq. 5, for a later step."""

    exempt: Tensor | None
    """(classes,): whether pixels with that label are left out of distillation."""

    def __init__(self, settings: DistillationSettings, step: Step) -> None:
        super().__init__()
        self.settings, self.step = settings, step
        # Preparing has only the teacher to match, and a larger weight can make it diverge.
        classes = MANY_CLASSES if step.preparing else min(MANY_CLASSES, len(step.labelled))
        self.alpha = (
            settings.one_class_alpha / classes if settings.alpha is None else settings.alpha
        )
        self.register_buffer("exempt", exempt_classes(settings, step), persistent=False)

    def pseudo_label(self, batch: Batch, teacher_logits: Tensor) -> Tensor:
        """The labels, with the background replaced by the teacher's class, or ignored if unsure."""
        labels = batch.labels
        if self.settings.pseudo_labels:
            nats = self.settings.max_entropy * math.log(self.step.old_classes)
            limit = teacher_logits.new_full((), nats)
            pseudo = upsampled_labels(
                confident_class, teacher_logits, labels.shape[1:], max_nats=limit
            )
            labels = torch.where(labels == BACKGROUND, pseudo, labels)
        return ignore_exemplar_background(labels, batch, self.step)

    def forward(self, logits: Tensor, teacher_logits: Tensor, labels: Tensor) -> Tensors:
        return upsampled_losses(
            _pixel_losses,
            logits,
            labels,
            teacher_logits,
            ce_factor=mean_factor(labels != IGNORE),
            kd_factor=teacher_logits.new_full((), self.alpha / labels.numel()),
            temperature=self.settings.kd_temperature,
            exempt=self.exempt,
        )


def _pixel_losses(
    logits: Tensor,
    labels: Tensor,
    teacher_logits: Tensor,
    *,
    ce_factor: Tensor,
    kd_factor: Tensor,
    temperature: float,
    exempt: Tensor | None,
) -> Tensors:
    distilled = distilled_pixels(labels, exempt)
    return {
        "ce": ce_factor * cross_entropy(logits, labels),
        "kd": kd_factor * unbiased_distillation(logits, teacher_logits, temperature, distilled),
    }
