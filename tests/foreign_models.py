"""Small models that foreseg did not train."""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import normalize, to_tensor

CLASSES = ["background", "house", "tree", "car"]


class Plain(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.backbone = nn.Sequential(
            *(nn.Conv2d(3, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
        )
        self.last = nn.Conv2d(width, len(CLASSES), 1)

    def forward(self, pixels):
        return self.last(self.backbone(pixels))


def photo(height, width):
    coarse = np.random.default_rng(0).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def normalised(image, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    return normalize(to_tensor(image), mean, std)[None]


@torch.no_grad()
def calibrated(model, size=(64, 96)):
    """With seeded weights, and BatchNorm statistics under which it predicts several classes."""
    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.reset_parameters()
            module.weight -= module.weight.mean((1, 2, 3), keepdim=True)
            if module.bias is not None:
                module.bias *= 0.1
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    pixels = normalised(photo(*size))
    model.train()(torch.cat([pixels, -pixels.flip(3) / 2]))
    return model.eval()
