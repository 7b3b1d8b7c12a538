"""Teach a semantic segmentation model new classes without relabelling old data or forgetting.

Each function here is also a command. They are imported on first use, because PyTorch takes
seconds to load and `foreseg --help` should not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from foreseg.errors import ForesegError, GateError

if TYPE_CHECKING:
    from foreseg.benchmarking import benchmark
    from foreseg.checking import check
    from foreseg.demonstration import demo
    from foreseg.describing import info
    from foreseg.discovering import discover
    from foreseg.downloading import download
    from foreseg.exporting import export
    from foreseg.importing import import_model
    from foreseg.model import Model, load
    from foreseg.predicting import predict
    from foreseg.preparing import prepare
    from foreseg.reporting import report
    from foreseg.scoring import eval
    from foreseg.training import add, train

__all__ = [
    "ForesegError",
    "GateError",
    "Model",
    "add",
    "benchmark",
    "check",
    "demo",
    "discover",
    "download",
    "eval",
    "export",
    "import_model",
    "info",
    "load",
    "predict",
    "prepare",
    "report",
    "train",
]

_MODULES = {
    "Model": "model",
    "add": "training",
    "benchmark": "benchmarking",
    "check": "checking",
    "demo": "demonstration",
    "discover": "discovering",
    "download": "downloading",
    "eval": "scoring",
    "export": "exporting",
    "import_model": "importing",
    "info": "describing",
    "load": "model",
    "predict": "predicting",
    "prepare": "preparing",
    "report": "reporting",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'foreseg' has no attribute {name!r}")
    return getattr(import_module(f"foreseg.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
