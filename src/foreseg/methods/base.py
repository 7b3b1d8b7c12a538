"""The base class of all class-incremental methods."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from foreseg.configuration import preset_values
from foreseg.engine.step import Step
from foreseg.networks.base import Network
from foreseg.settings import Settings

Tensors = dict[str, Tensor]
"""Tensors by name: losses, or the state that a model folder keeps."""


class Method(nn.Module):
    """Trains one step. Most methods extend `LoopMethod`, which does so by gradient descent."""

    name: ClassVar[str]
    """As given to `--method`."""
    schema: ClassVar[type[Settings]]
    """The class of its settings."""
    network_type: ClassVar[Any]
    """The `Network` that its first step creates."""
    continual: ClassVar[bool] = True
    """False for a method that must see all classes at once."""
    slow_to_score: ClassVar[bool] = False
    """Whether evaluation is slower than training. A study then scores only the last step."""
    first_step_as: ClassVar[str | None] = None
    """The method with an identical first step, which a study then trains once for both."""
    revision: ClassVar[int] = 1
    """Raise it when the method learns something else, so that no older model passes as the same."""
    source: ClassVar[str | None] = None
    """For a method from a user's file, that file's digest."""

    def __init__(self, network: Network, settings: Settings, step: Step) -> None:
        super().__init__()
        self.network, self.settings, self.step = network, settings, step

    @classmethod
    def defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        """The default settings for a preset and a data layout, such as "voc"."""
        return preset_values(preset, layout) | cls.own_defaults(preset, layout)

    @classmethod
    def own_defaults(cls, preset: str, layout: str) -> dict[str, Any]:
        """Settings that override the preset's, and those of a model of another method."""
        return {}

    @classmethod
    def first_network(cls, settings: Any, classes: int, weights: str) -> Network:
        """The network at the start of the first step."""
        return cls.network_type(settings, classes, weights)

    @classmethod
    def accepts(cls, network_type: type[Network]) -> bool:
        """Whether it can add classes to a model with such a network."""
        return cls.continual and network_type is cls.network_type

    @classmethod
    def check(cls, settings: Any, step: Step) -> None:
        """Raise `ForesegError` if the step cannot be trained. Runs before any training."""

    @classmethod
    def schedule(cls, settings: Any, step: Step) -> dict[str, int]:
        """The iterations of each training stage. Empty for a single pass over the images."""
        return {}

    def learn(self, state: Tensors) -> dict[str, Tensors]:
        """Train `network` in place.

        Args:
            state: The "state" that this method returned in the previous step, or empty.

        Returns:
            What the model folder keeps besides the weights: "state", and optionally "memory".
            State whose name starts with "ledger" describes single images, and is never shared.

        Raises:
            NothingToLearnError: The step would change nothing. Raise it on every rank.
        """
        raise NotImplementedError

    def edit(self, state: Tensors, table: Sequence[int]) -> tuple[Tensors, set[str]]:
        """Merge and remove classes in `network`, in place, and forget the images `step.samples`.

        By default the network keeps all its outputs, and only the predicted ids are replaced. A
        method that does not override this is never asked to forget.

        Args:
            state: As for `learn`.
            table: The id that each class becomes: its own, that of the class it is merged into, or
                0 if it is removed. An id that an earlier edit freed maps to itself.

        Returns:
            The new state, and the digests of all forgotten images, their copies included.
        """
        self.network.remap(table)
        return state, set()

    def adopt(self, network: Any, state: Tensors) -> dict[str, Tensors]:
        """Replaces `learn` in a first step that reuses another run's trained `network`."""
        raise NotImplementedError
