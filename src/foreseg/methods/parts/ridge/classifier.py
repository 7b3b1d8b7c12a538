"""Solves the classifier from the sums and the codebook."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foreseg.data import BACKGROUND
from foreseg.methods.parts.claims import Claimant, Claims
from foreseg.methods.parts.codebook import Codebook
from foreseg.methods.parts.ridge.sums import Sums
from foreseg.networks.frozen_vit import DEPTHS, WINDOW

# Tuned on held-out training images of VOC and CamVid.
DEPTH_SCALES = (0.2, 0.3, 0.5, 1.0)  # of the standardised features: shallow ones are shrunk most
_BACKGROUND_LEAD = 0.1  # what a class must beat the background by, once both are calibrated
_MAX_BACKGROUND_SCALE = 1.15  # a background of leftovers would otherwise swallow thin classes
_FEW_SHOT_BOOST = 3.5  # a class of n images is raised by a factor of 1 + this / (n + 2)
_SAFE_RATIO, _EXTRAPOLATION_RIDGE = 3, 0.015  # a larger `Claims.ratios` multiplies noise too

_TAPER = torch.outer(*[torch.tensor([0.25, 0.75, 0.75, 0.25])] * 2).flatten()
"""A patch's bilinear weight in each cell of its window."""


@dataclass
class Regression:
    """The sums, centred, in the eigenbasis of the scaled features' covariance. Areas sum to 1."""

    mean: Tensor
    basis: Tensor
    variances: Tensor
    areas: Tensor
    """(classes, WINDOW²)."""
    moments: Tensor
    """(classes, WINDOW², width): the covariance of the features with each target."""

    @classmethod
    def of(cls, sums: Sums, dtype: torch.dtype = torch.float64) -> "Regression":
        gram, targets = sums.gram / sums.gram[-1, -1], sums.completed().mT / sums.gram[-1, -1]
        mean, areas = gram[-1, :-1], targets[..., -1]
        covariance = gram[:-1, :-1] - mean.outer(mean)
        scales = mean.new_tensor(DEPTH_SCALES).repeat_interleave(len(mean) // len(DEPTHS))
        scales /= covariance.diagonal().clamp(min=1e-6).sqrt()
        variances, basis = torch.linalg.eigh((covariance * scales.outer(scales)).to(dtype))
        basis = scales[:, None].to(dtype) * basis
        moments = (targets[..., :-1] - areas[..., None] * mean).to(dtype) @ basis
        return cls(mean.to(dtype), basis, variances.clamp(min=0), areas.to(dtype), moments)

    def pooled(self) -> tuple[Tensor, Tensor]:
        """`moments` and `areas` averaged over the window, in float32 on the CPU."""
        weights = _TAPER / _TAPER.sum()
        return weights @ self.moments.float().cpu(), self.areas.float().cpu() @ weights

    def slopes(self, ridges: Tensor, shifts: Tensor) -> Tensor:
        """(moments + shifts) / (variances + ridge), with one ridge for each class."""
        return (self.moments + shifts) / (self.variances + ridges[:, None, None])

    def own_scores(self, slopes: Tensor) -> Tensor:
        """Each class's mean score on its own pixels."""
        taper = _TAPER.to(slopes)
        return (self.areas**2 + (slopes * self.moments).sum(2)) @ taper / (self.areas @ taper)

    def weights(self, slopes: Tensor) -> Tensor:
        """(classes, WINDOW², width + 1), on the features themselves and a constant."""
        slopes = slopes @ self.basis.T
        return torch.cat([slopes, (self.areas - slopes @ self.mean)[..., None]], 2)


def solve(
    sums: Sums,
    codebook: Codebook,
    carved: Tensor,
    ridge: float,
    few_shot_ridge: float,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """The kernel of `FrozenViT`. `carved[k]` is the class that k was split off from, or 0.

    A class found in n images has the ridge `ridge` + `few_shot_ridge` / (n + 1)², so that it does
    not learn to tell its few objects from all others of their kind.
    """
    fit, patches, images = (
        Regression.of(sums, dtype),
        sums.gram[-1, -1].item(),
        sums.images.float().cpu(),
    )

    excess = torch.zeros_like(images)

    def ridges() -> Tensor:
        return ridge + few_shot_ridge / (images + 1) ** 2 + _EXTRAPOLATION_RIDGE * excess

    shifts = torch.zeros(len(images), len(fit.mean))
    if len(codebook.areas):  # a model of format version 1 may have none
        points = (codebook.means - fit.mean.float().cpu()) @ fit.basis.float().cpu()
        claimant = Claimant(codebook, points, fit.variances.float().cpu(), images, carved)
        claims = claimant.claim(*(patches * part for part in fit.pooled()))
        fit.moments += _claimed(claims, fit.moments, points / patches)
        fit.areas += _claimed(
            claims, fit.areas[..., None], torch.ones_like(points[:, :1]) / patches
        )[..., 0]
        images, excess = images + claims.images, (claims.ratios - _SAFE_RATIO).clamp(min=0)
        excess[BACKGROUND] = excess.max()
        moments, areas = fit.pooled()
        areas = areas.clamp(min=1e-12)[:, None]
        shifts = areas * claimant.guard(moments / areas, patches * areas[:, 0], ridges())
    slopes = fit.slopes(ridges().to(fit.mean), shifts.to(fit.mean)[:, None])
    own = fit.own_scores(slopes)
    is_present = (patches * fit.areas.mean(1) > 1e-3) & (own > 0)
    return _kernel(fit.weights(slopes), own, images.to(own), is_present, carved.to(own.device))


def _claimed(claims: Claims, labelled: Tensor, points: Tensor) -> Tensor:
    """What the claims add to the classes' `labelled` sums of `points`: (classes, WINDOW², n)."""
    claimed, checked = (
        (areas.T @ points).to(labelled)[:, None] for areas in (claims.areas, claims.checked)
    )
    missed = claims.ratios.to(labelled)[:, None, None] * (labelled - checked)
    missed[BACKGROUND] = -missed.sum(0)
    return claimed + missed


def _kernel(
    weights: Tensor, own: Tensor, images: Tensor, is_present: Tensor, carved: Tensor
) -> Tensor:
    """Calibrate each class to score 1 on its `own` pixels, and lay the weights out as a kernel.

    Regression gives rare and thin classes low scores even where they are. The sums flatter a class
    of few images, so it is raised further.
    """
    scales = 1 / own
    scales[BACKGROUND] = scales[BACKGROUND].clamp(max=_MAX_BACKGROUND_SCALE)
    weights = weights * (scales * (1 + _FEW_SHOT_BOOST / (images + 2)))[:, None, None]
    weights[BACKGROUND, :, -1] += _BACKGROUND_LEAD
    weights[~is_present] = 0
    cut = carved.nonzero()[:, 0]
    weights.index_add_(0, carved[cut], weights[cut], alpha=-1)
    weights[~is_present, :, -1] = -10
    kernel = (weights * _TAPER.to(weights)[:, None]).permute(2, 0, 1)
    return kernel.unflatten(2, (WINDOW, WINDOW)).float().contiguous()
