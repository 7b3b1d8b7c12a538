"""The networks that a model folder can hold, by their names in `model.json`."""

from foreseg.methods import METHODS
from foreseg.networks.base import Network


def network_types() -> dict[str, type[Network]]:
    return {method.network_type.kind: method.network_type for method in METHODS.values()}
