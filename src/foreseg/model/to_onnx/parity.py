"""Checking a graph in ONNX Runtime against `predict`."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray

from foreseg.data import RgbImage
from foreseg.data.conversion import Conversion
from foreseg.data.images import as_raster
from foreseg.data.resizing import resize_image
from foreseg.data.scenes import draw_scene
from foreseg.engine.inference import Predictor
from foreseg.errors import ForesegError
from foreseg.model.to_onnx.graph import IMAGE, LOGITS, MASK, RESIZED
from foreseg.model.to_onnx.preprocessing import input_type

SIZES = (301, 467), (640, 353)
"""Neither is the size that was traced, and neither divides into patches."""
MIN_AGREEMENT, MAX_ERROR = 0.999, 1e-3
MAX_RESIZE_ERROR = 1
"""The mean difference in grey levels. Pillow rounds differently, and downscales in two stages."""


def check(model: onnx.ModelProto, predictor: Predictor, conversion: Conversion) -> float:
    """The logits' largest relative error over `SIZES`. Raises if the graph differs too much.

    Each stage is compared, since a model may see nothing but background in a generated scene.
    """
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (RESIZED, LOGITS))
    rng, errors = np.random.default_rng(0), []
    images = [_stored(resize_image(draw_scene(rng)[0], size), conversion) for size in SIZES]
    try:
        session = onnxruntime.InferenceSession(
            probe.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        results = [session.run([MASK, RESIZED, LOGITS], {IMAGE: image[None]}) for image in images]
    except Exception as error:  # its errors share no base but this
        raise _mismatch(f"cannot run the graph: {str(error)[:300]}") from error
    for size, image, (mask, resized, logits) in zip(SIZES, images, results, strict=True):
        at = f"at {size[1]}×{size[0]}"
        rgb = conversion.apply(as_raster(image, "A scene", image.shape[2]))
        pillow = resize_image(rgb, predictor.plan(size).resized).transpose(2, 0, 1)[None]
        if resized.shape != pillow.shape or np.abs(resized - pillow).mean() > MAX_RESIZE_ERROR:
            raise _mismatch(f"resizes an image {at} differently from predict")
        expected = predictor.frozen(torch.from_numpy(resized)).logits
        if logits.shape != expected.shape:
            raise _mismatch(f"gives logits of another shape than PyTorch's {at}")
        largest = expected.abs().max().clamp(min=1e-6)
        errors.append(float((torch.from_numpy(logits) - expected).abs().max() / largest))
        if not errors[-1] <= MAX_ERROR:
            raise _mismatch(f"gives logits that are off PyTorch's by {errors[-1]:.1e} {at}")
        agreement = np.mean(mask[0] == predictor.decide(expected[0], size).mask)
        if agreement < MIN_AGREEMENT:
            raise _mismatch(f"gives PyTorch's class for only {agreement:.2%} of the pixels {at}")
    return max(errors)


def _stored(scene: RgbImage, conversion: Conversion) -> NDArray[Any]:
    """`scene` in the type, the bands and the range that the graph takes."""
    dtype, band_count = input_type(conversion)
    low, high = conversion.value_range.ends if conversion.value_range else (0, 255)
    return (low + scene[..., np.arange(band_count) % 3] * ((high - low) / 255)).astype(dtype)


def _mismatch(fault: str) -> ForesegError:
    return ForesegError(
        f"ONNX Runtime {fault}. Nothing was written. Upgrade torch, onnxscript and onnxruntime, "
        "and export again."
    )
