"""`export`: a model as one ONNX file."""

from pathlib import Path

from foreseg.console import say
from foreseg.errors import ForesegError
from foreseg.files import write_file
from foreseg.hardware import Hardware
from foreseg.inference import Predictor
from foreseg.model import Model


def export(model: str | Path | Model, onnx: str | Path, *, confidence: bool = False) -> Path:
    """Write `model` as an ONNX file, checked against PyTorch."""
    loaded = model if isinstance(model, Model) else Model(model, "cpu")
    _write_onnx(loaded, Path(onnx), confidence)
    return Path(onnx)


def _write_onnx(model: Model, path: Path, confidence: bool) -> None:
    try:
        from foreseg.to_onnx import graph, parity
    except ImportError as error:
        raise ForesegError(f"ONNX needs {error.name}: pip install 'foreseg[onnx]'") from error
    predictor = Predictor(model.read_network(), Hardware.choose("cpu", "fp32"))
    built = graph.build(predictor.frozen.network, model.classes, confidence=confidence)
    agreement = parity.check(built, predictor)
    write_file(path, built.SerializeToString(), durable=True)
    say(f"Wrote {path}. At two sizes, {agreement:.3%} of its pixels have PyTorch's class.")
