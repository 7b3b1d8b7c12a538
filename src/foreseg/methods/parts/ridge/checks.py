"""What the sums and the codebook can tell about a step, without any further labelled image."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foreseg.data import Mask, Sample
from foreseg.losses.upsampling import best_class, upsampled_labels
from foreseg.methods.parts.ridge.classifier import solve
from foreseg.methods.parts.ridge.features import encode_each
from foreseg.methods.parts.ridge.ledger import ImageRecord
from foreseg.methods.parts.ridge.revisions import Revision
from foreseg.methods.parts.ridge.state import RidgeState
from foreseg.methods.parts.ridge.update import Updater
from foreseg.networks.base import FrozenCopy
from foreseg.networks.frozen_vit import CELLS, FrozenViT
from foreseg.runtime import distributed
from foreseg.runtime.hardware import Hardware

_ALIKE = 0.3
"""A new class resembles an old one if it scores this on the old one's pixels. Their own score 1."""


class Remembered(NamedTuple):
    """What a step does to the segments that the model keeps of its earlier images."""

    drops: Mapping[int, float] = {}
    """The points of IoU that each old class loses on them."""
    distinct: Collection[tuple[int, int]] = ()
    """The pairs of an old and a new class that the classifier tells apart on them."""


class LeftOut(NamedTuple):
    """An image's masks from the parent model, and from the step as if it had lacked the image."""

    sample: Sample
    before: Mask
    after: Mask
    unlearned: frozenset[int]
    """The classes of which the step then has no example."""


class StepChecks:
    """A step, from the parent's state and classifier to those of the trained `network`."""

    def __init__(
        self, before: RidgeState, votes: Tensor, after: RidgeState, network: FrozenViT
    ) -> None:
        self.before, self.after, self.network = before, after, network
        self.old_votes, self.new_votes = votes, network.votes.data
        self.added = range(votes.shape[1], len(after.carved))

    def remembered(self) -> Remembered:
        book, targets = self.before.codebook, self.before.sums.targets.float().cpu()
        if not len(book.areas):  # a model of format version 1 may have none
            return Remembered()
        ids = torch.arange(len(self.after.carved))
        ids[self.added] = self.after.carved[self.added]  # what is carved out is not lost
        points = F.pad(book.means.float(), (0, 1), value=1)
        wrong = book.labelled.sum(1, keepdim=True) - book.labelled - book.candidates
        areas = book.labelled.sum(0)

        def ious(votes: Tensor) -> Tensor:
            found = F.one_hot(ids[(points @ votes.sum((2, 3)).cpu()).argmax(1)], len(areas))
            return 100 * (found * book.labelled).sum(0) / (areas + (found * wrong).sum(0))

        drops = (ious(self.old_votes) - ious(self.new_votes)).tolist()
        scores = torch.einsum("cfw,fkw->ck", targets, self.new_votes.flatten(2).cpu())
        scores /= targets[:, -1].sum(1, keepdim=True) / CELLS**2
        shown = [c for c in range(1, len(areas)) if areas[c] > 1e-3]
        distinct = {(c, k) for c in shown for k in self.added if scores[c, k] < _ALIKE}
        return Remembered({c: drops[c] for c in shown}, distinct)

    @torch.no_grad()
    def left_out(
        self, folds: Sequence[Sequence[Sample]], ridges: tuple[float, float], hardware: Hardware
    ) -> Iterator[LeftOut]:
        """Solve once without each fold, and predict this rank's share of the fold's images."""
        network = FrozenCopy(self.network, hardware).network
        records = {key: r for r in self.after.ledger.values() for key in r.digests}
        for fold in folds:
            state = copy.deepcopy(replace(self.after, ledger={}))
            state.ledger |= self.after.ledger  # its records never change
            images = {records[sample.image_digest]: sample for sample in fold}
            revisions = [Revision(s, r, self._unlearned(r)) for r, s in images.items()]
            Updater(state, network, hardware).apply(revisions)
            votes = solve(state.sums, state.codebook, state.carved, *ridges, torch.float32)
            unlearned = frozenset(k for k in self.added if not state.sums.images[k])
            mine = distributed.shard(fold)
            for sample, item in zip(mine, encode_each(network, mine, hardware), strict=True):
                masks, size = [], sample.read_mask().shape
                for kernel in self.old_votes, votes:
                    network.votes = nn.Parameter(kernel.to(hardware.device))
                    logits = network.classify(item.features.float(), item.image)
                    masks.append(upsampled_labels(best_class, logits, size)[0].cpu().numpy())
                yield LeftOut(sample, masks[0], masks[1], unlearned)

    def _unlearned(self, record: ImageRecord) -> ImageRecord | None:
        """An image that the parent knows stays, with no label of a new class. Any other goes."""
        if record.digests[0] not in self.before.ledger:
            return None
        labels = {k: counts for k, counts in record.labels.items() if k not in self.added}
        return record.with_labels(labels).changed(
            annotated=record.annotated.difference(self.added),
            rejected=record.rejected.difference(self.added),
        )
