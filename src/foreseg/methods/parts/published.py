"""MiB's training recipe, which the other methods that the paper compares with also use.

They keep their published losses and initialisation under every preset, and under `paper` their
published schedule too.
"""

from typing import Annotated, Any

from pydantic import BaseModel, NonNegativeFloat
from torch import Tensor

from foreseg.engine.batches import Batch
from foreseg.engine.step import Step
from foreseg.settings import LoopSettings, Scope


class ComparedSettings(LoopSettings):
    published_length: Annotated[bool, Scope.LATER] = False
    """Use the authors' length for a setup's later steps, where it differs from the first's."""

    def has_published_length(self, step: Step) -> bool:
        return self.published_length and not (step.is_first or self.iterations_per_class)


class ScaledDistillation(BaseModel):
    """A mixin and not a `Settings`, so that no method inherits another's tuning."""

    distillation_scale: Annotated[NonNegativeFloat, Scope.LATER] = 1.0
    """Multiplies the weight of every loss that ties the network to its teacher."""


def published_defaults(preset: str) -> dict[str, Any]:
    if preset != "paper":
        return {}
    return {"batch_size": 24, "nesterov": True, "published_length": True}


def per_pixel(batch: Batch, weight: float = 1.0) -> Tensor:
    """`weight` / the batch's pixels. As in the official code, ignored pixels count too."""
    return batch.images.new_full((), weight / batch.labels.numel())
