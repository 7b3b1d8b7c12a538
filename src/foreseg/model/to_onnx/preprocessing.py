"""The graph's preprocessing: converting and resizing an image, as `predict` does.

PyTorch's exporter cannot round a size, and computes sizes in float32, where a half may round the
other way. So a network's `input_size` is traced on its own, and written out in float64.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor, nn

from foreseg.data.conversion import Conversion
from foreseg.data.resizing import Size

_OPERATORS = {
    "add": ["Add"],
    "sub": ["Sub"],
    "mul": ["Mul"],
    "truediv": ["Div"],
    "floordiv": ["Div", "Floor"],
    "neg": ["Neg"],
    "pow": ["Pow"],
    "round": ["Round"],
    "ceil": ["Ceil"],
    "floor": ["Floor"],
    "trunc": ["Floor"],
    "sym_max": ["Max"],
    "sym_min": ["Min"],
    "sym_float": ["Identity"],
    "_sym_sqrt": ["Sqrt"],
}


class OnnxNodes(list[NodeProto]):
    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        name = f"shrinking_{len(self)}"
        self.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, value: object, dtype: type) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))


def input_type(conversion: Conversion) -> tuple[np.dtype[Any], int]:
    """The type and the number of bands that the graph takes: those of the training images."""
    found, bands = conversion.value_range, conversion.bands
    dtype = np.dtype(found.dtype or "float32") if found else np.dtype(np.uint8)
    return dtype, bands.count if bands and bands.is_deep == bool(found) else 3


def _convert(nodes: OnnxNodes, conversion: Conversion, images: str) -> str:
    """Append the nodes of `Conversion.apply`. The result is floats, with channels last."""
    found, bands = conversion.value_range, conversion.bands
    if found:
        images = nodes.add("Cast", images, to=TensorProto.DOUBLE)
    if bands and bands.is_deep == bool(found):
        indices = nodes.constant(np.resize(bands.read, 3) - 1, np.int64)
        images = nodes.add("Gather", images, indices, axis=3)
    if not found:
        return nodes.add("Cast", images, to=TensorProto.FLOAT)
    (low, high), (black, white) = found.ends, (nodes.constant(v, np.float32) for v in (0, 255))
    pixels = nodes.add("Sub", images, nodes.constant(low, np.float64))
    pixels = nodes.add("Mul", pixels, nodes.constant(255 / (high - low), np.float64))
    pixels = nodes.add("Cast", pixels, to=TensorProto.FLOAT)
    if found.white_is_zero:
        pixels = nodes.add("Sub", white, pixels)
    pixels = nodes.add("Where", nodes.add("IsNaN", pixels), black, pixels)
    return nodes.add("Round", nodes.add("Clip", pixels, black, white))


def resize_nodes(
    input_size: Callable[[int, int], Size],
    images: str,
    resized: str,
    conversion: Conversion | None = None,
) -> OnnxNodes:
    """From `images`, (batch, height, width, bands), to `resized`: RGB floats, channels first."""
    nodes = OnnxNodes()
    height, width = _size(nodes, input_size, images)
    pixels = _convert(nodes, conversion or Conversion(), images)
    pixels = nodes.add("Transpose", pixels, perm=[0, 3, 1, 2])
    before = nodes.add("Shape", pixels, end=3), nodes.add("Shape", pixels, end=2)
    # Like Pillow: horizontally and then vertically, rounding to whole grey levels after each.
    for sides in (before[0], width), (before[1], height, width):
        shape = nodes.add("Concat", *sides, axis=0)
        options = {"mode": "linear", "antialias": 1, "exclude_outside": 1}
        pixels = nodes.add("Resize", pixels, "", "", shape, **options)
        pixels = nodes.add("Floor", nodes.add("Add", pixels, nodes.constant(0.5, np.float32)))
    nodes[-1].output[0] = resized
    return nodes


def _size(nodes: OnnxNodes, input_size: Callable[[int, int], Size], images: str) -> list[str]:
    """Append the nodes that compute `input_size`, and return the names of its two sides."""

    class Rule(nn.Module):
        def forward(self, images: Tensor) -> Size:
            return input_size(*images.shape[1:3])

    free = dict.fromkeys((1, 2), torch.export.Dim.AUTO)
    program = torch.export.export(Rule(), (torch.empty(1, 300, 400),), dynamic_shapes=[free])

    def value(term: Any) -> str:
        if not isinstance(term, torch.fx.Node):
            return nodes.constant([term], np.float64)
        if term.target is torch.ops.aten.sym_size.int:
            axis: Any = term.args[1]
            side = nodes.add("Shape", images, start=axis, end=axis + 1)
            return nodes.add("Cast", side, to=TensorProto.DOUBLE)
        inputs = [value(argument) for argument in term.args if argument is not None]
        for operator in _OPERATORS[getattr(term.target, "__name__", "")]:
            inputs = [nodes.add(operator, *inputs)]
        return inputs[0]

    sides: Any = program.graph.output_node().args[0]
    return [nodes.add("Cast", value(side), to=TensorProto.INT64) for side in sides]
