"""An imported network as plain data: a list of PyTorch operator calls.

Only the operators listed here can be called, so running a graph runs no code from its file.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

GraphValues = dict[str, Any]

ON_SIZES: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv),
        *(operator.mod, operator.neg, operator.pow, operator.getitem),
        *(math.ceil, math.floor, math.trunc, round),
        *(torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min),
    )
}
_ON_TENSORS = """
    conv1d conv2d conv_transpose2d convolution linear matmul mm bmm addmm baddbmm einsum embedding
    scaled_dot_product_attention batch_norm group_norm instance_norm layer_norm rms_norm
    relu relu6 leaky_relu prelu elu selu celu gelu silu mish glu hardswish hardsigmoid hardtanh
    softplus sigmoid log_sigmoid tanh softmax log_softmax dropout feature_dropout
    max_pool2d max_pool2d_with_indices max_unpool2d avg_pool2d adaptive_avg_pool2d
    adaptive_max_pool2d upsample_bilinear2d upsample_bicubic2d upsample_nearest2d
    _upsample_nearest_exact2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler
    pixel_shuffle pixel_unshuffle channel_shuffle pad constant_pad_nd im2col col2im unfold
    add sub rsub mul div floor_divide remainder neg abs sign pow square sqrt rsqrt reciprocal exp
    log log1p erf sin cos floor ceil round clamp clamp_min clamp_max addcmul lerp minimum maximum
    sum mean var std var_mean std_mean amax amin max min cumsum logsumexp linalg_vector_norm norm
    eq ne lt le gt ge logical_not logical_and logical_or where masked_fill
    reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t movedim expand
    expand_as repeat repeat_interleave tile roll flip cat concat stack split split_with_sizes chunk
    unbind slice select narrow index index_select gather meshgrid sym_size sym_numel
    contiguous clone alias detach copy fill to _to_copy type_as lift_fresh_copy
    arange linspace zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full
    empty
"""
ON_TENSORS = frozenset(_ON_TENSORS.split())
_CONSTANTS = torch.dtype, torch.layout, torch.memory_format


class OperatorCall(BaseModel):
    """`name = operator(*args, **options)`, with arguments as `encode` writes them."""

    name: str
    operator: str
    """One of `ON_SIZES`, or an ATen operator with its overload, such as "conv2d.default"."""
    args: list[Any]
    options: dict[str, Any] = {}

    @property
    def inputs(self) -> list[str]:
        return list(_references([*self.args, *self.options.values()]))


def find_operator(name: str) -> Callable[..., Any]:
    """Raises `LookupError` for whatever is not on the lists."""
    if name in ON_SIZES:
        return ON_SIZES[name] if name == "getitem" else partial(_on_sizes, ON_SIZES[name])
    family, _, overload = name.partition(".")
    overloads = family.removesuffix("_") in ON_TENSORS and getattr(torch.ops.aten, family, None)
    if not overloads or overload not in overloads.overloads():
        raise LookupError(f"the operator {name} is not one that foreseg runs")
    return getattr(overloads, overload)


def _on_sizes(function: Callable[..., Any], *sizes: Any) -> Any:
    """Refuses what could keep Python busy for good, such as a tower of powers or a giant list."""
    bounds = 2**63, 64 if function in (operator.pow, round) else 2**63
    for size, bound in zip(sizes, bounds, strict=False):
        if isinstance(size, Sequence) or (isinstance(size, int | float) and abs(size) > bound):
            raise ValueError(f"{function.__name__} is given what is no size of a tensor")
    return function(*sizes)


def encode(argument: Any) -> Any:
    """An argument of a traced call, as JSON values."""
    if isinstance(argument, torch.fx.Node):
        return {"value": argument.name}
    if isinstance(argument, list | tuple):
        return list(map(encode, argument))
    if isinstance(argument, torch.device):
        return {"value": "device"}
    if isinstance(argument, _CONSTANTS):
        return {"constant": str(argument).removeprefix("torch.")}
    return argument


class OperatorGraph:
    """Runs `calls` in order. Each value but the `kept` ones is freed after its last use."""

    def __init__(self, calls: Sequence[OperatorCall], kept: Sequence[str]) -> None:
        self.calls = calls
        self.operators = [find_operator(call.operator) for call in calls]
        last_uses = {name: index for index, call in enumerate(calls) for name in call.inputs}
        self.freed: list[list[str]] = [[] for _ in calls]
        for name in last_uses.keys() - {*kept}:
            self.freed[last_uses[name]].append(name)

    def __deepcopy__(self, memo: Any) -> "OperatorGraph":
        return self

    def __call__(self, inputs: Mapping[str, Any], most_elements: int | None = None) -> GraphValues:
        """`most_elements` bounds each result. It is for a trial on the meta device."""
        values = dict(inputs)
        for call, function, freed in zip(self.calls, self.operators, self.freed, strict=True):
            options = {key: _decode(value, values) for key, value in call.options.items()}
            if most_elements and "Device? device=" in str(getattr(function, "_schema", "")):
                options["device"] = "meta"
            values[call.name] = function(*_decode(call.args, values), **options)
            if most_elements and _elements(values[call.name]) > most_elements:
                raise ValueError(f"{call.operator} makes a tensor far larger than the image")
            for name in freed:
                del values[name]
        return values


def _elements(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_elements, value))
    return value.numel() if isinstance(value, Tensor) else 0


def _decode(argument: Any, values: Mapping[str, Tensor]) -> Any:
    if isinstance(argument, list):
        return [_decode(item, values) for item in argument]
    if not isinstance(argument, dict):
        return argument
    if "value" in argument:
        return values[argument["value"]]
    if not isinstance(constant := vars(torch).get(argument["constant"]), _CONSTANTS):
        raise LookupError(f"{argument['constant']} is not a data type or a layout")
    return constant


def _references(argument: Any) -> Iterator[str]:
    if isinstance(argument, list):
        for item in argument:
            yield from _references(item)
    elif isinstance(argument, dict) and "value" in argument:
        yield argument["value"]
