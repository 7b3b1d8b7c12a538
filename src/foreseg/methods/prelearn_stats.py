"""The paper's first step, then fixed features, with stored statistics as the missing negatives."""

import copy
import math
from collections.abc import Callable
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from foreseg import ranks
from foreseg.batches import Batch, Batches, at_stride
from foreseg.configuration import resolve
from foreseg.console import say
from foreseg.data import BACKGROUND, IGNORE
from foreseg.enlarging import enlarged_losses
from foreseg.errors import ForesegError
from foreseg.gaussians import Gaussians
from foreseg.loop import seed_torch
from foreseg.losses.pixel import mean_factor, unbiased_cross_entropy
from foreseg.methods.base import Tensors
from foreseg.methods.looping import LoopMethod
from foreseg.methods.prelearn import Prelearn, Prelearning, PrelearnSettings
from foreseg.networks.base import Frozen, Network
from foreseg.networks.deeplab import DeepLab
from foreseg.networks.imported import Imported
from foreseg.networks.wide import PreparedDeepLab, Wide, WideDeepLab, WideSettings, join_stages
from foreseg.probing import Probe, absorb, sample_points
from foreseg.settings import LoopSettings, Scope
from foreseg.step import Step

CELLS = 2**16
"""About how many feature cells a step's statistics are taken from."""
POOL, REPLAYED = 2**15, 1024
"""Samples drawn from the Gaussians before a step, and of these, those replayed in an iteration."""
_FIXED = {"memory": 0, "ample_share": 0, "freeze_norm": True}


class PrelearnStatsSettings(WideSettings, Prelearning):
    later_lr: Annotated[PositiveFloat, Scope.LATER] = 0.1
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
    """A later step trains only the rows of the classes that it labels.

    One that labels none gathers statistics, under the labels that the model itself gives.
    """

    name = "prelearn-stats"
    schema = PrelearnStatsSettings
    network_type = WideDeepLab
    first_step_as = "prelearn"
    settings: PrelearnStatsSettings
    pool: Tensor
    pool_classes: Tensor
    labelled: Tensor
    others: Tensor

    @classmethod
    def own_defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        return dict(_FIXED)

    @classmethod
    def first_network(cls, settings: Any, classes: int, weights: str) -> Network:
        """The first step trains a plain one, and then widens it."""
        return DeepLab(settings, classes, weights)

    @classmethod
    def accepts(cls, network_type: type[Network]) -> bool:
        return network_type is DeepLab or issubclass(network_type, Wide)

    @classmethod
    def check(cls, settings: Any, step: Step) -> None:
        if given := [name for name, value in _FIXED.items() if getattr(settings, name) != value]:
            raise ForesegError(
                f"{cls.name} keeps statistics in place of images, and never moves the features. "
                f"Leave out {' and '.join(given)}, or choose another --method."
            )

    def learn(self, state: Tensors) -> dict[str, Tensors]:
        settings, step = self.settings, self.step
        state = {name: tensor.to(step.hardware.device) for name, tensor in state.items()}
        if step.is_first:
            first = resolve(PrelearnSettings, settings.model_dump(), {})
            Prelearn(self.network, first, step).learn({})
            return self.adopt(self.network, {})
        if type(self.network) is DeepLab:
            if step.labelled:
                raise ForesegError(
                    f"This model lacks the statistics that {self.name} adds classes with. `foreseg "
                    "prepare MODEL IMAGES --out NEW` builds them from unlabelled images."
                )
            self.network = PreparedDeepLab.around(self.network, settings)
        if isinstance(self.network, Imported | PreparedDeepLab):
            return {"state": self._probe(self.network, state)}
        if step.labelled:
            return super().learn(state)
        frozen, gaussians = Frozen(self.network, step.hardware), Gaussians(**state)
        batches = Batches(step, settings, {})
        points, labels, weight = self._sample_cells(lambda x: frozen(x).features, batches)
        gaussians.absorb(points, self._guessed(points, labels), weight)
        return {"state": vars(gaussians)}

    def adopt(self, network: DeepLab, state: Tensors) -> dict[str, Tensors]:
        settings, step = self.settings, self.step
        self.network = wide = WideDeepLab.around(network, settings)
        frozen = Frozen(wide, step.hardware).network

        def unreduced(images: Tensor) -> Tensor:
            stages = frozen.encode(images)
            return torch.cat([frozen.head(stages[-1]).float(), join_stages(stages)], 1)

        points, labels, weight = self._sample_cells(unreduced, Batches(step, settings, {}))
        wide.fit_side(points[:, settings.head_width :])
        points = wide.reduce(points)
        gaussians = self._clustered(points, labels)
        gaussians.absorb(points[labels != IGNORE], labels[labels != IGNORE], weight)
        return {"state": vars(gaussians)}

    def _probe(self, network: Wide, state: Tensors) -> Tensors:
        """Any step on a network that others trained. The first to see images fits its side path."""
        settings, step = self.settings, self.step
        if step.labelled and not state:
            say(
                "This model knows no images but these, so its new classes are learned cautiously. "
                "`foreseg prepare` first shows it unlabelled images of everything else."
            )
        points = sample_points(network, step, settings.seed)
        seed_torch(settings.seed, step.old_classes)
        head_width = network.classifier.in_channels - network.side.out_channels
        if not (state or network.rows[:, head_width:-1].any()):
            network.fit_side(points.features[:, head_width:])
        points = points._replace(features=network.reduce(points.features))
        if state:
            known = Gaussians(**state)
        else:
            known = self._clustered(points.features, self._guessed(points.features, points.labels))
        if step.labelled:
            probe = Probe(network.rows, step.labelled, step.carved, head_width)
            network.set_rows(probe.fit(points, known, settings.replay_weight))
        known.grow(step.classes)
        absorb(known, points, self._guessed(points.features, points.labels))
        return vars(known)

    def _clustered(self, points: Tensor, labels: Tensor) -> Gaussians:
        """Empty Gaussians for the network's classes, with the background's placed on `points`."""
        background = points[labels == BACKGROUND]
        gaussians = Gaussians.clustering(
            background if len(background) else points, self.settings.background_clusters
        )
        gaussians.grow(self.network.classifier.out_channels)
        return gaussians

    def _guessed(self, points: Tensor, labels: Tensor) -> Tensor:
        """`labels`, in whose background the network chooses among the classes not labelled."""
        rows = self.network.rows
        guesses = F.linear(points, rows[:, :-1], rows[:, -1])
        guesses[:, [c for c in self.step.labelled if c < len(rows)]] = -torch.inf
        return torch.where(labels == BACKGROUND, guesses.argmax(1), labels)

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
        points, labels, weight = self.cells
        labels = self._guessed(points, labels)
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
