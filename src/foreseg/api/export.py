"""`export`: a model as one ONNX file, or as a folder to share."""

from pathlib import Path

from foreseg.data import Data
from foreseg.data.used_files import used_files
from foreseg.engine.inference import Predictor
from foreseg.errors import ForesegError
from foreseg.model import sharing
from foreseg.model.folder import Model, opened_for_use
from foreseg.model.scoring import with_scores
from foreseg.runtime.console import log
from foreseg.runtime.hardware import Hardware
from foreseg.runtime.outputs import Outputs


def export(
    model: str | Path | Model,
    onnx: str | Path | None = None,
    *,
    confidence: bool = False,
    share: str | Path | None = None,
    with_memory: bool = False,
    data: Data | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Path:
    """Write a model as an ONNX file, as a folder to share, or both.

    Args:
        model: A model folder, a Hub name or a loaded model.
        onnx: The file to write. It is checked against PyTorch before it replaces anything.
        confidence: Give the ONNX file a second output, each pixel's probability.
        share: The folder to write: a copy of the model without local paths or stored images.
        with_memory: Keep the stored exemplar images in the copy.
        data: Evaluate on it as `eval` does, for the copy's model card.
        overwrite: Replace a model at `share`, and a file at `onnx` that is not foreseg's own.
        device: Where to evaluate: "cpu", "cuda" or "cuda:N". A loaded model keeps its own.

    Returns:
        `onnx` if it is given, and otherwise `share`.
    """
    if (result := onnx or share) is None:
        raise ForesegError("Say what to write: --onnx FILE, --share DIR, or both.")
    if confidence and not onnx:
        raise ForesegError("--confidence is an output of the ONNX file. Give --onnx FILE too.")
    if (with_memory or data is not None) and not share:
        raise ForesegError("--with-memory and --data go with --share DIR.")
    loaded = opened_for_use(model, device)
    Outputs(loaded.folder, data, referred=used_files(data), overwrite=overwrite).check(onnx)
    if share:
        sharing.check_target(loaded, Path(share), overwrite)
    graph = _checked_graph(loaded, confidence) if onnx else b""
    if share:  # first, because the file may go into it
        scores = None if data is None else with_scores(loaded, data).scores
        sharing.write_copy(loaded, scores, Path(share), with_memory)
    if onnx:
        Outputs(loaded.folder, data, share, overwrite=overwrite).write(onnx, graph, durable=True)
        log.info(f"Wrote {onnx}.")
    return Path(result)


def _checked_graph(model: Model, confidence: bool) -> bytes:
    try:
        from foreseg.model.to_onnx import graph, parity
    except ImportError as error:
        raise ForesegError(
            f"ONNX needs {error.name}: pip install onnx onnx-ir onnxruntime 'onnxscript>=0.7.1'"
        ) from error
    predictor = Predictor(model.read_network(), Hardware.choose("cpu", "fp32"))
    built = graph.build(
        predictor.frozen.network, model.classes, model.conversion, confidence=confidence
    )
    gap = parity.check(built, predictor, model.conversion)
    log.info(f"ONNX Runtime agrees with PyTorch at two sizes: logits to {gap:.0e} of the largest.")
    return built.SerializeToString()
