"""ALIFE: "Adaptive Logit Regularizer and Feature Replay for Incremental Semantic Segmentation"
(NeurIPS 2022). With a `memory`, which here holds features and no image, it is ALIFE-M."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from foreseg.data.sample import BACKGROUND, IGNORE
from foreseg.engine.batches import Batch, Batches, per_epoch
from foreseg.engine.loop import MAIN, fit
from foreseg.engine.step import Step
from foreseg.errors import ForesegError
from foreseg.losses.adaptive import (
    adaptive_regulariser,
    attend,
    cayley,
    focal_loss,
    rotation_losses,
)
from foreseg.losses.pixel import cross_entropy, distillation, mean_factor
from foreseg.losses.upsampling import best_class, upsampled_losses
from foreseg.methods.base import Tensors
from foreseg.methods.looping import NORMS, Stage, modules_of
from foreseg.methods.parts.published import (
    ComparedSettings,
    ScaledDistillation,
    per_pixel,
    published_defaults,
)
from foreseg.methods.student import Student
from foreseg.networks.base import FrozenCopy
from foreseg.networks.deeplab import DeepLab
from foreseg.runtime import distributed
from foreseg.settings import Scope

MIN_COVER = 0.005
"""The share of a crop that a class must fill to give a feature to the memory."""
MAX_OVERDRAW = 4
"""At most this many times `memory` crops are tried for each class."""


class Published(NamedTuple):
    ali_weight: float = 1
    kd_weight: float = 1
    epochs: int | None = None
    tuning_ali_weight: float = 1
    replay_weight: float = 1
    alignment_share: float = 0.99


_PUBLISHED: dict[str, list[Any]] = {
    "voc 19-1": [(1, 1, 5, 1, 1, 0.95)],
    "voc 15-5": [(2, 1, 10, 1, 10, 0.95)],
    "voc 15-1": [
        (3, 1, 10, 3, 1),
        (5, 10, 5, 5, 20),
        (2, 1, 5, 2, 1),
        (3, 10, 5, 3, 2),
        (2, 1, 5, 1, 1),
    ],
    "ade20k 100-50": [(1, 1, 60, 0, 0.5)],
    "ade20k 50-50": [(1, 20, 60, 0, 0.1), (1, 20, 60, 0, 0.5)],
    "ade20k 100-10": [(1, 1, 60, *last) for last in [(5, 2), (5, 1), (2, 1), (0, 0.1), (0, 0.5)]],
}
"""For each later step of a setup, the fields of `Published`."""


def published(step: Step) -> Published:
    rows = _PUBLISHED.get(step.setup, [])
    later = len(step.earlier_classes) - 1
    return Published(*rows[later]) if 0 <= later < len(rows) else Published()


class AlifeSettings(ComparedSettings, ScaledDistillation):
    """A weight that is not given is the one published for the setup and step, or else 1."""

    ali_weight: Annotated[NonNegativeFloat | None, Scope.LATER] = None
    kd_weight: Annotated[NonNegativeFloat | None, Scope.LATER] = None
    tuning_ali_weight: Annotated[NonNegativeFloat | None, Scope.LATER] = None
    replay_weight: Annotated[NonNegativeFloat | None, Scope.LATER] = None
    alignment_share: Annotated[float | None, Field(ge=0, le=1), Scope.LATER] = None
    rotation_epochs: Annotated[PositiveInt, Scope.LATER] = 10
    rotation_lr: Annotated[PositiveFloat, Scope.LATER] = 1e-2
    tuning_epochs: Annotated[PositiveInt, Scope.LATER] = 1

    @property
    def stored_images(self) -> int:
        return 0


class Alife(Student):
    """The adaptive logit regulariser on the background, and distillation on labelled pixels."""

    name = "alife"
    schema = AlifeSettings
    needs = DeepLab
    settings: AlifeSettings

    @classmethod
    def own_defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        return published_defaults(preset) | {"freeze_norm": True}

    @classmethod
    def schedule(cls, settings: AlifeSettings, step: Step) -> dict[str, int]:
        stages = super().schedule(settings, step)
        if settings.has_published_length(step) and (epochs := published(step).epochs):
            stages[MAIN] = epochs * per_epoch(settings, step)
        if settings.memory and not step.is_first:
            stages["rotation"] = settings.rotation_epochs * per_epoch(settings, step)
            stages["classifier"] = settings.tuning_epochs * per_epoch(settings, step)
        return stages

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        if self.settings.memory and not (state or self.step.is_first):
            raise ForesegError(
                "This model has no stored features of its classes, so ALIFE cannot replay them. "
                "Leave --memory out, or give it from the first step on."
            )
        super().begin_step(batches, state)
        given = self.settings.model_dump(include=set(Published._fields) - {"epochs"})
        self.weights = published(self.step)._replace(
            **{name: value for name, value in given.items() if value is not None}
        )
        self.stored = {name: tensor.to(self.step.hardware.device) for name, tensor in state.items()}
        for module in self.resting():
            module.requires_grad_(False)

    def resting(self) -> Iterator[nn.Module]:
        last_norms = modules_of(self.network.head[-1], *NORMS)  # these train, as published
        return (module for module in super().resting() if module not in last_norms)

    def later_losses(self, batch: Batch) -> Tensors:
        logits = self.outputs(batch).logits
        background = batch.labels == BACKGROUND
        scale = self.settings.distillation_scale
        return upsampled_losses(
            _pixel_losses,
            logits,
            batch.labels,
            self.teacher(batch.images).logits,
            ce_factor=per_pixel(batch),
            ali_factor=scale * self.weights.ali_weight * mean_factor(background),
            kd_factor=scale * self.weights.kd_weight * mean_factor(~background),
        )

    def end_step(self, batches: Batches) -> Tensors:
        """With a memory: rotate it into the new features' space, and tune the classifier on it."""
        settings = self.settings
        if not (settings.memory and len(self.stored.get("classes", ()))):
            return {}
        stages = self.schedule(settings, self.step)
        rotation = _Rotation(self, **self.stored)
        fit(rotation, batches, stages["rotation"], settings.rotation_lr, "rotation")
        moved = self.stored | {"features": rotation.features @ cayley(rotation.angles.detach()).mT}
        fit(_Tuning(self, **moved), batches, stages["classifier"], settings.later_lr, "classifier")
        return moved

    def remember(self, batches: Batches, state: Tensors) -> dict[str, Tensors]:
        """The state has "features", (n, memory, width), and the n "classes" that they are of."""
        step, count = self.step, self.settings.memory
        if not count:
            return {"state": {}}
        kept = dict(zip(state["classes"].tolist(), state["features"], strict=True)) if state else {}
        network = FrozenCopy(self.network, step.hardware)
        for index in (BACKGROUND, *step.labelled) if step.is_first else step.labelled:
            kept[index] = self._draw_features(network, index)
        filled = {c: v[torch.arange(count) % len(v)] for c, v in kept.items() if len(v)}
        empty = torch.zeros(0, count, self.settings.head_width)
        features = torch.stack(list(filled.values())) if filled else empty
        return {"state": {"classes": torch.tensor(list(filled)).long(), "features": features}}

    def _draw_features(self, network: FrozenCopy, index: int) -> Tensor:
        """Up to `memory` means of the class's features, each over one augmented crop."""
        step, settings = self.step, self.settings
        samples = tuple(s for s in step.samples if index in s.present or index == BACKGROUND)
        tries = MAX_OVERDRAW * math.ceil(settings.memory / settings.batch_size) if samples else 0
        found = [torch.zeros(0, settings.head_width)]
        for batch in Batches(replace(step, samples=samples), settings, {}).augmented(range(tries)):
            features = network(batch.images).features
            cover = F.avg_pool2d((batch.labels == index).float(), settings.output_stride)
            means = (features * cover[:, None]).sum((2, 3)) / cover.sum((1, 2))[:, None]
            found += distributed.gather(means[cover.mean((1, 2)) > MIN_COVER].cpu())
            if sum(map(len, found)) >= settings.memory:
                break
        return torch.cat(found).to(step.hardware.device)


