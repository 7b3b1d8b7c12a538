import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from foreseg.losses.contrast import (
    ANY_IMAGE,
    NO_SEGMENT,
    Bank,
    Prototypes,
    class_segments,
    contrast,
    draw_anchors,
    prototypes,
)


def contrast_alone(embeddings, segments, slots, images, **options):
    """With no negatives besides the batch's own segments."""
    nothing = Prototypes(torch.zeros(0, embeddings.shape[2]), torch.zeros(0, dtype=torch.bool))
    own = prototypes(embeddings, segments, slots)
    images = torch.tensor(images)
    return contrast(embeddings, segments, own, nothing, images[:0], images=images, **options)


def slow_contrast(embeddings, segments, negatives, tau):
    """Equations 1, 2 and 4, one pixel at a time."""
    found = {
        (image, segment): F.normalize(embeddings[image][ids == segment].mean(0), dim=0)
        for image, ids in enumerate(segments)
        for segment in set(ids.tolist()) - {NO_SEGMENT}
    }
    losses = []
    for image, place in (segments != NO_SEGMENT).nonzero().tolist():
        f = embeddings[image, place]
        positive = (f @ found[image, segments[image, place].item()] / tau).exp()
        losses.append(
            -(positive / sum((f @ p / tau).exp() for p in [*found.values(), *negatives])).log()
        )
    return torch.stack(losses).mean()


def test_two_orthogonal_segments():
    embeddings, segments = torch.eye(2)[None], torch.tensor([[0, 1]])
    loss = contrast_alone(embeddings, segments, 5, [0], temperature=0.5, anchors=9)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-2)))


@pytest.mark.parametrize(("other", "terms"), [(3, 1), (4, 2)])
def test_another_crop_is_a_negative_only_if_it_is_of_another_image(other, terms):
    """Both crops are alike, whether the other is in the same batch or in the bank."""
    embeddings, segments = torch.eye(2).expand(2, 2, 2), torch.tensor([[0, 1]] * 2)
    expected = pytest.approx(math.log(terms * (1 + math.exp(-2))))
    options = {"temperature": 0.5, "anchors": 9}
    assert contrast_alone(embeddings, segments, 2, [3, other], **options).item() == expected

    bank, own = Bank(batches=1, slots=4, width=2), prototypes(embeddings[:1], segments[:1], 2)
    unlabelled = Prototypes(0 * own.vectors, ~own.filled)
    bank(own, unlabelled, torch.tensor([other]))
    negatives = bank(own, unlabelled, images := torch.tensor([3]))
    loss = contrast(embeddings[:1], segments[:1], own, *negatives, images=images, **options)
    assert loss.item() == expected


@given(st.integers(0, 10**6), st.sampled_from([0.05, 0.1, 1.0]))
def test_values_and_gradients_match_the_slow_twin(seed, tau):
    torch.manual_seed(seed)
    raw = torch.randn(2, 12, 4, requires_grad=True)
    embeddings, segments = F.normalize(raw, dim=-1), torch.randint(-1, 4, (2, 12))
    filled = torch.tensor([True, False, True])
    others = Prototypes(F.normalize(torch.randn(3, 4), dim=-1) * filled[:, None], filled)
    own = prototypes(embeddings, segments, 6)
    sources, images = torch.tensor([ANY_IMAGE, 0, 7]), torch.arange(2)
    fast = contrast(
        embeddings, segments, own, others, sources, images=images, temperature=tau, anchors=12
    )
    slow = slow_contrast(embeddings, segments, others.vectors[filled], tau)
    torch.testing.assert_close(fast, slow)
    gradients = [torch.autograd.grad(loss, raw, retain_graph=True)[0] for loss in (fast, slow)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_no_segment_gives_zero_with_a_finite_gradient():
    embeddings = F.normalize(torch.randn(2, 6, 3), dim=-1).requires_grad_()
    segments = torch.full((2, 6), NO_SEGMENT)
    loss = contrast_alone(embeddings, segments, 4, [0, 1], temperature=0.07, anchors=4)
    loss.backward()
    assert loss == 0
    assert not embeddings.grad.any()


def test_anchors_weigh_every_pixel_in_a_segment_alike_on_average():
    torch.manual_seed(0)
    segments = torch.tensor([[0, 0, 1, 1, 1, 2, -1, -1], [-1, -1, -1, -1, -1, -1, 0, 0]])
    total = torch.zeros(2, 8)
    for _ in range(1000):
        places, weights = draw_anchors(segments, 3)
        total.scatter_add_(1, places, weights)
    torch.testing.assert_close(total / 1000, (segments >= 0) / 8, atol=0.015, rtol=0)


def test_each_labelled_class_of_an_image_is_one_segment():
    labels = torch.tensor([[0, 7, 3, -1, 7, 9], [9, 9, 9, 9, 9, 9]])
    expected = [[-1, 1, 0, -1, 1, -1], [0, 0, 0, 0, 0, 0]]
    assert class_segments(labels, classes=10, slots=2).tolist() == expected


def test_the_bank_holds_the_last_four_batches_without_their_gradients():
    bank = Bank(batches=4, slots=2, width=1)
    for number in range(1, 7):
        vector = torch.full((1, 1, 1), float(number), requires_grad=True)
        filled = torch.ones(1, 1, dtype=torch.bool)
        own, labelled = Prototypes(vector, filled), Prototypes(-vector, filled)
        negatives, sources = bank(own, labelled, torch.tensor([number]))
    assert negatives.vectors.flatten().tolist() == [-6, 5, -5, 4, -4, 3, -3, 2, -2]
    assert sources[1::2].tolist() == [5, 4, 3, 2]
    assert (sources[::2] == ANY_IMAGE).all()
    assert not bank.vectors.requires_grad
