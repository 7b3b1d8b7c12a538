"""MiB: "Modeling the Background for Incremental Learning in Semantic Segmentation" (CVPR 2020)."""

from typing import Annotated, Any

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from foreseg.data.sample import BACKGROUND
from foreseg.engine.batches import Batch, Batches
from foreseg.engine.step import Step
from foreseg.losses.pixel import unbiased_cross_entropy, unbiased_distillation
from foreseg.losses.upsampling import upsampled_losses
from foreseg.methods.base import Tensors
from foreseg.methods.parts.published import (
    ComparedSettings,
    ScaledDistillation,
    per_pixel,
    published_defaults,
)
from foreseg.methods.student import (
    Student,
    class_mask,
    distilled_pixels,
    exempt_classes,
    ignore_exemplar_background,
)
from foreseg.settings import Scope


class MibSettings(ComparedSettings, ScaledDistillation):
    kd_weight: Annotated[NonNegativeFloat | None, Scope.LATER] = None
    """By default as published: 100 on VOC 15-1, and otherwise 10."""


class Mib(Student):
    """Minimises `MibLoss`. New classes start by sharing the background's probability."""

    name = "mib"
    schema = MibSettings
    settings: MibSettings

    @classmethod
    def own_defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        return published_defaults(preset)

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        super().begin_step(batches, state)
        self.mib_loss = MibLoss(self.settings, self.step)

    def later_losses(self, batch: Batch) -> Tensors:
        return self.mib_loss(self.outputs(batch).logits, self.teacher(batch.images).logits, batch)


class MibLoss(nn.Module):
    """Unbiased cross-entropy and distillation, which account for the background shift.

    The labels' background may be any old class, and the teacher's background any new one.
    """

    def __init__(self, settings: MibSettings, step: Step) -> None:
        super().__init__()
        published = 100 if step.setup == "voc 15-1" else 10
        weight = published if settings.kd_weight is None else settings.kd_weight
        self.step, self.kd_weight = step, settings.distillation_scale * weight
        self.register_buffer("exempt", exempt_classes(settings, step), persistent=False)
        self.register_buffer("unlabelled", ~class_mask(step.labelled, step), persistent=False)
        self.register_buffer("background", class_mask([BACKGROUND], step), persistent=False)

    def forward(self, logits: Tensor, teacher_logits: Tensor, batch: Batch) -> Tensors:
        return upsampled_losses(
            _pixel_losses,
            logits,
            ignore_exemplar_background(batch.labels, batch, self.step),
            teacher_logits,
            unlabelled=self.unlabelled,
            background=self.background,
            exempt=self.exempt,
            ce_factor=per_pixel(batch),
            kd_factor=per_pixel(batch, self.kd_weight),
        )


def _pixel_losses(
    logits: Tensor,
    labels: Tensor,
    teacher_logits: Tensor,
    *,
    unlabelled: Tensor,
    background: Tensor,
    exempt: Tensor | None,
    ce_factor: Tensor,
    kd_factor: Tensor,
) -> Tensors:
    distilled = distilled_pixels(labels, exempt)
    return {
        "ce": ce_factor * unbiased_cross_entropy(logits, labels, unlabelled, background),
        "kd": kd_factor * unbiased_distillation(logits, teacher_logits, 1.0, distilled),
    }