class _Replaying(Stage):
    """A stage after the main one, with frozen copies of the network `before` and `after` that."""

    classes: Tensor
    features: Tensor

    def __init__(self, main: Alife, classes: Tensor, features: Tensor) -> None:
        # These stages are short, and a CUDA graph cannot hold the Cayley transform's solver.
        eager = main.settings.model_copy(update={"speedup": "eager", "max_gradient_norm": None})
        super().__init__(main.network.requires_grad_(False), eager, main.step)
        self.weights, self.before = main.weights, main.teacher
        self.after = FrozenCopy(main.network, main.step.hardware)
        self.register_buffer("classes", classes, persistent=False)
        self.register_buffer("features", features, persistent=False)


class _Rotation(_Replaying):
    """Learns, for each class, a rotation from the old feature space to the new."""

    uses_adam = True

    def __init__(self, main: Alife, classes: Tensor, features: Tensor) -> None:
        super().__init__(main, classes, features)
        width = features.shape[2]
        self.angles = nn.Parameter(features.new_zeros(len(classes), width, width))

    def forward(self, batch: Batch) -> Tensors:
        before, after = (
            network(batch.images).features.permute(0, 2, 3, 1).flatten(0, 2)
            for network in (self.before, self.after)
        )
        weights, share = attend(self.features, before), self.weights.alignment_share
        alignment, ce = rotation_losses(
            cayley(self.angles), weights @ before, weights @ after, self.network.rows, self.classes
        )
        return {"alignment": share * alignment, "ce": (1 - share) * ce}


