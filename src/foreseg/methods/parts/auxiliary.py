"""The auxiliary classifier of the paper's section 4.2: initial rows for future classes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foreseg.losses.contrast import NO_SEGMENT, prototypes
from foreseg.methods.parts.segments.clustering import spherical_kmeans, spread_centres


class AuxiliaryClassifier(nn.Module):
    """One row for each cluster of unlabelled segments, kept as an offset from the background's.

    Row j learns the log-odds of cluster j against all else. Added to the background's row it is
    therefore on the real classifier's scale: a new class that starts from it beats the background
    inside the cluster, and leaves every other pixel as it was.
    """

    sums: Tensor
    """(rows, width): the sum of each cluster's prototypes, over all steps so far."""
    earlier: Tensor
    """The part of `sums` that comes from earlier steps."""

    def __init__(self, width: int, rows: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(rows, width))
        self.bias = nn.Parameter(torch.full((rows,), -math.log(rows)))
        self.register_buffer("sums", torch.zeros(rows, width))
        self.register_buffer("earlier", torch.zeros(rows, width))

    def cluster(self, points: Tensor) -> None:
        """Move the clusters to this epoch's (n, width) segment prototypes."""
        if len(points):
            start = self.sums if self.sums.any() else spread_centres(points, len(self.sums))
            self.sums.copy_(spherical_kmeans(points, start, self.earlier))

    def loss(self, features: Tensor, segments: Tensor, slots: int, known: Tensor) -> Tensor:
        """L_aux on (batch, pixels, width) `features`, which get no gradient from it.

        A pixel in one of the `segments` is an example of its segment's cluster and a negative for
        the others. A `known` pixel, which has a class already, is a negative for all.
        """
        features = features.detach()
        vectors = prototypes(F.normalize(features, dim=-1), segments, slots).vectors
        clusters = (vectors @ F.normalize(self.sums, dim=1).T).argmax(-1)
        inside = segments != NO_SEGMENT
        own = clusters.gather(1, segments.clamp(min=0)).masked_fill(~inside, NO_SEGMENT)
        targets = own[..., None] == torch.arange(len(self.sums), device=own.device)
        logits = F.linear(features, self.weight, self.bias)
        losses = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
        counted = (inside | known) & self.sums.any()
        return (losses.sum(-1) * counted).sum() / counted.sum().clamp(min=1)

    def nearest(self, features: Tensor) -> Tensor:
        """For each of (n, width) `features`, a row that scores it highly: (n, width + 1).

        The rows are all different, and have the largest total score. A row is used twice only if
        there are more features than rows.
        """
        from scipy.optimize import linear_sum_assignment  # slow to import

        scores = F.linear(features, self.weight, self.bias).detach().cpu()
        copies = math.ceil(len(features) / len(self.bias))
        _, best = linear_sum_assignment(scores.repeat(1, copies), maximize=True)
        return torch.cat([self.weight, self.bias[:, None]], 1).data[best % len(self.bias)]
