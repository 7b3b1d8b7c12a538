"""The segments of `prelearn`'s contrastive losses, stage by stage: the paper's Figures 5 and 7."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foreseg.data.resizing import resize_image
from foreseg.data.sample import Mask, RgbImage
from foreseg.losses.contrast import membership
from foreseg.losses.upsampling import upsample
from foreseg.methods.parts.segments.affinity import cut, merge, over_cluster, select
from foreseg.methods.parts.segments.visual import VisualSegments
from foreseg.methods.prelearn import Prelearning
from foreseg.model.folder import Model

COARSER_GRIDS = 3, 2
"""For each n, direct clustering into n² segments is shown beside merging down to n²."""


class PrelearnSegmenter:
    """Segments an image as the model's next training epoch would."""

    def __init__(self, model: Model) -> None:
        assert isinstance(model.settings, Prelearning)
        self.model, self.settings = model, model.settings
        self.visual = VisualSegments(self.settings.image_size, self.settings.visual_segments)

    def __call__(self, image: RgbImage) -> dict[str, Mask]:
        """Maps of segment ids that cover `image`, by title. An id of −1 is no segment."""
        settings = self.settings
        stages = affinity_stages(
            self.features(image), settings.cluster_grid, settings.min_confidence
        )
        maps = {title: ids.cpu().numpy() for title, ids in stages.items()}
        if settings.segmenter == "owt-ucm":
            maps = {"visual segments": self.visual.segment(image), **maps}
        return {title: ids.astype(np.int16) for title, ids in maps.items()}

    def features(self, image: RgbImage) -> Tensor:
        """The features, (1, width, h, w), of the whole image resized to the crop size."""
        crop = self.settings.crop
        pixels = torch.tensor(resize_image(image, (crop, crop)), device=self.model.hardware.device)
        features = self.model.predictor.frozen(pixels.permute(2, 0, 1)[None]).features
        return upsample(features, crop // self.settings.embedding_stride)


def affinity_stages(features: Tensor, grid: int, threshold: float) -> dict[str, Tensor]:
    """`affinity_segments` of one image, (1, width, h, w), and its intermediate stages."""
    shape = features.shape[2:]
    pixels = F.normalize(features.flatten(2).mT, dim=-1)
    clusters = over_cluster(pixels, shape, grid)
    hierarchy = merge(membership(clusters, grid**2) @ pixels)
    stages = {f"{grid**2} clusters": clusters}
    for coarser in (side for side in COARSER_GRIDS if side < grid):
        stages[f"{coarser**2} direct"] = over_cluster(pixels, shape, coarser)
        stages[f"{coarser**2} by merging"] = cut(hierarchy, coarser**2).gather(1, clusters)
    stages["selected"] = select(hierarchy, threshold).gather(1, clusters)
    return {title: ids.view(shape) for title, ids in stages.items()}
