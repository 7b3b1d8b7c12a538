"""What PLOP and RCIL share: they distil pooled feature maps from six points of the network."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import NonNegativeFloat
from torch import Tensor

from foreseg.engine.batches import Batch
from foreseg.losses.pooled import differences
from foreseg.methods.parts.published import ScaledDistillation, published_defaults
from foreseg.methods.student import Student
from foreseg.networks.pre_activations import pre_activation_maps
from foreseg.settings import Scope


class PooledSettings(ScaledDistillation):
    """A mixin and not a `Settings`, so that neither method inherits the other's weights."""

    feature_weight: Annotated[NonNegativeFloat, Scope.LATER] = 1e-2
    logit_weight: Annotated[NonNegativeFloat, Scope.LATER] = 5e-4
    init: Annotated[Literal["mib", "random"], Scope.LATER] = "mib"


def pooled_defaults(preset: str, layout: str, ade_weights: tuple[float, float]) -> dict[str, Any]:
    """The published recipe, with the feature and logit weights for ADE20K."""
    values = published_defaults(preset)
    if layout == "ade20k":
        values["feature_weight"], values["logit_weight"] = ade_weights
    return values


class PooledPass(NamedTuple):
    """The forward pass of a student and its teacher, after `expose_pre_activations`."""

    logits: Tensor
    teacher_logits: Tensor
    differences: list[Tensor]
    """Student² − teacher² for the four stages, the classifier's input and the logits."""
    scale: float
    """The loss's weight: `distillation_scale` times sqrt(all classes / the step's classes)."""

    @classmethod
    def run(cls, method: Student, batch: Batch, distillation_scale: float) -> Self:
        step = method.step
        with step.hardware.autocast():
            maps = pre_activation_maps(method.network, batch.images)
        teacher_maps = pre_activation_maps(method.teacher.network, batch.images)
        scale = distillation_scale * math.sqrt(step.classes / len(step.labelled))
        return cls(maps[-1], teacher_maps[-1], differences(maps, teacher_maps), scale)
