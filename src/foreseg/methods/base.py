"""What a method is: typed settings, a network, a way to learn a step, and state to hand on."""

from typing import Any, ClassVar

from torch import Tensor, nn

from foreseg.networks.base import Network
from foreseg.settings import Settings
from foreseg.step import Step

Tensors = dict[str, Tensor]


class Method(nn.Module):
    """One step of learning. Most methods extend `LoopMethod`, which learns by gradient descent."""

    name: ClassVar[str]
    schema: ClassVar[type[Settings]]
    network_type: ClassVar[Any]
    """A `Network` made from (settings, classes, weights). Methods that share one can follow each
    other in a model's lineage."""
    continual: ClassVar[bool] = True
    """False for a method that must see all classes at once."""
    first_step_as: ClassVar[str | None] = None
    """The method whose first step is the very same as this one's, so that a study can share it."""

    def __init__(self, network: Network, settings: Settings, step: Step) -> None:
        super().__init__()
        self.network, self.settings, self.step = network, settings, step

    @classmethod
    def defaults(cls, preset: dict[str, Any]) -> dict[str, Any]:
        """The settings that this method takes from a preset."""
        return preset

    def learn(self, state: Tensors) -> dict[str, Tensors]:
        """Train `network` in place, given the `state` that the previous step left.

        Returns what the model folder keeps besides the weights: "state", and perhaps "memory".
        """
        raise NotImplementedError
