"""The small-step rule, which limits forgetting in a step that has few images.

Few images cannot show what a change of the features does to old classes. If a step has a share
s < 1 of the images that `ample_share` asks for, the features and the classifier's old rows train at
s² times their learning rate. The rows of the step's classes and of the background train at
min(1/s², `MAX_BOOST`) times `later_lr`, unless `classifier_lr_factor` is larger.
"""

from functools import partial

import torch
from torch import nn

from foreseg.data.sample import BACKGROUND
from foreseg.engine.step import Step
from foreseg.settings import LoopSettings

MAX_BOOST = 30


class SmallStep:
    """`LoopMethod` applies the rule, so it is the same for all methods."""

    def __init__(self, settings: LoopSettings, step: Step) -> None:
        images = max(1, len(step.samples))  # an edit has none
        share = images / max(images, settings.ample_share * step.earlier_images)
        self.step, self.applies = step, share < 1
        self.features, self.own_rows = share**2, settings.classifier_lr_factor
        self.old_rows = self.features * self.own_rows
        if self.applies:
            self.own_rows = max(self.own_rows, min(MAX_BOOST, share**-2))

    @property
    def undistilled(self) -> list[int]:
        """The classes on whose pixels the teacher is wrong, and could not be overcome.

        That is so for a class that is split off from an old one. In a small step it is so for all
        new classes, because the features barely move.
        """
        step = self.step
        return list(range(step.old_classes, step.classes) if self.applies else step.carved)

    def slow_old_rows(self, classifier: nn.Conv2d) -> None:
        """Scale the old rows' gradient: they share a tensor, and so a rate, with the new rows."""
        if not self.applies:
            return
        scales = torch.full((self.step.classes,), self.old_rows / self.own_rows)
        scales[[BACKGROUND, *self.step.labelled]] = 1
        for parameter in classifier.parameters():
            by_row = scales.to(parameter.device).view(-1, *[1] * (parameter.ndim - 1))
            parameter.register_hook(partial(torch.mul, other=by_row))
