"""From oriented contours to nested regions: the oriented watershed and the ultrametric map."""

from dataclasses import dataclass

import higra
import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.intp]
Strengths = NDArray[np.float64]

_TILES = 32


@dataclass(frozen=True)
class Arcs:
    """The borders between neighbouring basins, one entry for each pair."""

    first: Ids
    second: Ids
    length: Strengths
    """In pixel sides."""
    strength: Strengths
    """The mean along the arc of the contour response in the arc's own orientation."""


@dataclass(frozen=True)
class Hierarchy:
    """An ultrametric contour map, kept as the tree in which its n finest regions merge."""

    basins: Ids
    """(h, w), ids 0..n-1: the leaves."""
    parents: Ids
    """(2n - 1,): node n + i is made by merge i, and the root is its own parent."""
    heights: Strengths
    """(n - 1,), ascending: the strength of the contour that each merge removes."""

    def cut(self, threshold: float, max_regions: int | None = None) -> Ids:
        """The regions between contours stronger than `threshold`: (h, w), ids from 0.

        The threshold is raised until at most `max_regions` remain.
        """
        leaves = len(self.heights) + 1
        if max_regions is not None and leaves > max_regions:
            threshold = max(threshold, self.heights[-max_regions])
        made = leaves + np.searchsorted(self.heights, threshold, side="right")
        roots = _roots(np.where(self.parents < made, self.parents, np.arange(len(self.parents))))
        return np.unique(roots[:leaves], return_inverse=True)[1][self.basins]


def contour_hierarchy(contours: NDArray[np.float32]) -> Hierarchy:
    """OWT-UCM of (orientations, h, w) contour strengths."""
    basins = watershed(contours.max(0))
    if basins.max() == 0:
        return Hierarchy(basins, np.zeros(1, np.intp), np.zeros(0))
    return Hierarchy(basins, *merge_weakest_first(oriented_arcs(basins, contours)))


def watershed(relief: NDArray[np.float32]) -> Ids:
    """The 4-connected catchment basins of an (h, w) relief, by steepest descent; ids from 0."""
    h, w = relief.shape
    padded = np.pad(relief, 1, constant_values=np.inf)
    # The first of equals wins, so a plateau drains up and left instead of falling into pixels.
    around = [padded[:-2, 1:-1], padded[1:-1, :-2], relief, padded[1:-1, 2:], padded[2:, 1:-1]]
    step = np.array([-w, -1, 0, 1, w])[np.argmin(around, axis=0)].ravel()
    id_at_minimum = np.cumsum(step == 0) - 1
    return id_at_minimum[_roots(np.arange(h * w) + step)].reshape(h, w)


def oriented_arcs(basins: Ids, contours: NDArray[np.float32]) -> Arcs:
    """Weigh each border by the contours that run along it, ignoring those that cross it."""
    (orientations, h, w), count = contours.shape, basins.max() + 1
    y, x = np.nonzero(basins[:, :-1] != basins[:, 1:])
    below_y, below_x = np.nonzero(basins[:-1] != basins[1:])
    down = np.repeat([0, 1], [len(y), len(below_y)])
    y, x, right = np.concatenate([y, below_y]), np.concatenate([x, below_x]), 1 - down
    near, far = basins[y, x], basins[y + down, x + right]
    pairs, arc = np.unique(
        np.minimum(near, far) * count + np.maximum(near, far), return_inverse=True
    )

    # Arcs are split by a grid into nearly straight pieces. The unit normals of a piece's pixel
    # sides, all pointing out of the same basin, add up to the normal of its chord.
    tile = y * _TILES // max(h, w) * _TILES + x * _TILES // max(h, w)
    piece = np.unique(arc * _TILES**2 + tile, return_inverse=True)[1]
    outward = np.sign(far - near)
    normal = np.arctan2(np.bincount(piece, outward * down), np.bincount(piece, outward * right))
    k = (np.rint(normal / np.pi * orientations).astype(np.intp) % orientations)[piece]

    response = np.maximum(contours[k, y, x], contours[k, y + down, x + right])
    length = np.bincount(arc).astype(np.float64)
    return Arcs(pairs // count, pairs % count, length, np.bincount(arc, response) / length)


def merge_weakest_first(arcs: Arcs) -> tuple[Ids, Strengths]:
    """Join the two regions with the weakest mean border until one is left: parents, heights."""
    leaves = int(arcs.second.max()) + 1
    graph = higra.UndirectedGraph(leaves)
    graph.add_edges(arcs.first, arcs.second)
    tree, heights = higra.binary_partition_tree_average_linkage(graph, arcs.strength, arcs.length)
    # A mean is never below its weakest part, except by rounding.
    return np.array(tree.parents(), np.intp), np.maximum.accumulate(heights[leaves:])


def _roots(parents: Ids) -> Ids:
    """The root of each node in a forest whose roots are their own parents."""
    while not np.array_equal(grandparents := parents[parents], parents):
        parents = grandparents
    return parents
