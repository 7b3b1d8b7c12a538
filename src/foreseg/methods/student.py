"""The base class for knowledge distillation from a frozen copy of the previous model."""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor, nn

from foreseg.data.sample import BACKGROUND, IGNORE
from foreseg.engine.batches import Batch, Batches
from foreseg.engine.step import Step
from foreseg.methods.base import Tensors
from foreseg.methods.finetune import plain_losses
from foreseg.methods.looping import LoopMethod
from foreseg.methods.parts.new_rows import grow_rows
from foreseg.methods.parts.small_step import SmallStep
from foreseg.networks.base import FrozenCopy
from foreseg.settings import LoopSettings


class Student(LoopMethod):
    """Trains the first step with cross-entropy, and later steps with your `later_losses`."""

    first_step_as: ClassVar[str | None] = "finetune"
    teacher: FrozenCopy
    """The network as the previous step left it. The first step has none."""

    def later_losses(self, batch: Batch) -> Tensors:
        """The named losses of a later step. The rules of `forward` apply."""
        raise NotImplementedError

    def initial_rows(self, batches: Batches, state: Tensors) -> Tensor:
        """The classifier at the start of a later step, (classes, width + 1). By default MiB's."""
        return grow_rows(self.network.rows, self.step.classes, "mib")

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        if self.step.is_first:
            return
        self.teacher = FrozenCopy(self.network, self.step.hardware)
        rows = self.initial_rows(batches, state)
        for new, old in self.step.carved.items():  # it starts as the class it is split from
            rows[new] = rows[old]
        self.network.set_rows(rows)

    def forward(self, batch: Batch) -> Tensors:
        if self.step.is_first:
            return plain_losses(self.outputs(batch).logits, batch.labels)
        return self.later_losses(batch)

    def networks(self) -> list[nn.Module]:
        return [self.network] if self.step.is_first else [self.network, self.teacher.network]


def class_mask(classes: Collection[int], step: Step) -> Tensor:
    """A bool tensor of shape (step.classes,) that is true at the ids in `classes`."""
    marks = [index in classes for index in range(step.classes)]
    return torch.tensor(marks, device=step.hardware.device)


def exempt_classes(settings: LoopSettings, step: Step) -> Tensor | None:
    """The mask of the classes whose pixels unbiased distillation leaves out, if there are any."""
    classes = SmallStep(settings, step).undistilled
    return class_mask(classes, step) if classes else None


def distilled_pixels(labels: Tensor, exempt: Tensor | None) -> Tensor | None:
    """Whether each pixel's label is not `exempt`. `None` stands for all pixels."""
    return None if exempt is None else ~exempt[labels.clamp(min=BACKGROUND)]


def ignore_exemplar_background(labels: Tensor, batch: Batch, step: Step) -> Tensor:
    """`labels` with `IGNORE` for the exemplars' background, which may hide the new classes."""
    if not step.memory:
        return labels
    return labels.masked_fill((labels == BACKGROUND) & batch.replayed[:, None, None], IGNORE)
