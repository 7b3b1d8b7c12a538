"""RCIL: "Representation Compensation Networks for Continual Semantic Segmentation" (CVPR 2022)."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from foreseg.engine.batches import Batch, Batches
from foreseg.engine.step import Step
from foreseg.errors import ForesegError
from foreseg.losses.pooled import rcil_channel_distillation, rcil_spatial_distillation
from foreseg.methods.base import Tensors
from foreseg.methods.mib import MibLoss, MibSettings
from foreseg.methods.parts.new_rows import grow_rows
from foreseg.methods.parts.pooled_distillation import PooledPass, PooledSettings, pooled_defaults
from foreseg.methods.student import Student
from foreseg.networks.backbones import RESNET, family
from foreseg.networks.pre_activations import expose_pre_activations
from foreseg.networks.rcil import RcilDeepLab
from foreseg.settings import Scope


class RcilSettings(MibSettings, PooledSettings):
    kd_weight: Annotated[NonNegativeFloat, Scope.LATER] = 100.0
    starts_as_teacher: Annotated[bool, Scope.LATER] = True
    """Restart the trained branches from the merged ones. The released code leaves them as they
    were, so that a step starts from another function than the last one ended with."""


class Rcil(Student):
    """MiB's losses and pooled distillation, on pairs of branches of which one is frozen."""

    name = "rcil"
    schema = RcilSettings
    network_type = needs = RcilDeepLab
    first_step_as = None
    network: RcilDeepLab
    settings: RcilSettings

    @classmethod
    def own_defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        first_lr = {"lr": 0.02} if layout == "voc" else {}
        return pooled_defaults(preset, layout, ade_weights=(5e-6, 5e-7)) | first_lr

    @classmethod
    def check(cls, settings: RcilSettings, step: Step) -> None:
        if family(settings.backbone) != RESNET:
            raise ForesegError(
                f"rcil cannot train {settings.backbone}: it doubles the 3×3 convolution and the "
                "BatchNorm of each ResNet block. Choose a plain ResNet, or another --method."
            )

    def initial_rows(self, batches: Batches, state: Tensors) -> Tensor:
        return grow_rows(self.network.rows, self.step.classes, self.settings.init)

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        if self.step.is_first:
            return
        expose_pre_activations(self.network)
        super().begin_step(batches, state)
        self.mib_loss = MibLoss(self.settings, self.step)
        for pair in self.network.pairs:
            pair.consolidate(in_both=self.settings.starts_as_teacher)

    def resting(self) -> Iterator[nn.Module]:
        yield from super().resting()
        if not self.step.is_first:
            yield from (pair.kept for pair in self.network.pairs)

    def later_losses(self, batch: Batch) -> Tensors:
        logits, teacher_logits, differences, scale = PooledPass.run(
            self, batch, self.settings.distillation_scale
        )
        spatial = self._weighted(map(rcil_spatial_distillation, differences))
        # The logits have no channel term, so there the classifier's input takes their weight.
        channels = self._weighted(map(rcil_channel_distillation, differences[:-1]))
        return self.mib_loss(logits, teacher_logits, batch) | {
            "space": scale * spatial / len(differences),
            "channels": scale * channels / (len(differences) - 1),
        }

    def _weighted(self, distances: Iterator[Tensor]) -> Tensor:
        *features, last = distances
        return self.settings.feature_weight * sum(features) + self.settings.logit_weight * last