class _Tuning(_Replaying):
    """Fine-tunes the classifier on the step's images and the rotated features."""

    def __init__(self, main: Alife, classes: Tensor, features: Tensor) -> None:
        super().__init__(main, classes, features)
        self.network.classifier.requires_grad_(True)

    def forward(self, batch: Batch) -> Tensors:
        classifier, teacher_logits = self.network.classifier, self.before(batch.images).logits
        losses = upsampled_losses(
            _tuning_losses,
            classifier(self.after(batch.images).features),
            batch.labels,
            teacher_logits,
            focal_factor=per_pixel(batch),
            ali_factor=self.weights.tuning_ali_weight * mean_factor(batch.labels == BACKGROUND),
        )
        logits = F.linear(self.features, classifier.weight.flatten(1), classifier.bias).mT
        replay = F.cross_entropy(logits, self.classes[:, None].expand(-1, logits.shape[2]))
        return losses | {"replay": self.weights.replay_weight * replay}


def _pixel_losses(
    logits: Tensor,
    labels: Tensor,
    teacher_logits: Tensor,
    *,
    ce_factor: Tensor,
    ali_factor: Tensor,
    kd_factor: Tensor,
) -> Tensors:
    background = labels == BACKGROUND
    return {
        "ce": ce_factor * cross_entropy(logits, labels.masked_fill(background, IGNORE)),
        "ali": ali_factor * (adaptive_regulariser(logits, teacher_logits) * background).sum(),
        "kd": kd_factor * (distillation(logits, teacher_logits) * ~background).sum(),
    }


def _tuning_losses(
    logits: Tensor,
    labels: Tensor,
    teacher_logits: Tensor,
    *,
    focal_factor: Tensor,
    ali_factor: Tensor,
) -> Tensors:
    background = labels == BACKGROUND
    filled = torch.where(background, best_class(teacher_logits), labels)
    return {
        "focal": focal_factor * focal_loss(logits, filled),
        "ali": ali_factor * (adaptive_regulariser(logits, teacher_logits) * background).sum(),
    }
