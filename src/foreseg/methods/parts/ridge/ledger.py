"""What each image added to the sums and the codebook, so that it can be taken out again."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, TypeAdapter
from torch import Tensor

from foreseg.data import BACKGROUND, IGNORE, Mask
from foreseg.data.resizing import Size, resize_map
from foreseg.methods.parts.codebook import sum_by
from foreseg.methods.parts.ridge.sums import VOID
from foreseg.networks.frozen_vit import CELLS

CELL_SIDE = 7
"""Masks are sampled at this many points along each side of a cell."""
FULL_CELL = CELL_SIDE**2

CellCounts = dict[int, Tensor]
"""By class id, or `VOID`: the number of each cell's points that have the label, as uint8."""


class ImageRecord(BaseModel):
    """One image, in a few kB. Where labels overlap, the one given last counts."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    digests: tuple[str, ...]
    """Of the file that was given first, and then of its copies."""
    stem: str = ""
    series: str = ""
    """Digests of the file's name, and of that name without its numbers."""
    thumbnail: bytes = b""
    converted: str = ""
    """A digest of the first file's 8-bit pixels, if they depend on a range or on chosen bands."""
    grid: Size = (0, 0)
    """In patches."""
    annotated: frozenset[int] = frozenset()
    """The classes whose every object is labelled, even if it shows none."""
    rejected: frozenset[int] = frozenset()
    """Those for which it is a hard negative."""
    classes: tuple[int, ...] = ()
    """Those of `counts`, the latest first."""
    counts: bytes = b""
    segments: bytes = b""
    """Each patch's segment."""
    entries: tuple[int, ...] = ()
    """Each segment's handle in the codebook."""
    locked: frozenset[int] = frozenset()
    """Format version 1 kept no masks, so these labels cannot be taken out of the sums."""
    pseudo_labels: bytes = b""
    """The class that format version 1 filled in for each cell, as int16."""

    def changed(self, **values: object) -> Self:
        return self.model_copy(update=values)

    @property
    def labels(self) -> CellCounts:
        if not self.classes:
            return {}
        counts = unpack(self.counts).view(len(self.classes), CELLS * self.grid[0], -1)
        return dict(zip(self.classes, counts, strict=True))

    def with_labels(self, labels: CellCounts) -> Self:
        order = sorted((k for k in labels if labels[k].any()), key=lambda k: k == VOID)
        counts = pack(torch.stack([labels[k] for k in order])) if order else b""
        return self.changed(classes=tuple(order), counts=counts)

    def visible_labels(self) -> CellCounts:
        """`labels`, each cut down to what the later ones leave of a cell."""
        visible, left = {}, torch.tensor(FULL_CELL, dtype=torch.uint8)
        for index, counts in self.labels.items():
            if (counts := counts.minimum(left)).any():
                visible[index], left = counts, left - counts
        return visible

    def shares(self) -> dict[int, Tensor]:
        """The labels that it has in the sums, from 0 to 1."""
        visible = self.visible_labels().items()
        return {k: counts.double() / FULL_CELL for k, counts in visible if k not in self.locked}

    def segment_areas(self, classes: int) -> Tensor:
        """(segments, classes): the patches of each label, with the unlabelled as the background."""
        cells = torch.zeros(classes, CELLS * self.grid[0], CELLS * self.grid[1])
        for index, counts in self.visible_labels().items():
            cells[index] = counts
        cells[BACKGROUND] = FULL_CELL - cells.sum(0)
        patches = F.avg_pool2d(cells, CELLS).flatten(1).T / FULL_CELL
        return sum_by(unpack(self.segments).long(), patches)

    def regrouped(self, table: Sequence[int]) -> Self:
        """With each class k turned into `table[k]`, or dropped if that is 0."""
        labels: CellCounts = {}
        for index, counts in self.visible_labels().items():
            if table[index] or index == VOID:
                labels[table[index]] = counts + labels.get(table[index], 0)
        in_doubt = {new for old, new in enumerate(table) if old not in self.annotated}
        filled = torch.tensor(table, dtype=torch.int16)[self.filled_in]
        return self.with_labels(labels).changed(
            annotated=frozenset(table[k] for k in self.annotated) - in_doubt - {BACKGROUND},
            rejected=frozenset(table[k] for k in self.rejected) - in_doubt - {BACKGROUND},
            locked=frozenset(table[k] for k in self.locked),
            pseudo_labels=pack(filled) if filled.any() else b"",
        )

    @property
    def filled_in(self) -> Tensor:
        """`pseudo_labels`, flat. Empty if there are none."""
        return unpack(self.pseudo_labels, "<i2").long()


LEDGER = TypeAdapter(list[ImageRecord])


def cell_counts(mask: Mask, grid: Size, present: frozenset[int] = frozenset()) -> CellCounts:
    """Of every label but the background, on a `grid` of patches. No `present` one is lost."""
    rows, columns = CELLS * grid[0], CELLS * grid[1]
    sampled = resize_map(mask, (CELL_SIDE * rows, CELL_SIDE * columns)).copy()
    for label in present - {*np.flatnonzero(np.bincount(sampled.ravel() - IGNORE)) + IGNORE}:
        down, across = (np.argwhere(mask == label) * sampled.shape // mask.shape).T
        sampled[down, across] = label  # an object that fell between the points
    points = torch.tensor(sampled).long() - IGNORE
    cells = points.view(rows, CELL_SIDE, columns, CELL_SIDE).transpose(1, 2).flatten(2)
    counts = cells.new_zeros(rows, columns, int(cells.max()) + 1, dtype=torch.uint8)
    counts.scatter_add_(2, cells, torch.ones_like(cells, dtype=torch.uint8))
    by_label: Mapping[int, Tensor] = dict(enumerate(counts.unbind(2), IGNORE))
    return {max(k, VOID): own for k, own in by_label.items() if k != BACKGROUND and own.any()}


def pack(values: Tensor) -> bytes:
    return zlib.compress(values.numpy().tobytes())


def unpack(content: bytes, dtype: str = "u1") -> Tensor:
    return torch.tensor(np.frombuffer(content and zlib.decompress(content), dtype))
