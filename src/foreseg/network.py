"""DeepLab-V3 on a timm backbone, with a classifier that grows."""

import copy
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from foreseg.errors import ForesegError
from foreseg.hardware import Hardware
from foreseg.settings import Settings


class Output(NamedTuple):
    features: Tensor
    """The classifier's input: (batch, head_width, height / stride, width / stride), float32."""
    logits: Tensor
    """(batch, classes, height / stride, width / stride), float32."""


class DeepLab(nn.Module):
    """Takes RGB images of values 0 to 255, (batch, 3, height, width), in any dtype."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: Settings, classes: int, *, load_weights: bool) -> None:
        super().__init__()
        self.backbone = _backbone(settings, settings.weights if load_weights else "random")
        width = settings.head_width
        self.head = nn.Sequential(
            AtrousPyramid(self.backbone.feature_info.channels()[-1], width, settings.atrous_rates),
            nn.Dropout(0.1),
            _conv_norm_relu(width, width, 3),
        )
        self.classifier = nn.Conv2d(width, classes, 1)
        config = self.backbone.pretrained_cfg
        for name, default in ("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD):
            self.register_buffer(name, 255 * torch.tensor(config.get(name, default))[:, None, None])

    def forward(self, images: Tensor) -> Output:
        pixels = ((images - self.mean) / self.std).to(next(self.backbone.parameters()).dtype)
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        features = self.head(self.backbone(pixels)[-1]).float()
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            return Output(features, self.classifier(features))

    @property
    def rows(self) -> Tensor:
        """A copy of the classifier, (classes, head_width + 1), with the bias in the last column."""
        assert self.classifier.bias is not None
        return torch.cat([self.classifier.weight.flatten(1), self.classifier.bias[:, None]], 1).data

    def set_rows(self, rows: Tensor) -> None:
        """Replace the classifier. It grows by being given more `rows` than it had."""
        self.classifier.weight = nn.Parameter(rows[:, :-1, None, None].clone())
        self.classifier.bias = nn.Parameter(rows[:, -1].clone())
        self.classifier.out_channels = len(rows)


class AtrousPyramid(nn.Module):
    """ASPP: a 1×1, several dilated 3×3 and a globally pooled branch, joined by a 1×1."""

    def __init__(self, channels: int, width: int, rates: tuple[int, ...]) -> None:
        super().__init__()
        dilated = (_conv_norm_relu(channels, width, 3, rate) for rate in rates)
        self.branches = nn.ModuleList([_conv_norm_relu(channels, width, 1), *dilated])
        self.pooled = _conv_norm_relu(channels, width, 1)
        self.join = _conv_norm_relu(width * (len(rates) + 2), width, 1)

    def forward(self, features: Tensor) -> Tensor:
        maps = [branch(features) for branch in self.branches]
        pooled = self.pooled(F.adaptive_avg_pool2d(features, 1)).expand_as(maps[0])
        return self.join(
            torch.cat([*maps, pooled.contiguous(memory_format=torch.channels_last)], 1)
        )


class Frozen:
    """A snapshot of a network for inference, with BatchNorm folded into its convolutions.

    It is not a module, so no `train()`, optimiser or checkpoint of its owner can reach it.
    """

    def __init__(self, network: DeepLab, hardware: Hardware) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        for parent in list(self.network.modules()):
            _fold_norms(parent)
        self.network.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.network.backbone.to(hardware.dtype)
        self.network.head.to(hardware.dtype)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Output:
        return self.network(images)


def _fold_norms(parent: nn.Module) -> None:
    """Fold each norm into the convolution registered just before it, which in a ResNet feeds it."""
    for (name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
        if type(conv) is nn.Conv2d and type(norm) in (nn.BatchNorm2d, nn.SyncBatchNorm):
            setattr(parent, name, fuse_conv_bn_eval(conv, norm))  # type: ignore[arg-type]
            setattr(parent, norm_name, nn.Identity())


def _conv_norm_relu(channels: int, width: int, size: int, rate: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(channels, width, size, padding=rate * (size // 2), dilation=rate, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True))


def _backbone(settings: Settings, weights: str) -> Any:
    name = settings.backbone
    if not timm.is_model(name):
        raise ForesegError(f"timm has no backbone {name!r}. Try resnet18.tv_in1k.")
    options: dict[str, Any] = {
        "features_only": True,
        "out_indices": (-1,),
        "output_stride": settings.output_stride,
    }
    local = weights not in ("pretrained", "random")
    if local and not Path(weights).is_file():
        raise ForesegError(f"The weights file {weights} does not exist.")
    if local:
        options["pretrained_cfg_overlay"] = {"file": weights, "custom_load": False}
    try:
        return timm.create_model(name, pretrained=weights != "random", **options)
    except (TypeError, AssertionError) as error:
        raise ForesegError(
            f"{name} cannot run at output stride {settings.output_stride}. Choose a ResNet."
        ) from error
    except Exception as error:  # timm passes on the errors of the hub client and of each file type
        cause = str(error).partition("\n")[0]
        if local:
            raise ForesegError(f"{weights} does not hold weights for {name}: {cause}") from error
        raise ForesegError(
            f"Cannot get the weights of {name}: {cause}\nWithout a network, download "
            f"model.safetensors from huggingface.co/timm/{name} and give it as --weights FILE."
        ) from error
