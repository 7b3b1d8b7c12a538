"""`predict`: masks, overlays and confidence maps for images."""

from pathlib import Path
from typing import Literal, Unpack, overload

from foreseg.data.input_reader import RangeOption
from foreseg.data.inputs import Images
from foreseg.engine.tiling import InferenceScale
from foreseg.errors import ForesegError
from foreseg.model.folder import Masks, MasksAndConfidences, Model, ScaleOptions, opened_for_use
from foreseg.model.prediction_files import write_predictions

ModelSource = str | Path | Model


class _ToFiles(ScaleOptions, total=False):
    overlays: bool
    confidence: bool
    overwrite: bool
    device: str | None


class _InMemory(ScaleOptions, total=False):
    out: None
    device: str | None


@overload
def predict(
    model: ModelSource, images: Images, out: str | Path, **kw: Unpack[_ToFiles]
) -> list[Path]: ...
@overload
def predict(
    model: ModelSource, images: Images, *, confidence: Literal[False] = ..., **kw: Unpack[_InMemory]
) -> Masks: ...
@overload
def predict(
    model: ModelSource, images: Images, *, confidence: Literal[True], **kw: Unpack[_InMemory]
) -> MasksAndConfidences: ...
@overload
def predict(
    model: ModelSource, images: Images, *, confidence: bool, **kw: Unpack[_InMemory]
) -> Masks | MasksAndConfidences: ...
def predict(
    model: str | Path | Model,
    images: Images,
    out: str | Path | None = None,
    *,
    overlays: bool = False,
    confidence: bool = False,
    tile: int | str | None = None,
    scale: float = 1.0,
    value_range: RangeOption = None,
    overwrite: bool = False,
    device: str | None = None,
) -> list[Path] | Masks | MasksAndConfidences:
    """Predict the class id of each pixel, and write the masks as `out/<stem>.png`.

    A GeoTIFF's mask is also written as `out/geotiff/<stem>.tif`, at the same place on the map.

    Args:
        model: A model folder, a Hub name or a loaded model.
        images: A file; a folder, whose subfolders are mirrored in `out`; or images in memory,
            whose files are numbered.
        out: The folder to write to. Without it, the masks are returned.
        overlays: Also write `out/overlays/<stem>.jpg`.
        confidence: Also write each pixel's probability as `out/confidence/<stem>.png`.
        tile: For a mosaic or panorama, the size of one scene in it: 512, or "480x360" (width by
            height). By default an image is one scene, as in training.
        scale: Upsample the network's input by this factor.
        value_range: The values of black and white in deep images, if they are not the model's.
        overwrite: Also replace files that foreseg did not write, or that have changed since.
        device: "cpu", "cuda" or "cuda:N". A loaded model keeps its own.

    Returns:
        The masks' paths, or without `out` what `Model.predict` returns.

    Raises:
        ForesegError: Some images cannot be read. It names them, once all others are written.
    """
    view, loaded = InferenceScale.of(tile, scale), opened_for_use(model, device)
    if out is None:
        if overlays:
            raise ForesegError("Overlays are files. Give `out`, the folder to write them to.")
        return loaded.predict(
            images, confidence=confidence, tile=tile, scale=scale, value_range=value_range
        )
    extras = {"overlays": overlays, "confidence": confidence}
    reader = loaded.reader.given(value_range, images)
    return write_predictions(loaded, images, Path(out), view, reader, overwrite=overwrite, **extras)
