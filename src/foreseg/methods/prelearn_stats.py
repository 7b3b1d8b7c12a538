"""`prelearn`'s first step, then frozen features, with a codebook in place of the old images."""

from typing import Annotated, Any, ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from foreseg.configuration import resolve
from foreseg.engine.loop import seed_torch
from foreseg.engine.step import Step
from foreseg.errors import ForesegError
from foreseg.methods.base import Method, Tensors
from foreseg.methods.parts.codebook import Codebook
from foreseg.methods.parts.feature_replay import claimed_areas, enter, from_gaussians
from foreseg.methods.parts.linear_probe import Points, Probe, sample_points
from foreseg.methods.prelearn import Prelearn, Prelearning, PrelearnSettings
from foreseg.networks.base import Network
from foreseg.networks.deeplab import DeepLab
from foreseg.networks.side_path import SidePathDeepLab, SidePathNetwork, SidePathSettings
from foreseg.runtime.console import log
from foreseg.settings import LoopSettings, Scope

MERGING_COMPONENTS = 96
"""The codebook's entries are merged by so many of the side path's largest components."""


class PrelearnStatsSettings(SidePathSettings, Prelearning):
    background_clusters: Annotated[PositiveInt, Scope.FIRST] = 32
    """The segments into which each image is clustered for the codebook."""
    replay_weight: Annotated[NonNegativeFloat, Scope.LATER] = 5.0
    """The weight of the replayed codebook against the step's own pixels."""

    # Later steps run no training loop. `ClassVar` removes an inherited setting.
    iterations_per_class: ClassVar[None]  # type: ignore[misc]
    later_lr: ClassVar[float]  # type: ignore[misc]
    classifier_lr_factor: ClassVar[float]  # type: ignore[misc]
    warm_up: ClassVar[float]  # type: ignore[misc]
    ample_share: ClassVar[float]  # type: ignore[misc]
    max_prior_shift: ClassVar[float]  # type: ignore[misc]
    max_gradient_norm: ClassVar[None]  # type: ignore[misc]
    freeze_norm: ClassVar[bool]  # type: ignore[misc]

    @classmethod
    def names_in(cls, scope: Scope) -> set[str]:
        """Here only the first step pre-learns."""
        prelearning = Prelearning.model_fields.keys() - LoopSettings.model_fields.keys()
        return super().names_in(scope) | (prelearning if scope is Scope.FIRST else set())


class PrelearnStats(Method):
    """A later step fits only the rows of the classes that it labels, in one pass.

    Preparing only feeds the codebook, with the model's own pseudo-labels.
    """

    name = "prelearn-stats"
    schema = PrelearnStatsSettings
    network_type = SidePathDeepLab
    first_step_as = "prelearn"
    revision = 2
    network: Any
    settings: PrelearnStatsSettings

    @classmethod
    def first_network(cls, settings: Any, classes: int, weights: str) -> Network:
        """The first step trains a plain DeepLab, and then adds the side path."""
        return DeepLab(settings, classes, weights)

    @classmethod
    def accepts(cls, network_type: type[Network]) -> bool:
        return network_type is DeepLab or issubclass(network_type, SidePathNetwork)

    @classmethod
    def check(cls, settings: Any, step: Step) -> None:
        if settings.memory:
            raise ForesegError(
                f"{cls.name} keeps statistics in place of images. "
                "Leave out memory, or choose another --method."
            )

    def learn(self, state: Tensors) -> dict[str, Tensors]:
        step = self.step
        if step.is_first:
            first = resolve(PrelearnSettings, self.settings.model_dump(), {})
            Prelearn(self.network, first, step).learn({})
        elif not step.preparing and type(self.network) is DeepLab:
            raise ForesegError(
                f"This model lacks the statistics that {self.name} adds classes with. `foreseg "
                "prepare MODEL IMAGES --out NEW` builds them from unlabelled images."
            )
        else:
            log.info("This takes one pass over the images, with no epochs and no learning rate.")
        if type(self.network) is DeepLab:
            return self.adopt(self.network, {})
        if not (step.preparing or state):
            log.warning(
                "This model has no statistics of other images, so new classes are fitted "
                "conservatively. Run `foreseg prepare` on unlabelled images first to gather them."
            )
        return self._probe(state)

    def adopt(self, network: DeepLab, state: Tensors) -> dict[str, Tensors]:
        seed_torch(self.settings.seed, self.step.old_classes)
        self.network = SidePathDeepLab.around(network, self.settings)
        return self._probe({})

    def _probe(self, state: Tensors) -> dict[str, Tensors]:
        """Fit the step's rows and feed the codebook. The first call also fits the side path."""
        network, settings, step = self.network, self.settings, self.step
        sampled = sample_points(network, step, settings.background_clusters, settings.seed)
        seed_torch(settings.seed, step.old_classes)
        side = network.components
        if not (state or network.rows[:, side].any()):
            network.fit_side(sampled[0].features[:, side.start :])
        pixels, segments = (Points(network.reduce(features), areas) for features, areas in sampled)
        codebook = self._codebook(state)
        count = len(codebook.areas)
        enter(codebook, segments, step)
        if not (step.is_first or step.preparing):
            areas = claimed_areas(codebook, step, side) if count else codebook.labelled
            earlier = Points(*(t[:count].to(step.hardware.device) for t in (codebook.means, areas)))
            probe = Probe(network.rows, step, head_width=side.start)
            network.set_rows(probe.fit(pixels, earlier, settings.replay_weight))
        codebook.compress(slice(max(side.start, side.stop - MERGING_COMPONENTS), side.stop))
        return {"state": codebook.tensors()}

    def _codebook(self, state: Tensors) -> Codebook:
        if "covariances" not in state:
            return Codebook(**state) if state else Codebook.empty(self.network.rows.shape[1] - 1)
        if not self.step.preparing:
            log.warning(
                "This model is from foreseg 0.1, so its codebook is made from coarse statistics. "
                "`foreseg prepare` on its earlier images, or on others like them, gives a better "
                "one, with which new classes need fewer images."
            )
        return from_gaussians(state)
