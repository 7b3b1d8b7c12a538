"""The paper's first step, then fixed features, with stored statistics as the missing negatives."""

import copy
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from foreseg import ranks
from foreseg.batches import Batch, Batches, at_stride
from foreseg.configuration import resolve
from foreseg.data import BACKGROUND, IGNORE
from foreseg.enlarging import enlarged_losses
from foreseg.gaussians import Gaussians
from foreseg.loop import seed_torch
from foreseg.losses.pixel import mean_factor, unbiased_cross_entropy
from foreseg.methods.base import Tensors
from foreseg.methods.looping import LoopMethod
from foreseg.methods.prelearn import Prelearn, Prelearning, PrelearnSettings
from foreseg.networks.base import Frozen
from foreseg.networks.deeplab import DeepLab
from foreseg.networks.wide import WideDeepLab, WideSettings, join_stages
from foreseg.settings import LoopSettings, Scope

CELLS = 2**16
"""About how many feature cells a step's statistics are taken from."""
POOL, REPLAYED = 2**15, 1024
"""Samples drawn from the Gaussians before a step, and of these, those replayed in an iteration."""


class PrelearnStatsSettings(WideSettings, Prelearning):
    later_lr: Annotated[PositiveFloat, Scope.LATER] = 0.1
    memory: Literal[0] = 0
    ample_share: Annotated[Literal[0], Scope.LATER] = 0
    freeze_norm: Annotated[Literal[True], Scope.LATER] = True
    background_clusters: Annotated[PositiveInt, Scope.FIRST] = 32
    replay_weight: Annotated[NonNegativeFloat, Scope.LATER] = 5.0
    give_way: Annotated[bool, Scope.LATER] = True
    """Let background clusters lose the weight that a new class claims from them."""

    @classmethod
    def names_in(cls, scope: Scope) -> set[str]:
        """Here only the first step pre-learns."""
        prelearning = Prelearning.model_fields.keys() - LoopSettings.model_fields.keys()
        return super().names_in(scope) | (prelearning if scope is Scope.FIRST else set())


