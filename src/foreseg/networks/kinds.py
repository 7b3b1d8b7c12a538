"""The networks that a model folder can hold, by their names in `model.json`."""

from foreseg.methods import METHODS
from foreseg.networks.base import Network
from foreseg.networks.imported import Imported


def network_types() -> dict[str, type[Network]]:
    first = (method.network_type for method in METHODS.values())
    return {network.kind: network for network in (*first, Imported)}
