"""The base class of methods that train by gradient descent."""

import copy
import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from foreseg.engine import exemplars
from foreseg.engine.batches import Batch, Batches, MapReader, per_epoch
from foreseg.engine.loop import MAIN, fit, in_classifier
from foreseg.engine.step import Step
from foreseg.errors import ForesegError
from foreseg.methods.base import Method, Tensors
from foreseg.methods.parts.new_rows import grow_rows
from foreseg.methods.parts.small_step import SmallStep
from foreseg.networks.backbones import backbone_lr_factor
from foreseg.networks.base import IncrementalNetwork, Network, Output
from foreseg.networks.deeplab import DeepLab
from foreseg.runtime import distributed
from foreseg.settings import LoopSettings

NORMS = nn.BatchNorm2d, nn.SyncBatchNorm
SHORT_LR_FACTOR = 3
"""The short presets multiply each method's published `later_lr` by this."""


class LoopMethod(Method):
    """A module that maps a batch to named losses, whose sum the training loop minimises.

    The hooks run in this order:

        maps, begin_step
        for each epoch: begin_epoch, then forward for each batch
        end_step

    A resumed step runs `begin_step` again and then loads the module's parameters and buffers, so
    whatever changes later must be one of those. `forward` may be captured as a CUDA graph: it
    must keep its shapes fixed, change state in place, and read no tensor's value on the host.
    """

    schema: ClassVar[type[LoopSettings]] = LoopSettings
    network_type: ClassVar[Any] = DeepLab
    needs: ClassVar[type[Network]] = IncrementalNetwork
    """The kind of network that a model needs for this method to continue it."""
    uses_adam: ClassVar[bool] = False
    """Adam instead of SGD with momentum."""
    network: Any
    settings: LoopSettings

    def __init__(self, network: Network, settings: LoopSettings, step: Step) -> None:
        super().__init__(network, settings, step)
        self.small_step = SmallStep(settings, step)

    @classmethod
    def defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        values = super().defaults(preset, layout)
        published = values.get("later_lr", cls.schema.model_fields["later_lr"].default)
        factor = 1 if preset == "paper" else SHORT_LR_FACTOR
        return values | {"later_lr": round(factor * published, 12)}

    @classmethod
    def accepts(cls, network_type: type[Network]) -> bool:
        has_settings = issubclass(cls.schema, network_type.schema)
        return cls.continual and has_settings and issubclass(network_type, cls.needs)

    @classmethod
    def schedule(cls, settings: Any, step: Step) -> dict[str, int]:
        if step.is_first:
            fixed = settings.iterations
        else:
            fixed = (settings.iterations_per_class or 0) * (len(step.labelled) + 1)
        return {MAIN: fixed or settings.epochs * per_epoch(settings, step)}

    def learn(self, state: Tensors) -> dict[str, Tensors]:
        """Train the main stage. For more stages, override this and call `fit` for each."""
        settings, step = self.settings, self.step
        batches = self.prepare(state)
        lr = settings.lr if step.is_first else settings.later_lr
        fit(self, batches, self.schedule(settings, step)[MAIN], lr)
        if self.prior_shift:
            self.new_biases(self.network).sub_(self.prior_shift)
        return self.remember(batches, self.end_step(batches))

    def adopt(self, network: Any, state: Tensors) -> dict[str, Tensors]:
        self.network = network
        return self.remember(Batches(self.step, self.settings, {}), state)

    def prepare(self, state: Tensors) -> Batches:
        """Set up the batches and run `begin_step`: all that precedes the first iteration."""
        self._check_batch_size()
        batches = Batches(self.step, self.settings, self.maps())
        self.begin_step(batches, state)
        if isinstance(self.network, IncrementalNetwork):
            self.small_step.slow_old_rows(self.network.classifier)
        return batches

    def remember(self, batches: Batches, state: Tensors) -> dict[str, Tensors]:
        """The result of `learn`: the `state`, and the exemplars if `memory` is set."""
        if self.settings.stored_images:
            return {"state": state, "memory": exemplars.renew(self.network, batches)}
        return {"state": state}

    def maps(self) -> dict[str, MapReader]:
        """Extra label maps, which are cropped and flipped with each image into `Batch.maps`."""
        return {}

    def begin_step(self, batches: Batches, state: Tensors) -> None:
        """Add the new classes to the network, by default with random weights.

        `state` is what `end_step` returned in the previous step, or empty.
        """
        if self.step.classes > len(self.network.rows):
            self.network.set_rows(grow_rows(self.network.rows, self.step.classes, "random"))

    def begin_epoch(self, epoch: int, batches: Batches, iterations: range) -> None:
        """Runs on every rank before the `iterations` of each epoch, counted from 0."""

    def forward(self, batch: Batch) -> Tensors:
        """The named, weighted losses of one batch."""
        raise NotImplementedError

    def outputs(self, batch: Batch) -> Output:
        """The network's features and logits for a batch, computed in mixed precision."""
        with self.step.hardware.autocast():
            return self.network(batch.images)

    def end_step(self, batches: Batches) -> Tensors:
        """What the next step needs besides the network. It is saved in the model folder."""
        return {}

    def snapshot(self) -> Network:
        """The network to evaluate during training: as it would be saved if the step ended now."""
        if not self.prior_shift:
            return self.network
        network = copy.deepcopy(self.network)
        self.new_biases(network).sub_(self.prior_shift)
        return network

    def new_biases(self, network: Any) -> Tensor:
        """A view of the biases of the classes that this step adds to `network`.

        Override it for a network without a `classifier`, which otherwise gets no prior shift.
        """
        if not isinstance(network, IncrementalNetwork):
            return torch.empty(0)
        assert network.classifier.bias is not None
        return network.classifier.bias.data[self.step.old_classes :]

    @property
    def prior_shift(self) -> float:
        """How much likelier a new class is in this step's images than at large, in log-odds.

        The images were chosen for containing it, so the network learns to expect it too often. Its
        bias is lowered by this when the step ends. Replay already shows images without it.
        """
        step, settings = self.step, self.settings
        if step.classes == step.old_classes or step.memory or settings.memory:
            return 0.0
        enrichment = max(1, step.earlier_images / len(step.samples))
        return min(math.log(enrichment), settings.max_prior_shift)

    def lr_share(self, progress: float) -> float:
        """The learning rate schedule, for `progress` from 0 to 1. By default polynomial decay."""
        warm_up = 0 if self.step.is_first else self.settings.warm_up
        risen = 0.001 + 0.999 * progress / warm_up if progress < warm_up else 1
        return risen * (1 - progress) ** 0.9

    def lr_factor(self, parameter: str) -> float:
        """The learning rate multiplier for a parameter, such as "network.classifier.bias"."""
        if in_classifier(parameter) and not self.step.is_first:
            return self.small_step.own_rows
        if parameter.startswith("network.backbone."):
            return self.small_step.features * backbone_lr_factor(self.settings)
        return self.small_step.features

    def networks(self) -> list[nn.Module]:
        """The networks that run in an iteration, for the loop to compile."""
        return [self.network]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.resting():
            module.eval()
        return self

    def resting(self) -> Iterator[nn.Module]:
        """The modules that stay in evaluation mode."""
        if self.norm_is_frozen:
            yield from modules_of(self.network, *NORMS)
        if not self.step.is_first:  # or its noise would be distilled
            yield from modules_of(self.network, nn.Dropout)

    @property
    def norm_is_frozen(self) -> bool:
        return self.settings.freeze_norm and not self.step.is_first

    def _check_batch_size(self) -> None:
        size, count = self.settings.batch_size, distributed.world_size()
        if size % count:
            raise ForesegError(f"A batch of {size} cannot be shared evenly by {count} processes.")
        normalised_together = size if self.step.hardware.is_gpu else size // count
        if normalised_together == 1 and not self.norm_is_frozen:
            raise ForesegError(
                f"BatchNorm cannot learn from one image at a time. Raise batch_size to {2 * size}."
            )


class Stage(LoopMethod):
    """An extra training stage of a step, with its own parameters and losses. Pass it to `fit`."""

    def lr_factor(self, parameter: str) -> float:
        return 1.0


def modules_of(network: nn.Module, *kinds: type[nn.Module]) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, kinds)]