class PrelearnStats(LoopMethod):
    """A later step trains only the rows of the classes that it labels."""

    name = "prelearn-stats"
    schema = PrelearnStatsSettings
    network_type = needs = WideDeepLab
    first_step_as = "prelearn"
    network: WideDeepLab
    settings: PrelearnStatsSettings
    pool: Tensor
    pool_classes: Tensor
    labelled: Tensor
    others: Tensor

    @classmethod
    def own_defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        return {"ample_share": 0}

    def learn(self, state: Tensors) -> dict[str, Tensors]:
        settings, step = self.settings, self.step
        if not step.is_first:
            return super().learn(state)
        seed_torch(settings.seed, step.old_classes)
        plain = DeepLab(settings, step.classes, settings.weights).to(step.hardware.device)
        Prelearn(plain, resolve(PrelearnSettings, settings.model_dump(), {}), step).learn({})
        return self.adopt(plain, {})

    def adopt(self, network: DeepLab, state: Tensors) -> dict[str, Tensors]:
        plain, network, settings, step = network, self.network, self.settings, self.step
        network.backbone, network.head = plain.backbone, plain.head
        weights, biases = plain.rows.split(settings.head_width, 1)
        network.set_rows(torch.cat([F.pad(weights, (0, settings.side_width)), biases], 1))

        frozen = Frozen(network, step.hardware).network

        def unreduced(images: Tensor) -> Tensor:
            stages = frozen.encode(images)
            return torch.cat([frozen.head(stages[-1]).float(), join_stages(stages)], 1)

        points, labels, weight = self._sample_cells(unreduced, Batches(step, settings, {}))
        head, stages = points.tensor_split([settings.head_width], 1)
        network.fit_side(stages)
        points = torch.cat([head, network.side(stages[..., None, None]).detach().flatten(1)], 1)
        background = points[labels == BACKGROUND]
        gaussians = Gaussians.clustering(
            background if len(background) else points, settings.background_clusters
        )
        gaussians.grow(step.classes)
        gaussians.absorb(points[labels != IGNORE], labels[labels != IGNORE], weight)
        return {"state": vars(gaussians)}

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        step, device = self.step, self.step.hardware.device
        self.frozen = Frozen(self.network, step.hardware)
        self.cells = points, labels, weight = self._sample_cells(
            lambda x: self.frozen(x).features, batches
        )
        self.gaussians = Gaussians(**{name: tensor.to(device) for name, tensor in state.items()})
        for new in range(step.old_classes, step.classes) if self.settings.give_way else ():
            self.gaussians.give_way(points[labels == new], weight, step.carved.get(new, BACKGROUND))
        pool, pool_classes = self.gaussians.draw(POOL)
        labelled = torch.tensor(step.labelled, device=device)
        others = ~torch.isin(torch.arange(step.classes, device=device), labelled)
        fixed = {"pool": pool, "pool_classes": pool_classes, "labelled": labelled, "others": others}
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor, persistent=False)

        rows = self.network.rows
        parents = [
            step.carved.get(new, BACKGROUND) for new in range(step.old_classes, step.classes)
        ]
        added = rows[parents]
        added[:, -1] -= math.log(20)
        self.network.set_rows(torch.cat([rows, added]))
        self.network.requires_grad_(False)
        self.change = nn.Parameter(rows.new_zeros(len(step.labelled), rows.shape[1]))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        rows = self.network.rows.index_add(0, self.labelled, self.change)
        weight, bias = rows[:, :-1, None, None], rows[:, -1]
        logits = F.conv2d(self.frozen(batch.images).features, weight, bias)
        factor = mean_factor(batch.labels != IGNORE)
        losses = enlarged_losses(
            _pixel_losses, logits, batch.labels, others=self.others, factor=factor
        )

        drawn = torch.randint(POOL, (REPLAYED,), device=rows.device)
        logits = F.linear(self.pool[drawn], rows[:, :-1], bias)[..., None, None]
        replay = unbiased_cross_entropy(logits, self.pool_classes[drawn, None, None], self.others)
        return losses | {"replay": replay * (self.settings.replay_weight / REPLAYED)}

    def end_step(self, batches: Batches) -> Tensors:
        self.network = self.snapshot()
        rows = self.network.rows
        points, labels, weight = self.cells
        guesses = F.linear(points, rows[:, :-1], rows[:, -1]).masked_fill(~self.others, -torch.inf)
        labels = torch.where(labels == BACKGROUND, guesses.argmax(1), labels)
        self.gaussians.grow(self.step.classes)
        self.gaussians.absorb(points[labels != IGNORE], labels[labels != IGNORE], weight)
        return vars(self.gaussians)

    def snapshot(self) -> WideDeepLab:
        network = copy.deepcopy(self.network)
        network.set_rows(network.rows.index_add(0, self.labelled, self.change.detach()))
        return network

    def lr_factor(self, parameter: str) -> float:
        return self.settings.classifier_lr_factor

    def networks(self) -> list[nn.Module]:
        return [self.frozen.network]

    @torch.no_grad()
    def _sample_cells(
        self, features_of: Callable[[Tensor], Tensor], batches: Batches
    ) -> tuple[Tensor, Tensor, float]:
        """Random cells of every image: features, labels, and how many cells each stands for."""
        stride, images = self.settings.output_stride, len(self.step.samples)
        cells = (self.settings.crop // stride) ** 2
        kept = min(cells, math.ceil(CELLS / images))
        seed_torch(self.settings.seed, self.step.old_classes, ranks.rank())
        found = []
        for batch in batches.whole(ranks.my_share(range(images))):
            places = torch.randperm(cells)[:kept]
            features = features_of(batch.images).flatten(2).mT[:, places]
            labels = at_stride(batch.labels, stride).flatten(1)[:, places]
            found.append((features.flatten(0, 1).cpu(), labels.flatten().cpu()))
        seed_torch(self.settings.seed, self.step.old_classes)  # from here all ranks draw alike
        parts = zip(*(pair for theirs in ranks.gather(found) for pair in theirs), strict=True)
        points, labels = (torch.cat(part).to(self.step.hardware.device) for part in parts)
        return points, labels, cells / kept


def _pixel_losses(
    logits: Tensor, labels: Tensor, *, others: Tensor, factor: Tensor
) -> dict[str, Tensor]:
    return {"ce": factor * unbiased_cross_entropy(logits, labels, others)}
