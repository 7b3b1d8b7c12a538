"""Pixel-to-segment contrast: Equations 1, 2 and 4 of the paper.

Pixels are flat here: embeddings are (batch, pixels, width) of unit length, and segment ids are
(batch, pixels), with `NO_SEGMENT` for a pixel in none. Shapes never depend on the content.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NO_SEGMENT = -1
ANY_IMAGE = -1
"""The source of a labelled region's prototype, which is a negative even in its own image."""


class Prototypes(NamedTuple):
    vectors: Tensor
    """(..., slots, width): unit length, or zero in an empty slot."""
    filled: Tensor
    """(..., slots): whether a slot's segment has any pixel."""


def membership(segments: Tensor, slots: int) -> Tensor:
    """(batch, slots, pixels): 1.0 where a pixel belongs to a segment."""
    return (segments[:, None] == torch.arange(slots, device=segments.device)[:, None]).float()


def prototypes(embeddings: Tensor, segments: Tensor, slots: int) -> Prototypes:
    """Eq. 1: the normalised mean of each segment's embeddings."""
    members = membership(segments, slots)
    return Prototypes(F.normalize(members @ embeddings, dim=-1, eps=1e-6), members.sum(-1) > 0)


def class_segments(labels: Tensor, classes: int, slots: int) -> Tensor:
    """One segment for each foreground class in an image, up to `slots` of them."""
    foreground = labels.clamp(min=0)
    present = labels.new_zeros(len(labels), classes).scatter_(1, foreground, 1)
    slot = (present.cumsum(1) - present[:, :1] - 1).gather(1, foreground)
    return torch.where((labels > 0) & (slot < slots), slot, NO_SEGMENT)


def draw_anchors(segments: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` random pixels of each image that lie in a segment, and their weights.

    The weights sum to one, and make the weighted sum over the anchors an unbiased estimate of
    the mean over all such pixels. They are all zero if there is none.
    """
    eligible = (segments != NO_SEGMENT).float()
    indices = (eligible + torch.rand_like(eligible) / 2).topk(min(count, segments.shape[1])).indices
    drawn = eligible.gather(1, indices)
    stands_for = eligible.sum(1, keepdim=True) / drawn.sum(1, keepdim=True).clamp(min=1)
    return indices, drawn * stands_for / eligible.sum().clamp(min=1)


def contrast(
    embeddings: Tensor,
    segments: Tensor,
    own: Prototypes,
    others: Prototypes,
    sources: Tensor,
    *,
    images: Tensor,
    temperature: float,
    anchors: int,
) -> Tensor:
    """One term of Eq. 4: the mean of Eq. 2 over the pixels that lie in a segment, or 0 if none do.

    `own` holds the prototypes of `segments`, (batch, slots, width). A pixel's own segment is its
    positive. The rest of `own`, in every image, and `others`, (slots, width), are its negatives.

    `images`, (batch,), identifies each crop's image, and `sources` that of each of `others`. The
    segments of another crop of a pixel's image are left out, since one of them is its own.
    """
    indices, weights = draw_anchors(segments, anchors)
    batch, slots, width = own.vectors.shape
    chosen = embeddings.gather(1, indices[..., None].expand(-1, -1, width))
    first_slot = torch.arange(batch, device=segments.device)[:, None] * slots
    positives = first_slot + segments.gather(1, indices).clamp(min=0)
    vectors = torch.cat([own.vectors.flatten(0, 1), others.vectors])
    other_crop = ~torch.eye(batch, dtype=torch.bool, device=images.device)
    twins = ((images[:, None] == images) & other_crop).repeat_interleave(slots, 1)
    unused = torch.cat([twins, images[:, None] == sources], 1)
    unused |= ~torch.cat([own.filled.flatten(), others.filled])
    # This puts an unused slot e^-20 below any other. Infinity would give NaN when all are empty.
    penalty = -(20 + 1 / temperature) * unused[:, None]
    logits = (F.linear(chosen / temperature, vectors) + penalty).flatten(0, 1).float()
    losses = F.cross_entropy(logits, positives.flatten(), reduction="none")
    return (losses * weights.flatten()).sum()


class Bank(nn.Module):
    """A memory bank: the segment prototypes of the last few batches, as further negatives."""

    vectors: Tensor
    filled: Tensor
    sources: Tensor

    def __init__(self, batches: int, slots: int, width: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(batches * slots, width))
        self.register_buffer("filled", torch.zeros(batches * slots, dtype=torch.bool))
        self.register_buffer("sources", torch.full((batches * slots,), ANY_IMAGE))

    def forward(
        self, own: Prototypes, labelled: Prototypes, images: Tensor
    ) -> tuple[Prototypes, Tensor]:
        """The negatives besides `own`, which are `labelled` and the stored ones, and their sources.

        Then it stores this batch, whose crops are of `images`.
        """
        own_sources = images[:, None].expand_as(own.filled)
        labelled_sources = images.new_full(labelled.filled.shape, ANY_IMAGE)
        negatives = []
        for stored, *fresh in zip(
            self.buffers(), (*own, own_sources), (*labelled, labelled_sources), strict=True
        ):
            unlabelled, named = (part.flatten(0, 1) for part in fresh)
            negatives.append(torch.cat([named, stored]))
            stored.copy_(torch.cat([unlabelled, negatives[-1]]).detach()[: len(stored)])
        vectors, filled, sources = negatives
        return Prototypes(vectors, filled), sources
