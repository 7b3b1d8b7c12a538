"""DeepLab-V3 on a timm ResNet, with a classifier that grows."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from foreseg.hardware import Hardware
from foreseg.networks.base import Network, Output, create_backbone
from foreseg.resizing import Size, scaled
from foreseg.settings import LoopSettings

MAX_ASPECT = 16
"""A longer strip is run at a smaller scale, which bounds the network's input."""


class DeepLab(Network):
    def __init__(self, settings: LoopSettings, classes: int, weights: str) -> None:
        super().__init__(
            create_backbone(
                settings.backbone,
                weights,
                needs="a ResNet, such as resnet18.tv_in1k",
                features_only=True,
                out_indices=(-2, -1),
                output_stride=settings.output_stride,
            )
        )
        self.crop, width = settings.crop, settings.head_width
        self.head = nn.Sequential(
            AtrousPyramid(self.backbone.feature_info.channels()[-1], width, settings.atrous_rates),
            nn.Dropout(0.1),
            _conv_norm_relu(width, width, 3),
        )
        self.classifier = nn.Conv2d(width, classes, 1)

    def forward(self, images: Tensor) -> Output:
        features = self.decode(self.backbone(self.normalise(images)))
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            return Output(features, self.classifier(features))

    def decode(self, stages: list[Tensor]) -> Tensor:
        """From the backbone's last two stages to the classifier's input."""
        return self.head(stages[-1]).float()

    def input_size(self, height: int, width: int) -> Size:
        """The scale of training: the short side is the crop's."""
        short = max(min(height, width), max(height, width) / MAX_ASPECT)
        # Whole cells of the output grid keep logits aligned with pixels, and shapes few.
        down, across = scaled((height, width), self.crop / short / 16)
        return 16 * down, 16 * across

    def harden(self, hardware: Hardware) -> None:
        for parent in list(self.modules()):
            _fold_norms(parent)
        super().harden(hardware)
        self.head.to(hardware.dtype)

    @property
    def rows(self) -> Tensor:
        """A copy of the classifier, (classes, width + 1), with the bias in the last column."""
        assert self.classifier.bias is not None
        return torch.cat([self.classifier.weight.flatten(1), self.classifier.bias[:, None]], 1).data

    def set_rows(self, rows: Tensor) -> None:
        """Replace the classifier. It grows by being given more `rows` than it had."""
        self.classifier = nn.Conv2d(rows.shape[1] - 1, len(rows), 1, device="meta")
        self.classifier.weight = nn.Parameter(rows[:, :-1].contiguous()[..., None, None].clone())
        self.classifier.bias = nn.Parameter(rows[:, -1].clone())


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
        maps.append(pooled.contiguous(memory_format=torch.channels_last))
        return self.join(torch.cat(maps, 1))


def _fold_norms(parent: nn.Module) -> None:
    """Fold each norm into the convolution registered just before it, which in a ResNet feeds it."""
    for (name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
        if type(conv) is nn.Conv2d and type(norm) in (nn.BatchNorm2d, nn.SyncBatchNorm):
            setattr(parent, name, fuse_conv_bn_eval(conv, norm))  # type: ignore[arg-type]
            setattr(parent, norm_name, nn.Identity())


def _conv_norm_relu(channels: int, width: int, size: int, rate: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(channels, width, size, padding=rate * (size // 2), dilation=rate, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True))
