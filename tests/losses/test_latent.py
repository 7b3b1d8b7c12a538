import math

import pytest
import torch

from foreseg.losses.latent import attraction, matching, repulsion, sparsity

FEATURES = torch.tensor([[0.0, 2], [2, 2], [4, 6], [9, 9]])
MEMBERS = torch.tensor([[0.0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0]])  # the last pixel is void
PROTOTYPES = torch.tensor([[7.0, 7], [1, 0], [4, 2]])


def test_matching():
    """The means are (1, 2) and (4, 6)."""
    assert matching(FEATURES, MEMBERS, PROTOTYPES) == (4 / 2 + 16 / 2) / 2


def test_attraction():
    assert attraction(FEATURES, MEMBERS, PROTOTYPES) == (5 / 2 + 16 / 2) / 2


def test_repulsion():
    assert repulsion(FEATURES, MEMBERS).item() == pytest.approx(1 / 5)


def test_sparsity():
    """The classes' peaks are 2 and 6."""
    e = math.e
    ratios = (1 + e) / 1, 2 * e / 2, (e ** (2 / 3) + e) / (5 / 3)
    assert sparsity(FEATURES, MEMBERS).item() == pytest.approx(sum(ratios) / 3)


@pytest.mark.parametrize("scale", [0, 1])
def test_no_members_give_zero_and_a_finite_gradient(scale):
    features, none = (scale * FEATURES).requires_grad_(), 0 * MEMBERS
    total = matching(features, none, PROTOTYPES) + attraction(features, none, PROTOTYPES)
    total = total + repulsion(features, none) + sparsity(features, none)
    total.backward()
    assert total == 0
    assert features.grad.isfinite().all()
