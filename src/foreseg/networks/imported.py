"""A model that was trained elsewhere: its own graph, and a classifier that grows."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field, PositiveInt, ValidationError
from torch import Tensor, nn

from foreseg.data.resizing import Size, scaled
from foreseg.errors import validation_faults
from foreseg.networks.base import CellMaps, Output, cell_grid, resize_bilinear
from foreseg.networks.deeplab import MAX_ASPECT
from foreseg.networks.graph import GraphValues, OperatorCall, OperatorGraph
from foreseg.networks.side_path import SidePathNetwork, sample_at
from foreseg.runtime.hardware import Hardware
from foreseg.runtime.tensor_files import pack_json, under, unpack_json
from foreseg.settings import LoopSettings

PIXELS = "pixels"
"""The graph's name for its normalised input."""
_Side = Annotated[int, Field(gt=0, lt=10_000)]
_SmallSide = Annotated[int, Field(gt=0, le=1024)]
_TRIAL_SIDE = 512
_MOST_ELEMENTS_PER_PIXEL = 4096


class GraphSpec(BaseModel):
    """An imported network without its tensors. Its strings name values of the graph."""

    body: list[OperatorCall]
    """From the pixels to the `head` and the `stages`."""
    head: list[str]
    """The maps that the classifier reads."""
    stages: dict[str, PositiveInt]
    """The backbone's last stages, finest first, and their channels."""
    logits: str
    tail: list[OperatorCall]
    """How the model upsamples its `logits`. It is empty for plain bilinear upsampling."""
    trained: list[str]
    """The tensors that are parameters."""
    multiple: _SmallSide = 1
    """Each side is padded to a multiple of this."""
    least: _SmallSide = 1
    """A shorter side is resized to this."""
    size: _Side | tuple[_Side, _Side] | None = None
    """Images are resized to this short side, or this height and width."""
    rigid: bool = False
    """Whether the graph runs at that height and width only."""
    sigmoid: bool = False
    """Whether each class's logit is its own log-odds."""

    def pack(self) -> Tensor:
        return pack_json(self.model_dump())

    @classmethod
    def unpack(cls, packed: Tensor) -> Self:
        return cls.model_validate(unpack_json(packed))


