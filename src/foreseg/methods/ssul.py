"""SSUL: "Semantic Segmentation with Unknown Label for Exemplar-based Class-Incremental Learning"
(NeurIPS 2021). With a `memory`, it is SSUL-M."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from foreseg.data.sample import BACKGROUND, IGNORE, Sample
from foreseg.engine.batches import Batch, Batches, MapReader
from foreseg.engine.loop import MAIN
from foreseg.engine.step import Step
from foreseg.losses.pixel import mean_factor
from foreseg.losses.upsampling import best_class, upsampled_labels, upsampled_losses
from foreseg.methods.base import Tensors
from foreseg.methods.looping import NORMS, LoopMethod, modules_of
from foreseg.methods.parts.published import ComparedSettings, published_defaults
from foreseg.methods.parts.segments import saliency
from foreseg.methods.parts.segments.visual import VisualSegments
from foreseg.networks.base import FrozenCopy
from foreseg.networks.ssul import SsulDeepLab
from foreseg.settings import Scope

SEGMENTS = 32


class SsulSettings(ComparedSettings):
    freeze_norm: ClassVar[bool] = True  # type: ignore[misc]  # a constant here, not a setting
    unknown: Literal["salient", "all"] = "salient"
    """Which background pixels are labelled as the unknown class."""
    saliency: Annotated[str | None, Scope.FOLDER] = None
    """A folder with a saliency map for each training image. By default they are computed."""
    min_probability: Annotated[float, Field(gt=0, lt=1), Scope.LATER] = 0.7
    """The teacher's least sigmoid output for a pseudo-label."""


class Ssul(LoopMethod):
    """Sigmoid heads on features that are fixed after the first step."""

    name = "ssul"
    schema = SsulSettings
    network_type = needs = SsulDeepLab
    network: SsulDeepLab
    settings: SsulSettings

    @classmethod
    def own_defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        values = published_defaults(preset) | {"later_lr": 0.01}
        if layout == "ade20k":
            values |= {"unknown": "all", "later_lr": 0.05, "warm_up": 0.1}
        if preset == "paper":
            values |= {"epochs": 100} if layout == "ade20k" else {"epochs": 50, "batch_size": 32}
        return values

    @classmethod
    def check(cls, settings: SsulSettings, step: Step) -> None:
        if settings.saliency:
            saliency.find_maps(Path(settings.saliency), step.samples)

    def maps(self) -> dict[str, MapReader]:
        settings, step = self.settings, self.step
        if settings.unknown == "all":
            return {}
        folder = settings.saliency
        given = saliency.find_maps(Path(folder), step.samples) if folder else {}
        segments = VisualSegments(settings.image_size, SEGMENTS)
        segments.compute([sample for sample in step.all_samples if sample.name not in given])

        def read(sample: Sample) -> NDArray[np.uint8]:
            if sample.name in given:
                return saliency.read_map(given[sample.name])
            return saliency.salient_segments(segments.read(sample))

        return {"salient": read}

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        network, step = self.network, self.step
        if step.is_first:
            iterations = self.schedule(self.settings, step)[MAIN]
            for norm in modules_of(network.backbone, *NORMS):
                norm.momentum = min(0.5, max(0.01, 8 / iterations))  # a short step must catch up
            return
        self.teacher = FrozenCopy(network, step.hardware)
        if step.classes > step.old_classes:
            network.add_head(step.classes - step.old_classes)
        owners = [head for head in network.heads for _ in range(head.classifier.out_channels)]
        network.requires_grad_(False)
        for head in network.unknown, *(owners[index] for index in (BACKGROUND, *step.labelled)):
            for conv in modules_of(head, nn.Conv2d):
                conv.requires_grad_(True)

    def forward(self, batch: Batch) -> Tensors:
        background = batch.labels == BACKGROUND
        unknown = background & (batch.maps["salient"] > 0) if batch.maps else background
        labels = batch.labels.masked_fill(unknown, self.step.classes)
        if self.step.is_first:
            logits = self.outputs(batch).logits
        else:  # the frozen features are the teacher's, so they are computed once
            features, teacher_logits = self.teacher(batch.images)
            with self.step.hardware.autocast():
                logits = self.network.classify(self.network.head[1](features))
            odds = self.settings.min_probability / (1 - self.settings.min_probability)
            pseudo = upsampled_labels(
                confident_old_class, teacher_logits, labels.shape[1:], min_logit=math.log(odds)
            )
            labels = torch.where(background & (pseudo != BACKGROUND), pseudo, labels)
        return upsampled_losses(_pixel_losses, logits, labels, factor=mean_factor(labels != IGNORE))

    def lr_factor(self, parameter: str) -> float:
        if self.step.is_first:
            is_backbone = parameter.startswith("network.backbone.")
            return min(0.1, super().lr_factor(parameter)) if is_backbone else 1.0
        is_background = parameter.startswith(f"network.heads.{BACKGROUND}.")
        return 1e-4 if is_background else super().lr_factor(parameter)

    def new_biases(self, network: Any) -> Tensor:
        return network.heads[-1].classifier.bias.data

    def resting(self) -> Iterator[nn.Module]:
        if self.norm_is_frozen:
            yield from modules_of(self.network, *NORMS)

    def networks(self) -> list[nn.Module]:
        return [self.network if self.step.is_first else self.teacher.network]


def confident_old_class(teacher_logits: Tensor, min_logit: float) -> Tensor:
    """The teacher's top output where that is a class of at least `min_logit`, else background."""
    best = best_class(teacher_logits)
    is_confident = (teacher_logits.amax(1) >= min_logit) & (best < teacher_logits.shape[1] - 1)
    return torch.where(is_confident, best, BACKGROUND)


def sigmoid_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Binary cross-entropy with one-hot labels, summed over outputs and non-ignored pixels."""
    own = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return ((F.softplus(logits).sum(1) - own) * (labels != IGNORE)).sum()


def _pixel_losses(logits: Tensor, labels: Tensor, *, factor: Tensor) -> Tensors:
    return {"bce": factor * sigmoid_cross_entropy(logits, labels)}
