"""Checking a graph in ONNX Runtime against `predict`."""

import numpy as np
import onnx
import onnxruntime
import torch

from foreseg.errors import ForesegError
from foreseg.inference import Predictor
from foreseg.resizing import resize_image
from foreseg.scenes import draw_scene
from foreseg.to_onnx.graph import IMAGE, LOGITS, MASK, SMALL

SIZES = (301, 467), (640, 353)
"""Neither is the size that was traced, and neither divides into patches."""
MIN_AGREEMENT, MAX_ERROR = 0.999, 1e-3


def check(model: onnx.ModelProto, predictor: Predictor) -> float:
    """The least share of pixels with PyTorch's class, over `SIZES`. Refuses a graph that differs.

    A model may see only background in a generated scene, so the logits are compared as well.
    """
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (SMALL, LOGITS))
    session = onnxruntime.InferenceSession(
        probe.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    rng, agreements = np.random.default_rng(0), []
    for size in SIZES:
        image = resize_image(draw_scene(rng)[0], size)
        mask, small, logits = session.run([MASK, SMALL, LOGITS], {IMAGE: image[None]})
        expected = predictor.frozen(torch.from_numpy(small)).logits.numpy()
        error = np.abs(logits - expected).max() / max(np.abs(expected).max(), 1e-6)
        agreement = float(np.mean(mask[0] == predictor.predict(image)))
        if not (agreement >= MIN_AGREEMENT and error <= MAX_ERROR):
            raise ForesegError(
                f"At {size[1]}×{size[0]}, ONNX Runtime gives PyTorch's class for {agreement:.2%} "
                f"of the pixels, and its logits are off by {error:.1e} of the largest. Nothing "
                "was written. Upgrade torch, onnxscript and onnxruntime, and export again."
            )
        agreements.append(agreement)
    return min(agreements)
