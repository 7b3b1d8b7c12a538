"""The whole graph: an image in, and class ids at the same size out."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version

import onnx
import torch
from onnx.helper import np_dtype_to_tensor_dtype
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from foreseg.data.conversion import Conversion
from foreseg.errors import ForesegError, first_line
from foreseg.model.to_onnx.preprocessing import input_type, resize_nodes
from foreseg.networks.base import Network, resize_bilinear

OPSET = 18
"""The first with a `Resize` that antialiases."""
MAX_BYTES = 2 * 10**9
IMAGE, MASK, CONFIDENCE = "image", "mask", "confidence"
RESIZED, LOGITS = "small", "logits"
"""Values inside the graph: the network's input and its output."""


class _Segmenter(nn.Module):
    def __init__(self, network: Network, confidence: bool) -> None:
        super().__init__()
        self.network, self.confidence = network, confidence

    def forward(self, images: Tensor, resized: Tensor) -> list[Tensor]:
        logits = self.network(resized).logits
        upsampled = resize_bilinear(logits, images.shape[1:3])
        outputs = [logits, self.network.class_scores(upsampled).argmax(1).int()]
        if self.confidence:
            outputs.append(self.network.probabilities(upsampled).amax(1))
        return outputs


def build(
    network: Network, classes: Sequence[str], conversion: Conversion, *, confidence: bool
) -> onnx.ModelProto:
    """The graph of a frozen float32 `network` that is on the CPU."""
    if sum(tensor.nbytes for tensor in network.state_dict().values()) > MAX_BYTES:
        raise ForesegError("This network's weights exceed the 2 GB that one ONNX file can hold.")
    # Sides of a few cells, or equal ones, would be traced as special cases.
    examples = (
        torch.zeros(2, 389, 541, 3, dtype=torch.uint8),
        torch.zeros(2, 3, *network.input_size(389, 541)),
    )
    free = torch.export.Dim.AUTO
    with _exporting():
        program = torch.onnx.export(
            _Segmenter(network, confidence).eval(),
            examples,
            input_names=[IMAGE, RESIZED],
            output_names=[LOGITS, MASK, CONFIDENCE] if confidence else [LOGITS, MASK],
            dynamic_shapes=[dict.fromkeys(axes, free) for axes in ((0, 1, 2), (0, 2, 3))],
            opset_version=OPSET,
            verbose=False,
        )
        preprocessing = resize_nodes(network.input_size, IMAGE, RESIZED, conversion)
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, which hold local paths
    model = program.model_proto
    graph = model.graph
    for node in reversed(preprocessing):
        graph.node.insert(0, node)
    del graph.input[1], graph.output[0], graph.value_info[:]
    for value in *graph.input, *graph.output, *graph.initializer:
        del value.metadata_props[:]
    for value in *graph.input, *graph.output:
        sides = value.type.tensor_type.shape.dim
        for side, name in zip(sides, ("batch", "height", "width"), strict=False):
            side.dim_param = name
    dtype, band_count = input_type(conversion)  # the traced part reads only the image's size
    image = graph.input[0].type.tensor_type
    image.elem_type, image.shape.dim[3].dim_value = np_dtype_to_tensor_dtype(dtype), band_count
    model.producer_name, model.producer_version = "foreseg", version("foreseg")
    model.doc_string = (
        f"Takes upright {dtype} images, (batch, height, width, {band_count}), and gives each "
        "pixel's class id. "
        'The metadata "classes" is a JSON list of the names in id order.'
    )
    properties = {"classes": json.dumps(list(classes))}
    if conversion.bands or conversion.value_range:
        properties["conversion"] = conversion.model_dump_json(exclude_defaults=True)
    onnx.helper.set_model_props(model, properties)
    return model


@contextmanager
def _exporting() -> Iterator[None]:
    """Silence the exporter's internal warnings, and report its errors. `parity` checks it."""
    levels = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnxscript"))}
    for log in levels:
        log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise ForesegError(f"PyTorch cannot write this network as ONNX: {cause}") from error
    finally:
        for log, level in levels.items():
            log.setLevel(level)
