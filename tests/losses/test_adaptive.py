import math

import pytest
import torch

from foreseg.data import IGNORE
from foreseg.losses.adaptive import (
    adaptive_regulariser,
    attend,
    cayley,
    focal_loss,
    rotation_losses,
)


def pixel(*probabilities):
    return torch.tensor(probabilities).log().view(1, -1, 1, 1)


def test_the_regulariser_counts_what_goes_to_new_classes_as_lost():
    value = adaptive_regulariser(pixel(0.2, 0.3, 0.5) + 4, pixel(0.25, 0.75))
    assert value.item() == pytest.approx(-0.25 * math.log(0.2) - 0.75 * math.log(0.3))


def test_focal_loss():
    logits = pixel(0.2, 0.8).expand(1, 2, 1, 2)
    value = focal_loss(logits, torch.tensor([[[0, IGNORE]]]))
    assert value.item() == pytest.approx(-(0.8**2) * math.log(0.2))


def test_cayley_gives_rotations():
    quarter_turn = cayley(torch.tensor([[[5.0, 2], [7, 5]]]))
    torch.testing.assert_close(quarter_turn[0], torch.tensor([[0.0, -1], [1, 0]]))
    rotations = cayley(torch.randn(3, 6, 6, generator=torch.manual_seed(0)))
    torch.testing.assert_close(rotations @ rotations.mT, torch.eye(6).expand(3, 6, 6))
    torch.testing.assert_close(rotations.det(), torch.ones(3))


def test_attention_sums_the_positive_cosines():
    stored = torch.tensor([[[3.0, 4], [-1, 0]]])
    weights = attend(stored, torch.tensor([[2.0, 0], [0, 5]]))
    torch.testing.assert_close(weights[0], torch.tensor([6.0, 8]).softmax(0))


def test_the_rotation_that_happened_has_no_alignment_loss():
    turn = torch.tensor([[0.0, -1], [1, 0]])
    before = torch.tensor([[3.0, 2], [1, 2]])
    after, rows = before @ turn.T, torch.tensor([[0.0, 1, -2], [0, 0, 0]])
    alignment, ce = rotation_losses(turn.expand(2, 2, 2), before, after, rows, torch.arange(2))
    assert alignment.item() == pytest.approx(0, abs=1e-6)
    assert ce.item() == pytest.approx(math.log(1 + math.exp(-1)))
    unturned = rotation_losses(torch.eye(2).expand(2, 2, 2), before, after, rows, torch.arange(2))
    assert unturned[0].item() == pytest.approx(1)
