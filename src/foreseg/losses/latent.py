"""SDR's terms on the backbone's output.

`features` are (pixels, width), and `members` (classes, pixels) is 1.0 where a pixel counts for a
class. Each term is a mean over the classes that have a pixel, and 0 if none has.
"""

import torch
from torch import Tensor


def matching(features: Tensor, members: Tensor, prototypes: Tensor) -> Tensor:
    """The squared error between each class's mean feature and its prototype."""
    errors = (_class_means(features, members) - prototypes).square().mean(1)
    return _mean_where(errors, members.any(1))


def attraction(features: Tensor, members: Tensor, prototypes: Tensor) -> Tensor:
    """The squared error between a class's single features and its prototype."""
    errors = (features - members.T @ prototypes).square().mean(1, keepdim=True)
    return _mean_where(_class_means(errors, members)[:, 0], members.any(1))


def repulsion(features: Tensor, members: Tensor) -> Tensor:
    """The inverse distance between the mean features of two classes."""
    means, present = _class_means(features, members), members.any(1)
    products = means @ means.T
    squares = products.diagonal() + products.diagonal()[:, None] - 2 * products
    return _mean_where(squares.clamp(min=1e-4).rsqrt(), (present & present[:, None]).triu(1))


def sparsity(features: Tensor, members: Tensor) -> Tensor:
    """Σ exp(g) / Σ g, averaged over pixels, where g is a feature over its class's peak."""
    peaks = (members * features.detach().amax(1)).amax(1) @ members
    counted = (peaks > 0) & (features.sum(1) > 0)
    scaled = features / torch.where(counted, peaks, torch.inf)[:, None]
    return _mean_where(scaled.exp().sum(1) / scaled.sum(1).clamp(min=1e-3), counted)


def _class_means(values: Tensor, members: Tensor) -> Tensor:
    return members @ values / members.sum(1, keepdim=True).clamp(min=1)


def _mean_where(values: Tensor, counted: Tensor) -> Tensor:
    return (values * counted).sum() / counted.sum().clamp(min=1)
