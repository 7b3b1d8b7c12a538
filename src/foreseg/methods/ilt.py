"""ILT: "Incremental Learning Techniques for Semantic Segmentation" (ICCV Workshops 2019).

This is MiB's re-implementation of it, from which the figures in the usual tables come.
"""

from typing import Annotated, Any

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from foreseg.engine.batches import Batch, Batches
from foreseg.losses.pixel import cross_entropy, distillation
from foreseg.losses.upsampling import upsampled_losses
from foreseg.methods.base import Tensors
from foreseg.methods.parts.new_rows import grow_rows
from foreseg.methods.parts.published import (
    ComparedSettings,
    ScaledDistillation,
    per_pixel,
    published_defaults,
)
from foreseg.methods.student import Student, ignore_exemplar_background
from foreseg.networks.deeplab import DeepLab
from foreseg.settings import Scope


class IltSettings(ComparedSettings, ScaledDistillation):
    kd_weight: Annotated[NonNegativeFloat, Scope.LATER] = 100.0
    feature_weight: Annotated[NonNegativeFloat, Scope.LATER] = 100.0
    """At 0, this is Learning without Forgetting."""


class Ilt(Student):
    """Distils the old classes' logits and the backbone's output."""

    name = "ilt"
    schema = IltSettings
    needs = DeepLab
    settings: IltSettings

    @classmethod
    def own_defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        return published_defaults(preset)

    def initial_rows(self, batches: Batches, state: Tensors) -> Tensor:
        return grow_rows(self.network.rows, self.step.classes, "random")

    def later_losses(self, batch: Batch) -> Tensors:
        scale = self.settings.distillation_scale
        with self.step.hardware.autocast():
            stages = self.network.encode(batch.images)
            logits = self.network.read_out(stages).logits
        teacher_stages = self.teacher.network.encode(batch.images)
        losses = upsampled_losses(
            _pixel_losses,
            logits,
            ignore_exemplar_background(batch.labels, batch, self.step),
            self.teacher.network.read_out(teacher_stages).logits,
            ce_factor=per_pixel(batch),
            kd_factor=per_pixel(batch, scale * self.settings.kd_weight),
        )
        drift = F.mse_loss(stages[-1].float(), teacher_stages[-1].float())
        return losses | {"features": scale * self.settings.feature_weight * drift}


def _pixel_losses(
    logits: Tensor, labels: Tensor, teacher_logits: Tensor, *, ce_factor: Tensor, kd_factor: Tensor
) -> Tensors:
    return {
        "ce": ce_factor * cross_entropy(logits, labels),
        "kd": kd_factor * distillation(logits, teacher_logits).sum(),
    }