class ImportedNetwork(SidePathNetwork):
    """Its graph is that of evaluation mode, so training moves no BatchNorm statistics."""

    kind = "imported"
    schema = LoopSettings

    def __init__(
        self, spec: GraphSpec, tensors: Mapping[str, Tensor], rows: Tensor, side_width: int
    ) -> None:
        backbone = nn.Module()
        for name, tensor in tensors.items():
            if name in spec.trained:
                backbone.register_parameter(name, nn.Parameter(tensor))
            else:
                backbone.register_buffer(name, tensor)
        super().__init__(backbone)
        self.spec, self.use_bf16 = spec, False
        self.register_buffer("blueprint", spec.pack())
        needed = [name for call in spec.tail for name in call.inputs]
        self.body = OperatorGraph(spec.body, [*spec.head, *spec.stages, *needed])
        self.tail = OperatorGraph(spec.tail, [])
        self.stage_channels = list(spec.stages.values())
        self.side = nn.Conv2d(sum(self.stage_channels), side_width, 1)
        for parameter in self.side.parameters():
            nn.init.zeros_(parameter)
        self.set_rows(rows)

    @classmethod
    def empty_like(cls, settings: Any, classes: int, weights: Mapping[str, Tensor]) -> Self:
        try:
            rows = torch.zeros(classes, weights["classifier.weight"].shape[1] + 1)
            spec = GraphSpec.unpack(weights["blueprint"])
            network = cls(spec, under("backbone.", weights), rows, len(weights["side.bias"]))
            with suppress(NotImplementedError):  # an operator that needs its data ends the trial
                network._try_shapes()
        except ValidationError as error:
            raise RuntimeError(f"its graph is damaged: {validation_faults(error)}") from error
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise RuntimeError(f"its graph cannot be run: {error}") from error
        network.blueprint = weights["blueprint"]  # another version may serialise it differently
        return network

    def _try_shapes(self) -> None:
        """Run the graph without data, so that a damaged one fails before it takes any memory."""
        spec, meta = self.spec, torch.device("meta")
        size = self.input_size(0, 0) if spec.rigid else (max(_TRIAL_SIDE, spec.least),) * 2
        pixels = self._fit_size(torch.empty(1, 3, *size, device=meta))
        most = _MOST_ELEMENTS_PER_PIXEL * max(pixels[0, 0].numel(), _TRIAL_SIDE**2)
        values = {name: tensor.to(meta) for name, tensor in self.backbone.state_dict().items()}
        values |= self.body(values | {PIXELS: pixels, "device": meta}, most)
        self._stages(values)
        logits = self._head(values)[:, :1].expand(-1, self.classifier.out_channels, -1, -1)
        self.tail(values | {PIXELS: pixels, "device": meta, spec.logits: logits}, most)

    def forward(self, images: Tensor) -> Output:
        return self._read_out(self._run(images), images)

    def cell_maps(self, images: Tensor) -> CellMaps:
        """For one image. Its stages are sampled on a coarse grid, which leaves out any padding."""
        values = self._run(images)
        features, logits = self._read_out(values, images)
        grid = cell_grid(features, images.shape[2:])
        ys, xs = ((torch.arange(side, device=images.device) + 0.5) / side for side in grid)
        places = self._in_padded(torch.cartesian_prod(ys, xs).flip(1), images, values)
        stages = sample_at([self._stages(values)], places).T.unflatten(1, grid)
        return CellMaps(stages[None].split(self.stage_channels, 1), logits)

    def _read_out(self, values: GraphValues, images: Tensor) -> Output:
        pixels = values[PIXELS]
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            head, side = self._head(values), self.side(self._stages(values))
            # The classifier is linear, so the side path need not be upsampled before it.
            for_head, for_side = self.classifier.weight.split([head.shape[1], side.shape[1]], 1)
            logits = F.conv2d(head, for_head, self.classifier.bias)
            logits = logits + resize_bilinear(F.conv2d(side, for_side), head.shape[2:])
            if self.spec.tail:
                logits = self.tail(values | {self.spec.logits: logits})[self.spec.tail[-1].name]
        features = torch.cat([resize_bilinear(head, side.shape[2:]), side], 1)
        if self.spec.multiple == 1:
            return Output(features, logits)
        height, width = images.shape[2:]  # crop the padding off
        rows = (height * features.shape[2] + pixels.shape[2] - 1) // pixels.shape[2]
        columns = (width * features.shape[3] + pixels.shape[3] - 1) // pixels.shape[3]
        logits = resize_bilinear(logits, pixels.shape[2:])
        return Output(features[..., :rows, :columns], logits[..., :height, :width])

    def unreduced(self, image: Tensor, places: Tensor) -> Tensor:
        values = self._run(image)
        maps = [self._head(values), self._stages(values)]
        return sample_at(maps, self._in_padded(places, image, values))

    def _in_padded(self, places: Tensor, image: Tensor, values: GraphValues) -> Tensor:
        """From x and y as fractions of `image` to fractions of the graph's padded input."""
        if self.spec.rigid:
            return places
        covered = torch.tensor(image.shape[2:]) / torch.tensor(values[PIXELS].shape[2:])
        return places * covered.flip(0).to(places)

    def input_size(self, height: int, width: int) -> Size:
        size, least = self.spec.size, self.spec.least
        if isinstance(size, int):
            short = max(min(height, width), max(height, width) / MAX_ASPECT)
            size = scaled((height, width), size / short)
        height, width = size or (height, width)
        return max(height, least), max(width, least)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.spec.sigmoid else super().probabilities(logits)

    def optimise_for_inference(self, hardware: Hardware) -> None:
        self.use_bf16 = hardware.dtype == torch.bfloat16

    def _run(self, images: Tensor) -> GraphValues:
        pixels = self._fit_size((images - self.mean) / self.std)
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        tensors = dict(self.backbone.named_parameters()) | dict(self.backbone.named_buffers())
        inputs = tensors | {PIXELS: pixels, "device": pixels.device}
        if not self.use_bf16:
            return inputs | self.body(inputs)
        with torch.autocast(pixels.device.type, torch.bfloat16):
            return inputs | self.body(inputs)

    def _fit_size(self, pixels: Tensor) -> Tensor:
        """Resized, or padded with the mean colour, to a size that the graph can run."""
        spec = self.spec
        if spec.rigid:
            return resize_bilinear(pixels, self.input_size(0, 0))
        if spec.multiple == 1:
            return pixels
        step = spec.multiple
        below, right = ((side + step - 1) // step * step - side for side in pixels.shape[2:])
        return F.pad(pixels, (0, right, 0, below))

    def _head(self, values: GraphValues) -> Tensor:
        first, *others = (values[name].float() for name in self.spec.head)
        return torch.cat([first, *others], 1) if others else first

    def _stages(self, values: GraphValues) -> Tensor:
        finest, *others = (values[name].float() for name in self.spec.stages)
        resized = (resize_bilinear(other, finest.shape[2:]) for other in others)
        return torch.cat([finest, *resized], 1)
