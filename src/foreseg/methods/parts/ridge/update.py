"""Carries out revisions: runs the backbone, and updates the sums, the codebook and the ledger."""

from collections.abc import Collection, Sequence
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foreseg.data import BACKGROUND
from foreseg.losses.upsampling import best_class
from foreseg.methods.parts.codebook import sum_by
from foreseg.methods.parts.ridge.features import Encoded, encode_each
from foreseg.methods.parts.ridge.ledger import ImageRecord, cell_counts, pack, unpack
from foreseg.methods.parts.ridge.revisions import Revision
from foreseg.methods.parts.ridge.state import RidgeState
from foreseg.methods.parts.ridge.sums import Sums
from foreseg.methods.parts.segments.clustering import segment_cells
from foreseg.networks.frozen_vit import CELLS, DEPTHS, FrozenViT
from foreseg.runtime import distributed
from foreseg.runtime.console import track
from foreseg.runtime.hardware import Hardware

SEGMENTS = 32
"""In each image."""
MERGE_EVERY = 128
"""Images between two merges of the codebook."""


class _Summed(NamedTuple):
    after: ImageRecord | None
    means: Tensor
    """Of the image's segments."""
    areas: Tensor


class Updater:
    """`network` is that of a `FrozenCopy`. Any number of ranks leave the same state."""

    def __init__(self, state: RidgeState, network: FrozenViT, hardware: Hardware) -> None:
        self.state, self.network, self.hardware = state, network, hardware
        self.deepest = slice(-network.width // len(DEPTHS), None)
        self.leaving, self.entering = (
            Sums.empty(network.width, len(state.carved), hardware.device) for _ in range(2)
        )

    def apply(self, revisions: Sequence[Revision], unlocked: frozenset[int] = frozenset()) -> None:
        """The sums of the `unlocked` classes start again from nothing."""
        to_encode = []
        for sample, before, after in revisions:
            revision = Revision(
                sample, before and before.changed(locked=before.locked | unlocked), after
            )
            if revision.needs_features:
                to_encode.append(revision)
            else:
                self._replace(revision.before, revision.after)
        chunks = [to_encode[n : n + MERGE_EVERY] for n in range(0, len(to_encode), MERGE_EVERY)]
        mine = [revision for chunk in chunks for revision in distributed.shard(chunk)]
        encoded = encode_each(self.network, [revision.sample for revision in mine], self.hardware)
        summed = track(map(self._sum, encoded, mine), "Computing features", len(mine))
        for chunk in chunks:
            results = distributed.interleaved(list(islice(summed, len(distributed.shard(chunk)))))
            self._update_codebook(chunk, results)
        next(summed, None)  # lets the progress bar finish
        self._settle(unlocked)

    def _sum(self, item: Encoded, revision: Revision) -> _Summed:
        sample, before, after = revision
        record, grid = after or before, item.features
        assert record
        if grid.shape[2:] != record.grid:  # a resized copy may round to another grid
            grid = F.interpolate(grid, record.grid, mode="nearest-exact")
        features = grid[0].flatten(1).T
        if sample.image_digest != record.digests[0]:
            features = self._as_original(features, record)
        if not (before and after):
            (self.entering if after else self.leaving).add_patches(features)
        old, new = revision.differences()
        self.leaving.add_labels(features, old)
        self.entering.add_labels(features, new)
        if after and not after.segments:
            after = self._migrated(after, item, features) if before else after
            segments = segment_cells(features[:, self.deepest], SEGMENTS)
            record = after = after.changed(segments=pack(segments.byte()))
        segments = unpack(record.segments).long()
        areas = segments.bincount().float()
        return _Summed(after, sum_by(segments, features.float().cpu()) / areas[:, None], areas)

    def _as_original(self, features: Tensor, record: ImageRecord) -> Tensor:
        """A copy's features, with each segment moved onto the mean of its entry.

        G knows only the original. Blur or JPEG shifts all features in a direction that it has never
        seen, and a class would be learned as that shift.
        """
        book, segments = self.state.codebook, unpack(record.segments).long()
        means = sum_by(segments, features.float().cpu()) / segments.bincount()[:, None]
        shifts = book.means[book.homes[list(record.entries)]] - means
        return features.float() + shifts[segments].to(features.device)

    def _migrated(self, record: ImageRecord, item: Encoded, features: Tensor) -> ImageRecord:
        """An image from format version 1 loses its pseudo-labels. Its lost masks are predicted."""
        filled = record.filled_in.view(CELLS * record.grid[0], -1 if record.pseudo_labels else 0)
        shares = {k: filled == k for k in filled.unique().tolist() if k != BACKGROUND}
        self.leaving.add_labels(features, shares)
        for index, cells in shares.items():  # it counted as a part of an image
            self.leaving.images[index] += min(1, 20 * cells.float().mean().item()) - 1
        predicted = best_class(self.network.classify(item.features.float(), item.image))
        labels = cell_counts(predicted[0].short().cpu().numpy(), record.grid)
        lost = {k: labels[k] for k in labels.keys() & record.locked - {*record.classes}}
        return record.with_labels(record.labels | lost).changed(pseudo_labels=b"")

    def _update_codebook(self, revisions: Sequence[Revision], results: Sequence[_Summed]) -> None:
        book = self.state.codebook
        new = [result for result in results if result.after and not result.after.entries]
        if new:
            added = book.add(torch.cat([r.means for r in new]), torch.cat([r.areas for r in new]))
            handles = iter(added.tolist())
        for (_, before, _), (after, means, areas) in zip(revisions, results, strict=True):
            if after and not after.entries:
                after = after.changed(entries=tuple(islice(handles, len(areas))))
            elif before and not after:
                book.remove(torch.tensor(before.entries), means, areas)
            self._replace(before, after)
        book.compress(self.deepest)

    def _replace(self, before: ImageRecord | None, after: ImageRecord | None) -> None:
        if before:
            self.state.count(before, -1)
            del self.state.ledger[before.digests[0]]
        if after:
            self.state.count(after, 1)
            self.state.ledger[after.digests[0]] = after

    def _settle(self, unlocked: Collection[int]) -> None:
        sums = self.state.sums
        for name, total in vars(sums).items():
            total -= distributed.all_reduce(getattr(self.leaving, name))
        # What was taken out with the features of a copy leaves a residue, unless nothing is left.
        emptied = sums.images < 1e-6
        emptied[list(unlocked)] = True
        sums.targets[emptied], sums.images[emptied] = 0, 0
        for name, total in vars(sums).items():
            total += distributed.all_reduce(getattr(self.entering, name))
