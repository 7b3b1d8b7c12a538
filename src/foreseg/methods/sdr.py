"""SDR: "Continual Semantic Segmentation via Repulsion-Attraction of Sparse and Disentangled Latent
Representations" (CVPR 2021)."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from foreseg.data.sample import BACKGROUND, IGNORE
from foreseg.engine.batches import Batch, Batches, at_stride
from foreseg.engine.step import Step
from foreseg.errors import ForesegError
from foreseg.losses.contrast import membership
from foreseg.losses.latent import attraction, matching, repulsion, sparsity
from foreseg.methods.base import Tensors
from foreseg.methods.finetune import plain_losses
from foreseg.methods.mib import MibLoss, MibSettings
from foreseg.methods.parts.new_rows import grow_rows
from foreseg.methods.parts.published import published_defaults
from foreseg.methods.student import Student
from foreseg.networks.backbones import LAYER_NORMED, family
from foreseg.networks.deeplab import DeepLab
from foreseg.runtime import distributed
from foreseg.runtime.console import log
from foreseg.settings import Scope


class SdrSettings(MibSettings):
    kd_weight: Annotated[NonNegativeFloat, Scope.LATER] = 100.0
    matching_weight: Annotated[NonNegativeFloat, Scope.LATER] = 1e-2
    contrast_weight: Annotated[NonNegativeFloat, Scope.LATER] = 1e-3
    """The weight of both the attraction and the repulsion."""
    sparsity_weight: NonNegativeFloat = 1e-3


class Sdr(Student):
    """MiB's losses, and four that shape the backbone's output around a prototype for each class."""

    name = "sdr"
    schema = SdrSettings
    needs = DeepLab
    first_step_as = None
    settings: SdrSettings
    totals: Tensor
    """(classes, width + 1): the sum of each foreground class's features so far, and their count."""

    @classmethod
    def own_defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        batch = {"batch_size": 4 if layout == "ade20k" else 8} if preset == "paper" else {}
        return published_defaults(preset) | batch

    @classmethod
    def check(cls, settings: SdrSettings, step: Step) -> None:
        if (kind := family(settings.backbone)) in LAYER_NORMED:
            raise ForesegError(
                f"sdr cannot train {settings.backbone}: its sparsity loss needs features that are "
                f"never negative, and a {kind}'s are signed. Choose a ResNet, or another --method."
            )

    def initial_rows(self, batches: Batches, state: Tensors) -> Tensor:
        return grow_rows(self.network.rows, self.step.classes, "random")

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        width = self.network.backbone.feature_info.channels()[-1]
        totals = torch.zeros(self.step.classes, width + 1, dtype=torch.float64)
        if state:
            totals[: self.step.old_classes] = state["totals"]
        elif not self.step.is_first:
            log.warning("Another method trained the old classes, so they have no prototypes.")
        self.register_buffer("totals", totals.to(self.step.hardware.device))
        super().begin_step(batches, state)
        self.mib_loss = MibLoss(self.settings, self.step)

    def forward(self, batch: Batch) -> Tensors:
        settings = self.settings
        with self.step.hardware.autocast():
            stages = self.network.encode(batch.images)
            logits = self.network.read_out(stages).logits
        features = stages[-1].permute(0, 2, 3, 1).flatten(0, 2).float()
        labels = at_stride(batch.labels, settings.output_stride).flatten()
        sparse = {"sparsity": settings.sparsity_weight * sparsity(features, self._members(labels))}
        labelled = self._members(labels.masked_fill(labels == BACKGROUND, IGNORE))
        self.totals += distributed.all_reduce(labelled @ F.pad(features.detach(), (0, 1), value=1))
        if self.step.is_first:
            return plain_losses(logits, batch.labels) | sparse

        teacher_logits = self.teacher(batch.images).logits
        sums, counts = self.totals.split(features.shape[1], 1)
        prototypes = (sums / counts.clamp(min=1)).float()
        pseudo = teacher_logits.argmax(1).flatten().masked_fill(labels != BACKGROUND, IGNORE)
        predicted = self._members(pseudo) * (counts > 0)
        latent = {
            "matching": settings.matching_weight * matching(features, predicted, prototypes),
            "attraction": settings.contrast_weight * attraction(features, labelled, prototypes),
            "repulsion": settings.contrast_weight * repulsion(features, labelled),
        }
        return self.mib_loss(logits, teacher_logits, batch) | latent | sparse

    def end_step(self, batches: Batches) -> Tensors:
        return {"totals": self.totals}

    def _members(self, labels: Tensor) -> Tensor:
        return membership(labels[None], self.step.classes)[0]
